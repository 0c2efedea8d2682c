"""Decides when a personal daemon exits: once it has been idle for long, or once it is outdated and has no client."""

import asyncio
import logging
import re
import sys
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

from starlette.types import ASGIApp, Receive, Scope, Send

import boxd
from boxd import clock
from boxd.daemon.wiring import Parts
from boxd.errors import BoxdError
from boxd.model.home import Home

logger = logging.getLogger("boxd")

# Nothing tells the daemon that its files have been replaced or removed, so it looks this often.
_CHECK_INTERVAL_SEC = 0.5
# How long a client that has just connected gets to send its request.
_LAST_CLIENT_WAIT_SEC = 0.25


@dataclass(frozen=True)
class _FileVersion:
    """What changes when a file is edited or replaced."""

    inode: int
    modified_at_ns: int


class IdleExit:
    """Watches a personal daemon's requests and files, to tell when it should exit.

    Its user did not start this daemon, and should not have to think of restarting it. So an edited config is reloaded
    at the next request. And a daemon that is outdated, as after an upgrade, exits as soon as nothing uses it, so that
    the next client starts a new one.
    """

    def __init__(self, home: Home, parts: Parts, reload: Callable[[], Awaitable[list[str]]]) -> None:
        """`reload` reloads the config, and returns the keys whose change waits for a restart."""
        self._home = home
        self._parts = parts
        self._reload = reload
        self._open_requests = 0
        self._last_active_at = clock.now()
        self._is_outdated = False
        self._code_versions = {file: _file_version(file) for file in _loaded_source_files()}
        self._config_version = _file_version(home.config)

    def watch_requests(self, app: ASGIApp) -> ASGIApp:
        """Wrap the app, so that each request counts as activity and is served under the latest config."""

        async def watched_app(scope: Scope, receive: Receive, send: Send) -> None:
            # A newer boxd may have been installed somewhere else, leaving this one's files as they were.
            if _is_from_newer_boxd(scope):
                self._is_outdated = True

            self._open_requests += 1
            try:
                await self._reload_config_if_edited()
                await app(scope, receive, send)
            finally:
                self._open_requests -= 1
                self._last_active_at = clock.now()

        return watched_app

    async def wait_until_due(self) -> None:
        """Return when the daemon should exit. By then no client can find its socket."""
        while True:
            await asyncio.sleep(_CHECK_INTERVAL_SEC)
            if not self._home.socket.exists():
                # No new client could find this daemon.
                self._is_outdated = True
            if self._may_exit() and await self._withdraw_socket():
                return

    async def _withdraw_socket(self) -> bool:
        """Remove the socket and return True, unless a client turns up at the last moment."""
        socket = self._home.socket
        if not socket.exists():
            return True

        # A client may be connecting just now, so the socket is only moved aside at first. A later client starts another
        # daemon, which waits for this one's lock.
        moved_socket = socket.with_suffix(".leaving")
        socket.rename(moved_socket)
        try:
            await asyncio.sleep(_LAST_CLIENT_WAIT_SEC)
            if not self._may_exit():
                moved_socket.rename(socket)
                return False
        finally:
            moved_socket.unlink(missing_ok=True)

        logger.info("Exiting, %s", "to be replaced" if self._is_outdated else "since nothing uses it")
        return True

    def _may_exit(self) -> bool:
        """Take note of the daemon's state now, and tell whether it has been idle for long enough."""
        if self._has_code_changed():
            self._is_outdated = True
        is_worth_keeping = not self._is_outdated and self._home.state.exists()

        keeps_warm_processes = is_worth_keeping and self._parts.warm.is_wanted
        if self._open_requests or self._parts.is_busy or keeps_warm_processes:
            self._last_active_at = clock.now()

        allowed_idle_sec = self._parts.services.config().limits.daemon_idle_sec if is_worth_keeping else 0
        idle_sec = clock.now() - self._last_active_at
        return idle_sec > max(allowed_idle_sec, _CHECK_INTERVAL_SEC)

    def _has_code_changed(self) -> bool:
        return any(_file_version(file) != version for file, version in self._code_versions.items())

    async def _reload_config_if_edited(self) -> None:
        version = _file_version(self._home.config)
        if version == self._config_version:
            return
        self._config_version = version

        try:
            waiting_keys = await self._reload()
        except BoxdError:
            # The next daemon will fail to start with the same error, and that shows it to the user.
            self._is_outdated = True
            return
        if "backend" in waiting_keys:
            self._is_outdated = True


def _loaded_source_files() -> list[Path]:
    """Return the files of those modules of boxd that have been imported."""
    files = []
    for name, module in sys.modules.items():
        package = name.partition(".")[0]
        if package == "boxd" and module.__file__:
            files.append(Path(module.__file__))
    return files


def _file_version(file: Path) -> _FileVersion | None:
    try:
        status = file.stat()
    except OSError:
        return None
    return _FileVersion(status.st_ino, status.st_mtime_ns)


def _is_from_newer_boxd(scope: Scope) -> bool:
    """Tell whether a request has come over the Unix socket from a newer release of boxd than this one."""
    _, port = scope["server"]
    if port is not None:
        return False

    client_version = dict(scope["headers"]).get(b"boxd-version")
    if not client_version:
        return False
    return _release_numbers(client_version.decode(errors="replace")) > _release_numbers(boxd.__version__)


def _release_numbers(version: str) -> list[int]:
    """Return the major, minor and patch numbers of a version."""
    numbers = re.findall(r"\d{1,9}", version)
    return [int(number) for number in numbers[:3]]
