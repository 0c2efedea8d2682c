"""MCP over Streamable HTTP. It uses the SDK, which takes a second to import, so the first request for it loads this.

| The client speaks | One server       | A caller's servers, merged into one     |
|-------------------|------------------|-----------------------------------------|
| MCP 2026-07-28    | `single_request` | `merged`, behind the SDK's HTTP handler |
| An older version  | `single_session` | `merged`, behind `merged_session`       |

The older versions have sessions, which are kept by `sessions` and carried by `transport`.
"""

import asyncio
from collections.abc import Callable, Hashable
from functools import partial

from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from mcp.shared.inbound import MCP_PROTOCOL_VERSION_HEADER
from starlette import types as asgi
from starlette.requests import Request

from boxd.api.bodies import McpBody
from boxd.api.buffered_http import request_holding
from boxd.api.streamable import merged, merged_session, single_session
from boxd.api.streamable.merged_insertions import with_insertions
from boxd.api.streamable.metering import refusal_of, with_one_reading
from boxd.api.streamable.posts import HttpRefusalError
from boxd.api.streamable.sessions import HttpSessions, Serve
from boxd.api.streamable.single_request import SingleRequest
from boxd.api.streamable.transport import SESSION_ID_HEADER
from boxd.catalog.calling import CatalogCalls
from boxd.catalog.catalog import Catalog, Selection
from boxd.catalog.listings import Listings
from boxd.model.config import MEGABYTE, Config
from boxd.model.server import IDLE_TIMEOUT_SEC
from boxd.protocol.versions import LEGACY
from boxd.registry.agents import Caller
from boxd.relay.connector import Connector
from boxd.tasks import Tasks


class Streamable:
    """Chooses the ASGI app that answers each request. Its token, Host and Origin have been checked already."""

    def __init__(
        self,
        config: Callable[[], Config],
        connector: Connector,
        catalog: Catalog,
        calls: CatalogCalls,
        listings: Listings,
    ) -> None:
        self._catalog = catalog
        self._listings = listings
        self._connector = connector
        self._tasks = Tasks()
        self._merged = merged.make_server(catalog, calls)
        max_bytes = config().limits.max_message_mb * MEGABYTE
        self._sdk_handler = StreamableHTTPSessionManager(self._merged, max_request_body_size=max_bytes)
        self._sdk_handler_task: asyncio.Task[None] | None = None
        self._sdk_handler_runs = asyncio.Event()
        self.sessions = HttpSessions(config, self._tasks)

    async def for_server(self, request: Request, body: McpBody, name: str, caller: Caller) -> asgi.ASGIApp:
        """Return the app for a request to one server."""
        spec = self._connector.admit(name, caller).spec
        refusal = refusal_of(request, body, caller, name)
        if refusal:
            return refusal
        body = with_one_reading(request, body, caller)
        if _is_modern(request):
            return _answering_refusals(SingleRequest(self._connector, self._listings, name, caller, request, body))

        # A session with a process of its own keeps that process running, so the spec's timeout applies to it.
        idle_sec = None
        if spec.sharing != "shared":
            idle_sec = spec.idle_timeout_sec or IDLE_TIMEOUT_SEC
        serve = partial(single_session.serve_session, self._connector, name, caller)
        return self._in_session(request, body, caller, name, serve, idle_sec)

    async def for_catalog(self, request: Request, body: McpBody, selection: Selection) -> asgi.ASGIApp:
        """Return the app for a request to the servers in `selection`, merged into one."""
        request.state.selection = selection
        request.state.body_size = request_holding().size
        refusal = refusal_of(request, body, selection.caller, None)
        if refusal:
            return refusal
        if _is_modern(request):
            if self._sdk_handler_task is None:
                self._sdk_handler_task = self._tasks.spawn(self._run_sdk_handler())
            await self._sdk_handler_runs.wait()
            return with_insertions(self._sdk_handler.handle_request, request)
        serve = partial(merged_session.serve_merged_session, self._merged, self._catalog, selection)
        return with_insertions(self._in_session(request, body, selection.caller, selection, serve, None), request)

    async def close(self) -> None:
        """End every session."""
        await self._tasks.close()

    def _in_session(
        self, request: Request, body: McpBody, caller: Caller, target: Hashable, serve: Serve, idle_sec: float | None
    ) -> asgi.ASGIApp:
        """Return the app for a request in the session that it names, or in a new one if it names none."""
        try:
            if SESSION_ID_HEADER in request.headers:
                session = self.sessions.find(request.headers[SESSION_ID_HEADER], caller, target)
            else:
                session = self.sessions.open(request, body, caller, target, serve, idle_sec)
        except HttpRefusalError as refusal:
            return refusal.response
        return _answering_refusals(partial(session.handle, request, body))

    async def _run_sdk_handler(self) -> None:
        async with self._sdk_handler.run():
            self._sdk_handler_runs.set()
            await asyncio.Event().wait()


def _is_modern(request: Request) -> bool:
    """Whether the client speaks a version of MCP that has no sessions."""
    return request.headers.get(MCP_PROTOCOL_VERSION_HEADER, LEGACY[0]) not in LEGACY


def _answering_refusals(app: asgi.ASGIApp) -> asgi.ASGIApp:
    """Wrap an app, so that an HttpRefusalError that it raises is sent as the response."""

    async def answer(scope: asgi.Scope, receive: asgi.Receive, send: asgi.Send) -> None:
        try:
            await app(scope, receive, send)
        except HttpRefusalError as refusal:
            await refusal.response(scope, receive, send)

    return answer
