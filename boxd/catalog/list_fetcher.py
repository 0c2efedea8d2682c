"""Fetches lists from processes in the background, so that a fetch goes on when whoever wanted it stops waiting."""

import asyncio
import contextlib
import math
import os
from collections.abc import AsyncIterator, Callable, Collection
from dataclasses import dataclass, field

from boxd import clock
from boxd.catalog.kinds import KINDS, TOOLS, ListKind
from boxd.catalog.list_cache import ListCache, ListContents, Listing, ListKey
from boxd.catalog.list_reader import read_list
from boxd.model.config import Config
from boxd.registry.agents import Caller
from boxd.relay.connector import Connector
from boxd.relay.shared_client import SharedClient
from boxd.relay.shared_process import SharedKey
from boxd.tasks import Tasks

# How long a failure is reported before the server is tried again.
_FAILURE_SEC = 10
# Servers are started for their lists a few at a time. One that is slow gives up its turn after `_TURN_SEC`, and goes on
# starting without one, so that no server holds up another for long.
_STARTS_AT_ONCE = max(4, 2 * (os.cpu_count() or 1))
_TURN_SEC = 5
# A list that changes while it is read is read again. A server can claim that for ever, so there is a bound.
_MAX_READS = 3


@dataclass(eq=False)
class Fetch:
    """One attempt to get a list, which all who want that list share."""

    key: ListKey
    # Where the list is kept afterwards.
    kept_key: SharedKey
    # Whether the attempt before it took longer to fail than a listing is willing to wait.
    follows_a_slow_failure: bool
    began_at: float = field(default_factory=clock.now)
    ended_at: float = math.inf
    # Set if the list has changed since the reading of it began.
    is_outdated: bool = False
    task: asyncio.Task[Listing] = field(init=False)

    @property
    def is_running(self) -> bool:
        return not self.task.done()

    def note_end(self, task: asyncio.Task[Listing]) -> None:
        self.ended_at = clock.now()


class ListFetcher:
    """Runs at most one fetch for each list, and puts the results into the cache."""

    def __init__(self, config: Callable[[], Config], connector: Connector, cache: ListCache) -> None:
        self._config = config
        self._connector = connector
        self._cache = cache
        # Those that run, and those that have failed. One that succeeds removes itself.
        self._fetches: dict[ListKey, Fetch] = {}
        self._turns = asyncio.Semaphore(_STARTS_AT_ONCE)
        self._tasks = Tasks()

    def from_running(self, key: ListKey, kept_key: SharedKey, *, retry_at_once: bool) -> Fetch:
        """Have a process that runs asked for a list. A recent failure is given instead, unless `retry_at_once`."""
        fetch = self._current_fetch(key)
        if fetch and (fetch.is_running or not retry_at_once):
            return fetch
        return self._start(key, kept_key, starts_the_server=False)

    def from_stopped(self, kept_key: SharedKey, kind: ListKind) -> Fetch:
        """Have a server started for a list that is to be kept. A recent failure is given instead."""
        key = ListKey(kept_key, kind)
        return self._current_fetch(key) or self._start(key, kept_key, starts_the_server=True)

    def cancel(self, servers: Collection[str], agent: str | None) -> None:
        """Cancel the fetches of these servers' lists, for one agent or for all, and forget their failures."""
        for fetch in self._matching(servers, agent):
            del self._fetches[fetch.key]
            fetch.task.cancel()

    def outdate(self, servers: Collection[str], agent: str | None) -> None:
        """Have the running fetches of these servers' lists read them again, for one agent or for all."""
        for fetch in self._matching(servers, agent):
            fetch.is_outdated = True

    def outdate_list(self, key: ListKey) -> None:
        """Have that one list read again, if it is being read."""
        if key in self._fetches:
            self._fetches[key].is_outdated = True

    def forget_failures(self, servers: Collection[str], agent: str | None) -> None:
        """Let these servers be tried again at once, for one agent or for all."""
        for fetch in self._matching(servers, agent):
            if not fetch.is_running:
                del self._fetches[fetch.key]

    async def close(self) -> None:
        await self._tasks.close()

    def _matching(self, servers: Collection[str], agent: str | None) -> list[Fetch]:
        return [fetch for key, fetch in self._fetches.items() if key.shared_key.is_for(servers, agent)]

    def _current_fetch(self, key: ListKey) -> Fetch | None:
        """The fetch of that list which is running, or which has failed only a moment ago."""
        fetch = self._fetches.get(key)
        if fetch is None or clock.now() > fetch.ended_at + _FAILURE_SEC:
            return None
        return fetch

    def _start(self, key: ListKey, kept_key: SharedKey, *, starts_the_server: bool) -> Fetch:
        failed = self._fetches.get(key)
        failing_took_sec = failed.ended_at - failed.began_at if failed else 0
        fetch = Fetch(key, kept_key, follows_a_slow_failure=failing_took_sec > self._config().limits.list_wait_sec)

        fetch.task = self._tasks.spawn(self._run(fetch, starts_the_server=starts_the_server))
        fetch.task.add_done_callback(fetch.note_end)
        self._fetches[key] = fetch
        return fetch

    async def _run(self, fetch: Fetch, *, starts_the_server: bool) -> Listing:
        shared_key = fetch.key.shared_key
        turn = self._turn() if starts_the_server else contextlib.nullcontext()
        async with turn:
            with self._connector.share(shared_key.server, admin_caller_for(shared_key), lists_only=True) as client:
                await client.wait_until_ready()
                if starts_the_server:
                    self._fetch_the_other_lists(fetch)
                # The process stops when its last client leaves, so the other fetches must get to join it first.
                await asyncio.sleep(0)

                listing = await _read_until_current(client, fetch)
                listing = self._cache.add(client.shared, fetch.key.kind, listing, fetch.kept_key)

        del self._fetches[fetch.key]
        return listing

    def _fetch_the_other_lists(self, fetch: Fetch) -> None:
        """Get all of a server's missing lists while it runs. Otherwise each would take a start of its own."""
        for kind in KINDS:
            key = ListKey(fetch.key.shared_key, kind)
            if not self._cache.kept(fetch.kept_key, kind) and key not in self._fetches:
                self._start(key, fetch.kept_key, starts_the_server=False)

    @contextlib.asynccontextmanager
    async def _turn(self) -> AsyncIterator[None]:
        """Wait for a turn, and hold it until the block ends or `_TURN_SEC` have passed, whichever comes first."""
        await self._turns.acquire()
        # An exit stack runs its callbacks only once, however often it is closed.
        with contextlib.ExitStack() as turn:
            turn.callback(self._turns.release)
            timer = asyncio.get_running_loop().call_later(_TURN_SEC, turn.close)
            turn.callback(timer.cancel)
            yield


def admin_caller_for(key: SharedKey) -> Caller:
    """A caller whose requests go to the shared process with that key, and whose errors have the server's log."""
    return Caller(admin=True, token=key.token, agent=key.agent)


async def _read_until_current(client: SharedClient, fetch: Fetch) -> Listing:
    for _ in range(_MAX_READS):
        fetch.is_outdated = False
        listing = await _read(client, fetch.key.kind)
        if not fetch.is_outdated:
            break
    return listing


async def _read(client: SharedClient, kind: ListKind) -> Listing:
    process = client.shared.process
    guard = client.shared.guard
    items = await read_list(client, kind)

    allowed: frozenset[str] = frozenset()
    if guard and kind is TOOLS:
        # The last page may have named a next one that was not followed, so the guard cannot tell that the list is over.
        guard.end_list()
        allowed = frozenset(tool["name"] for tool in items if guard.allows(tool))

    return Listing(
        ListContents(items, allowed),
        source=process.version.source if process else None,
        process_id=process.id if process else None,
        fetched_at=clock.now(),
    )
