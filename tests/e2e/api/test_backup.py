"""Backups and restores of a running daemon, and a daemon whose database is damaged."""

import pytest

from tests.support.harness import PATIENCE_SEC, Daemon, RefusedError

SPEC = {"url": "https://example.com/first"}


@pytest.fixture
def daemon(tmp_path):
    daemon = Daemon(tmp_path).start()
    daemon.request("PUT", "/v1/servers/first", SPEC)
    yield daemon
    daemon.stop()


def names(daemon, kind):
    return [each["name"] for each in daemon.request("GET", f"/v1/{kind}")[kind]]


def test_a_running_daemon_goes_back_to_a_backup_and_forward_again(daemon, tmp_path):
    daemon.request("POST", "/v1/tokens", {"name": "leaked"})
    daemon.cli("backup", tmp_path / "backup")
    daemon.request("DELETE", "/v1/tokens/leaked")
    daemon.request("DELETE", "/v1/servers/first")
    daemon.request("PUT", "/v1/servers/second", SPEC)
    with pytest.raises(RefusedError, match="No backup is ready"):
        daemon.request("POST", "/v1/daemon/restore")

    assert "stay so: leaked" in daemon.cli("restore", tmp_path / "backup").stderr
    assert daemon.process.poll() is None
    assert names(daemon, "servers") == ["first"]
    assert names(daemon, "tokens") == []

    (kept,) = daemon.home.glob("state/replaced-*")
    daemon.cli("restore", kept)
    assert names(daemon, "servers") == ["second"]


def test_a_restore_after_the_database_was_deleted_knows_the_revoked_tokens(daemon, tmp_path):
    daemon.request("POST", "/v1/tokens", {"name": "leaked"})
    daemon.cli("backup", tmp_path / "backup")
    daemon.request("DELETE", "/v1/tokens/leaked")
    for file in daemon.home.glob("state/boxd.db*"):
        file.unlink()

    daemon.cli("restore", tmp_path / "backup")
    assert names(daemon, "tokens") == []
    assert list(daemon.home.glob("state/replaced-*/boxd.db"))


def test_a_damaged_record_is_named_and_a_damaged_file_is_restored(daemon, tmp_path):
    daemon.request("PUT", "/v1/servers/other", {"url": "https://example.com/other"})
    daemon.cli("backup", tmp_path / "backup")
    daemon.stop()
    database = daemon.home / "state/boxd.db"
    database.write_bytes(database.read_bytes().replace(b"com/first", b"com/fir\xfft"))

    daemon.start()
    listed = daemon.cli("ls")
    assert "other" in listed.stdout
    assert "the server 'first' is damaged" in listed.stderr
    later = daemon.cli("backup", tmp_path / "later", check=False)
    assert later.returncode == 1
    assert "the server 'first' is damaged" in later.stderr
    for path in ("/v1/servers/first", "/v1/export"):
        with pytest.raises(RefusedError, match="boxd rm first"):
            daemon.request("GET", path)
    daemon.request("DELETE", "/v1/servers/first")
    assert daemon.request("GET", "/v1/damage") == {"damaged": []}
    daemon.stop()

    database.write_bytes(b"x" * 5000)
    assert "boxd restore" in daemon.cli("serve", check=False, timeout=PATIENCE_SEC).stderr
    daemon.cli("restore", tmp_path / "backup")
    daemon.start()
    assert names(daemon, "servers") == ["first", "other"]
