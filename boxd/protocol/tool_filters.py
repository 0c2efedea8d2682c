"""Finds the tools in MCP messages, and decides which of them a client may see and call.

boxd and the server each parse a message, and a lax parser may read it differently. Go's takes the key "Name" for
"name", for example. Such a key is called respelt here. A check that overlooked one would be easy to get around.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from boxd.protocol.messages import Message


@dataclass
class SortedTools:
    """The definitions in a list of tools, by what becomes of them. Each list keeps the server's order."""

    shown: list[Any] = field(default_factory=list)
    # These are enabled, but new or changed, so they wait for an admin's approval. Each has a name.
    held: list[Message] = field(default_factory=list)
    disabled: list[Any] = field(default_factory=list)


def sort_tools(
    tools: Iterable[Any], is_enabled: Callable[[str], bool] | None, is_accepted: Callable[[Message], bool] | None
) -> SortedTools:
    """Sort a server's tools into those that a client is shown, those that are held back, and those that are disabled.

    `is_enabled` is given a tool's name, and `is_accepted` its whole definition. None lets every tool pass that test.
    An entry with no name cannot be called, so it is never held back.
    """
    result = SortedTools()
    for tool in tools:
        if is_enabled and not (isinstance(tool, dict) and is_enabled(str(tool.get("name")))):
            result.disabled.append(tool)
        elif is_accepted and has_a_name(tool) and not is_accepted(tool):
            result.held.append(tool)
        else:
            result.shown.append(tool)
    return result


def may_pass(message: Message, is_enabled: Callable[[str], bool]) -> bool:
    """Tell whether a client's message may reach the server: no parser must read it as a call of a disabled tool."""
    method = message.get("method", "")
    if not isinstance(method, str) or has_respelt_key(message, "method", "params"):
        return False
    if not _is_call_method(method):
        return True

    params = message.get("params")
    if not isinstance(params, dict) or has_respelt_key(params, "name"):
        return False
    name = params.get("name")
    return isinstance(name, str) and is_enabled(name)


def called_tool(message: Message) -> str | None:
    """Return the name of the tool that a client's message calls, or None if it is no call."""
    method = message.get("method")
    params = message.get("params")
    is_a_call = method == "tools/call" or (isinstance(method, str) and _is_call_method(method))
    if not is_a_call or not isinstance(params, dict):
        return None
    name = params.get("name")
    return name if isinstance(name, str) else None


def is_a_listing(result: object) -> bool:
    """Tell whether a reply's result is a page of tools."""
    return isinstance(result, dict) and isinstance(result.get("tools"), list)


def has_a_name(tool: object) -> bool:
    return isinstance(tool, dict) and isinstance(tool.get("name"), str)


def requires_tasks(tool: object) -> bool:
    """Tell whether a tool's server refuses every call of it that is not made as a task of MCP 2025-11-25."""
    execution = tool.get("execution") if isinstance(tool, dict) else None
    return isinstance(execution, dict) and execution.get("taskSupport") == "required"


def has_respelt_key(table: Message, *keys: str) -> bool:
    """Tell whether an object has a key that differs from one of `keys` only in its case."""
    folded = [key.casefold() for key in keys]
    return any(key.casefold() in folded and key not in keys for key in table)


def drop_respelt_keys(table: Message, key: str) -> bool:
    """Remove the other spellings of a lower-case key, since nobody has checked them. Tell whether there were any."""
    others = [name for name in table if name != key and name.casefold() == key]
    for name in others:
        del table[name]
    return bool(others)


def _is_call_method(method: str) -> bool:
    return method.strip().casefold() == "tools/call"
