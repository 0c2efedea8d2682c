"""Streamable HTTP, on the SDK. That takes a second to import, so this is loaded by the first request for it."""

import asyncio
from collections.abc import Hashable
from functools import partial
from typing import Any

from mcp.server import Server
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from mcp.shared.inbound import MCP_PROTOCOL_VERSION_HEADER
from starlette.requests import Request
from starlette.types import ASGIApp

from boxd.api.streamable import merged, single
from boxd.api.streamable.sessions import HttpSessions, Serve
from boxd.catalog.catalog import Catalog, Scope
from boxd.relay.eras import LEGACY
from boxd.runtime.agents import Caller
from boxd.spec.config import MEGABYTE
from boxd.spec.server import IDLE_TIMEOUT_SEC
from boxd.tasks import Tasks


class Streamable:
    """boxd's guard has checked the Host and the Origin, so the SDK is not asked to."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._runtime = catalog.runtime
        self._tasks = Tasks()
        self._merged = merged.make_server(catalog)
        self._modern_single = self._manage(single.make_server(catalog))
        self._modern_merged = self._manage(self._merged)
        self.sessions = HttpSessions(self._runtime.config, self._tasks)

    async def for_server(self, request: Request, body: bytes, name: str, caller: Caller) -> ASGIApp:
        spec = self._runtime.usable(name, caller.agent)
        request.state.target = name, caller
        if _is_modern(request):
            return await self._modern_single
        idle_sec = None if spec.sharing == "shared" else spec.idle_timeout_sec or IDLE_TIMEOUT_SEC
        serve = partial(single.serve_session, self._catalog.hubs, name, caller)
        return self._legacy(request, body, caller, name, serve, idle_sec)

    async def for_catalog(self, request: Request, body: bytes, scope: Scope) -> ASGIApp:
        request.state.target = scope
        if _is_modern(request):
            return await self._modern_merged
        serve = partial(merged.serve_session, self._merged, self._catalog, scope)
        return self._legacy(request, body, scope.caller, scope, serve, None)

    async def close(self) -> None:
        await self._tasks.close()

    def _legacy(
        self, request: Request, body: bytes, caller: Caller, target: Hashable, serve: Serve, idle_sec: float | None
    ) -> ASGIApp:
        if "mcp-session-id" in request.headers:
            return self.sessions.find(request.headers["mcp-session-id"], caller, target)
        return self.sessions.open(body, caller, target, serve, idle_sec)

    def _manage(self, server: Server[Any]) -> asyncio.Future[ASGIApp]:
        size = self._runtime.config().limits.max_message_mb * MEGABYTE
        manager = StreamableHTTPSessionManager(server, max_request_body_size=size)
        running: asyncio.Future[ASGIApp] = asyncio.get_running_loop().create_future()

        async def run() -> None:
            async with manager.run():
                running.set_result(manager.handle_request)
                await asyncio.Event().wait()

        self._tasks.spawn(run())
        return running


def _is_modern(request: Request) -> bool:
    return request.headers.get(MCP_PROTOCOL_VERSION_HEADER, LEGACY[0]) not in LEGACY
