"""Prints a server's tools, resources and prompts."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from boxd.cli import output

_MAX_DESCRIPTION_LENGTH = 100


def print_lists(lists: Mapping[str, Sequence[dict[str, Any]]]) -> None:
    """Print each list under a heading with its kind and its length."""
    for kind, items in lists.items():
        output.result(f"{kind.capitalize()}: {len(items)}")
        for item in items:
            output.result(f"  {_identity(item)}  {_short_description(item)}".rstrip())


def print_tool_table(tools: Iterable[dict[str, Any]]) -> None:
    output.table(("NAME", "DESCRIPTION"), [(_identity(tool), _short_description(tool)) for tool in tools])


def _identity(item: dict[str, Any]) -> str:
    return str(item.get("uri") or item.get("uriTemplate") or item["name"])


def _short_description(item: dict[str, Any]) -> str:
    first_line = str(item.get("description") or "").strip().partition("\n")[0]
    return first_line[:_MAX_DESCRIPTION_LENGTH]
