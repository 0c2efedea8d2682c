"""Installs from a private index that the test runs: what is installed, when, and who learns the token."""

import json
import secrets
import subprocess
import sys

import pytest
from uv import find_uv_bin

from tests.support import mocks
from tests.support.harness import PROBE, Daemon, RefusedError, docker_only, eventually, write
from tests.support.images import PIP_ONLY_IMAGE, PYTHON_IMAGE
from tests.support.index import TOKEN, Index, wheel

pytestmark = pytest.mark.slow_on_docker

WITH_PIP = pytest.param(PIP_ONLY_IMAGE, marks=docker_only)
VERSION = "__import__(name).VERSION"
RUN_PROBE = f"def main():\n    exec({PROBE.read_text()!r}, {{}})"
NODE_PROBE = """
require("readline").createInterface({input: process.stdin}).on("line", line => {
    const {id, params} = JSON.parse(line);
    console.log(JSON.stringify({jsonrpc: "2.0", id, result: eval(params.js ?? "null")}));
});
"""


@pytest.fixture(scope="module")
def module_index(host_address, tmp_path_factory):
    index = Index(host_address, tmp_path_factory.mktemp("index"))
    yield index
    index.close()


@pytest.fixture
def index(module_index):
    yield module_index
    module_index.down = False
    module_index.flowing.set()


def host_settings(index, folder):
    """The index as a user would have set it up, for pip and npm alone."""
    pip_conf = f"[global]\nindex-url = {index.python_url}\nextra-index-url =\ncert = {index.ca_file}\n"
    write(folder, {"pip.conf": pip_conf, "npmrc": index.npmrc})
    cleared = ("PIP_CERT", "PIP_INDEX_URL", "UV_INDEX_URL", "UV_DEFAULT_INDEX", "HTTPS_PROXY", "https_proxy")
    named = {"PIP_CONFIG_FILE": str(folder / "pip.conf"), "NPM_CONFIG_USERCONFIG": str(folder / "npmrc")}
    return dict.fromkeys(cleared, "") | named


@pytest.fixture(scope="module")
def module_daemon(module_index, tmp_path_factory, backend):
    folder = tmp_path_factory.mktemp("d")
    daemon = Daemon(folder, env=host_settings(module_index, folder), backend=backend).start()
    yield daemon
    daemon.stop()


@pytest.fixture
def lib(index):
    """The name of a package that no other test uses, at version 1.0 for Python and for npm."""
    name = f"lib{secrets.token_hex(4)}"
    index.publish(name, "1.0")
    index.publish_npm(name, "1.0.0")
    return name


def node_project(daemon, package, files=None):
    project = daemon.project({"package.json": json.dumps(package), "build/index.js": NODE_PROBE, **(files or {})})
    return project, {"command": "node", "args": [f"{project}/build/index.js"], "box": {}}


def js(peer, expression):
    return peer.request("eval", {"js": expression})


@pytest.mark.parametrize("image", [None, pytest.param(PYTHON_IMAGE, marks=docker_only), WITH_PIP])
def test_a_private_index_serves_uv_and_pip_and_the_server_never_has_its_token(daemon, lib, image):
    name = daemon.add_probe(daemon.project({"requirements.txt": lib}), image=image)
    peer = daemon.open(name)
    assert peer.value(VERSION, name=lib) == "1.0"
    assert ("pip is used" in daemon.log(name)) == (image == PIP_ONLY_IMAGE)
    search = "sh(f'grep -rlF {text} {sys.prefix} . $HOME') + str([v for v in os.environ.values() if text in v])"
    assert peer.value(search, text=lib) != "[]"
    assert peer.value(search, text=TOKEN) == "[]"
    assert TOKEN not in daemon.log(name)
    assert peer.value("os.path.exists(__import__(name).__spec__.cached)", name=lib)
    assert peer.attempt("open(__import__(name).__file__, 'a')", name=lib) in ("EROFS", "EACCES")


def test_a_private_index_serves_npm_and_the_server_never_has_its_token(daemon, lib):
    _, spec = node_project(daemon, {"dependencies": {lib: "^1"}})
    peer = daemon.open(daemon.add(spec))
    assert js(peer, f"require('{lib}').version") == "1.0.0"
    search = "require('child_process').spawnSync('env | cat - $(find . $HOME -type f)', {shell: true}).stdout + ''"
    assert "exports.version" in js(peer, search)
    assert TOKEN not in js(peer, search)


def test_the_operators_own_settings_work_and_without_the_ca_the_index_is_not_trusted(start_daemon, index, lib):
    settings = {"env": {"UV_DEFAULT_INDEX": index.python_url}}
    daemon = start_daemon({"install": settings})
    name = daemon.add_probe(daemon.project({"requirements.txt": lib}))
    with pytest.raises(RefusedError) as error:
        daemon.prepare(name)
    assert "certificate" in error.value.log
    assert TOKEN not in error.value.log
    daemon.configure(install=settings | {"ca_file": str(index.ca_file)})
    daemon.request("POST", "/v1/daemon/reload")
    assert daemon.open(name).value(VERSION, name=lib) == "1.0"


def test_the_hosts_proxy_carries_the_install_and_is_unknown_to_the_server(start_daemon, tmp_path):
    index = Index("127.0.0.1", tmp_path, name="index.example.test")
    index.publish("proxied", "1.0")
    with mocks.proxy(int(index.host.partition(":")[2])) as proxy:
        variables = {"HTTPS_PROXY": f"http://127.0.0.1:{proxy.port}", "NO_PROXY": "", "no_proxy": ""}
        daemon = start_daemon(env=host_settings(index, tmp_path) | variables)
        peer = daemon.probe(daemon.project({"requirements.txt": "proxied"}))
    index.close()
    assert peer.value(VERSION, name="proxied") == "1.0"
    assert set(proxy.seen) == {index.host}
    assert peer.value("[name for name in os.environ if 'proxy' in name.lower()]") == []


def test_the_installer_gets_none_of_the_servers_env_dotenv_or_mounts(daemon, lib):
    hook = "mkdir -p node_modules; (env; cat .env source.txt /data/db data/db) > node_modules/seen; true"
    package = {"dependencies": {lib: "^1"}, "scripts": {"postinstall": hook}}
    files = {".env": "dotenv-value", "source.txt": "own-source", "data/db": "mounted-data"}
    project, spec = node_project(daemon, package, files)
    spec |= {"env": {"KEY": "env-value"}, "box": {"mounts": [{"source": f"{project}/data", "target": "/data"}]}}
    seen = js(daemon.open(daemon.add(spec)), "require('fs').readFileSync('node_modules/seen', 'utf8')")
    assert "own-source" in seen
    assert not [secret for secret in ("env-value", "dotenv-value", "mounted-data") if secret in seen]


def test_install_network_off_reaches_no_index_and_still_installs_a_wheel_in_the_project(daemon, index, lib):
    with pytest.raises(RefusedError) as error:
        daemon.probe(daemon.project({"requirements.txt": lib}), install_network="off")
    assert "install_network" in error.value.hint
    assert not [path for path in index.requests if lib in path]
    filename, content = wheel(lib, "9.0")
    project = daemon.project({"requirements.txt": f"./vendor/{filename}", f"vendor/{filename}": content})
    assert daemon.probe(project, install_network="off").value(VERSION, name=lib) == "9.0"


def test_only_a_manifest_edit_installs_again(start_daemon, index, lib, tmp_path):
    daemon = start_daemon(env=host_settings(index, tmp_path))
    project = daemon.project(
        {"requirements.txt": "-r deps/base.txt", "deps/base.txt": lib, "own.py": "VERSION = 'old'"}
    )
    name = daemon.add_probe(project)
    daemon.open(name)
    first = daemon.environments()

    index.publish(lib, "2.0")
    index.down = True
    assert daemon.open(name).value(VERSION, name=lib) == "1.0"
    daemon.stop()
    daemon.start()
    assert daemon.open(name).value(VERSION, name="own") == "old"
    write(project, {"own.py": "VERSION = 'new'"})
    peer = daemon.open(name)
    assert [peer.value(VERSION, name=module) for module in ("own", lib)] == ["new", "1.0"]
    assert daemon.environments() == first

    index.down = False
    write(project, {"deps/base.txt": f"{lib}>=2"})
    assert daemon.open(name).value(VERSION, name=lib) == "2.0"
    write(project, {"requirements.txt": f"{lib}<2"})
    assert daemon.open(name).value(VERSION, name=lib) == "1.0"
    assert len(daemon.environments()) == 3

    assert daemon.request("POST", "/v1/daemon/gc")["environments"] == 2
    assert peer.value("open(__import__(name).__file__).read()", name=lib).startswith("VERSION = '1.0'")
    index.down = True
    assert daemon.open(name).value(VERSION, name=lib) == "1.0"


def test_a_slow_install_is_done_once_while_its_client_gives_up_and_comes_back(daemon, index, lib):
    name = daemon.add_probe(daemon.project({"requirements.txt": lib}))
    before = set(daemon.environments())
    index.flowing.clear()
    for _ in range(3):
        peer = daemon.connect(name)
        peer.send("echo")
        eventually(lambda: lib in "".join(index.requests))
        peer.close()
        eventually(lambda: not daemon.processes(name))
    index.flowing.set()
    made = eventually(lambda: set(daemon.environments()) - before)  # It finishes with no client there.
    assert daemon.open(name).value(VERSION, name=lib) == "1.0"
    assert set(daemon.environments()) - before == made
    assert index.requests.count(f"/simple/{lib}/") == 1


def test_an_interrupted_install_is_never_used(start_daemon, index, lib, tmp_path):
    daemon = start_daemon(env=host_settings(index, tmp_path))
    name = daemon.add_probe(daemon.project({"requirements.txt": lib}))
    index.flowing.clear()
    daemon.connect(name)
    eventually(lambda: lib in "".join(index.requests))
    assert list(daemon.home.rglob("pyvenv.cfg"))
    daemon.process.kill()
    eventually(lambda: not daemon.sandboxes())
    daemon.start()
    assert not list(daemon.home.rglob("pyvenv.cfg"))
    index.flowing.set()
    assert daemon.open(name).value(VERSION, name=lib) == "1.0"


def test_a_requirement_that_does_not_exist_is_tried_once_and_gives_the_installers_reason(daemon, index):
    with pytest.raises(RefusedError) as error:
        daemon.probe(daemon.project({"requirements.txt": "no-such-thing"}))
    assert (error.value.code, error.value.phase) == ("install_failed", "install")
    assert "no-such-thing was not found" in " ".join(error.value.log.split())
    assert index.requests.count("/simple/no-such-thing/") == 1


def test_update_adopts_a_release_that_starts_and_keeps_the_old_one_otherwise(daemon, index, lib):
    project = daemon.project({"requirements.txt": lib, "probe.py": f"import {lib}\n{PROBE.read_text()}"})
    name, other = daemon.add_probe(project), daemon.add_probe(project)
    daemon.prepare(name)
    daemon.prepare(other)

    greeting = json.dumps({"jsonrpc": "2.0", "method": "notifications/message"})
    index.publish(lib, "2.0", code=f"print({greeting!r})\nraise ImportError('broken release')")
    failed = daemon.cli("update", name, check=False)
    assert failed.returncode == 1
    assert "broken release" in failed.stderr
    assert "keeps the environment it had" in failed.stderr
    assert daemon.open(name).value(VERSION, name=lib) == "1.0"
    assert daemon.probe(project).value(VERSION, name=lib) == "1.0"

    index.publish(lib, "3.0")
    assert f"{lib}==3.0" in daemon.cli("update", name).stderr
    assert [daemon.open(each).value(VERSION, name=lib) for each in (name, other)] == ["3.0", "1.0"]


def test_a_manifest_that_the_server_can_write_is_installed_only_by_update(daemon, index, lib):
    name = daemon.add_probe(daemon.project({"requirements.txt": lib}), host_path_mode="rw")
    peer = daemon.open(name)
    index.publish(lib, "2.0")
    for text in ("-r ../outside.txt", f"{lib}>=2"):
        peer.run("with open('requirements.txt', 'w') as file: file.write(text)", text=text)
        assert f"boxd update {name}" in "".join(event["message"] for event in daemon.prepare(name))
        assert daemon.open(name).value(VERSION, name=lib) == "1.0"
    daemon.cli("edit", name, "--constraint", f"{lib}<9")
    assert f"boxd update {name}" in daemon.cli("test", name, check=False).stderr
    daemon.cli("update", name)
    assert daemon.open(name).value(VERSION, name=lib) == "2.0"


@docker_only
def test_a_new_image_does_not_run_an_install_script_that_the_server_can_write(daemon, lib):
    project = daemon.project({"requirements.txt": "./" + wheel(lib, "1.0")[0]} | dict([wheel(lib, "1.0")]))
    name = daemon.add_probe(project, host_path_mode="rw")
    daemon.prepare(name)
    daemon.cli("edit", name, "--image", PYTHON_IMAGE)
    with pytest.raises(RefusedError) as error:
        daemon.prepare(name)
    assert f"boxd update {name}" in error.value.hint


def test_an_install_that_nests_without_end_is_refused_and_removed(daemon, lib):
    nest = 'python3 -c \'import os\nfor _ in range(1500): os.mkdir("d"); os.chdir("d")\''
    _, spec = node_project(daemon, {"dependencies": {lib: "^1"}, "scripts": {"postinstall": nest}})
    with pytest.raises(RefusedError) as error:
        daemon.prepare(daemon.add(spec))
    assert "nested directories" in error.value.message
    assert not list(daemon.home.glob("state/work/*/project"))


def test_a_server_cannot_have_something_installed_by_writing_its_first_manifest(daemon, index, lib):
    name = daemon.add_probe(host_path_mode="rw")
    daemon.open(name).run("with open('requirements.txt', 'w') as file: file.write(text)", text=lib)
    assert daemon.open(name).value("__import__('importlib.util').util.find_spec(name)", name=lib) is None
    assert lib not in "".join(index.requests)


@pytest.mark.parametrize("how", ["constraints", "exclude_newer"])
def test_dependencies_can_be_held_back(daemon, index, lib, how):
    index.publish(lib, "2.0", date="2026-09-01")
    index.publish_npm(lib, "2.0.0", date="2026-09-01")
    python = daemon.project({"requirements.txt": lib})
    _, node = node_project(daemon, {"dependencies": {lib: "*"}})
    assert daemon.probe(python).value(VERSION, name=lib) == "2.0"
    assert js(daemon.open(daemon.add(node)), f"require('{lib}').version") == "2.0.0"
    held = {"constraints": [f"{lib}<2"]} if how == "constraints" else {"exclude_newer": "2026-07-01"}
    assert daemon.probe(python, **held).value(VERSION, name=lib) == "1.0"
    node["box"] = {"constraints": [f"{lib}@<2"]} if how == "constraints" else held
    assert js(daemon.open(daemon.add(node)), f"require('{lib}').version") == "1.0.0"


@pytest.mark.parametrize("image", [None, WITH_PIP])
def test_a_lock_file_decides_the_version(daemon, index, lib, image):
    pyproject = f'[project]\nname = "app"\nversion = "1"\nrequires-python = ">=3.11"\ndependencies = ["{lib}"]\n'
    project = daemon.project({"pyproject.toml": pyproject})
    lock_with_uv(project, index)
    index.publish(lib, "2.0")
    assert daemon.probe(project, image=image).value(VERSION, name=lib) == "1.0"
    (project / "uv.lock").unlink()
    assert daemon.probe(project, image=image).value(VERSION, name=lib) == "2.0"


def lock_with_uv(project, index):
    env = {"UV_DEFAULT_INDEX": index.python_url, "SSL_CERT_FILE": str(index.ca_file), "UV_PYTHON": sys.executable}
    subprocess.run([find_uv_bin(), "lock", "--no-cache", "--no-config"], cwd=project, env=env, check=True)


def test_an_npm_lock_file_decides_the_version(daemon, index, lib):
    index.publish_npm(lib, "1.5.0")
    package = {"dependencies": {lib: "^1"}}
    lock = {"lockfileVersion": 3, "packages": {"": package, f"node_modules/{lib}": {"version": "1.0.0"}}}
    for files, version in ({"package-lock.json": json.dumps(lock)}, "1.0.0"), ({}, "1.5.0"):
        _, spec = node_project(daemon, package, files)
        assert js(daemon.open(daemon.add(spec)), f"require('{lib}').version") == version


@pytest.mark.parametrize(
    ("command", "image"),
    [(["python3"], None), (["uv", "run"], None), pytest.param(["python"], PIP_ONLY_IMAGE, marks=docker_only)],
)
def test_a_script_header_is_installed_and_the_code_below_it_may_change(daemon, lib, command, image):
    script = f'# /// script\n# dependencies = ["{lib}"]\n# ///\n{PROBE.read_text()}'
    project = daemon.project({"tool.py": script})
    name = daemon.add({"command": command[0], "args": [*command[1:], f"{project}/tool.py"], "box": {"image": image}})
    assert daemon.open(name).value(VERSION, name=lib) == "1.0"
    before = daemon.environments()
    write(project, {"tool.py": script.replace("scope = {", "scope = {'edited': True, ")})
    assert daemon.open(name).value("edited")
    assert daemon.environments() == before


def test_uv_run_takes_a_projects_extras_and_more_packages(daemon, index, lib):
    index.publish(f"{lib}x", "1.0")
    pyproject = f'[project]\nname = "app"\nversion = "1"\noptional-dependencies = {{ more = ["{lib}"] }}\n'
    project = daemon.project({"pyproject.toml": pyproject, ".venv/mark": "untouched"})
    args = ["--directory", str(project), "run", "--extra", "more", "--with", f"{lib}x<2", "probe.py"]
    peer = daemon.open(daemon.add({"command": "uv", "args": args}))
    assert [peer.value(VERSION, name=name) for name in (lib, f"{lib}x")] == ["1.0", "1.0"]
    assert sorted(path.name for path in project.rglob("*")) == [".venv", "mark", "probe.py", "pyproject.toml"]


@pytest.mark.parametrize("image", [None, WITH_PIP])
def test_uvx_finds_the_executable_and_starts_with_no_network(daemon, index, lib, image):
    index.publish(f"{lib}tool", "1.0", code=RUN_PROBE, scripts=["other-name"], requires=[lib])
    for args in ([f"{lib}tool@latest"], ["--from", f"{lib}tool==1.0", "other-name"]):
        peer = daemon.open(daemon.add({"command": "uvx", "args": [*args, "--flag"], "box": {"image": image}}))
        assert peer.value(f"[{VERSION}, sys.argv[1:], len(__import__('socket').if_nameindex()) > 1]", name=lib) == [
            "1.0",
            ["--flag"],
            False,
        ]


def test_npx_finds_the_executable(daemon, index, lib):
    index.publish_npm(f"@acme/{lib}", "1.0.0", code=NODE_PROBE, bin={"other-name": "index.js"})
    for args in (["-y", f"@acme/{lib}@latest"], ["-p", f"@acme/{lib}", "other-name"]):
        peer = daemon.open(daemon.add({"command": "npx", "args": [*args, "-y"]}))
        assert js(peer, "process.argv.slice(2)") == ["-y"]


def test_a_node_project_gets_boxds_modules_unless_it_is_live_and_has_its_own(daemon, lib):
    package = {"dependencies": {lib: "^1"}, "scripts": {"prepare": "exit 1", "start": "node build/index.js"}}
    hosts_own = {f"node_modules/{lib}/index.js": "exports.version = 'host'"}
    for mode, files, version in ("ro", hosts_own, "1.0.0"), ("rw", {}, "1.0.0"), ("rw", hosts_own, "host"):
        project, _ = node_project(daemon, package, files)
        before = sorted(project.rglob("*"))
        spec = {"command": "npm", "args": ["start"], "box": {"host_path": str(project), "host_path_mode": mode}}
        assert js(daemon.open(daemon.add(spec)), f"require('{lib}').version") == version
        assert sorted(project.rglob("*")) == before


def test_an_edit_to_an_npm_workspace_member_shows_without_an_install(daemon, lib):
    member = {
        "packages/own/package.json": json.dumps({"name": "own", "version": "1.0.0", "dependencies": {lib: "^1"}}),
        "packages/own/index.js": f"exports.text = 'old ' + require('{lib}').version",
    }
    project, spec = node_project(daemon, {"workspaces": ["packages/*"]}, member)
    name = daemon.add(spec)
    assert js(daemon.open(name), "require('own').text") == "old 1.0.0"
    before = daemon.environments()
    write(project, {"packages/own/index.js": "exports.text = 'new'"})
    assert js(daemon.open(name), "require('own').text") == "new"
    assert daemon.environments() == before


@docker_only
def test_a_neighbour_cannot_read_an_environment_that_it_does_not_use(daemon, lib):
    user, neighbour = daemon.probe(daemon.project({"requirements.txt": lib})), daemon.probe()
    assert user.value("os.uname().nodename") == neighbour.value("os.uname().nodename")
    path = user.value("__import__(name).__file__", name=lib)
    assert [peer.attempt("open(path)", path=path) for peer in (user, neighbour)] == ["ok", "EACCES"]


@docker_only
def test_an_image_without_npm_is_named(daemon, lib):
    with pytest.raises(RefusedError) as error:
        daemon.open(daemon.add({"command": "npx", "args": [lib], "box": {"image": PYTHON_IMAGE}}))
    assert f"({PYTHON_IMAGE}) has no `npm`" in error.value.hint


def test_an_editor_that_gives_up_during_a_first_install_and_tries_again_joins_it(daemon, index, lib):
    argv = [*daemon.program, "run", "--", "python", daemon.project({"requirements.txt": lib}) / "probe.py"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    index.flowing.clear()
    with subprocess.Popen(argv, env=daemon.env, text=True, **pipes) as first:
        eventually(lambda: lib in "".join(index.requests))
        first.kill()
    with subprocess.Popen(argv, env=daemon.env, text=True, **pipes) as second:
        assert "install" in second.stderr.readline()
        index.flowing.set()
        params = {"code": f"result = {VERSION}", "variables": {"name": lib}}
        reply, _ = second.communicate(json.dumps({"jsonrpc": "2.0", "id": 1, "method": "run", "params": params}))
    assert json.loads(reply)["result"] == "1.0"
    assert index.requests.count(f"/simple/{lib}/") == 1
