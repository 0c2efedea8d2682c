"""Finds out whether a package that has died on its newest dependencies answers on those of its own release."""

import asyncio
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager

from boxd import backends
from boxd.diagnostics import BoxKey, Fix, SetOption, Step
from boxd.errors import BoxdError, InstallFailedError, ProcessExitedError, SessionFailedError, StartupTimeoutError
from boxd.model.config import MEGABYTE
from boxd.policy.plan import Plan
from boxd.protocol.long_text import LongText
from boxd.protocol.messages import Message, dump, is_reply, parse, request
from boxd.protocol.stdout_lines import StdoutLines, StrayLine
from boxd.protocol.versions import INITIALIZE_PARAMS
from boxd.provision.deadline import StartupDeadline
from boxd.provision.drift import Fallback, held_back_notice
from boxd.supervisor.output import read_fairly, read_lines
from boxd.supervisor.preparer import Prepared
from boxd.supervisor.request import Purpose, StartRequest
from boxd.tasks import Tasks, run_uncancelled
from boxd.telemetry.progress import ProgressReporter
from boxd.telemetry.symptoms import diagnose_exit

_MAX_LINE_BYTES = MEGABYTE
# How long the program that was tried has to exit by itself, and its last output to arrive.
_EXIT_SEC = 1


class _LacksSomethingError(ProcessExitedError):
    """The older dependencies have helped, and the server has gone on to name a key or an argument that it lacks."""


class SecondTry:
    """One try of older dependencies, within the time that the start has left.

    The question is put to a program that is started for it alone. A client's own messages could not settle it, since a
    warm process has no client, and an old server may die of a new client's first message.
    """

    def __init__(
        self,
        start: StartRequest,
        fallback: Fallback,
        prepare: Callable[[Plan], AbstractAsyncContextManager[Prepared]],
        progress: ProgressReporter,
        deadline: StartupDeadline,
    ) -> None:
        self._start = start
        self._fallback = fallback
        self._prepare = prepare
        self._progress = progress
        self._deadline = deadline

    async def run(self, first_error: BoxdError) -> Plan:
        """Return the plan on which the server answers. If there is none, raise `first_error`, with what was tried.

        If the server says what else it lacks, that is raised instead, since it is what the user must mend.
        """
        if self._fallback.earlier_failure:
            again = "`boxd update NAME --dependencies` tries again."
            raise _with_more_advice(first_error, f"{self._fallback.earlier_failure} {again}")
        plan = await self._fallback.held_back_plan()
        if plan is None:
            raise first_error

        first_output = self._progress.recent_output()
        message = f"It may have died of a newer dependency, so those of its release are tried ({plan.as_of_release})"
        self._progress.log(f"{first_error.message} {message}.")
        self._progress.report_step(Step.INSTALLING, message)
        try:
            await self._try_out(plan)
        except _LacksSomethingError as error:
            self._fallback.note_failure(f"It gets further on the dependencies of its release. {error.hint}")
            raise
        except BoxdError as error:
            failure = f"boxd also tried the dependencies of its release, as `boxd logs` shows. {error.message}"
            if self._is_conclusive(error):
                self._fallback.note_failure(failure)
            elif isinstance(error, StartupTimeoutError):
                failure = f"Start it again: time ran out while boxd tried older dependencies. {error.message}"
            # An error shows the output of the present phase, which is now the second try's.
            self._progress.enter_phase("start")
            fixes = error.fixes if isinstance(error, StartupTimeoutError) else ()
            raise _with_more_advice(first_error, failure, fixes, log=first_output) from None
        return plan

    async def _try_out(self, plan: Plan) -> None:
        """Install the plan and adopt it, or raise why not."""
        async with self._prepare(plan) as prepared:
            self._progress.enter_phase("start")
            async with self._deadline.enforced():
                handle = await prepared.session.exec(prepared.provisioned.launch)
            await self._require_an_answer(handle, plan)

            chosen = prepared.provisioned.chosen
            assert chosen.adopt and chosen.held_back_to
            # An update does its own adopting, which also replaces the server's processes.
            if self._start.purpose is not Purpose.UPDATE:
                await chosen.adopt()
            self._progress.warn(held_back_notice(chosen.held_back_to, plan.name))

    async def _require_an_answer(self, handle: backends.Process, plan: Plan) -> None:
        """Raise unless the program answers `initialize`. Either way it is gone afterwards."""
        helpers = Tasks()
        logging_stderr = helpers.spawn(self._log_stderr(handle.stderr))
        has_answered = False
        try:
            try:
                handle.stdin.write(dump(request(0, "initialize", INITIALIZE_PARAMS)).encode() + b"\n")
                async with self._deadline.enforced():
                    has_answered = await self._read_until_a_reply(handle.stdout)
            finally:
                ending = await run_uncancelled(handle.stop(_EXIT_SEC if has_answered else 0))
            await asyncio.wait([logging_stderr], timeout=_EXIT_SEC)
        finally:
            await helpers.close()
            handle.close()

        if has_answered:
            return
        if ending.reason is backends.ExitReason.SESSION_LOST:
            raise SessionFailedError("Its session went away.", phase="start")
        diagnosis = diagnose_exit(self._progress.recent_output(), plan.env)
        if diagnosis:
            message = "The server died on its newest dependencies, and exited by itself on those of its release."
            raise _LacksSomethingError(message, diagnosis.cause, fixes=diagnosis.fixes, phase="start")
        raise ProcessExitedError("It did not answer on those either, perhaps for another reason.", phase="start")

    async def _read_until_a_reply(self, stdout: backends.ByteReader) -> bool:
        """Tell whether a reply comes. Any will do, since a server that has no handshake refuses it."""
        lines = StdoutLines(_MAX_LINE_BYTES)
        while not lines.overflowed and (chunk := await read_fairly(stdout)):
            for line in lines.feed(chunk):
                if any(map(is_reply, _messages_in(line))):
                    return True
        return False

    async def _log_stderr(self, stderr: backends.ByteReader) -> None:
        async for lines in read_lines(stderr):
            self._progress.record_output("stderr", lines)

    def _is_conclusive(self, error: BoxdError) -> bool:
        """Tell whether the next start would fail in the same way, and so should not try."""
        if isinstance(error, StartupTimeoutError):
            # The next start finds the first install done, and so has more time.
            return not self._fallback.was_just_installed
        return isinstance(error, InstallFailedError | ProcessExitedError)


def _messages_in(line: bytes | LongText | StrayLine) -> list[Message]:
    if isinstance(line, LongText):
        return line.messages or []
    if isinstance(line, bytes) and b'"jsonrpc"' in line:
        return parse(line.decode("utf-8-sig", "replace")) or []
    return []


def _with_more_advice(error: BoxdError, advice: str, fixes: tuple[Fix, ...] = (), log: str = "") -> BoxdError:
    all_advice = f"{error.advice} {advice}".strip()
    # A cutoff date is what has just been tried.
    others = [fix for fix in error.fixes if not (isinstance(fix, SetOption) and fix.key is BoxKey.EXCLUDE_NEWER)]
    return error.worded(error.message, all_advice, fixes=(*fixes, *others), phase=error.phase, log=log)
