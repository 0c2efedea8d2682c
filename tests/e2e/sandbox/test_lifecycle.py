"""Deadlines, stopping, and what is left afterwards."""

import json
import os
import time

import pytest

from tests.support.harness import KILL_ALL, RefusedError, eventually, marker, running

pytestmark = pytest.mark.stdio

HANGING_HOOK = {
    "package.json": json.dumps(
        {"dependencies": {"x": "file:x"}, "scripts": {"postinstall": "echo building for ever; sleep 600"}}
    ),
    "x/package.json": '{"name": "x", "version": "1.0.0"}',
}


def test_a_hanging_start_ends_at_the_deadline_and_spares_its_neighbour(daemon):
    neighbour, hanging = daemon.probe(), marker()
    hang = "import sys, time\nprint('warming up', file=sys.stderr)\ntime.sleep(600)"
    name = daemon.add_probe(daemon.project({"probe.py": hang}), args=[hanging], startup_timeout_sec=4)
    peer = daemon.connect(name)
    eventually(lambda: running(hanging))
    with pytest.raises(RefusedError) as error:
        peer.request("initialize")
    assert (error.value.code, error.value.phase, error.value.log) == ("startup_timeout", "start", "warming up")
    assert "startup_timeout_sec (4 s)" in error.value.message
    assert not running(hanging)
    assert neighbour.value("1 + 1") == 2


def test_the_start_clock_does_not_run_until_a_request_waits(daemon):
    daemon.probe()
    peer = daemon.connect(daemon.add_probe(startup_timeout_sec=4))
    time.sleep(5)
    assert peer.value("1 + 1") == 2


def test_a_hanging_install_ends_at_the_deadline_and_spares_its_neighbour(start_daemon):
    daemon = start_daemon()
    neighbour = daemon.probe()
    project = daemon.project(HANGING_HOOK)
    name = daemon.add({"command": "node", "args": [f"{project}/index.js"], "box": {"startup_timeout_sec": 15}})
    peer = daemon.connect(name)
    peer.send("initialize")
    eventually(lambda: len(daemon.sandboxes()) == 2)
    assert neighbour.value("1 + 1") == 2
    error = peer.receive()["error"]["data"]
    assert (error["code"], error["phase"]) == ("startup_timeout", "install")
    assert error["log"].endswith("building for ever")
    assert len(daemon.sandboxes()) == 1
    assert daemon.environments() == []
    assert neighbour.value("1 + 1") == 2


def test_stopping_closes_stdin_first_then_sends_sigterm(daemon):
    name = daemon.add_probe()
    peer = daemon.open(name)
    peer.run("""
        import atexit, signal, time
        signal.signal(signal.SIGTERM, lambda *_: (print("got SIGTERM", file=sys.stderr), os._exit(0)))
        atexit.register(lambda: (print("got EOF", file=sys.stderr), time.sleep(600)))
    """)
    peer.close()
    eventually(lambda: not daemon.processes(name))
    assert [line for line in daemon.log(name).splitlines() if line.startswith("got")] == ["got EOF", "got SIGTERM"]


def test_a_server_that_ignores_eof_and_sigterm_and_its_detached_grandchild_are_gone_after_stop(daemon):
    stubborn, grandchild = marker(), marker()
    neighbour, name = daemon.probe(), daemon.add_probe(args=[stubborn])
    daemon.open(name).run(f"""
        import atexit, signal, time
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        atexit.register(time.sleep, 600)
        os.system("setsid sh -c 'sleep {grandchild} &' </dev/null >/dev/null 2>&1")
    """)
    assert running(stubborn)
    eventually(lambda: running(grandchild))
    assert daemon.request("POST", f"/v1/servers/{name}/restart") == {"stopped": 1}
    assert not running(stubborn) + running(grandchild)
    assert neighbour.value("1 + 1") == 2


def test_a_server_that_fights_its_reaper_is_still_gone_after_stop(daemon):
    fighter = marker()
    name = daemon.add_probe(args=[fighter], session_group="fight")
    fight = "import signal\nsignal.signal(15, signal.SIG_IGN)\nsend({'jsonrpc': '2.0', 'id': id, 'result': 1})"
    daemon.open(name).run(f"{fight}\nwhile True: {KILL_ALL}")
    assert running(fighter)
    daemon.request("POST", f"/v1/servers/{name}/restart")
    assert not running(fighter)


def test_an_edit_stops_the_processes_and_saving_the_same_spec_does_not(daemon):
    name = daemon.add_probe(network="on", env={"KEY": "value"})
    peer = daemon.open(name)
    daemon.request("PUT", f"/v1/servers/{name}", daemon.request("GET", f"/v1/servers/{name}"))
    assert peer.value("os.environ['KEY']") == "value"
    peer.send("run", {"code": "stay_silent = True", "variables": {}})
    eventually(lambda: peer.value("1"))
    daemon.request("PATCH", f"/v1/servers/{name}", {"box": {"network": "off"}})
    assert peer.receive()["error"]["data"]["message"] == "The server was edited."
    assert daemon.open(name).value("[len(__import__('socket').if_nameindex()), os.environ['KEY']]") == [1, "value"]


def test_after_kill_9_no_sandbox_is_left_and_another_daemons_are_untouched(start_daemon):
    daemon, other = start_daemon(), start_daemon()
    bystander = other.probe()
    daemon.probe().run("import atexit, time; atexit.register(time.sleep, 600)")
    daemon.probe(session="private", network="on")
    installing = daemon.add({"command": "node", "args": [f"{daemon.project(HANGING_HOOK)}/index.js"]})
    daemon.connect(installing)
    eventually(lambda: "building for ever" in daemon.log(installing), 60)
    assert len(daemon.sandboxes()) == 3
    daemon.process.kill()
    eventually(lambda: not daemon.sandboxes(), 5)

    daemon.start()
    assert daemon.environments() == []
    assert daemon.probe().value("1 + 1") == bystander.value("1 + 1") == 2


def test_shutdown_tells_clients_why_and_leaves_nothing(start_daemon):
    daemon = start_daemon()
    peer = daemon.probe()
    peer.send("run", {"code": "stay_silent = True", "variables": {}})
    peer.value("1")
    daemon.probe(session="private")
    daemon.cli("shutdown")
    assert daemon.sandboxes() == []
    assert peer.receive()["error"]["data"]["message"] == "The daemon is shutting down."
    assert daemon.process.wait(30) == 0


def test_clients_that_leave_at_any_moment_leak_nothing(start_daemon):
    daemon = start_daemon()
    leaving = marker()
    names = [daemon.add_probe(args=[leaving]), daemon.add_probe(args=[leaving], session="private")]
    daemon.probe()

    def held():
        descriptors = f"/proc/{daemon.process.pid}/fd"
        paths = [os.path.realpath(f"{descriptors}/{name}") for name in os.listdir(descriptors)]
        pipes = [path for path in paths if "/io-" in path or "pipe:" in path]
        return len(pipes), len(daemon.sandboxes()), running(leaving)

    before = held()
    for step in range(24):
        peer = daemon.connect(names[step % 2])
        time.sleep(step * 0.015)
        peer.close()
    eventually(lambda: not any(map(daemon.processes, names)), 60)
    eventually(lambda: held() == before)


def test_an_unsaved_server_is_gone_after_its_last_client(daemon):
    name = daemon.request("POST", "/v1/servers", {"command": "python3", "args": [f"{daemon.project()}/probe.py"]})[
        "name"
    ]
    first, second = daemon.open(name), daemon.open(name)
    first.close()
    eventually(lambda: daemon.processes(name) == 1)
    assert name not in daemon.http.get("/v1/servers").text
    second.close()
    eventually(lambda: daemon.http.get(f"/v1/servers/{name}").status_code == 404)
