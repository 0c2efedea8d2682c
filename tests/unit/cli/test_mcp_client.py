"""How the command line reads a server's lists."""

import asyncio
import contextlib
from types import SimpleNamespace

import pytest
from mcp import MCPError
from mcp.shared.memory import create_client_server_memory_streams
from mcp.shared.message import SessionMessage
from mcp.types import JSONRPCRequest, JSONRPCResponse

from boxd.cli.fixes import hint_for_exception
from boxd.cli.mcp_client import list_all, with_client
from boxd.client import BoxError
from boxd.tasks import in_background


def list_with_error(kind, code):
    async def refuse(cursor):
        raise MCPError(code=code, message="No.")

    client = SimpleNamespace(server_capabilities=SimpleNamespace(**{kind: True}), **{f"list_{kind}": refuse})
    return asyncio.run(list_all(client, kind))


@pytest.mark.parametrize("kind", ["tools", "resources", "prompts"])
def test_a_list_that_is_declared_and_not_implemented_is_empty(kind):
    assert list_with_error(kind, -32601) == []


def test_any_other_error_of_a_list_is_a_failure():
    with pytest.raises(MCPError):
        list_with_error("resources", -32603)


@pytest.mark.parametrize(
    ("tool", "fault", "advice"),
    [
        ({"inputSchema": {"$schema": "draft-07"}}, 'does not say "type": "object"', "notes --constraint 'zod@<4'"),
        ({}, "it has no inputSchema", "Tell the server's author"),
    ],
)
def test_a_tool_that_is_not_valid_is_named(tool, fault, advice):
    greeting = {
        "protocolVersion": "2025-11-25",
        "capabilities": {"tools": {}},
        "serverInfo": {"name": "a", "version": ""},
    }
    tools = [{"name": "good", "inputSchema": {"type": "object"}}, {"name": "bad", **tool}]

    @contextlib.asynccontextmanager
    async def open_transport():
        async with create_client_server_memory_streams() as (ours, (requests, replies)):

            async def serve():
                async for sent in requests:
                    if isinstance(sent.message, JSONRPCRequest):
                        result = greeting if sent.message.method == "initialize" else {"tools": tools}
                        await replies.send(
                            SessionMessage(JSONRPCResponse(jsonrpc="2.0", id=sent.message.id, result=result))
                        )

            async with in_background(serve()):
                yield ours

    with pytest.raises(BoxError) as failure:
        with_client("notes", open_transport, lambda client: list_all(client, "tools"), is_saved=True)
    assert "tool 'bad'" in failure.value.message
    assert fault in failure.value.message
    assert advice in hint_for_exception(failure.value)
