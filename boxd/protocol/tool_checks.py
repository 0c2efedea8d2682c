"""Checks a server's tools as the MCP SDK's clients do, and says what is wrong in plain words."""

from collections.abc import Sequence
from typing import Any

from pydantic import ValidationError

from boxd.diagnostics import BoxKey, SetOption
from boxd.errors import ProtocolError

_MAX_QUOTED_CHARS = 100
_WHAT_FOLLOWS = "A client that checks the list, as the official SDKs do, gets none of the server's tools."


def check_tools(tools: Sequence[Any], version: str) -> None:
    """Raise ProtocolError if that version of MCP does not allow one of the tools. This blocks, to import the SDK."""
    from mcp.types.methods import validate_server_result

    try:
        validate_server_result("tools/list", version, {"tools": tools})
    except ValidationError as error:
        # The other problems are with the keys that a real reply has beside its tools.
        problems = [problem for problem in error.errors() if problem["loc"][0] == "tools"]
    else:
        return
    if not problems:
        return

    _, index, *path = problems[0]["loc"]
    tool = tools[int(index)]
    field = ".".join(map(str, path))[:_MAX_QUOTED_CHARS]
    if field == "inputSchema.type":
        fault = 'its inputSchema does not say "type": "object"'
    elif problems[0]["type"] == "missing":
        fault = f"it has no {field}"
    else:
        fault = f"its {field or 'definition'} has a wrong value ({problems[0]['msg']})"

    other_count = len({problem["loc"][1] for problem in problems}) - 1
    others = f" Other tools that are not valid: {other_count}." if other_count else ""
    message = f"The server's tool {_label(tool, int(index))} is not valid MCP: {fault}.{others} {_WHAT_FOLLOWS}"
    if _has_an_emptied_schema(tool):
        raise ProtocolError(
            message,
            "A Node server that was written for zod 3 gives such empty schemas if it is installed with zod 4.",
            fixes=[SetOption(BoxKey.CONSTRAINTS, "zod@<4", purpose="To hold zod back")],
        )
    raise ProtocolError(message, "Tell the server's author. `boxd disable` can leave a tool out of the list.")


def _label(tool: object, index: int) -> str:
    name = tool.get("name") if isinstance(tool, dict) else None
    return repr(name[:_MAX_QUOTED_CHARS]) if isinstance(name, str) else f"number {index + 1}"


def _has_an_emptied_schema(tool: object) -> bool:
    """The package zod-to-json-schema gives only this key for a schema of zod 4, which it cannot read."""
    schema = tool.get("inputSchema") if isinstance(tool, dict) else None
    return isinstance(schema, dict) and schema.keys() == {"$schema"}
