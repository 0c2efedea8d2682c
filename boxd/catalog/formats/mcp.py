"""The default format, which is MCP's own."""

import json

from boxd.catalog.formats.base import Format, ToolCall
from boxd.catalog.formats.content import TOO_DEEP_NOTE
from boxd.catalog.offers import CatalogEntry
from boxd.protocol.messages import Message, get_object

_KEYS_OF_A_CALL = {"name", "arguments", "_meta"}


class McpFormat(Format):
    """Tools and results almost as their server gave them. A tool gets its catalog name, and its origin in `_meta`."""

    example_call = '{"name": "mcp__time__now", "arguments": {}}, or name its format with ?format='

    def tool_definition(self, entry: CatalogEntry) -> Message:
        origin = {"boxd/server": entry.server, "boxd/tool": entry.definition["name"], "boxd/trusted": entry.trusted}

        tool = dict(entry.definition)
        # This key says whether the tool can run as a task, and the catalog never runs it as one.
        tool.pop("execution", None)
        tool["name"] = entry.name
        tool["inputSchema"] = get_object(entry.definition, "inputSchema") | {"type": "object"}
        tool["_meta"] = get_object(entry.definition, "_meta") | origin
        return tool

    def parse_call(self, body: Message) -> ToolCall:
        # A call in a provider's format has a name too. If it were accepted here, it would run with no arguments.
        if not body.keys() <= _KEYS_OF_A_CALL:
            raise self._invalid_call_error()
        return self._build_call(body.get("name"), body.get("arguments"), None, needs_id=False)

    def convert_result(self, call: ToolCall, result: Message) -> Message:
        try:
            return _with_finite_numbers(result)
        except RecursionError:
            return {"content": [{"type": "text", "text": TOO_DEEP_NOTE}], "isError": True}


def _with_finite_numbers(result: Message) -> Message:
    """Replace NaN and Infinity with null. JSON does not have them, though some servers write them."""
    try:
        json.dumps(result, allow_nan=False)
    except ValueError:
        return dict(json.loads(json.dumps(result), parse_constant=lambda name: None))
    return result
