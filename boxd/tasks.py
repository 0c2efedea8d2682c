"""Ownership of tasks and threads, so that cancelling never abandons half-made work."""

import asyncio
import contextlib
import functools
import logging
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from typing import Any, ParamSpec, TypeVar

from boxd.errors import BoxdError
from boxd.tenants import current_tenant
from boxd.turns import Turns

T = TypeVar("T")
P = ParamSpec("P")

logger = logging.getLogger("boxd")

# Nearly all threads only wait for the engine or the disk, so there are many more of them than there are cores.
MAX_THREADS = 64
_threads_of_loop = weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, Turns]()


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


def uncancellable(function: Callable[P, Coroutine[Any, Any, T]]) -> Callable[P, Coroutine[Any, Any, T]]:
    """Decorate a coroutine function that must never be left half done. See `run_uncancelled`."""

    @functools.wraps(function)
    async def run(*args: P.args, **kwargs: P.kwargs) -> T:
        return await run_uncancelled(function(*args, **kwargs))

    return run


async def in_thread(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Run a blocking call off the event loop. It is over when this returns or raises.

    Tenants take turns at the threads, so that one's many calls keep no other's waiting.
    """
    loop = asyncio.get_running_loop()
    if loop not in _threads_of_loop:
        _threads_of_loop[loop] = Turns(MAX_THREADS)

    async def run_in_its_turn() -> T:
        async with _threads_of_loop[loop].take(current_tenant.get()):
            return await asyncio.to_thread(function, *args, **kwargs)

    return await run_uncancelled(run_in_its_turn())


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
    except asyncio.CancelledError as cancellation:
        # These frames lead back to the task, which keeps the error. That cycle would keep all that the task has used.
        cancellation.__traceback__ = None
        raise
    else:
        return first.result()
    raise error


@contextlib.asynccontextmanager
async def in_background(*coroutines: Coroutine[Any, Any, object]) -> AsyncIterator[None]:
    """Run the coroutines while the block runs. They are cancelled, and over, when it has ended."""
    tasks = Tasks()
    for coroutine in coroutines:
        tasks.spawn(coroutine)
    try:
        yield
    finally:
        await tasks.close()


async def is_done_within(seconds: float | None, work: Awaitable[object]) -> bool:
    """Await `work` for at most that long, and tell whether it ended. If it did not, it is cancelled.

    None sets no limit.
    """
    timeout = asyncio.timeout(seconds)
    try:
        async with timeout:
            await work
    except TimeoutError:
        if not timeout.expired():
            raise
    except asyncio.CancelledError:
        # It leads to the task, which keeps the error and so this frame. That cycle would wait for a garbage collection.
        del timeout
        raise
    return not timeout.expired()


class Wakeup:
    """Lets tasks wait for a condition without polling. Whoever may have made the condition true calls `notify`.

    Unlike asyncio.Condition it has no lock, so plain functions can notify, and that is cheap while nobody waits.
    """

    def __init__(self) -> None:
        self._event: asyncio.Event | None = None

    def notify(self) -> None:
        if self._event:
            self._event.set()
            self._event = None

    async def wait(self) -> None:
        """Return at the next `notify`."""
        if self._event is None:
            self._event = asyncio.Event()
        await self._event.wait()

    async def wait_until(self, holds: Callable[[], object]) -> None:
        """Return once `holds()` is true, which may be at once."""
        while not holds():
            await self.wait()


class Tasks:
    """Background tasks that end when their owner closes. Unlike in a TaskGroup, one's failure spares the rest."""

    def __init__(self) -> None:
        self._running: set[asyncio.Task[Any]] = set()
        self._spared: set[asyncio.Task[Any]] = set()

    def __bool__(self) -> bool:
        """Whether any is running."""
        return bool(self._running)

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Run `work` in the background. A failure that nobody expects is logged."""
        task = asyncio.create_task(work)
        self._running.add(task)
        task.add_done_callback(self._finished)
        return task

    def spawn_cleanup(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Like `spawn`, but `close` waits for the task and does not cancel it."""
        task = self.spawn(work)
        self._spared.add(task)
        return task

    def _finished(self, task: asyncio.Task[Any]) -> None:
        self._spared.discard(task)
        self._running.discard(task)
        error = None if task.cancelled() else task.exception()
        if error and not isinstance(error, BoxdError | TimeoutError):
            logger.error("A background task failed", exc_info=error)

    async def close(self) -> None:
        """Cancel the tasks, and wait until all are over."""
        while self._running:
            for task in self._running - self._spared:
                task.cancel()
            await run_uncancelled(asyncio.wait(list(self._running)))
