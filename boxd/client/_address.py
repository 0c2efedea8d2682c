"""Finds the daemon, connects to it, and builds the paths of its routes."""

import asyncio
import contextlib
import grp
import os
import re
import socket as sockets
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote, urlencode, urlsplit

from ._errors import BoxError, unavailable
from ._personal import bundled_daemon_version, can_start_daemon, start_daemon

CONNECT_TIMEOUT_SEC = 10
_SYSTEM_SOCKET = Path("/run/boxd/boxd.sock")
_SYSTEM_UNIT = Path("/etc/systemd/system/boxd.service")
_DEFAULT_PORTS = {"http": 80, "https": 443}
_VISIBLE_ASCII = r"[!-~]+"


@dataclass(frozen=True)
class Address:
    """Where a daemon listens, and the token to send to it. Exactly one of `socket` and `url` is set."""

    socket: Path | None
    url: str | None
    token: str | None = field(repr=False)
    # Whether to start the daemon if none answers. This is never set for an address that was given as a URL.
    on_demand: bool = False

    @classmethod
    def find(cls, url: str | None, token: str | None) -> "Address":
        """Choose a daemon: the one at `url` or BOXD_URL, that of BOXD_HOME, the system's service, or the user's own."""
        # BOXD_TOKEN belongs to BOXD_URL, and is never sent to another address.
        if not url or url == os.environ.get("BOXD_URL"):
            url = os.environ.get("BOXD_URL")
            token = token or os.environ.get("BOXD_TOKEN")
        token = _clean_token(token)

        if not url:
            if not os.environ.get("BOXD_HOME") and _may_use_system_service():
                return cls(socket=_SYSTEM_SOCKET, url=None, token=token)
            return cls(socket=_daemon_home() / "boxd.sock", url=None, token=token, on_demand=True)
        if url.startswith("unix://"):
            return cls(socket=Path(url.removeprefix("unix://")), url=None, token=token)
        return cls(socket=None, url=_clean_http_url(url), token=token)

    @property
    def base_url(self) -> str:
        """The URL that the path of a route is appended to. Requests on a Unix socket name `localhost`."""
        return self.url or "http://localhost"

    @property
    def headers(self) -> dict[str, str]:
        """The headers that every request to this daemon has."""
        headers = {}
        if self.token:
            headers["Authorization"] = f"Bearer {self.token}"
        version = bundled_daemon_version()
        if version:
            headers["Boxd-Version"] = version
        return headers

    async def open_streams(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        """Connect to the daemon, or raise BoxError."""
        try:
            if self.socket:
                return await asyncio.open_unix_connection(sock=await self.open_unix_socket())

            parts = urlsplit(self.base_url)
            port = parts.port or _DEFAULT_PORTS[parts.scheme]
            async with asyncio.timeout(CONNECT_TIMEOUT_SEC):
                return await asyncio.open_connection(parts.hostname, port, ssl=parts.scheme == "https")
        except OSError as error:
            raise self.unreachable_error(error) from None

    async def open_unix_socket(self) -> sockets.socket:
        """Connect to the daemon's Unix socket. If no daemon answers and one may be started on demand, start it."""
        path = self.socket
        assert path
        try:
            return await _connect_unix(path)
        except (FileNotFoundError, ConnectionRefusedError):
            if not (self.on_demand and can_start_daemon(path.parent)):
                raise
        return await start_daemon(path.parent, lambda: _connect_unix(path))

    def unreachable_error(self, error: OSError) -> BoxError:
        """Turn a failure to connect into an exception that says what to do about it."""
        if isinstance(error, ssl.SSLCertVerificationError):
            hint = "Use a name that its certificate has. For a private CA, set SSL_CERT_FILE to that CA's certificate."
        elif isinstance(error, ssl.SSLError):
            hint = "If it has no [tls] in its boxd.toml, write http:// in its address."
        elif isinstance(error, PermissionError):
            hint = "Its socket is open to the daemon's user and to the socket_group in its boxd.toml."
        elif self.socket == _SYSTEM_SOCKET:
            hint = "`systemctl status boxd` tells why, and `sudo systemctl start boxd` starts it."
        else:
            hint = "Start it with `boxd serve`, or set BOXD_URL or BOXD_HOME to the one that runs."

        reason = error.strerror or "timed out"
        return unavailable(f"No boxd daemon answers at {self.socket or self.url}: {reason}.", hint)


def query(**values: object) -> str:
    """Return a query string, with its `?`, for the values that are not None. It is empty if there are none."""
    given = {name: value for name, value in values.items() if value is not None}
    if not given:
        return ""
    return "?" + urlencode(given, errors="replace")


def route(collection: str, name: str) -> str:
    """Return the path of a named item, such as `/v1/servers/time`."""
    if not name or "/" in name:
        message = f"name: {name!r} is not a valid name."
        raise BoxError("invalid_spec", "policy", message, "Use letters, digits and '._-'.")

    escaped_name = quote(name, safe="", errors="replace")
    return f"/v1/{collection}/{escaped_name}"


def _clean_token(token: str | None) -> str | None:
    """Strip the whitespace around a token, and check that it can be sent in a header."""
    if not token:
        return None

    token = token.strip()
    if token and not re.fullmatch(_VISIBLE_ASCII, token):
        raise BoxError("unauthorized", "policy", "The token has characters that no token has.", "Copy it again.")
    return token


def _clean_http_url(url: str) -> str:
    """Check the URL of a daemon, and return it without a query, a fragment or a final slash."""
    with contextlib.suppress(ValueError):
        parts = urlsplit(url)
        has_credentials = "@" in parts.netloc
        if parts.scheme in _DEFAULT_PORTS and parts.hostname and parts.port != 0 and not has_credentials:
            return f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/')}"
    raise unavailable("The daemon's address is not valid.", "Write unix:///PATH, http://HOST:PORT or https://HOST.")


def _may_use_system_service() -> bool:
    """Return whether this machine has a system-wide daemon that the user may manage.

    A service that is stopped counts too. Otherwise a change that was meant for it would go to a personal daemon.
    """
    if _SYSTEM_UNIT.exists() and (os.geteuid() == 0 or _is_in_group("boxd")):
        return True
    return os.access(_SYSTEM_SOCKET.parent, os.X_OK)


def _is_in_group(name: str) -> bool:
    try:
        return grp.getgrnam(name).gr_gid in os.getgroups()
    except KeyError:
        return False


def _daemon_home() -> Path:
    configured = os.environ.get("BOXD_HOME")
    if configured:
        return Path(configured)

    import platformdirs

    return platformdirs.user_state_path("boxd")


async def _connect_unix(path: Path) -> sockets.socket:
    # The path of a socket is limited to 107 bytes, so this reaches it through a descriptor of its directory.
    directory = os.open(path.parent, os.O_PATH)
    short_path = f"/proc/self/fd/{directory}/{path.name}"

    connection = sockets.socket(sockets.AF_UNIX)
    try:
        connection.setblocking(False)
        async with asyncio.timeout(CONNECT_TIMEOUT_SEC):
            await asyncio.get_running_loop().sock_connect(connection, short_path)
    except BaseException:
        connection.close()
        raise
    finally:
        os.close(directory)
    return connection
