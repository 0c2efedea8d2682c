"""A server finds its kept HOME as it was in a backup, and can write it again."""

import pytest

from tests.support.harness import Daemon

WRITE = "import pathlib; file = pathlib.Path.home() / 'data'; file.write_text(text); file.chmod(0o600)"
READ = "(__import__('pathlib').Path.home() / 'data').read_text()"


@pytest.mark.slow_on_docker
def test_a_server_that_runs_during_a_restore_gets_its_old_files(backend, tmp_path):
    daemon = Daemon(tmp_path, backend=backend).start()
    try:
        name = daemon.add_probe()
        server = daemon.open(name)
        server.run(WRITE, text="backed up")
        daemon.cli("backup", tmp_path / "backup")
        server.run(WRITE, text="later")

        daemon.cli("restore", tmp_path / "backup")
        server = daemon.open(name)
        assert server.value(READ) == "backed up"
        server.run(WRITE, text="again")
        assert server.value(READ) == "again"
    finally:
        daemon.stop()
