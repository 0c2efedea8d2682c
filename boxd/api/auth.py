"""Who is calling. Whoever can open the Unix socket is an admin; over TCP a caller needs a token."""

from collections.abc import Callable
from urllib.parse import urlsplit

from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Receive, Scope, Send

from boxd.api.replies import error_response
from boxd.errors import BoxdError, ForbiddenError, UnauthorizedError
from boxd.spec.config import Config, split_address
from boxd.store import Store

_OPEN_PATHS = ("/healthz", "/readyz")
_LOOPBACK_NAMES = ("localhost", "127.0.0.1", "::1")


class Guard:
    """Stands before every route, so that a new one cannot be left open by mistake."""

    def __init__(self, app: ASGIApp, store: Store, config: Callable[[], Config]) -> None:
        self._app = app
        self._store = store
        self._config = config

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            scope["state"]["admin"] = self._admit(HTTPConnection(scope))
        except BoxdError as error:
            await error_response(error)(scope, receive, send)
        else:
            await self._app(scope, receive, send)

    def _admit(self, connection: HTTPConnection) -> bool:
        """Tells whether the caller is an admin."""
        local_address, local_port = connection.scope["server"]
        if local_port is None:
            return True
        self._check_site(connection, local_address)
        if connection.scope["type"] == "http" and connection.scope["path"] in _OPEN_PATHS:
            return False
        scheme, _, secret = connection.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer":
            secret = connection.query_params.get("token", "") if connection.scope["type"] == "websocket" else ""
        token = self._store.token(secret.strip())
        if token is None:
            raise UnauthorizedError(
                "The token is not valid." if secret else "Over TCP a request needs a token.",
                "Make one with `boxd token create NAME`. Send it as `Authorization: Bearer`, or set BOXD_TOKEN.",
            )
        return token.admin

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


def _host_name(host: str) -> str | None:
    try:
        return None if "@" in host else urlsplit(f"//{host}").hostname
    except ValueError:
        return None
