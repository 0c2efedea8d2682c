"""Fetches a bundle from an address that a stranger has written.

The connection is made as a gate makes one, so the address that is checked is the one that is connected to, after each
redirect too. An HTTP library would look the name up again, which is why h11 is used directly.
"""

import contextlib
import os
import ssl
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from http import HTTPStatus
from urllib.parse import quote, urljoin, urlsplit

import h11

from boxd import __version__
from boxd.backends.streams import SocketStream
from boxd.errors import ForbiddenError, InstallFailedError
from boxd.gate.proxy import HTTP_PORT, HTTPS_PORT, ProxySettings
from boxd.gate.refusal import RefusedError
from boxd.gate.upstream import UpstreamConnector
from boxd.model.config import MEGABYTE, Config
from boxd.model.hosts import LOCALHOST, Rule
from boxd.policy.bundle_archive import too_large_error
from boxd.tasks import in_thread

MAX_REDIRECTS = 10
_PORTS = {"http": HTTP_PORT, "https": HTTPS_PORT}
_REDIRECTS = (301, 302, 303, 307, 308)
_READ_BYTES = 256 * 1024
# These characters of a path or a query are sent as they are.
_UNQUOTED = "%/:?=&;@+$,!*'()[]~"
_INSTEAD = "If you trust the bundle, download it yourself and run `boxd install FILE`."


@dataclass(frozen=True)
class _Origin:
    """The scheme, the host and the port of an address."""

    scheme: str
    host: str
    port: int

    @classmethod
    def of(cls, url: str) -> "_Origin":
        """Raises ValueError for anything but an address of the web."""
        parts = urlsplit(url)
        if parts.scheme not in _PORTS or not parts.hostname:
            raise ValueError("it is not an https:// address")
        return cls(parts.scheme, parts.hostname.encode("idna").decode(), parts.port or _PORTS[parts.scheme])

    @property
    def authority(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return host if self.port == _PORTS[self.scheme] else f"{host}:{self.port}"


async def fetch_bundle(url: str, config: Config, registry_url: str) -> AsyncGenerator[bytes]:
    """Yield what is at an address. It must be public and use TLS, unless it has the origin of `registry_url`."""
    connector = UpstreamConnector(ProxySettings({**os.environ, **config.install.env}, config.gate.proxy_resolves))
    try:
        tls = await in_thread(_tls_context, config.install.ca_file)
        for _ in range(MAX_REDIRECTS + 1):
            origin = _Origin.of(url)
            stream = await _connect(connector, origin, is_the_registry=origin == _Origin.of(registry_url))
            with contextlib.closing(stream):
                if origin.scheme == "https":
                    await stream.start_tls(tls, origin.host)
                download = _Get(stream)
                response = await download.ask(url, origin)
                headers = dict(response.headers)
                if response.status_code in _REDIRECTS and b"location" in headers:
                    url = urljoin(url, headers[b"location"].decode())
                    continue
                if response.status_code != HTTPStatus.OK:
                    raise download_error(f"{origin.authority} answered with HTTP {response.status_code}")
                if int(headers.get(b"content-length", 0)) > config.limits.max_project_mb * MEGABYTE:
                    raise too_large_error(config.limits.max_project_mb)

                while isinstance(event := await download.next_event(), h11.Data):
                    yield bytes(event.data)
                return
        raise download_error("it redirects too often")
    except ValueError as error:
        # An invalid certificate is a ValueError too.
        raise download_error(getattr(error, "verify_message", "its address is not a valid https:// one")) from None
    except (OSError, h11.ProtocolError):
        raise download_error("the connection failed, or the answer was not complete") from None
    finally:
        connector.close()


def download_error(reason: str) -> InstallFailedError:
    """Return the error for a download that has failed."""
    return InstallFailedError(f"The bundle could not be downloaded: {reason}.", f"Try again later. {_INSTEAD}")


async def _connect(connector: UpstreamConnector, origin: _Origin, *, is_the_registry: bool) -> SocketStream:
    ports = (origin.port,)
    if not is_the_registry:
        if origin.scheme != "https":
            raise ForbiddenError(f"The bundle would come from {origin.authority} without TLS.", _INSTEAD)
        rule = Rule(origin.host, ports, public_only=True)
    elif origin.host in ("localhost", str(LOCALHOST)):
        # A rule with an address goes through no proxy.
        rule = Rule(origin.host, ports, LOCALHOST)
    else:
        rule = Rule(origin.host, ports, anywhere=True)

    try:
        return await connector.connect(rule, origin.host, origin.port)
    except RefusedError as error:
        if error.refusal.entry:
            message = f"The bundle would come from {origin.authority!r}, which is not a public address."
            raise ForbiddenError(message, _INSTEAD) from None
        raise download_error(f"{origin.authority!r} cannot be reached") from None


def _tls_context(ca_file: str | None) -> ssl.SSLContext:
    context = ssl.create_default_context()
    if ca_file:
        context.load_verify_locations(ca_file)
    return context


class _Get:
    """One GET on a connection of its own."""

    def __init__(self, stream: SocketStream) -> None:
        self._stream = stream
        self._http = h11.Connection(h11.CLIENT)

    async def ask(self, url: str, origin: _Origin) -> h11.Response:
        parts = urlsplit(url)
        target = parts.path or "/"
        if parts.query:
            target += f"?{parts.query}"
        headers = [("Host", origin.authority), ("User-Agent", f"boxd/{__version__}"), ("Accept-Encoding", "identity")]
        request = h11.Request(method="GET", target=quote(target, safe=_UNQUOTED), headers=headers)
        await self._stream.write(self._http.send(request) + self._http.send(h11.EndOfMessage()))

        event = await self.next_event()
        while not isinstance(event, h11.Response):
            event = await self.next_event()
        return event

    async def next_event(self) -> object:
        event = self._http.next_event()
        while event is h11.NEED_DATA:
            self._http.receive_data(await self._stream.read(_READ_BYTES))
            event = self._http.next_event()
        return event
