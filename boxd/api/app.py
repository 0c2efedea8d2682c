"""Puts the routes together into one ASGI app, in which every failure gets the same kind of reply."""

from http import HTTPStatus
from typing import Any

from fastapi import APIRouter, FastAPI, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection
from starlette.types import ASGIApp

from boxd.api import (
    access,
    admin,
    agents,
    apply,
    bundles,
    drafts,
    files,
    installs,
    logins,
    mcp,
    mcp_registry,
    relay,
    servers,
    shell,
    tools,
)
from boxd.api.auth import Authenticator, request_line
from boxd.api.buffered_http import BufferedHttp
from boxd.api.loop_watch import watch_the_loop
from boxd.api.openapi import build_document
from boxd.api.replies import error_response
from boxd.api.services import DaemonControls, Services, services_of
from boxd.errors import BoxdError, InvalidRequestError, NotFoundError, as_boxd_error

ROUTERS = (
    # Routes are tried in turn, so those that every call of a tool goes through come first.
    mcp.router,
    admin.health_router,
    admin.router,
    access.router,
    servers.router,
    drafts.router,
    relay.router,
    tools.router,
    agents.router,
    logins.router,
    apply.router,
    bundles.router,
    mcp_registry.router,
    installs.router,
    files.router,
    shell.router,
)
_SEE_THE_ROUTES = "GET /openapi.json lists the routes."


class _App(FastAPI):
    """A FastAPI app that serves boxd's own OpenAPI document, and builds it when it is first asked for."""

    def openapi(self) -> dict[str, Any]:
        if self.openapi_schema is None:
            self.openapi_schema = build_document(self.routes)
        return self.openapi_schema


def make_app(services: Services, controls: DaemonControls, *more_routers: APIRouter) -> ASGIApp:
    """Return the daemon's ASGI app, with the API's routes and these others, all behind the check of tokens."""
    app = _App(
        # Traces would carry a WebSocket's ?token= to whatever collector the host is set up for.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
    )
    app.state.services = services
    app.state.controls = controls

    for router in (*ROUTERS, *more_routers):
        # `include_router` would build each route a second time, and hold the loop for that during the first requests.
        app.routes.extend(router.routes)
    for error_class in (BoxdError, HTTPException, RequestValidationError, Exception):
        app.add_exception_handler(error_class, _reply_to_error)
    return watch_the_loop(Authenticator(BufferedHttp(app), services), services.monitor.metrics.loop_holds)


async def _reply_to_error(connection: HTTPConnection, error: Exception) -> Response:
    """Turn what a route or the framework has raised into an error reply, and audit it if it is a refusal."""
    if isinstance(error, HTTPException):
        error_class = NotFoundError if error.status_code == HTTPStatus.NOT_FOUND else InvalidRequestError
        message = f"{connection.scope['path']!r}: {error.detail}."
        return error_response(error_class(message, _SEE_THE_ROUTES), error.status_code)

    if isinstance(error, RequestValidationError):
        problems = [f"{problem['loc'][-1]}: {problem['msg']}" for problem in error.errors()]
        return error_response(InvalidRequestError("; ".join(problems), _SEE_THE_ROUTES))

    failure = as_boxd_error(error)
    if failure.is_refusal:
        services_of(connection).monitor.record_refusal(failure.code, failure.message, request=request_line(connection))
    return error_response(failure)
