"""The lists that have been read from servers.

A *live* list is that of one running process. It is only in memory, and counts for as long as that process runs.

A *kept* list stands in for a server that is stopped, and is in the database too. An agent has kept lists of its own if
it has keys for the server or has run it with a kept HOME. All others share those of a process that no agent has used.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

from boxd.catalog.kinds import ListKind
from boxd.catalog.watchers import CatalogWatchers, ListsChanged
from boxd.registry.agents import Agents
from boxd.relay.shared_process import SharedKey, SharedProcess
from boxd.store.catalog import CatalogTables, Items, KeptList


class ListKey(NamedTuple):
    """Names one list of one shared process, which need not be running."""

    shared_key: SharedKey
    kind: ListKind


@dataclass(frozen=True, eq=False)
class ListContents:
    """What a list has in it.

    A list that is read again and has not changed keeps the same object, so what is computed from it can be cached.
    """

    items: Items
    # The tools that its process may offer, whatever has been pinned since.
    allowed: frozenset[str] = frozenset()


@dataclass(frozen=True, eq=False)
class Listing:
    """One of a server's lists, with where and when it was read."""

    contents: ListContents
    # The digest of the source that its process was started from.
    source: str | None
    # A list that comes from the database has no process, and counts as very old.
    process_id: str | None = None
    fetched_at: float = -math.inf

    @property
    def items(self) -> Items:
        return self.contents.items


class ListCache:
    """Holds the live and the kept lists. It never asks a process for one."""

    def __init__(self, agents: Agents, tables: CatalogTables, watchers: CatalogWatchers) -> None:
        self._agents = agents
        self._tables = tables
        self._watchers = watchers
        # What has been looked up in the database so far. None records that it has no such list.
        self._kept: dict[ListKey, Listing | None] = {}
        self._live: WeakKeyDictionary[SharedProcess, dict[ListKind, Listing]] = WeakKeyDictionary()

    def kept_key(self, server: str, agent: str | None) -> SharedKey:
        """The key of the shared process whose lists are kept for that agent. Raises if the agent lacks the server.

        Until an agent has run a server, its HOME holds nothing that could change a list, so it shares the others'.
        """
        if agent and (self._agents.binding(agent, server).has_keys or self._tables.has_home(server, agent)):
            return SharedKey(server, agent, token=None)
        return SharedKey(server, agent=None, token=None)

    def kept_keys(self, server: str) -> list[SharedKey]:
        """Every key under which a list of that server may be kept."""
        agents = self._tables.listed_agents(server)
        agents.update(key.agent for key, _ in self._kept if key.server == server)
        return [SharedKey(server, agent, token=None) for agent in agents]

    def kept(self, kept_key: SharedKey, kind: ListKind) -> Listing | None:
        """The list that is kept under that key, if there is one."""
        key = ListKey(kept_key, kind)
        if key not in self._kept:
            stored = self._tables.listing(kept_key.server, kept_key.agent, kind.key)
            self._kept[key] = Listing(ListContents(stored.items), stored.source) if stored else None
        return self._kept[key]

    def live(self, shared: SharedProcess, kind: ListKind) -> Listing | None:
        """The list of the process that runs there now. One from a process that it has replaced does not count."""
        listing = self._last_read_from(shared, kind)
        if listing and shared.process and listing.process_id == shared.process.id:
            return listing
        return None

    def add(self, shared: SharedProcess, kind: ListKind, listing: Listing, kept_key: SharedKey) -> Listing:
        """Take in a list that has just been read, and tell the watchers if it has changed. Gives it as it is cached."""
        previous = self._last_read_from(shared, kind) or self.kept(kept_key, kind)
        has_changed = previous is None or previous.items != listing.items
        if previous and not has_changed:
            listing = _sharing_contents(listing, previous)
        self._live.setdefault(shared, {})[kind] = listing

        # What one client has had a process do must not show in another's list.
        may_be_kept = shared.key == kept_key or not shared.router.has_served_more_than_lists
        if may_be_kept:
            self._keep(kept_key, kind, listing)

        if has_changed:
            agent = kept_key.agent if may_be_kept else shared.key.agent
            self._watchers.tell(ListsChanged([kept_key.server], agent, [kind.capability]))
        return listing

    def drop_kept(self, kept_key: SharedKey, kind: ListKind) -> None:
        self._kept[ListKey(kept_key, kind)] = None
        self._tables.drop_listing(kept_key.server, kept_key.agent, kind.key)

    def drop_live(self, shared: SharedProcess, kind: ListKind) -> bool:
        """Drop what was last read from a shared process, and tell whether there was anything."""
        return self._live.get(shared, {}).pop(kind, None) is not None

    def drop_all(self, servers: Collection[str], agent: str | None) -> None:
        """Drop these servers' live and kept lists, for one agent or for all."""
        for key in list(self._kept):
            if key.shared_key.is_for(servers, agent):
                del self._kept[key]
        for shared in list(self._live):
            if shared.key.is_for(servers, agent):
                del self._live[shared]
        for server in servers:
            self._tables.drop_listings(server, agent)

    def _last_read_from(self, shared: SharedProcess, kind: ListKind) -> Listing | None:
        return self._live.get(shared, {}).get(kind)

    def _keep(self, kept_key: SharedKey, kind: ListKind, listing: Listing) -> None:
        previous = self.kept(kept_key, kind)
        self._kept[ListKey(kept_key, kind)] = listing

        is_stored = previous and previous.items == listing.items and previous.source == listing.source
        if not is_stored:
            self._tables.put_listing(kept_key.server, kept_key.agent, kind.key, KeptList(listing.items, listing.source))


def _sharing_contents(listing: Listing, previous: Listing) -> Listing:
    """Make a list share what it can with an earlier one that has equal items."""
    if listing.contents.allowed == previous.contents.allowed:
        return replace(listing, contents=previous.contents)
    return replace(listing, contents=ListContents(previous.items, listing.contents.allowed))
