"""LangBot's control socket, on which each frame is a request or a reply in JSON."""

import asyncio
import json
import logging

from boxd.api.socket_client import SocketClient
from boxd.errors import (
    BoxdError,
    CapacityError,
    InternalError,
    InvalidRequestError,
    ShuttingDownError,
    StoppedError,
    as_boxd_error,
)
from boxd.langbot.actions import PING, action_name
from boxd.langbot.failures import langbot_error_message, langbot_error_name
from boxd.langbot.token_state import TokenState
from boxd.langbot.wire import Payload
from boxd.model.config import MEGABYTE
from boxd.protocol.messages import Text
from boxd.tasks import first_of
from boxd.telemetry.monitor import Monitor

logger = logging.getLogger("boxd")

_MAX_REQUEST_CHARS = 16 * MEGABYTE
_MAX_OPEN_ACTIONS = 256
_SUCCESS_CODE = 0
_FAILURE_CODE = 1


class ControlSocket:
    """One open control socket.

    Its actions run at the same time, and each is answered when it is done. LangBot matches a reply to its request by
    their `seq_id`.
    """

    def __init__(self, client: SocketClient, instance_id: str, state: TokenState, monitor: Monitor) -> None:
        self._client = client
        self._instance_id = instance_id
        self._state = state
        self._monitor = monitor
        self._open_actions: set[asyncio.Task[None]] = set()

    async def serve(self) -> None:
        """Answer requests until either side closes the socket. The actions that are running then go on."""
        reason_to_close = await first_of(self._read_requests(), self._wait_for_dismissal())
        if reason_to_close:
            await self._client.close(reason_to_close)

    async def _wait_for_dismissal(self) -> BoxdError | None:
        await self._state.closed.wait()
        return StoppedError("boxd has ended what this token had.", "Connect again.")

    async def _read_requests(self) -> BoxdError | None:
        """Begin the action of each request. If a frame cannot be answered, return the reason to close the socket."""
        while True:
            frame = await self._client.receive()
            if frame is None or self._state.closed.is_set():
                return None

            request = _parse_request(frame)
            if request is None:
                return InvalidRequestError("A request is a JSON object of at most 16 MiB, with a seq_id.", "Send one.")
            await self._begin_action(request)

    async def _begin_action(self, request: Payload) -> None:
        if len(self._open_actions) < _MAX_OPEN_ACTIONS:
            task = self._state.running_actions.spawn(self._perform_and_reply(request))
            self._open_actions.add(task)
            task.add_done_callback(self._open_actions.remove)
        elif request.get("action") == PING:
            # A ping only asks whether the daemon is alive, and a busy daemon is.
            await self._send_success(request, {})
        else:
            error = CapacityError(f"{_MAX_OPEN_ACTIONS} actions are under way.", "Wait for their replies.")
            await self._send_failure(request, error)

    async def _perform_and_reply(self, request: Payload) -> None:
        try:
            data = await self._state.actions.perform(request, self._instance_id)
        except ShuttingDownError:
            # On an error, LangBot would use up its few attempts. Once its socket closes, it waits for the next daemon.
            return
        except Exception as failure:
            error = as_boxd_error(failure)
            if error is not failure and isinstance(error, InternalError):
                logger.exception("Unexpected failure of an action of LangBot's")
            if error.is_refusal:
                self._monitor.record_refusal(error.code, error.message, request=action_name(request))
            await self._send_failure(request, error)
        else:
            await self._send_success(request, data)

    async def _send_success(self, request: Payload, data: Payload) -> None:
        await self._send_reply(request, _SUCCESS_CODE, "success", data)

    async def _send_failure(self, request: Payload, error: BoxdError) -> None:
        message = f"{langbot_error_name(error)}: {langbot_error_message(error)}"
        await self._send_reply(request, _FAILURE_CODE, message, {})

    async def _send_reply(self, request: Payload, code: int, message: str, data: Payload) -> None:
        reply = {
            "seq_id": request["seq_id"],
            "code": code,
            "message": message,
            "data": data,
            "chunk_status": "continue",
        }
        await self._client.send_text(json.dumps(reply))


def _parse_request(frame: Text) -> Payload | None:
    """Return the request in a frame, or None if it has no `seq_id` that a reply could carry."""
    if not isinstance(frame, str) or len(frame) > _MAX_REQUEST_CHARS:
        return None
    try:
        request = json.loads(frame)
    except (ValueError, RecursionError):
        return None

    # `isinstance` would take true and false for integers.
    if isinstance(request, dict) and type(request.get("seq_id")) is int:
        return request
    return None
