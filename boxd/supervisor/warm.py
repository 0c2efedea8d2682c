"""Processes that are started ahead of clients. Each is handed out once, and only if it is what a start would give."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from boxd import clock
from boxd.errors import BoxdError, StoppedError
from boxd.model.config import Config
from boxd.provision.fingerprint import fingerprint, home_fingerprint
from boxd.registry.servers import Servers
from boxd.supervisor.process import ServerProcess
from boxd.supervisor.starts import StartInputs, Starts
from boxd.tasks import Tasks, in_thread
from boxd.telemetry.audit import caller

# The client that has just been served has the CPU first, and a file that was just written settles.
_PAUSE_SEC = 0.2
# An idle session that closes makes room, and tells nobody.
_ROOM_SEC = 5
_FREE_LOSSES = 2
_LONGEST_WAIT_SEC = 300
# Between two looks at the sources: this long, or this many times as long as a look takes.
_WATCH_SEC, _WATCH_FACTOR = 2, 300
_OUTDATED = StoppedError("It was warm, and something that it was started from has changed.", "It is replaced.")


@dataclass
class _Pool:
    # With what each was started from. None is unknown, and never holds.
    waiting: dict[ServerProcess, StartInputs | None] = field(default_factory=dict)
    # When the HOME of all that wait was last known to be as they had read it.
    checked_at: float = 0
    wake: asyncio.Event = field(default_factory=asyncio.Event)
    # How many in a row have come to nothing, and when the next may start.
    losses: int = 0
    not_before: float = 0


class Warm:
    def __init__(
        self, config: Callable[[], Config], servers: Servers, starts: Starts, launch: Callable[[str], ServerProcess]
    ) -> None:
        self._config = config
        self._servers = servers
        self._starts = starts
        self._launch = launch
        self._pools: dict[str, _Pool] = {}
        self._tasks = Tasks()
        self._watching: asyncio.Task[None] | None = None
        self._is_closed = False

    def __bool__(self) -> bool:
        """Whether any server wants some."""
        return bool(self._pools)

    async def take(self, name: str) -> ServerProcess | None:
        if (pool := self._pools.get(name)) is None:
            return None
        if pool.waiting:
            await self._drop_outdated(name, pool)
        pool.losses = pool.not_before = 0
        pool.wake.set()
        if process := next((each for each in pool.waiting if each.is_alive), None):
            del pool.waiting[process]
        return process

    def follow(self, name: str) -> None:
        """The server is new, or is no longer what its processes were started from."""
        if pool := self._pools.get(name):
            self._empty(pool, _OUTDATED)
            pool.losses = pool.not_before = 0
            pool.wake.set()
        elif self._wanted(name):
            self._pools[name] = _Pool()
            self._tasks.spawn(self._keep(name, self._pools[name]))
            if not self._watching or self._watching.done():
                self._watching = self._tasks.spawn(self._watch_sources())

    def wake(self, *, all_of_them: bool = False) -> None:
        """There may be room for those that are missing. With `all_of_them`, those that wait are checked too."""
        for name, pool in self._pools.items():
            if all_of_them or len(pool.waiting) < self._wanted(name):
                pool.wake.set()

    async def close(self, reason: BoxdError) -> None:
        self._is_closed = True
        for pool in self._pools.values():
            self._empty(pool, reason)
        await self._tasks.close()

    def _wanted(self, name: str) -> int:
        spec = self._servers.saved_spec(name)
        return spec.warm if spec and spec.enabled and not self._is_closed else 0

    async def _keep(self, name: str, pool: _Pool) -> None:
        caller.set("daemon")
        try:
            await asyncio.sleep(_PAUSE_SEC)
            while self._wanted(name):
                pool.wake.clear()
                if (wait := pool.not_before - clock.now()) <= 0:
                    await self._add_one(name, pool)
                is_short = len(pool.waiting) < self._wanted(name)
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(wait if wait > 0 else _ROOM_SEC if is_short else None):
                        await pool.wake.wait()
                await asyncio.sleep(_PAUSE_SEC)
        finally:
            del self._pools[name]

    async def _add_one(self, name: str, pool: _Pool) -> None:
        """One whose start will be refused is started all the same, so that the server's log has the reason."""
        basis = await self._drop_outdated(name, pool)
        if len(pool.waiting) >= self._wanted(name) or pool.wake.is_set() or not self._starts.has_room(basis):
            return
        process = self._launch(name)
        pool.waiting[process] = basis
        process.task.add_done_callback(lambda _: self._lost(pool, process))
        await process.started()
        pool.wake.set()

    async def _drop_outdated(self, name: str, pool: _Pool) -> StartInputs | None:
        """Gives what a start would have now."""
        earlier = dict(pool.waiting)
        last_checked_at = pool.checked_at
        began = clock.now()
        basis = await self._starts.basis(name)
        pool.checked_at = began
        # With no client, only the warm processes' own starts can have written their HOME.
        has_had_a_client = self._starts.has_had_a_client_since(name, last_checked_at)
        for process, had in earlier.items():
            if process not in pool.waiting:
                continue
            if had is None or basis is None or had != basis or (has_had_a_client and _home_differs(had, basis)):
                process.stop(_OUTDATED)
            else:
                pool.waiting[process] = basis
        return basis

    def _lost(self, pool: _Pool, process: ServerProcess) -> None:
        """A server that keeps dying, or whose source keeps changing, is started ever less often until it is used."""
        if process in pool.waiting:
            del pool.waiting[process]
            process.release()
            lived_sec = clock.now() - (process.started_at or clock.now())
            was_healthy = lived_sec > self._config().limits.healthy_after_sec
            pool.losses = 0 if was_healthy else pool.losses + 1
            wait = min(2 ** min(pool.losses - _FREE_LOSSES, 16), _LONGEST_WAIT_SEC) * (pool.losses > _FREE_LOSSES)
            pool.not_before = clock.now() + wait
            pool.wake.set()

    def _empty(self, pool: _Pool, reason: BoxdError) -> None:
        while pool.waiting:
            process, _ = pool.waiting.popitem()
            process.stop(reason)
            process.release()

    async def _watch_sources(self) -> None:
        """`take` looks again, so this only spares the first client after an edit its wait."""
        took = 0.0
        while self._pools:
            await asyncio.sleep(max(_WATCH_SEC, _WATCH_FACTOR * took))
            pools = ((pool, next(iter(pool.waiting.values()), None)) for pool in self._pools.values())
            watched = [(pool, basis) for pool, basis in pools if basis]
            edited, took = await in_thread(_edited, watched)
            for pool in edited:
                pool.wake.set()


def _home_differs(had: StartInputs, now: StartInputs) -> bool:
    return had.home_files is None or had.home_files != now.home_files


def _edited(watched: list[tuple[_Pool, StartInputs]]) -> tuple[list[_Pool], float]:
    began = time.thread_time()
    edited = [
        pool
        for pool, basis in watched
        if fingerprint(basis.plan) != basis.files or home_fingerprint(basis.kept_home) != basis.home_files
    ]
    return edited, time.thread_time() - began
