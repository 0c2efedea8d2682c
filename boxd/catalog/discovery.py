"""Shows one server's lists under the server's own names, for `boxd discover` and the console."""

from collections.abc import Mapping
from typing import Any

from boxd.catalog.catalog import Catalog
from boxd.catalog.kinds import KINDS, TOOLS, ListKind
from boxd.catalog.list_cache import Listing
from boxd.catalog.listings import Listings
from boxd.errors import BoxdError
from boxd.model.server import ServerSpec
from boxd.protocol.messages import Message
from boxd.protocol.tool_filters import sort_tools
from boxd.registry.agents import Caller
from boxd.registry.pins import Pins
from boxd.registry.servers import Servers
from boxd.relay.connector import Connector


class Discovery:
    """Finds out all that one server offers, whether or not it is saved."""

    def __init__(
        self, *, servers: Servers, pins: Pins, connector: Connector, listings: Listings, catalog: Catalog
    ) -> None:
        self._servers = servers
        self._pins = pins
        self._connector = connector
        self._listings = listings
        self._catalog = catalog

    async def discover(self, server: str, caller: Caller, *, cached: bool = False) -> dict[str, list[Any]]:
        """Get a server's lists, in the form of `describe_lists`. Unless `cached`, they are read again.

        When an admin has them read again, held definitions that no running process offers are forgotten.
        """
        spec = self._connector.admit(server, caller).spec
        if self._servers.is_saved(server):
            await self._listings.follow_sources([server], caller)

        try:
            listings = await self._fetch_all(server, caller, cached=cached)
        except BoxdError as error:
            raise error.shown(with_log=caller.admin) from None

        lists = {kind: await listing.contents.items() for kind, listing in listings.items()}
        held = []
        if self._servers.is_saved(server):
            offer = await self._catalog.offer(server, TOOLS, listings[TOOLS])
            held = list(filter(spec.tool_filter(), offer.held))
        return describe_lists(spec, lists, held=held, for_an_admin=caller.admin)

    async def _fetch_all(self, server: str, caller: Caller, *, cached: bool) -> dict[ListKind, Listing]:
        # While this client has joined, the process stays, so that one start serves for all the lists.
        with self._connector.share(server, caller, lists_only=True) as client:
            if not cached:
                self._listings.outdate([server], caller.agent)
                await client.wait_until_ready()
            listings = {kind: await self._listings.fetch(server, caller, kind) for kind in KINDS}

            # The process must still run here, or what it has just offered would be forgotten too.
            pins = self._pins.for_server(server)
            if pins is not None and caller.admin and not cached:
                pins.forget_held()
        return listings


def describe_lists(
    spec: ServerSpec, lists: Mapping[ListKind, list[Message]], *, held: list[str], for_an_admin: bool
) -> dict[str, list[Any]]:
    """Make the discover route's reply: each list, the names that are `held`, and the `disabled` tools.

    Only an admin sees the definitions of the held and the disabled tools.
    """
    held_names = set(held)
    tools = sort_tools(lists[TOOLS], spec.tool_filter(), lambda tool: for_an_admin or tool["name"] not in held_names)

    description: dict[str, list[Any]] = {kind.key: items for kind, items in lists.items()}
    description[TOOLS.key] = tools.shown
    description["held"] = held
    description["disabled"] = tools.disabled if for_an_admin else []
    return description
