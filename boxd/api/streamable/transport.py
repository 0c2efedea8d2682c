"""The HTTP side of a session, for clients before MCP 2026-07-28.

The client posts each of its messages. The reply to a request, and what the server says about that request, come in the
response to its POST. Everything else from the server comes in the response to a GET, if the client keeps one open.
"""

import asyncio
import contextlib
from dataclasses import dataclass, field
from http import HTTPStatus

import anyio
from mcp.shared.dispatcher import as_request_id, coerce_request_id
from mcp.types import JSONRPCNotification, JSONRPCRequest
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from boxd.api.streamable.posts import HttpRefusalError, Post
from boxd.api.streamable.responses import ResponseStream, until_client_leaves
from boxd.protocol.messages import CANCELLED, RequestId, Text, dump, error_reply, notification
from boxd.tasks import first_of, run_uncancelled

SESSION_ID_HEADER = "mcp-session-id"
# A tool's result that comes within this is sent as plain JSON.
_PROMPT_RESULT_SEC = 1
# The codes that the official SDKs use for these two cases.
_REQUEST_CANCELLED = -32800
_CONNECTION_CLOSED = -32000


@dataclass
class _OpenRequest:
    """A request whose client waits for the reply."""

    message: JSONRPCRequest
    response: ResponseStream
    # Set once it has been answered, or has been given up.
    is_settled: asyncio.Event = field(default_factory=asyncio.Event)
    # Whether `receive` has given it out. Its response is not written until then, so a message that was added to the
    # response any earlier could hold up the server for good.
    is_received: bool = False

    def end(self, reply: Text) -> None:
        self.response.end(reply)
        self.is_settled.set()


class SessionTransport:
    """Turns the HTTP requests of one session into a series of messages, and sends each answer on the right response."""

    def __init__(self, session_id: str) -> None:
        self._headers = {SESSION_ID_HEADER: session_id}
        self._post_sender, self._post_receiver = anyio.create_memory_object_stream[Post]()
        # By `_key`, the oldest first.
        self._open: dict[RequestId, _OpenRequest] = {}
        self._listener: ResponseStream | None = None
        self.closed = asyncio.Event()
        # Whatever serves the session sets this if it has no bound of its own on the requests that it works on. An HTTP
        # request then keeps its place and its buffers until it is answered, also if its client hangs up.
        self.bounds_the_work = False

    # For whatever serves the session

    async def receive(self) -> Post | None:
        """The client's next message. None once the session has ended."""
        try:
            post = await self._post_receiver.receive()
        except (anyio.EndOfStream, anyio.ClosedResourceError):
            return None
        if isinstance(post.message, JSONRPCRequest) and _key(post.message.id) in self._open:
            self._open[_key(post.message.id)].is_received = True
        return post

    def open_requests(self) -> list[JSONRPCRequest]:
        """The requests that have been received and whose clients wait for a reply, the oldest first."""
        return [each.message for each in self._open.values() if each.is_received]

    def send_reply(self, request_id: RequestId, reply: Text, *, is_error: bool) -> None:
        """Answer a request. The reply is dropped if nobody waits for it."""
        request = self._open.pop(_key(request_id), None)
        if request is None:
            return
        request.end(reply)
        if is_error and request.message.method == "initialize":
            self.close()  # No client comes back to a session whose handshake has failed.

    async def send(self, message: Text, related_request_id: RequestId | None) -> None:
        """Send a notification or a question once there is room. It is dropped if no response is open for it."""
        if related_request_id is None:
            response = self._listener
        else:
            request = self._open.get(_key(related_request_id))
            response = request.response if request else None
        if response:
            await response.add(message)

    def close(self) -> None:
        """End the session. Each request that is still open gets an error."""
        self.closed.set()
        self._post_sender.close()
        self._post_receiver.close()
        for key in list(self._open):
            self._give_up(key, _CONNECTION_CLOSED, "The session has ended.")
        if self._listener:
            self._listener.end()

    # For the HTTP routes

    async def post(self, post: Post, scope: Scope, receive: Receive, send: Send) -> None:
        """Serve a POST."""
        message = post.message
        if isinstance(message, JSONRPCRequest):
            await self._serve_request(post, message, receive, send)
            return
        await self._hand_over(post)
        if isinstance(message, JSONRPCNotification) and message.method == CANCELLED:
            # A server sends no reply to a cancelled request, but the response to its POST has to end.
            cancelled = as_request_id((message.params or {}).get("requestId"))
            if cancelled is not None:
                self._give_up(_key(cancelled), _REQUEST_CANCELLED, "Request cancelled")
        await Response(None, HTTPStatus.ACCEPTED, self._headers)(scope, receive, send)

    async def listen(self, receive: Receive, send: Send) -> None:
        """Serve a GET."""
        if self._listener:
            raise HttpRefusalError(HTTPStatus.CONFLICT, "The session has a GET open already. Close that first.")
        response = ResponseStream()
        self._listener = response
        try:
            await first_of(response.write(send, self._headers, json_within_sec=0), until_client_leaves(receive))
        finally:
            self._listener = None
            response.close()

    async def _serve_request(self, post: Post, message: JSONRPCRequest, receive: Receive, send: Send) -> None:
        """Pass a request on, and write its response. If the client hangs up, the request still runs."""
        key = _key(message.id)
        while key in self._open:
            self._give_up(key, _REQUEST_CANCELLED, "A later request has the same id.")
            await self._stop_the_work(post, message.id)
        request = _OpenRequest(message, ResponseStream())
        self._open[key] = request
        json_within_sec = _PROMPT_RESULT_SEC if message.method == "tools/call" else 0
        try:
            await self._hand_over(post)
            await first_of(
                request.response.write(send, self._headers, json_within_sec=json_within_sec),
                until_client_leaves(receive),
            )
            if self.bounds_the_work:
                request.response.close()
                await request.is_settled.wait()
        finally:
            request.response.close()
            if self._open.get(key) is request:
                del self._open[key]
                await run_uncancelled(self._stop_the_work(post, message.id))

    async def _stop_the_work(self, post: Post, request_id: RequestId) -> None:
        """Cancel a request that no HTTP request stands for any more, since nothing would bound it."""
        if self.bounds_the_work:
            cancellation = notification(CANCELLED, {"requestId": request_id})
            await self._hand_over(Post(dump(cancellation), JSONRPCNotification(**cancellation), post.request))

    async def _hand_over(self, post: Post) -> None:
        """Wait until the message is taken, or the session has ended."""
        with contextlib.suppress(anyio.BrokenResourceError, anyio.ClosedResourceError):
            await self._post_sender.send(post)

    def _give_up(self, key: RequestId, code: int, reason: str) -> None:
        request = self._open.pop(key, None)
        if request:
            request.end(dump(error_reply(request.message.id, code, reason)))


def _key(request_id: RequestId) -> RequestId:
    """Tell ids apart just as the SDK does. Otherwise a request could give up its place while its work goes on."""
    return coerce_request_id(request_id) if isinstance(request_id, str) else request_id
