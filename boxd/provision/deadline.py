"""The time that a start has."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from boxd import clock
from boxd.diagnostics import BoxKey, RaiseLimit
from boxd.errors import StartupTimeoutError
from boxd.telemetry.progress import ProgressReporter


class StartupDeadline:
    """The moment by which one start must be over: `startup_timeout_sec` after its image is there.

    `progress` tells which phase has run out of time.
    """

    def __init__(self, progress: ProgressReporter) -> None:
        self.timeout_sec = 0.0
        self._progress = progress
        self._ends_at = 0.0

    def start(self, timeout_sec: float) -> None:
        """Count from now."""
        self.timeout_sec = timeout_sec
        self._ends_at = clock.now() + timeout_sec

    def seconds_left(self) -> float:
        return self._ends_at - clock.now()

    @asynccontextmanager
    async def enforced(self) -> AsyncIterator[None]:
        """Cancel the block at the deadline, and raise StartupTimeoutError."""
        try:
            async with asyncio.timeout(self.seconds_left()):
                yield
        except TimeoutError:
            raise self.error() from None

    def error(self) -> StartupTimeoutError:
        """The error of a start whose time has run out."""
        phase = self._progress.phase
        return StartupTimeoutError(
            f"The {phase} phase had not ended after startup_timeout_sec ({self.timeout_sec:g} s).",
            "Check that the command is an MCP server on stdio." if phase == "start" else "",
            fixes=[RaiseLimit(BoxKey.STARTUP_TIMEOUT_SEC, self.timeout_sec, purpose="If it is only slow")],
            phase=phase,
        )
