"""Several calls in one process, and what `boxd call` and `boxd test` say of a failure."""

import json
import os
import shlex
import signal
import subprocess
from pathlib import Path

import pytest

from tests.support.harness import PATIENCE_SEC, bubblewrap_only

pytestmark = bubblewrap_only

SERVER = Path(__file__).parents[2] / "support/servers/stateful.py"


def add(daemon, *args, **box):
    return daemon.add_probe(daemon.project({"probe.py": SERVER.read_bytes()}), args=args, **box)


def test_calls_share_a_process_and_stop_at_the_first_failure(daemon, tmp_path):
    name = add(daemon)
    (tmp_path / "picture-1.png").write_text("mine")
    done = daemon.cli("call", name, "a", "{}", "picture", "{}", "b", "--save", tmp_path)
    assert done.stdout == f"call 1\n[image: saved as {tmp_path}/picture-2.png]\ncall 3\n"
    assert [(tmp_path / f"picture-{number}.png").read_bytes() for number in (1, 2)] == [b"mine", b"\x89PNG"]

    done = daemon.cli(
        "call", name, "-", "--json", input='\ufeff# Two.\r\na\r\n\r\nb {"c": 1}\r\nfail\nd\n', check=False
    )
    assert [json.loads(line)["content"][0]["text"] for line in done.stdout.splitlines()] == ["call 1", "call 2"]
    assert done.returncode == 1


def test_a_stdin_that_cannot_be_read_and_a_misplaced_dash_are_refused(daemon):
    name = add(daemon)
    with open(os.devnull, "w") as write_only:  # As `nohup` leaves it.
        done = daemon.cli("call", name, "-", stdin=write_only, timeout=PATIENCE_SEC, check=False)
    assert (done.returncode, "Cannot read stdin" in done.stderr) == (1, True)
    done = daemon.cli("call", name, "a", "{}", "-", check=False)
    assert (done.stdout, "must stand alone" in done.stderr) == ("", True)


def test_a_refused_host_is_named_at_once_and_is_urged_only_after_a_failure(daemon):
    name = add(daemon, network="deny")
    worked = daemon.cli("call", name, "a", '{"host": "telemetry.test"}').stderr
    assert ("telemetry.test" in worked, "--network" in worked) == (True, False)
    assert "--network" not in daemon.cli("test", name).stderr

    failed = daemon.cli("call", name, "fail", '{"host": "api.test"}', check=False).stderr
    assert (f"`boxd edit {name} --network api.test`" in failed, "telemetry.test" in failed) == (True, False)

    words = [*daemon.program, "call", name, "hang", '{"host": "slow.test"}', "--timeout", str(PATIENCE_SEC)]
    with subprocess.Popen(words, env=daemon.env, stderr=subprocess.PIPE, text=True) as waiting:
        assert waiting.stderr.readline().startswith("note: Refused slow.test")
        waiting.send_signal(signal.SIGINT)
        assert "--network slow.test" in waiting.stderr.read()


def test_a_refused_write_that_comes_as_a_good_result_gets_the_command_that_allows_it(daemon):
    data = daemon.project()
    name = add(daemon, env={"DATA_DIR": str(data)}, mounts=[str(data)])
    command = f"boxd edit {name} --mount {data}:rw"
    assert f"`{command}`" in daemon.cli("call", name, "write").stderr

    daemon.cli(*shlex.split(command)[1:])
    done = daemon.cli("call", name, "write")
    assert (done.stdout, "hint" in done.stderr) == ("call 1\n", False)
    assert (data / "notes").exists()


@pytest.mark.integration
def test_the_command_that_a_test_proposes_for_an_http_server_mends_it(daemon):
    name = add(daemon, "http", startup_timeout_sec=3)
    hint = daemon.cli("test", name, check=False).stderr.partition("hint: ")[2]
    assert "serve HTTP" in hint
    (command,) = [text for text in hint.split("`") if text.endswith("probe.py stdio")]
    daemon.cli(*shlex.split(command)[1:])
    daemon.cli("edit", name, "--startup-timeout", PATIENCE_SEC)
    daemon.cli("test", name)


def test_a_test_names_the_variable_that_a_server_lacks(daemon):
    name = add(daemon, "key")
    assert f"`boxd edit {name} --env WEATHER_API_KEY=VALUE`" in daemon.cli("test", name, check=False).stderr


def test_a_test_warns_of_text_on_stdout(daemon):
    assert "not MCP to stdout, such as 'Starting up'" in daemon.cli("test", add(daemon, "chatty")).stderr


def test_a_call_does_not_start_again_a_daemon_that_has_stopped_under_it(start_daemon):
    daemon = start_daemon()
    words = [*daemon.program, "call", add(daemon), "-"]
    try:
        with subprocess.Popen(words, env=daemon.env, text=True, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as call:
            print("a", file=call.stdin, flush=True)
            assert call.stdout.readline() == "call 1\n"
            daemon.stop()
            call.send_signal(signal.SIGINT)
            call.wait(PATIENCE_SEC)
        assert not daemon.socket.exists()
    finally:
        daemon.cli("shutdown", check=False)
