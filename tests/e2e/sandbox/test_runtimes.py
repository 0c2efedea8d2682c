"""Servers get the Python and the Node that they ask for, from the host or from a local mirror."""

import json
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.e2e.sandbox.test_install import RUN_PROBE
from tests.support.harness import Daemon, RefusedError, bubblewrap_only, missing, write
from tests.support.index import Index, tarball, wheel
from tests.support.mirror import Mirror, archive_of, stand_in

# This server answers every request with the version that its Node claims to be.
NODE_SERVER = """
require("readline").createInterface({input: process.stdin}).on("line", line => {
    console.log(JSON.stringify({jsonrpc: "2.0", id: JSON.parse(line).id, result: process.env.STAND_IN ?? "usual"}));
});
"""


@pytest.fixture(scope="module")
def mirror(tmp_path_factory, backend):
    mirror = Mirror(tmp_path_factory.mktemp("m"))
    yield mirror
    mirror.close()


@pytest.fixture(scope="module")
def index(backend):
    index = Index("127.0.0.1", tokens=None)
    yield index
    index.close()


def settings(index, **install):
    env = {"UV_DEFAULT_INDEX": f"{index.url}/simple", "npm_config_registry": f"{index.url}/npm/"}
    return {"install": {"env": env, **install}}


@pytest.fixture(scope="module")
def module_daemon(tmp_path_factory, backend, mirror, index):
    folder = tmp_path_factory.mktemp("d")
    env = {"FNM_DIR": str(folder / "fnm"), "PYENV_ROOT": str(folder / "pyenv")}
    daemon = Daemon(folder, settings(index, **mirror.settings), env, backend=backend).start()
    yield daemon
    daemon.stop()


def node_of(daemon, name):
    return daemon.connect(name).request("version")


def add_node_project(daemon, files, **box):
    project = daemon.project({"main.js": NODE_SERVER, **files})
    return daemon.add({"command": "node", "args": [f"{project}/main.js"], "box": box}), project


def downloaded(daemon, name):
    return [each for each in daemon.environments() if each.startswith(f"runtime-{name}")]


def test_a_projects_node_is_downloaded_once_follows_its_edits_and_goes_when_unused(daemon, mirror):
    archive = mirror.publish_node("90.1.0")
    mirror.publish_node("92.0.0")
    first, project = add_node_project(daemon, {".nvmrc": "90\n"})
    second, _ = add_node_project(daemon, {}, node="90.1.0")
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(lambda name: node_of(daemon, name), (first, second))) == ["v90.1.0"] * 2
    assert mirror.requests.count(archive) == 1

    mirror.requests.clear()
    daemon.request("POST", "/v1/daemon/gc")
    assert node_of(daemon, first) == "v90.1.0"
    assert not mirror.requests

    write(project, {".nvmrc": ">=4"})
    assert node_of(daemon, first) == "usual"
    daemon.close_peers()
    daemon.request("DELETE", f"/v1/servers/{second}")
    daemon.request("POST", "/v1/daemon/gc")
    assert not downloaded(daemon, "node-90")


@pytest.mark.backend_independent
def test_a_tampered_archive_is_refused_and_nothing_is_kept(daemon, mirror):
    for language, version in ("node", "80.0.0"), ("python", "3.80.0"):
        path = getattr(mirror, f"publish_{language}")(version)
        genuine = mirror.files[path]
        mirror.files[path] = tarball({"top/bin/node": "other"})
        name = daemon.add_probe(**{language: version})
        with pytest.raises(RefusedError, match="checksum is not the published one"):
            daemon.open(name)
        assert not downloaded(daemon, f"{language}-{version.replace('.', '-')}")

        mirror.files[path] = genuine
        peer = daemon.open(daemon.add_probe(**{language: version}))
        assert version in peer.value(f"sh('{language} --version')")
        assert peer.attempt(f"open(sh('command -v {language}').strip(), 'w')") in ("EROFS", "EACCES")


@pytest.mark.backend_independent
def test_a_runtime_that_may_not_be_fetched_or_does_not_run_is_never_replaced_by_another(daemon, mirror):
    mirror.publish_node("70.0.0", tarball({"top/bin/node": "#!/bin/sh\necho 'GLIBC_2.99 not found'; exit 1"}))
    mirror.requests.clear()
    with pytest.raises(RefusedError, match=r"asks for Node 70.*install_network does not allow"):
        daemon.open(daemon.add_probe(node="70", install_network="off"))
    name, _ = add_node_project(daemon, {".nvmrc": "70"}, install_network="off")
    with pytest.raises(RefusedError, match="own version anyway"):
        node_of(daemon, name)
    assert not mirror.requests

    with pytest.raises(RefusedError, match=r"Node 70.0.0 does not run") as error:
        daemon.open(daemon.add_probe(node="70"))
    assert "GLIBC_2.99" in error.value.log


@bubblewrap_only
def test_the_hosts_own_is_used_and_only_by_those_who_ask_for_it(daemon, mirror):
    prefix = daemon.home.parent / "fnm/node-versions/v60.1.0/installation"
    write(prefix, {"bin/node": stand_in("node", "v60.1.0"), "private": ""})
    (prefix / "bin/node").chmod(0o755)
    mirror.requests.clear()

    peer = daemon.probe(node="60")
    assert peer.value("sh('node --version')") == "v60.1.0\n"
    assert peer.value("os.listdir(path)", path=str(prefix)) == ["bin"]
    assert not daemon.probe().value("os.path.exists(path)", path=str(prefix))
    assert not mirror.requests


@bubblewrap_only
def test_a_program_that_a_server_could_have_written_is_not_run_on_the_host(start_daemon, tmp_path):
    in_a_root = write(tmp_path / "root/data", {"bin/python3.70": f"#!/bin/sh\ntouch {tmp_path}/planted-ran\n"})
    elsewhere = write(tmp_path / "opt", {"bin/python3.70": f"#!/bin/sh\ntouch {tmp_path}/users-ran\n"})
    for folder in (in_a_root, elsewhere):
        (folder / "bin/python3.70").chmod(0o755)
    daemon = start_daemon({}, {"PATH": f"{os.environ['PATH']}:{in_a_root}/bin:{elsewhere}/bin"}, folder=tmp_path)
    box = {"python": "3.70", "install_network": "off"}
    # With no access of its own, it is another server that could have written the program.
    for access in {"mounts": [f"{in_a_root}:rw"]}, {"project": in_a_root}, {}:
        with pytest.raises(RefusedError, match="lacks the Python"):
            daemon.probe(**box, **access)
    assert [path.name for path in tmp_path.glob("*-ran")] == ["users-ran"]


@pytest.mark.slow_on_docker
@pytest.mark.parametrize(("place", "is_run"), [("root/project", False), ("opt", True)])
def test_the_daemon_runs_no_program_from_a_mount_root_on_its_path(start_daemon, tmp_path, index, place, is_run):
    ran = tmp_path / "ran"
    for name in ("node", "npm", "sh", "ldd"):
        write(tmp_path / place, {name: f'#!/bin/sh\n: >{ran}\nexec {shutil.which(name)} "$@"\n'})
        (tmp_path / place / name).chmod(0o755)
    env = {"PATH": f"{tmp_path / place}:{os.environ['PATH']}"}
    daemon = start_daemon(settings(index), env, folder=tmp_path)

    index.publish_npm("any-library", "1.0.0")
    name, _ = add_node_project(daemon, {"package.json": '{"dependencies": {"any-library": "1"}}'})
    assert node_of(daemon, name) == "usual"
    assert ran.exists() == is_run


@bubblewrap_only
def test_the_node_in_use_is_given_up_once_a_mount_root_holds_it(start_daemon, tmp_path):
    (tmp_path / "project/bin").mkdir(parents=True)
    node = shutil.copy(shutil.which("node"), tmp_path / "project/bin")
    daemon = start_daemon({}, {"PATH": f"{tmp_path}/project/bin:{os.environ['PATH']}"})
    assert daemon.probe().value("sh('node -p process.execPath')") == f"{node}\n"

    daemon.reload(allowed_mount_roots=[str(daemon.root), str(tmp_path / "project")])
    assert daemon.probe().value("sh('node -p process.execPath')") == f"{os.path.realpath(shutil.which('node'))}\n"


@pytest.mark.slow_on_docker
def test_a_published_package_gets_its_engine_and_keeps_it(daemon, mirror, index):
    mirror.publish_node("50.2.0")
    index.publish_npm("modern", "1.0.0", code=NODE_SERVER, bin="index.js", engines={"node": "^50"})
    name = daemon.add({"command": "npx", "args": ["-y", "modern"]})
    assert node_of(daemon, name) == "v50.2.0"

    index.requests.clear()
    mirror.requests.clear()
    daemon.request("POST", "/v1/daemon/gc")
    assert node_of(daemon, name) == "v50.2.0"
    assert not index.requests + mirror.requests


@pytest.mark.backend_independent
def test_a_command_that_is_run_on_two_versions_in_turn_is_installed_once_for_each(daemon, mirror, index):
    mirror.publish_node("40.0.0")
    index.publish_npm("either", "1.0.0", code=NODE_SERVER, bin="index.js")
    request = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "version"}) + "\n"
    for options, version in [(["--node", "40"], "v40.0.0"), ([], "usual")] * 2:
        ran = daemon.cli("run", *options, "--", "npx", "either", input=request)
        assert json.loads(ran.stdout)["result"] == version
    assert len(index.downloads("either")) == 2


@pytest.mark.backend_independent
def test_a_published_package_runs_with_a_warning_only_while_there_is_no_way_to_its_version(start_daemon, mirror, index):
    index.publish_npm("hopeful", "1.0.0", code=NODE_SERVER, bin="index.js", engines={"node": ">=900.5"})
    no_mirrors = {name: "" for name in (*os.environ, "NODEJS_ORG_MIRROR") if name.endswith("MIRROR")}
    daemon = start_daemon(settings(index), no_mirrors)
    # The install reaches only the index and the mirror, so the makers are never asked.
    box = {"install_network": [index.host, f"127.0.0.1:{mirror.port}"]}
    name = daemon.add({"command": "npx", "args": ["hopeful"], "box": box})
    for _ in range(2):
        (warning,) = [event for event in daemon.prepare(name) if event.get("code") == "runtime_version"]
        assert "the package asks for Node >=900.5" in warning["message"]
    assert node_of(daemon, name) == "usual"

    mirror.publish_node("900.1.0")
    daemon.reload(**settings(index, **mirror.settings))
    daemon.probe(node="900")
    daemon.reload(**settings(index))
    chosen = daemon.add({"command": "npx", "args": ["hopeful"], "box": box | {"node": "900"}})
    assert node_of(daemon, chosen) == "v900.1.0"

    mirror.publish_node("900.6.0")
    daemon.reload(**settings(index, **mirror.settings))
    assert node_of(daemon, name) == "v900.6.0"
    daemon.reload(**settings(index))
    assert node_of(daemon, chosen) == "v900.6.0"


@pytest.fixture(scope="session")
def real_python(tmp_path_factory):
    """The version and the archive of a real Python 3.12, which can be moved like those of its makers."""
    if not shutil.which("micromamba"):
        missing("micromamba is not installed")
    prefix = tmp_path_factory.mktemp("python") / "prefix"
    channel = ("--override-channels", "--channel", "conda-forge")
    subprocess.run(
        ["micromamba", "create", "--yes", "--quiet", "--prefix", prefix, *channel, "python=3.12"], check=True
    )
    for unneeded in "share", "include", "conda-meta", "lib/python3.12/site-packages":
        shutil.rmtree(prefix / unneeded)
    version = subprocess.check_output([prefix / "bin/python3", "--version"], text=True).split()[1]
    return version, archive_of(prefix, "python")


@pytest.mark.integration
def test_a_real_python_serves_a_command_a_project_and_a_published_package(daemon, mirror, index, real_python):
    version, archive = real_python
    mirror.publish_python(version, archive)
    index.publish("plain", "1.0", code=RUN_PROBE, scripts=["plain"])
    index.publish_file(
        "picky", *wheel("picky", "1.0", RUN_PROBE, ["picky"], requires=[f"plain\nRequires-Python: =={version}"])
    )
    pyproject = '[project]\nname = "a"\nversion = "1"\nrequires-python = "==3.12.*"\ndependencies = ["plain"]\n'
    project = daemon.project({"pyproject.toml": pyproject})

    for args in ["tool", "run", "picky"], ["tool", "run", "-p", version, "plain"], ["run", f"{project}/probe.py"]:
        peer = daemon.open(daemon.add({"command": "uv", "args": args}))
        assert peer.value("sys.version").startswith("3.12.")
        assert peer.value("__import__('plain').VERSION") == "1.0"
        if args[0] == "tool":
            assert peer.value("sys.version").split()[0] == version
