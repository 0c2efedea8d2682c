"""The time that a start has."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

from boxd import clock
from boxd.diagnostics import BoxKey, RaiseLimit
from boxd.errors import StartupTimeoutError
from boxd.telemetry.progress import ProgressReporter
from boxd.telemetry.symptoms import Diagnosis, diagnose_silence

_NO_ANSWER = Diagnosis("It has not answered. Check that the command is an MCP server on stdio.")


class StartupDeadline:
    """The moment by which one start must be over: `startup_timeout_sec` after its image is there.

    `progress` tells which phase has run out of time.
    """

    def __init__(self, progress: ProgressReporter) -> None:
        self.timeout_sec = 0.0
        self._progress = progress
        self._ends_at = 0.0
        # There is one for each block that `enforced` runs now. A handshake and a second try may have one each.
        self._timeouts: list[asyncio.Timeout] = []

    def start(self, timeout_sec: float) -> None:
        """Count from now."""
        self.timeout_sec = timeout_sec
        self._ends_at = clock.now() + timeout_sec

    def end_with(self, earlier: "StartupDeadline") -> None:
        """Keep only the time that an earlier process of the same start has left."""
        self._ends_at = min(self._ends_at, earlier._ends_at)
        self._reschedule(asyncio.get_running_loop().time() + self.seconds_left())

    def seconds_left(self) -> float:
        return self._ends_at - clock.now()

    @asynccontextmanager
    async def enforced(self) -> AsyncIterator[None]:
        """Cancel the block at the deadline, and raise StartupTimeoutError."""
        timeout = asyncio.timeout(self.seconds_left())
        self._timeouts.append(timeout)
        try:
            async with timeout:
                yield
        except TimeoutError:
            raise self.error() from None
        finally:
            self._timeouts.remove(timeout)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Stop the count while the block runs, for work that has a time limit of its own."""
        seconds_left = self.seconds_left()
        self._reschedule(None)
        try:
            yield
        finally:
            self._ends_at = clock.now() + seconds_left
            self._reschedule(asyncio.get_running_loop().time() + seconds_left)

    def error(self) -> StartupTimeoutError:
        """The error of a start whose time has run out."""
        phase = self._progress.phase
        diagnosis = Diagnosis("")
        if phase == "start":
            diagnosis = diagnose_silence(self._progress.recent_output()) or _NO_ANSWER
        wait_longer = RaiseLimit(BoxKey.STARTUP_TIMEOUT_SEC, self.timeout_sec, purpose="If it is only slow")
        return StartupTimeoutError(
            f"The {phase} phase had not ended after startup_timeout_sec ({self.timeout_sec:g} s).",
            diagnosis.cause,
            fixes=[*diagnosis.fixes, wait_longer],
            phase=phase,
        )

    def _reschedule(self, when: float | None) -> None:
        for timeout in self._timeouts:
            if not timeout.expired():
                timeout.reschedule(when)
