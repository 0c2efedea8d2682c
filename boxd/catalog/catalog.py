"""What a caller is offered across its servers: which of their items, under which names, and what is held back."""

import asyncio
import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from weakref import WeakKeyDictionary

from boxd.catalog.apps import is_visible_to, page_of
from boxd.catalog.contents import ListContents
from boxd.catalog.entry_texts import EntryTexts
from boxd.catalog.instructions import join_instructions
from boxd.catalog.kinds import INSTRUCTIONS, PROMPTS, TOOLS, ListKind
from boxd.catalog.list_cache import Listing
from boxd.catalog.list_waiting import ListResult
from boxd.catalog.listings import Listings
from boxd.catalog.names import CatalogNames, NameOwner, could_name, plain_name
from boxd.catalog.offers import Offer
from boxd.catalog.pacing import Pace
from boxd.catalog.switch_notices import switch_notices
from boxd.catalog.watchers import CatalogWatchers, Watcher
from boxd.diagnostics import Notice
from boxd.errors import NotFoundError
from boxd.model.server import ServerSpec
from boxd.protocol.messages import Message
from boxd.protocol.tool_filters import requires_tasks
from boxd.registry.agents import Agents, Caller
from boxd.registry.pins import Pins
from boxd.registry.servers import Servers
from boxd.store.catalog import CatalogTables

# A handshake waits no longer for a server's first start. The Python SDK gives up on `server/discover` after 10 s.
_INSTRUCTIONS_WAIT_SEC = 8
# More servers than this could not start in that time, so a handshake that lacks more starts none.
_MAX_STARTS_FOR_A_HANDSHAKE = 20
_MAX_QUOTED_CHARS = 200


@dataclass(frozen=True)
class Selection:
    """A caller, and the servers that its request narrows the choice to."""

    caller: Caller
    # None for all of the caller's servers.
    only: frozenset[str] | None = None


@dataclass(slots=True)
class _CachedOffer:
    """The offer of one list, which holds for as long as its server has that spec, and its pins have that revision."""

    offer: Offer | None = None
    spec: ServerSpec | None = None
    # None for a server that has no pins.
    pins_revision: int | None = None
    # Held while the offer is being worked out, so that those who ask together do the work once.
    making: asyncio.Lock = field(default_factory=asyncio.Lock)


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
        self.texts = EntryTexts()
        # These lack their `contents`, since a value that refers to its key would keep that alive.
        self._offers: WeakKeyDictionary[ListContents, _CachedOffer] = WeakKeyDictionary()

    async def offers(self, selection: Selection, kind: ListKind, wait: float | None = None) -> dict[str, Offer]:
        """Get the offer of each selected server, starting those that have no list. `wait` is as in `Listings.gather`.

        Each of the servers is still saved and selected when this returns.
        """
        caller = selection.caller
        results = await self._listings.gather(self._selected(selection), caller, kind, wait)

        pace = Pace()
        offers = {}
        for server, result in results.items():
            await pace.step()
            # The caller may lose a server during any wait.
            with contextlib.suppress(NotFoundError):
                offers[server] = await self._offer_with_error(server, kind, result, caller, pace)

        # A name is kept for good, so it must be on the disk before anyone sees it.
        # On a full disk that fails, which must not affect a caller who is offered no new name.
        names = self._names.get(kind)
        if names and names.unflushed and any(offer.has_any_of(names.unflushed) for offer in offers.values()):
            await names.flush()
        return {server: offers[server] for server in self._selected(selection) if server in offers}

    async def cached_offers(self, selection: Selection, kind: ListKind) -> dict[str, Offer]:
        """Like `offers`, but it starts nothing. A server that has no kept list has an empty offer."""
        pace = Pace()
        offers = {}
        for server in self._selected(selection):
            await pace.step()
            with contextlib.suppress(NotFoundError):
                offers[server] = await self.cached_offer(server, selection.caller, kind) or Offer(server)
        return offers

    async def cached_offer(self, server: str, caller: Caller, kind: ListKind) -> Offer | None:
        """One server's offer by its kept list, or None if it has none."""
        listing = self._listings.cached(server, caller, kind)
        return self._narrowed(await self.offer(server, kind, listing), kind, caller) if listing else None

    async def offer(self, server: str, kind: ListKind, listing: Listing, pace: Pace | None = None) -> Offer:
        """What is offered of one list of a saved server, before an agent's binding narrows that.

        It is worked out once for each list, spec and state of the pins.
        """
        contents = listing.contents
        if contents.is_empty:
            return Offer(server, self._servers.get(server).trusted, contents)

        cached = self._offers.get(contents) or self._offers.setdefault(contents, _CachedOffer())
        while cached.offer is None or not self._is_current(server, cached):
            async with cached.making:
                if not self._is_current(server, cached):
                    spec = self._servers.get(server)
                    pins_revision = self._pins_revision(server)
                    cached.offer = await self._make_offer(server, kind, contents, pace or Pace())
                    cached.spec = spec
                    cached.pins_revision = pins_revision
        return replace(cached.offer, contents=contents)

    def tool_filter(self, server: str, caller: Caller) -> Callable[[str], bool] | None:
        """Tells by their own names which tools the caller has. None unless its binding narrows the server's."""
        if caller.agent is None:
            return None
        binding = self._agents.binding(caller.agent, server)
        return binding.tool_filter(self._servers.get(server)) if binding.has_switches else None

    async def mistaken_switches(self, caller: Caller, offers: Mapping[str, Offer]) -> list[Notice]:
        """The warnings about switches that match none of a server's tools. Only an admin can mend those."""
        if not caller.admin:
            return []
        pace = Pace()
        notices = []
        for server, offer in offers.items():
            await pace.step()
            # The caller may lose a server during any wait.
            with contextlib.suppress(NotFoundError):
                if offer.contents:
                    notices += await switch_notices(server, offer.contents, self._servers.get(server), pace)
                if offer.contents and caller.agent:
                    binding = self._agents.binding(caller.agent, server)
                    notices += await switch_notices(server, offer.contents, binding, pace)
        return notices

    async def instructions(self, selection: Selection) -> str | None:
        """The instructions of the selected servers as one text. If a few have not been read, those are started."""
        servers = await self._servers_to_ask_for_instructions(selection)
        results = await self._listings.gather(servers, selection.caller, INSTRUCTIONS, None, _INSTRUCTIONS_WAIT_SEC)

        pace = Pace()
        texts = {}
        for server, result in results.items():
            for text in result.listing.contents.identities if result.listing else ():
                await pace.step()
                if self._is_selected(selection, server) and self._accepts_instructions(server, text):
                    texts[server] = text
        return join_instructions(texts)

    async def owner(self, selection: Selection, kind: ListKind, name: str) -> NameOwner:
        """Find what the name of a tool or a prompt stands for. Raises unless that is one of the selected servers'."""
        owner = self._names[kind].owner(name)
        if owner and self._is_selected(selection, owner.server):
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
        return self._watchers.add(Watcher(self._agents, selection.caller.agent, selection.only, on_change))

    def _selected(self, selection: Selection) -> list[str]:
        """The enabled servers in a selection. A name in `only` that the caller lacks is passed over."""
        if selection.only is not None:
            return [name for name in sorted(selection.only) if self._is_selected(selection, name)]
        return [name for name, spec in self._agents.servers_of(selection.caller.agent).items() if spec.enabled]

    def _is_selected(self, selection: Selection, server: str) -> bool:
        agent = selection.caller.agent
        if agent is not None and self._agents.get(agent).binding_for(server) is None:
            return False
        spec = self._servers.saved_spec(server)
        return spec is not None and spec.enabled and (selection.only is None or server in selection.only)

    async def _servers_to_ask_for_instructions(self, selection: Selection) -> list[str]:
        """All of a few servers. Of many, those known to have instructions, and the unread ones if they are few."""
        selected = self._selected(selection)
        if len(selected) <= _MAX_STARTS_FOR_A_HANDSHAKE:
            return selected

        pace = Pace()
        with_instructions = []
        unread = []
        for server in selected:
            await pace.step()
            # The caller may lose a server during any wait.
            with contextlib.suppress(NotFoundError):
                kept = self._listings.cached(server, selection.caller, INSTRUCTIONS)
                if kept is None:
                    unread.append(server)
                elif not kept.contents.is_empty:
                    with_instructions.append(server)
        return with_instructions if len(unread) > _MAX_STARTS_FOR_A_HANDSHAKE else sorted(with_instructions + unread)

    def _accepts_instructions(self, server: str, text: str) -> bool:
        return self._servers.get(server).trusted or self._listings.instruction_pins.accepts(server, text)

    def _pins_revision(self, server: str) -> int | None:
        pins = self._pins.for_server(server)
        return None if pins is None else pins.revision

    def _is_current(self, server: str, cached: _CachedOffer) -> bool:
        return cached.spec is self._servers.get(server) and cached.pins_revision == self._pins_revision(server)

    async def _offer_with_error(
        self, server: str, kind: ListKind, result: ListResult, caller: Caller, pace: Pace
    ) -> Offer:
        if result.listing:
            offer = self._narrowed(await self.offer(server, kind, result.listing, pace), kind, caller)
        else:
            offer = Offer(server, self._servers.get(server).trusted)
        if result.error is None:
            return offer
        return replace(offer, error=result.error.shown(with_log=caller.admin))

    def _narrowed(self, offer: Offer, kind: ListKind, caller: Caller) -> Offer:
        is_enabled = self.tool_filter(offer.server, caller) if kind is TOOLS else None
        return offer.narrowed(is_enabled) if is_enabled else offer

    async def _make_offer(self, server: str, kind: ListKind, contents: ListContents, pace: Pace) -> Offer:
        """Tools and prompts are given names here, and resources keep their URIs."""
        spec = self._servers.get(server)
        is_enabled = spec.tool_filter()
        offer = Offer(server, spec.trusted)
        for own_name in contents.identities:
            await pace.step()
            if kind is not TOOLS:
                offer.entries[self._give_name(server, kind, own_name)] = own_name
            elif is_enabled is None or is_enabled(own_name):
                self._add_tool(offer, contents.item(own_name) or {}, is_allowed=own_name in contents.allowed)
        return offer

    def _add_tool(self, offer: Offer, tool: Message, *, is_allowed: bool) -> None:
        own_name = tool["name"]
        pins = self._pins.for_server(offer.server)
        if not (pins is None or is_allowed or pins.accepts(tool)):
            offer.held.append(own_name)
            return
        if requires_tasks(tool):
            offer.need_tasks.append(own_name)
            return

        name = self._give_name(offer.server, TOOLS, own_name)
        if is_visible_to("model", tool):
            offer.entries[name] = own_name
        elif is_visible_to("app", tool):
            offer.for_apps[name] = own_name
        page = page_of(tool)
        if page:
            offer.pages[name] = page

    def _give_name(self, server: str, kind: ListKind, own_name: str) -> str:
        if kind not in self._names:
            return own_name
        return self._names[kind].give(server, [own_name])[own_name]


def unknown_name_error(kind: ListKind, name: str) -> NotFoundError:
    """The error for a tool or a prompt that the caller is not offered."""
    return NotFoundError(
        f"There is no {kind.key.removesuffix('s')} named {name[:_MAX_QUOTED_CHARS]!r}.",
        "Use a name from the list, with the same agent and servers. A disabled one is not there.",
    )


def _find_own_name(name: str, server: str, offer: Offer) -> str | None:
    if offer.own_name(name):
        return offer.own_name(name)

    # A tool that was never offered has been given no name, and its caller should still hear why it cannot be run.
    for own_name in offer.held + offer.need_tasks:
        if name == plain_name(server, own_name):
            return own_name
    return None
