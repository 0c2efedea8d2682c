"""Tells a server's log and its client how a start goes, and what the server prints."""

import logging
import shlex
import traceback
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from boxd.diagnostics import (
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
from boxd.errors import (
    BoxdError,
    InternalError,
    LoginRequiredError,
    ProcessExitedError,
    StartupTimeoutError,
    as_boxd_error,
)
from boxd.telemetry.logs import Logs
from boxd.telemetry.redactor import Redactor

logger = logging.getLogger("boxd")

Listener = Callable[[Event], None]

# A call that is still running may have been sent with an earlier token than the latest.
_MASKED_TOKENS = 8
# How many of the last lines an error shows, and how many warnings a late client is told.
_RECENT_LINES = 40
_MAX_LINES_AT_ONCE = 500


def ignore_event(event: Event) -> None:
    """The listener of a start that nobody watches."""


class ProgressReporter:
    """Reports the steps, warnings and output of one process, with its keys masked.

    Everything goes to the server's log, and to a listener, which is usually the client. Unless `reads_logs`, the
    listener and the errors get nothing that was printed, and no warning.
    """

    def __init__(
        self,
        log_name: str,
        logs: Logs | None,
        listener: Listener,
        *,
        is_saved: bool = False,
        reads_logs: bool = True,
        agent: str | None = None,
    ) -> None:
        self.phase: Phase = "policy"
        self.is_saved = is_saved
        # Masks the values of `env` and the secrets, in all that the server prints.
        self.redactor = Redactor()
        # Masks the secrets alone. A hint is boxd's own text, and may rightly name a path that is also a value of `env`.
        self.secrets_redactor = Redactor()

        self._values: list[str] = []
        self._secrets: list[str] = []
        self._tokens: deque[str] = deque(maxlen=_MASKED_TOKENS)
        self._log_name = log_name
        self._logs = logs
        self._agent = agent
        self._listener = listener
        self._reads_logs = reads_logs
        self._output_listener: Listener | None = None
        self._ceilings: Mapping[str, float] = {}
        self._recent_lines: deque[str] = deque(maxlen=_RECENT_LINES)
        self._recent_warnings: deque[Notice] = deque(maxlen=_RECENT_LINES)
        self._first_refusal: Notice | None = None

    @property
    def secrets(self) -> Sequence[str]:
        """The values of the stored secrets that are masked."""
        return self._secrets

    @property
    def has_a_refusal(self) -> bool:
        """Whether the gate has refused a host, which the error of a failure will name."""
        return self._first_refusal is not None

    def set_keys(self, values: Iterable[str], secrets: Collection[str]) -> None:
        """Mask these from now on."""
        self._values = list(values)
        self._secrets = list(secrets)
        self._make_redactors()

    def mask_token(self, token: str) -> None:
        """Mask a login's token too, like a secret."""
        if token not in self._tokens:
            self._tokens.append(token)
            self._make_redactors()

    def _make_redactors(self) -> None:
        self.redactor = Redactor(self._values, [*self._secrets, *self._tokens])
        self.secrets_redactor = Redactor((), [*self._secrets, *self._tokens])

    def set_ceilings(self, ceilings: Mapping[str, float]) -> None:
        """Note the most that the profile allows of each limit, for the fixes that raise one."""
        self._ceilings = ceilings

    def replace_listener(self, listener: Listener, *, reads_logs: bool) -> None:
        """Report to a client that comes late. It hears the warnings that it has missed."""
        self._listener = listener
        self._reads_logs = reads_logs
        if reads_logs:
            self.repeat_warnings(listener)

    def repeat_warnings(self, listener: Listener) -> None:
        """Tell one more listener the warnings that it has missed. It must be one that may read logs."""
        for notice in self._recent_warnings:
            listener(WarningEvent(self.phase, notice))

    def follow_output(self, listener: Listener) -> None:
        """Give `listener` the server's recent and coming output, and the warnings that come once it runs."""
        self._output_listener = listener
        if self._recent_lines and self._has_started:
            listener(OutputEvent(tuple(self._recent_lines)))

    def enter_phase(self, phase: Phase) -> None:
        """Begin a phase. An error in it shows nothing that was printed in earlier ones."""
        self.phase = phase
        self._recent_lines.clear()

    def enter_run_phase(self) -> None:
        """Pass from `start` to `run`. What was printed during the start may still explain a crash, so it is kept."""
        self.phase = "run"

    def report_step(self, step: Step, message: str) -> None:
        self._listener(ProgressEvent(self.phase, step, self.redactor.redact(message)))

    def report_job_line(self, line: str) -> None:
        """Report a line from a pull, a build or an install."""
        for kept in self.record_output(self.phase, [line]):
            if self._reads_logs:
                self._listener(ProgressEvent(self.phase, Step.LOG_LINE, kept))

    def warn(self, notice: Notice) -> None:
        """Log a warning, and tell the listener."""
        notice = notice.masked(self.redactor.redact)
        notice = replace(notice, fixes=self._complete_fixes(notice.fixes))
        self._log_warning(notice)
        self._tell_warning(notice)

    def warn_unmasked(self, notice: Notice) -> None:
        """Like `warn`, for a notice that has its keys masked already, and must keep the other values of `env`."""
        self._log_warning(notice)
        self._tell_warning(notice)

    def report_refusal(self, notice: Notice, *, is_logged: bool) -> None:
        """Report that the gate has refused a host. The notice must have its keys masked already.

        That may be why the server fails, so an error will name the first refusal too.
        """
        if self._first_refusal is None:
            self._first_refusal = notice
        if is_logged:
            self._log_warning(notice)
        self._tell_warning(notice)

    def log(self, message: str) -> None:
        """Write a line of boxd's own to the server's log."""
        if self._logs:
            self._logs.write(self._log_name, "boxd", [self.redactor.redact(message)], self._agent)

    def record_output(self, source: str, lines: Sequence[str]) -> list[str]:
        """Log lines that a program has printed. Gives those that were kept, redacted."""
        follower = self._output_listener if self._has_started else None
        # A follower gets all of a burst. Without one, redacting what the log leaves out would be wasted.
        wanted = lines if follower else lines[-_MAX_LINES_AT_ONCE:]
        redacted = [self.redactor.redact(line) for line in wanted]

        kept = [line for line in redacted[-_MAX_LINES_AT_ONCE:] if line.strip()]
        left_out = len(lines) - _MAX_LINES_AT_ONCE
        if left_out > 0:
            kept.insert(0, f"[{left_out} lines of a burst are left out]")

        self._recent_lines.extend(kept)
        if self._logs and kept:
            self._logs.write(self._log_name, source, kept, self._agent)
        if follower and redacted:
            follower(OutputEvent(tuple(redacted)))
        return kept

    def recent_output(self) -> str:
        """The last lines that were printed in this phase."""
        return "\n".join(self._recent_lines)

    def report_failure(self, failure: Exception) -> BoxdError:
        """Log why the process has ended, and give the error to show, with the recent output as its log.

        A job's error reaches many processes, so the result is a copy.
        """
        error = as_boxd_error(failure, self.phase)
        if isinstance(error, InternalError):
            self._log_traceback(failure)

        lines = list(self._recent_lines)
        lines += [self.redactor.redact(line) for line in error.log.splitlines()[-_RECENT_LINES:]]
        advice = self.secrets_redactor.redact(error.advice)
        fixes = self._complete_fixes(fix.masked(self.secrets_redactor.redact) for fix in error.fixes)

        public_hint = with_fixes(advice, fixes)
        if lines or self.has_a_refusal:
            public_hint = f"{public_hint} An admin can run `boxd logs {shlex.quote(self._log_name)}`.".lstrip()

        refusal = self._first_refusal
        if refusal and isinstance(error, ProcessExitedError | StartupTimeoutError | LoginRequiredError):
            advice = f"{refusal.message} {advice}".strip()
            # The error's own advice may come between the refusal and its fix, so "it" would be unclear.
            refusal_fixes = [replace(fix, purpose="To allow the refused host") for fix in refusal.fixes]
            fixes = (*refusal_fixes, *fixes)

        message = self.redactor.redact(error.message)
        copy = error.worded(message, advice, fixes=fixes, phase=error.phase, log="\n".join(lines))
        copy.public_hint = public_hint
        self.log(message)
        return copy.shown(with_log=self._reads_logs)

    @property
    def _has_started(self) -> bool:
        return self.phase in ("start", "run")

    def _log_warning(self, notice: Notice) -> None:
        if self._logs:
            self._logs.write_warning(self._log_name, notice, self._agent)

    def _tell_warning(self, notice: Notice) -> None:
        self._recent_warnings.append(notice)
        if not self._reads_logs:
            return
        event = WarningEvent(self.phase, notice)
        if self._output_listener and self._has_started:
            self._output_listener(event)
        else:
            self._listener(event)

    def _log_traceback(self, failure: Exception) -> None:
        lines = "".join(traceback.format_exception(failure)).splitlines()
        redacted = "\n".join(self.redactor.redact(line) for line in lines)
        logger.error("Unexpected failure for %s\n%s", self._log_name, redacted)

    def _complete_fixes(self, fixes: Iterable[Fix]) -> tuple[Fix, ...]:
        """Add what the maker of a fix does not know: the profile's ceiling, and the name of a saved server."""
        completed = []
        for fix in fixes:
            if isinstance(fix, RaiseLimit):
                fix = replace(fix, ceiling=self._ceilings.get(fix.key))
            completed.append(fix)
        return for_saved_server(completed, self._log_name) if self.is_saved else tuple(completed)
