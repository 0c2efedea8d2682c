"""The sessions of clients before MCP 2026-07-28. Each belongs to the caller that opened it, and to one route."""

import asyncio
import contextlib
import heapq
import secrets
from collections.abc import Callable, Coroutine, Hashable, Iterator, Mapping
from http import HTTPStatus
from typing import Any

from mcp.types import JSONRPCRequest
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from boxd import clock, shares
from boxd.api.bodies import McpBody
from boxd.api.services import services_of
from boxd.api.streamable.posts import HttpRefusalError, read_post, require_event_stream
from boxd.api.streamable.transport import SessionTransport
from boxd.model.config import Config
from boxd.registry.agents import Caller
from boxd.shares import Stake, Use
from boxd.tasks import Tasks, first_of
from boxd.tenants import Tenant

# Answers the messages of a session, which ends when this returns.
Serve = Callable[[SessionTransport], Coroutine[Any, Any, None]]

_NO_SESSION = "Without an Mcp-Session-Id, send `initialize`, or name a version that needs none."
_ENDED = "The session has ended. Send `initialize` for a new one."


class HttpSession:
    """One session. It ends at a DELETE, or once it has had no HTTP request open for `idle_sec`.

    `target` is what its route serves: a server's name, or a part of the catalog.
    """

    def __init__(self, caller: Caller, target: Hashable, idle_sec: float) -> None:
        self.id = secrets.token_hex(16)
        self.caller = caller
        self.target = target
        self.transport = SessionTransport(self.id)
        self._idle_sec = idle_sec
        self._http_requests = 0
        self._posts = 0
        self._used_at = clock.now()
        self._idle_timer: asyncio.TimerHandle | None = None

    def use(self) -> Use:
        """What would be lost if it gave way. A GET that only listens is no running call."""
        return Use(Stake.CALL if self._posts else Stake.CLIENT, self._used_at)

    @property
    def seems_abandoned(self) -> bool:
        """Whether its client neither listens nor has asked anything for long. Many leave without a DELETE."""
        return not self._http_requests and shares.is_long_idle(self.use())

    def set_idle_timeout(self, seconds: float) -> None:
        self._idle_sec = seconds
        self._restart_idle_timer()

    async def run(self, serve: Serve) -> None:
        """Serve the session until it ends."""
        self._restart_idle_timer()
        try:
            await first_of(serve(self.transport), self._until_closed())
        finally:
            self.transport.close()
            self._restart_idle_timer()

    async def handle(self, request: Request, body: McpBody, scope: Scope, receive: Receive, send: Send) -> None:
        """Answer one of the session's HTTP requests. Raises HttpRefusalError for one that is not allowed."""
        if self.transport.closed.is_set():
            raise HttpRefusalError(HTTPStatus.NOT_FOUND, _ENDED)
        with self._in_use():
            if request.method == "POST":
                with self._posting():
                    await self.transport.post(read_post(request, body), scope, receive, send)
            elif request.method == "GET":
                require_event_stream(request)
                await self.transport.listen(receive, send)
            else:
                self.transport.close()
                await Response()(scope, receive, send)

    async def _until_closed(self) -> None:
        await self.transport.closed.wait()

    @contextlib.contextmanager
    def _in_use(self) -> Iterator[None]:
        self._http_requests += 1
        self._restart_idle_timer()
        try:
            yield
        finally:
            self._http_requests -= 1
            self._restart_idle_timer()

    @contextlib.contextmanager
    def _posting(self) -> Iterator[None]:
        self._posts += 1
        try:
            yield
        finally:
            self._posts -= 1
            self._used_at = clock.now()

    def _restart_idle_timer(self) -> None:
        """Stop the timer, and start it again if the session is idle."""
        if self._idle_timer:
            self._idle_timer.cancel()
            self._idle_timer = None
        if not self._http_requests and not self.transport.closed.is_set():
            self._idle_timer = asyncio.get_running_loop().call_later(self._idle_sec, self.transport.close)


class HttpSessions:
    """All the open sessions, of which there are at most `limits.max_http_sessions`."""

    def __init__(self, config: Callable[[], Config], tasks: Tasks) -> None:
        self._config = config
        self._tasks = tasks
        # By their ids, the oldest first.
        self._sessions: dict[str, HttpSession] = {}
        self._by_tenant: dict[Tenant, set[HttpSession]] = {}
        self._with_own_process: set[HttpSession] = set()

    def open(
        self, request: Request, body: McpBody, caller: Caller, target: Hashable, serve: Serve, idle_sec: float | None
    ) -> HttpSession:
        """Open a session for a request that names none, which must be an `initialize`."""
        message = read_post(request, body).message if request.method == "POST" else None
        if not (isinstance(message, JSONRPCRequest) and message.method == "initialize"):
            raise HttpRefusalError(HTTPStatus.BAD_REQUEST, _NO_SESSION)
        own_limit = services_of(request).agents.limits_of(caller.agent).max_connections if caller.agent else None
        self._make_room_for(caller.tenant, own_limit)

        session = HttpSession(caller, target, idle_sec or self._config().limits.http_session_idle_sec)
        self._sessions[session.id] = session
        self._by_tenant.setdefault(caller.tenant, set()).add(session)
        if idle_sec:
            self._with_own_process.add(session)
        task = self._tasks.spawn(session.run(serve))
        task.add_done_callback(lambda _: self._forget(session))
        return session

    def find(self, session_id: str, caller: Caller, target: Hashable) -> HttpSession:
        """Return a session. Another caller's, or another route's, is refused just as one that does not exist."""
        session = self._sessions.get(session_id)
        if session is None or session.caller != caller or session.target != target:
            raise HttpRefusalError(HTTPStatus.NOT_FOUND, _ENDED)
        return session

    def dismiss(self, token: str) -> None:
        """End the sessions that were opened with this token."""
        for session in self._sessions.values():
            if session.caller.token == token:
                session.transport.close()

    def follow_idle_timeouts(self, seconds: Mapping[str, float]) -> None:
        """Apply new timeouts, by the name of their server, to the sessions that have a process of their own."""
        for session in self._with_own_process:
            if isinstance(session.target, str) and session.target in seconds:
                session.set_idle_timeout(seconds[session.target])

    def _make_room_for(self, tenant: Tenant, own_limit: int | None) -> None:
        """See that a tenant may have one more session, or raise. `own_limit` is the agent's `max_connections`."""
        held = len(self._by_tenant.get(tenant, ()))
        if own_limit and held >= own_limit and not self._end_abandoned(tenant, held - own_limit + 1):
            raise shares.own_limit_error("HTTP sessions", "max_connections", own_limit, tenant.name, held)
        limit = self._config().limits.max_http_sessions
        if len(self._sessions) < limit:
            return
        chosen = shares.choose_in_use(self._by_tenant, tenant, HttpSession.use)
        if chosen:
            self._end(chosen)
        elif not self._end_abandoned(tenant, 1):
            raise shares.full_error("HTTP sessions", "max_http_sessions", limit, tenant, held)

    def _end_abandoned(self, tenant: Tenant, count: int) -> bool:
        """End that many of a tenant's abandoned sessions, the longest idle first. With fewer, end none and say so."""
        abandoned = [session for session in self._by_tenant.get(tenant, ()) if session.seems_abandoned]
        if len(abandoned) < count:
            return False
        for session in heapq.nsmallest(count, abandoned, key=HttpSession.use):
            self._end(session)
        return True

    def _end(self, session: HttpSession) -> None:
        self._forget(session)
        session.transport.close()

    def _forget(self, session: HttpSession) -> None:
        if self._sessions.pop(session.id, None) is None:
            return
        self._with_own_process.discard(session)
        tenant = session.caller.tenant
        self._by_tenant[tenant].remove(session)
        if not self._by_tenant[tenant]:
            del self._by_tenant[tenant]
