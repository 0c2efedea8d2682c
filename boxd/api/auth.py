"""Who is calling. Whoever can open the Unix socket is an admin; over TCP a caller needs a token."""

import re
from urllib.parse import urlsplit

from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Receive, Scope, Send

from boxd.api.replies import error_response
from boxd.api.services import Services
from boxd.errors import BoxdError, CapacityError, ForbiddenError, UnauthorizedError
from boxd.model.config import split_address
from boxd.store import Token
from boxd.telemetry.audit import caller

# The console's files are the same for everyone, and signing in takes a link's code.
_OPEN_PATHS = re.compile(r"/healthz|/readyz|/console(/.*)?|/v1/console/sign-in")
# Many MCP clients take a URL and nothing else.
_MCP_OVER_HTTP = re.compile(r"/v1(/(servers|agents)/[^/]+)?/mcp")
_LANGBOT = re.compile(r"/rpc/ws|/v1/sessions/[^/]+/managed-process(/[^/]+)?/ws")
_LOOPBACK_NAMES = ("localhost", "127.0.0.1", "::1")
_USE_ANOTHER = "Use one made with `boxd token create NAME`."


class Authenticator:
    """Stands before every route, so that a new one cannot be left open by mistake."""

    def __init__(self, app: ASGIApp, services: Services) -> None:
        self._app = app
        self._tokens = services.tokens
        self._callers = services.callers
        self._sign_ins = services.sign_ins
        self._config = services.config
        self._monitor = services.monitor

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        connection, token, (peer, _) = HTTPConnection(scope), None, scope["client"] or ("unknown", 0)
        is_local, is_open = scope["server"][1] is None, scope["type"] == "http" and _OPEN_PATHS.fullmatch(scope["path"])
        caller.set(peer)
        try:
            if not is_local:
                self._check_site(connection, scope["server"][0])
            is_langbots = bool(_LANGBOT.fullmatch(scope["path"]))
            if is_langbots or not (is_local or is_open):
                token = self._control_token(connection) if is_langbots else self._token(connection)
                caller.set(f"token {token.name} at {peer}")
            if token and token.scope == "langbot" and not is_langbots:
                raise ForbiddenError("This token is for LangBot's routes only.", _USE_ANOTHER)
            if token and token.scope == "metrics" and scope["path"] != "/metrics":
                raise ForbiddenError("This token can only read /metrics.", _USE_ANOTHER)
            # The operator and Prometheus can always get in to see why.
            if (token and token.scope != "metrics") or scope["type"] == "websocket":
                self._check_room()
        except BoxdError as error:
            self._monitor.refused(error.code, error.message, request=request_line(connection))
            await error_response(error)(scope, receive, send)
        else:
            scope["state"]["scope"] = token.scope if token else "admin" if is_local else None
            scope["state"]["token"] = token
            await self._callers.serve(token.name if token else None, self._app, scope, receive, send)

    def _check_room(self) -> None:
        if len(self._callers) >= (limit := self._config().limits.max_connections):
            raise CapacityError(
                f"All {limit} connections are in use.",
                "Close a client, or raise limits.max_connections in boxd.toml.",
                phase="policy",
            )

    def _find(self, connection: HTTPConnection, secret: str) -> Token | None:
        is_for_the_console = connection.scope["server"] == self._sign_ins.own_address
        return (None if is_for_the_console else self._tokens.find(secret)) or self._sign_ins.token(secret)

    def _token(self, connection: HTTPConnection) -> Token:
        scheme, _, secret = connection.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer":
            speaks_mcp = connection.scope["type"] == "websocket" or _MCP_OVER_HTTP.fullmatch(connection.scope["path"])
            secret = connection.query_params.get("token", "") if speaks_mcp else ""
        token = self._find(connection, secret.strip())
        if token is None:
            raise UnauthorizedError(
                "The token is not valid." if secret else "Over TCP a request needs a token.",
                "Make one with `boxd token create NAME`. Send it as `Authorization: Bearer`, or set BOXD_TOKEN.",
            )
        return token

    def _control_token(self, connection: HTTPConnection) -> Token:
        token = self._find(connection, connection.headers.get("x-langbot-box-control-token", ""))
        if token is None or token.scope != "langbot":
            raise UnauthorizedError(
                "LangBot's control token is missing, not valid, or not one made with --langbot.",
                "Run `boxd token create NAME --langbot`, and give LangBot that as LANGBOT_BOX_CONTROL_TOKEN.",
            )
        return token

    def _check_site(self, connection: HTTPConnection, local_address: str) -> None:
        """Keeps out web pages: one under another name that resolves here, or one on another site."""
        config, host = self._config(), connection.headers.get("host", "").lower()
        accepted = {*_LOOPBACK_NAMES, local_address, *(name.lower() for name in config.allowed_hosts)}
        if config.listen:
            accepted.add(split_address(config.listen)[0])
        if host not in accepted and _host_name(host) not in accepted:
            raise ForbiddenError(
                f"The Host header {host!r} is not accepted.",
                "If it is this daemon's, add it to allowed_hosts in boxd.toml.",
            )
        origin = connection.headers.get("origin")
        if origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}"):
            raise ForbiddenError(f"A page from {origin!r} may not use this daemon.", "Call it from a program instead.")


def request_line(connection: HTTPConnection) -> str:
    """Without its query, which may hold a token."""
    return f"{connection.scope.get('method', 'GET')} {connection.scope['path'][:200]}"


def _host_name(host: str) -> str | None:
    try:
        return None if "@" in host else urlsplit(f"//{host}").hostname
    except ValueError:
        return None
