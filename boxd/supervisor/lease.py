"""A client's hold on one process."""

import asyncio
from collections.abc import Callable, Collection
from signal import Signals

from boxd import backends, clock
from boxd.errors import StoppedError
from boxd.model.config import MEGABYTE
from boxd.supervisor.output import read_fairly
from boxd.supervisor.process import ServerProcess
from boxd.supervisor.request import Purpose
from boxd.tasks import is_done_within
from boxd.tenants import Tenant, current_tenant

# How much of a client's first input is kept, for a second program that may have to be sent it again.
_MAX_KEPT_BYTES = 8 * MEGABYTE


class Lease:
    """The right to talk to one process, which has no other client. Its holder must call `release`, which stops it.

    The holder also says here how it uses the process. The supervisor goes by that to evict, to drain and to back off.
    Read and write only once `process.started()` has given true. At the end of stdout, call `follow_second_program`.
    """

    def __init__(self, process: ServerProcess) -> None:
        self.process = process
        self.is_released = False
        # A warm process was asked for by the daemon, and is its client's from now on.
        self.tenant = current_tenant.get() if process.request.purpose is Purpose.WARM else process.request.tenant
        # The name of its client's token, if that has one. A shared process has none.
        self.token: str | None = None
        # For a shared process, the tenants that have used it.
        self.shared_by: Collection[Tenant] = ()
        # Whether the process owes a reply, and when it was last sent anything.
        self.has_calls: Callable[[], bool] = lambda: True
        self.used_at = clock.now()
        # Every message comes through `write`, and finding the running loop takes a system call.
        self._now = asyncio.get_running_loop().time
        # Set while the process could be stopped with no harm to a call.
        self.idle_since: float | None = None
        # Set while the holder tries a method that old servers die of. An exit is then no sign of a crash loop.
        self.is_probing = False
        # The supervisor sets this when the holder should finish the calls that it has, and take no more.
        self.drain_requested = asyncio.Event()
        # The holder sets this once its client has been sent all that it is owed.
        self.drained = asyncio.Event()

        # Called after an edit that the process has followed as it runs.
        self.on_edited: Callable[[], None] = lambda: None
        # Called once the process is outdated. A holder that can finish its calls first puts its own function here.
        self.on_outdated: Callable[[], None] = process.stop_as_outdated

        self._answer_timer: asyncio.TimerHandle | None = None
        # The program that the holder talks to, from its first read or write on.
        self._program: backends.Process | None = None
        # What has been written so far. None once no second program can be given it.
        self._kept_input: bytearray | None = None if process.request.purpose is Purpose.COMMAND else bytearray()
        process.attach(self)

    @property
    def has_all_its_input(self) -> bool:
        """Whether all that was written to the process could be written to a second program."""
        return self._kept_input is not None

    async def read_stdout(self) -> bytes:
        """The next piece of the process's stdout. It is empty at the end."""
        return await read_fairly(self._handle.stdout)

    async def read_stderr(self) -> bytes:
        """The next piece of a command's stderr. A server's goes to its log instead."""
        return await read_fairly(self._handle.stderr)

    async def write(self, data: bytes, patience_sec: float | None) -> None:
        """Queue input for the process. With `patience_sec`, also wait that long for it to have room for more.

        Input for a process that is ending is dropped: its open requests get the reason.
        """
        stdin = self._handle.stdin
        stdin.write(data)
        self.used_at = self._now()
        if self._kept_input is not None:
            self._kept_input += data
            if len(self._kept_input) > _MAX_KEPT_BYTES:
                await self._limit_kept_input()
        if not patience_sec or not stdin.has_backlog():
            return
        # A server that is still starting reads nothing, so it has at least its start-up time.
        seconds = max(patience_sec, self.process.deadline.timeout_sec)
        if not await is_done_within(seconds, stdin.drain()):
            reason = StoppedError("The server has stopped reading its input.", "Look at its log, and connect again.")
            self.process.stop(reason)

    async def follow_second_program(self) -> list[bytes] | None:
        """Turn to the program that takes the place of the one whose stdout has ended. None says that there is none.

        The result is the lines that the first was sent and never answered. Write them at once, before any other.
        """
        program = await self.process.last_program()
        if program is self._program or self._kept_input is None:
            return None

        lines = bytes(self._kept_input).splitlines(keepends=True)
        self._program = program
        self._kept_input = None
        if self._answer_timer:
            self._answer_timer.cancel()
            self._answer_timer = None
        return lines

    def close_stdin(self) -> None:
        if self.process.handle:
            self.process.handle.stdin.close()

    async def signal(self, number: int) -> None:
        """Send a signal to the process, if it runs."""
        if self.process.handle and not self.process.has_ended:
            await self.process.handle.signal(Signals(number))

    def expect_answer(self) -> None:
        """Say that a request is waiting. What is left of the start-up time runs from now.

        A server says nothing until it is asked, so the time that its client takes to ask must not count.
        """
        process = self.process
        if process.state == "starting" and self._answer_timer is None:
            seconds = process.seconds_left_to_answer
            self._answer_timer = asyncio.get_running_loop().call_later(seconds, self._time_out)

    def note_answer(self) -> None:
        """Say that the server has spoken MCP, which ends its start."""
        self._kept_input = None
        self.process.note_answer()

    def set_idle(self, is_idle: bool) -> None:
        """Say whether the process could be stopped now with no harm to a call."""
        if not is_idle:
            self.idle_since = None
        elif self.idle_since is None:
            self.idle_since = clock.now()

    def release(self) -> None:
        """Give the process up, which stops it. Calling this again does nothing."""
        self.is_released = True
        # These lead to the holder and its client, which would otherwise stay until a full garbage collection.
        self.has_calls = lambda: False
        self.on_edited = lambda: None
        self.on_outdated = lambda: None
        self.drained.set()
        if self._answer_timer:
            self._answer_timer.cancel()
        self.process.stop_in_its_turn(StoppedError("The client has left.", "Connect again for a new process."))
        self.process.close_streams_if_unneeded()

    @property
    def _handle(self) -> backends.Process:
        self._program = self._program or self.process.handle
        assert self._program
        return self._program

    async def _limit_kept_input(self) -> None:
        """Hold the writer up if a second program is on its way. Otherwise do without one."""
        if self.process.state == "preparing" or self._program is not self.process.handle:
            await self.process.last_program()
        else:
            self._kept_input = None

    def _time_out(self) -> None:
        if self.process.state != "starting":
            return
        seconds = self.process.deadline.seconds_left_to_log_in()
        if seconds > 0:
            self._answer_timer = asyncio.get_running_loop().call_later(seconds, self._time_out)
        else:
            self.process.stop(self.process.deadline.error(), at_once=True)
