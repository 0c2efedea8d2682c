"""The routes that speak MCP over Streamable HTTP."""

from dataclasses import replace

from fastapi import APIRouter, Request, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from boxd.api.context import AgentQuery, Daemon, MessageBytes, Name, TheScope, acting_as, server_call

router = APIRouter(prefix="/v1", tags=["mcp"])


class _Handover(Response):
    """Lets an ASGI app answer a request whose body has been read already."""

    def __init__(self, app: ASGIApp, body: bytes) -> None:
        super().__init__()
        self._app = app
        self._unread: list[Message] = [{"type": "http.request", "body": body}]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def again() -> Message:
            return self._unread.pop() if self._unread else await receive()

        await self._app(scope, again, send)


async def server_over_http(request: Request, name: str, agent: AgentQuery = None) -> Response:
    """The server over Streamable HTTP, in both of MCP's eras."""
    daemon, name, caller, body = await server_call(request, name, agent)
    return _Handover(await (await daemon.streamable.get()).for_server(request, body, name, caller), body)


async def catalog_over_http(daemon: Daemon, request: Request, scope: TheScope, body: MessageBytes) -> Response:
    """The tools, resources and prompts of every enabled server, as one MCP server."""
    return _Handover(await (await daemon.streamable.get()).for_catalog(request, body, scope), body)


async def agent_over_http(
    daemon: Daemon, request: Request, name: Name, scope: TheScope, body: MessageBytes
) -> Response:
    """The tools, resources and prompts of an agent's servers, as one MCP server."""
    own = replace(scope, caller=acting_as(daemon, scope.caller, name))
    return await catalog_over_http(daemon, request, own, body)


for path, endpoint in (
    ("/servers/{name}/mcp", server_over_http),
    ("/mcp", catalog_over_http),
    ("/agents/{name}/mcp", agent_over_http),
):
    router.add_api_route(path, endpoint, methods=["POST"], response_class=Response)
    router.add_api_route(path, endpoint, methods=["GET", "DELETE"], response_class=Response, include_in_schema=False)
