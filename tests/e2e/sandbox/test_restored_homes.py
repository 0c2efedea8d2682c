"""A server finds its kept HOME as it was in a backup, and can write it again."""

import os

import pytest

from tests.support.harness import Daemon

WRITE = "import pathlib; file = pathlib.Path.home() / 'data'; file.write_text(text); file.chmod(mode)"
READ = "(__import__('pathlib').Path.home() / 'data').read_text()"


@pytest.mark.slow_on_docker
def test_a_server_that_runs_during_a_restore_gets_its_old_files(backend, tmp_path):
    # On Docker, only root can back up a file that a server has closed to others.
    mode = 0o644 if backend == "docker" and os.geteuid() != 0 else 0o600
    daemon = Daemon(tmp_path, backend=backend).start()
    try:
        name = daemon.add_probe()
        server = daemon.open(name)
        server.run(WRITE, text="backed up", mode=mode)
        daemon.cli("backup", tmp_path / "backup")
        server.run(WRITE, text="later", mode=mode)

        daemon.cli("restore", tmp_path / "backup")
        server = daemon.open(name)
        assert server.value(READ) == "backed up"
        server.run(WRITE, text="again", mode=mode)
        assert server.value(READ) == "again"
    finally:
        daemon.stop()
