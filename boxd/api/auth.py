"""Finds out who is calling. Whoever can open the Unix socket is an admin, and a caller over TCP needs a token."""

import re
from urllib.parse import urlsplit

from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Receive, Scope, Send

from boxd.api.crowds import Crowd
from boxd.api.http_connection import HTTP_CONNECTION
from boxd.api.replies import error_response
from boxd.api.request_tenants import find_tenant, uses_a_server
from boxd.api.served_requests import ServedRequest
from boxd.api.services import Services
from boxd.errors import BoxdError, CapacityError, ForbiddenError, UnauthorizedError
from boxd.model.config import split_address
from boxd.store import Token, TokenScope
from boxd.telemetry import audit
from boxd.tenants import STRANGER, current_tenant

# These need no token. The console's files are the same for everyone, and signing in takes a link's code instead.
# The page at the end of a login takes that login's `state`.
_PUBLIC_PATHS = re.compile(r"/healthz|/readyz|/console(/.*)?|/v1/console/sign-in|/v1/logins/callback/[^/]+")
_MCP_PATHS = re.compile(r"/v1(/(servers|agents)/[^/]+)?/mcp")
_LANGBOT_PATHS = re.compile(r"/rpc/ws|/v1/sessions/[^/]+/managed-process(/[^/]+)?/ws")
_LOOPBACK_NAMES = ("localhost", "127.0.0.1", "::1")
_MAX_LOGGED_PATH_CHARS = 200
_USE_ANOTHER_TOKEN = "Use one made with `boxd token create NAME`."


class Authenticator:
    """ASGI middleware that admits or refuses each request.

    It wraps the whole app, so that a new route cannot be left open by mistake.
    """

    def __init__(self, app: ASGIApp, services: Services) -> None:
        self._app = app
        self._tokens = services.tokens
        self._agents = services.agents
        self._served_requests = services.served_requests
        self._sign_ins = services.sign_ins
        self._config = services.config
        self._monitor = services.monitor
        self._arrivals = Crowd()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        connection = HTTPConnection(scope)
        try:
            token = self._admit(connection)
            if not self._arrivals.lets_through():
                await self._arrivals.wait(current_tenant.get())
                # Its token may have been revoked meanwhile.
                token = self._admit(connection)
            request = self._share_out(connection, token)
        except BoxdError as error:
            self._monitor.record_refusal(error.code, error.message, request=request_line(connection))
            await error_response(error)(scope, receive, send)
            return

        scope["state"]["token"] = token
        await self._served_requests.serve(request, self._app, scope, receive, send)

    def _admit(self, connection: HTTPConnection) -> Token | None:
        """Set the request's tenant, and return its token, or None if it needs none. Raises if it is refused."""
        client = connection.scope["client"]
        peer = client[0] if client else "unknown"
        audit.caller.set(peer)
        current_tenant.set(STRANGER)

        if not is_on_unix_socket(connection):
            self._check_host_and_origin(connection)

        is_for_langbot = _LANGBOT_PATHS.fullmatch(connection.scope["path"]) is not None
        token = None
        if is_for_langbot:
            token = self._require_control_token(connection)
        elif not is_on_unix_socket(connection) and not _is_public(connection):
            token = self._require_token(connection)

        if token:
            audit.caller.set(f"token {token.name} at {peer}")
            if token.scope == "langbot" and not is_for_langbot:
                raise ForbiddenError("This token is for LangBot's routes only.", _USE_ANOTHER_TOKEN)
            if token.scope == "metrics" and connection.scope["path"] != "/metrics":
                raise ForbiddenError("This token can only read /metrics.", _USE_ANOTHER_TOKEN)

        if token or is_on_unix_socket(connection):
            current_tenant.set(find_tenant(connection, token, self._agents, is_admin=_is_admin(token)))
        return token

    def _share_out(self, connection: HTTPConnection, token: Token | None) -> ServedRequest:
        """Make room for a request in its tenant's share. Raises if the tenant may have no more connections."""
        tenant = current_tenant.get()
        if tenant == STRANGER:
            return ServedRequest(None)

        is_admin = _is_admin(token)
        is_agent = tenant.kind == "agent"
        is_operator = not is_agent and (is_admin or (token is not None and token.scope == "metrics"))
        is_for_mcp = _MCP_PATHS.fullmatch(connection.scope["path"]) is not None

        request = ServedRequest(token, only_listens=is_for_mcp and connection.scope.get("method") == "GET")
        # When every connection is in use, the operator and Prometheus must still get in to see why.
        if not is_operator or _is_websocket(connection) or uses_a_server(connection):
            own_limit = self._agents.limits_of(tenant.name).max_connections if is_agent else None
            limit = self._config().limits.max_connections
            request.tenant = tenant
            try:
                self._served_requests.make_room(request, limit, own_limit, is_admin=is_admin and not is_agent)
            except CapacityError as refusal:
                if not (is_for_mcp and _may_end_earlier_work(connection)):
                    raise
                self._served_requests.overdraw(request, refusal)
        if HTTP_CONNECTION in connection.scope["state"]:
            connection.scope["state"][HTTP_CONNECTION].note_tenant(tenant)
        return request

    def _require_token(self, connection: HTTPConnection) -> Token:
        secret = _read_secret(connection)
        token = self._find_token(connection, secret.strip())
        if token is None:
            raise UnauthorizedError(
                "The token is not valid." if secret else "Over TCP a request needs a token.",
                "Make one with `boxd token create NAME`. Send it as `Authorization: Bearer`, or set BOXD_TOKEN.",
            )
        return token

    def _require_control_token(self, connection: HTTPConnection) -> Token:
        secret = connection.headers.get("x-langbot-box-control-token", "")
        token = self._find_token(connection, secret)
        if token is None or token.scope != "langbot":
            raise UnauthorizedError(
                "LangBot's control token is missing, not valid, or not one made with --langbot.",
                "Run `boxd token create NAME --langbot`, and give LangBot that as LANGBOT_BOX_CONTROL_TOKEN.",
            )
        return token

    def _find_token(self, connection: HTTPConnection, secret: str) -> Token | None:
        """Find a stored token or a browser's. An address that is only for the console takes no stored token."""
        if connection.scope["server"] == self._sign_ins.own_address:
            return self._sign_ins.find_token(secret)
        return self._tokens.find(secret) or self._sign_ins.find_token(secret)

    def _check_host_and_origin(self, connection: HTTPConnection) -> None:
        """Refuse requests from web pages: one whose domain name resolves to this machine, or one on another site."""
        config = self._config()
        local_address = connection.scope["server"][0]
        accepted = {*_LOOPBACK_NAMES, local_address}
        accepted.update(name.lower() for name in config.allowed_hosts)
        if config.listen:
            listen_host, _ = split_address(config.listen)
            accepted.add(listen_host)

        host = connection.headers.get("host", "").lower()
        if host not in accepted and _without_port(host) not in accepted:
            raise ForbiddenError(
                f"The Host header {host!r} is not accepted.",
                "If it is this daemon's, add it to allowed_hosts in boxd.toml.",
            )

        origin = connection.headers.get("origin")
        if origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}"):
            raise ForbiddenError(f"A page from {origin!r} may not use this daemon.", "Call it from a program instead.")


def presented_token(connection: HTTPConnection) -> Token | None:
    """Return the token with which a request was admitted, or None if it needed none."""
    token: Token | None = connection.scope["state"]["token"]
    return token


def granted_scope(connection: HTTPConnection) -> TokenScope | None:
    """Return what an admitted request may do. It is None for a request to a public path over TCP."""
    token = presented_token(connection)
    if token:
        return token.scope
    return "admin" if is_on_unix_socket(connection) else None


def is_on_unix_socket(connection: HTTPConnection) -> bool:
    _, port = connection.scope["server"]
    return port is None


def request_line(connection: HTTPConnection) -> str:
    """Return a request's method and path, for the audit log. The query is left out, since it may hold a token."""
    method = connection.scope.get("method", "GET")
    path = connection.scope["path"][:_MAX_LOGGED_PATH_CHARS]
    return f"{method} {path}"


def _is_admin(token: Token | None) -> bool:
    """For a request that has a token, or else is on the Unix socket."""
    return token is None or token.scope == "admin"


def _is_websocket(connection: HTTPConnection) -> bool:
    return bool(connection.scope["type"] == "websocket")


def _may_end_earlier_work(connection: HTTPConnection) -> bool:
    """Tell whether a request for MCP could cancel a call, answer a server's question, or end a session."""
    return "mcp-session-id" in connection.headers and connection.scope.get("method") in ("POST", "DELETE")


def _is_public(connection: HTTPConnection) -> bool:
    return connection.scope["type"] == "http" and _PUBLIC_PATHS.fullmatch(connection.scope["path"]) is not None


def _read_secret(connection: HTTPConnection) -> str:
    """Return what the request gives as its token, which is empty if it gives none."""
    scheme, _, secret = connection.headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        return secret
    # Many MCP clients can be given a URL and nothing else.
    if _is_websocket(connection) or _MCP_PATHS.fullmatch(connection.scope["path"]):
        return connection.query_params.get("token", "")
    return ""


def _without_port(host: str) -> str | None:
    """Return the name or the address in a Host header, or None if the header is malformed."""
    if "@" in host:  # The URL parser would take all before it for a user's name, and pass over that.
        return None
    try:
        return urlsplit(f"//{host}").hostname
    except ValueError:
        return None
