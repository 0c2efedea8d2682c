"""Assembles the routes, and gives every failure the same shape."""

from typing import Any

from fastapi import APIRouter, FastAPI, Response
from fastapi.exceptions import RequestValidationError
from fastapi.openapi.utils import get_openapi
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection
from starlette.types import ASGIApp

from boxd import __version__
from boxd.api import access, admin, agents, drafts, mcp, relay, servers, tools
from boxd.api.auth import Authenticator, request_line
from boxd.api.openapi import BODIES
from boxd.api.replies import error_response
from boxd.api.services import DaemonControls, Services
from boxd.errors import BoxdError, InvalidRequestError, NotFoundError, Phase, as_boxd_error


class Error(BaseModel):
    code: str
    phase: Phase
    message: str
    hint: str
    log: str


class ErrorReply(BaseModel):
    error: Error


class _App(FastAPI):
    def openapi(self) -> dict[str, Any]:
        document = get_openapi(title="boxd", version=__version__, routes=self.routes)
        _, schemas = models_json_schema(
            [(model, "validation") for model in BODIES.values()], ref_template="#/components/schemas/{model}"
        )
        document["components"]["schemas"] |= schemas["$defs"]
        document["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
        document["security"] = [{"token": []}]
        return document


def make_app(services: Services, controls: DaemonControls, *more: APIRouter) -> ASGIApp:
    app = _App(
        # Traces would carry a WebSocket's ?token= to whatever collector the host is set up for.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        responses={"default": {"model": ErrorReply}},
    )
    app.state.services = services
    app.state.controls = controls
    for router in (
        mcp.router,  # First, since routes are tried in turn and these are on a call's path.
        admin.health,
        admin.router,
        access.router,
        servers.router,
        drafts.router,
        relay.router,
        tools.router,
        agents.router,
        *more,
    ):
        app.include_router(router)
    for kind in (BoxdError, HTTPException, RequestValidationError, Exception):
        app.add_exception_handler(kind, _answer)
    return Authenticator(app, services)


async def _answer(connection: HTTPConnection, error: Exception) -> Response:
    routes = "GET /openapi.json lists the routes."
    if isinstance(error, HTTPException):
        kind = NotFoundError if error.status_code == 404 else InvalidRequestError
        return error_response(kind(f"{connection.scope['path']!r}: {error.detail}.", routes), error.status_code)
    if isinstance(error, RequestValidationError):
        problems = "; ".join(f"{problem['loc'][-1]}: {problem['msg']}" for problem in error.errors())
        return error_response(InvalidRequestError(problems, routes))
    if (shown := as_boxd_error(error)).is_refusal:
        connection.app.state.services.monitor.refused(shown.code, shown.message, request=request_line(connection))
    return error_response(shown)
