"""Slow work, such as a pull or an install, that is done once for all who need it and outlives any of them.

A caller that waits for a job is one of its followers, and is told each line of progress that the job reports.
"""

import asyncio
import contextlib
from collections import deque
from collections.abc import Awaitable, Callable, Hashable
from typing import Generic, TypeVar

from boxd import clock
from boxd.backends import Report
from boxd.tasks import Tasks, Wakeup, first_of
from boxd.tenants import current_tenant
from boxd.turns import Turns

T = TypeVar("T")
WhileQueued = Callable[[], contextlib.AbstractContextManager[object]]

# How many of a job's last lines a follower who comes late is told.
_RECENT_LINES = 40
# A follower's own timeout may fire this long before that of the job which it follows.
_SAME_MOMENT_SEC = 0.1


class _Job(Generic[T]):
    """One piece of work, and those who follow it. `task` is set by whoever runs it."""

    task: asyncio.Task[T]

    def __init__(self, seconds: float) -> None:
        self.started_at = clock.now()
        self.deadline = self.started_at + seconds
        self.followers: list[Report] = []
        self.recent_lines: deque[str] = deque(maxlen=_RECENT_LINES)

    async def run(self, work: Callable[[Report], Awaitable[T]]) -> T:
        """Do the work, or cancel it at the deadline and raise TimeoutError. A follower may move the deadline."""
        working = asyncio.ensure_future(work(self._report))
        try:
            while not working.done() and clock.now() < self.deadline:
                await asyncio.wait([working], timeout=self.deadline - clock.now())
        finally:
            working.cancel()
            await asyncio.wait([working])

        if working.cancelled():
            raise TimeoutError
        return working.result()

    def _report(self, line: str) -> None:
        self.recent_lines.append(line)
        for follower in self.followers:
            follower(line)


class Jobs(Generic[T]):
    """The jobs of one kind that are running, each known by a key. With `turns`, each job needs a turn of a tenant's."""

    def __init__(self, turns: Turns | None = None) -> None:
        self._turns = turns
        self._has_started_one = Wakeup()
        self._tasks = Tasks()
        self._running: dict[Hashable, _Job[T]] = {}

    @property
    def is_busy(self) -> bool:
        """Whether any job is running."""
        return bool(self._tasks)

    async def join(
        self,
        key: Hashable,
        work: Callable[[Report], Awaitable[T]],
        report: Report,
        seconds: float,
        *,
        while_queued: WhileQueued = contextlib.nullcontext,
    ) -> T:
        """Start the work, or follow it if it runs already, and return its result. This raises TimeoutError.

        A job gets the longest time that any follower allows, counted from its own start. So a client that keeps coming
        back cannot keep a hanging job alive. `while_queued()` is entered for as long as the caller waits for a turn.
        """
        job = await self._find_or_start(key, work, seconds, while_queued)
        job.deadline = max(job.deadline, job.started_at + seconds)
        for line in job.recent_lines:
            report(line)

        job.followers.append(report)
        try:
            return await asyncio.shield(job.task)
        except asyncio.CancelledError:
            # Whoever hears of the timeout must find nothing left running.
            if job.deadline <= clock.now() + _SAME_MOMENT_SEC:
                await asyncio.wait([job.task])
            raise
        finally:
            job.followers.remove(report)

    async def close(self) -> None:
        """Cancel the jobs, and wait until they are over."""
        await self._tasks.close()

    async def _find_or_start(
        self, key: Hashable, work: Callable[[Report], Awaitable[T]], seconds: float, while_queued: WhileQueued
    ) -> _Job[T]:
        # A job whose time has run out is ending, and cannot be joined.
        while key in self._running and self._running[key].deadline <= clock.now():
            await asyncio.wait([self._running[key].task])

        async with contextlib.AsyncExitStack() as turn:
            has_a_turn = self._turns is None
            while key not in self._running and not has_a_turn:
                has_a_turn = await self._wait_for_a_turn(key, turn, while_queued)
            if key not in self._running:
                job = _Job[T](seconds)
                job.task = self._tasks.spawn(_holding(turn.pop_all(), job, work))
                job.task.add_done_callback(lambda _: self._running.pop(key))
                self._running[key] = job
                self._has_started_one.notify()
            return self._running[key]

    async def _wait_for_a_turn(self, key: Hashable, turn: contextlib.AsyncExitStack, while_queued: WhileQueued) -> bool:
        """Put a turn into `turn` and return True, or return False once someone else has started the same job.

        Each caller queues as its own tenant, so nobody waits behind another's long line for work that both need.
        """
        assert self._turns
        turns = self._turns
        tenant = current_tenant.get()

        async def take() -> bool:
            await turn.enter_async_context(turns.take(tenant))
            return True

        async def find_it_started() -> bool:
            await self._has_started_one.wait_until(lambda: key in self._running)
            return False

        if not turns.must_wait(tenant):
            return await take()
        with while_queued():
            return await first_of(take(), find_it_started())


async def _holding(turn: contextlib.AsyncExitStack, job: _Job[T], work: Callable[[Report], Awaitable[T]]) -> T:
    async with turn:
        return await job.run(work)
