"""The route of `boxd shell`: a WebSocket to a command that runs in the place of a server.

Its frames are not public. The client begins with a ShellRequest, and gets the events of the start up to `done`.

After that, a binary frame is a piece of a stream, whose descriptor is its first byte. The client ends stdin with an
empty piece. Each side answers a piece once it has passed it on, and sends only a few ahead of the answers. So neither
ever stops reading the socket, and a signal or a ping gets through while a stream is stuck. A text frame from the client
is a _ShellOrder. One from the daemon is an event, and the last of those is `exit`.
"""

import asyncio
import contextlib
import json
import shlex
from collections.abc import Awaitable, Callable, Mapping
from typing import Annotated, TypeVar

from fastapi import WebSocket
from pydantic import Field, ValidationError
from websockets.frames import CloseCode

from boxd.api.openapi import Router
from boxd.api.parameters import ADMINS_ONLY, CallerParam, NameParam, ServicesParam
from boxd.api.replies import EventQueue
from boxd.api.services import Services
from boxd.api.websocket_asgi import connection_of
from boxd.api.websocket_connection import WebSocketConnection
from boxd.errors import BoxdError, InvalidRequestError, OutOfMemoryError, ProcessExitedError, ShuttingDownError
from boxd.model.base import Model, Text
from boxd.model.server import Ports
from boxd.registry.agents import Caller
from boxd.registry.references import Server
from boxd.supervisor.lease import Lease
from boxd.supervisor.request import Purpose, StartRequest
from boxd.supervisor.terminals import TerminalKind, TerminalSize, interactive_shell, on_a_terminal, read_terminal_kind
from boxd.tasks import first_of, in_background

router = Router(dependencies=ADMINS_ONLY)

_PATH = "/v1/servers/{name}/shell"
_STDOUT = b"\1"
_STDERR = b"\2"
# This is below the number of frames at which the client's library stops reading.
_PIECES_AHEAD = 8
_MAX_REQUEST_CHARS = 100_000

FrameModel = TypeVar("FrameModel", bound=Model)


class ShellRequest(Model):
    """What a client wants to run."""

    # Without one, it gets a shell.
    command: list[Text] = Field(default_factory=list)
    # With a size, the command gets a terminal.
    size: TerminalSize | None = None
    terminal_type: Text = "dumb"
    # It gets these beside the server's own `box.ports`.
    ports: Ports = Field(default_factory=list)

    def argv(self, label: str) -> tuple[str, ...]:
        if self.size is None:
            return tuple(self.command or ["sh"])
        return on_a_terminal(self.command or interactive_shell(label), self.size, self.terminal_type)


class _ShellOrder(Model):
    """What a client says beside its input. It sets one field."""

    # It has passed on a piece of the output.
    taken: bool = False
    signal: Annotated[int, Field(ge=1, le=31)] | None = None
    size: TerminalSize | None = None


@router.get(_PATH, tags=["servers"], status_code=101, responses={101: {"description": "The WebSocket is open."}})
async def describe_shell(name: NameParam, caller: CallerParam) -> None:
    """Open a WebSocket to a command in a sandbox like a server's. It is for `boxd shell`, and its frames may change."""
    raise InvalidRequestError("This route is a WebSocket.", "Use `boxd shell`.")


@router.websocket(_PATH)
async def shell(socket: WebSocket, services: ServicesParam, name: NameParam, caller: CallerParam) -> None:
    """Run one command in a sandbox like a server's, until it ends or the client leaves."""
    _admit(services, name, caller)
    await socket.accept()
    connection = connection_of(socket.scope)
    try:
        request = _parse(ShellRequest, await connection.receive())
        # The server may have been edited while the client took its time.
        server = _admit(services, name, caller).with_more_ports(request.ports)
        events = EventQueue()
        lease = services.supervisor.start(
            StartRequest(server, Purpose.COMMAND, argv=request.argv(server.label)), events.add
        )
        try:
            # Its arguments are left out, since people put keys there.
            program = request.command[0] if request.command else None
            ports = ", ".join(map(str, request.ports)) or None
            services.monitor.record_change(
                "shell_opened", server=server.label, agent=server.agent, program=program, ports=ports
            )
            await _ShellRelay(connection, lease, request, events).run()
        finally:
            lease.release()
    except BoxdError as error:
        await connection.send_texts([json.dumps({"event": "error", "error": error.as_json()})])
    connection.close(CloseCode.NORMAL_CLOSURE)


def _admit(services: Services, name: str, caller: Caller) -> Server:
    server = services.connector.admit(name, caller)
    if server.spec.url:
        raise InvalidRequestError(f"{name} is a remote server, so it has no sandbox.", "`boxd test` checks it.")
    return server


def _parse(model: type[FrameModel], frame: str | bytes | None) -> FrameModel:
    if isinstance(frame, str) and len(frame) <= _MAX_REQUEST_CHARS:
        with contextlib.suppress(ValidationError):
            return model.model_validate_json(frame)
    raise InvalidRequestError(
        "The command is too long, or is not text in UTF-8.", "Pass such data on stdin, and keep the command short."
    )


class _ShellRelay:
    """Carries the streams and the signals between a client and its command."""

    def __init__(
        self, connection: WebSocketConnection, lease: Lease, request: ShellRequest, events: EventQueue
    ) -> None:
        self._connection = connection
        self._lease = lease
        self._process = lease.process
        self._request = request
        self._events = events
        self._terminal = TerminalKind.NONE
        self._input: asyncio.Queue[bytes] = asyncio.Queue(_PIECES_AHEAD)
        self._room_for_output = asyncio.Semaphore(_PIECES_AHEAD)

    async def run(self) -> None:
        """Return when the client has left, or has been told how the command ended. Raises if it could not start."""
        async with in_background(self._send_events(), self._stop_at_a_drain()):
            await first_of(self._read_from_client(), self._serve())

    async def _serve(self) -> None:
        if not await self._process.started():
            raise await self._process.ended()
        if self._request.size:
            self._terminal = await read_terminal_kind(self._lease)
        has_terminal = self._terminal is not TerminalKind.NONE
        await self._send({"event": "done", "has_terminal": has_terminal, "servers_command": self._servers_command()})

        async with in_background(self._write_input()), asyncio.TaskGroup() as group:
            group.create_task(self._send_output(_STDOUT, self._lease.read_stdout))
            group.create_task(self._send_output(_STDERR, self._lease.read_stderr))

        ending = await self._process.ended()
        status = self._process.exit_status
        has_exited_by_itself = isinstance(ending, ProcessExitedError) and status is not None
        is_told_by_status = has_exited_by_itself and not isinstance(ending, OutOfMemoryError)
        error = None if is_told_by_status else ending.as_json()
        await self._send({"event": "exit", "status": status if has_exited_by_itself else None, "error": error})

    def _servers_command(self) -> str:
        assert self._process.prepared
        words = self._process.prepared.provisioned.launch.argv
        return shlex.join(self._process.progress.secrets_redactor.redact(word) for word in words)

    async def _read_from_client(self) -> None:
        while (frame := await self._connection.receive()) is not None:
            if isinstance(frame, bytes):
                await self._input.put(frame[1:])
                continue
            order = _parse(_ShellOrder, frame)
            if order.taken:
                self._room_for_output.release()
            elif order.signal:
                await self._lease.signal(order.signal)
            elif order.size and self._process.handle:
                await self._lease.write(self._terminal.input_for_size(order.size), None)

    async def _write_input(self) -> None:
        assert self._process.handle
        stdin = self._process.handle.stdin
        while piece := await self._input.get():
            stdin.write(self._terminal.input_for_keys(piece))
            await stdin.drain()
            await self._send({"event": "taken"})
        stdin.close()

    async def _send_output(self, descriptor: bytes, read: Callable[[], Awaitable[bytes]]) -> None:
        while piece := await read():
            await self._room_for_output.acquire()
            await self._connection.send_binary(descriptor + piece)

    async def _send_events(self) -> None:
        """Send the steps of the start, and then the warnings, such as of a refused host."""
        async with contextlib.aclosing(self._events.during(self._process.ended())) as events:
            async for event in events:
                if event["event"] != "done":
                    await self._send(event)

    async def _stop_at_a_drain(self) -> None:
        """End a shell when the daemon stops, since it would never finish. One command may finish, as a call may."""
        await self._lease.drain_requested.wait()
        if not self._request.command:
            self._process.stop(ShuttingDownError())

    async def _send(self, event: Mapping[str, object]) -> None:
        await self._connection.send_texts([json.dumps(event)])
