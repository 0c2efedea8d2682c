"""Checks the lists and the pins that have no checksum, since an older boxd wrote them."""

import json
from typing import Any

# What identifies an item in each kind of list.
_ITEM_KEYS = {"tools": "name", "prompts": "name", "resources": "uri", "resourceTemplates": "uriTemplate"}
_DEFINITION_KEYS = {"tool", "agent", "client", "after_use"}
_STATE_KEYS = {"spec", "source", "updates", "openings", "held"}


def is_a_listing(server: str, agent: str, kind: str, items: Any, *others: Any) -> bool:
    """Tell whether a row of `listings` has the shape that its readers rely on."""
    listed = _parse(items)
    return kind in _ITEM_KEYS and isinstance(listed, list) and all(_has_text(each, _ITEM_KEYS[kind]) for each in listed)


def are_pins(server: str, tools: Any, state: Any, *others: Any) -> bool:
    """Tell whether a row of `pins` has the shape that its readers rely on."""
    if not _are_definitions(_parse(tools)):
        return False
    if state is None:
        return True
    fields = _parse(state)
    return isinstance(fields, dict) and fields.keys() <= _STATE_KEYS and _are_definitions(fields.get("held", []))


def never_lacks_a_checksum(*values: Any) -> bool:
    """Refuse a row of a table that is newer than the checksums."""
    return False


def _parse(text: Any) -> object:
    try:
        return json.loads(text)
    except (ValueError, TypeError, RecursionError):
        return None


def _are_definitions(value: object) -> bool:
    if not isinstance(value, list):
        return False
    return all(
        isinstance(each, dict) and each.keys() <= _DEFINITION_KEYS and _has_text(each.get("tool"), "name")
        for each in value
    )


def _has_text(item: object, key: str) -> bool:
    return isinstance(item, dict) and isinstance(item.get(key), str)
