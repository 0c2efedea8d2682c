"""The relay's route: a WebSocket with one JSON-RPC message in each text frame."""

import asyncio
import contextlib
import json

from fastapi import APIRouter, WebSocket, WebSocketDisconnect

from boxd.api.context import TheRuntime, UsableName
from boxd.api.replies import Events
from boxd.errors import BoxdError, InvalidRequestError, MessageTooLargeError, StoppedError
from boxd.relay.pump import Relay
from boxd.runtime.process import Process

router = APIRouter()

PATH = "/v1/servers/{name}/ws"
_MAX_REASON_BYTES = 120


class _Client:
    def __init__(self, socket: WebSocket) -> None:
        self._socket = socket

    async def receive(self) -> str | None:
        message = await self._socket.receive()
        if message["type"] != "websocket.receive":
            return None
        text: str | None = message.get("text")
        return message["bytes"].decode(errors="replace") if text is None else text

    async def send(self, frame: str) -> None:
        with contextlib.suppress(WebSocketDisconnect, RuntimeError):  # RuntimeError: it has closed already.
            await self._socket.send({"type": "websocket.send", "text": frame})

    async def close(self, error: BoxdError) -> None:
        code = 1009 if isinstance(error, MessageTooLargeError) else 1001 if isinstance(error, StoppedError) else 1011
        reason = f"{error.code}: {error.message}".encode()[:_MAX_REASON_BYTES].decode(errors="ignore")
        with contextlib.suppress(WebSocketDisconnect, RuntimeError):
            await self._socket.close(code, reason)


@router.get(PATH, tags=["servers"], status_code=101)
async def open_the_relay(name: UsableName, events: bool = False, token: str = "") -> None:
    """A WebSocket with subprotocol `mcp`: one JSON-RPC message in each text frame, and one process to a client."""
    # Only a request that is no WebSocket's comes here. OpenAPI has no other place to describe the route.
    raise InvalidRequestError("This route is a WebSocket.", "Open it with a WebSocket client, or use box_client.")


@router.websocket(PATH)
async def relay(socket: WebSocket, runtime: TheRuntime, name: UsableName, events: bool = False) -> None:
    """With `events`, the frames of the prepare route come first, and the client must wait for `done`."""
    progress, client = Events(), _Client(socket)
    process = runtime.connect(name, progress.add if events else lambda event: None)
    try:
        await socket.accept("mcp" if "mcp" in socket.scope["subprotocols"] else None)
        if events and not await _show_preparation(client, process, progress):
            error = await process.ended() if process.task.done() else None
        else:
            error = await Relay(client, process, runtime.config().limits).run()
        if error:
            await client.close(error)
    finally:
        process.release()


async def _show_preparation(client: _Client, process: Process, progress: Events) -> bool:
    """Tells whether the process runs, and the client is still there and has kept quiet."""

    async def started() -> None:
        if not await process.started():
            raise await process.ended()

    async def show() -> None:
        async with contextlib.aclosing(progress.during(started())) as events:
            async for event in events:
                if event["event"] == "done":
                    leaving.cancel()  # Or it would take the client's first message.
                await client.send(json.dumps(event))

    leaving, showing = asyncio.create_task(client.receive()), asyncio.create_task(show())
    try:
        await asyncio.wait([leaving, showing], return_when=asyncio.FIRST_COMPLETED)
        if leaving.cancelled():
            await showing
        return leaving.cancelled() or bool(leaving.cancelling())
    finally:
        leaving.cancel()
        showing.cancel()
        await asyncio.wait([leaving, showing])
