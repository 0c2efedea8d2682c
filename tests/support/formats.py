"""Converts tools and results to a provider's format, and checks them against that provider's rules."""

import asyncio
import json

from boxd.catalog.calling import as_tool_result
from boxd.catalog.contents import ListContents
from boxd.catalog.entry_texts import EntryTexts
from boxd.catalog.formats import FORMATS
from boxd.catalog.formats.base import ToolCall
from boxd.catalog.kinds import TOOLS
from boxd.catalog.offers import CatalogEntry, Offer
from boxd.catalog.rendering import render
from tests.support.providers import check_result, check_tools

NAME = "mcp__a__b"
TEXT = {"type": "string"}
NUMBER = {"type": "integer"}


def entry(schema, name=NAME):
    """Return a tool of the catalog that has this input schema."""
    return CatalogEntry(name, "a", False, {"name": "b", "inputSchema": schema})


def listed(provider, *entries):
    """Return the catalog of these tools in a provider's format."""
    tools = [each.definition | {"name": each.name} for each in entries]
    offer = Offer(
        "a", contents=ListContents(TOOLS, json.dumps(tools)), entries={each.name: each.name for each in entries}
    )

    async def whole_reply():
        return b"".join([piece async for piece in render(EntryTexts(), {"a": offer}, (), provider)])

    return json.loads(asyncio.run(whole_reply()))


def schema_for(provider, schema):
    """Return the schema that a provider gets for a tool, after checking it against that provider's rules."""
    return check_tools(provider, listed(provider, entry(schema))["tools"])[NAME]


def result_for(provider, *blocks, **fields):
    """Return the result that a provider gets for these content blocks, after checking it against its rules."""
    mcp_result = as_tool_result({"result": {"content": list(blocks), **fields}})
    converted = FORMATS[provider].convert_result(ToolCall(NAME, {}, "id"), mcp_result)
    if provider != "mcp":
        check_result(provider, converted)
    return converted


def text(words):
    return {"type": "text", "text": words}
