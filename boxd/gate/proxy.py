"""The HTTP proxy that the gate's own connections may have to go through: which one applies, and how to use it."""

import asyncio
import base64
import contextlib
import re
import urllib.request
from collections.abc import Mapping
from dataclasses import dataclass, field
from ipaddress import ip_network
from urllib.parse import SplitResult, unquote, urlsplit

from boxd.backends.streams import SocketStream
from boxd.model.hosts import parse_ipv4
from boxd.streams import send

HTTP_PORT = 80
HTTPS_PORT = 443

_DEFAULT_PORTS = {"http": HTTP_PORT, "https": HTTPS_PORT}
_STATUS_LINE = re.compile(rb"HTTP/1\.\d (?P<status>\d{3})")


@dataclass(frozen=True)
class ProxySettings:
    """The proxy settings that the gate's own connections follow."""

    # Variables like HTTPS_PROXY and NO_PROXY. A proxy's address may hold a password.
    env: Mapping[str, str] = field(repr=False)
    # Whether the proxy is given names, and so is trusted to keep them from private addresses.
    resolves_names: bool = False

    def proxy_for(self, host: str, port: int) -> str | None:
        """Return the address of the proxy for a destination, or None if the connection is to be direct."""
        if self._is_exempt(host, port):
            return None
        scheme = "http" if port == HTTP_PORT else "https"
        return self._variable(f"{scheme}_proxy") or self._variable("all_proxy") or None

    def _is_exempt(self, host: str, port: int) -> bool:
        """Tell whether NO_PROXY covers a destination."""
        no_proxy = self._variable("no_proxy")
        if urllib.request.proxy_bypass_environment(f"{host}:{port}", {"no": no_proxy}):  # type: ignore[attr-defined]
            return True

        # urllib compares only names, but NO_PROXY may also have ranges of addresses, like 10.0.0.0/8.
        address = parse_ipv4(host)
        if address is None:
            return False
        for entry in no_proxy.split(","):
            with contextlib.suppress(ValueError):
                if address in ip_network(entry.strip(), strict=False):
                    return True
        return False

    def _variable(self, name: str) -> str:
        """Return a variable's value. Its name in lower case wins over that in upper case."""
        return self.env.get(name) or self.env.get(name.upper(), "")


async def open_tunnel(proxy: str, target: str, port: int) -> SocketStream:
    """Connect to `target`, which is a name or an address, through a proxy's CONNECT. This raises OSError."""
    try:
        url = urlsplit(proxy if "://" in proxy else f"http://{proxy}")
        proxy_port = url.port or _DEFAULT_PORTS.get(url.scheme)
    except ValueError:
        raise ConnectionError("the proxy's address is not valid") from None
    if url.scheme not in _DEFAULT_PORTS:
        raise ConnectionError("the gate speaks only to http:// and https:// proxies")

    is_ipv6 = ":" in target
    authority = f"[{target}]:{port}" if is_ipv6 else f"{target}:{port}"
    request = _connect_request(url, authority)

    reader, writer = await asyncio.open_connection(url.hostname or "", proxy_port, ssl=url.scheme == "https")
    try:
        send(writer, request)
        await _check_reply(reader, authority)
    except BaseException:
        writer.close()
        raise
    return SocketStream(reader, writer)


def _connect_request(proxy_url: SplitResult, authority: str) -> bytes:
    """Return the request for a tunnel to `authority`, with the login in the proxy's address if it has one."""
    request = f"CONNECT {authority} HTTP/1.1\r\nHost: {authority}\r\n"
    if proxy_url.username:
        login = unquote(f"{proxy_url.username}:{proxy_url.password or ''}")
        encoded_login = base64.b64encode(login.encode()).decode()
        request += f"Proxy-Authorization: Basic {encoded_login}\r\n"
    return f"{request}\r\n".encode()


async def _check_reply(reader: asyncio.StreamReader, authority: str) -> None:
    """Read the head of the proxy's reply, and raise ConnectionError unless it has opened the tunnel."""
    try:
        head = await reader.readuntil(b"\r\n\r\n")
    except (asyncio.IncompleteReadError, asyncio.LimitOverrunError):
        head = b""
    status_line = _STATUS_LINE.match(head)
    if not status_line:
        raise ConnectionError("the proxy's reply is not HTTP")

    status = status_line["status"].decode()
    if status.startswith("2"):
        return
    reason = f"it answered {status} to CONNECT {authority}"
    if status == "403":
        reason += ". If it wants names, set proxy_resolves under [gate] in boxd.toml"
    raise ConnectionError(reason)
