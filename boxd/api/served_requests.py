"""Keeps track of the requests and WebSockets that are being served, to count them and to end a revoked token's."""

import asyncio
import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass

from starlette.types import ASGIApp, Message, Receive, Scope, Send
from websockets.frames import CloseCode

from boxd.api.replies import error_response
from boxd.errors import UnauthorizedError
from boxd.registry.tokens import ended_error
from boxd.store import Token

# How long a client has to take the message that its token was revoked.
_CLOSE_WAIT_SEC = 5


@dataclass(eq=False)
class _ServedRequest:
    """One HTTP request or WebSocket, while the app serves it."""

    # The name of its token, if it has one.
    token: str | None
    # This never runs out by itself. Making it run out is how the request is cancelled.
    deadline: asyncio.Timeout


# An edit runs in a task of its own, which inherits this from its request.
_current_request: ContextVar[_ServedRequest | None] = ContextVar("current_request", default=None)


class ServedRequests:
    """The HTTP requests and WebSockets that are being served. Its length is their number."""

    def __init__(self) -> None:
        self._requests: set[_ServedRequest] = set()

    def __len__(self) -> int:
        return len(self._requests)

    def dismiss(self, token: str) -> int:
        """End the requests that were made with this token, and tell how many there were.

        A token may revoke itself. The request in which it does so is spared, so that it is still answered.
        """
        current = _current_request.get()
        requests = [request for request in self._requests if request.token == token and request is not current]
        for request in requests:
            if not request.deadline.expired():
                request.deadline.reschedule(0)
        return len(requests)

    async def serve(self, token: Token | None, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        """Have the app serve one request. If its token is dismissed meanwhile, cancel it and tell the client why."""
        response = _WatchedResponse(send)
        try:
            async with asyncio.timeout(None) as deadline:
                with self._tracking(_ServedRequest(token.name if token else None, deadline)):
                    await app(scope, receive, response.send if token else send)
        except TimeoutError:
            if token is None or not deadline.expired():
                raise
            # The client may have left, may read nothing, or may have had its whole reply.
            with contextlib.suppress(OSError, RuntimeError):
                async with asyncio.timeout(_CLOSE_WAIT_SEC):
                    await response.end_with(ended_error(token), scope, receive)

    @contextlib.contextmanager
    def _tracking(self, request: _ServedRequest) -> Iterator[None]:
        self._requests.add(request)
        _current_request.set(request)
        try:
            yield
        finally:
            self._requests.remove(request)


class _WatchedResponse:
    """Passes a response on, and notes how far it has got, so that it can be ended with an error at any point."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self._has_begun = False
        self._is_event_stream = False

    async def send(self, message: Message) -> None:
        for _, value in message.get("headers", ()):
            if value.startswith(b"text/event-stream"):
                self._is_event_stream = True
        await self._send(message)
        self._has_begun = True

    async def end_with(self, error: UnauthorizedError, scope: Scope, receive: Receive) -> None:
        """Tell the client why its token has ended, in whichever form the response still allows."""
        reply = error_response(error)
        if not self._has_begun:
            await reply(scope, receive, self._send)
        elif scope["type"] == "websocket":
            reason = f"{error.code}: {error.message}"
            await self._send({"type": "websocket.close", "code": CloseCode.POLICY_VIOLATION, "reason": reason})
        elif self._is_event_stream:
            # The error is no JSON-RPC message, so it is sent as a comment.
            await self._send({"type": "http.response.body", "body": b": %s\n\n" % reply.body})
        else:
            await self._send({"type": "http.response.body", "body": b"%s\n" % reply.body})
