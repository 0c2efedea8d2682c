"""The routes of LangBot's two kinds of WebSocket: the control socket, and a relay socket for each managed process."""

from http import HTTPStatus

from fastapi import APIRouter, WebSocket
from fastapi.responses import JSONResponse

from boxd.api.socket_client import SocketClient
from boxd.errors import BoxdError, ForbiddenError, UnauthorizedError
from boxd.langbot.control_socket import ControlSocket
from boxd.langbot.failures import ProcessGoneError, langbot_error_message, langbot_error_name
from boxd.langbot.processes import ManagedProcess
from boxd.langbot.session_table import SessionTable
from boxd.langbot.token_state import TokenState
from boxd.langbot.wire import DEFAULT_PROCESS_ID, LangBotInstance, WorkspaceContext, parse_headers
from boxd.langbot.wiring import LangBotServices, TokenStateFactory
from boxd.tasks import Tasks


class LangBot:
    """The daemon's service for LangBot: its routes, and the state of each control token that has used them."""

    def __init__(self, services: LangBotServices) -> None:
        self._config = services.config
        self._monitor = services.monitor
        self._factory = TokenStateFactory(services)
        self._states_by_token: dict[str, TokenState] = {}
        self._closing = Tasks()

        self.router = APIRouter()
        self.router.add_api_websocket_route("/rpc/ws", self._serve_control)
        self.router.add_api_websocket_route("/v1/sessions/{session}/managed-process/{process}/ws", self._serve_relay)
        self.router.add_api_websocket_route("/v1/sessions/{session}/managed-process/ws", self._serve_relay)

    def dismiss(self, token: str) -> None:
        """Begin to close the sockets and the sessions of the token with this name."""
        state = self._states_by_token.pop(token, None)
        if state:
            self._closing.spawn_cleanup(state.close())

    def dismiss_all(self) -> None:
        """Begin to close the sockets and the sessions of every token."""
        for token in list(self._states_by_token):
            self.dismiss(token)

    async def close(self) -> None:
        """Dismiss every token, and wait until all that LangBot ran is gone."""
        self.dismiss_all()
        await self._closing.close()

    async def _serve_control(self, socket: WebSocket) -> None:
        state = self._authorize(socket)
        instance = parse_headers(LangBotInstance, socket.headers)

        client = SocketClient(socket)
        await socket.accept()
        await ControlSocket(client, instance.instance_uuid, state, self._monitor).serve()

    async def _serve_relay(self, socket: WebSocket) -> None:
        state = self._authorize(socket)
        context = parse_headers(WorkspaceContext, socket.headers)
        full_session_id = socket.path_params["session"]
        process_id = socket.path_params.get("process", DEFAULT_PROCESS_ID)
        if not full_session_id.startswith(context.session_prefix):
            raise UnauthorizedError("The session is not in the workspace that the headers name.", "Use one that is.")

        try:
            process = _find_running_process(state.sessions, full_session_id, process_id)
        except BoxdError as error:
            body = {"error": {"code": langbot_error_name(error), "message": langbot_error_message(error)}}
            await socket.send_denial_response(JSONResponse(body, HTTPStatus.BAD_REQUEST))
            return

        client = SocketClient(socket)
        await client.accept(self._config().limits)
        reason_to_close = await process.relay.serve(client)
        if reason_to_close:
            await client.close(reason_to_close)

    def _authorize(self, socket: WebSocket) -> TokenState:
        """Check that the socket has a control token and that LangBot is served, and return the token's state."""
        token = socket.scope["state"]["token"]
        is_control_token = token and token.scope == "langbot"
        if not (is_control_token and self._config().langbot.enabled):
            raise ForbiddenError(
                "This daemon does not serve LangBot.", "Set enabled = true under [langbot] in boxd.toml."
            )

        if token.name not in self._states_by_token:
            self._states_by_token[token.name] = self._factory.new_state()
        return self._states_by_token[token.name]


def _find_running_process(sessions: SessionTable, full_session_id: str, process_id: str) -> ManagedProcess:
    process = sessions.get_by_full_id(full_session_id).get_process(process_id)
    if process.exited_at:
        raise ProcessGoneError(f"The process {process_id!r} has exited.", "Start it again.")
    return process
