"""The relay's route: a WebSocket with one JSON-RPC message in each text frame."""

import asyncio
import contextlib
import json
import signal
from collections.abc import Awaitable, Callable
from functools import partial

from fastapi import APIRouter, WebSocket

from boxd.api.context import Daemon, TheCaller, UsableName
from boxd.api.replies import Events
from boxd.api.socket_client import STDIO_SUBPROTOCOL, SocketClient
from boxd.errors import BoxdError, InputEndedError, InvalidRequestError
from boxd.model.config import DaemonLimits
from boxd.registry.agents import Caller
from boxd.relay.process_relay import Relay
from boxd.relay.shared_process import SharedClient
from boxd.relay.shared_relay import SharedRelay
from boxd.supervisor.process import ServerProcess
from boxd.supervisor.runtime import Runtime

router = APIRouter()

PATH = "/v1/servers/{name}/ws"


@router.get(PATH, tags=["servers"], status_code=101)
async def open_the_relay(name: UsableName, events: bool = False, token: str = "") -> None:
    """A WebSocket with subprotocol `mcp`: one JSON-RPC message in each text frame."""
    # Only a request that is no WebSocket's comes here. OpenAPI has no other place to describe the route.
    raise InvalidRequestError("This route is a WebSocket.", "Open it with a WebSocket client, or use box_client.")


@router.websocket(PATH)
async def relay(socket: WebSocket, daemon: Daemon, name: UsableName, caller: TheCaller, events: bool = False) -> None:
    """With `events`, the frames of the prepare route come first, and the client must wait for `done`."""
    runtime, client = daemon.runtime, SocketClient(socket)
    if runtime.usable(name, caller.agent).sharing == "shared":
        with runtime.using(name), daemon.hubs.seat(name, caller, holds=False) as seat:
            await client.accept(runtime.config().limits)
            error = await _share(client, seat, Events() if events else None)
    else:
        error = await _own(client, runtime, name, caller, Events() if events else None)
    if error:
        await client.close(error)


async def _own(
    client: SocketClient, runtime: Runtime, name: str, caller: Caller, progress: Events | None
) -> BoxdError | None:
    process = await runtime.acquire(name, progress.add if progress else lambda event: None, caller)
    output, limits = Events(), runtime.config().limits

    async def started() -> None:
        if not await process.started():
            raise await process.ended()

    try:
        if client.subprotocol == STDIO_SUBPROTOCOL and caller.admin:  # Only an admin reads logs.
            process.journal.follow_output(output.add)
        await client.accept(limits)
        if progress and not await _show_preparation(client, started, progress):
            return await process.ended() if process.task.done() else None
        if client.subprotocol == STDIO_SUBPROTOCOL:
            return await _relay_stdio(client, process, output, limits)
        return await Relay(client, process, limits).run()
    finally:
        process.release()


async def _share(client: SocketClient, seat: SharedClient, progress: Events | None) -> BoxdError | None:
    if progress:
        seat.listener = progress.add
        if not await _show_preparation(client, partial(seat.hub.ready, seat), progress):
            return None
        seat.listener = None
    relay, status = SharedRelay(client, seat), 0

    async def obey(order: str) -> None:
        """A signal ends this client's use, and never reaches a process that others have too."""
        nonlocal status
        if order == "eof":
            relay.end_input()
        elif order in signal.Signals.__members__:
            status = 128 + signal.Signals[order]
            seat.hub.dismiss(seat, InputEndedError())

    client.on_control = obey if client.subprotocol == STDIO_SUBPROTOCOL else None
    if (error := await relay.run()) and client.on_control:
        shown = None if isinstance(error, InputEndedError) else error.as_json()
        await client.send_event({"event": "exit", "status": status, "error": shown})
    return error


async def _relay_stdio(
    client: SocketClient, process: ServerProcess, output: Events, limits: DaemonLimits
) -> BoxdError | None:
    relay = Relay(client, process, limits, linger=False)

    async def obey(order: str) -> None:
        if order == "eof":
            relay.end_input()
        elif order in signal.Signals.__members__:
            await process.signal(signal.Signals[order].value)

    client.on_control = obey
    running = asyncio.create_task(relay.run())
    async with contextlib.aclosing(output.during(running)) as events:
        async for event in events:
            await client.send_event(event)
    if error := running.result():
        status, is_finished = process.exit_status, isinstance(error, InputEndedError)
        if is_finished and status in (None, 128 + signal.SIGTERM, 128 + signal.SIGKILL):
            status = 0  # It did nothing wrong but to stay, as many do.
        await client.send_event({"event": "exit", "status": status, "error": None if is_finished else error.as_json()})
    return error


async def _show_preparation(client: SocketClient, started: Callable[[], Awaitable[object]], progress: Events) -> bool:
    """Tells whether the process runs, and the client is still there and has kept quiet."""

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
