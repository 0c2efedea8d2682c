"""When a personal daemon exits: once it is idle, or once its clients have left after an upgrade."""

import asyncio
import contextlib
import logging
import re
import sys
import time
from collections.abc import Awaitable, Callable
from pathlib import Path

from starlette.types import ASGIApp, Receive, Scope, Send

import boxd
from boxd.daemon.wiring import Parts
from boxd.errors import BoxdError
from boxd.model.home import Home

logger = logging.getLogger("boxd")

_LOOK_SEC = 0.5


class IdleExit:
    def __init__(self, home: Home, parts: Parts, reload: Callable[[], Awaitable[list[str]]]) -> None:
        self._home = home
        self._parts = parts
        self._reload = reload
        self._clients = 0
        self._active_at = time.monotonic()
        self._outdated = False
        loaded = (module.__file__ for name, module in sys.modules.items() if name.partition(".")[0] == "boxd")
        self._code = {Path(file): _identity(Path(file)) for file in loaded if file}
        self._config = _identity(home.config)

    def watching(self, app: ASGIApp) -> ASGIApp:
        async def watched(scope: Scope, receive: Receive, send: Send) -> None:
            # A newer boxd may have been installed somewhere else, leaving this one's files as they were.
            if scope["server"][1] is None and (client := dict(scope["headers"]).get(b"boxd-version")):
                self._outdated |= _release(client.decode(errors="replace")) > _release(boxd.__version__)
            self._clients += 1
            try:
                await self._follow_config()
                await app(scope, receive, send)
            finally:
                self._clients -= 1
                self._active_at = time.monotonic()

        return watched

    async def due(self) -> None:
        """Return when it is time to go. By then no client can find the socket."""
        aside = self._home.socket.with_suffix(".leaving")
        while True:
            await asyncio.sleep(_LOOK_SEC)
            self._outdated |= not self._home.socket.exists()  # No client could find this one.
            if not self._may_go():
                continue
            if not self._home.socket.exists():
                return
            # A client may be connecting just now. Later ones start another daemon, which waits for this one's lock.
            self._home.socket.rename(aside)
            try:
                await asyncio.sleep(_LOOK_SEC / 2)
                if self._may_go():
                    logger.info("Exiting, %s", "to be replaced" if self._outdated else "since nothing uses it")
                    return
                aside.rename(self._home.socket)
            finally:
                aside.unlink(missing_ok=True)

    def _may_go(self) -> bool:
        self._outdated |= any(_identity(file) != was for file, was in self._code.items())
        is_wanted = not self._outdated and self._home.state.exists()
        if self._clients or self._parts.is_busy or (is_wanted and self._parts.warm.is_wanted):
            self._active_at = time.monotonic()
        patience = self._parts.services.config().limits.daemon_idle_sec if is_wanted else 0
        return time.monotonic() - self._active_at > max(patience, _LOOK_SEC)

    async def _follow_config(self) -> None:
        """Its user did not start this daemon, and should not have to think of restarting it."""
        if (config := _identity(self._home.config)) != self._config:
            self._config = config
            try:
                if "backend" in await self._reload():
                    self._outdated = True
            except BoxdError:
                self._outdated = True  # Starting the next one shows the user that error.


def _identity(file: Path) -> tuple[int, int] | None:
    with contextlib.suppress(OSError):
        found = file.stat()
        return found.st_ino, found.st_mtime_ns
    return None


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d{1,9}", version)[:3]]
