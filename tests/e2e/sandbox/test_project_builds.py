"""The build of a project: when it runs, what it sees, and that the original stays as it is."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.e2e.sandbox.test_install import NODE_PROBE, host_settings, js
from tests.support.harness import Daemon, RefusedError, bubblewrap_only, write
from tests.support.index import TOKEN, Index

pytestmark = pytest.mark.slow_on_docker

# It stands in for a compiler. Each run leaves a new number, and all that it could read.
BUILD = """
const fs = require("fs");
const seen = require("child_process").execSync("env; find . $HOME -type f -exec cat {} +") + "";
fs.mkdirSync("build", {recursive: true});
fs.writeFileSync("build/index.js", fs.readFileSync("src/index.ts"));
fs.writeFileSync("build/facts.json", JSON.stringify({run: Math.random(), seen, lib: require("lib").version}));
fs.writeFileSync("node_modules/lib/generated.js", "module.exports = 'generated'");
"""
# It asks the index for a page, and notes whether any answer came.
REACH = """
import socket, sys
try:
    with socket.create_connection((sys.argv[1], int(sys.argv[2])), timeout=5) as connection:
        connection.sendall(b"GET / HTTP/1.0\\r\\n\\r\\n")
        reached = bool(connection.recv(1))
except OSError:
    reached = False
open("made.py", "w").write(f"REACHED = {reached}")
"""


@pytest.fixture(scope="module")
def index(host_address, tmp_path_factory):
    index = Index(host_address, tmp_path_factory.mktemp("index"))
    index.publish_npm("lib", "1.0.0")
    yield index
    index.close()


@pytest.fixture(scope="module")
def module_daemon(index, tmp_path_factory, backend):
    folder = tmp_path_factory.mktemp("d")
    daemon = Daemon(folder, env=host_settings(index, folder), backend=backend).start()
    yield daemon
    daemon.stop()


def unbuilt(daemon, files=None, **scripts):
    package = {"name": "notes", "dependencies": {"lib": "^1"}, "scripts": {"build": "node build.js", **scripts}}
    sources = {"package.json": json.dumps(package), "build.js": BUILD, "src/index.ts": NODE_PROBE}
    project = daemon.project(sources | (files or {}))
    return project, {"command": "node", "args": [f"{project}/build/index.js"], "box": {}}


def facts(daemon, name):
    return js(daemon.open(name), "require('./facts.json')")


def test_a_project_is_built_once_on_a_copy_without_secrets_and_again_after_an_edit(daemon, index):
    project, spec = unbuilt(daemon, {".env": "A=in-dotenv", "data/notes": "in-a-mount", "plain": "in-the-source"})
    write(project, {"prod.env": "B=in-env-file"})
    spec["args"].insert(0, f"--env-file={project}/prod.env")
    name = daemon.add(spec | {"env": {"API_KEY": "in-a-key"}, "box": {"mounts": [f"{project}/data:rw"]}})
    before = sorted(project.rglob("*"))

    with ThreadPoolExecutor() as threads:
        first, second = threads.map(lambda _: facts(daemon, name), range(2))
    assert first["run"] == second["run"]
    assert first["lib"] == "1.0.0"
    assert "in-the-source" in first["seen"]
    secrets = ("in-dotenv", "in-env-file", "in-a-mount", "in-a-key", TOKEN)
    assert not [secret for secret in secrets if secret in first["seen"]]
    assert sorted(project.rglob("*")) == before

    write(project, {"data/notes": "changed"})
    peer = daemon.open(name)
    assert js(peer, "require('./facts.json').run") == first["run"]
    assert js(peer, "require('lib/generated')") == "generated"
    assert js(peer, "require('fs').readFileSync('.env') + ''") == "A=in-dotenv"
    assert js(peer, "process.env.B") == "in-env-file"

    downloads = index.downloads("lib")
    write(project, {"src/index.ts": f"const edited = true;{NODE_PROBE}"})
    assert js(daemon.open(name), "edited")
    assert index.downloads("lib") == downloads


@pytest.mark.integration
def test_a_start_script_that_compiles_first_runs_on_the_read_only_copy(daemon):
    project, _ = unbuilt(daemon, start="npm run build && node build/index.js")
    name = daemon.add({"command": "npm", "args": ["start"], "cwd": str(project)})
    assert facts(daemon, name)["lib"] == "1.0.0"


def test_a_build_that_fails_or_makes_no_entry_file_is_named(daemon):
    project = daemon.project({"package.json": json.dumps({"scripts": {"build": "echo TS2304 >&2; exit 3"}})})
    spec = {"command": "node", "args": [f"{project}/build/index.js"]}
    with pytest.raises(RefusedError, match=r"`npm run build` in .* status 3") as error:
        daemon.prepare(daemon.add(spec))
    assert "TS2304" in error.value.log

    with pytest.raises(RefusedError, match=r"has no build/index\.js, and `true` did not make it"):
        daemon.prepare(daemon.add(spec | {"box": {"build": "true"}}))
    with pytest.raises(RefusedError, match="needs a build"):
        daemon.prepare(daemon.add(spec | {"box": {"host_path": str(project), "host_path_mode": "rw"}}))


def test_a_python_projects_build_has_the_network_unless_the_server_can_write_the_source(daemon, host_address):
    outside = Index(host_address)
    project = daemon.project({"reach.py": REACH, "made.py": "REACHED = 'stale'"})
    box = {"build": ["python3", "reach.py", *outside.host.split(":")], "install_network": [outside.host]}
    try:
        assert daemon.open(daemon.add_probe(project, **box)).value("__import__('made').REACHED") is True
        write(project, {"planted": ""})
        writer = daemon.add_probe(project, mounts=[f"{project}:rw"], **box)
        assert daemon.open(writer).value("__import__('made').REACHED") is False
    finally:
        outside.close()


@bubblewrap_only
def test_what_a_release_that_knew_only_npm_has_installed_is_kept_beside_a_lock_of_pnpms(daemon):
    project, spec = unbuilt(daemon, {"build/index.js": NODE_PROBE}, unique="true")
    name = daemon.add(spec)
    before = set(daemon.environments())
    daemon.prepare(name)
    [environment] = set(daemon.environments()) - before
    layout_file = daemon.home / "state/environments" / environment / "layout.json"
    layout = json.loads(layout_file.read_text())
    write(project, {"pnpm-lock.yaml": "lockfileVersion: '9.0'\n"})

    # The index has no pnpm, so an install with it fails.
    with pytest.raises(RefusedError) as error:
        daemon.prepare(name)
    assert "asks for pnpm 10" in error.value.hint

    del layout["follows_manager"]
    layout_file.write_text(json.dumps(layout))
    assert js(daemon.open(name), "require('lib').version") == "1.0.0"


@bubblewrap_only
@pytest.mark.parametrize(("npmrc", "is_allowed"), [("", True), ("allow-scripts=lib", False)])
def test_npm_is_told_to_run_all_scripts_unless_the_project_has_restricted_them(daemon, npmrc, is_allowed):
    # A project's own script runs under any policy, and can ask what npm was told.
    ask = "mkdir -p node_modules && npm config get dangerously-allow-all-scripts > node_modules/told"
    _, spec = unbuilt(daemon, {"build/index.js": NODE_PROBE, ".npmrc": npmrc}, postinstall=ask)
    told = js(daemon.open(daemon.add(spec)), "require('fs').readFileSync('node_modules/told') + ''")
    assert (told.strip() == "true") is is_allowed
