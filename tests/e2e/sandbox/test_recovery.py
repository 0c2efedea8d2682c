"""After each mishap, the next connection works with no one's help."""

import contextlib
import os
import signal
import subprocess
import time

import pytest
from websockets.exceptions import InvalidStatus

from tests.support.engines import OwnEngine
from tests.support.harness import RefusedError, as_root, docker_only, engine, eventually
from tests.support.images import PYTHON_IMAGE
from tests.support.index import wheel

SILENT = {"code": "stay_silent = True", "variables": {}}


def project_with_a_library(daemon, name, megabytes=0):
    filename, content = wheel(name, "1.0", code=f"# {'x' * (megabytes << 20)}")
    return daemon.project({filename: content, "requirements.txt": f"./{filename}"})


@docker_only
@as_root
@pytest.mark.timeout(900)
@pytest.mark.parametrize("outages", [2, pytest.param(20, marks=pytest.mark.integration)])
def test_the_engine_drops_out_and_the_server_comes_back_each_time(start_daemon, outages):
    with contextlib.closing(OwnEngine(PYTHON_IMAGE)) as own:
        daemon = start_daemon({"image": PYTHON_IMAGE}, {"DOCKER_HOST": own.url})
        name = daemon.add_probe(network="deny")
        for outage in range(outages):
            peer = daemon.connect(name)
            peer.send("run", SILENT)
            assert peer.value("1 + 1") == 2
            own.stop(signal.SIGKILL if outage in (3, outages - 1) else signal.SIGTERM)
            assert peer.receive()["error"]["data"]["message"] == "The server's session went away."
            with pytest.raises(RefusedError) as error:
                daemon.open(name)
            assert (error.value.code, daemon.http.get("/readyz").status_code) == ("backend_unavailable", 503)
            own.start()
        assert daemon.open(name).value("1 + 1") == 2
        assert "in a row" not in daemon.log(name)
        eventually(lambda: len(own.client.containers.list(all=True, ignore_removed=True)) == 1)
        daemon.stop()


@docker_only
def test_a_container_that_is_removed_by_hand_is_replaced_whether_busy_or_idle(start_daemon):
    daemon = start_daemon()
    name = daemon.add_probe()
    with contextlib.closing(engine()) as client:
        for is_busy in (True, False) * 3:
            peer = daemon.open(name)
            peer.send("run", SILENT)
            peer.value("1")
            if not is_busy:
                peer.close()
                eventually(lambda: not daemon.processes(name))
            (container,) = daemon.sandboxes()
            client.api.remove_container(container["Id"], force=True)
            assert not is_busy or peer.receive()["error"]["data"]["message"] == "The server's session went away."
    assert daemon.open(name).value("1 + 1") == 2
    assert len(daemon.request("GET", "/v1/sessions")["sessions"]) == 1


def test_after_a_power_cut_an_environment_that_had_not_reached_the_disk_is_built_again(start_daemon):
    daemon = start_daemon()
    safe, lost = (
        daemon.add_probe(project_with_a_library(daemon, each), install_network="off") for each in ("safe", "lost")
    )
    environments = daemon.home / "state/environments"
    daemon.open(safe)
    eventually(lambda: not list(environments.glob("*/unflushed")))
    daemon.open(lost)
    daemon.process.kill()
    older, newer = daemon.environments()
    # What a power cut leaves: another boot, and files that have names and no content.
    (environments / newer / "unflushed").write_text("an earlier boot")
    next((environments / newer).rglob("lost.py")).write_text("")

    daemon.start()
    assert daemon.environments() == [older]
    assert daemon.open(lost).value("__import__('lost').VERSION") == daemon.open(safe).value(
        "__import__('safe').VERSION"
    )


def test_a_crash_loop_is_slowed_and_a_healthy_spell_or_a_restart_ends_that(start_daemon):
    daemon = start_daemon()
    name, other = daemon.add_probe(), daemon.add_probe()

    def crash(server=name):
        """How many failures the start was held back for."""
        before = daemon.log(server)
        with pytest.raises(RefusedError, match="status 1"):
            daemon.open(server).run("sys.exit(1)")
        words = daemon.log(server).removeprefix(before).partition(" times in a row")
        return int(words[0].split()[-1]) if words[1] else 0

    assert [crash() for _ in range(4)] == [0] * 4
    # A slow machine may have spent a short wait before it asks again.
    eventually(lambda: crash() > 4, 120)
    assert crash(other) == 0
    daemon.cli("restart", name)
    assert [crash() for _ in range(3)] == [0] * 3

    daemon.reload(limits={"healthy_after_sec": 2})
    healthy = daemon.open(name)
    time.sleep(2)
    with pytest.raises(RefusedError):
        healthy.run("sys.exit(1)")
    assert [crash() for _ in range(3)] == [0] * 3


@as_root
def test_a_full_disk_is_named_damages_nothing_and_spares_what_runs(start_daemon, tmp_path):
    (state := tmp_path / "home/state").mkdir(parents=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=200m", "boxd-test", state], check=True)
    try:
        daemon = start_daemon({"listen": "127.0.0.1:0"}, folder=tmp_path)
        token = daemon.cli("token", "create", "leaked").stdout.strip()
        kept, unstaged = daemon.add_probe(), daemon.add_probe()
        uninstalled = daemon.add_probe(project_with_a_library(daemon, "large", 20), install_network="off")
        daemon.prepare(daemon.add_probe(project_with_a_library(daemon, "small"), install_network="off"))
        running, environments = daemon.open(kept), daemon.environments()
        (doomed := daemon.connect(kept, token=token)).value("1")

        def fill(but):
            (state / "filler").unlink(missing_ok=True)
            # The daemon writes its logs meanwhile, so the free space cannot be known beforehand.
            with (state / "filler").open("wb", buffering=0) as filler:
                with contextlib.suppress(OSError):
                    while filler.write(bytes(1 << 20)):
                        pass
                filler.truncate(filler.tell() - but)

        def refused(action, *args):
            with pytest.raises(RefusedError) as error:
                action(*args)
            return error.value.code

        fill(but=5 << 20)
        assert refused(daemon.open, uninstalled) == "disk_full"
        fill(but=0)
        assert refused(daemon.open, unstaged) == "disk_full"
        assert refused(daemon.add, {"command": "server", "args": ["x" * 100_000]}, kept) == "disk_full"
        assert refused(daemon.request, "POST", "/v1/secrets", {"name": "a", "value": "b"}) == "disk_full"
        daemon.request("DELETE", "/v1/tokens/leaked")
        assert doomed.closing()[0] == 1008
        with pytest.raises(InvalidStatus, match="401"):
            daemon.connect(kept, token=token)
        assert running.value("print('x\\n' * 9000, file=sys.stderr) or 2") == 2
        assert daemon.environments() == environments

        (state / "filler").unlink()
        assert daemon.open(uninstalled).value("__import__('large').VERSION") == "1.0"
        daemon.stop()
        fill(but=0)
        daemon.start()
        assert daemon.request("GET", f"/v1/servers/{kept}")["args"] == ["probe.py"]
        (state / "filler").unlink()
        with pytest.raises(InvalidStatus, match="401"):
            daemon.connect(kept, token=token)
        assert daemon.open(kept).value("sys.argv[1:]") == daemon.open(unstaged).value("sys.argv[1:]") == []
        daemon.stop()
    finally:
        subprocess.run(["umount", "--lazy", state], check=True)


def test_the_cache_keeps_within_its_bound_and_never_drops_a_saved_servers_environment(start_daemon):
    daemon = start_daemon({"limits": {"max_cache_mb": 8}})
    saved = daemon.add_probe(project_with_a_library(daemon, "saved", 3), install_network="off")
    daemon.prepare(saved)
    kept = daemon.environments()
    for library in ("older", "newer"):
        box = {"host_path": str(project_with_a_library(daemon, library, 3)), "install_network": "off"}
        unsaved = daemon.request("POST", "/v1/servers", {"command": "python3", "args": ["probe.py"], "box": box})
        peer = daemon.open(unsaved["name"])
    newest = daemon.environments()[-1]
    eventually(lambda: daemon.environments() == [*kept, newest])

    daemon.reload(limits={"max_cache_mb": 1})
    daemon.open(saved)
    eventually(lambda: "alone are above limits.max_cache_mb" in daemon.output.read_text())
    eventually(lambda: not os.listdir(daemon.home / "state/stages"))
    assert daemon.environments() == kept
    assert peer.value("__import__('newer').VERSION") == daemon.open(saved).value("__import__('saved').VERSION")
