"""A token or an agent that is removed while the disk is full stays removed."""

import contextlib
import os
import shutil
import sqlite3
import subprocess
from http.client import HTTPConnection

import httpx2
import pytest

from tests.support.harness import PATIENCE_SEC, Daemon, RefusedError, as_root, eventually

pytestmark = as_root


class SmallDisk:
    """The file system of a daemon's state."""

    def __init__(self, state):
        self.state = state
        self._filler = state / "filler"

    def fill(self):
        """Takes every block, and every inode too, so that not even an empty file can be made."""
        (self.state / "spare-room").unlink(missing_ok=True)
        self._filler.mkdir(exist_ok=True)
        with contextlib.suppress(OSError), (self._filler / "blocks").open("ab", buffering=0) as blocks:
            while True:
                blocks.write(bytes(4096))
        with contextlib.suppress(OSError):
            while True:
                (self._filler / os.urandom(8).hex()).touch()
        left = os.statvfs(self.state)
        assert left.f_bfree == left.f_ffree == 0

    def free(self):
        shutil.rmtree(self._filler)

    def names_in(self, table):
        with contextlib.closing(sqlite3.connect(self.state / "boxd.db")) as db:
            return sorted(name for (name,) in db.execute(f"SELECT name FROM {table}"))


@pytest.fixture
def disk(tmp_path):
    state = tmp_path / "home/state"
    state.mkdir(parents=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m,nr_inodes=200", "boxd-test", state], check=True)
    yield SmallDisk(state)
    subprocess.run(["umount", "--lazy", state], check=True)


@pytest.fixture
def daemon(disk, tmp_path):
    daemon = Daemon(tmp_path, {"listen": "127.0.0.1:0"}).start()
    yield daemon
    daemon.stop()


def make_token(daemon, name, agent=None):
    return daemon.request("POST", "/v1/tokens", {"name": name, "agent": agent})["token"]


def is_valid(daemon, token):
    reply = httpx2.get(f"http://{daemon.tcp}/v1/servers", headers={"Authorization": f"Bearer {token}"}, trust_env=False)
    assert reply.status_code in (200, 401)
    return reply.status_code == 200


def listed(daemon, kind):
    return [each["name"] for each in daemon.request("GET", f"/v1/{kind}")[kind]]


@contextlib.contextmanager
def connection(daemon, token):
    """A request that the daemon is still serving, because its body has not come."""
    before = daemon.metrics()["boxd_connections"]
    with contextlib.closing(HTTPConnection(daemon.tcp, timeout=PATIENCE_SEC)) as client:
        client.request("POST", "/v1/mcp", headers={"Authorization": f"Bearer {token}", "Content-Length": "2"})
        eventually(lambda: daemon.metrics()["boxd_connections"] > before)
        yield client


def crash(daemon):
    daemon.process.kill()
    daemon.process.wait(PATIENCE_SEC)


def test_removals_hold_through_a_start_on_the_full_disk_and_reach_the_database_later(daemon, disk):
    for agent in ("gone", "stays"):
        daemon.request("PUT", f"/v1/agents/{agent}", {})
    removed = [make_token(daemon, "leaked"), make_token(daemon, "first", "gone"), make_token(daemon, "second", "gone")]
    kept = make_token(daemon, "kept", "stays")

    def check():
        assert [is_valid(daemon, token) for token in (*removed, kept)] == [False, False, False, True]
        assert listed(daemon, "tokens") == ["kept"]
        assert listed(daemon, "agents") == ["stays"]

    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(connection(daemon, token)) for token in removed]
        disk.fill()
        daemon.request("DELETE", "/v1/tokens/leaked")
        daemon.request("DELETE", "/v1/agents/gone")
        for client in clients:
            assert b"The token was revoked" in client.getresponse().read()
    check()
    with pytest.raises(RefusedError, match="no token named"):
        daemon.request("DELETE", "/v1/tokens/leaked")
    with pytest.raises(RefusedError, match="disk_full"):
        daemon.request("PUT", "/v1/agents/gone", {})

    crash(daemon)
    daemon.start()
    check()
    crash(daemon)
    # The database took none of it, so it is not what refused those tokens.
    disk.free()
    assert disk.names_in("tokens") == ["first", "kept", "leaked", "second"]

    disk.fill()
    assert "is full" in daemon.cli("serve", check=False, timeout=PATIENCE_SEC).stderr
    disk.free()
    daemon.start()
    check()
    daemon.stop()
    assert disk.names_in("tokens") == ["kept"]
    assert disk.names_in("agents") == ["stays"]


def test_a_daemon_starts_on_a_full_disk_with_the_room_that_the_last_one_kept_spare(daemon, disk):
    daemon.request("PUT", "/v1/agents/tenant", {})
    daemon.stop()
    (disk.state / "filler").mkdir()
    with contextlib.suppress(OSError):
        (disk.state / "filler/blocks").write_bytes(bytes(8 << 20))
    assert os.statvfs(disk.state).f_bfree == 0
    daemon.start()
    assert listed(daemon, "agents") == ["tenant"]


def test_a_name_can_be_used_again_and_the_old_token_opens_nothing(daemon, disk):
    daemon.request("PUT", "/v1/agents/tenant", {})
    old = make_token(daemon, "key", "tenant")
    disk.fill()
    daemon.request("DELETE", "/v1/agents/tenant")
    disk.free()
    daemon.request("PUT", "/v1/agents/tenant", {})
    new = make_token(daemon, "key", "tenant")
    assert [is_valid(daemon, token) for token in (old, new)] == [False, True]
    crash(daemon)
    daemon.start()
    assert [is_valid(daemon, token) for token in (old, new)] == [False, True]
    assert listed(daemon, "agents") == ["tenant"]


def test_a_database_that_comes_from_a_backup_is_covered_too(daemon, disk):
    token = make_token(daemon, "leaked")
    daemon.stop()
    shutil.rmtree(disk.state / "removals")
    daemon.start()
    assert is_valid(daemon, token)
    disk.fill()
    daemon.request("DELETE", "/v1/tokens/leaked")
    disk.free()
    daemon.stop()
    assert disk.names_in("tokens") == []


def test_when_nothing_can_be_recorded_the_reply_says_so_and_every_token_is_still_refused(daemon, disk):
    daemon.request("PUT", "/v1/agents/tenant", {})
    tokens = [make_token(daemon, "alone"), make_token(daemon, "first", "tenant"), make_token(daemon, "last", "tenant")]
    shutil.rmtree(disk.state / "removals")
    disk.fill()
    for path in ("tokens/alone", "agents/tenant"):
        with pytest.raises(RefusedError, match="only until the daemon restarts"):
            daemon.request("DELETE", f"/v1/{path}")
    assert not any(is_valid(daemon, token) for token in tokens)
    assert listed(daemon, "agents") == ["tenant"]

    disk.free()
    for path in ("tokens/alone", "agents/tenant"):
        daemon.request("DELETE", f"/v1/{path}")
    assert listed(daemon, "tokens") == []
    assert is_valid(daemon, make_token(daemon, "first"))
