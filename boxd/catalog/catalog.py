"""What a caller is offered across its servers: which of them, under which names, and what is held back."""

import asyncio
import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from boxd.catalog.apps import is_visible_to, page_of
from boxd.catalog.listings import Found, Listing, Listings
from boxd.catalog.names import CatalogNames, could_name, plain_name
from boxd.catalog.pages import KINDS, PROMPTS, TOOLS, ListKind
from boxd.catalog.watchers import CatalogWatchers, ListsChanged
from boxd.errors import BoxdError, ConflictError, NotFoundError
from boxd.model.server import ServerSpec
from boxd.protocol.messages import Message
from boxd.protocol.tool_filters import requires_tasks
from boxd.registry.agents import Agents, Caller
from boxd.registry.pins import Difference, Pins, digest
from boxd.registry.servers import Servers
from boxd.registry.source_digests import SourceDigests
from boxd.relay.connector import Connector
from boxd.relay.shared_processes import SharedProcesses
from boxd.store.catalog import CatalogTables
from boxd.telemetry.monitor import Monitor


@dataclass(frozen=True)
class Selection:
    """A caller, and the servers that its request narrows the choice to."""

    caller: Caller
    only: frozenset[str] | None = None


@dataclass(frozen=True)
class CatalogEntry:
    name: str
    server: str
    trusted: bool
    # As the server gave it, with its own name.
    definition: Message


@dataclass(eq=False)
class Offer:
    """One server's part of the catalog."""

    entries: dict[str, CatalogEntry] = field(default_factory=dict)
    # The tools that only the pages of MCP Apps may call, and that a model must not be offered.
    for_apps: dict[str, CatalogEntry] = field(default_factory=dict)
    # The URIs of the pages that its tools name.
    pages: set[str] = field(default_factory=set)
    # These two are by the server's own names.
    held: list[str] = field(default_factory=list)
    need_tasks: list[str] = field(default_factory=list)
    error: BoxdError | None = None
    # The entries as JSON, for each format that has been asked for.
    rendered: dict[str, str] = field(default_factory=dict)


class Catalog:
    def __init__(
        self,
        *,
        servers: Servers,
        agents: Agents,
        pins: Pins,
        sources: SourceDigests,
        connector: Connector,
        shared: SharedProcesses,
        listings: Listings,
        tables: CatalogTables,
        watchers: CatalogWatchers,
        monitor: Monitor,
    ) -> None:
        self.connector = connector
        self.listings = listings
        self.history = monitor.history
        self._servers = servers
        self._agents = agents
        self._pins = pins
        self._sources = sources
        self._shared = shared
        self._tables = tables
        self._watchers = watchers
        self._monitor = monitor
        self._names = {kind: CatalogNames(tables, kind.key) for kind in (TOOLS, PROMPTS)}

    def servers(self, scope: Selection) -> list[str]:
        """A request can only narrow the choice, so a name in it that the caller lacks is passed over."""
        specs = self._agents.servers_of(scope.caller.agent)
        return [name for name, spec in specs.items() if spec.enabled and (scope.only is None or name in scope.only)]

    async def offers(self, scope: Selection, kind: ListKind, wait: float | None = None) -> dict[str, Offer]:
        found = await self.listings.gather(self.servers(scope), scope.caller, kind, wait)
        # A name is kept for good, so it must be on the disk before anyone sees it. The choice of servers may change
        # during that wait, so the offers are put together again after it.
        self._put_together(scope, kind, found)
        await self._tables.flush_names()
        return self._put_together(scope, kind, found)

    def _put_together(self, scope: Selection, kind: ListKind, found: Mapping[str, Found]) -> dict[str, Offer]:
        offers = {}
        for server in filter(found.__contains__, self.servers(scope)):  # The choice may have changed meanwhile.
            listing, error = found[server].listing, found[server].error
            offer = self.offer(server, kind, listing) if listing else Offer()
            shown = error and error.shown(with_log=scope.caller.admin)
            offers[server] = replace(offer, error=shown) if error else offer
        return offers

    def offers_at_hand(self, scope: Selection, kind: ListKind) -> dict[str, Offer]:
        """Like `offers`, but it starts nothing."""
        kept = {server: self.listings.kept(server, scope.caller, kind) for server in self.servers(scope)}
        return {server: self.offer(server, kind, listing) if listing else Offer() for server, listing in kept.items()}

    def offer(self, server: str, kind: ListKind, listing: Listing) -> Offer:
        pins = self._pins.for_server(server)
        version = None if pins is None else pins.revision
        if (cached := listing.derived.get(Offer)) and cached[0] == version:
            offer: Offer = cached[1]
            return offer
        offer = self._offer_tools(server, listing) if kind is TOOLS else Offer(self._named(server, kind, listing.items))
        listing.derived[Offer] = version, offer
        return offer

    def _offer_tools(self, server: str, listing: Listing) -> Offer:
        is_enabled = self._servers.get(server).tool_filter() or bool
        pins = self._pins.for_server(server)
        offer = Offer()
        usable = []
        for tool in listing.items:
            if not is_enabled(tool["name"]):
                continue
            if pins is not None and tool["name"] not in listing.allowed and not pins.accepts(tool):
                offer.held.append(tool["name"])
            elif requires_tasks(tool):
                offer.need_tasks.append(tool["name"])
            else:
                usable.append(tool)
        for name, entry in self._named(server, TOOLS, usable).items():
            if is_visible_to("model", entry.definition):
                offer.entries[name] = entry
            elif is_visible_to("app", entry.definition):
                offer.for_apps[name] = entry
            if page := page_of(entry.definition):
                offer.pages.add(page)
        return offer

    def _named(self, server: str, kind: ListKind, items: list[Message]) -> dict[str, CatalogEntry]:
        trusted = self._servers.get(server).trusted
        owns = [item[kind.identity] for item in items]
        names = self._names[kind].give(server, owns) if kind in self._names else dict(zip(owns, owns, strict=True))
        entries = (CatalogEntry(names[own], server, trusted, item) for own, item in zip(owns, items, strict=True))
        return {entry.name: entry for entry in entries}

    def could_have(self, scope: Selection, kind: ListKind, name: str) -> list[str]:
        """For a name that has not been given yet, the servers that it might be given to."""
        return [] if self._names[kind].owner(name) else [each for each in self.servers(scope) if could_name(name, each)]

    async def owner(self, scope: Selection, kind: ListKind, name: str) -> tuple[str, str]:
        """The server that has a name of the catalog's, and its own name for it."""
        if (owner := self._names[kind].owner(name)) and owner[0] in self.servers(scope):
            return owner
        offers = await self.offers(Selection(scope.caller, frozenset(self.could_have(scope, kind, name))), kind)
        for server, offer in offers.items():
            if entry := offer.entries.get(name) or offer.for_apps.get(name):
                return server, entry.definition["name"]
            # A tool that was never offered has been given no name, and its caller should still hear why.
            for own in (*offer.held, *offer.need_tasks):
                if name == plain_name(server, own):
                    return server, own
        raise next((offer.error for offer in offers.values() if offer.error), unknown(kind, name))

    def watch(self, scope: Selection, on_change: Callable[[str], None]) -> Callable[[], None]:
        """`on_change` is given each capability whose list may have changed, until what this gives is called."""
        had = set(self.servers(scope))

        def hear(change: ListsChanged) -> None:
            if change.agent not in (None, scope.caller.agent):
                return
            # A server that the caller has lost counts too, so `had` only grows.
            if not had.issuperset(change.servers):
                with contextlib.suppress(NotFoundError):
                    had.update(self.servers(scope))
            if not had.isdisjoint(change.servers):
                for capability in change.capabilities:
                    on_change(capability)

        return self._watchers.add(hear)

    def spec_of(self, server: str) -> ServerSpec:
        return self._servers.get(server)

    async def discover(self, server: str, caller: Caller, *, cached: bool = False) -> dict[str, object]:
        """A server's lists as it gives them, less the disabled tools. Unless `cached`, they are read again."""
        spec = self.connector.admit(server, caller).spec
        await self.listings.follow_sources([server] if self._servers.is_saved(server) else [], caller)
        try:
            with self.connector.share(server, caller, lists_only=True) as seat:
                if not cached:
                    self.listings.outdate([server], caller.agent)
                    await seat.wait_until_ready()
                found = {kind: await self.listings.one(server, caller, kind) for kind in KINDS}
                pins = self._pins.for_server(server)
                if pins is not None and caller.admin and not cached:
                    pins.forget_held()
        except BoxdError as error:
            raise error.shown(with_log=caller.admin) from None
        held = self.offer(server, TOOLS, found[TOOLS]).held if self._servers.is_saved(server) else []
        lists = {kind: listing.items for kind, listing in found.items()}
        return discovery(spec, lists, held=held, for_an_admin=caller.admin)

    async def differences(self, server: str) -> list[Difference]:
        """What is held back, from any agent."""
        if self._servers.is_unsaved(server):
            raise ConflictError(f"The server {server!r} is not saved, so it is not in the catalog.", "Save it first.")
        self._servers.get(server)  # This raises if there is no such server.
        pins = self._pins.for_server(server)
        if pins is None:
            return []
        await self.listings.follow_sources([server], Caller())
        # A process may have said that its tools have changed, and not have been asked for them since.
        callers = [Caller(True, hub.key.token, hub.key.agent) for hub in self._shared.running_for(server)]
        await asyncio.gather(*(self.listings.gather([server], caller, TOOLS, None) for caller in callers))
        basis = self._pins.current_version(server)
        basis = replace(basis, source=(await self._sources.digests([server])).get(server))
        # What a client was refused is shown as it was, since a new process may not offer it.
        is_known = bool(pins.held()) and not pins.is_behind(basis)
        if not (callers or is_known or self.listings.kept(server, Caller(), TOOLS)):
            await self.listings.one(server, Caller(), TOOLS)
        return self.known_differences(server)

    def known_differences(self, server: str) -> list[Difference]:
        """Like `differences`, but it starts nothing."""
        pins = self._pins.for_server(server)
        return [] if pins is None else pins.differences()

    async def trust(self, server: str, shown: str | None) -> list[Difference]:
        """Accept the definitions that are held back. `shown` is the digest of those that the operator has seen."""
        if shown not in (None, digest(differences := await self.differences(server))):
            raise ConflictError("The tools have changed again since they were shown.", "Look at them once more.")
        pins = self._pins.for_server(server)
        if differences and pins is not None:
            await pins.approve()
            self._monitor.changed("tools_trusted", server=server, tools=", ".join(d.tool for d in differences))
            self._watchers.tell(ListsChanged([server], None, [TOOLS.capability]))
        return differences


def discovery(
    spec: ServerSpec, lists: Mapping[ListKind, list[Message]], *, held: list[str], for_an_admin: bool
) -> dict[str, object]:
    """A server's lists as the discover route gives them. Only an admin sees the held and the disabled definitions."""
    is_enabled = spec.tool_filter() or bool
    tools = lists[TOOLS]
    return {kind.key: items for kind, items in lists.items()} | {
        "tools": [tool for tool in tools if is_enabled(tool["name"]) and (for_an_admin or tool["name"] not in held)],
        "held": held,
        "disabled": [tool for tool in tools if for_an_admin and not is_enabled(tool["name"])],
    }


def unknown(kind: ListKind, name: str) -> NotFoundError:
    return NotFoundError(
        f"There is no {kind.key.removesuffix('s')} named {name[:200]!r}.",
        "Use a name from the list, with the same agent and servers. A disabled one is not there.",
    )
