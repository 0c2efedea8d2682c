"""Gets each server's lists for a caller, and drops them when they may have changed.

This module decides which list a caller gets: the live one if the caller's process runs, and otherwise the kept one.
`list_cache` holds the lists, `list_fetcher` gets those that are missing or old, and `list_waiting` says how long a
request waits for that.
"""

import asyncio
import contextlib
import math
from collections.abc import Callable, Collection, Container, Mapping

from boxd import clock
from boxd.catalog.contents import ListContents
from boxd.catalog.kinds import CAPABILITIES, KEPT_KINDS, KINDS, TOOLS, ListKind
from boxd.catalog.list_cache import ListCache, Listing, ListKey
from boxd.catalog.list_fetcher import ListFetcher
from boxd.catalog.list_waiting import ListLookup, ListResult, wait_for_fetches
from boxd.catalog.pacing import Pace
from boxd.catalog.watchers import CatalogWatchers, ListsChanged
from boxd.errors import BoxdError, NotFoundError, StoppedError
from boxd.model.config import Config
from boxd.registry.agents import Caller
from boxd.registry.changes import ToolDefinition
from boxd.registry.pins import Pins, canonical
from boxd.registry.servers import Servers
from boxd.registry.source_digests import SourceDigests
from boxd.relay.connector import Connector
from boxd.relay.shared_process import SharedKey, SharedProcess
from boxd.relay.shared_processes import SharedProcesses, key_for

# Comparing more tools with the pins would hold the event loop, so a longer list is read again instead.
_MAX_TOOLS_COMPARED = 500
_SOURCE_EDITED = StoppedError("Its source was edited.", "Use it again for a new process.")


class Listings:
    """The servers' lists as the servers give them, with their disabled and their held tools."""

    def __init__(
        self,
        *,
        config: Callable[[], Config],
        servers: Servers,
        pins: Pins,
        sources: SourceDigests,
        connector: Connector,
        shared: SharedProcesses,
        cache: ListCache,
        fetcher: ListFetcher,
        watchers: CatalogWatchers,
    ) -> None:
        self._config = config
        self._servers = servers
        self._pins = pins
        self._sources = sources
        self._connector = connector
        self._shared = shared
        self._cache = cache
        self._fetcher = fetcher
        self._watchers = watchers
        self.instruction_pins = cache.instruction_pins
        # The digest of each server's source when it was last looked at.
        self._last_sources: dict[str, str] = {}

    async def gather(
        self, servers: list[str], caller: Caller, kind: ListKind, wait: float | None, longest_sec: float = math.inf
    ) -> dict[str, ListResult]:
        """Get one list of each of several servers. A server that fails or is slow has an error in its result.

        With `wait`, it waits for at most that many seconds. Without, it waits for as long as servers keep answering,
        and for the first in any case, but not for a server that was asked more than `longest_sec` ago.
        """
        await self.follow_sources(servers, caller)
        pace = Pace()
        lookups = {}
        for server in servers:
            await pace.step()
            lookups[server] = self._look_up(server, caller, kind)

        patience_sec = self._config().limits.list_wait_sec
        await wait_for_fetches(lookups.values(), fixed_sec=wait, patience_sec=patience_sec, longest_sec=longest_sec)
        return {server: lookup.result() for server, lookup in lookups.items()}

    async def fetch(self, server: str, caller: Caller, kind: ListKind) -> Listing:
        """Get one server's list, however long that takes, or raise why there is none.

        If the caller's process runs, this waits for that process's own list. Once there is one, it is given at once,
        even if it is due to be read again.
        """
        lookup = self._look_up(server, caller, kind)
        if lookup.fetch and not self._has_live_list(server, caller, kind):
            # Awaiting the task itself would pass a cancellation on to it, and others may be waiting for it too.
            await asyncio.wait([lookup.fetch.task])

        result = lookup.result()
        if result.listing is None:
            assert result.error
            raise result.error
        return result.listing

    def cached(self, server: str, caller: Caller, kind: ListKind) -> Listing | None:
        """The list that is kept for the caller, if there is one. Nothing is started or asked."""
        return self._cache.kept(self._cache.kept_key(server, caller.agent), kind)

    def cached_if_stopped(self, server: str, caller: Caller, kind: ListKind) -> Listing | None:
        """Like `cached`, but None if the caller has a process that runs, since that could be asked instead."""
        if self._running_for(server, caller):
            return None
        return self.cached(server, caller, kind)

    async def follow_sources(self, servers: list[str], caller: Caller) -> None:
        """Look for edits of these servers' sources, and drop what the caller would be given from before an edit."""
        sources = await self._sources.digests(servers)
        pace = Pace()
        for server, source in sources.items():
            await pace.step()
            # The server may have been removed meanwhile.
            with contextlib.suppress(NotFoundError):
                self._stop_process_of_another_source(server, caller, source)
                self._drop_lists_of_another_source(server, caller, source)
                self._forget_failures_of_another_source(server, source)

    def drop(self, servers: Collection[str], agent: str | None) -> None:
        """Drop these servers' lists, for one agent or for all. Whoever waits for one gets an error."""
        self._fetcher.cancel(servers, agent)
        self.outdate(servers, agent)

    def outdate(self, servers: Collection[str], agent: str | None) -> None:
        """Like `drop`, but whoever waits for a list gets a new one, and no error."""
        self._fetcher.outdate(servers, agent)
        self._fetcher.forget_failures(servers, agent)
        self._cache.drop_all(servers, agent)
        self._watchers.tell(ListsChanged(servers, agent, CAPABILITIES))

    def drop_for_agents(self, affected: Mapping[str, Container[str]]) -> None:
        """Drop each of these agents' own lists of those servers. It tells no client, so call `announce` afterwards."""
        self._fetcher.cancel_for_agents(affected)
        self._cache.drop_for_agents(affected)

    def announce(self, servers: Collection[str], agents: Collection[str]) -> None:
        """Tell the clients that are offered other things since an edit of these servers and agents."""
        self._watchers.announce(servers, agents)

    def drop_changed(self, key: SharedKey, capability: str) -> None:
        """Drop the lists that a shared process says have changed."""
        shared = self._shared.running(key)
        for kind in KINDS:
            if kind.capability != capability:
                continue
            self._fetcher.outdate_list(ListKey(key, kind))

            # A process that runs only for its lists is about to stop. If a server announced a change at every start,
            # dropping those lists would have the watchers start it again and again.
            if shared is None or not shared.is_wanted:
                continue
            if self._cache.drop_live(shared, kind):
                if key.token is None and key == self._cache.kept_key(key.server, key.agent):
                    self._cache.drop_kept(key, kind)
                self._watchers.tell(ListsChanged([key.server], key.agent, [capability]))

    def drop_contradicted(self, server: str, definitions: Collection[ToolDefinition]) -> None:
        """Act on tool definitions that have just been accepted or held back, perhaps from another client's process.

        A kept list of tools is out of date if it lacks one of those, or has one that is neither pinned nor held.
        """
        known = self._pinned_or_held(server)
        texts_by_list: dict[ListContents, set[str]] = {}
        for kept_key in self._cache.kept_keys(server):
            kept = self._cache.kept(kept_key, TOOLS)
            if kept is None:
                continue
            tools = kept.contents
            expected = {definition.text for definition in definitions if definition.agent in (None, kept_key.agent)}
            if len(tools.identities) > _MAX_TOOLS_COMPARED:
                is_only_about_other_agents = definitions and not expected
                if not is_only_about_other_agents:
                    self._cache.drop_kept(kept_key, TOOLS)
                continue
            if tools not in texts_by_list:
                texts_by_list[tools] = {canonical(tools.item(name) or {}) for name in tools.identities}
            listed = texts_by_list[tools]
            if not expected.issubset(listed) or not listed.issubset(known):
                self._cache.drop_kept(kept_key, TOOLS)

    async def close(self) -> None:
        """Cancel the fetches that are running."""
        await self._fetcher.close()

    def _look_up(self, server: str, caller: Caller, kind: ListKind) -> ListLookup:
        """Find the caller's list in the cache, and have it fetched if it is missing or old."""
        try:
            spec = self._connector.admit(server, caller).spec
            kept_key = self._cache.kept_key(server, caller.agent)
        except BoxdError as error:
            return ListLookup(refusal=error)

        shared = self._running_for(server, caller)
        if shared:
            return self._look_up_running(shared, kept_key, kind)

        kept = self._cache.kept(kept_key, kind)
        # A stopped server is not started just because its list is old. Asking a remote server starts nothing.
        if kept and (not spec.url or self._is_fresh(kept)):
            return ListLookup(kept)
        return ListLookup(kept, self._fetcher.from_stopped(kept_key, kind, caller), agent=caller.agent)

    def _look_up_running(self, shared: SharedProcess, kept_key: SharedKey, kind: ListKind) -> ListLookup:
        live = self._cache.live(shared, kind)
        if live and self._is_fresh(live):
            return ListLookup(live)

        # A failure may be that of an earlier process, so one that has given no list yet is asked in any case.
        fetch = self._fetcher.from_running(ListKey(shared.key, kind), kept_key, retry_at_once=live is None)
        return ListLookup(live or self._cache.kept(kept_key, kind), fetch)

    def _is_fresh(self, listing: Listing) -> bool:
        return clock.now() < listing.fetched_at + self._config().limits.list_cache_sec

    def _running_for(self, server: str, caller: Caller) -> SharedProcess | None:
        """The shared process that the caller's requests go to, if it runs."""
        return self._shared.running(key_for(server, self._servers.get(server), caller))

    def _has_live_list(self, server: str, caller: Caller, kind: ListKind) -> bool:
        shared = self._running_for(server, caller)
        return shared is not None and self._cache.live(shared, kind) is not None

    def _pinned_or_held(self, server: str) -> set[str]:
        """The canonical texts of all the definitions that the server is known to offer."""
        pins = self._pins.for_server(server)
        if pins is None:
            return set()
        return pins.accepted | {definition.text for definition in pins.held()}

    def _stop_process_of_another_source(self, server: str, caller: Caller, source: str) -> None:
        shared = self._running_for(server, caller)
        if shared is None or shared.process is None:
            return
        is_from_before_an_edit = shared.process.version.source not in (None, source)
        if is_from_before_an_edit and not shared.is_busy:
            shared.process.stop(_SOURCE_EDITED)

    def _drop_lists_of_another_source(self, server: str, caller: Caller, source: str) -> None:
        kept_key = self._cache.kept_key(server, caller.agent)
        for kind in KEPT_KINDS:
            kept = self._cache.kept(kept_key, kind)
            if kept and kept.source != source:
                self._cache.drop_kept(kept_key, kind)

    def _forget_failures_of_another_source(self, server: str, source: str) -> None:
        """An edit may have mended a server that failed, so it is tried again at once."""
        last_source = self._last_sources.get(server, source)
        self._last_sources[server] = source
        if source != last_source:
            self._fetcher.forget_failures([server], agent=None)
