"""Says which server a resource's URI belongs to. It does no I/O.

A resource's address is the URI that the catalog's clients see. That is the server's own URI where just one server has
it. Otherwise it is qualified, as `boxd:SERVER:URI`. The page of an MCP App must keep its scheme, so `ui://REST` is
qualified as `ui://boxd/SERVER/REST` instead.
"""

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple
from urllib.parse import quote, unquote

from boxd.catalog.apps import UI_SCHEME
from boxd.catalog.offers import Offer
from boxd.catalog.pacing import Pace
from boxd.errors import InvalidRequestError, NotFoundError

_QUALIFIED = "boxd:"
_QUALIFIED_PAGE = f"{UI_SCHEME}boxd/"
_MAX_QUOTED_CHARS = 500
_MAX_PREFIX_CHARS = 200
# A URI that several servers have is qualified, however many they are. They are only counted for an error's advice.
_MAX_SERVERS_NAMED = 10


class ResourceOwner(NamedTuple):
    """What an address stands for: a server, and the URI that the server knows."""

    server: str
    uri: str


class Addresses:
    """Translates between URIs and addresses, for one caller's servers. `Addresses.of` makes one."""

    def __init__(self, servers: Collection[str]) -> None:
        self._servers = servers
        self._servers_by_uri: dict[str, tuple[str, ...]] = {}
        # A template is taken to cover every URI that begins with what it has before its first variable.
        self._servers_by_prefix: dict[str, tuple[str, ...]] = {}
        self._prefix_lengths: set[int] = set()

    @classmethod
    async def of(
        cls,
        resources: Mapping[str, Offer],
        templates: Mapping[str, Offer],
        tools: Mapping[str, Offer],
        only: Collection[str] | None = None,
    ) -> "Addresses":
        """Index the servers' offers, which are given by server. With `only`, it may be asked for no other URIs."""
        addresses = cls(resources.keys())
        pace = Pace()
        for server, offer in resources.items():
            uris = offer.entries if only is None else offer.entries.keys() & only
            await _add_server(addresses._servers_by_uri, uris, server, pace)
        for server, offer in tools.items():
            await _add_server(addresses._servers_by_uri, offer.pages.values(), server, pace)
        for server, offer in templates.items():
            prefixes = {template.partition("{")[0][:_MAX_PREFIX_CHARS] for template in offer.entries}
            addresses._prefix_lengths.update(map(len, prefixes))
            await _add_server(addresses._servers_by_prefix, prefixes, server, pace)
        return addresses

    def address(self, server: str, uri: str) -> str:
        """The address for one of a server's URIs."""
        # A URI that looks qualified is qualified again, or a server could make it point at another server.
        looks_qualified = uri.startswith((_QUALIFIED, _QUALIFIED_PAGE))
        if looks_qualified or self._servers_with(uri) != {server}:
            return qualified(server, uri)
        return uri

    def resolve(self, address: str) -> ResourceOwner:
        """Find what an address stands for. Raises if it belongs to none of the servers, or to several."""
        owner = _parse_qualified(address)
        if owner:
            if owner.server not in self._servers:
                raise _unknown_address_error(address)
            return owner

        servers = sorted(self._servers_with(address))
        if not servers:
            raise _unknown_address_error(address)
        if len(servers) > 1:
            choices = " or ".join(qualified(server, address[:_MAX_QUOTED_CHARS]) for server in servers)
            raise InvalidRequestError(f"More than one server has that resource: write {choices}.", "Ask for one.")
        return ResourceOwner(servers[0], address)

    def _servers_with(self, uri: str) -> set[str]:
        servers = set(self._servers_by_uri.get(uri, ()))
        for length in self._prefix_lengths:
            servers.update(self._servers_by_prefix.get(uri[:length], ()))
        return servers


async def _add_server(index: dict[str, tuple[str, ...]], keys: Iterable[str], server: str, pace: Pace) -> None:
    await pace.step()
    for key in keys:
        await pace.step()
        servers = index.get(key, ())
        if server not in servers and len(servers) < _MAX_SERVERS_NAMED:
            index[key] = (*servers, server)


def qualified(server: str, uri: str) -> str:
    """The address that names both a server and its URI."""
    quoted_server = quote(server, safe="")
    if uri.startswith(UI_SCHEME):
        return f"{_QUALIFIED_PAGE}{quoted_server}/{uri.removeprefix(UI_SCHEME)}"
    return f"{_QUALIFIED}{quoted_server}:{uri}"


def _parse_qualified(address: str) -> ResourceOwner | None:
    """Undo `qualified`. Gives None for an address that is a plain URI."""
    if address.startswith(_QUALIFIED):
        quoted_server, _, uri = address.removeprefix(_QUALIFIED).partition(":")
        return ResourceOwner(unquote(quoted_server), uri)
    if address.startswith(_QUALIFIED_PAGE):
        quoted_server, _, rest = address.removeprefix(_QUALIFIED_PAGE).partition("/")
        return ResourceOwner(unquote(quoted_server), UI_SCHEME + rest)
    return None


def _unknown_address_error(address: str) -> NotFoundError:
    return NotFoundError(f"There is no resource {address[:_MAX_QUOTED_CHARS]!r}.", "Use a URI from the list.")
