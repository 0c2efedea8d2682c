"""A package that dies on its newest dependencies, and what each kind of client gets."""

import asyncio
import json
import re

import pytest

from boxd import clock
from boxd.api.server_status import add_details, server_json
from boxd.errors import ProcessExitedError
from boxd.registry.agents import Caller
from boxd.relay.trial import try_out
from boxd.store import Store
from tests.support import fake_server
from tests.support.fake_server import GREETING
from tests.support.harness import RefusedError, write

pytestmark = pytest.mark.anyio

BROKEN = "ImportError: cannot import name 'Server' from 'sdk'"
DAY = "2025-04-25"


class Package:
    """The package `tool`, its index and its installer, on the fake backend."""

    def __init__(self, serve):
        self.released = f"{DAY}T08:00:00Z"
        # What it dies with on each kind of environment. None lets it work.
        self.errors = {"newest": BROKEN, "old": None}
        self.dies_of_a_probe = False
        self.installs = []
        self._kinds = {}
        self._serve = serve

    def install_step(self, session, launch, report):
        if "--format=pylock.toml" in launch.argv:
            report(self.released)
        elif launch.argv[1:3] == ("pip", "install"):
            target = re.search(r"/boxd/env-\w+", launch.env["VIRTUAL_ENV"])[0]
            packages = {"tool-1.0.dist-info": {}, "the_sdk-2.0.dist-info": {}}
            session.workspaces[target]["venv"] = {"lib": {"python3": {"site-packages": packages}}}
            self._kinds[target] = "old" if "--exclude-newer=2025-04-26T08:00:00Z" in launch.argv else "newest"
            self.installs.append(self._kinds[target])
        else:
            # The other steps that print anything list what they have found in the environment.
            report("[]")
        return 0

    async def serve(self, process):
        await asyncio.sleep(0.5)
        kind = process.env["KIND"] = self._kinds[process.launch.trees[0].target]
        error = None if "--plain" in process.argv else self.errors[kind]
        if not error and "--needs-key" in process.argv and "KEY" not in process.env:
            error = "KeyError: 'KEY'"
        if error:
            process.stdout.feed_data(b"half a line")
            process.print(error)
            return 1
        if self.dies_of_a_probe:
            first_line = await process.read_line()
            if b"server/discover" in first_line:
                return 1
            process.write_line(json.dumps({"jsonrpc": "2.0", "id": json.loads(first_line)["id"], "result": GREETING}))
        return await self._serve(process)


@pytest.fixture
def package(rig, monkeypatch):
    package = Package(fake_server.serve)
    monkeypatch.setattr(fake_server, "serve", package.serve)
    rig.backend.install_step = package.install_step
    return package


async def save(rig, name, *args, options=(), box=None, **spec):
    box = {"install_network": "off", **(box or {})}
    await rig.save(name, *options, "--from", "tool", "tool", *args, command="uvx", box=box, **spec)


async def kind_of(rig, name):
    client = await rig.open(name)
    return (await client.call())["env"]["KIND"]


async def failure_of(rig, name):
    with pytest.raises(RefusedError) as error:
        await rig.open(name)
    assert (error.value.code, error.value.phase) == ("process_exited", "start")
    await asyncio.sleep(2)
    return error.value


async def update(rig, name):
    await rig.services.upkeep.update(name, lambda event: None, lambda lease: try_out(lease, rig.config.limits))


@pytest.mark.parametrize("sharing", ["per_client", "shared"])
@pytest.mark.parametrize("dies_of_a_probe", [False, True])
async def test_clients_that_wait_together_get_their_answers_from_one_more_install(
    rig, package, sharing, dies_of_a_probe
):
    package.dies_of_a_probe = dies_of_a_probe
    rig.backend.opening_sec = 1
    await save(rig, "a", sharing=sharing)
    assert await asyncio.gather(*(kind_of(rig, "a") for _ in range(3))) == ["old"] * 3
    assert package.installs == ["newest", "old"]
    assert rig.services.supervisor.last_failure("a") is None


async def test_messages_sent_before_and_during_the_second_try_arrive_once_and_in_order(rig, package):
    rig.backend.opening_sec = 1
    await save(rig, "a", trusted=True)
    client = rig.connect("a")
    replies = []
    for number in range(16):
        replies.append(asyncio.create_task(client.call(number=number)))
        await asyncio.sleep(0.5)
    await asyncio.gather(*replies)
    assert [each["params"]["arguments"]["number"] for each in rig.backend.running[0].received] == list(range(16))


async def test_a_modern_clients_probe_does_not_reach_an_sdk_that_would_die_of_it(rig, package):
    package.dies_of_a_probe = True
    await save(rig, "a")
    for _ in range(2):
        client = rig.connect("a")
        with pytest.raises(RefusedError) as error:
            await client.request("server/discover")
        assert error.value.code == -32601
        assert await client.request("initialize") == GREETING


async def test_it_is_shown_and_stored_and_the_second_start_runs_one_program(rig, package, tmp_path):
    await save(rig, "a")
    await rig.open("a")
    programs_before = len(rig.backend.processes)
    assert await kind_of(rig, "a") == "old"
    assert len(rig.backend.processes) == programs_before + 1

    server = server_json(rig.services, "a", Caller(admin=True))
    await add_details(rig.services, server)
    assert server["status"]["held_back_to"] == DAY
    assert "dependencies_held_back" in [notice["code"] for notice in server["status"]["notices"]]
    reopened = Store(tmp_path / "state" / "boxd.db")
    assert reopened.bindings.for_saved_server("a").held_back_to == DAY
    reopened.close()


async def test_a_warm_process_recovers_with_no_client(rig, package):
    await save(rig, "a", warm=1)
    await asyncio.sleep(10)
    (waiting,) = rig.backend.running
    client = await rig.open("a")
    assert (await client.call())["process"] == waiting.number


async def test_another_server_needs_no_install_and_is_held_back_only_if_it_dies_too(rig, package):
    for name, *args in (["a"], ["b"], ["c", "--plain"]):
        await save(rig, name, *args)
    assert [await kind_of(rig, name) for name in "abc"] == ["old", "old", "newest"]
    assert package.installs == ["newest", "old"]


@pytest.mark.parametrize("sharing", ["per_client", "shared"])
async def test_a_server_that_fails_both_ways_reports_its_first_error_and_is_tried_once(rig, package, sharing):
    package.errors["old"] = "RuntimeError: another"
    await save(rig, "a", sharing=sharing)
    for _ in range(3):
        error = await failure_of(rig, "a")
        assert BROKEN in error.log
        assert "another" not in error.log
        assert "did not answer on those either" in error.hint
    assert [process.env["KIND"] for process in rig.backend.processes].count("old") == 1
    package.errors["newest"] = None
    assert await kind_of(rig, "a") == "newest"


async def test_a_drifted_server_that_also_lacked_its_key_is_tried_again_once_it_has_it(rig, package):
    await save(rig, "a", "--needs-key")
    await failure_of(rig, "a")
    await save(rig, "a", "--needs-key", env={"KEY": "value"})
    assert await kind_of(rig, "a") == "old"
    assert package.installs == ["newest", "old"]


async def test_a_key_that_only_the_second_try_gets_far_enough_to_ask_for_is_named(rig, package):
    package.errors["old"] = "error: an API key must be provided in the TOOL_API_KEY environment variable"
    await save(rig, "a")
    first = await failure_of(rig, "a")
    assert [(fix["kind"], fix["name"]) for fix in first.fixes] == [("set_variable", "TOOL_API_KEY")]
    assert "must be provided" in first.log
    assert "It asks for TOOL_API_KEY" in (await failure_of(rig, "a")).hint


async def test_a_missing_key_alone_causes_no_second_install(rig, package):
    await save(rig, "a", "--plain", "--needs-key")
    await failure_of(rig, "a")
    assert package.installs == ["newest"]


async def test_an_environment_that_has_answered_is_never_traded(rig, package):
    package.errors["newest"] = None
    await save(rig, "a")
    await rig.open("a")
    package.errors["newest"] = BROKEN
    await failure_of(rig, "a")
    with pytest.raises(ProcessExitedError, match="exited with status 1"):
        await update(rig, "a")
    assert "old" not in package.installs


@pytest.mark.parametrize(
    "spec",
    [
        {"box": {"constraints": ["sdk>=2"]}},
        {"box": {"exclude_newer": "2026-12-01"}},
        {"options": ["--exclude-newer", "2026-12-01"]},
        {"options": ["--with", "sdk>=2"]},
        {"env": {"UV_EXCLUDE_NEWER": "7 days"}},
    ],
)
async def test_the_users_own_limits_on_versions_rule_it_out(rig, package, spec):
    await save(rig, "a", **spec)
    await failure_of(rig, "a")
    assert package.installs == ["newest"]


@pytest.mark.parametrize(("constraint", "installs"), [("The.SDK>=2", ["newest"]), ("unrelated<2", ["newest", "old"])])
async def test_the_users_file_of_constraints_does_so_only_if_it_names_a_dependency(
    rig, package, tmp_path, constraint, installs
):
    package.errors["old"] = BROKEN
    write(tmp_path, {"constraints.txt": f"# the-sdk\r\n{constraint}\r\n"})
    await rig.reload(install={"env": {"UV_CONSTRAINT": str(tmp_path / "constraints.txt")}})
    await save(rig, "a")
    await failure_of(rig, "a")
    assert package.installs == installs


async def test_a_project_is_never_held_back(rig, package, tmp_path):
    project = write(tmp_path / "project", {"requirements.txt": "tool", "server.py": ""})
    await rig.reload(allowed_mount_roots=[str(project)])
    await rig.save("a", f"{project}/server.py", command="python", box={"install_network": "off"})
    await failure_of(rig, "a")
    assert package.installs == ["newest"]


async def test_an_index_without_dates_is_named_at_each_start(rig, package):
    package.released = "unknown"
    await save(rig, "a")
    for _ in range(2):
        error = await failure_of(rig, "a")
        assert "The index does not say when tool==1.0 was released" in error.hint
        assert BROKEN in error.log


@pytest.mark.parametrize("sharing", ["per_client", "shared"])
async def test_time_that_runs_out_in_the_second_try_gives_the_first_error_and_a_way_on(rig, package, sharing):
    rig.backend.opening_sec = 4
    await save(rig, "a", sharing=sharing, box={"startup_timeout_sec": 10, "session": "private"})
    error = await failure_of(rig, "a")
    assert BROKEN in error.log
    assert "startup_timeout_sec" in error.hint
    await save(rig, "a", sharing=sharing, box={"startup_timeout_sec": 30})
    assert await kind_of(rig, "a") == "old"


@pytest.mark.parametrize("sharing", ["per_client", "shared"])
async def test_a_start_that_spent_its_time_on_the_first_install_leaves_the_try_to_the_next(rig, package, sharing):
    rig.backend.opening_sec = 4
    await save(rig, "a", sharing=sharing, box={"startup_timeout_sec": 10})
    began = clock.now()
    await failure_of(rig, "a")
    assert round(clock.now() - began) == 10 + 2
    assert await kind_of(rig, "a") == "old"


@pytest.mark.parametrize("sharing", ["per_client", "shared"])
async def test_the_time_for_a_compiler_that_only_the_old_dependencies_need_does_not_count(rig, package, sharing):
    def install_step(session, launch, report):
        if "--exclude-newer=2025-04-26T08:00:00Z" in launch.argv and not rig.backend.package_images.installs:
            report("error: command 'gcc' failed: No such file or directory")
            return 1
        return package.install_step(session, launch, report)

    rig.backend.install_step = install_step
    rig.backend.package_images.making_sec = 60
    await save(rig, "a", sharing=sharing, box={"startup_timeout_sec": 10})
    assert await asyncio.wait_for(kind_of(rig, "a"), 100) == "old"
    assert rig.backend.package_images.installs


async def test_a_client_that_leaves_ends_its_process_and_the_next_finds_the_install_done(rig, package):
    rig.backend.opening_sec = 1
    await save(rig, "a")
    client = rig.connect("a")
    await asyncio.sleep(3)
    assert package.installs == ["newest"]
    await client.leave()
    await asyncio.sleep(10)
    assert not rig.services.processes
    assert await kind_of(rig, "a") == "old"
    assert package.installs == ["newest", "old"]


async def test_an_update_stays_held_back_until_the_newest_dependencies_work(rig, package):
    await save(rig, "a")
    await update(rig, "a")
    assert await kind_of(rig, "a") == "old"
    await update(rig, "a")
    assert package.installs == ["newest", "old", "newest"]

    package.errors["newest"] = None
    await update(rig, "a")
    assert await kind_of(rig, "a") == "newest"
    assert "held_back_to" not in server_json(rig.services, "a", Caller(admin=True))["status"]
