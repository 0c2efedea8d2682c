"""Each server's lists: cached, kept while it is stopped, and fetched so that no server holds up another.

A running process is asked for its own lists. Otherwise they are the kept ones: an agent's own if it has keys for
that server or has run it with a kept HOME, and else those of a process that no agent has used.
"""

import asyncio
import contextlib
import math
import os
from collections.abc import AsyncIterator, Callable, Collection
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from boxd import clock
from boxd.catalog.pages import KINDS, TOOLS, ListKind, read_list
from boxd.catalog.watchers import CatalogWatchers, ListsChanged
from boxd.errors import BoxdError, NotFoundError, StillListingError, StoppedError, as_boxd_error
from boxd.model.config import Config
from boxd.registry.agents import Agents, Caller
from boxd.registry.changes import ToolDefinition
from boxd.registry.pins import Pins, canonical
from boxd.registry.servers import Servers
from boxd.registry.source_digests import SourceDigests
from boxd.relay.connector import Connector
from boxd.relay.shared_process import SharedClient, SharedKey, SharedProcess
from boxd.relay.shared_processes import SharedProcesses, key_for
from boxd.store.catalog import CatalogTables, Items, KeptList
from boxd.tasks import Tasks

# How long a failure is reported before the server is tried again.
_FAILURE_SEC = 10
# The wait for a list where there is an older one to give, or where the last try was slow to fail.
_SHORT_WAIT_SEC = 1
# Servers are started for their lists a few at a time, and one that is slow gives up its turn.
_STARTS_AT_ONCE, _TURN_SEC = max(4, 2 * (os.cpu_count() or 1)), 5
_MAX_READS = 3
_EDITED = StoppedError("Its source was edited.", "Use it again for a new process.")


@dataclass(eq=False)
class Listing:
    items: Items
    # The digest of the source that its process was started from.
    source: str | None
    fetched_at: float = -math.inf
    process: str | None = None
    # The tools that its process may offer, whatever has been pinned since.
    allowed: frozenset[str] = frozenset()
    # What the catalog has made of the items.
    derived: dict[object, Any] = field(default_factory=dict)


@dataclass(eq=False)
class _Job:
    began: float = field(default_factory=clock.now)
    follows_a_slow_failure: bool = False
    is_outdated: bool = False
    ended: float = math.inf
    task: asyncio.Task[Listing] = field(init=False)


@dataclass
class Found:
    listing: Listing | None = None
    error: BoxdError | None = None
    job: _Job | None = None


class Listings:
    def __init__(
        self,
        *,
        config: Callable[[], Config],
        servers: Servers,
        agents: Agents,
        pins: Pins,
        sources: SourceDigests,
        connector: Connector,
        shared: SharedProcesses,
        tables: CatalogTables,
        watchers: CatalogWatchers,
    ) -> None:
        self._config = config
        self._servers = servers
        self._agents = agents
        self._pins = pins
        self._source_digests = sources
        self._connector = connector
        self._hubs = shared
        self._tables = tables
        self._watchers = watchers
        self._kept: dict[tuple[SharedKey, ListKind], Listing | None] = {}
        self._live: WeakKeyDictionary[SharedProcess, dict[ListKind, Listing]] = WeakKeyDictionary()
        # Those that run, and those that failed.
        self._jobs: dict[tuple[SharedKey, ListKind], _Job] = {}
        self._turns = asyncio.Semaphore(_STARTS_AT_ONCE)
        self._tasks = Tasks()
        # The digest of each server's source when it was last looked at.
        self._sources: dict[str, str] = {}

    async def gather(self, servers: list[str], caller: Caller, kind: ListKind, wait: float | None) -> dict[str, Found]:
        """Without `wait`, it waits for as long as servers keep answering, and for the first in any case."""
        await self.follow_sources(servers, caller)
        found = {server: self._find(server, caller, kind) for server in servers}
        asked_at, patience = clock.now(), self._config().limits.list_wait_sec

        def deadline(each: Found, job: _Job, answered_at: float | None) -> float:
            if wait is not None:
                return asked_at + wait
            if each.listing or job.follows_a_slow_failure:
                return job.began + _SHORT_WAIT_SEC
            return math.inf if answered_at is None else max(job.began, answered_at) + patience

        while running := [(each, each.job) for each in found.values() if each.job and not each.job.task.done()]:
            ends = [each.job.ended for each in found.values() if each.job and each.job.task.done()]
            has_any = any(each.listing for each in found.values())
            answered_at = max(ends, default=0 if has_any else None)
            if (left := max(deadline(*each, answered_at) for each in running) - clock.now()) <= 0:
                break
            tasks, seconds = [job.task for _, job in running], None if left == math.inf else left
            await asyncio.wait(tasks, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        return {server: _settled(each) for server, each in found.items()}

    async def one(self, server: str, caller: Caller, kind: ListKind) -> Listing:
        """That of the process which runs now, if one does."""
        found = self._find(server, caller, kind)
        hub = self._hubs.running(self._key(server, caller))
        if found.job and not (hub and self._of_the_process(hub, kind)):
            await asyncio.wait([found.job.task])
        if (found := _settled(found)).listing is None:
            assert found.error
            raise found.error
        return found.listing

    def at_hand(self, server: str, caller: Caller, kind: ListKind) -> Listing | None:
        """The kept one, unless a process runs that could be asked."""
        is_running = self._hubs.running(self._key(server, caller))
        return None if is_running else self.kept(server, caller, kind)

    def kept(self, server: str, caller: Caller, kind: ListKind) -> Listing | None:
        return self._keep(self.home(server, caller.agent), kind)

    async def follow_sources(self, servers: list[str], caller: Caller) -> None:
        """Drop what the caller would be given from before an edit of a server's source."""
        for server, source in (await self._source_digests.digests(servers)).items():
            with contextlib.suppress(NotFoundError):  # It was removed meanwhile.
                self._follow_source(server, caller, source)

    def drop(self, servers: Collection[str], agent: str | None) -> None:
        """Drop these servers' lists, for one agent or for all. Whoever waits for one gets an error."""
        for place in [place for place in self._jobs if place[0].is_for(servers, agent)]:
            self._jobs.pop(place).task.cancel()
        self.outdate(servers, agent)

    def outdate(self, servers: Collection[str], agent: str | None) -> None:
        """Like `drop`, but whoever waits for a list gets a new one, and no error."""
        for place, job in list(self._jobs.items()):
            if place[0].is_for(servers, agent):
                job.is_outdated = True
                if job.task.done():
                    del self._jobs[place]
        self._kept = {place: listing for place, listing in self._kept.items() if not place[0].is_for(servers, agent)}
        for hub in [hub for hub in self._live if hub.key.is_for(servers, agent)]:
            del self._live[hub]
        for server in servers:
            self._tables.drop_listings(server, agent)
        capabilities = dict.fromkeys(kind.capability for kind in KINDS)
        self._watchers.tell(ListsChanged(servers, agent, capabilities))

    async def close(self) -> None:
        await self._tasks.close()

    def _find(self, server: str, caller: Caller, kind: ListKind) -> Found:
        try:
            spec, home = self._connector.admit(server, caller).spec, self.home(server, caller.agent)
        except BoxdError as error:
            return Found(error=error)
        hub = self._hubs.running(key := self._key(server, caller))
        live = hub and self._of_the_process(hub, kind)
        listing, now = live or self._keep(home, kind), clock.now()
        is_fresh = listing and now < listing.fetched_at + self._config().limits.list_cache_sec
        # Asking a remote server starts nothing.
        if (live and is_fresh) if hub else listing and (is_fresh or not spec.url):
            return Found(listing)
        job = self._jobs.get(place := (key if hub else home, kind))
        if job is None or now > job.ended + _FAILURE_SEC or (hub and job.task.done() and not live):
            job = self._start(*place, home, takes_a_turn=not hub)
        return Found(listing, job=job)

    def home(self, server: str, agent: str | None) -> SharedKey:
        """The hub whose lists are kept for that agent.

        Until an agent has run a server, its HOME holds nothing that could change a list, so it shares the others'.
        """
        has_keys = agent and self._agents.binding(agent, server).has_keys
        is_own = agent and (has_keys or self._tables.has_home(server, agent))
        return SharedKey(server, agent if is_own else None, None)

    def _key(self, server: str, caller: Caller) -> SharedKey:
        return key_for(server, self._servers.get(server), caller)

    def _keep(self, home: SharedKey, kind: ListKind) -> Listing | None:
        if (home, kind) not in self._kept:
            kept = self._tables.listing(home.server, home.agent, kind.key)
            self._kept[home, kind] = None if kept is None else Listing(kept.items, kept.source)
        return self._kept[home, kind]

    def _drop_kept(self, home: SharedKey, kind: ListKind) -> None:
        self._kept[home, kind] = None
        self._tables.drop_listing(home.server, home.agent, kind.key)

    def _follow_source(self, server: str, caller: Caller, source: str) -> None:
        hub = self._hubs.running(self._key(server, caller))
        if hub and hub.process and hub.process.version.source not in (None, source) and not hub.is_busy:
            hub.process.stop(_EDITED)
        home = self.home(server, caller.agent)
        for kind in KINDS:
            kept = self._keep(home, kind)
            if kept and kept.source != source:
                self._drop_kept(home, kind)
        if self._sources.setdefault(server, source) != source:  # The edit may have mended a server that failed.
            self._sources[server] = source
            for place, job in list(self._jobs.items()):
                if place[0].server == server and job.task.done():
                    del self._jobs[place]

    def drop_contradicted(self, server: str, definitions: Collection[ToolDefinition]) -> None:
        """Drop each kept list of tools that lacks those definitions, or has one that nobody offers any more."""
        pins = self._pins.for_server(server)
        current = set() if pins is None else pins.accepted | {each.text for each in pins.held()}
        agents = {*self._tables.listed_agents(server), *(key.agent for key, _ in self._kept if key.server == server)}
        for agent in agents:
            home = SharedKey(server, agent, None)
            if kept := self._keep(home, TOOLS):
                listed = set(map(canonical, kept.items))
                expected = {each.text for each in definitions if each.agent in (None, agent)}
                if not expected <= listed <= current:
                    self._drop_kept(home, TOOLS)

    def _of_the_process(self, hub: SharedProcess, kind: ListKind) -> Listing | None:
        listing = self._live.get(hub, {}).get(kind)
        return listing if listing and hub.process and listing.process == hub.process.id else None

    def _start(self, key: SharedKey, kind: ListKind, home: SharedKey, *, takes_a_turn: bool) -> _Job:
        last, job = self._jobs.get((key, kind)), _Job()
        job.follows_a_slow_failure = bool(last and last.ended - last.began > self._config().limits.list_wait_sec)
        job.task = self._tasks.spawn(self._fetch(job, key, kind, home, takes_a_turn=takes_a_turn))
        job.task.add_done_callback(lambda _: setattr(job, "ended", clock.now()))
        self._jobs[key, kind] = job
        return job

    async def _fetch(
        self, job: _Job, key: SharedKey, kind: ListKind, home: SharedKey, *, takes_a_turn: bool
    ) -> Listing:
        async with contextlib.AsyncExitStack() as held:
            if takes_a_turn:
                await held.enter_async_context(self._turn())
            seat = held.enter_context(
                self._connector.share(key.server, Caller(True, key.token, key.agent), lists_only=True)
            )
            await seat.wait_until_ready()
            for other in KINDS if takes_a_turn else ():  # Or each would take a start of its own.
                if not self._keep(home, other) and (key, other) not in self._jobs:
                    self._start(key, other, home, takes_a_turn=False)
            await asyncio.sleep(0)  # They take their seats before this one can leave.
            for _ in range(_MAX_READS):
                job.is_outdated = False
                listing = await _read(seat, kind)
                if not job.is_outdated:
                    break
            self._note(seat.shared, kind, home, listing)
        del self._jobs[key, kind]
        return listing

    def _note(self, hub: SharedProcess, kind: ListKind, home: SharedKey, listing: Listing) -> None:
        kept = self._keep(home, kind)
        before = self._live.get(hub, {}).get(kind) or kept
        if is_same := bool(before and before.items == listing.items):
            assert before
            listing.items = before.items
            if listing.allowed == before.allowed:
                listing.derived = before.derived
        self._live.setdefault(hub, {})[kind] = listing
        # What one client has had a process do must not show in another's list.
        if is_kept := hub.key == home or not hub.router.is_touched:
            self._kept[home, kind] = listing
            if not kept or kept.items != listing.items or kept.source != listing.source:
                self._tables.put_listing(home.server, home.agent, kind.key, KeptList(listing.items, listing.source))
        if not is_same:
            self._watchers.tell(
                ListsChanged([home.server], home.agent if is_kept else hub.key.agent, [kind.capability])
            )

    def drop_changed(self, key: SharedKey, capability: str) -> None:
        """Drop the lists that a shared process says have changed."""
        hub = self._hubs.running(key)
        for kind in (kind for kind in KINDS if kind.capability == capability):
            if job := self._jobs.get((key, kind)):
                job.is_outdated = True
            if hub and hub.is_wanted and kind in self._live.get(hub, ()):
                del self._live[hub][kind]
                if hub.key.token is None and hub.key == self.home(hub.key.server, hub.key.agent):
                    self._drop_kept(hub.key, kind)
                self._watchers.tell(ListsChanged([key.server], key.agent, [capability]))

    @contextlib.asynccontextmanager
    async def _turn(self) -> AsyncIterator[None]:
        await self._turns.acquire()
        with contextlib.ExitStack() as turn:
            turn.callback(self._turns.release)
            turn.callback(asyncio.get_running_loop().call_later(_TURN_SEC, turn.close).cancel)
            yield


async def _read(seat: SharedClient, kind: ListKind) -> Listing:
    process = seat.shared.process
    guard = seat.shared.guard
    items = await read_list(seat, kind)
    allowed = frozenset[str]()
    if guard and kind is TOOLS:
        guard.end_list()  # Its last page may have named a next one that was not followed.
        allowed = frozenset(tool["name"] for tool in items if guard.allows(tool))
    if process is None:
        return Listing(items, None, clock.now())
    return Listing(items, process.version.source, clock.now(), process.id, allowed)


def _settled(found: Found) -> Found:
    if (job := found.job) is None:
        return found
    if not job.task.done():
        return Found(found.listing, None if found.listing else StillListingError())
    if job.task.cancelled():
        return Found(error=StoppedError("The server was changed while it was being listed.", "Ask again."))
    return Found(found.listing, as_boxd_error(error)) if (error := job.task.exception()) else Found(job.task.result())
