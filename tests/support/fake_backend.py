"""A backend whose programs are coroutines. It is for logic, and proves no isolation.

It has `cat`, `false` and `sleep`. Any other command runs tests/support/fake_server.py.
"""

import asyncio
import copy
import dataclasses
import signal
import socket

from boxd.backends import Exit, ExitReason, Health, Image, LimitsHit
from boxd.backends.protocol import SessionTakenError
from boxd.backends.streams import SocketStream
from boxd.errors import SessionFailedError
from boxd.policy.plan import Capabilities
from tests.support import fake_server
from tests.support.fake_storage import FakeStorage

IMAGE_DIGEST = f"sha256:{'1d' * 32}"
IMAGE = Image("fake-image", "the fake image", "/bin", ())


async def _cat(process):
    while line := await process.read_line():
        process.stdout.feed_data(line)
    return 0


async def _false(process):
    return 1


async def _sleep(process):
    await asyncio.sleep(float(process.argv[1]))
    return 0


_PROGRAMS = {"cat": _cat, "false": _false, "sleep": _sleep}


class _Input:
    def __init__(self, reader):
        self._reader = reader
        self._is_closed = False

    def write(self, data):
        if not self._is_closed:
            self._reader.feed_data(data)

    def has_backlog(self):
        return False

    async def drain(self):
        pass

    def is_closed(self):
        return self._is_closed

    def close(self):
        self._is_closed = True
        self._reader.feed_eof()


class FakeProcess:
    def __init__(self, number, session, launch):
        self.number = number
        self.session = session
        self.launch = launch
        self.argv = launch.argv
        self.env = launch.env
        self.started_at = asyncio.get_running_loop().time()
        self.received = []
        self._input = asyncio.StreamReader()
        self.stdin = _Input(self._input)
        self.stdout = asyncio.StreamReader()
        self.stderr = asyncio.StreamReader()
        self._fatal_signal = None
        self.limits_hit_so_far = LimitsHit()
        self._running = asyncio.create_task(_PROGRAMS.get(self.argv[0], fake_server.serve)(self))
        self._running.add_done_callback(self._close_output)

    @property
    def is_running(self):
        return not self._running.done()

    async def read_line(self):
        return await self._input.readline()

    def write_line(self, text):
        self.stdout.feed_data(text.encode() + b"\n")

    def print(self, text):
        self.stderr.feed_data(text.encode() + b"\n")

    def kill(self, number=signal.SIGKILL):
        self._fatal_signal = self._fatal_signal or number
        self._running.cancel()

    async def wait(self):
        await asyncio.wait([self._running])

    async def signal(self, number):
        self.kill(number)

    async def stop(self, grace_sec):
        self.stdin.close()
        await asyncio.wait([self._running], timeout=grace_sec)
        has_exited = not self.is_running
        self.kill()
        await self.wait()

        if self.session.is_lost:
            return Exit(ExitReason.SESSION_LOST, cause=self.session.cause_of_loss)
        if not has_exited:
            return Exit(ExitReason.STOPPED, None, self.limits_hit_so_far)
        status = 128 + self._fatal_signal if self._running.cancelled() else self._running.result()
        return Exit(ExitReason.EXITED, status, self.limits_hit_so_far)

    def close(self):
        self.stdin.close()

    async def limits_hit(self):
        return self.limits_hit_so_far

    async def usage(self):
        return None

    def _close_output(self, _):
        self.stdout.feed_eof()
        self.stderr.feed_eof()


class FakeSession:
    has_hosts_loopback = False

    def __init__(self, backend, plan, image, files, egress):
        self.plan = plan
        self.image = image
        self.egress = egress
        self.is_open = True
        self.is_lost = False
        self.cause_of_loss = ""
        self.root_bytes = None
        # For each port that something listens on, a function that is given the socket of each connection.
        self.listeners = {}
        self._backend = backend
        self._contents = backend.storage.artifacts.contents
        # The directories that its commands can write, by their targets.
        self.workspaces = {each.target: copy.deepcopy(self._contents[each.content]) for each in files.workspaces}

    @property
    def accepting(self):
        return self.is_open and not self.is_lost and self._backend.divides_sessions

    def lose(self, cause=""):
        """It goes away with its processes, as when the engine is restarted."""
        self.is_lost = True
        self.cause_of_loss = cause
        for process in self._running():
            process.kill()

    async def place(self, trees):
        assert all(layer.artifact in self._contents for tree in trees for layer in tree.layers)

    async def exec(self, launch):
        if self._backend.loses_the_next_session:
            self._backend.loses_the_next_session = False
            self.lose()
        if not self.is_open or self.is_lost:
            raise SessionFailedError("The session has gone.", "Connect again.")
        if not self.accepting and self._running():
            raise SessionTakenError("The session has limits for only one process.", "Connect again.")
        process = FakeProcess(len(self._backend.processes), self, launch)
        self._backend.processes.append(process)
        return process

    async def connect(self, port):
        assert port in self.plan.ports
        if not self.is_open or port not in self.listeners:
            return None
        ours, theirs = socket.socketpair()
        self.listeners[port](theirs)
        return SocketStream(*await asyncio.open_connection(sock=ours))

    async def run(self, launch, report):
        return Exit(ExitReason.EXITED, self._backend.install_step(self, launch, report))

    async def export(self, target, artifact):
        await self.aclose()
        self._contents[artifact] = self.workspaces.pop(target)

    async def usage(self):
        return None

    async def root_size(self):
        return self.root_bytes

    async def aclose(self):
        self.is_open = False
        if self._running():
            self._backend.orphans += self._running()
            self.lose()

    def _running(self):
        return [process for process in self._backend.running if process.session is self]


class FakeImages:
    async def find(self, plan):
        return IMAGE

    async def fetch(self, name, report, *, platform=None):
        return IMAGE

    async def comes_from_its_registry(self, plan):
        return True

    async def digest_in_registry(self, name):
        return IMAGE_DIGEST

    async def restore(self, image):
        pass

    async def build(self, base, report, *, fresh):
        return IMAGE


class FakePackageImages:
    def __init__(self):
        # What each call of `make` was asked for.
        self.installs = []
        self.making_sec = 0
        self._made = {}

    async def find(self, base, packages):
        return self._made.get((base.id, packages))

    async def make(self, base, install, report):
        self.installs.append(install)
        await asyncio.sleep(self.making_sec)
        name = f"{base.name} with {', '.join(install.packages.all_names)}"
        self._made[base.id, install.packages] = dataclasses.replace(base, id=name, name=name)
        return await self.find(base, install.packages)

    async def collect(self, kept_ids):
        unused = [key for key, image in self._made.items() if image.id not in kept_ids]
        for key in unused:
            del self._made[key]
        return len(unused)


class FakeBackend:
    name = "fake"
    capabilities = Capabilities(images=True, shared_sessions=True, any_user=True)

    def __init__(self):
        self.images = FakeImages()
        self.package_images = FakePackageImages()
        self.storage = FakeStorage()
        # All that there have been, in the order of their starts.
        self.sessions = []
        self.processes = []
        # The processes that still ran when their session was closed.
        self.orphans = []
        self.opening_sec = 0
        self.divides_sessions = True
        self.loses_the_next_session = False
        # This stands in for each step of an install. It may write in the session's workspaces, and gives the status.
        self.install_step = lambda session, launch, report: 0

    @property
    def running(self):
        return [process for process in self.processes if process.is_running]

    @property
    def open_sessions(self):
        return [session for session in self.sessions if session.is_open]

    async def health(self):
        return Health(version="1", limits="nothing", network="nothing", shares_loopback=False)

    async def open(self, plan, image, files, egress):
        await asyncio.sleep(self.opening_sec)
        self.sessions.append(FakeSession(self, plan, image, files, egress))
        return self.sessions[-1]

    async def aclose(self):
        pass
