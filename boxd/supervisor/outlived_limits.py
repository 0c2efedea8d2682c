"""Finds out that a server has run into a limit and lives on, as it does when a child is killed or a fork is refused."""

import asyncio

from boxd.backends import LimitsHit, Process
from boxd.errors import BoxdError, ServerFrozenError, StartupTimeoutError
from boxd.policy.plan import Plan
from boxd.supervisor.advice import explain_limit_reached, with_limit_reached
from boxd.telemetry.progress import ProgressReporter

# However much a server complains, its limits are looked at no more often than this.
_PAUSE_SEC = 2


class OutlivedLimits:
    """The limits that one process has hit. They are looked at only after a sign of trouble, and warned of once each."""

    def __init__(self, progress: ProgressReporter) -> None:
        self._progress = progress
        self._handle: Process | None = None
        self._plan: Plan | None = None
        self._warned_of = LimitsHit()
        self._has_sign_of_trouble = asyncio.Event()

    async def watch(self, handle: Process, plan: Plan) -> None:
        """Look at a program's limits after each call of `suspect`, until this is cancelled."""
        self._handle = handle
        self._plan = plan
        while True:
            await self._has_sign_of_trouble.wait()
            self._has_sign_of_trouble.clear()
            self._warn(await handle.limits_hit(), plan)
            await asyncio.sleep(_PAUSE_SEC)

    def suspect(self) -> None:
        """Take note that the server has failed a request, or has printed something."""
        self._has_sign_of_trouble.set()

    async def explain_timeout(self, error: BoxdError) -> BoxdError:
        """Return the error for a request that got no answer, with any limit that the server has hit."""
        if self._handle is None or self._plan is None:
            return error
        limits_hit = await self._handle.limits_hit()
        self._warn(limits_hit, self._plan)
        limit_reached = explain_limit_reached(limits_hit, self._plan)
        if limit_reached is None:
            return error
        return self._progress.report_failure(with_limit_reached(error, limit_reached))

    def explain_stop(self, reason: BoxdError, limits_hit: LimitsHit, plan: Plan) -> BoxdError:
        """Return why a process was stopped. If that was for want of an answer, it names any limit that was hit."""
        self._warn(limits_hit, plan)
        limit_reached = explain_limit_reached(limits_hit, plan)
        if limit_reached and isinstance(reason, StartupTimeoutError | ServerFrozenError):
            return with_limit_reached(reason, limit_reached)
        return reason

    def _warn(self, limits_hit: LimitsHit, plan: Plan) -> None:
        before = self._warned_of
        new = LimitsHit(memory=limits_hit.memory and not before.memory, pids=limits_hit.pids and not before.pids)
        self._warned_of = LimitsHit(memory=limits_hit.memory or before.memory, pids=limits_hit.pids or before.pids)
        notice = explain_limit_reached(new, plan)
        if notice:
            self._progress.warn(notice)
