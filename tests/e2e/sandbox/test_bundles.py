"""A bundle, from its upload to its server's sandbox."""

from tests.support.bundles import bundle, manifest
from tests.support.harness import PROBE


def test_a_bundle_runs_as_it_was_shipped_and_shows_nothing_else(daemon, tmp_path):
    files = {
        "server/main.py": PROBE.read_text(),
        "server/lib/shipped.py": "ANSWER = 42",
        "node_modules/tool/run": "#!/bin/sh\necho ran",
        "requirements.txt": "no-such-package-anywhere",
    }
    (tmp_path / "notes.mcpb").write_bytes(bundle(manifest(), files))
    digest = daemon.cli("bundle", tmp_path / "notes.mcpb").stdout.strip()
    env = {"PYTHONPATH": "/boxd/bundle/server/lib", "DATA": "/boxd/home/data"}
    name = daemon.add({"command": "python3", "args": ["server/main.py"], "env": env, "box": {"bundle": digest}})

    server = daemon.open(name)
    assert server.value("__import__('shipped').ANSWER") == 42
    assert server.value("os.popen('node_modules/tool/run').read()") == "ran\n"
    assert server.value("os.environ['DATA'] == os.environ['HOME'] + '/data'")
    assert server.attempt("open(os.environ['DATA'], 'w').close()") == "ok"
    assert server.attempt("open('server/main.py', 'a').close()") != "ok"
    assert not server.value("os.path.exists(path)", path=str(daemon.home / "state/bundles"))
    assert "boxd bundle FILE" in daemon.cli("export", "--all").stderr
