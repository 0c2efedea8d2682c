"""Slow work, such as a pull or an install, that is done once for all who need it and outlives any of them."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Hashable
from typing import Generic, TypeVar

from boxd.backends import Report
from boxd.tasks import Tasks

T = TypeVar("T")


class _Job(Generic[T]):
    def __init__(self, work: Callable[[Report], Awaitable[T]], seconds: float, tasks: Tasks) -> None:
        self.started = asyncio.get_running_loop().time()
        self.deadline = self.started + seconds
        self.followers: list[Report] = []
        self.recent: deque[str] = deque(maxlen=40)
        self.task = tasks.spawn(self._run(work))

    async def _run(self, work: Callable[[Report], Awaitable[T]]) -> T:
        loop = asyncio.get_running_loop()
        running = asyncio.ensure_future(work(self._report))
        try:
            while not running.done() and (left := self.deadline - loop.time()) > 0:
                await asyncio.wait([running], timeout=left)
        finally:
            running.cancel()
            await asyncio.wait([running])
        if running.cancelled():
            raise TimeoutError
        return running.result()

    def _report(self, line: str) -> None:
        self.recent.append(line)
        for follower in self.followers:
            follower(line)


class Jobs(Generic[T]):
    def __init__(self, tasks: Tasks) -> None:
        self._tasks = tasks
        self._running: dict[Hashable, _Job[T]] = {}

    async def join(self, key: Hashable, work: Callable[[Report], Awaitable[T]], report: Report, seconds: float) -> T:
        """Start the work, or follow it if it runs already. Raises TimeoutError.

        A job gets the longest time that any follower allows, counted from its own start,
        so a client that keeps coming back cannot keep a hanging one alive.
        """
        loop = asyncio.get_running_loop()
        while (job := self._running.get(key)) and job.deadline <= loop.time():
            await asyncio.wait([job.task])
        if job is None:
            job = self._running[key] = _Job(work, seconds, self._tasks)
            job.task.add_done_callback(lambda _: self._running.pop(key))
        job.deadline = max(job.deadline, job.started + seconds)
        for line in job.recent:
            report(line)
        job.followers.append(report)
        try:
            return await asyncio.shield(job.task)
        except asyncio.CancelledError:
            if job.deadline <= loop.time() + 0.1:
                await asyncio.wait([job.task])  # Whoever hears of the timeout finds nothing left running.
            raise
        finally:
            job.followers.remove(report)
