"""Projects that are Python packages. Their build backends come from the host's own index."""

import pytest

from tests.support.harness import PROBE, RefusedError, docker_only, write
from tests.support.images import PIP_ONLY_IMAGE

pytestmark = pytest.mark.slow_on_docker

SERVER = f"ANSWER = 'old'\ndef main():\n    exec({PROBE.read_text()!r}, {{}})\n"
PROJECT = '[project]\nname = "app"\n{version}\ndependencies = ["six"]\nscripts = {{ app-server = "app:main" }}\n'
HATCH = '[build-system]\nrequires = ["hatchling", "hatch-vcs"]\nbuild-backend = "hatchling.build"\n'
FROM_GIT = '[tool.hatch]\nversion.source = "vcs"\nbuild.hooks.vcs.version-file = "src/app/_version.py"\n'
PLAIN = {"pyproject.toml": PROJECT.format(version='version = "1"') + HATCH}
SETUP_PY = """
    from setuptools import setup
    setup(name="app", version="1", package_dir={"": "src"}, packages=["app"], install_requires=["six"],
          entry_points={"console_scripts": ["app-server = app:main"]})
"""
SETUP_CFG = """
    [metadata]
    name = app
    version = 1
    [options]
    package_dir = =src
    packages = app
    install_requires = six
    [options.entry_points]
    console_scripts = app-server = app:main
"""


@pytest.mark.parametrize(
    ("manifests", "command", "box"),
    [
        pytest.param(PLAIN, ["app-server"], {}, id="pyproject.toml"),
        pytest.param(PLAIN, ["app-server"], {"host_path_mode": "rw"}, id="rw"),
        pytest.param(PLAIN, ["app-server"], {"image": PIP_ONLY_IMAGE}, id="pip", marks=docker_only),
        pytest.param(PLAIN, ["uv", "run", "app-server"], {}, id="uv run"),
        pytest.param(PLAIN, ["uvx", "--from", ".", "app-server"], {}, id="uvx"),
        pytest.param({"setup.py": SETUP_PY}, ["app-server"], {}, id="setup.py"),
        pytest.param({"setup.cfg": SETUP_CFG}, [".venv/bin/app-server"], {}, id="setup.cfg"),
        pytest.param({"setup.py": SETUP_PY, "requirements.txt": "."}, ["app-server"], {}, id="dot in requirements"),
    ],
)
def test_an_edit_changes_what_an_installed_console_script_answers(daemon, manifests, command, box):
    project = daemon.project({**manifests, "src/app/__init__.py": SERVER})
    given = sorted(project.rglob("*"))
    name = daemon.add({"command": command[0], "args": command[1:], "box": {"host_path": str(project), **box}})
    answer = "[__import__('app').ANSWER, __import__('six').PY3]"
    assert daemon.open(name).value(answer) == ["old", True]
    before = daemon.environments()
    write(project, {"src/app/__init__.py": SERVER.replace("'old'", "'newer'")})
    assert daemon.open(name).value(answer) == ["newer", True]
    assert daemon.environments() == before
    assert [path for path in sorted(project.rglob("*")) if "__pycache__" not in path.parts] == given


def test_a_version_from_git_and_a_file_that_the_build_generates_work_without_git(daemon):
    pyproject = PROJECT.format(version='dynamic = ["version"]') + HATCH + FROM_GIT
    project = daemon.project({"pyproject.toml": pyproject, "src/app/__init__.py": f"from . import _version\n{SERVER}"})
    peer = daemon.open(daemon.add({"command": "app-server", "cwd": str(project)}))
    assert peer.value("__import__('app')._version.version") == "0.0.0"


@pytest.mark.parametrize("command", [["python"], ["uv", "run"]])
def test_a_local_dependency_comes_from_the_current_source(daemon, command):
    pyproject = '[project]\nname = "top"\nversion = "1"\ndependencies = ["app"]\n[tool.uv.sources]\napp.path = "lib"\n'
    library = {"lib/pyproject.toml": PLAIN["pyproject.toml"], "lib/src/app/__init__.py": SERVER}
    project = daemon.project({"pyproject.toml": pyproject, **library})
    name = daemon.add({"command": command[0], "args": [*command[1:], "probe.py"], "cwd": str(project)})
    assert daemon.open(name).value("__import__('app').ANSWER") == "old"
    write(project, {"lib/src/app/__init__.py": "ANSWER = 'newer'"})
    assert daemon.open(name).value("__import__('app').ANSWER") == "newer"


def test_a_member_of_a_uv_workspace_runs_with_its_sibling(daemon):
    member = '[project]\nname = "top"\nversion = "1"\ndependencies = ["app"]\n[tool.uv.sources]\napp.workspace = true\n'
    files = {
        "pyproject.toml": '[tool.uv.workspace]\nmembers = ["*"]',
        "top/pyproject.toml": member,
        "top/probe.py": PROBE.read_bytes(),
    }
    project = daemon.project(files | {"lib/pyproject.toml": PLAIN["pyproject.toml"], "lib/src/app/__init__.py": SERVER})
    peer = daemon.open(daemon.add({"command": "uv", "args": ["--directory", f"{project}/top", "run", "probe.py"]}))
    assert peer.value("__import__('app').ANSWER") == "old"


def test_projects_with_equal_manifests_never_get_each_others_build(daemon):
    build = "open('src/app/built.py', 'w').write('TEXT = ' + repr(open('own.txt').read()))"
    for text in ("first", "second"):
        files = {"setup.py": f"{SETUP_PY}    {build}\n", "own.txt": text, "src/app/__init__.py": SERVER}
        assert daemon.probe(daemon.project(files)).value("__import__('app.built').built.TEXT") == text


def test_a_python_that_is_nowhere_to_be_had_is_named(daemon):
    with pytest.raises(RefusedError) as error:
        daemon.open(daemon.add({"command": "uvx", "args": ["--python=3.99", "six"]}))
    assert "the command asks for Python 3.99. No such version is released" in error.value.message
