"""Ownership of tasks and threads, so that cancelling never abandons half-made work."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, ParamSpec, TypeVar

from boxd.errors import BoxdError

T = TypeVar("T")
P = ParamSpec("P")

logger = logging.getLogger("boxd")


async def run_uncancelled(work: Awaitable[T]) -> T:
    """Await `work`. A cancellation waits until it is over, and is raised then."""
    future = asyncio.ensure_future(work)
    cancelled = None
    while not future.done():
        try:
            await asyncio.wait([future])
        except asyncio.CancelledError as error:
            cancelled = error
    if cancelled:
        if not future.cancelled():
            future.exception()  # Retrieved, or asyncio would report it as lost.
        raise cancelled
    return future.result()


async def in_thread(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Run a blocking call off the event loop. It is over when this returns or raises."""
    return await run_uncancelled(asyncio.to_thread(function, *args, **kwargs))


async def first_of(*coroutines: Coroutine[Any, Any, T]) -> T:
    """Run the coroutines until one of them ends, and give its result or raise its error.

    The others are cancelled, and are over when this returns.
    """
    ended: asyncio.Queue[asyncio.Task[T]] = asyncio.Queue()
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(coroutine) for coroutine in coroutines]
            for task in tasks:
                task.add_done_callback(ended.put_nowait)
            first = await ended.get()
            for task in tasks:
                task.cancel()
    except BaseExceptionGroup as errors:
        error = errors.exceptions[0]
    else:
        return first.result()
    raise error


class Tasks:
    """Background tasks that end when their owner closes. Unlike in a TaskGroup, one's failure spares the rest."""

    def __init__(self) -> None:
        self._running: set[asyncio.Task[Any]] = set()
        self._spared: set[asyncio.Task[Any]] = set()

    def __bool__(self) -> bool:
        return bool(self._running)

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._finished)
        return task

    def finish(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Like `spawn`, for cleaning up: `close` waits for it, and does not cancel it."""
        self._spared.add(task := self.spawn(work))
        return task

    def _finished(self, task: asyncio.Task[Any]) -> None:
        self._spared.discard(task)
        self._running.discard(task)
        error = None if task.cancelled() else task.exception()
        if error and not isinstance(error, BoxdError | TimeoutError):
            logger.error("A background task failed", exc_info=error)

    async def close(self) -> None:
        while running := list(self._running):
            for task in self._running - self._spared:
                task.cancel()
            await run_uncancelled(asyncio.wait(running))
