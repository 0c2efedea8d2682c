"""The sessions of legacy clients. Each belongs to the caller that opened it, and to one route."""

import asyncio
import contextlib
import secrets
from collections import Counter
from collections.abc import Awaitable, Callable, Hashable
from typing import Any

from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from boxd.api.streamable.transport import Transport
from boxd.errors import CapacityError
from boxd.relay.messages import INVALID_REQUEST, parse, refusal
from boxd.runtime.agents import Caller
from boxd.spec.config import Config
from boxd.tasks import Tasks

# It is given the SDK's two streams, and the session ends when it returns.
Serve = Callable[[Any, Any], Awaitable[None]]

_LAST_REPLIES_SEC = 5


class _Session:
    def __init__(self, owner: tuple[Caller, Hashable], serve: Serve, idle_sec: float, tasks: Tasks) -> None:
        self.id = secrets.token_hex(16)
        self.owner = owner
        self._transport = Transport(self.id, idle_timeout=idle_sec)
        self._connected = asyncio.Event()
        self._posts = 0
        self._is_established = False
        self.task = tasks.spawn(self._run(serve))
        self.task.add_done_callback(lambda _: self._connected.set())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def noting(message: Message) -> None:
            self._is_established |= message.get("status") == 200
            await send(message)

        self._posts += scope["method"] == "POST"
        try:
            await self._connected.wait()
            await self._transport.handle_request(scope, receive, noting)
        finally:
            self._posts -= scope["method"] == "POST"
            if self._transport.is_terminated or not self._is_established:
                self.task.cancel()

    async def _run(self, serve: Serve) -> None:
        try:
            async with self._transport.connect() as streams:
                self._connected.set()
                assert self._transport.idle_scope
                with self._transport.idle_scope:
                    await serve(*streams)
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_LAST_REPLIES_SEC):
                        while self._posts:
                            await asyncio.sleep(0.02)
        finally:
            await self._transport.terminate()


class HttpSessions:
    def __init__(self, config: Callable[[], Config], tasks: Tasks) -> None:
        self._config = config
        self._tasks = tasks
        self._sessions: dict[str, _Session] = {}

    def open(self, body: bytes, caller: Caller, target: Hashable, serve: Serve, idle_sec: float | None) -> ASGIApp:
        if [message.get("method") for message in parse(body.decode(errors="replace")) or ()] != ["initialize"]:
            return _refusal(400, "Without an Mcp-Session-Id, send `initialize`, or name a version that needs none.")
        limits = self._config().limits
        if len(self._sessions) >= limits.max_http_sessions and not self._take_from_the_largest(caller):
            raise CapacityError(
                f"All {limits.max_http_sessions} HTTP sessions are in use.",
                "Have clients end theirs, or raise limits.max_http_sessions in boxd.toml.",
            )
        session = _Session((caller, target), serve, idle_sec or limits.http_session_idle_sec, self._tasks)
        self._sessions[session.id] = session
        session.task.add_done_callback(lambda _: self._sessions.pop(session.id, None))
        return session

    def _take_from_the_largest(self, caller: Caller) -> bool:
        """End the oldest session of whoever has far more than this caller, so that none can shut out the rest."""
        counts = Counter(session.owner[0] for session in self._sessions.values())
        ((largest, most),) = counts.most_common(1)
        if most <= counts[caller] + 1:
            return False
        self._sessions.pop(next(key for key, each in self._sessions.items() if each.owner[0] == largest)).task.cancel()
        return True

    def find(self, session_id: str, caller: Caller, target: Hashable) -> ASGIApp:
        if (session := self._sessions.get(session_id)) and session.owner == (caller, target):
            return session
        return _refusal(404, "The session has ended. Send `initialize` for a new one.")

    def dismiss(self, token: str) -> None:
        for session in self._sessions.values():
            if session.owner[0].token == token:
                session.task.cancel()


def _refusal(status: int, text: str) -> ASGIApp:
    return JSONResponse(refusal(None, INVALID_REQUEST, text), status)
