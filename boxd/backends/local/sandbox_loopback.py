"""Connects the daemon to a port on a sandbox's loopback, with sockets that were made in the sandbox's network."""

import asyncio
import contextlib
import socket
from pathlib import Path

from boxd.backends.local.helper_sockets import HelperFailedError, RunHelper, fetch_sockets
from boxd.backends.streams import SocketStream
from boxd.errors import SessionFailedError
from boxd.tasks import Tasks

_LOOPBACK_ADDRESSES = {socket.AF_INET: "127.0.0.1", socket.AF_INET6: "::1"}
# A socket serves one attempt, and a run of the helper may cost a container. So each run makes this many of each family.
_SOCKETS_AT_ONCE = 16
_CONNECT_TIMEOUT_SEC = 10


class SandboxLoopback:
    """The way in to one sandbox's loopback. It costs nothing until it is used. Close it before `directory` goes."""

    def __init__(self, directory: Path, run_helper: RunHelper) -> None:
        self._directory = directory
        self._run_helper = run_helper
        # Each entry has the sockets for one connection: one for IPv4, and one for IPv6 if the kernel has that.
        self._spares: list[list[socket.socket]] = []
        self._tasks = Tasks()
        self._fetching: asyncio.Task[None] | None = None
        self._is_closed = False

    async def connect(self, port: int) -> SocketStream | None:
        """Do what `Session.connect` promises."""
        while not self._spares:
            if self._is_closed:
                return None
            await self._wait_for_more_spares()

        candidates = self._spares.pop()
        try:
            for candidate in list(candidates):
                if await _try_to_connect(candidate, port):
                    reader, writer = await asyncio.open_connection(sock=candidate)
                    candidates.remove(candidate)
                    return SocketStream(reader, writer)
            return None
        finally:
            for unused in candidates:
                unused.close()

    async def close(self) -> None:
        """Stop the helper and close the spare sockets. The connections that were made are their callers' to close."""
        self._is_closed = True
        await self._tasks.close()
        while self._spares:
            for spare in self._spares.pop():
                spare.close()

    async def _wait_for_more_spares(self) -> None:
        """Run the helper, or wait for the run that another connection has begun."""
        if self._fetching is None or self._fetching.done():
            self._fetching = self._tasks.spawn(self._fetch_spares())
        fetching = self._fetching
        await asyncio.wait([fetching])
        if not fetching.cancelled():
            fetching.result()

    async def _fetch_spares(self) -> None:
        try:
            sockets = await fetch_sockets(self._directory, self._run_helper, [f"unconnected:{_SOCKETS_AT_ONCE}"])
        except HelperFailedError as error:
            raise SessionFailedError(
                f"The sandbox's loopback could not be reached ({error}).", "`boxd doctor` checks the gate's helper."
            ) from None

        for each in sockets:
            if each.family == socket.AF_INET:
                self._spares.append([])
            self._spares[-1].append(each)


async def _try_to_connect(candidate: socket.socket, port: int) -> bool:
    candidate.setblocking(False)
    with contextlib.suppress(OSError):
        async with asyncio.timeout(_CONNECT_TIMEOUT_SEC):
            await asyncio.get_running_loop().sock_connect(candidate, (_LOOPBACK_ADDRESSES[candidate.family], port))
        # If nothing listens and the kernel picks that very port for our end, the socket connects to itself.
        return bool(candidate.getsockname()[1] != port)
    return False
