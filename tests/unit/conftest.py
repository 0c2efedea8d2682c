import pytest

from boxd.backends.docker import DockerBackend
from boxd.model.config import Config
from boxd.model.server import parse_spec
from boxd.policy.planner import make_plan

DOCKER = DockerBackend.capabilities


@pytest.fixture
def plan(tmp_path):
    """Plans a command line, in which {} stands for the test's directory, the only mount root."""

    def make(line="server", *, cwd=None, env=None, config=None, capabilities=DOCKER, **box):
        command, *args = line.replace("{}", str(tmp_path)).split()
        spec = parse_spec({"command": command, "args": args, "cwd": cwd, "env": env, "box": box})
        return make_plan("name", spec, Config(allowed_mount_roots=[str(tmp_path)], **(config or {})), [], capabilities)

    return make
