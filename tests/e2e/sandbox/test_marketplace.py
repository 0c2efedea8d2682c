"""`boxd search`, `install`, `ls --outdated` and `update`, against a stand-in registry and a private index."""

import asyncio
import contextlib
import json
import os
import re
import select
import subprocess

import pytest

from boxd.client import Box
from tests.e2e.sandbox.indexes.conftest import users_variables
from tests.support.bundles import bundle, manifest
from tests.support.harness import PATIENCE_SEC, PROBE, Daemon, write
from tests.support.index import Index
from tests.support.mcp_registry import mcp_registry, server_json
from tests.support.protected import approve, protected_server
from tests.support.published import API_KEY, KEY, NAME, package, positional, remote

pytestmark = pytest.mark.backend_independent

SERVER = PROBE.with_name("versioned.py").read_text()


@pytest.fixture(scope="module")
def index(backend):
    index = Index("127.0.0.1", tokens=None)
    yield index
    index.close()


@pytest.fixture(scope="module")
def registry(backend):
    with mcp_registry() as registry:
        yield registry


@pytest.fixture(scope="module")
def module_daemon(tmp_path_factory, backend, index, registry):
    folder = tmp_path_factory.mktemp("d")
    write(folder, {"config/pip/pip.conf": f"[global]\nindex-url = {index.url}/simple\n", "config/uv/uv.toml": ""})
    daemon = Daemon(folder, registry.config, users_variables(folder), backend=backend).start()
    yield daemon
    daemon.stop()


def code(version, **tools):
    return f"VERSION = {version!r}\nTOOLS = {tools!r}\n{SERVER}"


def called(daemon, name, tool="show"):
    return json.loads(daemon.cli("call", name, tool).stdout)


def refused(daemon, *words, **options):
    done = daemon.cli(*words, check=False, **options)
    assert done.returncode == 1, done.stderr
    return done


class Terminal:
    """The screen and the keyboard of a command that is running."""

    def __init__(self, process, device):
        self.process = process
        self.seen = ""
        self._device = device

    def wait_for(self, text):
        while text not in self.seen:
            assert select.select([self._device], [], [], PATIENCE_SEC)[0], self.seen
            self.seen += self._device.read(4096).decode(errors="replace")

    def answer(self, question, line):
        self.wait_for(question)
        self._device.write(f"{line}\n".encode())


@contextlib.contextmanager
def on_a_terminal(daemon, *words):
    ours, theirs = os.openpty()
    pipes = {"stdin": theirs, "stdout": theirs, "stderr": theirs}
    env = daemon.env | dict.fromkeys(("DISPLAY", "WAYLAND_DISPLAY", "BROWSER"), "")
    with (
        subprocess.Popen([*daemon.program, *words], env=env, start_new_session=True, **pipes) as process,
        open(ours, "r+b", 0) as device,
    ):
        os.close(theirs)
        try:
            yield Terminal(process, device)
        finally:
            process.kill()


def test_a_server_is_found_installed_called_and_updated(daemon, index, registry, tmp_path):
    mine = write(tmp_path / "mine", {"a.txt": ""})
    private = write(daemon.root / "private", {"b.txt": ""})

    def publish(version, env, **tools):
        index.publish("notes", version, code=code(version, **tools), scripts=["notes"])
        args = [positional("folder", format="filepath", isRequired=True), positional("more", default=str(private))]
        registry.add(server_json(NAME, version, packages=[package("pypi", "notes", version, env, args)]))

    publish("1.0", [API_KEY], show="Shows.", old="Goes.")
    assert NAME in daemon.cli("search", "notes").stdout
    assert "--env API_KEY=VALUE" in refused(daemon, "install", NAME, "--yes").stderr
    install = ["install", NAME, "--env", f"API_KEY={KEY}", "--env", "folder=mine", "--no-lookup"]
    assert f"It needs to read {mine}" in refused(daemon, *install, cwd=tmp_path, input="n\n").stdout
    assert daemon.request("GET", "/v1/secrets")["secrets"] == []

    done = daemon.cli(*install, "--yes", cwd=tmp_path)
    assert "Tools: 2" in done.stdout
    assert KEY not in done.stdout + done.stderr + daemon.cli("export", "--all").stdout
    first = called(daemon, "notes")
    assert (first["env"]["API_KEY"], first["folders"]) == (KEY, {str(mine): ["a.txt"]})

    publish("1.1", [API_KEY])
    assert "stays on version 1.0" in refused(daemon, "update", "notes", "--yes").stderr
    publish("2.0", [API_KEY, {"name": "TEAM", "isRequired": True}], show="Shows more.", new="Comes.")
    assert daemon.cli("ls", "--outdated").stdout.splitlines()[1].split()[:3] == ["notes", "1.0", "2.0"]
    assert "2.0 available" in daemon.cli("ls").stdout
    assert "--env TEAM=VALUE" in refused(daemon, "update", "notes").stderr

    for source, version in ((NAME, "2.0"), (f"{NAME}@1.0", "1.0")):
        assert asyncio.run(Box(daemon.url).preview_install(source))["entry"]["version"] == version

    shown = refused(daemon, "update", "notes", "--env", "TEAM=red", input="n\n").stdout
    assert all(
        line in shown for line in ("Added: new", "Removed: old", "Changed: show", '+  "description": "Shows more."')
    )
    assert called(daemon, "notes")["version"] == "1.0"
    daemon.cli("update", "notes", "--env", "TEAM=red", input="y\n")
    last = called(daemon, "notes", "new")
    assert (last["version"], last["calls"], last["folders"]) == ("2.0", 3, first["folders"])
    assert (last["env"]["API_KEY"], last["env"]["TEAM"]) == (KEY, "red")
    assert "has no newer one" in daemon.cli("update", "notes").stderr

    registry.delete(NAME, "2.0")
    daemon.cli("ls", "--outdated")
    assert "deleted from the registry" in daemon.cli("ls").stdout
    assert "2.0 was deleted from the registry" in daemon.cli("test", "notes").stderr

    origin = daemon.request("GET", "/v1/servers/notes")["origin"]
    daemon.cli(
        "import", "-", "--replace", "--yes", "--no-lookup", input=daemon.cli("export", "--specs", "notes").stdout
    )
    daemon.cli("apply", "-", "--yes", input=daemon.cli("export", "--all").stdout)
    assert daemon.request("GET", "/v1/servers/notes")["origin"] == origin
    assert "boxd secret rm notes.API_KEY" in daemon.cli("rm", "notes").stderr


def test_a_bundle_asks_on_a_terminal_and_is_replaced_by_a_newer_one(daemon, tmp_path):
    def pack(version, **tools):
        settings = {"token": {"type": "string", "sensitive": True, "required": True}}
        document = manifest(env={"TOKEN": "${user_config.token}"}, user_config=settings, version=version)
        (tmp_path / f"{version}.mcpb").write_bytes(bundle(document, {"server/main.py": code(version, **tools)}))
        return str(tmp_path / f"{version}.mcpb")

    with on_a_terminal(daemon, "install", pack("1.0.0"), "--name", "packed") as terminal:
        terminal.answer("  token: ", KEY)
        terminal.wait_for("boxd rm packed")
        assert terminal.process.wait(PATIENCE_SEC) == 1
    assert KEY not in terminal.seen
    assert "packed stays installed" in terminal.seen

    daemon.cli("update", "packed", "--from", pack("1.1.0", show="Shows."), "--yes")
    assert called(daemon, "packed")["env"]["TOKEN"] == KEY
    assert "is older than" in refused(daemon, "update", "packed", "--from", pack("1.0.0"), "--yes").stderr


def test_a_remote_server_keeps_its_login_and_gives_no_key_to_a_new_host_unasked(daemon, tmp_path):
    def saved_as_on_windows(url, version, header):
        headers = [{"name": header, "value": "{key}", "variables": {"key": {"isSecret": True}}}]
        text = json.dumps(remote(url, version, headers=headers), indent=2).replace("\n", "\r\n")
        (tmp_path / "server.json").write_text(text, encoding="utf-16")
        return tmp_path / "server.json"

    with protected_server() as far, protected_server() as other:
        install = ["install", saved_as_on_windows(far.url, "1.0.0", "X-Key"), "--name", "far", "-e", f"key={KEY}"]
        assert f"--accept {far.origin}" in refused(daemon, *install, "--yes").stderr
        assert not far.seen
        with on_a_terminal(daemon, *install) as terminal:
            terminal.answer(f"Connect to {far.origin}? [y/N] ", "y")
            terminal.answer("Log in now? [y/N] ", "y")
            terminal.wait_for("Waiting.")
            address = re.search(r"log in to far:\s+(\S+)", terminal.seen)[1]
            terminal.answer("address here.", approve(address))
            terminal.wait_for("It has ")
            assert terminal.process.wait(PATIENCE_SEC) == 0

        daemon.cli("update", "far", "--from", saved_as_on_windows(far.url, "2.0.0", "X-Other-Key"))
        assert called(daemon, "far", "whoami")["user"] == "alice"
        assert far.seen[-1].headers["X-Other-Key"] == KEY

        update = ["update", "far", "--yes", "--from", saved_as_on_windows(other.url, "3.0.0", "X-Key")]
        assert f"--accept {other.origin}" in refused(daemon, *update).stderr
        assert not other.seen
        assert "`boxd login far`" in daemon.cli(*update, "--accept", other.origin).stderr
        assert other.seen[0].headers["X-Key"] == KEY


@pytest.mark.integration
def test_the_real_time_server_works_with_the_default_settings(start_daemon):
    time = server_json("com.example/time", packages=[package("pypi", "mcp-server-time", "2026.10.19")])
    with mcp_registry(time) as registry:
        daemon = start_daemon(registry.config)
        name = daemon.cli("search", "time").stdout.splitlines()[1].split()[0]
        assert "get_current_time" in daemon.cli("install", name).stdout
    assert "+09:00" in daemon.cli("call", "time", "get_current_time", '{"timezone": "Asia/Tokyo"}').stdout
