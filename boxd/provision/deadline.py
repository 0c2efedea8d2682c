"""The time that a start has."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

from boxd import clock
from boxd.diagnostics import BoxKey, RaiseLimit
from boxd.errors import BoxdError, StartupTimeoutError
from boxd.telemetry.login_addresses import LOGIN_WAIT_SEC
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
        # When the count began. A pause moves it, as it does the end.
        self._began_at = 0.0
        self._ends_at = 0.0
        # Set once the server has asked a person to log in: the error for a start that then runs out of time.
        self._login_error: BoxdError | None = None
        self._login_ends_at = 0.0
        self._ceiling_sec = 0.0
        # There is one for each block that `enforced` runs now. A handshake and a second try may have one each.
        self._timeouts: list[asyncio.Timeout] = []

    def start(self, timeout_sec: float) -> None:
        """Count from now."""
        self.timeout_sec = timeout_sec
        self._began_at = clock.now()
        self._ends_at = self._began_at + timeout_sec
        if self._login_error:
            # A warm process asked for its login while it had no client to show the address to.
            self._give_time_for_a_login()

    def wait_for_login(self, error: BoxdError, ceiling_sec: float) -> None:
        """Give a person time to log in, after which the start fails with that error. Only the first call counts.

        Any server can ask for this, so the whole start gets no more than `ceiling_sec`, which its profile allows.
        """
        if self._login_error is None:
            self._login_error = error
            self._ceiling_sec = ceiling_sec
            self._give_time_for_a_login()

    def seconds_left_to_log_in(self) -> float:
        """What is left of the time for a login. It is not above zero if the server has asked for none."""
        return self._login_ends_at - clock.now() if self._login_error else 0

    def end_with(self, earlier: "StartupDeadline") -> None:
        """Keep only the time that an earlier process of the same start has left."""
        self._began_at = min(self._began_at, earlier._began_at)
        self._ends_at = min(self._ends_at, earlier._ends_at)
        self._reschedule(asyncio.get_running_loop().time() + self.seconds_left())

    def seconds_left(self) -> float:
        return self._ends_at - clock.now()

    @asynccontextmanager
    async def enforced(self) -> AsyncIterator[None]:
        """Cancel the block at the deadline, and raise `error`."""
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
        seconds_used = clock.now() - self._began_at
        self._reschedule(None)
        try:
            yield
        finally:
            self._began_at = clock.now() - seconds_used
            self._ends_at = clock.now() + seconds_left
            self._reschedule(asyncio.get_running_loop().time() + seconds_left)

    def error(self) -> BoxdError:
        """The error of a start whose time has run out."""
        phase = self._progress.phase
        if self._login_error and phase == "start":
            return self._login_error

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

    def _give_time_for_a_login(self) -> None:
        self._login_ends_at = min(clock.now() + LOGIN_WAIT_SEC, self._began_at + self._ceiling_sec)
        self._ends_at = max(self._ends_at, self._login_ends_at)
        self._reschedule(asyncio.get_running_loop().time() + self.seconds_left())

    def _reschedule(self, when: float | None) -> None:
        for timeout in self._timeouts:
            if not timeout.expired():
                timeout.reschedule(when)
