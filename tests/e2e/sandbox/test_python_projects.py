"""Python projects with the lock files of other tools, and uv's options, installed from indexes that the test runs."""

import contextlib
import hashlib
import json
import secrets
import tomllib

import pytest
import tomlkit

from boxd.provision.install.python_locks.poetry import content_hash
from tests.support.harness import PROBE, RefusedError, docker_only, write
from tests.support.images import PIP_ONLY_IMAGE
from tests.support.index import TOKEN, Index, build_files, wheel

pytestmark = pytest.mark.slow_on_docker

VERSIONS = "{name: importlib.util.find_spec(name) and __import__(name).VERSION for name in names}"


@pytest.fixture(scope="module")
def public(host_address):
    index = Index(host_address, tokens=None)
    yield index
    index.close()


@pytest.fixture(scope="module")
def private(host_address):
    index = Index(host_address, tokens=None)
    yield index
    index.close()


def locked(index, name, **fields):
    """Publishes 1.0 and 2.0 of a package, and gives the entry that locks 1.0."""
    filename, content = wheel(name, "1.0", code=f"# {secrets.token_hex()}")
    index.publish_file(name, filename, content)
    index.publish(name, "2.0")
    files = [{"file": filename, "hash": f"sha256:{hashlib.sha256(content).hexdigest()}"}]
    return {"name": name, "version": "1.0", "groups": ["main"], "files": files, **fields}


def poetry_files(pyproject, packages):
    metadata = {"lock-version": "2.1", "content-hash": content_hash(tomllib.loads(pyproject))}
    return {"pyproject.toml": pyproject, "poetry.lock": tomlkit.dumps({"package": packages, "metadata": metadata})}


def add(daemon, public, line, cwd=None, env=None, **box):
    command, *args = line.split()
    env = {"PIP_INDEX_URL": f"{public.url}/simple", "PIP_TRUSTED_HOST": public.host, **(env or {})}
    return daemon.add({"command": command, "args": args, "cwd": cwd and str(cwd), "env": env, "box": box})


def versions(daemon, name, *names):
    return daemon.open(name).run(f"import importlib.util\nresult = {VERSIONS}", names=names)


def test_a_poetry_project_gets_each_package_as_locked_and_from_its_own_source(daemon, public, private):
    source = {"type": "legacy", "url": f"{private.url}/simple", "reference": "corp"}
    packages = [
        locked(public, "plain"),
        locked(public, "tester", groups=["dev"]),
        locked(public, "windows", markers='sys_platform == "win32"'),
        locked(private, "inhouse", source=source),
        {"name": "near", "version": "1.0", "groups": ["main"], "source": {"type": "directory", "url": "libs/near"}},
    ]
    public.publish("inhouse", "1.0")
    pyproject = f"""
        [tool.poetry]
        package-mode = false
        dependencies = {{ plain = "*", inhouse = {{ version = "*", source = "corp" }} }}
        group.dev.dependencies.tester = "*"
        source = [{{ name = "corp", url = "{private.url}/simple", priority = "explicit" }}]
    """
    near = {f"libs/near/{path}": text for path, text in build_files("near").items()}
    project = daemon.project(poetry_files(pyproject, packages) | near)

    name = add(daemon, public, f"poetry -C {project} run python probe.py", install_network="on")
    installed = versions(daemon, name, "plain", "tester", "windows", "inhouse", "near")
    assert installed == {"plain": "1.0", "tester": "1.0", "windows": None, "inhouse": "1.0", "near": "built"}
    assert private.downloads("inhouse")
    assert not public.downloads("inhouse")


@pytest.mark.parametrize("image", [None, pytest.param(PIP_ONLY_IMAGE, marks=[docker_only, pytest.mark.integration])])
def test_a_file_that_differs_from_the_lock_and_a_stale_lock_fail_the_install(daemon, public, image):
    package = f"lib{secrets.token_hex(4)}"
    pyproject = f'[project]\nname = "a"\nversion = "1"\ndependencies = ["{package}"]\n'
    entry = locked(public, package)
    project = daemon.project(poetry_files(pyproject, [entry]))
    name = add(daemon, public, "python probe.py", project, image=image)
    assert versions(daemon, name, package) == {package: "1.0"}

    entry["files"][0]["hash"] = "sha256:" + "0" * 64
    write(project, poetry_files(pyproject, [entry]))
    with pytest.raises(RefusedError, match="Installing the dependencies failed"):
        daemon.prepare(name)
    assert "0" * 64 in daemon.log(name)

    write(project, {"pyproject.toml": pyproject.replace(package, f"{package}>=2")})
    with pytest.raises(RefusedError, match=r"poetry\.lock is out of date"):
        daemon.prepare(name)


def pipfile_lock(source, packages):
    return json.dumps({"_meta": {"sources": [source]}, "default": packages})


def test_a_locked_source_gets_the_login_of_its_name_but_not_that_of_a_namesake(daemon, public, host_address):
    with contextlib.closing(Index(host_address)) as guarded:
        guarded.publish("secretive", "1.0")
        lock = pipfile_lock({"name": "corp", "url": f"{guarded.url}/simple"}, {"secretive": {"version": "==1.0"}})
        project = daemon.project({"Pipfile.lock": lock})
        env = {"UV_INDEX_CORP_USERNAME": "user", "UV_INDEX_CORP_PASSWORD": TOKEN}

        namesake = {"UV_INDEX": f"corp={public.url}/simple"}
        name = add(daemon, public, "pipenv run python probe.py", project, env | namesake, install_network="on")
        with pytest.raises(RefusedError, match="Installing the dependencies failed"):
            daemon.prepare(name)
        assert not guarded.requests

        name = add(daemon, public, "pipenv run python probe.py", project, env, install_network="on")
        assert versions(daemon, name, "secretive") == {"secretive": "1.0"}


def test_no_other_index_stands_in_for_a_locked_source_that_lacks_a_package(daemon, public, private):
    public.publish("withdrawn", "1.0")
    lock = pipfile_lock({"name": "corp", "url": f"{private.url}/simple"}, {"withdrawn": {"version": "==1.0"}})
    project = daemon.project({"Pipfile.lock": lock, "uv.toml": f'[[index]]\nurl = "{public.url}/simple"'})
    name = add(daemon, public, "python probe.py", project, install_network="on")
    with pytest.raises(RefusedError, match="Installing the dependencies failed"):
        daemon.prepare(name)
    assert not public.downloads("withdrawn")

    private.publish("withdrawn", "1.0")
    assert versions(daemon, name, "withdrawn") == {"withdrawn": "1.0"}


def test_uvx_takes_files_that_are_in_no_project(daemon, public):
    public.publish("tool", "1.0", code=f"def main():\n    exec({PROBE.read_text()!r}, {{}})", scripts=["tool"])
    locked(public, "held")
    folder = daemon.project({"c.txt": "held<2", "r.txt": "held", "vars": "GREETING=hello"})
    name = add(
        daemon, public, f"uvx -qc {folder}/c.txt --with-requirements {folder}/r.txt --env-file {folder}/vars tool"
    )
    assert versions(daemon, name, "held") == {"held": "1.0"}
    assert daemon.open(name).value("os.environ['GREETING']") == "hello"


def test_uv_run_takes_groups_and_a_local_package(daemon, public):
    for package in ("linter", "writer"):
        public.publish(package, "1.0")
    pyproject = '[project]\nname = "a"\nversion = "1"\n[dependency-groups]\ndev = ["linter"]\ndocs = ["writer"]\n'
    near = {f"near/{path}": text for path, text in build_files("near").items()}
    project = daemon.project({"pyproject.toml": pyproject, **near})
    name = add(daemon, public, "uv run --dev --all-groups --no-group docs --with-editable near probe.py", project)
    assert versions(daemon, name, "linter", "writer", "near") == {"linter": "1.0", "writer": None, "near": "built"}
