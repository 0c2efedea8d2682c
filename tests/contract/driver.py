"""Drives one backend through its protocol, and cleans up after a test."""

import contextlib
from dataclasses import replace

import pytest

from boxd.backends import ArtifactId, Launch, SessionFiles
from boxd.backends.inline_files import InlineFiles
from boxd.backends.registry import BackendName, choose_backend
from boxd.model.config import Config
from boxd.model.home import Home
from boxd.model.server import parse_spec
from boxd.policy.plan import Limits, SessionPlan
from boxd.policy.planner import make_plan
from tests.support.fake_backend import FakeBackend
from tests.support.harness import HAS_FIFOS
from tests.support.images import PYTHON_IMAGE

REAL_BACKENDS = [name.value for name in BackendName]
real_backends_only = pytest.mark.parametrize("backend", REAL_BACKENDS, indirect=True)

PRIVATE = SessionPlan(None, network=False, limits=Limits(cpus=1, memory_mb=128, pids_limit=64), private=True)
SHARED = replace(PRIVATE, private=False, max_processes=8)
INSTALL = replace(PRIVATE, is_install=True)


class Driver:
    """An async context manager. Inside it, `backend` is ready, and `image` has a shell and Python."""

    def __init__(self, name, folder):
        self._name = name
        self._home = Home(folder / "boxd.toml", folder / "boxd.sock", folder / "state")
        self._home.state.mkdir()
        self._cleanup = contextlib.AsyncExitStack()

    async def __aenter__(self):
        self.backend = await self._make_backend()
        self._cleanup.push_async_callback(self.backend.aclose)
        self.artifacts = self.backend.storage.artifacts
        self.volumes = self.backend.storage.volumes

        capabilities = self.backend.capabilities
        spec = parse_spec({"command": "python3", "box": {"image": PYTHON_IMAGE if capabilities.images else None}})
        self.plan = make_plan("contract", spec, Config(), [], capabilities)
        self.image = await self.backend.images.find(self.plan)
        return self

    async def __aexit__(self, *error):
        await self._cleanup.aclose()

    async def restart(self):
        """Close the backend, and make another on the same state, as a new daemon would."""
        await self._cleanup.aclose()
        await self.__aenter__()

    async def put(self, files=None, **others):
        artifact = ArtifactId.new_temporary()
        await self.artifacts.put(artifact, InlineFiles(files or {}, **others))
        return artifact

    async def read(self, artifact, path):
        return await self.artifacts.read_file(artifact, path, 1000)

    async def names(self, artifact, path="."):
        return sorted(entry.path for entry in await self.artifacts.list_directories(artifact, [path]))

    async def lend(self, volume, plan=PRIVATE):
        await self.volumes.ensure(volume, {})
        return await self._cleanup.enter_async_context(self.volumes.lend(volume, plan))

    async def open(self, plan=PRIVATE, egress=None, **files):
        session = await self.backend.open(plan, self.image, SessionFiles(**files), egress)
        self._cleanup.push_async_callback(session.aclose)
        await session.place(files.get("trees", ()))
        return session

    def launch(self, *argv, env=None, cwd=None, **options):
        return Launch(argv, {"PATH": self.image.path, **(env or {})}, cwd, **options)

    async def exec(self, session, *argv, **options):
        """Start a process, which the test must stop."""
        process = await session.exec(self.launch(*argv, **options))
        self._cleanup.callback(process.close)
        return process

    async def output_of(self, session, script, **options):
        """Run a shell script to its end, and return its stdout."""
        process = await self.exec(session, "sh", "-c", script, **options)
        await process.wait()
        await process.stop(0)
        return (await read_all(process.stdout)).decode().strip()

    async def _make_backend(self):
        if self._name == "fake":
            return FakeBackend()
        config = Config(backend=self._name, docker_stdio="fifo" if HAS_FIFOS else "exec")
        backend = (await choose_backend(self._home, lambda: config)).backend
        assert backend.name == config.backend
        return backend


async def read_all(reader):
    data = b""
    while chunk := await reader.read(65536):
        data += chunk
    return data


async def read_line(reader):
    line = b""
    while not line.endswith(b"\n") and (byte := await reader.read(1)):
        line += byte
    return line
