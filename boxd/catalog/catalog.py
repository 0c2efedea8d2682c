"""What a caller is offered across its servers: which of their items, under which names, and what is held back."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from weakref import WeakKeyDictionary

from boxd.catalog.apps import is_visible_to, page_of
from boxd.catalog.kinds import PROMPTS, TOOLS, ListKind
from boxd.catalog.list_cache import ListContents, Listing
from boxd.catalog.list_waiting import ListResult
from boxd.catalog.listings import Listings
from boxd.catalog.names import CatalogNames, NameOwner, could_name, plain_name
from boxd.catalog.watchers import CatalogWatchers, ListsChanged
from boxd.errors import BoxdError, NotFoundError
from boxd.protocol.messages import Message
from boxd.protocol.tool_filters import requires_tasks, sort_tools
from boxd.registry.agents import Agents, Caller
from boxd.registry.pins import Pins
from boxd.registry.servers import Servers
from boxd.store.catalog import CatalogTables

_MAX_QUOTED_CHARS = 200


@dataclass(frozen=True)
class Selection:
    """A caller, and the servers that its request narrows the choice to."""

    caller: Caller
    # None for all of the caller's servers.
    only: frozenset[str] | None = None


@dataclass(frozen=True)
class CatalogEntry:
    """One tool, prompt, resource or template in the catalog."""

    # Its name in the catalog. For a resource or a template, that is the URI which the server gave.
    name: str
    server: str
    trusted: bool
    # As the server gave it, with its own name.
    definition: Message


@dataclass(eq=False)
class Offer:
    """One server's part of one of the catalog's lists. Offers are cached, so callers must not change them."""

    # By their names in the catalog.
    entries: dict[str, CatalogEntry] = field(default_factory=dict)
    # The tools that only the pages of MCP Apps may call, and that a model must not be offered.
    for_apps: dict[str, CatalogEntry] = field(default_factory=dict)
    # The URIs of the pages that its tools name.
    pages: set[str] = field(default_factory=set)
    # The server's own names for the tools that wait for approval, and for those that can only be run as tasks.
    held: list[str] = field(default_factory=list)
    need_tasks: list[str] = field(default_factory=list)
    # Why the server has given no list, or no new one.
    error: BoxdError | None = None
    # The cache of `rendering`: the entries as JSON, for each format that has been asked for.
    rendered: dict[str, str] = field(default_factory=dict)

    def has_any_of(self, names: set[str]) -> bool:
        """Whether it has an entry under one of these names."""
        return not (names.isdisjoint(self.entries) and names.isdisjoint(self.for_apps))


@dataclass(frozen=True)
class _CachedOffer:
    """An offer, which holds for as long as its server's pins have that revision."""

    offer: Offer
    # None for a server that has no pins.
    pins_revision: int | None


class Catalog:
    """Turns the servers' lists into offers, and finds what a name in those stands for."""

    def __init__(
        self,
        *,
        servers: Servers,
        agents: Agents,
        pins: Pins,
        listings: Listings,
        tables: CatalogTables,
        watchers: CatalogWatchers,
    ) -> None:
        self._servers = servers
        self._agents = agents
        self._pins = pins
        self._listings = listings
        self._watchers = watchers
        self._names = {kind: CatalogNames(tables, kind.key) for kind in (TOOLS, PROMPTS)}
        # An offer depends on its server's spec too. An edit of that drops the server's lists, and so their offers.
        self._offers: WeakKeyDictionary[ListContents, _CachedOffer] = WeakKeyDictionary()

    async def offers(self, selection: Selection, kind: ListKind, wait: float | None = None) -> dict[str, Offer]:
        """Get the offer of each selected server, starting those that have no list. `wait` is as in `Listings.gather`.

        Each of the servers is still saved and selected when this returns.
        """
        caller = selection.caller
        results = await self._listings.gather(self._selected(selection), caller, kind, wait)

        # The caller may have gained or lost a server during any wait.
        offers = {}
        for server in self._selected(selection):
            if server in results:
                offers[server] = self._offer_with_error(server, kind, results[server], caller)

        # A name is kept for good, so it must be on the disk before anyone sees it.
        # On a full disk that fails, which must not affect a caller who is offered no new name.
        names = self._names.get(kind)
        if names and names.unflushed and any(offer.has_any_of(names.unflushed) for offer in offers.values()):
            await names.flush()
            return {server: offers[server] for server in self._selected(selection) if server in offers}
        return offers

    def cached_offers(self, selection: Selection, kind: ListKind) -> dict[str, Offer]:
        """Like `offers`, but it starts nothing. A server that has no kept list has an empty offer."""
        offers = {}
        for server in self._selected(selection):
            offers[server] = self.cached_offer(server, selection.caller, kind) or Offer()
        return offers

    def cached_offer(self, server: str, caller: Caller, kind: ListKind) -> Offer | None:
        """One server's offer by its kept list, or None if it has none."""
        listing = self._listings.cached(server, caller, kind)
        return self.offer(server, kind, listing) if listing else None

    def offer(self, server: str, kind: ListKind, listing: Listing) -> Offer:
        """What is offered of one list of a saved server. It is worked out once for each list and state of the pins."""
        pins = self._pins.for_server(server)
        pins_revision = None if pins is None else pins.revision
        cached = self._offers.get(listing.contents)
        if cached and cached.pins_revision == pins_revision:
            return cached.offer

        if kind is TOOLS:
            offer = self._offer_tools(server, listing.contents)
        else:
            offer = Offer(self._make_entries(server, kind, listing.items))
        self._offers[listing.contents] = _CachedOffer(offer, pins_revision)
        return offer

    async def owner(self, selection: Selection, kind: ListKind, name: str) -> NameOwner:
        """Find what the name of a tool or a prompt stands for. Raises unless that is one of the selected servers'."""
        owner = self._names[kind].owner(name)
        if owner and owner.server in self._selected(selection):
            return owner

        # A caller can guess a name before it has been given, so the servers that might get it are listed first.
        candidates = Selection(selection.caller, frozenset(self.possible_owners(selection, kind, name)))
        offers = await self.offers(candidates, kind)
        for server, offer in offers.items():
            own_name = _find_own_name(name, server, offer)
            if own_name is not None:
                return NameOwner(server, own_name)

        for offer in offers.values():
            if offer.error:
                raise offer.error
        raise unknown_name_error(kind, name)

    def possible_owners(self, selection: Selection, kind: ListKind, name: str) -> list[str]:
        """The selected servers that a name might yet be given to. There are none once it has been given."""
        if self._names[kind].owner(name):
            return []
        return [server for server in self._selected(selection) if could_name(name, server)]

    def watch(self, selection: Selection, on_change: Callable[[str], None]) -> Callable[[], None]:
        """Have `on_change` called with each capability whose list may have changed. Gives the function to stop that."""
        # To lose a server is a change too, so this set only grows.
        ever_selected = set(self._selected(selection))

        def pass_on(change: ListsChanged) -> None:
            if change.agent not in (None, selection.caller.agent):
                return
            if not ever_selected.issuperset(change.servers):
                # The caller may have gained one of those servers. Its agent may also have been removed.
                with contextlib.suppress(NotFoundError):
                    ever_selected.update(self._selected(selection))
            if not ever_selected.isdisjoint(change.servers):
                for capability in change.capabilities:
                    on_change(capability)

        return self._watchers.add(pass_on)

    def _selected(self, selection: Selection) -> list[str]:
        """The enabled servers in a selection. A name in `only` that the caller lacks is passed over."""
        only = selection.only
        specs = self._agents.servers_of(selection.caller.agent)
        return [name for name, spec in specs.items() if spec.enabled and (only is None or name in only)]

    def _offer_with_error(self, server: str, kind: ListKind, result: ListResult, caller: Caller) -> Offer:
        offer = self.offer(server, kind, result.listing) if result.listing else Offer()
        if result.error is None:
            return offer
        return replace(offer, error=result.error.shown(with_log=caller.admin))

    def _offer_tools(self, server: str, contents: ListContents) -> Offer:
        is_enabled = self._servers.get(server).tool_filter()
        pins = self._pins.for_server(server)

        def is_accepted(tool: Message) -> bool:
            return pins is None or tool["name"] in contents.allowed or pins.accepts(tool)

        tools = sort_tools(contents.items, is_enabled, is_accepted)
        offer = Offer(
            held=[tool["name"] for tool in tools.held],
            need_tasks=[tool["name"] for tool in tools.shown if requires_tasks(tool)],
        )

        usable = [tool for tool in tools.shown if not requires_tasks(tool)]
        for name, entry in self._make_entries(server, TOOLS, usable).items():
            if is_visible_to("model", entry.definition):
                offer.entries[name] = entry
            elif is_visible_to("app", entry.definition):
                offer.for_apps[name] = entry
            page = page_of(entry.definition)
            if page:
                offer.pages.add(page)
        return offer

    def _make_entries(self, server: str, kind: ListKind, items: list[Message]) -> dict[str, CatalogEntry]:
        """Make an entry of each item. Tools and prompts are given names here, and resources keep their URIs."""
        trusted = self._servers.get(server).trusted
        own_names = [item[kind.identity] for item in items]
        given_names = self._names[kind].give(server, own_names) if kind in self._names else {}

        entries = {}
        for own_name, item in zip(own_names, items, strict=True):
            name = given_names.get(own_name, own_name)
            entries[name] = CatalogEntry(name, server, trusted, item)
        return entries


def unknown_name_error(kind: ListKind, name: str) -> NotFoundError:
    """The error for a tool or a prompt that the caller is not offered."""
    return NotFoundError(
        f"There is no {kind.key.removesuffix('s')} named {name[:_MAX_QUOTED_CHARS]!r}.",
        "Use a name from the list, with the same agent and servers. A disabled one is not there.",
    )


def _find_own_name(name: str, server: str, offer: Offer) -> str | None:
    entry = offer.entries.get(name) or offer.for_apps.get(name)
    if entry:
        return str(entry.definition["name"])

    # A tool that was never offered has been given no name, and its caller should still hear why it cannot be run.
    for own_name in offer.held + offer.need_tasks:
        if name == plain_name(server, own_name):
            return own_name
    return None
