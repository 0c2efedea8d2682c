"""`boxd apply` and `boxd export --all`, as a user runs them."""

import json
import os
import subprocess

import pytest

from tests.support.harness import PATIENCE_SEC, Daemon, write


@pytest.fixture
def daemon(tmp_path):
    daemon = Daemon(tmp_path).start()
    yield daemon
    daemon.stop()


def names(daemon, kind):
    return [each["name"] for each in daemon.request("GET", f"/v1/{kind}")[kind]]


def test_a_list_as_people_save_it_is_applied_and_comes_back(daemon):
    write(daemon.root, {"notes/server.py": "", "data/file": ""})
    text = """{ // Our servers.
      "servers": {"notes": {"command": "python", "args": ["notes/server.py", 8080], "box": {"mounts": ["./data:rw"]},
                            "env": {"KEY": {"from_env": "NOTES_KEY"}}},},
      "agents": {"bot": {"servers": {"notes": {"env": {"KEY": {"from_env": "NOTES_KEY"}}}}}}}"""
    file = daemon.root / "list.json"
    file.write_bytes(text.replace("\n", "\r\n").encode("utf-16"))
    env = {"NOTES_KEY": "a-key-${secret:other}"}

    assert "agents.bot.servers.notes.env.KEY: NOTES_KEY" in daemon.cli("apply", file, check=False).stderr
    first = daemon.cli("apply", file, env=env)
    assert "+ server notes" in first.stdout
    assert "a-key" not in first.stdout + first.stderr
    assert "secret named" not in first.stderr
    assert daemon.cli("apply", file, env=env).stdout == ""

    # Saved in this way, its relative path is not the list's to resolve.
    daemon.request("PUT", "/v1/servers/raw", {"command": "uvx", "args": ["tool", "./inside", "~/also"]})
    exported = daemon.cli("export", "--all").stdout
    notes = json.loads(exported)["servers"]["notes"]
    assert notes["args"] == [str(daemon.root / "notes/server.py"), "8080"]
    assert notes["box"] == {"mounts": [{"source": str(daemon.root / "data"), "mode": "rw"}]}
    assert "No changes" in daemon.cli("apply", "-", "--prune", input=exported).stderr


def test_pruning_asks_on_a_terminal_and_takes_no_empty_list_without_one(daemon):
    for name in ("old", "stays"):
        daemon.request("PUT", f"/v1/agents/{name}", {})
    assert "--yes" in daemon.cli("apply", "-", "--prune", input='{"agents": {}}', check=False).stderr

    write(daemon.root, {"list.yaml": "agents:\n  stays: {}\n"})
    for answer, left in ((b"n\n", ["old", "stays"]), (b"y\n", ["stays"])):
        keyboard, terminal = os.openpty()
        os.write(keyboard, answer)
        command = [*daemon.program, "apply", daemon.root / "list.yaml", "--prune"]
        done = subprocess.run(command, stdin=terminal, capture_output=True, env=daemon.env, timeout=PATIENCE_SEC)
        os.close(keyboard)
        os.close(terminal)
        assert done.stdout == b"- agent old\n"
        assert b"Remove the agent old?" in done.stderr
        assert names(daemon, "agents") == left
