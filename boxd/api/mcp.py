"""The routes that speak MCP over Streamable HTTP. They check the caller's rights, and `streamable` does the rest."""

from collections import deque
from dataclasses import replace
from typing import Any

from fastapi import Request, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from boxd.api.bodies import McpBody, read_mcp_body
from boxd.api.openapi import Router, schema_of
from boxd.api.parameters import (
    AgentQuery,
    NameParam,
    SelectionParam,
    ServicesParam,
    act_as_agent,
    get_caller,
    get_usable_name,
)
from boxd.api.schemas.catalog import JsonRpcReply
from boxd.api.schemas.diagnostics import ErrorReply
from boxd.api.services import services_of

router = Router(prefix="/v1", tags=["mcp"])

_POST_REPLIES: dict[int | str, dict[str, Any]] = {
    200: {
        "description": "The reply to a request: alone, or as the last of a stream of server-sent events.",
        "content": {
            "application/json": {"schema": schema_of(JsonRpcReply)},
            "text/event-stream": {"schema": {"type": "string"}},
        },
    },
    202: {"description": "The message was not a request, and so has no reply."},
    "4XX": {
        "description": "A request that breaks MCP's rules gets a JSON-RPC error, and any other refusal gets boxd's.",
        "content": {"application/json": {"schema": schema_of(JsonRpcReply | ErrorReply)}},
    },
}


class _DelegatedResponse(Response):
    """A response that lets an ASGI app answer the request, although its body has been read already."""

    def __init__(self, app: ASGIApp, request_body: McpBody) -> None:
        super().__init__()
        self._app = app
        pieces = [request_body] if isinstance(request_body, bytes) else request_body.pieces
        self._unread = deque(pieces or [b""])

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def receive_body_first() -> Message:
            if self._unread:
                return {"type": "http.request", "body": self._unread.popleft(), "more_body": bool(self._unread)}
            return await receive()

        await self._app(scope, receive_body_first, send)


async def server_over_http(request: Request, name: str, agent: AgentQuery = None) -> Response:
    """Speak MCP to one server over Streamable HTTP, in any version of the protocol."""
    # Each tool call comes through here, and FastAPI would take long to resolve these as parameters one by one.
    caller = await get_caller(request, agent)
    name = await get_usable_name(request, name, caller)
    body = await read_mcp_body(request)

    streamable = await services_of(request).streamable.get()
    app = await streamable.for_server(request, body, name, caller)
    return _DelegatedResponse(app, body)


async def catalog_over_http(services: ServicesParam, request: Request, selection: SelectionParam) -> Response:
    """Speak MCP to one merged server, which has the tools, resources and prompts of every enabled server."""
    body = await read_mcp_body(request, is_parsed_whole=True)
    streamable = await services.streamable.get()
    app = await streamable.for_catalog(request, body, selection)
    return _DelegatedResponse(app, body)


async def agent_over_http(
    services: ServicesParam, request: Request, name: NameParam, selection: SelectionParam
) -> Response:
    """Speak MCP to one merged server, which has the tools, resources and prompts of an agent's servers."""
    caller = act_as_agent(services, selection.caller, name)
    return await catalog_over_http(services, request, replace(selection, caller=caller))


for path, endpoint in (
    ("/servers/{name}/mcp", server_over_http),
    ("/mcp", catalog_over_http),
    ("/agents/{name}/mcp", agent_over_http),
):
    router.add_api_route(path, endpoint, methods=["POST"], responses=_POST_REPLIES)
    # With these two, a client of an older version listens to its session and ends it.
    router.add_api_route(path, endpoint, methods=["GET", "DELETE"], include_in_schema=False)
