"""Holds a client to the tools that a server's spec enables."""

from collections.abc import Callable
from typing import Any


def may_pass(message: dict[str, Any], allows: Callable[[str], bool]) -> bool:
    """Whether a client's message may reach the server."""
    method, params = message.get("method", ""), message.get("params")
    if not isinstance(method, str) or respelt(message, "method", "params"):
        return False
    if method.strip().casefold() != "tools/call":
        return True
    if not isinstance(params, dict) or respelt(params, "name"):
        return False
    return isinstance(params.get("name"), str) and allows(params["name"])


def called_tool(message: dict[str, Any]) -> str | None:
    """The name of the tool that a client's message calls, if it is a call."""
    method = message.get("method")
    params = message.get("params")
    if not isinstance(method, str) or method.strip().casefold() != "tools/call" or not isinstance(params, dict):
        return None
    name = params.get("name")
    return name if isinstance(name, str) else None


def is_a_listing(result: object) -> bool:
    return isinstance(result, dict) and isinstance(result.get("tools"), list)


def has_a_name(tool: object) -> bool:
    return isinstance(tool, dict) and isinstance(tool.get("name"), str)


def requires_tasks(tool: object) -> bool:
    """Whether its server refuses every call of it that is not made as a task of MCP 2025-11-25."""
    execution = tool.get("execution") if isinstance(tool, dict) else None
    return isinstance(execution, dict) and execution.get("taskSupport") == "required"


def hide_tools(messages: list[dict[str, Any]], allows: Callable[[str], bool]) -> bool:
    """Take the other tools out of a server's listings. Tells whether there was a listing."""
    listings = [message["result"] for message in messages if is_a_listing(message.get("result"))]
    for listing in listings:
        listing["tools"] = [
            tool for tool in listing["tools"] if isinstance(tool, dict) and allows(str(tool.get("name")))
        ]
    return bool(listings)


def respelt(table: dict[str, Any], *keys: str) -> bool:
    """Go's JSON parser takes "Name" for "name"."""
    folded = [key.casefold() for key in keys]
    return any(key.casefold() in folded and key not in keys for key in table)


def drop_respelt(table: dict[str, Any], key: str) -> bool:
    """Remove what such a parser would take for `key`, since nobody has checked it. Tells whether there was any."""
    others = [name for name in table if name != key and name.casefold() == key]
    for name in others:
        del table[name]
    return bool(others)
