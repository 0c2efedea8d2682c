"""How long a request through the catalog may take."""

import asyncio
import contextlib
import shlex
from collections.abc import AsyncIterator, Iterator

from boxd import clock
from boxd.errors import ToolTimeoutError
from boxd.model.server import TOOL_TIMEOUT_SEC
from boxd.registry.servers import Servers
from boxd.relay.shared_client import SharedClient

# However often a server reports progress, a request ends after this many times its `tool_timeout_sec`.
_MAX_TIMEOUTS = 10


class TimeLimit:
    """The time of one request. Its server's `tool_timeout_sec` begins anew whenever the server reports progress.

    The time that a user takes to answer a question is not counted.
    """

    def __init__(self, servers: Servers, server: str) -> None:
        self.has_run_out = False
        self._servers = servers
        self._server = server
        self._seconds = self._saved_seconds()
        self._began_at = clock.now()
        self._last_sign_at = self._began_at
        self._open_questions = 0
        self._asking_since = 0.0
        self._timer: asyncio.TimerHandle | None = None

    @contextlib.asynccontextmanager
    async def enforced(self, client: SharedClient) -> AsyncIterator[None]:
        """Cancel the block when the time is over, and raise ToolTimeoutError. `client` is the one that asks."""
        try:
            async with asyncio.timeout(None) as timeout:
                self._timer = asyncio.get_running_loop().call_later(self._seconds, self._check, timeout)
                yield
        except TimeoutError:
            process = client.shared.process
            if process is None:
                raise self._error() from None
            raise client.visible_part_of(await process.outlived_limits.explain_timeout(self._error())) from None
        finally:
            if self._timer:
                self._timer.cancel()

    def note_progress(self) -> None:
        self._last_sign_at = clock.now()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Stop the clock during the block, in which the server waits for a user."""
        if not self._open_questions:
            self._asking_since = clock.now()
        self._open_questions += 1
        try:
            yield
        finally:
            self._open_questions -= 1
            if not self._open_questions:
                self._began_at += clock.now() - self._asking_since
                self.note_progress()

    def _check(self, timeout: asyncio.Timeout) -> None:
        # An edit can give a running call more time, but takes none away.
        self._seconds = max(self._seconds, self._saved_seconds())
        deadline = min(self._last_sign_at + self._seconds, self._began_at + _MAX_TIMEOUTS * self._seconds)
        if self._open_questions:
            deadline = clock.now() + self._seconds

        if deadline > clock.now():
            self._timer = asyncio.get_running_loop().call_at(deadline, self._check, timeout)
        else:
            self.has_run_out = True
            timeout.reschedule(deadline)

    def _saved_seconds(self) -> float:
        spec = self._servers.saved_spec(self._server)
        return (spec.tool_timeout_sec or TOOL_TIMEOUT_SEC) if spec else 0

    def _error(self) -> ToolTimeoutError:
        longest = _MAX_TIMEOUTS * self._seconds
        message = f"The call was cancelled, having had no answer in {self._seconds:g} s."
        if self._last_sign_at + self._seconds > self._began_at + longest:
            message = f"The call was cancelled after {longest:g} s, which is the most that its progress can earn it."
        command = f"boxd edit {shlex.quote(self._server)} --tool-timeout {2 * self._seconds:g}"
        return ToolTimeoutError(message, f"If it is only slow, run `{command}`.")
