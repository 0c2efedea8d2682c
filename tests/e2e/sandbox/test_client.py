"""The official SDK's client, through `box_client`, with real servers of both eras."""

import asyncio
import json
import shutil
import subprocess
import sys

import pytest
from mcp import Client, ClientSession, MCPError, StdioServerParameters, types

from boxd.client import Box, BoxError, box_client
from tests.support.harness import PROBE, REPOSITORY, eventually

pytestmark = [pytest.mark.anyio, pytest.mark.backend_independent]


@pytest.fixture(scope="module")
def examples(module_daemon):
    return shutil.copytree(REPOSITORY / "examples", module_daemon.root / "examples")


def probe_spec(daemon, files=None):
    return {"command": "python", "args": [f"{daemon.project(files)}/probe.py"]}


@pytest.mark.parametrize(("mode", "version"), [("auto", "2026-07-28"), ("legacy", "2025-11-25")])
async def test_a_python_project_is_called_in_either_era(daemon, examples, mode, version):
    spec = {"command": "python", "args": [f"{examples}/notes/server.py"], "box": {"persist": False}}
    async with Client(box_client(spec, url=daemon.url), mode=mode) as client:
        assert client.protocol_version == version
        assert [tool.name for tool in (await client.list_tools()).tools] == ["add_note", "read_notes"]
        await client.call_tool("add_note", {"text": "検索" * 700_000})
        assert (await client.call_tool("read_notes")).content[0].text == "検索" * 700_000 + "\n"


def test_the_example_client_works_as_it_says(daemon, examples):
    done = subprocess.run([sys.executable, examples / "client.py"], env=daemon.env, capture_output=True, text=True)
    assert done.stdout == "['add_note', 'read_notes']\nNoted: buy milk\n", done.stderr


async def test_a_tool_can_ask_the_client_for_roots_sampling_and_elicitation(daemon):
    files = {"requirements.txt": "mcp>=1.28,<2", "probe.py": PROBE.with_name("asking.py").read_bytes()}

    async def roots(context):
        return types.ListRootsResult(roots=[types.Root(uri="file:///work")])

    async def sample(context, params):
        return types.CreateMessageResult(role="assistant", content=types.TextContent(text="sampled"), model="none")

    async def elicit(context, params):
        return types.ElicitResult(action="accept", content={"name": "Ada"})

    transport = box_client(probe_spec(daemon, files), url=daemon.url)
    async with Client(
        transport, list_roots_callback=roots, sampling_callback=sample, elicitation_callback=elicit
    ) as client:
        assert (await client.call_tool("ask")).content[0].text == "file:///work sampled Ada"


async def test_the_sdks_own_parameters_and_paths_are_accepted(daemon):
    project = daemon.project()
    parameters = StdioServerParameters(command="python", args=["probe.py"], cwd=project)
    for spec in (parameters, {"command": "python", "args": [project / "probe.py"]}):
        async with Client(box_client(spec, url=daemon.url)) as client:
            assert (await client.call_tool("say", {"text": "hi"})).content[0].text == "hi"


async def test_a_token_uses_a_saved_server_over_tcp(daemon):
    name = daemon.add(probe_spec(daemon), "検索.v1")
    token = daemon.request("POST", "/v1/tokens", {"name": "user"})["token"]
    async with Client(box_client(name, url=f"http://{daemon.tcp}", token=token)) as client:
        assert (await client.call_tool("say", {"text": "hi"})).content[0].text == "hi"


async def test_a_failure_to_prepare_is_a_plain_box_error(daemon):
    spec = probe_spec(daemon, {"requirements.txt": "not a requirement !!"})
    events = []
    with pytest.raises(BoxError) as error:
        async with box_client(spec, url=daemon.url, on_progress=events.append):
            pytest.fail("it yielded")
    assert (error.value.code, error.value.phase) == ("install_failed", "install")
    assert "not a requirement" in error.value.log
    assert error.value.hint
    assert list(dict.fromkeys(event["phase"] for event in events)) == ["image", "stage", "install"]


async def test_the_callers_own_exception_is_not_wrapped_and_the_process_stops(daemon):
    name = daemon.add(probe_spec(daemon))
    with pytest.raises(ZeroDivisionError):
        async with box_client(name, url=daemon.url):
            raise ZeroDivisionError(daemon.processes(name))
    await asyncio.to_thread(eventually, lambda: not daemon.processes(name))


async def test_a_crash_reaches_the_sdk_as_an_error_with_boxds_data(daemon):
    async with box_client(probe_spec(daemon), url=daemon.url) as streams, ClientSession(*streams) as session:
        await session.initialize()
        with pytest.raises(MCPError) as error:
            await session.call_tool("say", {"exit": "last words"})
    assert (error.value.data["code"], error.value.data["log"]) == ("process_exited", "last words")


async def test_a_client_that_probes_the_era_still_hears_why_the_server_did_not_start(daemon):
    with pytest.raises(Exception) as raised:  # noqa: PT011
        async with Client(box_client(probe_spec(daemon, {"probe.py": "import missing"}), url=daemon.url)):
            pytest.fail("it connected")
    assert "exited with status 1" in repr(raised.value)


async def test_box_shows_sessions_and_follows_logs(daemon):
    async with Box(daemon.url) as box:
        await box.put("watched", probe_spec(daemon) | {"box": {"session_group": "watched"}})
        await box.prepare("watched")
        peer = daemon.open("watched")
        peer.run("block = bytearray(b'x') * (100 << 20); print('first', file=sys.stderr)")
        peer.send(
            "run",
            {"code": "import time; time.sleep(1); print('second', file=sys.stderr)\nwhile True: pass", "variables": {}},
        )
        lines = []
        async for entry in box.follow_logs("watched"):
            lines += [entry["text"]] * (entry["source"] == "stderr")
            if len(lines) == 2:
                break
        assert lines == ["first", "second"] == [entry["text"] for entry in await box.logs("watched", tail=2)]

        (session,) = [each for each in await box.sessions() if each["session_group"] == "watched"]
        (process,) = session["processes"]
        assert (process["server"], process["state"]) == ("watched", "running")
        for usage in (session, process):
            assert 100 << 20 < usage["memory_bytes"] < 200 << 20
            assert usage["cpu_percent"] > 0
        assert await box.restart("watched") == 1


def test_the_command_line_tests_lists_and_calls(daemon):
    project = daemon.project()
    daemon.cli("add", "cli", "--", "python", "probe.py", cwd=project)
    tested = daemon.cli("test", "cli")
    assert [line.split()[1] for line in tested.stderr.splitlines()] == [
        "image",
        "stage",
        "install",
        "session",
        "start",
        "run",
    ]
    assert tested.stdout == "Tools: 1\n  say  Says \\x1b[2Jit\nResources: 0\nPrompts: 0\n"
    assert json.loads(daemon.cli("tools", "cli", "--json").stdout)[0]["description"] == "Says \x1b[2Jit"
    said = daemon.cli("call", "cli", "say", '{"text": "こんにちは"}')
    assert (said.stdout, said.stderr) == ("こんにちは\n", "")
    failed = daemon.cli("call", "cli", "say", '{"text": "no", "fail": 1}', check=False)
    assert (failed.returncode, failed.stdout, failed.stderr) == (1, "", "no\n")
    crashed = daemon.cli("call", "cli", "say", '{"exit": "last words"}', check=False)
    assert crashed.returncode == 1
    assert "| last words\nerror: The server exited with status 1.\nhint: " in crashed.stderr
    assert "stderr  last words" in daemon.cli("logs", "cli").stdout

    daemon.open("cli")
    (row,) = [
        line.split() for line in daemon.cli("ps").stdout.splitlines() if line.endswith(" cli") and "running" in line
    ]
    assert row[3].endswith("%")
    assert int(row[4]) > 0
    assert "stopped: 1" in daemon.cli("restart", "cli").stderr
    assert "sessions: " in daemon.cli("gc").stderr
