"""A bundle as a server's project."""

import json

import pytest

from boxd.commandline.absolute_paths import make_paths_absolute
from boxd.errors import InvalidSpecError, MountNotAllowedError, NotFoundError, ProfileViolationError
from boxd.model.config import Config
from boxd.model.server import parse_spec
from boxd.policy.planner import make_plan
from boxd.provision.install.recipe import make_recipe
from boxd.provision.runtimes.needs import read_needs
from tests.support.bundles import manifest
from tests.support.harness import write
from tests.unit.conftest import DOCKER

DIGEST = "ab" * 32


@pytest.fixture
def plan(tmp_path):
    """Plans a line in which {} stands for the only mount root. That has a project, and the daemon's state."""
    document = manifest(compatibility={"runtimes": {"python": ">=3.8.0 <4", "node": "^20"}})
    files = {
        "manifest.json": json.dumps(document),
        "pyproject.toml": '[project]\nname = "a"\ndependencies = ["mcp"]',
        "package.json": '{"dependencies": {"zod": "4"}}',
        ".nvmrc": "18",
    }
    write(tmp_path / "state/bundles" / DIGEST / "files", files)
    write(tmp_path / "mine", {"keys.env": "KEY=private", "pyproject.toml": "", "main.py": ""})

    def make(line="node main.js", env=None, config=None, **box):
        command, *args = line.replace("{}", str(tmp_path)).split()
        spec = parse_spec({"command": command, "args": args, "env": env or {}, "box": {"bundle": DIGEST, **box}})
        config = Config(allowed_mount_roots=[str(tmp_path)], **(config or {}))
        return make_plan("name", spec, config, [tmp_path / "state"], DOCKER, bundles=tmp_path / "state/bundles")

    return make


def test_only_a_launcher_that_installs_has_anything_installed(plan):
    assert not make_recipe(plan("node main.js")).parts
    assert not make_recipe(plan("python3 /boxd/bundle/main.py")).parts
    assert make_recipe(plan("uv run --directory /boxd/bundle main.py")).ecosystems == {"python"}


def test_the_manifest_chooses_the_runtime_and_a_pin_does_not(plan):
    assert str(read_needs(plan(), "node")) == "manifest.json asks for Node ^20"
    assert str(read_needs(plan("python3 main.py"), "python")) == "manifest.json asks for Python >=3.8.0 <4"


@pytest.mark.parametrize(
    "line",
    [
        "docker run -v {}/mine:/data alpine",
        "env A=1 podman run alpine",
        "uv run --env-file {}/mine/keys.env main.py",
        "uv run --config-file {}/mine/keys.env main.py",
        "uv run --directory {}/mine main.py",
        "uv run --project ../..{}/mine main.py",
        "uv run --python {}/mine main.py",
        "uvx --from {}/mine tool",
    ],
)
def test_a_command_gets_nothing_of_the_host(plan, line):
    with pytest.raises(InvalidSpecError, match="command of a bundle may not"):
        plan(line)


def test_a_script_of_the_host_makes_no_project(plan):
    assert plan("python3 {}/mine/main.py").project.source.written == "/boxd/bundle"


def test_its_variables_do_not_steer_the_installer(plan, tmp_path):
    env = {"UV_CONFIG_FILE": f"{tmp_path}/mine/keys.env"}
    assert not plan("uvx tool", env).installer_env
    assert plan("uvx tool", env, bundle=None).installer_env


def test_the_stored_files_cannot_be_mounted_or_written(plan, tmp_path):
    with pytest.raises(MountNotAllowedError):
        plan(mounts=[f"{tmp_path}/state/bundles/{DIGEST}/files:rw"])
    with pytest.raises(InvalidSpecError, match="always read-only"):
        plan(host_path_mode="rw")
    with pytest.raises(InvalidSpecError, match="not a path"):
        plan(bundle="../../state")


def test_the_command_line_leaves_relative_paths_to_the_bundle(tmp_path):
    write(tmp_path, {"server/main.py": ""})
    spec = {"command": "python3", "args": ["server/main.py"], "env": {}, "box": {"bundle": DIGEST}}
    make_paths_absolute(spec, str(tmp_path))
    assert spec["args"] == ["server/main.py"]


def test_a_missing_bundle_is_named(plan):
    with pytest.raises(NotFoundError, match="does not have the bundle cdcd"):
        plan(bundle="cd" * 32)


def test_a_profile_can_forbid_bundles(plan):
    assert plan(config={"profiles": {"default": {"locked": ["host_path"]}}}).project
    with pytest.raises(ProfileViolationError):
        plan(config={"profiles": {"default": {"locked": ["bundle"]}}})
