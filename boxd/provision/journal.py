"""The record of one start: its phase, its deadline, and the end of what was printed."""

import asyncio
import logging
import shlex
import traceback
from collections import deque
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace

from boxd import clock
from boxd.diagnostics import (
    BoxKey,
    Event,
    Fix,
    Notice,
    OutputEvent,
    Phase,
    ProgressEvent,
    RaiseLimit,
    Step,
    WarningEvent,
    for_saved_server,
    with_fixes,
)
from boxd.errors import BoxdError, InternalError, ProcessExitedError, StartupTimeoutError, explained
from boxd.provision.home_names import HomeName
from boxd.telemetry.logs import Cleaner, Logs

logger = logging.getLogger("boxd")

Listener = Callable[[Event], None]

_TAIL_LINES = 40
_MAX_LINES_AT_ONCE = 500


class Journal:
    def __init__(
        self,
        server: str,
        logs: Logs | None,
        listener: Listener,
        *,
        saved: bool = False,
        reads_logs: bool = True,
        agent: str | None = None,
        home: HomeName | None = None,
    ) -> None:
        """Unless `reads_logs`, the listener and the errors get nothing that was printed, and no warning."""
        self.server = server
        self.saved = saved
        self.agent = agent
        self.home = home
        self.phase: Phase = "policy"
        self.timeout_sec = 0.0
        self.deadline = 0.0
        # The most that the profile allows of each limit, once there is a plan.
        self.ceilings: Mapping[str, float] = {}
        self._on_output: Listener | None = None
        self._warnings: deque[Notice] = deque(maxlen=_TAIL_LINES)
        self._logs = logs
        self._listener = listener
        self._reads_logs = reads_logs
        self.clean = self.clean_secrets = Cleaner()
        self._first_refusal: Notice | None = None
        self._tail: deque[str] = deque(maxlen=_TAIL_LINES)

    def mask(self, values: Iterable[str], secrets: Collection[str]) -> None:
        # A hint is boxd's own text, and may rightly name a path that is also a value of `env`.
        self.clean, self.clean_secrets = Cleaner(values, secrets), Cleaner((), secrets)

    def enter(self, phase: Phase, step: Step | None = None, message: str = "") -> None:
        self.phase = phase
        self._tail.clear()
        if step:
            self.tell_progress(step, message)

    def tell_progress(self, step: Step, message: str) -> None:
        self._listener(ProgressEvent(self.phase, step, self.clean(message)))

    def hand_to(self, listener: Listener, *, reads_logs: bool) -> None:
        """For a client that comes late. It hears the warnings that it has missed."""
        self._listener, self._reads_logs = listener, reads_logs
        for notice in self._warnings if reads_logs else ():
            listener(WarningEvent(self.phase, notice))

    def follow_output(self, listener: Listener) -> None:
        """Give it the server's own output, from the end of what there is, and the warnings that come once it runs."""
        self._on_output = listener
        if self._tail and self.phase in ("start", "run"):
            listener(OutputEvent(tuple(self._tail)))

    def progress(self, line: str) -> None:
        """A line from a pull, a build or an install."""
        for kept in self.record(self.phase, [line]):
            if self._reads_logs:
                self._listener(ProgressEvent(self.phase, Step.LOG_LINE, kept))

    def warn(self, notice: Notice) -> None:
        notice = notice.masked(self.clean)
        notice = replace(notice, fixes=self._completed(notice.fixes))
        self.log_warning(notice)
        self._tell(notice)

    def log_warning(self, notice: Notice) -> None:
        """The notice must be clean already."""
        if self._logs:
            self._logs.write_warning(self.server, notice)

    def tell_refusal(self, notice: Notice) -> None:
        """It may be why the server fails, so the error will have it too. Whoever calls this logs it."""
        self._first_refusal = self._first_refusal or notice
        self._tell(notice)

    def _tell(self, notice: Notice) -> None:
        self._warnings.append(notice)
        if not self._reads_logs:
            return
        listener = self._on_output if self._on_output and self.phase in ("start", "run") else self._listener
        listener(WarningEvent(self.phase, notice))

    def note(self, message: str) -> None:
        if self._logs:
            self._logs.write(self.server, "boxd", [self.clean(message)])

    def record(self, source: str, lines: Sequence[str]) -> list[str]:
        on_output = self._on_output if self.phase in ("start", "run") else None
        cleaned = list(map(self.clean, lines if on_output else lines[-_MAX_LINES_AT_ONCE:]))
        kept = [line for line in cleaned[-_MAX_LINES_AT_ONCE:] if line.strip()]
        if (left_out := len(lines) - _MAX_LINES_AT_ONCE) > 0:
            kept.insert(0, f"[{left_out} lines of a burst are left out]")
        self._tail.extend(kept)
        if self._logs and kept:
            self._logs.write(self.server, source, kept)
        if on_output and cleaned:
            on_output(OutputEvent(tuple(cleaned)))
        return kept

    def printed(self) -> str:
        return "\n".join(self._tail)

    def start_clock(self, seconds: float) -> None:
        self.timeout_sec = seconds
        self.deadline = clock.now() + seconds

    @asynccontextmanager
    async def in_time(self) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(self.deadline - clock.now()):
                yield
        except TimeoutError:
            raise self.too_late() from None

    def too_late(self) -> StartupTimeoutError:
        advice = "Check that the command is an MCP server on stdio." if self.phase == "start" else ""
        return StartupTimeoutError(
            f"The {self.phase} phase had not ended after startup_timeout_sec ({self.timeout_sec:g} s).",
            advice,
            fixes=[RaiseLimit(BoxKey.STARTUP_TIMEOUT_SEC, self.timeout_sec, purpose="If it is only slow")],
            phase=self.phase,
        )

    def failure(self, error: Exception) -> BoxdError:
        """The error to show, with the end of the log. A job's error reaches many, so this is a copy."""
        cause, error = error, explained(error, self.phase)
        if isinstance(error, InternalError):
            trace = "\n".join(map(self.clean, "".join(traceback.format_exception(cause)).splitlines()))
            logger.error("Unexpected failure for %s\n%s", self.server, trace)
        lines = [*self._tail, *map(self.clean, error.log.splitlines()[-_TAIL_LINES:])]
        advice = self.clean_secrets(error.advice)
        fixes = self._completed(fix.masked(self.clean_secrets) for fix in error.fixes)
        public_hint = with_fixes(advice, fixes)
        if lines:
            public_hint += f" An admin can run `boxd logs {shlex.quote(self.server)}`."
        if self._first_refusal and isinstance(error, ProcessExitedError | StartupTimeoutError):
            advice = f"{self._first_refusal.message} {advice}".strip()
            # The error's own advice comes between the refusal and its fix, so "it" would be unclear.
            fixes = (*(replace(fix, purpose="To allow the refused host") for fix in self._first_refusal.fixes), *fixes)
        copy = error.worded(self.clean(error.message), advice, fixes=fixes, phase=error.phase, log="\n".join(lines))
        copy.public_hint = public_hint
        self.note(copy.message)
        return copy.shown(with_log=self._reads_logs)

    def _completed(self, fixes: Iterable[Fix]) -> tuple[Fix, ...]:
        """Adds what the maker of a fix does not know: the profile's ceiling, and the name of a saved server."""
        bounded = tuple(
            replace(fix, ceiling=self.ceilings.get(fix.key)) if isinstance(fix, RaiseLimit) else fix for fix in fixes
        )
        return for_saved_server(bounded, self.server) if self.saved else bounded
