"""Presents a WebSocket to an ASGI app, as the ASGI specification's section on WebSockets describes."""

import asyncio
import http.client
import logging
from http import HTTPStatus
from urllib.parse import unquote

from starlette.types import ASGIApp, Message, Scope
from websockets.datastructures import Headers
from websockets.frames import CloseCode
from websockets.http11 import Request, Response

from boxd.api.http_connection import Peer
from boxd.api.websocket_connection import WebSocketConnection

logger = logging.getLogger("boxd")

_EXTENSION = "boxd.websocket"


def connection_of(scope: Scope) -> WebSocketConnection:
    """The connection behind a WebSocket's scope, for a route that moves messages in batches."""
    connection: WebSocketConnection = scope["extensions"][_EXTENSION]["connection"]
    return connection


class _WebSocketClosedError(OSError):
    """The app sent a message on a WebSocket that has closed. ASGI asks for a kind of OSError here."""


class AsgiWebSocket:
    """The scope, `receive` and `send` that an ASGI app is called with for one WebSocket."""

    def __init__(self, connection: WebSocketConnection, peer: Peer | None) -> None:
        self._connection = connection
        self._peer = peer
        self._has_announced = False
        # The HTTP response with which the app refuses the WebSocket, while its body is being sent.
        self._denial_start: Message = {}
        self._denial_body = b""

    async def serve(self, app: ASGIApp) -> None:
        """Call the app, and return when the connection has ended."""
        request = await self._connection.request()
        async with asyncio.TaskGroup() as group:
            pinging = group.create_task(self._connection.keep_alive())
            if request and self._connection.is_unanswered:
                await self._call(app, request)
            pinging.cancel()
        await self._connection.finish()

    async def _call(self, app: ASGIApp, request: Request) -> None:
        try:
            await app(self._scope(request), self._receive, self._send)
        except _WebSocketClosedError:
            pass
        except Exception:
            logger.exception("A WebSocket's route failed")
        if self._connection.is_unanswered:
            self._connection.reject_with_status(HTTPStatus.INTERNAL_SERVER_ERROR)

    def _scope(self, request: Request) -> Scope:
        transport = self._connection.transport
        own_address = transport.get_extra_info("sockname")
        path, _, query = request.path.partition("?")
        offers = request.headers.get_all("Sec-WebSocket-Protocol")
        return {
            "type": "websocket",
            "asgi": {"version": "3.0", "spec_version": "2.4"},
            "http_version": "1.1",
            "scheme": "wss" if transport.get_extra_info("sslcontext") else "ws",
            # A Unix socket has a path and no port.
            "server": (own_address, None) if isinstance(own_address, str) else own_address[:2],
            "client": self._peer,
            "root_path": "",
            "path": unquote(path),
            "raw_path": _as_sent(path),
            "query_string": _as_sent(query),
            "headers": [(_as_sent(name.lower()), _as_sent(value)) for name, value in request.headers.raw_items()],
            "subprotocols": [name.strip() for offer in offers for name in offer.split(",")],
            "state": {},
            "extensions": {"websocket.http.response": {}, _EXTENSION: {"connection": self._connection}},
        }

    async def _receive(self) -> Message:
        if not self._has_announced:
            self._has_announced = True
            return {"type": "websocket.connect"}
        message = await self._connection.receive()
        if message is None:
            return {"type": "websocket.disconnect", "code": self._connection.close_code}
        key = "text" if isinstance(message, str) else "bytes"
        return {"type": "websocket.receive", key: message}

    async def _send(self, message: Message) -> None:
        if self._connection.is_unanswered:
            self._answer_request(message)
        elif not self._connection.is_open:
            raise _WebSocketClosedError
        elif message["type"] == "websocket.close":
            self._connection.close(message.get("code", CloseCode.NORMAL_CLOSURE), message.get("reason") or "")
        elif message["type"] != "websocket.send":
            raise RuntimeError(f"An open WebSocket cannot be sent the ASGI message {message['type']!r}.")
        elif message.get("text") is not None:
            await self._connection.send_texts([message["text"]])
        else:
            await self._connection.send_binary(message["bytes"])

    def _answer_request(self, message: Message) -> None:
        match message["type"]:
            case "websocket.accept":
                headers = _headers_of(message)
                if message.get("subprotocol"):
                    headers.append(("Sec-WebSocket-Protocol", message["subprotocol"]))
                self._connection.accept(headers)
            case "websocket.close":
                self._connection.reject_with_status(HTTPStatus.FORBIDDEN)
            case "websocket.http.response.start":
                self._denial_start = message
            case "websocket.http.response.body":
                self._denial_body += message.get("body", b"")
                if not message.get("more_body"):
                    self._connection.reject(self._denial())
            case other:
                raise RuntimeError(f"A WebSocket that is not open yet cannot be sent the ASGI message {other!r}.")

    def _denial(self) -> Response:
        status = self._denial_start["status"]
        headers = Headers(_headers_of(self._denial_start))
        headers.setdefault("Content-Length", str(len(self._denial_body)))
        headers.setdefault("Connection", "close")
        return Response(status, http.client.responses.get(status, ""), headers, self._denial_body)


def _headers_of(message: Message) -> list[tuple[str, str]]:
    return [(name.decode("latin-1"), value.decode("latin-1")) for name, value in message.get("headers") or ()]


def _as_sent(text: str) -> bytes:
    """The bytes of a part of the request. The library decodes those above 127 as Latin-1 or as surrogates."""
    return text.encode("latin-1", "surrogateescape")
