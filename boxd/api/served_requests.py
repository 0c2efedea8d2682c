"""Keeps track of the requests and WebSockets that are being served, to share them out and to end a revoked token's."""

import asyncio
import contextlib
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field

from starlette.types import ASGIApp, Message, Receive, Scope, Send
from websockets.frames import CloseCode

from boxd import clock, shares
from boxd.api.replies import JsonLines, close_reason, error_response
from boxd.errors import BoxdError, CapacityError
from boxd.registry.tokens import ended_error
from boxd.shares import Stake, Use
from boxd.store import Token
from boxd.tenants import Tenant

# How long a client has to take the message that says why its request has been ended.
_CLOSE_WAIT_SEC = 5
# An admin may have this many connections even if nobody gives way.
_ADMINS_OWN_CONNECTIONS = 16
# How many requests may be let in past a limit in case they free a place, for one tenant and for all.
_OVERDRAFT_OF_A_TENANT = 8
_OVERDRAFT_OF_ALL = 128
# Connections may have a third of the daemon's open files, since each may need a process too.
_FILES_FOR_A_CONNECTION = 3


def _never_idle() -> None:
    return None


@dataclass(eq=False)
class ServedRequest:
    """One HTTP request or WebSocket, while the app serves it."""

    token: Token | None
    # None if it counts in no share. An admin's own requests never give way, and an edit is never cut short.
    tenant: Tenant | None = None
    began_at: float = field(default_factory=clock.now)
    # Whether it is the GET on which an MCP session listens. Its client opens that again when it ends.
    only_listens: bool = False
    # Set if it was let in past a limit. Its route must then give this error for anything but an end of earlier work.
    refusal: CapacityError | None = None
    # Since when it has had no call running, or None while it has one.
    idle_since: Callable[[], float | None] = _never_idle
    # This never runs out by itself. Making it run out is how the request is cancelled.
    deadline: asyncio.Timeout = field(default_factory=lambda: asyncio.timeout(None))
    ended_with: BoxdError | None = None
    is_over: bool = False

    def use(self) -> Use:
        since = self.began_at if self.only_listens else self.idle_since()
        return Use(Stake.CALL, self.began_at) if since is None else Use(Stake.CLIENT, since)

    def end(self, error: BoxdError) -> None:
        """Cancel the request, and have its client told why. Only the first reason counts."""
        if self.ended_with is None and not self.is_over:
            self.ended_with = error
            self.deadline.reschedule(0)


# An edit runs in a task of its own, which inherits this from its request. The reference is weak, since the request
# refers to its task, and a cycle would keep both until a garbage collection.
_current_request: ContextVar[Callable[[], ServedRequest | None]] = ContextVar("current_request", default=lambda: None)


def current_request() -> ServedRequest | None:
    """Return the request on whose behalf this task runs, if there is one."""
    dereference = _current_request.get()
    return dereference()


def report_idleness(idle_since: Callable[[], float | None]) -> None:
    """Say how to tell that the request which is being served is idle. Otherwise it counts as a running call."""
    request = current_request()
    if request:
        request.idle_since = idle_since


class ServedRequests:
    """The HTTP requests and WebSockets that are being served. Its length is their number."""

    def __init__(self) -> None:
        self._requests: set[ServedRequest] = set()
        # Those that count against `limits.max_connections`, and how many they are.
        self._by_tenant: dict[Tenant, set[ServedRequest]] = {}
        self._in_shares = 0
        self._overdrawn: set[ServedRequest] = set()

    def __len__(self) -> int:
        return len(self._requests)

    def tenants(self) -> Iterator[Tenant]:
        """The tenant of each connection that counts against `limits.max_connections`."""
        return (request.tenant for request in self._requests if request.tenant)

    def make_room(self, request: ServedRequest, limit: int, own_limit: int | None, *, is_admin: bool) -> None:
        """Find room in its tenant's share for a request, or raise CapacityError. Call `serve` at once afterwards.

        `own_limit` is the agent's `max_connections`. A request that only listens is not counted against it, since its
        session is. Nor does one keep out its tenant's other requests, or the tenant's sessions could make no call.
        """
        assert request.tenant
        tenant = request.tenant
        own = self._by_tenant.get(tenant, set())
        if own_limit and len(own) >= own_limit and not request.only_listens:
            counted = sum(not each.only_listens for each in own)
            if counted >= own_limit:
                raise shares.own_limit_error("connections", "max_connections", own_limit, tenant.name, counted)
        places = shares.within_open_files(limit, _FILES_FOR_A_CONNECTION)
        if self._in_shares < places:
            return

        chosen = shares.choose_in_use(self._by_tenant, tenant, ServedRequest.use)
        if chosen is None and not request.only_listens:
            chosen = min((each for each in own if each.only_listens), key=ServedRequest.use, default=None)
        if chosen and chosen.tenant:
            loser = chosen.tenant
            chosen.end(shares.gave_way_error("connections", "max_connections", loser, len(self._by_tenant[loser])))
            self._take_out_of_its_share(chosen)
        elif not is_admin or len(own) >= min(places, _ADMINS_OWN_CONNECTIONS):
            raise shares.full_error("connections", "max_connections", places, tenant, len(own), limit)

    def overdraw(self, request: ServedRequest, refusal: CapacityError) -> None:
        """Let in a request that has no room, since it may be the cancellation or the answer that makes some.

        Only its body tells. This raises `refusal` if too many such requests are being read already.
        """
        of_its_tenant = sum(each.tenant == request.tenant for each in self._overdrawn)
        if of_its_tenant >= _OVERDRAFT_OF_A_TENANT or len(self._overdrawn) >= _OVERDRAFT_OF_ALL:
            raise refusal
        request.refusal = refusal.with_traceback(None)

    def dismiss(self, token: str) -> int:
        """End the requests that were made with this token, and tell how many there were.

        A token may revoke itself. The request in which it does so is spared, so that it is still answered.
        """
        current = current_request()
        count = 0
        for request in self._requests:
            if request.token and request.token.name == token and request is not current:
                request.end(ended_error(request.token))
                count += 1
        return count

    async def serve(self, request: ServedRequest, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        """Have the app serve one request. If that is ended meanwhile, cancel it and tell the client why."""
        response = _WatchedResponse(request, send, self._take_out_of_its_share)
        try:
            async with request.deadline:
                with self._tracking(request):
                    await app(scope, receive, response.send)
        except TimeoutError:
            if request.ended_with is None:
                raise
        if request.ended_with:
            # The client may have left, may read nothing, or may have had its whole reply.
            with contextlib.suppress(OSError, RuntimeError):
                async with asyncio.timeout(_CLOSE_WAIT_SEC):
                    await response.end_with(request.ended_with, scope, receive)

    @contextlib.contextmanager
    def _tracking(self, request: ServedRequest) -> Iterator[None]:
        self._requests.add(request)
        if request.tenant:
            self._by_tenant.setdefault(request.tenant, set()).add(request)
            self._in_shares += 1
        if request.refusal:
            self._overdrawn.add(request)
        _current_request.set(weakref.ref(request))
        try:
            yield
        finally:
            request.is_over = True
            self._requests.remove(request)
            self._overdrawn.discard(request)
            self._take_out_of_its_share(request)
            # The route's function leads back to the request, and that cycle would keep the whole connection.
            request.idle_since = _never_idle

    def _take_out_of_its_share(self, request: ServedRequest) -> None:
        if request.tenant is None:
            return
        self._by_tenant[request.tenant].remove(request)
        if not self._by_tenant[request.tenant]:
            del self._by_tenant[request.tenant]
        self._in_shares -= 1
        request.tenant = None


class _WatchedResponse:
    """Passes a response on, and notes how far it has got, so that it can be ended with an error at any point."""

    def __init__(self, request: ServedRequest, send: Send, on_complete: Callable[[ServedRequest], None]) -> None:
        self._request = request
        self._on_complete = on_complete
        self._send = send
        self._has_begun = False
        self._content_type = ""

    async def send(self, message: Message) -> None:
        if self._request.ended_with:
            # The app may finish its response before the cancellation reaches it, and the reason must come last.
            return
        for name, value in message.get("headers", ()):
            if name == b"content-type":
                self._content_type = value.decode("latin-1")
        await self._send(message)
        self._has_begun = True
        if message["type"] == "http.response.body" and not message.get("more_body"):
            # The client's next request can come before the app has returned, and must find this place free.
            self._on_complete(self._request)

    async def end_with(self, error: BoxdError, scope: Scope, receive: Receive) -> None:
        """Tell the client why its request has ended, in whichever form the response still allows.

        Most bodies have no room for that once they have begun. The web server then breaks the response off.
        """
        reply = error_response(error)
        if not self._has_begun:
            await reply(scope, receive, self._send)
        elif scope["type"] == "websocket":
            code = CloseCode.TRY_AGAIN_LATER if isinstance(error, CapacityError) else CloseCode.POLICY_VIOLATION
            await self._send({"type": "websocket.close", "code": code, "reason": close_reason(error)})
        elif self._content_type.startswith("text/event-stream"):
            # The error is no JSON-RPC message, so it is sent as a comment.
            await self._send({"type": "http.response.body", "body": b": %s\n\n" % reply.body})
        elif self._content_type == JsonLines.media_type:
            await self._send({"type": "http.response.body", "body": b"%s\n" % reply.body})
