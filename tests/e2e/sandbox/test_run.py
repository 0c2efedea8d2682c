"""`boxd run`, which stands in for the server's own process."""

import asyncio
import contextlib
import json
import shutil
import signal
import subprocess
import sys

import pytest
from mcp import Client, MCPError, stdio_client, types

from tests.support.harness import PATIENCE_SEC, REPOSITORY, Peer, bubblewrap_only, eventually, marker, running

pytestmark = [pytest.mark.anyio, pytest.mark.backend_independent]

FILESYSTEM = ("npx", "-y", "@modelcontextprotocol/server-filesystem")
MEMORY = ("npx", "-y", "@modelcontextprotocol/server-memory")


class Stdio:
    """Gives a `Peer` the pipes of a process."""

    def __init__(self, process):
        self.process = process

    def send(self, frame):
        print(frame, file=self.process.stdin, flush=True)

    def recv(self, _):
        return self.process.stdout.readline()


@pytest.fixture
def run(daemon):
    """Starts `boxd run`, and gives the process with a peer on it."""
    with contextlib.ExitStack() as stack:

        def start(*args, cwd="/", env=None):
            pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
            argv = [*daemon.program, "run", *map(str, args)]
            process = subprocess.Popen(argv, cwd=cwd, env=daemon.env | (env or {}), text=True, **pipes)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process, Peer(Stdio(process))

        yield start


def probe(daemon, *args, files=None):
    return "--", "python3", daemon.project(files) / "probe.py", *args


def request(number, code):
    call = {"jsonrpc": "2.0", "id": number, "method": "run", "params": {"code": code, "variables": {}}}
    return json.dumps(call) + "\n"


@contextlib.asynccontextmanager
async def editor(daemon, log, *args, cwd="/", **options):
    with log.open("a") as errors:
        async with Client(stdio_client(daemon.editor_entry(*args, cwd=cwd), errors), **options) as client:
            yield client


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_the_sdk_calls_a_python_project_named_by_a_relative_path(daemon, tmp_path, mode):
    folder = shutil.copytree(REPOSITORY / "examples/notes", daemon.root / f"notes-{mode}")
    async with editor(daemon, tmp_path / "log", "--", "python", "server.py", cwd=folder, mode=mode) as client:
        await client.call_tool("add_note", {"text": "検索" * 400_000})
        assert (await client.call_tool("read_notes")).content[0].text == "検索" * 400_000 + "\n"


async def test_a_root_that_the_client_advertises_and_that_is_not_mounted_takes_no_write(daemon, tmp_path):
    mounted, advertised = daemon.project(), daemon.project()

    async def roots(context):
        return types.ListRootsResult(
            roots=[types.Root(uri=path.as_uri()) for path in (mounted, advertised, daemon.root)]
        )

    args = ("--mount", f"{mounted}:rw", "--", *FILESYSTEM, mounted)
    async with editor(daemon, tmp_path / "log", *args, mode="legacy", list_roots_callback=roots) as client:
        # The parent is there, since the mount lies in it, and so the server takes it for a root.
        while f"{daemon.root}\n" not in (await client.call_tool("list_allowed_directories")).content[0].text + "\n":
            await asyncio.sleep(0.05)
        for folder in (mounted, advertised, daemon.root):
            result = await client.call_tool("write_file", {"path": f"{folder}/new.txt", "content": "text"})
            assert (bool(result.is_error), (folder / "new.txt").exists()) == (folder != mounted, folder == mounted)
    assert f"Add --mount {daemon.root}:rw" in (tmp_path / "log").read_text()


async def test_a_server_that_keeps_data_beside_its_code_keeps_it_in_its_home(daemon, tmp_path):
    entities = {"entities": [{"name": "Ada", "entityType": "person", "observations": []}]}
    async with editor(daemon, tmp_path / "log", "--", *MEMORY) as client:
        assert not (await client.call_tool("create_entities", entities)).is_error
    async with editor(daemon, tmp_path / "log", "--", *MEMORY) as client:
        assert "Ada" in (await client.call_tool("read_graph", {})).content[0].text
    async with editor(daemon, tmp_path / "log", "--no-persist", "--", *MEMORY) as client:
        assert (await client.call_tool("create_entities", entities)).is_error
    assert "--mount DIR:rw --env MEMORY_FILE_PATH=DIR/memory.jsonl" in (tmp_path / "log").read_text()


async def test_a_refusal_is_the_answer_to_the_editors_first_request(daemon, tmp_path):
    with pytest.raises(ExceptionGroup) as raised:
        async with editor(daemon, tmp_path / "log", "--mount", tmp_path, "--", "python3"):
            pass
    assert raised.group_contains(MCPError, match=f"boxd allow {tmp_path}")
    assert f"boxd allow {tmp_path}" in (tmp_path / "log").read_text()


def test_stdout_has_messages_alone_and_the_rest_goes_to_stderr(daemon):
    code = "print('a banner', flush=True); print('a \\x1b[2Jcomplaint', file=sys.stderr); result = 1"
    done = daemon.cli("run", *probe(daemon, files={"requirements.txt": "six==1.16.0"}), input=request(1, code))
    assert [json.loads(line) for line in done.stdout.splitlines()] == [{"jsonrpc": "2.0", "id": 1, "result": 1}]
    assert all(text in done.stderr for text in ("Installing", "a banner\n", "a complaint\n"))


def test_relative_paths_mean_what_they_meant_to_the_caller(daemon, run):
    project, data = daemon.project({"conf/app.ini": "setting"}), daemon.project({"a.txt": "data"})
    words = ("--mount", f"../{data.name}", "--", "python3", "probe.py", "conf/app.ini", f"--in=../{data.name}/a.txt")
    _, peer = run(*words, "owner/repo", cwd=project)
    read = "[open(word.removeprefix('--in=')).read() for word in sys.argv[1:3]]"
    assert peer.value(f"[*{read}, sys.argv[3], open('conf/app.ini').read()]") == [
        "setting",
        "data",
        "owner/repo",
        "setting",
    ]


def test_env_passes_the_named_values_alone_and_as_they_are(daemon, run):
    value = "it's ${secret:x} $HOME\n検索"
    process, peer = run("-e", "KEY", "-e", "GIVEN=1", "-e", "UNSET", *probe(daemon), env={"KEY": value, "OTHER": "1"})
    assert peer.value("[os.environ.get(name) for name in ('KEY', 'GIVEN', 'OTHER', 'UNSET')]") == [
        value,
        "1",
        None,
        None,
    ]
    assert "UNSET is not set here" in process.communicate()[1]


def test_a_host_path_that_the_server_will_not_see_gets_the_mount_to_add(daemon):
    docs, data = daemon.project(), daemon.project()
    args = ("-e", f"STORE={data}/notes.db", *probe(daemon, f"--docs={docs}"))
    warned = daemon.cli("run", *args, input="").stderr
    assert f"Add --mount {docs}.\n" in warned
    assert f"Add --mount {data}:rw.\n" in warned
    code = "result = [os.listdir(sys.argv[1][7:]), open(os.environ['STORE'], 'w').close()]"
    done = daemon.cli("run", "--mount", docs, "--mount", f"{data}:rw", *args, input=request(1, code))
    assert json.loads(done.stdout)["result"] == [["probe.py"], None]
    assert (data / "notes.db").exists()
    assert "--mount" not in done.stderr


def test_the_end_of_stdin_lets_pending_replies_out_first(daemon):
    # Like those on the official SDKs, this server drops its work at the end of its input, and outlasts the grace.
    late = """if 1:
        import threading
        stay_silent = True
        timer = threading.Timer(5, send, [{"jsonrpc": "2.0", "id": id, "result": "late"}])
        timer.daemon = True
        timer.start()
    """
    done = daemon.cli("run", *probe(daemon), input=request(1, late) + request(2, "result = 'soon'").strip())
    assert [json.loads(line)["result"] for line in done.stdout.splitlines()] == ["soon", "late"]


@pytest.mark.parametrize(("code", "status"), [("sys.exit(0)", 0), ("sys.exit(7)", 7), ("os.abort()", 134)])
def test_the_exit_status_passes_through(daemon, run, code, status):
    process, peer = run(*probe(daemon))
    peer.send("run", {"code": code, "variables": {}})
    assert peer.receive()["error"]["data"]["code"] == "process_exited"
    assert process.wait(PATIENCE_SEC) == status


def test_signals_reach_the_server_and_its_answer_to_them_passes_through(daemon, run):
    process, peer = run(*probe(daemon))
    peer.run("""
        import signal
        got = []
        for number in (signal.SIGHUP, signal.SIGINT, signal.SIGUSR1):
            signal.signal(number, lambda number, _: got.append(number))
        signal.signal(signal.SIGTERM, lambda *_: os._exit(42))
    """)
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGUSR1):
        process.send_signal(number)
        eventually(lambda number=number: number in peer.value("got"))
    process.terminate()
    assert process.wait(PATIENCE_SEC) == 42


def test_a_server_dies_of_sigterm_as_it_would_bare_and_outlives_no_sigkill(daemon, run):
    for number, status in (signal.SIGTERM, 143), (signal.SIGKILL, -9):
        process, peer = run(*probe(daemon, mark := marker()))
        assert peer.value("sys.argv[1]") == mark
        process.send_signal(number)
        assert process.wait(PATIENCE_SEC) == status
        eventually(lambda mark=mark: not running(mark))


def test_a_saved_server_runs_by_name_with_its_tool_filter(daemon, run):
    name = daemon.add_probe()
    for hidden, listed in (["other"], ["say"]), (["say"], []):
        daemon.request("PATCH", f"/v1/servers/{name}", {"disabled_tools": hidden})
        _, peer = run(name)
        assert [tool["name"] for tool in peer.request("tools/list")["tools"]] == listed
        peer.send("tools/call", {"name": "say", "arguments": {"text": "hi"}})
        assert ("result" in peer.receive()) == bool(listed)


def test_a_name_gives_an_unsaved_server_a_log_and_a_home_of_its_own(daemon):
    def count(name):
        code = "path = os.path.expanduser('~/runs'); open(path, 'a').write('x'); print('counted', file=sys.stderr)"
        asked = request(1, code) + request(2, "result = open(path).read()")
        return json.loads(daemon.cli("run", "--name", name, "--persist", *words, input=asked).stdout.splitlines()[1])

    words = probe(daemon)
    assert [count(name)["result"] for name in ("first", "second", "first")] == ["x", "x", "xx"]
    assert daemon.cli("logs", "first").stdout.count("counted") == 2


@pytest.mark.parametrize(
    "words",
    [
        ["python3 probe.py"],
        ["cmd", "/c", "py", "-3", "probe.py"],
        ["env", "A=1", ".venv/bin/python", "probe.py"],
        [r".venv\Scripts\python.exe", "probe.py"],
        ["/home/nobody/.local/bin/uv", "run", "probe.py"],
        ["bash", "run.sh"],
        ["./run.sh"],
    ],
    ids=" ".join,
)
def test_a_command_runs_as_people_write_it_and_the_hosts_venv_is_untouched(daemon, run, words):
    files = {".venv/bin/python": "not a program", ".venv/pyvenv.cfg": "", "run.sh": "#!/bin/sh\nexec python3 probe.py"}
    project = daemon.project(files)
    (project / "run.sh").chmod(0o755)
    before = {path: path.stat().st_mtime_ns for path in project.rglob("*")}
    assert run("--", *words, cwd=project)[1].value("os.path.basename(sys.argv[0])") == "probe.py"
    assert {path: path.stat().st_mtime_ns for path in project.rglob("*")} == before


def test_it_imports_neither_mcp_nor_the_web_stack(daemon):
    argv = [sys.executable, "-X", "importtime", "-m", "boxd", "run", *map(str, probe(daemon))]
    done = subprocess.run(argv, env=daemon.env, input=request(1, "result = 1"), capture_output=True, text=True)
    assert json.loads(done.stdout)["result"] == 1
    loaded = {line.split()[-1].split(".")[0] for line in done.stderr.splitlines() if line.startswith("import time:")}
    assert "websockets" in loaded
    assert not loaded & {"mcp", "fastapi", "starlette", "uvicorn", "docker", "pydantic", "rich", "httpx2", "typer"}


@pytest.mark.parametrize(
    ("words", "status"),
    [(["--no-such-option", "npx", "pkg"], 2), (["--memory-mb", "x", "--", "a"], 2), (["a", "--rw"], 1)],
)
def test_a_mistake_in_the_options_is_the_answer_to_the_first_request(daemon, words, status):
    done = daemon.cli("run", *words, input=request(1, ""), check=False)
    assert "`--`" in json.loads(done.stdout)["error"]["message"]
    assert done.returncode == status


def test_a_script_that_is_named_with_its_object_is_found_and_keeps_it(daemon):
    project = daemon.project({"server.py": "found"})
    script = 'test "$(cat "${1%:*}")" = found && test "${1##*:}" = app'
    (project / "runner").write_text(f"#!/bin/sh\n{script}\n")
    words = ["--", "timeout", "60", "sh", "runner", "server.py:app"]
    assert daemon.cli("run", *words, cwd=project, input="", check=False).returncode == 0


def test_a_mount_inside_the_project_is_reached_by_its_relative_path(daemon, run):
    project = daemon.project({"var/data/a": "old", "var/other": "", "docs/a": "old"})
    _, peer = run("--mount", "var/data:rw", "--mount", "docs", "--", "python3", "probe.py", cwd=project)
    assert peer.value("sorted(os.listdir('var'))") == ["data", "other"]
    (project / "docs/a").write_text("new")
    assert peer.value("open('docs/a').read()") == "new"
    written = [peer.attempt("open(path, 'w').close()", path=f"{folder}/b") for folder in ("var/data", "docs", "var")]
    assert written == ["ok", "EROFS", "EROFS"]
    assert (project / "var/data/b").exists()
    assert daemon.probe(project).value("os.path.islink('docs')") is False


def test_a_server_gets_time_to_tidy_up_after_its_input_and_all_of_its_stderr_is_shown(daemon):
    code = "import sys, time; sys.stdin.read(); time.sleep(3); print(*range(2000), sep='\\n', file=sys.stderr); exit(4)"
    done = daemon.cli("run", "--", "python3", "-c", code, input="", check=False)
    assert done.returncode == 4
    assert done.stderr.splitlines()[:2000] == list(map(str, range(2000)))


@bubblewrap_only
def test_one_that_stays_after_its_input_is_stopped_with_a_warning(daemon):
    assert "after the end of its input" in daemon.cli("run", "--", "sleep", "600", input="").stderr


@bubblewrap_only
def test_a_closed_stderr_puts_nothing_on_stdout(daemon):
    argv = ["sh", "-c", '"$@" 2>&-', "sh", *daemon.program, "run", "--", "python3", "-c", "exit('noise')"]
    done = subprocess.run(argv, env=daemon.env, input="", capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "")


def test_a_python_that_the_sandbox_lacks_is_never_replaced_by_another(daemon):
    done = daemon.cli("run", "--", "python3.99", "-c", "pass", input="", check=False)
    assert done.returncode
    assert "Python 3.99" in done.stderr
