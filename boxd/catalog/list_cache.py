"""The lists that have been read from servers.

A *live* list is that of one running process. It is only in memory, and counts for as long as that process runs.

A *kept* list stands in for a server that is stopped, and is in the database too. An agent has kept lists of its own if
it has keys for the server, if the server has logins, or if it has run it with a kept HOME. All others share those of
a process that no agent has used.
"""

import logging
import math
from collections.abc import Collection, Container, Mapping
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

from boxd.catalog.contents import DamagedListError, ListContents
from boxd.catalog.instructions import InstructionPins
from boxd.catalog.kinds import INSTRUCTIONS, KEPT_KINDS, TOOLS, ListKind
from boxd.catalog.watchers import CatalogWatchers, ListsChanged
from boxd.registry.agents import Agents
from boxd.relay.shared_process import SharedKey, SharedProcess
from boxd.store.catalog import CatalogTables, KeptList

logger = logging.getLogger("boxd")

# Most servers have no prompts, resources or instructions, and all those lists are this one.
_EMPTY = ListContents(TOOLS, "[]")


class ListKey(NamedTuple):
    """Names one list of one shared process, which need not be running."""

    shared_key: SharedKey
    kind: ListKind


class _ContentsKey(NamedTuple):
    """All that makes two lists the same."""

    server: str
    kind: ListKind
    text: str
    allowed: frozenset[str]


@dataclass(frozen=True, eq=False, slots=True)
class Listing:
    """One of a server's lists, with where and when it was read."""

    contents: ListContents
    # The digest of the source that its process was started from.
    source: str | None
    # A list that comes from the database has no process, and counts as very old.
    process_id: str | None = None
    fetched_at: float = -math.inf


class ListCache:
    """Holds the live and the kept lists. It never asks a process for one."""

    def __init__(self, agents: Agents, tables: CatalogTables, watchers: CatalogWatchers) -> None:
        self._agents = agents
        self._tables = tables
        self._watchers = watchers
        self.instruction_pins = InstructionPins(tables)
        # What has been read from the database or put there so far, by server.
        self._kept: dict[str, dict[ListKey, Listing]] = {}
        self._servers_by_agent = tables.servers_listed_by_agent()
        # Thousands of agents may each have a list of their own, and nearly all of those are equal.
        self._contents: WeakValueDictionary[_ContentsKey, ListContents] = WeakValueDictionary()
        self._live: WeakKeyDictionary[SharedProcess, dict[ListKind, Listing]] = WeakKeyDictionary()

    def kept_key(self, server: str, agent: str | None) -> SharedKey:
        """The key of the shared process whose lists are kept for that agent. Raises if the agent lacks the server.

        Until an agent has run a server, its HOME holds nothing that could change a list, so it shares the others'.
        """
        if agent and (self._agents.has_own_access(agent, server) or self._tables.has_home(server, agent)):
            return SharedKey(server, agent, token=None)
        return SharedKey(server, agent=None, token=None)

    def start_limit(self, agent: str | None) -> int | None:
        """How many servers may run at once for an agent's lists, if it has a limit of its own."""
        return None if agent is None else self._agents.limits_of(agent).max_processes

    def kept_keys(self, server: str) -> list[SharedKey]:
        """Every key under which a list of that server may be kept."""
        return [SharedKey(server, agent, token=None) for agent in self._tables.listed_agents(server)]

    def contents(self, server: str, kind: ListKind, text: str, allowed: frozenset[str] = frozenset()) -> ListContents:
        """The one object for all of a server's lists that have this text."""
        if text == _EMPTY.text:
            return _EMPTY
        key = _ContentsKey(server, kind, text, allowed)
        return self._contents.get(key) or self._contents.setdefault(key, ListContents(kind, text, allowed))

    def kept(self, kept_key: SharedKey, kind: ListKind) -> Listing | None:
        """The list that is kept under that key, if there is one. One that is damaged is dropped."""
        key = ListKey(kept_key, kind)
        listing = self._kept.get(kept_key.server, {}).get(key)
        if listing:
            return listing

        stored = self._tables.listing(kept_key.server, kept_key.agent, kind.key)
        if stored is None:
            return None
        try:
            listing = Listing(self.contents(kept_key.server, kind, stored.text), stored.source)
        except DamagedListError:
            logger.warning("The cached %s of %s were damaged, and will be read again.", kind.key, kept_key.server)
            self.drop_kept(kept_key, kind)
            return None
        self._kept.setdefault(kept_key.server, {})[key] = listing
        return listing

    def live(self, shared: SharedProcess, kind: ListKind) -> Listing | None:
        """The list of the process that runs there now. One from a process that it has replaced does not count."""
        listing = self._last_read_from(shared, kind)
        if listing and shared.process and listing.process_id == shared.process.id:
            return listing
        return None

    def add(self, shared: SharedProcess, kind: ListKind, listing: Listing, kept_key: SharedKey) -> None:
        """Take in a list that has just been read, and tell the watchers if it has changed."""
        previous = self._last_read_from(shared, kind) or self.kept(kept_key, kind)
        has_changed = previous is None or previous.contents.text != listing.contents.text
        self._live.setdefault(shared, {})[kind] = listing

        # What one client has had a process do must not show in another's list.
        may_be_kept = shared.key == kept_key or not shared.router.has_served_more_than_lists
        if shared.key.agent != kept_key.agent and shared.is_barred_from_asking and self.kept(kept_key, kind):
            # Its list may lack the tools that ask questions, which other agents can use.
            may_be_kept = False
        if may_be_kept:
            self._keep(kept_key, kind, listing)

        # MCP has no notification for instructions.
        if has_changed and kind is not INSTRUCTIONS:
            agent = kept_key.agent if may_be_kept else shared.key.agent
            self._watchers.tell(ListsChanged([kept_key.server], agent, [kind.capability]))

    def drop_kept(self, kept_key: SharedKey, kind: ListKind) -> None:
        self._kept.get(kept_key.server, {}).pop(ListKey(kept_key, kind), None)
        self._tables.drop_listing(kept_key.server, kept_key.agent, kind.key)

    def drop_live(self, shared: SharedProcess, kind: ListKind) -> bool:
        """Drop what was last read from a shared process, and tell whether there was anything."""
        return self._live.get(shared, {}).pop(kind, None) is not None

    def drop_all(self, servers: Collection[str], agent: str | None) -> None:
        """Drop these servers' live and kept lists, for one agent or for all."""
        if agent is not None:
            self.drop_for_agents({agent: servers})
            return
        for shared in list(self._live):
            if shared.key.server in servers:
                del self._live[shared]
        for server in servers:
            self._kept.pop(server, None)
            self._tables.drop_listings(server, None)

    def drop_for_agents(self, affected: Mapping[str, Container[str]]) -> None:
        """Drop each of these agents' own lists of those servers."""
        for shared in list(self._live):
            if shared.key.agent and shared.key.server in affected.get(shared.key.agent, ()):
                del self._live[shared]

        for agent, servers in affected.items():
            listed = self._servers_by_agent.pop(agent, set())
            for server in [server for server in listed if server in servers]:
                listed.remove(server)
                for kind in KEPT_KINDS:
                    self.drop_kept(SharedKey(server, agent, token=None), kind)
            if listed:
                self._servers_by_agent[agent] = listed

    def _last_read_from(self, shared: SharedProcess, kind: ListKind) -> Listing | None:
        return self._live.get(shared, {}).get(kind)

    def _keep(self, kept_key: SharedKey, kind: ListKind, listing: Listing) -> None:
        self._kept.setdefault(kept_key.server, {})[ListKey(kept_key, kind)] = listing
        if kept_key.agent:
            self._servers_by_agent.setdefault(kept_key.agent, set()).add(kept_key.server)

        kept = KeptList(listing.contents.text, listing.source)
        if kept != self._tables.listing(kept_key.server, kept_key.agent, kind.key):
            self._tables.put_listing(kept_key.server, kept_key.agent, kind.key, kept)
