"""What the Docker backend does on a runc that cannot start a container which is refused openat2."""

import json

import pytest

from boxd.backends import SessionFiles
from boxd.backends.docker import DockerBackend
from boxd.backends.docker.engine import EngineRefusedError
from boxd.model.config import Config
from boxd.model.home import Home
from boxd.policy.paths import HostPath
from boxd.policy.plan import Limits, Mount, SessionPlan

pytestmark = pytest.mark.anyio

COMPLAINT = "unsafe procfs detected: openat2 fsmount:fscontext:proc/thread-self/fd/: function not implemented: unknown"


@pytest.fixture
def open_session(tmp_path, monkeypatch):
    async def start_container(plan, image, files, egress, profile, cgroup_access):
        rules = json.loads(profile)["syscalls"]
        if not any("openat2" in rule["names"] and rule["action"] == "SCMP_ACT_ALLOW" for rule in rules):
            raise EngineRefusedError(COMPLAINT, 400)
        return "started"

    home = Home(tmp_path / "boxd.toml", tmp_path / "boxd.sock", tmp_path)
    backend = DockerBackend(tmp_path / "socket", home, Config, [], lambda: None)
    monkeypatch.setattr(backend, "_open", start_container)

    def open_with(*, writable):
        mount = Mount(HostPath("/srv", "/srv", 1, 1, 0, 0, is_directory=True), "/srv", writable)
        return backend.open(
            SessionPlan(None, False, Limits(1, 64, 16), True, mounts=(mount,)), None, SessionFiles(), None
        )

    return open_with


async def test_only_a_session_that_can_write_nothing_of_the_hosts_gets_openat2(open_session):
    assert await open_session(writable=False) == "started"
    with pytest.raises(EngineRefusedError) as error:
        await open_session(writable=True)
    assert "Update runc" in error.value.hint
