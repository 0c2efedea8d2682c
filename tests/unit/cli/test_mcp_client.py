"""How the command line reads a server's lists."""

import asyncio
from types import SimpleNamespace

import pytest
from mcp import MCPError

from boxd.cli.mcp_client import list_all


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
