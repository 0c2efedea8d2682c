"""Processes that are started ahead of their clients."""

import os
import signal
import time

import pytest
from websockets.exceptions import InvalidStatus

from tests.support import images
from tests.support.harness import RefusedError, docker_only, eventually, marker, running, write

pytestmark = pytest.mark.backend_independent

SAYS = {
    "main.py": "import probe_with\n",
    "probe_with.py": "import builtins, word\nbuiltins.WORD = word.WORD\nimport probe",
}


def add(daemon, warm=1, project=None, args=(), env=None, **more):
    project = project or daemon.project()
    box = {"host_path": str(project), **more.pop("box", {})}
    script = "main.py" if (project / "main.py").exists() else "probe.py"
    return daemon.add(
        {"command": "python3", "args": [script, *args], "env": env or {}, "warm": warm, "box": box, **more}
    )


def waiting(daemon, name, count=1):
    """The ids of its warm processes, once there are so many."""

    def found():
        processes = (
            each for session in daemon.request("GET", "/v1/sessions")["sessions"] for each in session["processes"]
        )
        ids = {each["id"] for each in processes if (each["server"], each["state"]) == (name, "warm")}
        return ids if len(ids) == count else None

    return eventually(found, 120)


def taken(daemon, name):
    return [
        each["process"]
        for each in daemon.audit("process")
        if (each["event"], each["server"]) == ("process_taken", name)
    ]


@pytest.fixture(autouse=True)
def _no_server_is_left(daemon):
    yield
    daemon.close_peers()
    for server in daemon.request("GET", "/v1/servers")["servers"]:
        daemon.request("DELETE", f"/v1/servers/{server['name']}")


def test_each_is_handed_out_once_with_nothing_said_to_it_and_is_replaced(daemon):
    name = add(daemon, 2)
    first = waiting(daemon, name, 2)
    assert daemon.request("GET", f"/v1/servers/{name}")["status"] == {"processes": 0, "warm": 2}
    assert "2 warm" in daemon.cli("ls").stdout
    peers = [daemon.connect(name) for _ in range(4)]
    assert [peer.run("result = 'mark' in globals(); mark = 1") for peer in peers] == [False] * 4
    assert len({peer.value("os.environ['TMPDIR']") for peer in peers}) == 4
    assert set(taken(daemon, name)[:2]) == first
    assert not waiting(daemon, name, 2) & set(taken(daemon, name))
    assert daemon.metrics()[f"boxd_warm_starts_total {name}"] == len(taken(daemon, name))


def test_nothing_is_sent_to_one_while_it_waits_and_its_client_gets_what_it_printed(daemon):
    script = "import sys; print('waiting', file=sys.stderr); line = input(); print(line.replace('method', 'result'))"
    spec = {"command": "python3", "args": ["-c", script], "warm": 1}
    name = daemon.add(spec)
    (process,) = waiting(daemon, name)
    eventually(lambda: "waiting" in daemon.log(name))
    done = daemon.cli("run", name, input='{"jsonrpc": "2.0", "id": 1, "method": "first"}\n')
    assert (done.stdout, done.stderr) == ('{"jsonrpc": "2.0", "id": 1, "result": "first"}\n', "waiting\n")
    assert taken(daemon, name) == [process]


def test_a_shared_server_takes_one_that_has_waited_past_its_start_up_time(daemon):
    name = add(daemon, sharing="shared", box={"startup_timeout_sec": 8})
    (process,) = waiting(daemon, name)
    time.sleep(8)
    assert daemon.open(name).request("tools/list")["tools"][0]["name"] == "say"
    assert taken(daemon, name) == [process]


@pytest.mark.parametrize("mode", ["ro", "rw"])
def test_a_client_that_comes_right_after_an_edit_gets_the_new_source(daemon, mode):
    project = daemon.project(SAYS | {"word.py": "WORD = 'old'"})
    name = add(daemon, project=project, env={"PYTHONDONTWRITEBYTECODE": "1"}, box={"host_path_mode": mode})
    waiting(daemon, name)
    assert daemon.open(name).value("WORD") == "old"
    (outdated,) = waiting(daemon, name)
    write(project, {"word.py": "WORD = 'new'"})
    assert daemon.open(name).value("WORD") == "new"
    assert len(taken(daemon, name)) == 1
    assert outdated not in taken(daemon, name)


def test_an_edit_of_the_source_is_followed_with_no_client_and_one_of_a_cache_is_not(daemon):
    project = daemon.project(SAYS | {"word.py": "WORD = 'old'"})
    name = add(daemon, project=project)
    before = waiting(daemon, name)
    write(project, {"word.py": "WORD = 'new'"})
    (process,) = eventually(lambda: waiting(daemon, name) - before)
    write(project, {".git/index": "", "__pycache__/a.pyc": ""})
    assert (daemon.open(name).value("WORD"), taken(daemon, name)) == ("new", [process])


@pytest.mark.parametrize("place", ["HOME", "directory", "file", "node_modules"])
def test_none_is_handed_out_that_read_its_data_before_another_wrote_it(daemon, place):
    data = daemon.project({"count": ""})
    script = "import builtins, os, pathlib\nbuiltins.FILE = pathlib.Path(os.path.expanduser(os.environ['FILE']))\n"
    script += "builtins.READ = FILE.read_text() if FILE.exists() else ''\nimport probe"
    project = daemon.project({"main.py": script, "node_modules/count": ""})
    file, box = {
        "HOME": ("~/count", {"persist": True}),
        "directory": (f"{data}/count", {"mounts": [f"{data}:rw"]}),
        "file": (f"{data}/count", {"mounts": [f"{data}/count:rw"]}),
        "node_modules": ("node_modules/count", {"host_path_mode": "rw"}),
    }[place]
    name = add(daemon, project=project, env={"FILE": file}, box=box)
    waiting(daemon, name)
    first = daemon.open(name)
    waiting(daemon, name)
    first.value("FILE.write_text('written')")
    assert (len(taken(daemon, name)), daemon.open(name).value("READ")) == (1, "written")


def test_one_that_writes_its_home_as_it_starts_is_handed_out(daemon):
    script = "import os\nopen(os.path.expanduser('~/starts.log'), 'a').write('started')\nimport probe"
    name = add(daemon, project=daemon.project({"main.py": script}))
    (process,) = waiting(daemon, name)
    eventually(lambda: list(daemon.home.glob("state/homes/*/*/home/starts.log")))
    daemon.open(name)
    assert taken(daemon, name) == [process]


def test_they_follow_the_spec_and_its_secrets(daemon):
    daemon.request("POST", "/v1/secrets", {"name": "WARM", "value": "first secret"})
    name = add(daemon, env={"A": "${secret:WARM}", "B": "first"})
    waiting(daemon, name)
    for change, wanted in [
        (("POST", "/v1/secrets", {"name": "WARM", "value": "second secret"}), ["second secret", "first"]),
        (("PATCH", f"/v1/servers/{name}", {"env": {"B": "second"}}), ["second secret", "second"]),
    ]:
        daemon.request(*change)
        (process,) = waiting(daemon, name)
        assert (daemon.open(name).value("os.environ['A'], os.environ['B']"), taken(daemon, name)[-1]) == (
            wanted,
            process,
        )


@docker_only
def test_one_of_an_image_that_has_been_replaced_is_not_handed_out(daemon):
    tag = images.derive("boxd-test-warm", "ENV BUILD=old")
    name = add(daemon, box={"image": tag})
    waiting(daemon, name)
    images.derive(tag, "ENV BUILD=new")
    assert daemon.open(name).value("os.environ['BUILD']") == "new"


def test_the_policy_is_checked_again_when_one_is_handed_out(daemon, tmp_path):
    (link := daemon.root / f"link-{marker()}").symlink_to(daemon.project())
    name = add(daemon, box={"mounts": [{"source": str(link), "target": "/data"}]})
    waiting(daemon, name)
    link.unlink()
    link.symlink_to(tmp_path)
    with pytest.raises(RefusedError, match="mount_not_allowed"):
        daemon.open(name)


def test_one_that_has_died_is_never_handed_out(daemon):
    name = add(daemon, args=[argument := marker()])
    for _ in range(4):
        waiting(daemon, name)
        (server,) = eventually(lambda: [each for each in running(argument) if each.info["cmdline"][0] == "python3"])
        os.kill(server.pid, signal.SIGKILL)
        eventually(lambda: server not in running(argument))  # noqa: B023
        daemon.open(name).close()
        eventually(lambda: not daemon.processes(name))
    assert "in a row" not in daemon.log(name)


def test_the_death_of_one_whose_output_has_backed_up_is_noticed(daemon):
    name = daemon.add({"command": "sh", "args": ["-c", "yes & sleep 2; kill $!; exit 7"], "warm": 1})
    eventually(lambda: "exited with status 7" in daemon.log(name), 60)


def test_a_server_that_keeps_dying_is_started_ever_less_often(daemon):
    name = daemon.add({"command": "false", "warm": 1})

    def times(event):
        return [each["time"] for each in daemon.audit("process") if (each["event"], each["server"]) == (event, name)]

    eventually(lambda: len(times("process_started")) >= 5, 120)
    assert times("process_started")[4] - times("process_ended")[3] >= 3.9


@pytest.mark.parametrize("limit", ["max_processes", "max_sessions"])
def test_they_count_against_the_limits_and_give_way_to_clients(start_daemon, limit):
    daemon = start_daemon({"limits": {limit: 2}})
    other, name = daemon.add_probe(session="private"), add(daemon, 3, box={"session": "private"})
    waiting(daemon, name, 2)
    peers = [daemon.open(other), daemon.open(other)]
    assert daemon.request("GET", f"/v1/servers/{name}")["status"]["warm"] == 0
    with pytest.raises((RefusedError, InvalidStatus), match=r"capacity|HTTP 503"):
        daemon.open(other)
    peers.pop().close()
    waiting(daemon, name)
    assert peers[0].request("echo", {}) == {}


@docker_only
def test_they_give_way_inside_a_session_that_a_client_is_in(start_daemon):
    daemon = start_daemon({"limits": {"max_sessions": 1}, "profiles": {"default": {"processes_per_session": 3}}})
    first, name = daemon.open(other := daemon.add_probe()), add(daemon, 2)
    waiting(daemon, name, 2)
    assert daemon.open(other).request("echo", {}) == first.request("echo", {}) == {}
    assert daemon.request("GET", f"/v1/servers/{name}")["status"]["warm"] == 1


def test_an_agent_gets_none_and_a_token_gets_none_of_the_log(daemon):
    script = "import sys; print('in the log', file=sys.stderr); input(); sys.exit(1)"
    name = daemon.add({"command": "python3", "args": ["-c", script], "warm": 1})
    (process,) = waiting(daemon, name)
    daemon.request("PUT", "/v1/agents/tenant", {"servers": {name: {}}})
    for token in {"name": "tenant", "agent": "tenant"}, {"name": "user"}:
        assert taken(daemon, name) == []
        with pytest.raises(RefusedError) as error:
            daemon.connect(name, daemon.request("POST", "/v1/tokens", token)["token"]).request("echo", {})
        assert (error.value.code, error.value.log) == ("process_exited", "")
    assert taken(daemon, name) == [process]


def test_they_come_with_the_daemon_and_go_with_it_or_with_the_setting(start_daemon):
    daemon, argument = start_daemon(), marker()
    name = add(daemon, args=[argument])
    for off, on in (["--warm", "0"], ["--warm", "1"]), (["--disable"], ["--enable"]):
        waiting(daemon, name)
        daemon.cli("edit", name, *off)
        eventually(lambda: not running(argument))
        daemon.cli("edit", name, *on)
    waiting(daemon, name)
    daemon.stop()
    assert (running(argument), daemon.sandboxes()) == ([], [])
    waiting(daemon.start(), name)


def test_only_a_saved_local_server_can_have_them(daemon):
    assert "boxd add NAME --warm N" in daemon.cli("run", "--warm", "1", "--", "cat", check=False, input="").stderr
    with pytest.raises(RefusedError, match="warm: a server with a url runs elsewhere"):
        daemon.add({"url": "http://127.0.0.1:1/mcp", "warm": 1})


def test_a_personal_daemon_stays_for_them_and_exits_once_none_is_wanted(home):
    home.configure(limits={"daemon_idle_sec": 1})
    home.cli("add", "kept", "--warm", "1", "--", "sleep", argument := marker())
    eventually(lambda: running(argument), 120)
    time.sleep(3)
    assert home.socket.exists()
    home.cli("edit", "kept", "--warm", "0")
    eventually(lambda: not home.socket.exists())
