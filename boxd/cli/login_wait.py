"""Keeps a command's own timeouts from ending a request while its server waits for the user to log in."""

import asyncio
import contextlib
import shlex
from collections.abc import AsyncIterator

from boxd.client import BoxError
from boxd.telemetry.login_addresses import LOGIN_WAIT_SEC


class LoginWait:
    """The timeouts of one command. The first login that comes while any of them runs makes those longer."""

    def __init__(self, server: str) -> None:
        # Whether the server has shown a login address.
        self.has_begun = False
        self._server = server
        self._running: list[asyncio.Timeout] = []
        self._extended: list[asyncio.Timeout] = []

    def begin(self) -> None:
        """Take note that the server has shown a login address."""
        self.has_begun = True
        if self._extended:
            return
        self._extended = [timeout for timeout in self._running if not timeout.expired()]
        for timeout in self._extended:
            postpone(timeout, LOGIN_WAIT_SEC)

    @contextlib.asynccontextmanager
    async def timeout(self, seconds: float) -> AsyncIterator[asyncio.Timeout]:
        """Like `asyncio.timeout`. If it runs out although it was made longer, it raises `login_required`."""
        timeout = asyncio.timeout(seconds)
        self._running.append(timeout)
        try:
            async with timeout:
                yield timeout
        except TimeoutError:
            if timeout not in self._extended:
                raise
            message = "The server asked for a login, and has not answered since."
            logs = shlex.join(["boxd", "logs", self._server])
            hint = f"Run this again, and open the new address. If you did log in, see `{logs}`."
            raise BoxError("login_required", "run", message, hint) from None
        finally:
            self._running.remove(timeout)


def postpone(timeout: asyncio.Timeout, seconds: float) -> None:
    """Give a timeout that is running at least this long from now."""
    wanted = asyncio.get_running_loop().time() + seconds
    timeout.reschedule(max(wanted, timeout.when() or wanted))
