"""A remote server as a process: lines on its stdin go out over HTTP, and the answers come back as lines.

So the relay, sharing and the catalog treat it as they do any other server. `streamable` and `sse` are MCP's two HTTP
transports. Both make their requests through `http`, and exchange messages with the daemon through `stdio`.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from signal import Signals
from typing import Self

from boxd.backends import Exit, ExitReason, LimitsHit
from boxd.backends.streams import AsyncioWriter
from boxd.errors import BoxdError, InputEndedError, Phase, RemoteFailedError
from boxd.logins import RequestTokens, TrustedCertificates
from boxd.policy.plan import RemotePlan
from boxd.streams import open_pipe
from boxd.supervisor.buffers import Holding
from boxd.supervisor.remote.headers import MirroredArguments
from boxd.supervisor.remote.http import CHECK_THE_SERVER, RemoteHttp, connection_failure
from boxd.supervisor.remote.sse import SseTransport
from boxd.supervisor.remote.stdio import RemoteStdio
from boxd.supervisor.remote.streamable import NoStreamableHttpError, StreamableTransport
from boxd.tasks import first_of

_PIPE_BUFFER_BYTES = 64 * 1024


class Remote:
    """A connection to a remote server, which is a `backends.Process` like one in a sandbox.

    `mirrored` outlasts it, since a client that has listed the tools need not do so for each connection.
    """

    stdin: AsyncioWriter
    stdout: asyncio.StreamReader

    def __init__(
        self,
        plan: RemotePlan,
        max_message_bytes: int,
        mirrored: MirroredArguments,
        certificates: TrustedCertificates,
        tokens: RequestTokens | None = None,
    ) -> None:
        self.stderr = asyncio.StreamReader()
        self._plan = plan
        # The relay fails a message that is above the limit by itself, and gives up only at twice that.
        self._max_bytes = 2 * max_message_bytes
        self._mirrored = mirrored
        self._certificates = certificates
        self._tokens = tokens
        self._failure: BoxdError | None = None
        self._over = asyncio.Event()
        self._pipe_ends: list[asyncio.StreamWriter] = []

    @contextlib.asynccontextmanager
    async def opened(self) -> AsyncIterator[Self]:
        """Carry messages for as long as the block runs."""
        try:
            self._input, stdin = await open_pipe(_PIPE_BUFFER_BYTES, self._pipe_ends)
            self.stdin = AsyncioWriter(stdin)
            self.stdout, self._output = await open_pipe(_PIPE_BUFFER_BYTES, self._pipe_ends)
        except BaseException:
            self.close()
            raise
        self._task = asyncio.create_task(self._run())
        try:
            yield self
        finally:
            self._task.cancel()
            await asyncio.wait([self._task])

    def ending(self, phase: Phase) -> BoxdError:
        """Why the connection has ended."""
        if self._failure is None and self._input.at_eof():
            return InputEndedError()
        error = self._failure or RemoteFailedError(f"The connection to {self._plan.host} has ended.", CHECK_THE_SERVER)
        error.phase = phase
        return error

    async def wait(self) -> None:
        await self._over.wait()

    async def signal(self, number: Signals) -> None:
        """Any signal ends the connection."""
        self._over.set()

    async def stop(self, grace_sec: float) -> Exit:
        """End the connection. The server has `grace_sec` to hear that its session is over."""
        self._over.set()
        await asyncio.wait([self._task], timeout=grace_sec)
        self._task.cancel()
        await asyncio.wait([self._task])
        self._output.close()
        self.stderr.feed_eof()
        # Like a program, it has ended well if it has read all of its input.
        return Exit(ExitReason.EXITED, 0) if self._input.at_eof() else Exit(ExitReason.SESSION_LOST)

    def close(self) -> None:
        while self._pipe_ends:
            self._pipe_ends.pop().transport.abort()

    async def limits_hit(self) -> LimitsHit:
        return LimitsHit()

    async def usage(self) -> None:
        return None

    async def _run(self) -> None:
        holding = Holding(self._fail)
        stdio = RemoteStdio(self._input, self._output, self._max_bytes, holding)
        try:
            tls = await self._certificates.context()
            async with contextlib.aclosing(RemoteHttp(self._plan, tls, self._max_bytes, holding, self._tokens)) as http:
                streamable = StreamableTransport(http, stdio, self._mirrored)
                await first_of(self._carry(streamable, SseTransport(http, stdio)), self.wait())
                # This may be slow, so it comes after `wait` has returned.
                await streamable.end_session()
        except Exception as error:  # Such as a CA file in the daemon's environment that cannot be read.
            self._fail(error)
        finally:
            holding.close()

    async def _carry(self, streamable: StreamableTransport, sse: SseTransport) -> None:
        """Carry messages until stdin ends, or the connection fails."""
        try:
            try:
                await streamable.run()
            except NoStreamableHttpError as refusal:
                await sse.run(refusal.handshake)
        except Exception as error:
            self._fail(error)
        self._over.set()

    def _fail(self, error: Exception) -> None:
        if self._failure is None:
            self._failure = error if isinstance(error, BoxdError) else connection_failure(self._plan.host, error)
        self._over.set()
