"""Makes the connection that a sandbox asked for: to an address that was checked, directly or through a proxy."""

import asyncio
import base64
import contextlib
import os
import re
import socket
import urllib.request
from collections.abc import Awaitable, Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from ipaddress import ip_address, ip_network
from urllib.parse import unquote, urlsplit

import psutil

from boxd.gate.refusal import RefusedError
from boxd.model.hosts import LOCALHOST, Address, Rule, entry_for, parse_ipv4
from boxd.policy.hosts import address_kind, may_reach
from boxd.streams import send

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]

_CONNECT_TIMEOUT_SEC = 10
_MAX_ADDRESSES = 6
_HTTPS_PORT = 443


@dataclass(frozen=True)
class Upstream:
    """The proxy settings that the gate's own connections follow."""

    env: Mapping[str, str] = field(repr=False)
    # Whether the proxy is given names, and so is trusted to keep them from private addresses.
    resolves: bool = False

    def proxy_for(self, host: str, port: int) -> str | None:
        def setting(name: str) -> str:
            return self.env.get(f"{name}_proxy") or self.env.get(f"{name.upper()}_PROXY", "")

        if urllib.request.proxy_bypass_environment(f"{host}:{port}", {"no": setting("no")}):  # type: ignore[attr-defined]
            return None
        for exception in setting("no").split(",") if (address := parse_ipv4(host)) else ():
            with contextlib.suppress(ValueError):
                if address in ip_network(exception.strip(), strict=False):
                    return None
        return setting("http" if port == 80 else "https") or setting("all") or None


class UpstreamConnector:
    def __init__(self, upstream: Upstream) -> None:
        self._upstream = upstream
        # Its own threads, so that a server whose names resolve slowly holds up no other.
        self._resolver = ThreadPoolExecutor(4)

    def close(self) -> None:
        self._resolver.shutdown(wait=False, cancel_futures=True)

    async def connect(self, rule: Rule, host: str, port: int) -> Streams:
        """Raises RefusedError."""
        proxy = None if rule.address else self._upstream.proxy_for(host, port)
        dial: Callable[[str, int], Awaitable[Streams]] = partial(_tunnel, proxy) if proxy else asyncio.open_connection
        reason = ""
        for target in await self._targets(rule, host, port, has_proxy=bool(proxy)):
            try:
                async with asyncio.timeout(_CONNECT_TIMEOUT_SEC):
                    return await dial(target, port)
            except OSError as error:
                reason = _reason(error)
        raise RefusedError(f"{host}:{port} is allowed, but could not be reached{' by proxy' * bool(proxy)}: {reason}.")

    async def _targets(self, rule: Rule, host: str, port: int, *, has_proxy: bool) -> list[str]:
        if rule.address:
            return [str(rule.address)]
        spelt = _address_in(host)
        # An index has no address to be checked, so a proxy gets its name, as it would from the installer.
        if has_proxy and (rule.anywhere or (self._upstream.resolves and not spelt)):
            return [host]
        try:
            found, own = await asyncio.get_running_loop().run_in_executor(self._resolver, _resolve, spelt or host)
        except OSError as error:
            if has_proxy and not rule.public_only:  # Behind a proxy there is often no DNS, and the operator named it.
                return [host]
            hint = " If the proxy may resolve a wildcard's names, set proxy_resolves under [gate] in boxd.toml."
            raise RefusedError(
                f"{host} is allowed, but does not resolve: {_reason(error)}.{hint * has_proxy}"
            ) from None
        if allowed := [str(address) for address in found if may_reach(rule, address, own)]:
            return allowed[:_MAX_ADDRESSES]
        if port == _HTTPS_PORT:
            mirrors = await asyncio.get_running_loop().run_in_executor(self._resolver, _addresses_of, rule.mirrors)
            if allowed := [str(address) for address in found if address in mirrors]:
                return allowed[:_MAX_ADDRESSES]
        kind, entry = address_kind(found[0], own), entry_for(host, port)
        raise RefusedError(
            f"Refused {host}:{port}: it leads to {found[0]}, a {kind} address, which {rule} does not reach.",
            entry if kind == "private" and rule.is_wildcard else f"{entry}={found[0]}",
        )


def _address_in(host: str) -> str | None:
    """The address that a host means to any resolver, like 0x7f000001 or a.localhost."""
    with contextlib.suppress(OSError):
        return socket.inet_ntoa(socket.inet_aton(host))
    return str(LOCALHOST) if host.endswith(".localhost") else None


def _resolve(host: str) -> tuple[list[Address], set[Address]]:
    """The host's addresses, and this machine's."""
    found = [str(info[4][0]) for info in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)]
    families = (socket.AF_INET, socket.AF_INET6)
    own = [each.address for card in psutil.net_if_addrs().values() for each in card if each.family in families]
    return list(map(_without_zone, dict.fromkeys(found))), set(map(_without_zone, own))


def _addresses_of(hosts: Iterable[str]) -> set[Address]:
    addresses: set[Address] = set()
    for host in hosts:
        with contextlib.suppress(OSError):
            addresses.update(_resolve(host)[0])
    return addresses


def _without_zone(address: str) -> Address:
    return ip_address(address.partition("%")[0])


async def _tunnel(proxy: str, target: str, port: int) -> Streams:
    try:
        parts = urlsplit(proxy if "://" in proxy else f"http://{proxy}")
        where = parts.hostname or "", parts.port or {"http": 80, "https": 443}.get(parts.scheme)
    except ValueError:
        raise ConnectionError("the proxy's address is not valid") from None
    if parts.scheme not in ("http", "https"):
        raise ConnectionError("the gate speaks only to http:// and https:// proxies")
    authority = f"[{target}]:{port}" if ":" in target else f"{target}:{port}"
    request = f"CONNECT {authority} HTTP/1.1\r\nHost: {authority}\r\n"
    if parts.username:
        login = base64.b64encode(unquote(f"{parts.username}:{parts.password or ''}").encode()).decode()
        request += f"Proxy-Authorization: Basic {login}\r\n"
    reader, writer = await asyncio.open_connection(*where, ssl=parts.scheme == "https")
    try:
        send(writer, f"{request}\r\n".encode())
        try:
            status = re.match(rb"HTTP/1\.\d (\d{3})", await reader.readuntil(b"\r\n\r\n"))
        except (asyncio.IncompleteReadError, asyncio.LimitOverrunError):
            status = None
        if not status:
            raise ConnectionError("the proxy's reply is not HTTP")
        if not status[1].startswith(b"2"):
            hint = ". If it wants names, set proxy_resolves under [gate] in boxd.toml" * (status[1] == b"403")
            raise ConnectionError(f"it answered {status[1].decode()} to CONNECT {authority}{hint}")
    except BaseException:
        writer.close()
        raise
    return reader, writer


def _reason(error: OSError) -> str:
    if isinstance(error, ConnectionError) and error.errno:
        return os.strerror(error.errno)
    return error.strerror or str(error) or f"no answer in {_CONNECT_TIMEOUT_SEC} s"
