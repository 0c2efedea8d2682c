"""A server that logs in by itself: its address is shown while it waits, and its login is kept."""

import contextlib
import json
import re
import socket
import subprocess
import time
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import httpx2
import pytest

from tests.support.harness import RefusedError

SERVER = (Path(__file__).parents[2] / "support/servers/logging_in.py").read_text()
CLIENT_ID = "1234-notes.apps.example.com"
CALL = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "code"}}) + "\n"


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def add(daemon, port, *args, ports=None, **spec):
    box = {"host_path": str(daemon.project({"server.py": SERVER})), "ports": [port] if ports is None else ports}
    command = {"command": "python3", "args": ["server.py", str(port), *args], "env": {"CLIENT_ID": CLIENT_ID}}
    return daemon.add({**command, "box": box, **spec})


@contextlib.contextmanager
def command(daemon, *args):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    env = daemon.env | {"CLIENT_ID": CLIENT_ID}
    with subprocess.Popen([*daemon.program, *map(str, args)], env=env, text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def next_warning(process):
    return next(line for line in process.stderr if line.startswith("warning:"))


def log_in(warning):
    """Do what the browser does once its user has agreed."""
    assert "trust login.example.com" in warning
    query = parse_qs(urlsplit(re.search(r"https://\S+", warning)[0]).query)
    assert query["client_id"] == [CLIENT_ID]
    httpx2.get(query["redirect_uri"][0] + "?code=the-code", trust_env=False).raise_for_status()


@pytest.mark.slow_on_docker
def test_the_login_of_a_saved_server_is_kept_over_a_restart_of_the_daemon(start_daemon, port):
    daemon = start_daemon()
    name = add(daemon, port, "xdg-open")
    with command(daemon, "test", name) as testing:
        log_in(next_warning(testing))
        assert testing.wait(60) == 0

    daemon.stop()
    daemon.start()
    called = daemon.cli("call", name, "code")
    assert called.stdout.strip() == "the-code"
    assert "log in" not in called.stderr


@pytest.mark.backend_independent
def test_the_login_of_a_wrapped_entry_is_kept_over_a_restart_of_the_daemon(start_daemon, port):
    daemon = start_daemon()
    script = daemon.project({"server.py": SERVER}) / "server.py"
    words = [
        "run",
        "--name",
        "notes",
        "--port",
        port,
        "--env",
        "CLIENT_ID",
        "--",
        "python3",
        script,
        port,
        "webbrowser",
    ]
    with command(daemon, *words) as running:
        log_in(next_warning(running))
        assert "the-code" in running.communicate(CALL, timeout=60)[0]

    daemon.stop()
    daemon.start()
    again = daemon.cli(*words, env={"CLIENT_ID": CLIENT_ID}, input=CALL)
    assert "the-code" in again.stdout
    assert "log in" not in again.stderr


@pytest.mark.backend_independent
def test_a_call_outlasts_its_timeout_while_the_server_waits_for_a_login(daemon, port):
    name = add(daemon, port, "stdout", "in-a-call", tool_timeout_sec=2)
    with command(daemon, "call", name, "code") as calling:
        warning = next_warning(calling)
        time.sleep(2.2)
        log_in(warning)
        assert calling.communicate(timeout=60)[0].strip() == "the-code"


@pytest.mark.backend_independent
def test_a_callback_port_that_the_server_lacks_is_named(daemon, port):
    name = add(daemon, port, "stderr", ports=[])
    with command(daemon, "tools", name) as listing:
        assert "asks you to log in" in next_warning(listing)
        assert f"`boxd edit {name} --port {port}`" in next_warning(listing)


@pytest.mark.backend_independent
def test_a_server_that_dies_for_want_of_a_browser_is_told_to_get_a_port(daemon, port):
    name = add(daemon, port, "webbrowser", ports=[])
    with pytest.raises(RefusedError) as error:
        daemon.connect(name).request("initialize")
    assert f"boxd edit {name} --port PORT" in error.value.hint


@pytest.mark.backend_independent
def test_the_route_that_tests_a_spec_streams_the_address_while_the_server_waits(daemon, port):
    box = {"host_path": str(daemon.project({"server.py": SERVER})), "ports": [port]}
    spec = {"command": "python3", "args": ["server.py", port, "stdout"], "env": {"CLIENT_ID": CLIENT_ID}, "box": box}
    with daemon.http.stream("POST", "/v1/drafts/test", json=spec) as reply:
        events = map(json.loads, reply.iter_lines())
        log_in(next(event for event in events if event.get("code") == "login_address")["message"])
        assert list(events)[-1]["event"] == "done"
