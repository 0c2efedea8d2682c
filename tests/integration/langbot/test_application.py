"""The released LangBot, unmodified, with boxd as its Box Runtime. It is told only the endpoint and the token."""

import contextlib
import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from uv import find_uv_bin

from tests.support.harness import PROBE, REPOSITORY, Daemon, eventually, marker, running, write

HERE = Path(__file__).parent
IDLE_SEC = 90
QUIET = {
    "SPACE__DISABLE_TELEMETRY": "true",
    "SPACE__DISABLE_MODELS_SERVICE": "true",
    "ANONYMIZED_TELEMETRY": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "true",
    "PLUGIN__ENABLE": "false",
    "API__HOST": "127.0.0.1",
    "API__PORT": "0",
}
SERVER = """
    import os
    from mcp.server.fastmcp import Context, FastMCP

    server = FastMCP("words")

    @server.tool(structured_output=False)
    async def repeat(word: str, times: int, context: Context) -> str:
        await context.info("repeating")
        return word * times

    @server.tool()
    def who() -> str:
        return f"{os.getpid()} {os.environ['KEY']}"

    server.run()
"""

pytestmark = [pytest.mark.timeout(900), pytest.mark.integration]


class LangBotError(Exception):
    pass


class LangBot:
    def __init__(self, process, daemon, output):
        self.process, self.daemon, self.output = process, daemon, output

    def __call__(self, order, *arguments):
        print(json.dumps([order, arguments]), file=self.process.stdin, flush=True)
        line = self.process.stdout.readline()
        assert line, self.output.read_text()
        if "error" in (reply := json.loads(line)):
            raise LangBotError(reply["error"])
        return reply["result"]

    def project(self, name, files):
        return str(write(self.daemon.root / "data/box/projects" / name, files))


@pytest.fixture(scope="module")
def python():
    """Its 200 packages are kept between runs."""
    environment, uv = REPOSITORY / ".venv/langbot", find_uv_bin()
    subprocess.run([uv, "venv", "--quiet", "--allow-existing", "--python", sys.executable, environment], check=True)
    subprocess.run([uv, "pip", "sync", "--quiet", "--python", environment, HERE / "requirements.txt"], check=True)
    return environment / "bin/python"


@pytest.fixture(scope="module")
def langbot(engine_and_images, python, tmp_path_factory):
    folder = tmp_path_factory.mktemp("langbot")
    daemon = Daemon(folder)
    roots = [str(daemon.root / "data/box")]
    with socket.create_server(("127.0.0.1", 0)) as free:  # It must be the same after a restart.
        address = f"127.0.0.1:{free.getsockname()[1]}"
    limits = {"session_idle_sec": IDLE_SEC}
    daemon.configure(listen=address, langbot={"enabled": True}, allowed_mount_roots=roots, limits=limits)
    daemon.start()
    settings = {
        "BOX__RUNTIME__ENDPOINT": f"ws://{daemon.tcp}",
        "LANGBOT_BOX_CONTROL_TOKEN": daemon.cli("token", "create", "bot", "--langbot").stdout.strip(),
    }
    env = {"PATH": os.defpath, "HOME": str(folder), **QUIET, **settings}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    try:
        with (
            (folder / "langbot.log").open("w") as log,
            subprocess.Popen(
                [python, HERE / "application.py"], cwd=daemon.root, env=env, stderr=log, **pipes
            ) as process,
        ):
            langbot = LangBot(process, daemon, folder / "langbot.log")
            langbot("status")
            # Its first boot can block it for longer than a keep-alive lasts, and it then connects again.
            eventually(lambda: langbot("status")["available"], 180)
            yield langbot
            process.stdin.close()
        assert daemon.sandboxes() == [], "LangBot's exit ends all that it had"
    finally:
        daemon.stop()


@pytest.fixture(scope="module")
def words(langbot):
    project = langbot.project("words", {"server.py": SERVER, "requirements.txt": "mcp>=1.25,<2"})
    settings = {"command": "python", "args": ["server.py"], "env": {"KEY": "k-1234"}, "box": {"host_path": project}}
    state = langbot("add_server", "words", settings)
    assert state["status"] == "connected", state["error"]
    return state


def test_it_finds_its_sandbox_available(langbot):
    status = langbot("status")
    assert (status["available"], status["backend"]["name"]) == (True, "docker")


def test_it_installs_a_projects_dependencies_lists_the_tools_and_calls_one(langbot, words):
    assert words["tools"] == ["repeat", "who"]
    assert langbot("call", "words", "repeat", {"word": "ab", "times": 2}) == "abab"
    assert langbot("call", "words", "who", {}).endswith(" k-1234")
    assert "Successfully installed" in langbot.daemon.log(f"langbot-{words['id']}")
    assert f"langbot-{words['id']}" in langbot.daemon.cli("ps", env={"COLUMNS": "200"}).stdout


@pytest.mark.parametrize(("word", "times"), [("x", 70_000), ("x", 1_000_000), ("天気🌦", 100_000)])
def test_a_long_reply_that_follows_a_log_arrives(langbot, words, word, times):
    assert langbot("call", "words", "repeat", {"word": word, "times": times}) == word * times


def test_a_reply_above_its_limit_fails_that_call_alone(langbot, words):
    process = langbot("call", "words", "who", {})
    audit = langbot.daemon.audit("process")
    with pytest.raises(LangBotError, match="larger than the 1 MiB that LangBot accepts"):
        langbot("call", "words", "repeat", {"word": "x", "times": 2_000_000})
    assert langbot("call", "words", "who", {}) == process
    assert langbot.daemon.audit("process") == audit


def test_a_package_that_uvx_names_is_installed_by_boxd_and_goes_when_it_is_removed(langbot):
    state = langbot("add_server", "time", {"command": "uvx", "args": ["mcp-server-time"], "env": {}})
    assert "get_current_time" in state["tools"], state["error"]
    assert len(langbot.daemon.environments()) == 1
    langbot("remove_server", "time")
    label = f"langbot-{state['id']}"
    # After a slow start, LangBot forgets to stop the server. It then goes for having no client.
    eventually(lambda: label not in json.dumps(langbot.daemon.request("GET", "/v1/sessions")), 2 * IDLE_SEC)


def test_a_refusal_is_explained_in_its_log(langbot):
    state = langbot("add_server", "big", {"command": "true", "args": [], "box": {"memory_mb": 5000}})
    wanted = (
        "boxd says: box.memory_mb: 5000 is above the ceiling of 4096 in the profile 'langbot'. "
        "Ask for at most 4096, or raise memory_mb under [profiles.langbot.ceilings] in boxd.toml."
    )
    eventually(lambda: wanted in langbot.output.read_text())
    assert state["status"] == "error"


def test_the_agents_sandbox_keeps_its_files_when_a_skill_is_added(langbot):
    langbot("bind_a_sandbox", "a conversation")
    assert langbot("use_tool", "write", {"path": "/workspace/note.txt", "content": "メモ"})["ok"]
    assert langbot("use_tool", "exec", {"command": "cp note.txt /tmp/kept"})["exit_code"] == 0
    revision = langbot("activate_a_skill", {"name": "greet", "description": "Greets", "instructions": "Say hello."})
    command = f"cat /tmp/kept; tail -n 1 /opt/langbot-artifacts/{revision}/SKILL.md"
    assert langbot("use_tool", "exec", {"command": command})["stdout"] == "メモSay hello."
    assert langbot("storage")["size_bytes"] >= len("メモ".encode())


def test_its_servers_come_back_after_a_restart_that_waited_for_a_command(langbot):
    project = langbot.project("probe", {"probe.py": PROBE.read_bytes()})
    langbot("add_server", "probe", {"command": "python3", "args": ["probe.py"], "box": {"host_path": project}})
    daemon, name = langbot.daemon, marker()
    langbot("bind_a_sandbox", "a conversation")
    with ThreadPoolExecutor() as pool:
        # Longer than its four attempts at a server take.
        command = pool.submit(langbot, "use_tool", "exec", {"command": f"sleep {name} & sleep 22; echo done"})
        eventually(lambda: running(name))
        daemon.stop()
        assert command.result()["stdout"] == "done"
    daemon.start()

    def answers():
        with contextlib.suppress(LangBotError):
            return langbot("call", "probe", "say", {"text": "back"}) == "back"

    eventually(answers, 180)
