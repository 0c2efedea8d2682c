"""The client's side of Streamable HTTP, in every version of MCP.

Each message is a POST, and a request's reply comes in the response, as plain JSON or at the end of an event stream.
Before 2026-07-28 a server may also keep a session, and send messages of its own in the response to a GET.
"""

import asyncio
import contextlib
import logging
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from http import HTTPStatus

import httpx2
from mcp.types import (
    UNSUPPORTED_PROTOCOL_VERSION,
    JSONRPCError,
    JSONRPCMessage,
    JSONRPCNotification,
    JSONRPCRequest,
    JSONRPCResponse,
    RequestId,
)

from boxd.errors import LoginRequiredError, RemoteFailedError
from boxd.protocol.messages import Text
from boxd.protocol.trace_context import context_of
from boxd.supervisor.remote.events import StreamEvent
from boxd.supervisor.remote.headers import (
    MirroredArguments,
    note_mirrored_arguments,
    routing_headers,
    version_header,
    version_in,
)
from boxd.supervisor.remote.http import (
    EVENT_STREAM,
    JSON,
    BrokenConnectionError,
    MessageFailedError,
    RemoteHttp,
    media_type,
)
from boxd.supervisor.remote.stdio import RemoteStdio, parse_message

logger = logging.getLogger("boxd")

Reply = JSONRPCResponse | JSONRPCError

_SESSION_ID = "mcp-session-id"
# What a server that has only the SSE transport may answer a POST with.
_WRONG_TRANSPORT = (400, 404, 405, 406, 415)
# A broken event stream is given up after this many failures in a row to open it again.
_RECONNECTIONS = 2
_RECONNECT_SEC = 1.0
_SHORTEST_RECONNECT_SEC = 0.1


class NoStreamableHttpError(Exception):
    """The server has refused the handshake in a way that suggests the older SSE transport."""

    def __init__(self, handshake: JSONRPCRequest) -> None:
        super().__init__()
        self.handshake = handshake


@dataclass
class _StreamPosition:
    """What a server has said about how to take up an event stream again, should it break."""

    last_event_id: str | None = None
    reconnect_sec: float = _RECONNECT_SEC

    def note(self, event: StreamEvent) -> None:
        if event.id and event.id.isascii():
            self.last_event_id = event.id
        if event.retry is not None:
            self.reconnect_sec = max(event.retry / 1000, _SHORTEST_RECONNECT_SEC)


class StreamableTransport:
    """Carries messages between `stdio` and a server that speaks Streamable HTTP."""

    def __init__(self, http: RemoteHttp, stdio: RemoteStdio, mirrored: MirroredArguments) -> None:
        self._http = http
        self._stdio = stdio
        self._mirrored = mirrored
        self._session_id: str | None = None
        # The version that the handshake has agreed on, and the one that the latest request without a handshake named.
        self._agreed_version: str | None = None
        self._named_version: str | None = None
        self._open_requests: dict[RequestId, asyncio.Task[None]] = {}
        self._listening: asyncio.Task[None] | None = None
        # Set if the latest request has failed for want of a login.
        self._missing_login: LoginRequiredError | None = None

    async def run(self) -> None:
        """Return at the end of stdin. Raises RemoteFailedError once nothing more can work, or NoStreamableHttpError."""
        try:
            async with asyncio.TaskGroup() as group:
                while message := await self._stdio.read():
                    await self._send(message, group)
                    # A long message must not stay in memory until the next one comes.
                    del message
                for task in self._open_requests.values():
                    task.cancel()
                if self._listening:
                    self._listening.cancel()
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def end_session(self) -> None:
        """Tell the server that it can forget the session, if there is one."""
        if self._session_id:
            with contextlib.suppress(MessageFailedError, RemoteFailedError):
                async with self._http.request("DELETE", self._http.url, self._headers()):
                    pass

    async def _send(self, message: JSONRPCMessage, group: asyncio.TaskGroup) -> None:
        """Requests overlap. Any other message is sent before the next is read, so that their order is kept."""
        if isinstance(message, JSONRPCRequest) and message.method == "initialize":
            await self._shake_hands(message)
        elif isinstance(message, JSONRPCRequest):
            self._named_version = version_in(message) or self._named_version
            self._abandon(message.id)
            self._open_requests[message.id] = group.create_task(self._answer(message))
        elif not isinstance(message, JSONRPCNotification):
            await self._send_reply(message)
        elif message.method == "notifications/cancelled":
            await self._cancel(message)
        else:
            await self._notify(message)
            if message.method == "notifications/initialized" and self._session_id and not self._listening:
                self._listening = group.create_task(self._listen())

    async def _shake_hands(self, request: JSONRPCRequest) -> None:
        """Nothing else is sent meanwhile, since the answer decides the session, the version and the transport."""
        self._agreed_version = None
        self._named_version = None
        try:
            reply = await self._ask(request)
        except MessageFailedError as failed:
            raise failed.error from None
        except NoStreamableHttpError as refusal:
            raise self._missing_login or refusal from None
        # A client falls back to the handshake when `server/discover` fails. A modern server refuses that, and the
        # client would never hear of the login that it needs.
        if isinstance(reply, JSONRPCError) and self._missing_login:
            raise self._missing_login
        if isinstance(reply, JSONRPCResponse) and isinstance(reply.result.get("protocolVersion"), str):
            self._agreed_version = reply.result["protocolVersion"]
        await self._stdio.write(reply)

    async def _answer(self, request: JSONRPCRequest) -> None:
        """Write the server's reply to a request, or else an error. One request's failure is not the others'."""
        self._missing_login = None
        try:
            reply = await self._ask(request)
        except MessageFailedError as failed:
            if isinstance(failed.error, LoginRequiredError):
                self._missing_login = failed.error
            self._forget(request.id)
            await self._stdio.fail_request(request.id, failed.error)
        else:
            self._forget(request.id)
            if isinstance(reply, JSONRPCResponse):
                note_mirrored_arguments(reply.result, self._http.url, self._mirrored)
            await self._stdio.write(reply)

    def _forget(self, request_id: RequestId) -> None:
        """Called by a request's own task. A later request may have taken its id meanwhile."""
        if self._open_requests.get(request_id) is asyncio.current_task():
            del self._open_requests[request_id]

    async def _cancel(self, cancellation: JSONRPCNotification) -> None:
        """In 2026-07-28 a request is cancelled by hanging up on it. Older versions need the notification too."""
        if self._agreed_version or not self._named_version:
            await self._notify(cancellation)
        request_id = (cancellation.params or {}).get("requestId")
        if isinstance(request_id, str | int):
            self._abandon(request_id)

    def _abandon(self, request_id: RequestId) -> None:
        task = self._open_requests.pop(request_id, None)
        if task:
            task.cancel()

    async def _notify(self, notification: JSONRPCNotification) -> None:
        try:
            await self._post_one_way(notification)
        except MessageFailedError as failed:
            logger.warning("A notification did not reach a remote server. %s", failed)

    async def _send_reply(self, reply: Reply) -> None:
        """Send a client's answer to a question of the server's."""
        try:
            await self._post_one_way(reply)
        except MessageFailedError as failed:
            # Some request cannot go on without that answer, and nothing says which.
            request_ids = list(self._open_requests)
            for request_id in request_ids:
                self._abandon(request_id)
            for request_id in request_ids:
                await self._stdio.fail_request(request_id, failed.error)

    async def _post_one_way(self, message: JSONRPCMessage) -> None:
        async with self._http.request("POST", self._http.url, self._headers(), message) as response:
            body = await self._http.read_text(response) if media_type(response) != EVENT_STREAM else ""
            if not response.is_success:
                self._check_connection(response, body)
                raise MessageFailedError(self._http.failure(f"answered HTTP {response.status_code}"))

    async def _ask(self, request: JSONRPCRequest) -> Reply:
        """The server's reply. What it sends before that is passed on."""
        reply = await self._post_request(request)
        # An error about a request that the server could not read has no id, or a made-up one.
        return reply.model_copy(update={"id": request.id})

    async def _post_request(self, request: JSONRPCRequest) -> Reply:
        headers = self._headers() | routing_headers(request, self._http.url, self._mirrored)
        headers |= context_of(request.params)
        position = _StreamPosition()
        try:
            async with self._http.request("POST", self._http.url, headers, request) as response:
                if not response.is_success:
                    return await self._read_refusal(request, response)
                if request.method == "initialize":
                    self._session_id = response.headers.get(_SESSION_ID) or self._session_id
                if media_type(response) != EVENT_STREAM:
                    return await self._read_plain_reply(response)
                reply = await self._read_until_reply(response, position)
        except BrokenConnectionError:
            if position.last_event_id is None:
                raise
            reply = None
        return reply or await self._resume(position)

    async def _read_plain_reply(self, response: httpx2.Response) -> Reply:
        reply = parse_message(await self._http.read_text(response))
        if not isinstance(reply, Reply):
            raise MessageFailedError(self._http.failure(f"answered HTTP {response.status_code} with no JSON-RPC reply"))
        return reply

    async def _read_refusal(self, request: JSONRPCRequest, response: httpx2.Response) -> JSONRPCError:
        """The JSON-RPC error in a response whose status is an error. Raises if there is none, or it would not do."""
        body = await self._http.read_text(response)
        status = response.status_code
        failure = self._http.failure(f"answered HTTP {status}")
        if request.method != "initialize":
            self._check_connection(response, body)
        elif status not in _WRONG_TRANSPORT:
            self._http.check_credentials(response, is_handshake=True)
            raise failure
        elif str(UNSUPPORTED_PROTOCOL_VERSION) not in _if_short(body):
            raise NoStreamableHttpError(request)
        reply = parse_message(body)
        if not isinstance(reply, JSONRPCError):
            raise MessageFailedError(failure)
        return reply

    def _check_connection(self, response: httpx2.Response, body: Text) -> None:
        """Raise RemoteFailedError for a refusal that every later request would get too."""
        self._http.check_credentials(response, is_handshake=False)
        status = response.status_code
        # The specification has 404 for a session that is not known, but many servers answer 400.
        names_the_session = "session" in _if_short(body).lower()
        is_unknown = status == HTTPStatus.NOT_FOUND or (status == HTTPStatus.BAD_REQUEST and names_the_session)
        if is_unknown and _SESSION_ID in response.request.headers:
            raise self._http.failure("has ended the session", "The next use opens another.")

    async def _read_until_reply(self, response: httpx2.Response, position: _StreamPosition) -> Reply | None:
        """None if the stream ends first."""
        async with contextlib.aclosing(self._messages(response, position)) as messages:
            async for message in messages:
                if message is None:
                    raise MessageFailedError(self._http.failure("sent an event that is no JSON-RPC message"))
                if isinstance(message, Reply):
                    return message
                await self._stdio.write(message)
                del message
        return None

    async def _resume(self, position: _StreamPosition) -> Reply:
        """Ask for the rest of a request's stream. A server that numbers its events may close one at any time."""
        failures = 0
        while position.last_event_id and failures < _RECONNECTIONS:
            await asyncio.sleep(position.reconnect_sec)
            last_event_id = position.last_event_id
            try:
                async with self._get_events(position) as response:
                    if not response.is_success:
                        failures += 1
                        continue
                    reply = await self._read_until_reply(response, position)
            except BrokenConnectionError:
                # A stream that breaks again and again is given up, unless it brings new events in between.
                failures = failures + 1 if position.last_event_id == last_event_id else 0
                continue
            if reply:
                return reply
            failures = 0
        raise MessageFailedError(self._http.failure("ended its event stream without a reply"))

    async def _listen(self) -> None:
        """Pass on the messages that belong to no request. A server need not offer them, so a failure ends only this."""
        position = _StreamPosition()
        failures = 0
        while failures < _RECONNECTIONS:
            failures += 1
            with contextlib.suppress(MessageFailedError, RemoteFailedError):
                async with self._get_events(position) as response:
                    if response.status_code == HTTPStatus.METHOD_NOT_ALLOWED:
                        return
                    if response.is_success:
                        async for message in self._messages(response, position):
                            failures = 0
                            if message:
                                await self._stdio.write(message)
                            del message
                        failures = 0
            await asyncio.sleep(position.reconnect_sec)

    def _get_events(self, position: _StreamPosition) -> contextlib.AbstractAsyncContextManager[httpx2.Response]:
        headers = self._headers() | {"accept": EVENT_STREAM, "cache-control": "no-store"}
        if position.last_event_id:
            headers["last-event-id"] = position.last_event_id
        return self._http.request("GET", self._http.url, headers)

    async def _messages(
        self, response: httpx2.Response, position: _StreamPosition
    ) -> AsyncGenerator[JSONRPCMessage | None]:
        """The message in each event that should have one, or None where it is not valid."""
        async with contextlib.aclosing(self._http.events(response)) as events:
            async for event in events:
                position.note(event)
                if event.event == "message" and event.data:
                    yield parse_message(event.data)
                del event

    def _headers(self) -> dict[str, str]:
        headers = {"accept": f"{JSON}, {EVENT_STREAM}"}
        if self._session_id:
            headers[_SESSION_ID] = self._session_id
        version = self._agreed_version or self._named_version
        if version:
            headers |= version_header(version)
        return headers


def _if_short(body: Text) -> str:
    """Return a refusal's text to search for its reason. A long one is not searched."""
    return body if isinstance(body, str) else ""
