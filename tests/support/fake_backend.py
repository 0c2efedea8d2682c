"""A backend that runs tests/support/fake_server.py as a coroutine. It is for logic, and proves no isolation."""

import asyncio
import signal

from boxd.backends import Exit, Image
from boxd.errors import SessionFailedError
from boxd.policy.plan import Abilities
from tests.support import fake_server

IMAGE = Image("fake-image", "the fake image", "/bin", "")


class _Input:
    def __init__(self, reader):
        self.transport = self
        self._reader = reader
        self._is_closed = False

    def write(self, data):
        self._reader.feed_data(data)

    def get_write_buffer_size(self):
        return 0

    def is_closing(self):
        return self._is_closed

    def close(self):
        self._is_closed = True
        self._reader.feed_eof()


class FakeProcess:
    def __init__(self, number, session, launch):
        self.number = number
        self.session = session
        self.argv = launch.argv
        self.env = launch.env
        self.started_at = asyncio.get_running_loop().time()
        self.received = []
        self._input = asyncio.StreamReader()
        self.stdin = _Input(self._input)
        self.stdout = asyncio.StreamReader()
        self.stderr = asyncio.StreamReader()
        self._running = asyncio.create_task(fake_server.serve(self))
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

    def kill(self):
        self._running.cancel()

    async def wait(self):
        await asyncio.wait([self._running])

    async def signal(self, number):
        self.kill()

    async def stop(self, grace_sec):
        self.stdin.close()
        await asyncio.wait([self._running], timeout=grace_sec)
        self.kill()
        await self.wait()
        if self.session.is_lost:
            return Exit(None)
        return Exit(128 + signal.SIGKILL if self._running.cancelled() else self._running.result())

    def close(self):
        self.stdin.close()

    async def usage(self):
        return None

    def _close_output(self, _):
        self.stdout.feed_eof()
        self.stderr.feed_eof()


class FakeSession:
    def __init__(self, backend, plan):
        self.plan = plan
        self.is_open = True
        self.is_lost = False
        self._backend = backend

    @property
    def accepting(self):
        return self.is_open and not self.is_lost

    def lose(self):
        """It goes away with its processes, as when the engine is restarted."""
        self.is_lost = True
        for process in self._backend.processes:
            if process.session is self:
                process.kill()

    async def place(self, trees):
        pass

    async def start(self, launch):
        if self._backend.loses_the_next_session:
            self._backend.loses_the_next_session = False
            self.lose()
        if not self.accepting:
            raise SessionFailedError("The session has gone.", "Connect again.")
        process = FakeProcess(len(self._backend.processes), self, launch)
        self._backend.processes.append(process)
        return process

    async def usage(self):
        return None

    async def close(self):
        self.is_open = False


class FakeBackend:
    name = "fake"
    abilities = Abilities(images=True, shared_sessions=True, any_user=True)

    def __init__(self):
        # All that there have been, in the order of their starts.
        self.sessions = []
        self.processes = []
        self.opening_sec = 0
        self.loses_the_next_session = False

    @property
    def running(self):
        return [process for process in self.processes if process.is_running]

    @property
    def open_sessions(self):
        return [session for session in self.sessions if session.is_open]

    async def check(self):
        return {"version": "1", "limits": "nothing", "network": "nothing"}

    async def find_image(self, plan):
        return IMAGE

    async def open(self, plan, image, trees, gate):
        await asyncio.sleep(self.opening_sec)
        self.sessions.append(FakeSession(self, plan))
        return self.sessions[-1]

    async def hand_over(self, directory, user):
        pass

    async def collect(self):
        pass

    async def close(self):
        pass
