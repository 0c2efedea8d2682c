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


def hide_tools(messages: list[dict[str, Any]], allows: Callable[[str], bool]) -> bool:
    """Take the other tools out of a server's listings. Tells whether there was a listing."""
    results = [message.get("result") for message in messages]
    listings = [result for result in results if isinstance(result, dict) and isinstance(result.get("tools"), list)]
    for listing in listings:
        listing["tools"] = [
            tool for tool in listing["tools"] if isinstance(tool, dict) and allows(str(tool.get("name")))
        ]
    return bool(listings)


def respelt(table: dict[str, Any], *keys: str) -> bool:
    """Go's JSON parser takes "Name" for "name"."""
    folded = [key.casefold() for key in keys]
    return any(key.casefold() in folded and key not in keys for key in table)
