import pytest

from boxd.policy.planner import make_plan
from boxd.sandbox.docker import DockerBackend
from boxd.spec.config import Config
from boxd.spec.server import parse_spec

DOCKER = DockerBackend.abilities


@pytest.fixture
def plan(tmp_path):
    """Plans a command line, in which {} stands for the test's directory, the only mount root."""

    def make(line="server", *, cwd=None, env=None, config=None, abilities=DOCKER, **box):
        command, *args = line.replace("{}", str(tmp_path)).split()
        spec = parse_spec({"command": command, "args": args, "cwd": cwd, "env": env, "box": box})
        return make_plan("name", spec, Config(allowed_mount_roots=[str(tmp_path)], **(config or {})), [], abilities)

    return make
