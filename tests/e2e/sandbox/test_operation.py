"""Reloads, stopping, limits and metrics, with servers running."""

import signal
import time

import httpx2
import pytest
from websockets.exceptions import InvalidStatus

from tests.support.harness import RefusedError, eventually

pytestmark = pytest.mark.slow_on_docker

# The probe answers this only once it is sent the notification below.
HELD = "sys.stderr.write('working\\n'); sys.stdin.buffer.readline(); result = 'finished'"
RELEASE = '{"jsonrpc": "2.0", "method": "notifications/progress"}'


def call_in_progress(daemon, code=HELD):
    name = daemon.add_probe()
    peer = daemon.open(name)
    peer.send("run", {"code": code, "variables": {}})
    eventually(lambda: "working" in daemon.log(name))
    return name, peer


def test_sigterm_lets_a_running_call_finish_and_takes_no_new_one(start_daemon):
    daemon = start_daemon()
    (name, peer), idle = call_in_progress(daemon), daemon.probe()
    daemon.process.terminate()
    assert idle.closing()[0] == 1001
    assert daemon.http.get("/readyz").status_code == 503
    with pytest.raises(InvalidStatus, match="503"):
        daemon.connect(name)
    with pytest.raises(RefusedError, match="shutting down"):
        peer.request("echo", {})
    peer.socket.send(RELEASE)
    assert peer.receive()["result"] == "finished"
    assert peer.closing()[0] == 1001
    assert (daemon.process.wait(60), daemon.sandboxes()) == (0, [])


def test_sigterm_waits_for_a_client_that_is_slow_to_read_its_reply(start_daemon):
    daemon = start_daemon()
    name = daemon.add_probe()
    peer = daemon.connect(name, max_queue=1)
    for _ in range(8):
        peer.send("run", {"code": "result = 'x' * (1 << 20)", "variables": {}})
    eventually(lambda: daemon.metrics()["boxd_messages_total server"] == 8)
    daemon.process.terminate()
    time.sleep(4)
    assert [len(peer.receive()["result"]) for _ in range(8)] == [1 << 20] * 8
    assert daemon.process.wait(60) == 0


@pytest.mark.parametrize(("seconds", "signals"), [(1, 1), (3600, 2)], ids=["the deadline", "a second signal"])
def test_a_call_that_never_finishes_does_not_keep_the_daemon(start_daemon, seconds, signals):
    daemon = start_daemon({"limits": {"shutdown_timeout_sec": seconds}})
    _, peer = call_in_progress(daemon, "sys.stderr.write('working\\n'); stay_silent = True")
    for _ in range(signals):
        daemon.process.terminate()
        eventually(lambda: "Stopping." in daemon.output.read_text())
    assert peer.receive()["error"]["data"]["code"] == "stopped"
    assert (daemon.process.wait(60), daemon.sandboxes()) == (0, [])


def test_a_narrowed_policy_stops_what_it_no_longer_allows_and_a_bad_or_wider_one_stops_nothing(start_daemon, tmp_path):
    daemon = start_daemon()
    wide = {
        "allowed_mount_roots": [str(daemon.root), str(tmp_path)],
        "profiles": {"own": {"defaults": {"network": "on"}}},
    }
    daemon.reload(**wide)
    narrowed = {
        "outside allowed_mount_roots": daemon.probe(mounts=[str(tmp_path)]),
        "beyond the hosts": daemon.probe(network=["a.test"]),
        "above the ceiling": daemon.probe(memory_mb=4000),
        "gives it less: network": daemon.probe(profile="own"),
    }
    kept = [daemon.probe(), daemon.probe(network=["b.test"])]

    daemon.configure(alowed_mount_roots=[])
    daemon.process.send_signal(signal.SIGHUP)
    eventually(lambda: "The policy stays as it was" in daemon.output.read_text())
    assert "alowed_mount_roots" in daemon.cli("reload", check=False).stderr
    daemon.reload(**wide | {"profiles": wide["profiles"] | {"default": {"defaults": {"memory_mb": 3000}}}})
    for peer in narrowed.values():
        peer.send("run", {"code": "stay_silent = True", "variables": {}})
        assert peer.value("1") == 1

    daemon.configure(profiles={"default": {"ceilings": {"network": ["b.test"], "memory_mb": 3000}}, "own": {}})
    daemon.process.send_signal(signal.SIGHUP)
    for reason, peer in narrowed.items():
        error = peer.receive()["error"]["data"]
        assert (error["code"], reason in error["message"]) == ("stopped", True), error
    assert [peer.value("1") for peer in kept] == [1, 1]

    def networks():
        return [
            each["network"] for each in daemon.request("GET", "/v1/sessions")["sessions"] if each["network"] != "off"
        ]

    eventually(lambda: networks() == [["b.test"]])


def test_a_reload_that_narrows_nothing_spares_a_server_whose_project_has_moved(start_daemon, tmp_path):
    daemon = start_daemon()
    peer = daemon.probe(project := daemon.project())
    project.rename(daemon.root / "moved")
    daemon.reload(allowed_mount_roots=[str(daemon.root), str(tmp_path)])
    assert peer.value("1") == 1


def test_past_the_limit_on_connections_a_client_is_refused_and_the_operator_is_not(start_daemon):
    daemon = start_daemon({"listen": "127.0.0.1:0", "limits": {"max_connections": 2}})
    name, token = daemon.add_probe(), daemon.cli("token", "create", "use").stdout.strip()
    first, _ = daemon.open(name), daemon.open(name)
    with pytest.raises(InvalidStatus) as refusal:
        daemon.connect(name)
    assert b"limits.max_connections" in refusal.value.response.body
    assert [each["event"] for each in daemon.audit("refusal")] == ["capacity"]
    prometheus = {"Authorization": f"Bearer {daemon.cli('token', 'create', 'm', '--metrics').stdout.strip()}"}
    assert httpx2.get(f"http://{daemon.tcp}/metrics", headers=prometheus, trust_env=False).status_code == 200
    first.close()
    eventually(lambda: daemon.processes(name) == 1)
    assert daemon.connect(name, token=token).value("1") == 1


def test_the_metrics_count_what_happened(start_daemon):
    daemon = start_daemon({"limits": {"max_message_mb": 1}})
    name = daemon.add_probe(network="deny")
    peer, crashing = daemon.open(name), daemon.open(name)
    peer.value("attempt(lambda: __import__('socket').gethostbyname('a.test'))")
    for failing, code in (peer, "result = 'x' * 1100000"), (crashing, "sys.exit(3)"):
        with pytest.raises(RefusedError):
            failing.run(code)
    expected = {
        "boxd_sessions": 1,
        "boxd_processes": 1,
        "boxd_connections": 2,
        f"boxd_process_starts_total {name}": 2,
        f"boxd_process_ends_total process_exited {name}": 1,
        "boxd_start_seconds_count": 2,
        "boxd_refusals_total host_refused": 1,
        "boxd_refusals_total message_too_large": 1,
        "boxd_messages_total client": 5,
        "boxd_messages_total server": 5,
    }
    eventually(lambda: daemon.metrics()["boxd_connections"] == 2)
    assert {key: daemon.metrics()[key] for key in expected} == expected
