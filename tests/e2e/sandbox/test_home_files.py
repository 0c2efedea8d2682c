"""`boxd files`. The contract tests hold each backend's storage to the same promises."""

import json
import os

import pytest

from tests.support.harness import write

pytestmark = pytest.mark.backend_independent


def in_home(daemon, name, script, *options):
    return daemon.cli("shell", name, *options, input=f"cd\n{script}").stdout.strip()


def test_what_a_server_wrote_is_listed_and_copied_and_does_no_harm(daemon, tmp_path):
    name = daemon.add_probe()
    elsewhere = write(tmp_path / "elsewhere", {"private": "private"})
    script = rf"""mkdir shots; printf '\211PNG' > shots/a.png; echo odd > "$(printf 'x\033[2J\n\377')"; mkfifo fifo
        ln -s {elsewhere} link; echo home > '~'; echo $HOME"""
    home = in_home(daemon, name, script)

    listed = daemon.cli("files", name).stdout
    assert (len(listed.splitlines()), "\x1b" in listed, "shots/a.png" in listed) == (6, False, True)
    assert json.loads(daemon.cli("files", name, f"{home}/shots/a.png", "--json").stdout)[0]["size"] == 4
    for path in ("/etc/passwd", "../record.json", "link/private", "link"):
        assert daemon.cli("files", name, path, "--to", tmp_path / "none", check=False).returncode == 1
    assert not (tmp_path / "none").exists()

    out = tmp_path / "out"
    daemon.cli("files", name, "--to", out)
    assert sorted(os.listdir(out)) == ["shots", "x\x1b[2J\n\udcff", "~"]
    assert (out / "shots/a.png").read_bytes() == b"\x89PNG"

    (out / "a.png").write_text("mine")
    refused = daemon.cli("files", name, f"file://{home}/shots/a.png", "--to", out, check=False)
    assert (refused.returncode, "--force" in refused.stderr, (out / "a.png").read_text()) == (1, True, "mine")
    daemon.cli("files", name, "~/shots/a.png", "--to", out, "--force")
    assert (out / "a.png").read_bytes() == b"\x89PNG"

    in_home(daemon, name, "truncate -s 100G huge")
    assert "--max-mb" in daemon.cli("files", name, "huge", "--to", out, check=False).stderr
    assert not (out / "huge").exists()


def test_an_agent_and_a_named_run_each_have_their_own_files(start_daemon):
    daemon = start_daemon()
    name = daemon.add_probe()
    daemon.request("PUT", "/v1/agents/ann", {"servers": {name: {}}})
    in_home(daemon, name, "touch anns", "--agent", "ann")
    assert "anns" in daemon.cli("files", name, "--agent", "ann").stdout
    assert "no kept HOME" in daemon.cli("files", name, check=False).stderr

    daemon.cli("run", "--name", "mine", "touch", "left", input="")
    daemon.stop()
    daemon.start()
    assert "left" in daemon.cli("files", "mine").stdout
