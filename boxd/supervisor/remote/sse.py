"""The client's side of the SSE transport, which MCP had before Streamable HTTP.

One GET stays open, and all of the server's messages come as its events. The first event names the address to which
the client posts its own.
"""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator

import httpx2
from mcp.types import JSONRPCMessage, JSONRPCNotification, JSONRPCRequest

from boxd.errors import RemoteFailedError
from boxd.supervisor.remote.events import StreamEvent
from boxd.supervisor.remote.http import (
    CONNECT_TIMEOUT_SEC,
    EVENT_STREAM,
    MessageFailedError,
    RemoteHttp,
    is_same_origin,
)
from boxd.supervisor.remote.stdio import RemoteStdio, parse_message
from boxd.tasks import first_of

logger = logging.getLogger("boxd")

_Events = AsyncIterator[StreamEvent]


class SseTransport:
    """Carries messages between `stdio` and a server that speaks the SSE transport."""

    def __init__(self, http: RemoteHttp, stdio: RemoteStdio) -> None:
        self._http = http
        self._stdio = stdio

    async def run(self, handshake: JSONRPCRequest) -> None:
        """Send `handshake`, and carry on until stdin or the server's stream ends. Raises RemoteFailedError."""
        headers = {"accept": EVENT_STREAM, "cache-control": "no-store"}
        try:
            async with (
                asyncio.timeout(CONNECT_TIMEOUT_SEC) as opening,
                self._http.request("GET", self._http.url, headers) as response,
                contextlib.aclosing(self._http.events(response)) as events,
            ):
                self._check_opening(response)
                endpoint = await self._read_endpoint(events)
                opening.reschedule(None)
                await first_of(self._send_all(endpoint, handshake), self._receive_all(events))
        except TimeoutError:
            raise self._no_endpoint() from None
        except MessageFailedError as failed:
            raise failed.error from None

    async def _read_endpoint(self, events: _Events) -> str:
        """The headers hold a key, so they are posted to no other origin."""
        own = httpx2.URL(self._http.url)
        async for event in events:
            if event.event == "endpoint" and isinstance(event.data, str):
                endpoint = own.join(event.data)
                if is_same_origin(own, endpoint):
                    return str(endpoint)
                break
        raise self._no_endpoint()

    async def _receive_all(self, events: _Events) -> None:
        async for event in events:
            message = parse_message(event.data) if event.event == "message" else None
            if message:
                await self._stdio.write(message)
            # A long message must not stay in memory until the next one comes.
            del event, message

    async def _send_all(self, endpoint: str, handshake: JSONRPCRequest) -> None:
        async with self._http.request("POST", endpoint, {}, handshake) as response:
            self._http.check_credentials(response, is_handshake=True)
            self._check_opening(response)
        while message := await self._stdio.read():
            try:
                await self._post(endpoint, message)
            except MessageFailedError as failed:
                if isinstance(message, JSONRPCRequest):
                    await self._stdio.fail_request(message.id, failed.error)
                elif isinstance(message, JSONRPCNotification):
                    logger.warning("A notification did not reach a remote server. %s", failed)
                else:
                    raise  # The server would wait for ever for this answer to its question.
            del message

    async def _post(self, endpoint: str, message: JSONRPCMessage) -> None:
        async with self._http.request("POST", endpoint, {}, message) as response:
            self._http.check_credentials(response, is_handshake=False)
            if not response.is_success:
                raise MessageFailedError(self._http.failure(f"answered HTTP {response.status_code}"))
            # Only a connection whose response has been read to its end can be used again.
            await self._http.read_text(response)

    def _check_opening(self, response: httpx2.Response) -> None:
        self._http.check_credentials(response, is_handshake=False)
        if not response.is_success:
            raise self._http.failure(f"answered HTTP {response.status_code}, to Streamable HTTP and SSE alike")

    def _no_endpoint(self) -> RemoteFailedError:
        return self._http.failure("opened an SSE stream, and named no endpoint at its own address")
