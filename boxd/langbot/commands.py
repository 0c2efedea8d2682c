"""Runs one command to its end, and collects its output."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from boxd import clock
from boxd.errors import BoxdError, StoppedError
from boxd.model.config import MEGABYTE
from boxd.supervisor.lease import Lease
from boxd.tasks import Tasks, run_uncancelled

MAX_OUTPUT_BYTES = MEGABYTE
# A process that the command has left running may keep its stdout open, so the end of the output may never come.
_LAST_OUTPUT_WAIT_SEC = 0.5
# Such a process may also write without end. This pause keeps it from taking up the daemon's time.
_DISCARD_PAUSE_SEC = 0.02


@dataclass(frozen=True, kw_only=True)
class CommandResult:
    """What came of a command that exited, or whose time ran out."""

    # None if its time ran out.
    exit_status: int | None
    stdout: str
    stderr: str
    duration_sec: float
    # Why the process ended. The supervisor describes every end as an error, even a successful exit.
    end_reason: BoxdError

    @property
    def has_timed_out(self) -> bool:
        return self.exit_status is None


class CapturedOutput:
    """The first `MAX_OUTPUT_BYTES` of one stream of a command, and a count of the rest."""

    def __init__(self) -> None:
        self.is_finished = False
        self._kept = bytearray()
        self._bytes_left_out = 0

    def add(self, chunk: bytes) -> None:
        """Keep as much of the chunk as there is room for."""
        if self.is_finished:
            return
        kept_part = chunk[: MAX_OUTPUT_BYTES - len(self._kept)]
        self._kept += kept_part
        self._bytes_left_out += len(chunk) - len(kept_part)

    def finish(self) -> str:
        """Return the output as text, and discard whatever is added later."""
        text = self._kept.decode(errors="replace")
        self._kept.clear()
        self.is_finished = True

        if self._bytes_left_out:
            text += f"\n[{self._bytes_left_out} more bytes are left out]"
        return text


class CommandRun:
    """One run of a command whose process the supervisor has been asked for. It takes over the lease."""

    def __init__(self, lease: Lease, readers: Tasks, *, logs_output: bool) -> None:
        """`readers` gets the tasks that read the output, since those can outlive the command."""
        self._lease = lease
        self._process = lease.process
        self._readers = readers
        self._logs_output = logs_output
        self._stdout = CapturedOutput()
        self._stderr = CapturedOutput()

    async def run(self, stdin: bytes, timeout_sec: float) -> CommandResult:
        """Give the command its input, and wait for its end. The timeout counts from when its program starts.

        This raises if the command cannot start, or is stopped by anything but its timeout. However this ends, the
        process is gone by then.
        """
        reading = self._readers.spawn(self._read_output())
        self._readers.spawn_cleanup(self._release_after(reading))
        try:
            return await self._run_to_end(stdin, timeout_sec, reading)
        finally:
            self._process.stop(session_closed_error())
            try:
                await run_uncancelled(self._process.ended())
            finally:
                self._lease.drained.set()

    async def _run_to_end(self, stdin: bytes, timeout_sec: float, reading: asyncio.Task[None]) -> CommandResult:
        process = self._process
        if not await process.started():
            raise await process.ended()

        began_at = clock.now()
        has_timed_out = await self._feed_and_wait(stdin, timeout_sec)
        duration_sec = clock.now() - began_at

        await asyncio.wait([reading], timeout=_LAST_OUTPUT_WAIT_SEC)
        stdout = self._stdout.finish()
        stderr = self._stderr.finish()
        if self._logs_output:
            process.progress.record_output("stdout", stdout.splitlines())
            process.progress.record_output("stderr", stderr.splitlines())

        has_exited_by_itself = process.exit_status is not None and not process.stop_reason
        if not (has_exited_by_itself or has_timed_out):
            raise process.outcome
        return CommandResult(
            exit_status=None if has_timed_out else process.exit_status,
            stdout=stdout,
            stderr=stderr,
            duration_sec=duration_sec,
            end_reason=process.outcome,
        )

    async def _feed_and_wait(self, stdin: bytes, timeout_sec: float) -> bool:
        """Write the input, wait until the process has ended, and tell whether it was stopped for its timeout."""
        timeout_error = StoppedError(f"The command had not ended after {timeout_sec:g} s.", "Give it more time.")
        timer = asyncio.get_running_loop().call_later(timeout_sec, self._process.stop, timeout_error)
        try:
            await self._lease.write(stdin, patience_sec=None)
            self._lease.close_stdin()
            await self._process.ended()
        finally:
            timer.cancel()
        return self._process.stop_reason is timeout_error

    async def _read_output(self) -> None:
        """Read both streams to their ends.

        A process that the command leaves running may go on writing, and would die of a pipe that nobody reads. So this
        goes on after the command has ended.
        """
        if await self._process.started():
            await asyncio.gather(
                _read_stream(self._lease.read_stdout, self._stdout),
                _read_stream(self._lease.read_stderr, self._stderr),
            )

    async def _release_after(self, reading: asyncio.Task[None]) -> None:
        """Release the lease once nothing uses the command's streams any more, since releasing closes them."""
        await asyncio.wait([reading])
        await self._process.ended()
        self._lease.release()


def session_closed_error() -> StoppedError:
    """Return the error of a command that is cut short, or cannot start, because its session has been closed."""
    return StoppedError("Its session was closed.", "Run the command again.")


async def _read_stream(read_chunk: Callable[[], Awaitable[bytes]], output: CapturedOutput) -> None:
    while chunk := await read_chunk():
        output.add(chunk)
        if output.is_finished:
            await asyncio.sleep(_DISCARD_PAUSE_SEC)
