"""Finds the daemon and connects to it."""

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
from ._personal import can_start, own_version, start_daemon

CONNECT_TIMEOUT_SEC = 10
_SYSTEM_SOCKET = Path("/run/boxd/boxd.sock")
_SYSTEM_UNIT = Path("/etc/systemd/system/boxd.service")


@dataclass(frozen=True)
class Address:
    # One of the two is set.
    socket: Path | None
    url: str | None
    token: str | None = field(repr=False)
    # Whether to start the daemon if none answers. Only a home's is ever started, never a URL's.
    on_demand: bool = False

    @classmethod
    def find(cls, url: str | None, token: str | None) -> "Address":
        # BOXD_TOKEN belongs to BOXD_URL, and is never sent to another address.
        if not url or url == os.environ.get("BOXD_URL"):
            url, token = os.environ.get("BOXD_URL"), token or os.environ.get("BOXD_TOKEN")
        token = token.strip() if token else None
        if token and not re.fullmatch(r"[!-~]+", token):
            raise BoxError("unauthorized", "policy", "The token has characters that no token has.", "Copy it again.")
        if not url and not os.environ.get("BOXD_HOME") and _is_the_services_admin():
            return cls(_SYSTEM_SOCKET, None, token)
        if not url:
            return cls(_home() / "boxd.sock", None, token, on_demand=True)
        if url.startswith("unix://"):
            return cls(Path(url.removeprefix("unix://")), None, token)
        with contextlib.suppress(ValueError):
            parts = urlsplit(url)
            if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and "@" not in parts.netloc:
                return cls(None, f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/')}", token)
        raise unavailable("The daemon's address is not valid.", "Write unix:///PATH, http://HOST:PORT or https://HOST.")

    @property
    def base(self) -> str:
        return self.url or "http://localhost"

    @property
    def headers(self) -> dict[str, str]:
        fields = {"Authorization": self.token and f"Bearer {self.token}", "Boxd-Version": own_version()}
        return {name: value for name, value in fields.items() if value}

    async def unix_connection(self) -> sockets.socket:
        assert self.socket
        try:
            return await self._connect()
        except (FileNotFoundError, ConnectionRefusedError):
            if not (self.on_demand and can_start(self.socket.parent)):
                raise
        return await start_daemon(self.socket.parent, self._connect)

    async def open(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        try:
            if self.socket:
                return await asyncio.open_unix_connection(sock=await self.unix_connection())
            parts = urlsplit(self.base)
            secure = parts.scheme == "https"
            async with asyncio.timeout(CONNECT_TIMEOUT_SEC):
                return await asyncio.open_connection(parts.hostname, parts.port or (443 if secure else 80), ssl=secure)
        except OSError as error:
            raise self.unreachable(error) from None

    async def _connect(self) -> sockets.socket:
        assert self.socket
        # By way of its directory's descriptor, since a socket's own path is limited to 107 bytes.
        directory = os.open(self.socket.parent, os.O_PATH)
        connection = sockets.socket(sockets.AF_UNIX)
        try:
            connection.setblocking(False)
            async with asyncio.timeout(CONNECT_TIMEOUT_SEC):
                path = f"/proc/self/fd/{directory}/{self.socket.name}"
                await asyncio.get_running_loop().sock_connect(connection, path)
        except BaseException:
            connection.close()
            raise
        finally:
            os.close(directory)
        return connection

    def unreachable(self, error: OSError) -> BoxError:
        hint = "Start it with `boxd serve`, or set BOXD_URL or BOXD_HOME to the one that runs."
        if self.socket == _SYSTEM_SOCKET:
            hint = "`systemctl status boxd` tells why, and `sudo systemctl start boxd` starts it."
        if isinstance(error, ssl.SSLCertVerificationError):
            hint = "Use a name that its certificate has. For a private CA, set SSL_CERT_FILE to that CA's certificate."
        elif isinstance(error, ssl.SSLError):
            hint = "If it has no [tls] in its boxd.toml, write http:// in its address."
        elif isinstance(error, PermissionError):
            hint = "Its socket is open to the daemon's user and to the socket_group in its boxd.toml."
        return unavailable(
            f"No boxd daemon answers at {self.socket or self.url}: {error.strerror or 'timed out'}.", hint
        )


def _is_the_services_admin() -> bool:
    """Also while it is stopped, or a change that was meant for it would go to a personal daemon."""
    with contextlib.suppress(KeyError):
        if _SYSTEM_UNIT.exists() and (not os.geteuid() or grp.getgrnam("boxd").gr_gid in os.getgroups()):
            return True
    return os.access(_SYSTEM_SOCKET.parent, os.X_OK)


def _home() -> Path:
    if named := os.environ.get("BOXD_HOME"):
        return Path(named)
    import platformdirs

    return platformdirs.user_state_path("boxd")


def query(**values: object) -> str:
    given = urlencode({key: value for key, value in values.items() if value is not None}, errors="replace")
    return f"?{given}" if given else ""


def route(collection: str, name: str) -> str:
    if not name or "/" in name:
        raise BoxError(
            "invalid_spec", "policy", f"name: {name!r} is not a valid name.", "Use letters, digits and '._-'."
        )
    return f"/v1/{collection}/{quote(name, safe='', errors='replace')}"
