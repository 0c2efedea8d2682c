"""Keeps requests from where they must not go: those of OAuth, and those to a remote server that must be public."""

import asyncio
import os
import socket
import ssl
from collections.abc import Awaitable, Callable
from ipaddress import ip_address

import httpx2
from mcp.client.oauth import OAuthError

from boxd.errors import ProfileViolationError
from boxd.gate.proxy import HTTP_PORT, HTTPS_PORT, ProxySettings
from boxd.gate.upstream import own_addresses
from boxd.logins.sdk.failures import BEYOND_PROFILE, UNSAFE_ADDRESS
from boxd.logins.target import LoginTarget
from boxd.model.config import Config
from boxd.model.hosts import LOOPBACK_HOSTS, Address, entry_for
from boxd.policy.hosts import AddressKind, address_kind
from boxd.policy.profiles import apply_profile
from boxd.policy.remote import must_be_public, profile_allows
from boxd.tasks import in_thread

# Where a server may send the daemon, by the kind of its own address. Any other may send it only to public ones.
_REACH: dict[AddressKind, set[AddressKind]] = {
    "private": {"public", "private"},
    "loopback": {"public", "private", "loopback"},
}
_MAX_ADDRESSES = 6

# Sends a request, through that proxy if there is one.
_Send = Callable[[httpx2.Request, str | None], Awaitable[httpx2.Response]]


class GuardedTransport(httpx2.AsyncBaseTransport):
    """Sends one login's requests, to hosts that the profile allows and that are no more private than the server.

    It resolves a name itself, and connects to an address that it has checked. So a name cannot pass the check with a
    public address and then lead to a private one. It keeps no connection, so it needs no closing.
    """

    def __init__(self, target: LoginTarget, config: Callable[[], Config], tls: ssl.SSLContext) -> None:
        self._box = target.server.spec.box
        self._config = config
        self._server = httpx2.URL(target.plan.url)
        self._issuer = httpx2.URL(target.options.issuer) if target.options.issuer else None
        self._tls = tls

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        url = request.url
        host = _host(url)
        entry = entry_for(host, _port(url))
        profile = apply_profile(self._box, self._config()).profile
        if not profile_allows(profile, entry):
            message = f"Its login needs {entry}, which is beyond the network that its profile allows"
            raise OAuthError(message, reason=BEYOND_PROFILE)

        if must_be_public(profile, entry):
            try:
                return await _send_if_public(request, self._send, proxy_resolves=self._config().gate.proxy_resolves)
            except ProfileViolationError as error:
                raise OAuthError(error.message.removesuffix("."), reason=BEYOND_PROFILE) from None

        # The operator has chosen these two.
        is_named = _origin(url) in {_origin(named) for named in (self._server, self._issuer) if named}
        proxy = _proxy_for(url)
        if is_named or (proxy and self._config().gate.proxy_resolves and not _is_an_address(host)):
            return await self._send(request, proxy=proxy)

        addresses = await self._allowed_addresses(request)
        if proxy:
            return await self._send(request, proxy=proxy)
        return await _send_to_one_of(addresses, request, self._send)

    async def _allowed_addresses(self, request: httpx2.Request) -> list[Address]:
        host = _host(request.url)
        try:
            addresses = await resolve(host)
        except OSError:
            if _proxy_for(request.url):
                message = f"{host} does not resolve here, so it cannot be checked. Set proxy_resolves under [gate]"
                raise OAuthError(f"{message} in boxd.toml to leave that to the proxy", reason=UNSAFE_ADDRESS) from None
            raise httpx2.ConnectError("The name does not resolve.") from None

        own = await in_thread(own_addresses)
        kinds = [address_kind(address, own) for address in addresses]
        reach: set[AddressKind] = {"public"} if "public" in kinds else await self._reach_of_the_server(request)
        allowed = [address for address, kind in zip(addresses, kinds, strict=True) if kind in reach]
        if not allowed:
            message = f"It sends boxd to {host}, whose {kinds[0]} address it may not lead to"
            raise OAuthError(message, reason=UNSAFE_ADDRESS)
        return allowed

    async def _reach_of_the_server(self, request: httpx2.Request) -> set[AddressKind]:
        """A server that has addresses of several kinds gets only what each of them would."""
        host = _host(self._server)
        try:
            addresses = await resolve(host)
        except OSError:
            return {"public"}
        reach = set.intersection(*(_REACH.get(address_kind(address), {"public"}) for address in addresses))

        if reach != {"public"} and host != "localhost" and not _is_an_address(host):
            # Anyone can give their own name a private address for a moment. A certificate shows that it is there.
            root = self._server.copy_with(raw_path=b"/")
            probe = httpx2.Request("HEAD", root, extensions={"timeout": request.extensions["timeout"]})
            await (await _send_to_one_of(addresses, probe, self._send)).aclose()
        return reach

    async def _send(self, request: httpx2.Request, proxy: str | None = None) -> httpx2.Response:
        # With no connection kept alive, closing the response closes all that this has opened.
        limits = httpx2.Limits(max_keepalive_connections=0)
        transport = httpx2.AsyncHTTPTransport(verify=self._tls, proxy=proxy, limits=limits)
        return await transport.handle_async_request(request)


class PublicOnlyTransport(httpx2.AsyncBaseTransport):
    """Sends the requests to one remote server, whose profile lets its host lead to public addresses only."""

    def __init__(self, tls: ssl.SSLContext, limits: httpx2.Limits, *, proxy_resolves: bool) -> None:
        self._tls = tls
        self._limits = limits
        self._proxy_resolves = proxy_resolves
        # The open connections, by their proxy.
        self._pools: dict[str | None, httpx2.AsyncHTTPTransport] = {}

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        return await _send_if_public(request, self._send, proxy_resolves=self._proxy_resolves)

    async def aclose(self) -> None:
        for pool in self._pools.values():
            await pool.aclose()

    async def _send(self, request: httpx2.Request, proxy: str | None) -> httpx2.Response:
        if proxy not in self._pools:
            self._pools[proxy] = httpx2.AsyncHTTPTransport(verify=self._tls, proxy=proxy, limits=self._limits)
        return await self._pools[proxy].handle_async_request(request)


async def _send_if_public(request: httpx2.Request, send: _Send, *, proxy_resolves: bool) -> httpx2.Response:
    """Send a request to a public address of its host. Raises ProfileViolationError if that has none."""
    host = _host(request.url)
    proxy = _proxy_for(request.url)
    if proxy and proxy_resolves and not _is_an_address(host) and not host.endswith(".localhost"):
        return await send(request, proxy)

    rule = f"Under its profile, the address of {host} must be public"
    try:
        addresses = await resolve(host)
    except OSError:
        if proxy:
            setting = "proxy_resolves under [gate] in boxd.toml leaves that to the proxy"
            raise ProfileViolationError(f"{rule}, and it does not resolve here. {setting}.") from None
        raise httpx2.ConnectError("The name does not resolve.") from None

    own = await in_thread(own_addresses)
    public = [address for address in addresses if address_kind(address, own) == "public"]
    # A proxy is given the name, and may choose any of its addresses.
    if not public or (proxy and public != addresses):
        raise ProfileViolationError(
            f"{rule}, and it has one that is not.",
            "Choose another profile, or list that host by its name alone in the profile, in boxd.toml.",
        )
    return await send(request, proxy) if proxy else await _send_to_one_of(public, request, send)


async def _send_to_one_of(addresses: list[Address], request: httpx2.Request, send: _Send) -> httpx2.Response:
    *earlier, last = addresses[:_MAX_ADDRESSES]
    for address in earlier:
        try:
            return await send(_addressed_to(address, request), None)
        except (httpx2.ConnectError, httpx2.ConnectTimeout):
            continue
    return await send(_addressed_to(last, request), None)


async def resolve(host: str) -> list[Address]:
    """Return a host's addresses in the resolver's order, each once. Raises OSError if it has none."""
    results = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    # An IPv6 address may have a zone, as in fe80::1%eth0.
    texts = [str(socket_address[0]).partition("%")[0] for *_, socket_address in results]
    return [ip_address(text) for text in dict.fromkeys(texts)]


def _addressed_to(address: Address, request: httpx2.Request) -> httpx2.Request:
    """Return the request for that address. Its Host header, and the name that TLS checks, stay as they were."""
    return httpx2.Request(
        request.method,
        request.url.copy_with(host=str(address)),
        headers=request.headers,
        stream=request.stream,
        extensions={**request.extensions, "sni_hostname": _host(request.url)},
    )


def _proxy_for(url: httpx2.URL) -> str | None:
    if _host(url) in LOOPBACK_HOSTS:
        return None
    proxy = ProxySettings(os.environ).proxy_for(_host(url), _port(url))
    return f"http://{proxy}" if proxy and "://" not in proxy else proxy


def _is_an_address(host: str) -> bool:
    """Short and hexadecimal forms count too, since a resolver reads them."""
    try:
        return ":" in host or bool(socket.inet_aton(host))
    except OSError:
        return False


def _host(url: httpx2.URL) -> str:
    return url.raw_host.decode("ascii")


def _port(url: httpx2.URL) -> int:
    return url.port or (HTTPS_PORT if url.scheme == "https" else HTTP_PORT)


def _origin(url: httpx2.URL) -> str:
    return f"{url.scheme}://{_host(url)}:{_port(url)}"
