"""Finds the daemon and connects to it."""

import asyncio
import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote, urlsplit

from ._errors import BoxError, unavailable

CONNECT_TIMEOUT_SEC = 10


@dataclass(frozen=True)
class Address:
    # One of the two is set.
    socket: Path | None
    url: str | None
    token: str | None = field(repr=False)

    @classmethod
    def find(cls, url: str | None, token: str | None) -> "Address":
        # BOXD_TOKEN belongs to BOXD_URL, and is never sent to another address.
        if not url or url == os.environ.get("BOXD_URL"):
            url, token = os.environ.get("BOXD_URL"), token or os.environ.get("BOXD_TOKEN")
        token = token.strip() if token else None
        if token and not re.fullmatch(r"[!-~]+", token):
            raise BoxError("unauthorized", "policy", "The token has characters that no token has.", "Copy it again.")
        if not url:
            return cls(_home() / "boxd.sock", None, token)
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
        return {"Authorization": f"Bearer {self.token}"} if self.token else {}

    @contextlib.contextmanager
    def socket_path(self) -> Iterator[str]:
        """The socket by way of its directory's descriptor, since a socket's own path is limited to 107 bytes."""
        assert self.socket
        directory = os.open(self.socket.parent, os.O_PATH)
        try:
            yield f"/proc/self/fd/{directory}/{self.socket.name}"
        finally:
            os.close(directory)

    async def open(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        try:
            async with asyncio.timeout(CONNECT_TIMEOUT_SEC):
                if self.socket:
                    with self.socket_path() as path:
                        return await asyncio.open_unix_connection(path)
                parts = urlsplit(self.base)
                secure = parts.scheme == "https"
                return await asyncio.open_connection(parts.hostname, parts.port or (443 if secure else 80), ssl=secure)
        except OSError as error:
            raise self.unreachable(error) from None

    def unreachable(self, error: OSError) -> BoxError:
        hint = "Start it with `boxd serve`, or set BOXD_URL or BOXD_HOME to the one that runs."
        if isinstance(error, PermissionError):
            hint = "Its socket is open to the daemon's user and to the socket_group in its boxd.toml."
        return unavailable(
            f"No boxd daemon answers at {self.socket or self.url}: {error.strerror or 'timed out'}.", hint
        )


def _home() -> Path:
    if named := os.environ.get("BOXD_HOME"):
        return Path(named)
    import platformdirs

    return platformdirs.user_state_path("boxd")


def route(collection: str, name: str) -> str:
    if not name or "/" in name:
        raise BoxError(
            "invalid_spec", "policy", f"name: {name!r} is not a valid name.", "Use letters, digits and '._-'."
        )
    return f"/v1/{collection}/{quote(name, safe='', errors='replace')}"
