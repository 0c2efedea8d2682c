"""A remote server on the SDK: `python far.py streamable|legacy|sse PORT`. It wants a key."""

import asyncio
import sys
from typing import Annotated

import uvicorn
from mcp.server.mcpserver import Context, MCPServer
from pydantic import Field
from starlette.responses import PlainTextResponse

mode, port = sys.argv[1], int(sys.argv[2])
server = MCPServer("far", log_level="CRITICAL")


@server.tool()
async def sent(
    context: Context, region: Annotated[str, Field(json_schema_extra={"x-mcp-header": "Region"})] = ""
) -> dict:
    await context.report_progress(1, 2)
    return dict(context.request_context.request.headers)


@server.tool()
async def large(size: int, seconds: float = 0) -> str:
    await asyncio.sleep(seconds)
    return "x" * size


app = server.sse_app(sse_path="/mcp") if mode == "sse" else server.streamable_http_app()


async def guarded(scope, receive, send):
    headers = dict(scope.get("headers", ()))
    if scope["type"] == "http" and not headers.get(b"authorization", b"").startswith(b"Bearer good"):
        await PlainTextResponse("No.", 401)(scope, receive, send)
    elif mode == "legacy" and headers.get(b"mcp-protocol-version") == b"2026-07-28":
        await PlainTextResponse("Unsupported version.", 400)(scope, receive, send)
    else:
        await app(scope, receive, send)


uvicorn.run(guarded, port=port, log_level="critical")
