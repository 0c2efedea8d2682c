"""Makes the connection that a sandbox asked for: to an address that was checked, directly or through a proxy.

The gate resolves a name itself, checks the addresses, and connects to one of those. So a name cannot pass the check
with a public address and then lead to a private one.
"""

import asyncio
import contextlib
import os
import socket
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from ipaddress import ip_address

import psutil

from boxd.backends.streams import SocketStream
from boxd.gate.proxy import HTTPS_PORT, ProxySettings, open_tunnel
from boxd.gate.refusal import RefusedError
from boxd.model.hosts import LOCALHOST, Address, Rule, entry_for
from boxd.policy.hosts import AddressKind, address_kind, may_reach

# How many of a name's addresses are tried, and for how long each.
_MAX_ADDRESSES = 6
_CONNECT_TIMEOUT_SEC = 10
_RESOLVER_THREADS = 4


@dataclass(frozen=True)
class _Lookup:
    """The addresses of a name, with those that this machine had at the time, none of which counts as public."""

    addresses: list[Address]
    own_addresses: set[Address]


class UpstreamConnector:
    """Opens the outward connections of one gate, and only to addresses that the host's rule may reach."""

    def __init__(self, proxies: ProxySettings) -> None:
        self._proxies = proxies
        # Each gate has its own threads, so that a server whose names resolve slowly holds up no other.
        self._resolver = ThreadPoolExecutor(_RESOLVER_THREADS)

    def close(self) -> None:
        """Release the threads that resolve names, without waiting for a lookup that is under way."""
        self._resolver.shutdown(wait=False, cancel_futures=True)

    async def connect(self, rule: Rule, host: str, port: int) -> SocketStream:
        """Connect to a host that `rule` matches, trying its addresses in turn.

        This raises RefusedError if the rule allows none of them, and also if none can be reached.
        """
        proxy = None if rule.address else self._proxies.proxy_for(host, port)
        targets = await self._choose_targets(rule, host, port, has_proxy=bool(proxy))

        last_failure = ""
        for target in targets:
            try:
                return await _open_connection(target, port, proxy)
            except OSError as error:
                last_failure = _describe_error(error)

        route = " by proxy" if proxy else ""
        raise RefusedError(f"{host}:{port} is allowed, but could not be reached{route}: {last_failure}.")

    async def _choose_targets(self, rule: Rule, host: str, port: int, *, has_proxy: bool) -> list[str]:
        """Return the addresses to try, or only the host's name if the proxy is to resolve it."""
        if rule.address:
            return [str(rule.address)]

        literal_address = _literal_address(host)
        if has_proxy:
            # An index may be at any address, so there is nothing to check. The proxy gets its name, as it would from
            # the installer.
            if rule.anywhere:
                return [host]
            if self._proxies.resolves_names and not literal_address:
                return [host]

        try:
            lookup = await asyncio.get_running_loop().run_in_executor(self._resolver, _look_up, literal_address or host)
        except OSError as error:
            # Behind a proxy there is often no DNS. A host that the operator has named is then left to the proxy.
            if has_proxy and not rule.public_only:
                return [host]
            raise _unresolved_error(host, error, has_proxy=has_proxy) from None

        allowed = await self._allowed_addresses(rule, port, lookup)
        if not allowed:
            raise _forbidden_address_error(rule, host, port, lookup)
        return [str(address) for address in allowed[:_MAX_ADDRESSES]]

    async def _allowed_addresses(self, rule: Rule, port: int, lookup: _Lookup) -> list[Address]:
        """Return the addresses that the rule may reach, or else, for HTTPS, those that are one of its mirrors'."""
        allowed = [address for address in lookup.addresses if may_reach(rule, address, lookup.own_addresses)]
        if allowed or port != HTTPS_PORT:
            return allowed

        mirrors = await asyncio.get_running_loop().run_in_executor(self._resolver, _resolve_all, rule.mirrors)
        return [address for address in lookup.addresses if address in mirrors]


async def _open_connection(target: str, port: int, proxy: str | None) -> SocketStream:
    async with asyncio.timeout(_CONNECT_TIMEOUT_SEC):
        if proxy:
            return await open_tunnel(proxy, target, port)
        reader, writer = await asyncio.open_connection(target, port)
        return SocketStream(reader, writer)


def _literal_address(host: str) -> str | None:
    """Return the address that a host like 0x7f000001 or a.localhost means to any resolver. None for other names."""
    with contextlib.suppress(OSError):
        return socket.inet_ntoa(socket.inet_aton(host))
    return str(LOCALHOST) if host.endswith(".localhost") else None


def look_up_kinds(host: str) -> list[AddressKind]:
    """Return the kind of each address that a host has now. This blocks."""
    lookup = _look_up(_literal_address(host) or host)
    return [address_kind(address, lookup.own_addresses) for address in lookup.addresses]


def _look_up(host: str) -> _Lookup:
    """Resolve a name, and list this machine's addresses. This blocks."""
    return _Lookup(_resolve(host), own_addresses())


def _resolve(host: str) -> list[Address]:
    """Return a host's addresses in the resolver's order, each once. This blocks."""
    results = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    texts = [str(socket_address[0]) for *_, socket_address in results]
    return [_parse_address(text) for text in dict.fromkeys(texts)]


def _resolve_all(hosts: Iterable[str]) -> set[Address]:
    """Return the addresses of those hosts that resolve. This blocks."""
    addresses: set[Address] = set()
    for host in hosts:
        with contextlib.suppress(OSError):
            addresses.update(_resolve(host))
    return addresses


def own_addresses() -> set[Address]:
    """Return this machine's addresses. This blocks."""
    addresses = set()
    for interface_addresses in psutil.net_if_addrs().values():
        for entry in interface_addresses:
            if entry.family in (socket.AF_INET, socket.AF_INET6):
                addresses.add(_parse_address(entry.address))
    return addresses


def _parse_address(text: str) -> Address:
    """Parse an address, leaving out the zone that an IPv6 one may have, as in fe80::1%eth0."""
    address, _, _zone = text.partition("%")
    return ip_address(address)


def _unresolved_error(host: str, cause: OSError, *, has_proxy: bool) -> RefusedError:
    message = f"{host} is allowed, but does not resolve: {_describe_error(cause)}."
    if has_proxy:
        message += " If the proxy may resolve names that must be public, set proxy_resolves under [gate] in boxd.toml."
    return RefusedError(message)


def _forbidden_address_error(rule: Rule, host: str, port: int, lookup: _Lookup) -> RefusedError:
    """Make the error for a host that has no address which its rule may reach, with the entry that would allow it."""
    address = lookup.addresses[0]
    kind = address_kind(address, lookup.own_addresses)

    # A host that is listed by name may have a private address, so naming it is enough if only a wildcard, or an entry
    # with `=public`, matched it. In every other case the entry must give the address too.
    entry = entry_for(host, port)
    naming_is_enough = kind == "private" and (rule.is_wildcard or rule.says_public)
    if not naming_is_enough:
        entry = f"{entry}={address}"

    message = f"Refused {host}:{port}: it leads to {address}, a {kind} address, which {rule} does not reach."
    return RefusedError(message, entry)


def _describe_error(error: OSError) -> str:
    """Return the reason for a failed lookup or connection, in words that can end a sentence."""
    # asyncio's own text for such an error gives the address and not the reason.
    if isinstance(error, ConnectionError) and error.errno:
        return os.strerror(error.errno)
    # A timeout has no text at all.
    return error.strerror or str(error) or f"no answer in {_CONNECT_TIMEOUT_SEC} s"
