"""What servers and installs write is bounded, nothing is deleted for that, and deleted caches come back."""

import contextlib
import json
import os
import shutil
import subprocess

import pytest

from tests.support import langbot
from tests.support.harness import RefusedError, as_root, docker_only, eventually

MEGABYTE = 1024 * 1024
HOME = "import os, time; os.chdir(os.environ['HOME'])\n"
# Each of these takes 40 MB at most, and then waits to be stopped.
WRITERS = {
    "plain": "open('data', 'wb').write(bytes(40 << 20))",
    "allocated": "os.posix_fallocate(os.open('data', os.O_RDWR | os.O_CREAT), 0, 40 << 20)",
    "deleted": "file = open('data', 'wb', 0); os.unlink('data'); file.write(bytes(40 << 20))",
    "closed": "os.mkdir('closed', 0o300); open('closed/data', 'wb').write(bytes(40 << 20))",
    "empty": "for number in range(10_000): open(str(number), 'w').close()",
}
WAIT = "\ntime.sleep(60)"


def refusal(action):
    with pytest.raises(RefusedError) as refused:
        action()
    return refused.value


def add_with_setup(daemon, setup):
    """A probe whose command needs no virtual environment, which would take time and room."""
    box = {"host_path": str(daemon.project()), "setup": setup}
    return daemon.add({"command": "sh", "args": ["-c", "exec python3 probe.py"], "box": box})


def home_of(daemon, name):
    (record,) = [path for path in daemon.home.glob("state/homes/*/*/record.json") if f'"{name}"' in path.read_text()]
    return record.parent


@pytest.mark.slow_on_docker
@pytest.mark.parametrize("kind", ["allocated", "deleted", "closed", "empty"])
def test_no_way_of_writing_gets_around_the_bound(daemon, kind):
    peer = daemon.probe(disk_mb=16)
    assert refusal(lambda: peer.run(HOME + WRITERS[kind] + WAIT)).code == "disk_limit"


def test_the_culprit_is_stopped_keeps_its_files_and_has_ways_out(daemon, tmp_path):
    name = daemon.add_probe(disk_mb=16)
    peer = daemon.open(name)
    neighbour = daemon.probe(disk_mb=100)
    # Holes take no room, and the neighbour is within its own bound.
    peer.run(HOME + "open('notes', 'w').write('kept'); open('sparse', 'w').truncate(1 << 30)")
    neighbour.run(HOME + WRITERS["plain"])
    assert peer.value("os.path.getsize('sparse')") == 1 << 30
    assert neighbour.value("__import__('ctypes').CDLL(None).fallocate(os.open('data', 2), 0, 0, 1 << 20)") == -1

    error = refusal(lambda: peer.run("os.unlink('sparse');" + WRITERS["plain"] + WAIT))
    assert "disk_mb (16 MB)" in str(error)
    assert neighbour.value("os.path.getsize('data')") == 40 * MEGABYTE
    (fix,) = refusal(lambda: daemon.open(name)).args[0]["fixes"]
    assert (fix["kind"], fix["key"], fix["server"]) == ("raise_limit", "disk_mb", name)

    daemon.cli("files", name, "notes", "--to", tmp_path)
    assert (tmp_path / "notes").read_text() == "kept"
    daemon.cli("shell", name, "--", "sh", "-c", "rm ~/data", input="")
    assert daemon.open(name).run(HOME + "result = open('notes').read()") == "kept"


@pytest.mark.backend_independent
def test_a_home_that_an_earlier_release_let_grow_opens_whole_and_grows_little(daemon):
    name = daemon.add_probe(disk_mb=100)
    daemon.open(name).run(HOME + WRITERS["plain"])
    daemon.cli("edit", name, "--disk-mb", "16")
    assert refusal(lambda: daemon.open(name)).code == "disk_limit"

    record = home_of(daemon, name) / "record.json"
    older = json.loads(record.read_text())
    del older["bytes_before_its_bound"]
    record.write_text(json.dumps(older))
    peer = daemon.open(name)
    assert peer.run(HOME + "result = len(open('data', 'rb').read())") == 40 * MEGABYTE
    assert "as it was before it had a bound" in daemon.log(name)
    assert refusal(lambda: peer.run("open('more', 'wb').write(bytes(4 << 20))" + WAIT)).code == "disk_limit"
    assert refusal(lambda: daemon.open(name)).code == "disk_limit"


@docker_only
def test_a_writable_root_has_the_same_bound(daemon):
    peer = daemon.probe(disk_mb=16, read_only_rootfs=False)
    peer.run("open('/var/tmp/small', 'wb').write(bytes(1 << 20))")
    error = refusal(lambda: peer.run("import time; open('/var/tmp/large', 'wb').write(bytes(40 << 20))" + WAIT))
    assert "writable root" in str(error)


@pytest.mark.slow_on_docker
def test_a_setup_that_writes_too_much_is_stopped_and_leaves_nothing(start_daemon):
    daemon = start_daemon({"install": {"disk_mb": 16}})
    error = refusal(lambda: daemon.open(add_with_setup(daemon, "head -c 40000000 /dev/zero > ~/data; sleep 60")))
    assert error.code == "install_failed"
    assert "16 MB" in str(error)
    assert not list(daemon.home.rglob("data"))
    daemon.open(add_with_setup(daemon, "head -c 4000000 /dev/zero > ~/data"))


@pytest.mark.slow_on_docker
def test_the_next_start_rebuilds_whatever_was_deleted(start_daemon, tmp_path):
    daemon = start_daemon()
    state = daemon.home / "state"
    name = add_with_setup(daemon, "echo made > ~/made")

    def check():
        peer = daemon.open(name)
        assert peer.run(HOME + "open('notes', 'w').write('new'); result = open('made').read()") == "made\n"
        assert (home_of(daemon, name) / "home/notes").exists()

    check()
    for folder in ("homes", "sessions", "stages", "environments", "work", "."):
        # It is moved first, since the daemon may write meanwhile, and some files may be another user's.
        shutil.rmtree((state / folder).rename(tmp_path / f"deleted-{folder}"), ignore_errors=True)
        check()
    assert state.stat().st_mode & 0o777 == 0o700
    daemon.cli("gc")


@pytest.fixture
def small_disk(tmp_path):
    """A folder for a daemon, whose state has 64 MB."""
    state = tmp_path / "home/state"
    state.mkdir(parents=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "boxd-test", state], check=True)
    yield tmp_path
    subprocess.run(["umount", "--lazy", state], check=True)


def fill(path):
    with contextlib.suppress(OSError), path.open("ab", buffering=0) as file:
        while True:
            file.write(bytes(65536))
    assert os.statvfs(path).f_bfree == 0


@as_root
@pytest.mark.backend_independent
def test_a_reserve_stays_free_and_removing_works_on_a_full_disk(small_disk, start_daemon):
    daemon = start_daemon(folder=small_disk)
    hog = daemon.add_probe()
    quiet = daemon.probe()
    slowly = "for count in range(600): open('data', 'ab').write(bytes(128 << 10)); time.sleep(0.02 * (count > 380))"
    assert refusal(lambda: daemon.open(hog).run(HOME + slowly)).code == "disk_full"
    assert refusal(lambda: daemon.open(hog)).code == "disk_full"
    quiet.run(HOME + "open('notes', 'w').write('kept')")
    daemon.probe()
    daemon.request("PUT", "/v1/agents/tenant", {})
    assert daemon.http.get("/readyz").status_code == 200

    fill(daemon.home / "state/filler")
    reply = daemon.http.get("/readyz")
    assert (reply.status_code, reply.json()["error"]["code"]) == (503, "not_ready")
    assert str(small_disk) not in reply.text
    daemon.cli("rm", hog)
    daemon.cli("agent", "rm", "tenant")
    assert f"Deleted the HOME of {hog}." in daemon.cli("gc").stderr
    eventually(lambda: daemon.http.get("/readyz").status_code == 200)
    assert quiet.value("open('notes').read()") == "kept"


@pytest.mark.slow_on_docker
def test_a_command_of_langbot_s_cannot_fill_its_workspace_and_the_next_can_tidy_up(start_daemon):
    box = langbot.Box(start_daemon(langbot.CONFIG | {"profiles": {"langbot": {"defaults": {"disk_mb": 16}}}}))
    assert box.run("head -c 4000000 /dev/zero > small")["exit_code"] == 0
    with pytest.raises(langbot.BoxError, match="workspace holds more than disk_mb"):
        box.run("head -c 40000000 /dev/zero > large; sleep 25")
    assert box.run("rm large; ls")["stdout"] == "small"
    box.close()


@as_root
@pytest.mark.backend_independent
def test_langbot_s_commands_cannot_take_the_reserve_bit_by_bit(small_disk, start_daemon):
    config = langbot.CONFIG | {"profiles": {"langbot": {"defaults": {"disk_mb": 16}}}}
    daemon = start_daemon(config, folder=small_disk)
    box = langbot.Box(daemon)
    filler = daemon.home / "state/filler"
    fill(filler)
    os.truncate(filler, filler.stat().st_size - 4 * MEGABYTE)
    with pytest.raises(langbot.BoxError, match="workspace holds more than disk_mb"):
        box.run("head -c 40000000 /dev/zero > large; sleep 25")
    with pytest.raises(langbot.BoxError, match="must stay free"):
        box.run("true")

    filler.unlink()
    assert box.run("rm large")["exit_code"] == 0
    box.close()
