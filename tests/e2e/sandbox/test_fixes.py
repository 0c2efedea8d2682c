"""The command that the CLI prints for a problem is pasted into a shell, and the problem goes away."""

import json
import re
import shlex
import subprocess

import pytest

pytestmark = pytest.mark.slow_on_docker

# A server that needs the memory and the files that its arguments name before it can answer.
SERVER = """
import json, os, sys, time
block = bytearray(b"x") * (int(sys.argv[1]) << 20)
time.sleep(1)  # A watchdog needs a moment.
for directory in sys.argv[2:]:
    os.listdir(directory)
for line in sys.stdin:
    request = json.loads(line)
    if request["method"] == "initialize":
        about = {"name": "needy", "version": "1"}
        result = {"protocolVersion": request["params"]["protocolVersion"], "capabilities": {}, "serverInfo": about}
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)
"""


def needy(daemon, *args):
    return ["python3", daemon.project({"needy.py": SERVER}) / "needy.py", *args]


def first_command(said, label):
    """What stands between the first backticks on a line that starts with the label."""
    return re.search(rf"^{label}: [^`\n]*`([^`]+)`", said, re.MULTILINE)[1]


def paste(daemon, command):
    script = f'boxd() {{ {shlex.join(daemon.program)} "$@"; }}\n{command}'
    subprocess.run(["sh", "-c", script], env=daemon.env, cwd="/", check=True, timeout=120)


def test_a_saved_server_that_runs_out_of_memory_gets_the_command_that_raises_its_limit(daemon):
    daemon.cli("add", "hungry", "--memory-mb", 150, "--", *needy(daemon, 200))
    failed = daemon.cli("test", "hungry", check=False)
    assert failed.returncode == 1
    assert "box.memory_mb" not in failed.stderr
    command = first_command(failed.stderr, "hint")
    assert command == "boxd edit hungry --memory-mb 300"
    paste(daemon, command)
    assert "Tools: 0" in daemon.cli("test", "hungry").stdout


def test_a_server_that_is_not_saved_gets_the_option_that_raises_its_limit(daemon):
    hello = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": {"protocolVersion": "2025-06-18"}})
    command = needy(daemon, 200)
    failed = daemon.cli("run", "--memory-mb", 150, "--", *command, input=hello, check=False)
    assert "error" in json.loads(failed.stdout)
    options = shlex.split(first_command(failed.stderr, "hint"))
    assert "result" in json.loads(daemon.cli("run", "--memory-mb", 150, *options, "--", *command, input=hello).stdout)


def test_the_command_for_an_unseen_path_allows_it_and_keeps_the_other_mounts(daemon):
    mounted = daemon.project()
    unseen = daemon.root.parent / "Ada's notes; $HOME"
    unseen.mkdir()
    saved = daemon.cli("add", "reader", "--mount", mounted, "--", *needy(daemon, 1, mounted, unseen))
    assert daemon.cli("test", "reader", check=False).returncode == 1
    paste(daemon, first_command(saved.stderr, "warning"))
    tested = daemon.cli("test", "reader")
    assert "Tools: 0" in tested.stdout
    assert "will not see" not in tested.stderr


def test_a_call_of_a_disabled_tool_gets_the_command_that_enables_it(daemon):
    daemon.cli("add", "muted", "--disable-tool", "say", "--", "python3", daemon.project() / "probe.py")
    call = ("call", "muted", "say", '{"text": "hello"}')
    failed = daemon.cli(*call, check=False)
    assert failed.returncode == 1
    assert "server failed" not in failed.stderr
    assert first_command(failed.stderr, "hint") == "boxd enable muted say"
    paste(daemon, "boxd enable muted say")
    assert daemon.cli(*call).stdout == "hello\n"


def test_a_call_that_runs_out_of_time_gets_the_limit_and_the_command_that_raises_it(daemon):
    daemon.cli("add", "silent", "--tool-timeout", 0.5, "--", *needy(daemon, 0))
    failed = daemon.cli("call", "silent", "anything", check=False)
    assert "within 0.5 s" in failed.stderr
    assert first_command(failed.stderr, "hint") == "boxd edit silent --tool-timeout 1"


def refused(daemon, *words):
    done = daemon.cli(*words, check=False)
    assert done.returncode == 1
    return done.stderr


def test_a_refused_edit_gets_the_same_edit_with_what_it_lacks(daemon):
    project = daemon.project({"data/a": ""})
    data = f"{project}/data:rw"
    daemon.cli("add", "own", "--", "python3", project / "probe.py")
    edits = [
        (["--memory-mb", 999999], "--memory-mb 8192"),
        (["--rw", "--mount", data], f"--mount {data} --ro"),
        (["--unset", "memory_mb", "--profile", "strict"], "--profile strict --unset memory_mb --unset mounts"),
    ]
    for typed, fixed in edits:
        said = refused(daemon, "edit", "own", *typed)
        assert "{" not in said
        assert first_command(said, "hint") == f"boxd edit own {fixed}"
        paste(daemon, f"boxd edit own {fixed}")

    said = refused(daemon, "edit", "own", "--cwd", "/elsewhere")
    assert first_command(said, "hint").startswith("boxd edit own --cwd /elsewhere --")


def test_a_refused_add_is_repeated_unless_it_may_hold_a_key(daemon):
    said = refused(daemon, "add", "big", "--memory-mb", 999999, "--", "uvx", "tool")
    assert first_command(said, "hint") == "boxd add big --memory-mb 8192 -- uvx tool"
    said = refused(daemon, "add", "big", "--memory-mb", 999999, "-e", "KEY=hunter2", "--", "uvx", "tool")
    assert "`--memory-mb 8192`" in said
    assert "hunter2" not in said


@pytest.mark.parametrize(
    ("line", "option"),
    [
        ("add wrong --pids-limit 1 -- true", "--pids-limit"),
        ("add wrong --network 'a b' -- true", "--network"),
        ("add wrong --url https://a.test --network on", "--network"),
        ("run --pids-limit 1 -- true", "--pids-limit"),
    ],
)
def test_a_wrong_value_is_named_by_the_option_that_was_typed(daemon, line, option):
    said = refused(daemon, *shlex.split(line))
    assert f"error: {option}: " in said
    assert "box." not in said
    assert first_command(said, "hint") == option
