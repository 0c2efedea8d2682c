"""The daemon that a client starts when it finds none."""

import asyncio
import json
import os
import shutil
import subprocess
import sys

import psutil
import pytest
from mcp import Client, stdio_client

from boxd.client import Box
from tests.support.harness import REPOSITORY, bubblewrap_only, eventually

pytestmark = pytest.mark.anyio


def daemons(home):
    found = psutil.process_iter(["cmdline", "environ"])
    return [
        each
        for each in found
        if "serve" in (each.info["cmdline"] or ()) and (each.info["environ"] or {}).get("BOXD_HOME") == str(home.home)
    ]


def pid(home):
    """Without keeping a connection, which would count as a client."""
    return home.http.get("/v1/daemon", headers={"Connection": "close"}).json()["pid"]


async def test_ten_editors_at_once_with_a_bare_path_get_ten_servers_and_one_daemon(home):
    entry = home.editor_entry("--", "python3", home.project() / "probe.py", env={"PATH": ""})
    together = asyncio.Barrier(10)

    async def use(text):
        async with Client(stdio_client(entry), mode="legacy") as client:
            await together.wait()
            processes = sum(len(session["processes"]) for session in home.request("GET", "/v1/sessions")["sessions"])
            await together.wait()
            return (await client.call_tool("say", {"text": text})).content[0].text, processes

    assert await asyncio.gather(*map(use, "0123456789")) == [(text, 10) for text in "0123456789"]
    assert len(daemons(home)) == 1  # The SDK has killed each `boxd run` with its process group.


@bubblewrap_only
async def test_the_library_starts_it_and_it_gets_none_of_the_clients_keys(home, monkeypatch):
    monkeypatch.setenv("BOXD_HOME", str(home.home))
    monkeypatch.setenv("API_KEY", "private")
    monkeypatch.setenv("PIP_TIMEOUT", "77")
    assert await Box().servers() == []
    (daemon,) = daemons(home)
    assert ("API_KEY" in daemon.environ(), daemon.environ()["PIP_TIMEOUT"], daemon.cwd()) == (False, "77", "/")
    assert os.getsid(daemon.pid) != os.getsid(0)
    assert daemon not in psutil.Process().children(recursive=True)


@bubblewrap_only
def test_it_exits_when_idle_but_not_under_a_client_and_the_next_command_starts_another(home):
    home.configure(limits={"daemon_idle_sec": 1})
    home.cli("add", "kept", "--", "python3", home.project() / "probe.py")
    argv, pipes = [*home.program, "run", "kept"], dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    with subprocess.Popen(argv, env=home.env, **pipes) as client:
        (daemon,) = eventually(lambda: home.sandboxes() and daemons(home))
        with pytest.raises(psutil.TimeoutExpired):
            daemon.wait(3)
        client.communicate()
    assert client.returncode == 0
    eventually(lambda: not daemons(home))
    assert not home.socket.exists()
    assert [server["name"] for server in json.loads(home.cli("ls", "--json").stdout)] == ["kept"]


@bubblewrap_only
def test_after_an_upgrade_it_serves_its_clients_and_is_then_replaced(home, tmp_path):
    for name in ("boxd", "profiles", "images"):
        shutil.copytree(REPOSITORY / name, tmp_path / name)
    home.env["PYTHONPATH"] = str(tmp_path)
    home.cli("ls")
    peer, old = home.probe(), pid(home)
    source = tmp_path / "boxd/api/admin.py"  # As after a `git pull`, the version is the same.
    source.write_text(source.read_text().replace('"version": __version__', '"version": "99.0.0"'))
    with pytest.raises(psutil.TimeoutExpired):
        psutil.Process(old).wait(2)
    assert peer.value("1 + 1") == 2
    peer.close()
    eventually(lambda: not daemons(home))
    home.cli("ls")
    assert home.request("GET", "/v1/daemon")["version"] == "99.0.0"


@bubblewrap_only
def test_a_client_of_a_newer_version_from_elsewhere_retires_it_and_an_older_one_does_not(home):
    home.cli("ls")
    (daemon,) = daemons(home)
    home.http.get("/v1/servers", headers={"Boxd-Version": "0.0.1"})
    with pytest.raises(psutil.TimeoutExpired):
        daemon.wait(2)
    home.http.get("/v1/servers", headers={"Boxd-Version": "99.0.0"})
    eventually(lambda: not daemons(home))


@bubblewrap_only
def test_it_follows_its_policy_file_and_a_broken_one_is_shown_to_the_user(home, tmp_path):
    add = ("add", "outside", "--mount", tmp_path, "--", "python3")
    assert "boxd allow" in home.cli(*add, check=False).stderr
    home.configure(allowed_mount_roots=[str(tmp_path)])
    home.cli(*add)
    home.configure(allowed_mount_root=[])
    home.cli("ls", check=False)  # It finds the mistake now, and leaves once no client keeps asking.
    eventually(lambda: not daemons(home))
    assert "allowed_mount_root'" in home.cli("ls", check=False).stderr
    eventually(lambda: not daemons(home))


@bubblewrap_only
def test_one_that_was_killed_is_replaced_and_shutdown_starts_none(home):
    assert "No daemon is running" in home.cli("shutdown").stderr
    assert not daemons(home)
    home.cli("ls")
    (daemon,) = daemons(home)
    daemon.kill()
    eventually(lambda: not daemons(home))
    assert home.socket.exists()
    home.cli("ls")
    assert len(daemons(home)) == 1


@bubblewrap_only
def test_a_package_named_boxd_in_the_callers_directory_is_not_what_starts(home, tmp_path):
    (tmp_path / "boxd.py").write_text("open('ran', 'w')")
    script = "import asyncio, boxd.client as c; print(asyncio.run(c.Box().servers()))"
    assert subprocess.check_output([sys.executable, "-P", "-c", script], env=home.env, cwd=tmp_path) == b"[]\n"
    assert os.listdir(tmp_path) == ["boxd.py"]


@bubblewrap_only
def test_the_first_clients_time_zone_and_ignored_signals_reach_no_other_server(home):
    first = ["nohup", *home.program, "run", "--env", "TZ", "--", "true"]
    subprocess.run(first, env=home.env | {"TZ": "Pacific/Chatham"}, input=b"", check=True)
    peer = home.probe()
    assert peer.value("os.environ.get('TZ')") != "Pacific/Chatham"
    assert peer.value("str(__import__('signal').getsignal(1).name)") == "SIG_DFL"


@bubblewrap_only
def test_one_whose_socket_was_removed_makes_way(home):
    home.cli("ls")
    (old,) = daemons(home)
    home.socket.unlink()
    home.cli("ls")
    assert pid(home) != old.pid


@bubblewrap_only
def test_doctor_tells_of_a_broken_policy_that_a_client_keeps_from_taking_effect(home):
    home.cli("ls")
    home.probe()
    home.configure(allowed_mount_root=[])
    done = home.cli("doctor", check=False)
    assert done.returncode == 1
    assert "keeps an older one" in done.stdout
    assert 'says backend = "bubblewrap"' in done.stdout
