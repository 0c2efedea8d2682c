"""The relay's route: a WebSocket with one JSON-RPC message in each text frame."""

import asyncio
import contextlib
import json
import signal

from fastapi import WebSocket

from boxd.api.metered_client import MeteredClient
from boxd.api.openapi import Router
from boxd.api.parameters import (
    CallerParam,
    ServicesParam,
    UsableNameParam,
)
from boxd.api.replies import EventQueue
from boxd.api.schemas.diagnostics import EventJson
from boxd.api.served_requests import report_idleness
from boxd.api.socket_client import STDIO_SUBPROTOCOL, SocketClient
from boxd.errors import BoxdError, InputEndedError, InvalidRequestError
from boxd.relay.connection import Connection
from boxd.tasks import first_of
from boxd.telemetry.progress import ignore_event

router = Router()

_PATH = "/v1/servers/{name}/ws"


@router.get(_PATH, tags=["servers"], status_code=101, responses={101: {"description": "The WebSocket is open."}})
async def describe_relay(name: UsableNameParam, events: bool = False, token: str = "") -> None:
    """Open a WebSocket to a server, with the subprotocol `mcp`. Each text frame is one JSON-RPC message."""
    # OpenAPI cannot describe a WebSocket, so this route stands in for it. Only a plain HTTP request comes here.
    raise InvalidRequestError("This route is a WebSocket.", "Open it with a WebSocket client, or use box_client.")


@router.websocket(_PATH)
async def relay(
    socket: WebSocket, services: ServicesParam, name: UsableNameParam, caller: CallerParam, events: bool = False
) -> None:
    """Relay messages between a WebSocket and a server, until either ends.

    With `events`, the client is first sent the progress of the start, and must wait for `done`.
    """
    client = MeteredClient(socket, caller.agent, name) if caller.agent else SocketClient(socket)
    progress = EventQueue()
    output = EventQueue()
    listener = progress.add if events else ignore_event
    async with services.connector.connect(name, caller, listener) as connection:
        report_idleness(lambda: connection.idle_since)
        is_boxd_run = client.subprotocol == STDIO_SUBPROTOCOL
        # Only an admin reads logs.
        if is_boxd_run and caller.admin:
            connection.follow_output(output.add)
        await client.accept(services.config().limits)

        try:
            if events and not await _show_preparation(client, connection, progress):
                return
        except BoxdError as error:
            ending: BoxdError | None = error
        else:
            if is_boxd_run:
                ending = await _relay_stdio(client, connection, output)
            else:
                ending = await connection.run(client, lingers=True)
    if ending:
        await client.close(ending)


async def _show_preparation(client: SocketClient, connection: Connection, progress: EventQueue) -> bool:
    """Send the client the events of the start, up to `done`. If the start fails, send that too and raise it.

    Return False if the client has left, or has sent a message before `done`.
    """
    getting_ready = asyncio.create_task(connection.wait_until_ready())

    async def send_all_but_the_last() -> EventJson:
        async with contextlib.aclosing(progress.during(getting_ready)) as events:
            async for event in events:
                if event["event"] in ("done", "error"):
                    break
                await client.send_text(json.dumps(event))
        return event

    async def until_client_sends_or_leaves() -> None:
        await client.receive()

    # The last event is sent only once nothing reads from the client here, or its first message could be lost.
    last_event = await first_of(send_all_but_the_last(), until_client_sends_or_leaves())
    if last_event is None:
        return False
    await client.send_text(json.dumps(last_event))
    getting_ready.result()
    return True


async def _relay_stdio(client: SocketClient, connection: Connection, output: EventQueue) -> BoxdError | None:
    """Relay for `boxd run`, which also passes on its signals and the end of its input, and is told how it ended."""

    async def handle_control(order: str) -> None:
        if order == "eof":
            connection.end_input()
        elif order in signal.Signals.__members__:
            await connection.signal(signal.Signals[order].value)

    client.on_control = handle_control
    running = asyncio.create_task(connection.run(client))
    async with contextlib.aclosing(output.during(running)) as events:
        async for event in events:
            await client.send_event(event)

    ending = running.result()
    if ending:
        error = None if isinstance(ending, InputEndedError) else ending.as_json()
        await client.send_event({"event": "exit", "status": connection.exit_status(ending), "error": error})
    return ending
