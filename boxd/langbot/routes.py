"""LangBot's two kinds of WebSocket: the control socket, and a relay for each managed process."""

import asyncio
import json
import logging
from pathlib import Path
from typing import Any, TypeVar

from fastapi import APIRouter, WebSocket
from fastapi.responses import JSONResponse

from boxd.api.socket_client import SocketClient
from boxd.errors import (
    BoxdError,
    CapacityError,
    ForbiddenError,
    InternalError,
    InvalidRequestError,
    ShuttingDownError,
    StoppedError,
    UnauthorizedError,
    as_boxd_error,
)
from boxd.langbot.control import Control
from boxd.langbot.failures import ProcessGoneError, name_of, worded
from boxd.langbot.services import LangBotServices
from boxd.langbot.shells import Shells
from boxd.langbot.wire import Context, Instance, read
from boxd.model.config import MEGABYTE
from boxd.protocol.messages import get_object
from boxd.tasks import Tasks

logger = logging.getLogger("boxd")

H = TypeVar("H", bound=Instance)

_MAX_REQUEST_CHARS = 16 * MEGABYTE
_MAX_OPEN_ACTIONS = 256
_HEADERS = {
    "instance_uuid": "X-LangBot-Instance-Id",
    "workspace_uuid": "X-LangBot-Workspace-Id",
    "placement_generation": "X-LangBot-Placement-Generation",
}


class LangBot:
    def __init__(self, services: LangBotServices, shells_directory: Path) -> None:
        self._services = services
        self._shells = Shells(services, shells_directory)
        self._controls: dict[str, Control] = {}
        self._tasks = Tasks()
        self.router = APIRouter()
        self.router.add_api_websocket_route("/rpc/ws", self._control)
        for path in ("/{process}/ws", "/ws"):
            self.router.add_api_websocket_route("/v1/sessions/{session}/managed-process" + path, self._relay)

    def dismiss(self, token: str) -> None:
        """End all that the token's LangBot has here."""
        if control := self._controls.pop(token, None):
            self._tasks.spawn_cleanup(control.close())

    def dismiss_all(self) -> None:
        for token in list(self._controls):
            self.dismiss(token)

    async def close(self) -> None:
        self.dismiss_all()
        await self._tasks.close()

    async def _control(self, socket: WebSocket) -> None:
        control, client = self._control_for(socket), SocketClient(socket)
        instance = _from_headers(Instance, socket).instance_uuid
        await socket.accept()
        listening, closed = (
            asyncio.create_task(self._listen(client, control, instance)),
            asyncio.create_task(control.is_closed.wait()),
        )
        try:
            await asyncio.wait([listening, closed], return_when=asyncio.FIRST_COMPLETED)
            error = (
                listening.result()
                if listening.done()
                else StoppedError("boxd has ended what this token had.", "Connect again.")
            )
        finally:
            listening.cancel()
            closed.cancel()
            await asyncio.wait([listening, closed])
        if error:
            await client.close(error)

    async def _listen(self, client: SocketClient, control: Control, instance: str) -> BoxdError | None:
        """Calls overlap, and each is answered when it is done."""
        under_way: set[asyncio.Task[None]] = set()
        while (frame := await client.receive()) is not None and not control.is_closed.is_set():
            try:
                request = json.loads(frame) if len(frame) <= _MAX_REQUEST_CHARS else None
            except (ValueError, RecursionError):
                request = None
            if not isinstance(request, dict) or type(request.get("seq_id")) is not int:
                return InvalidRequestError("A request is a JSON object of at most 16 MiB, with a seq_id.", "Send one.")
            if len(under_way) < _MAX_OPEN_ACTIONS:
                under_way.add(task := control.actions.spawn(self._answer(client, control, instance, request)))
                task.add_done_callback(under_way.remove)
            else:
                crowded = CapacityError(f"{_MAX_OPEN_ACTIONS} actions are under way.", "Wait for their replies.")
                await client.send(_reply(request, {}, None if request.get("action") == "__ping" else crowded))
        return None

    async def _answer(self, client: SocketClient, control: Control, instance: str, request: dict[str, Any]) -> None:
        try:
            data = await control.act(
                instance, request.get("action"), get_object(request, "data"), request.get("context")
            )
        except Exception as failure:
            error = as_boxd_error(failure)
            if error is not failure and isinstance(error, InternalError):
                logger.exception("Unexpected failure of an action of LangBot's")
            if isinstance(error, ShuttingDownError):
                return  # LangBot would spend its few attempts. Once its socket closes, it waits for the next daemon.
            if error.is_refusal:
                self._services.monitor.refused(error.code, error.message, request=str(request.get("action"))[:80])
            await client.send(_reply(request, {}, error))
        else:
            await client.send(_reply(request, data, None))

    async def _relay(self, socket: WebSocket) -> None:
        control, context = self._control_for(socket), _from_headers(Context, socket)
        session, name = socket.path_params["session"], socket.path_params.get("process", "default")
        if not session.startswith(context.prefix):
            raise UnauthorizedError("The session is not in the workspace that the headers name.", "Use one that is.")
        try:
            managed = control.session(session, session).process(name)
            if managed.exited_at:
                raise ProcessGoneError(f"The process {name!r} has exited.", "Start it again.")
        except BoxdError as error:
            refusal = {"error": {"code": name_of(error), "message": worded(error)}}
            return await socket.send_denial_response(JSONResponse(refusal, 400))
        await (client := SocketClient(socket)).accept(self._services.config().limits)
        if ending := await managed.relay.serve(client):
            await client.close(ending)
        return None

    def _control_for(self, socket: WebSocket) -> Control:
        token = socket.scope["state"]["token"]
        if not (token and token.scope == "langbot" and self._services.config().langbot.enabled):
            raise ForbiddenError(
                "This daemon does not serve LangBot.", "Set enabled = true under [langbot] in boxd.toml."
            )
        if token.name not in self._controls:
            self._controls[token.name] = Control(self._services, self._shells)
        return self._controls[token.name]


def _from_headers(model: type[H], socket: WebSocket) -> H:
    try:
        return read(model, {field: socket.headers.get(_HEADERS[field]) for field in model.model_fields})
    except InvalidRequestError:
        names = ", ".join(_HEADERS[field] for field in model.model_fields)
        raise UnauthorizedError(
            f"One of these headers is missing or not valid: {names}.", "Send LangBot's own."
        ) from None


def _reply(request: dict[str, Any], data: dict[str, Any], error: BoxdError | None) -> str:
    code, message = (1, f"{name_of(error)}: {worded(error)}") if error else (0, "success")
    reply = {"seq_id": request["seq_id"], "code": code, "message": message, "data": data, "chunk_status": "continue"}
    return json.dumps(reply)
