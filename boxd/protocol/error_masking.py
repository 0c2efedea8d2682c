"""Takes a server's secrets out of its errors, which often quote the request that failed."""

from collections.abc import Callable, Iterable
from typing import Any

from boxd.protocol.long_text import Bulk
from boxd.protocol.messages import Message, get_object

_LEFT_OUT = "[left out, since it is too large to search for secrets]"


def mask_errors(messages: list[Message], mask: Callable[[str], str]) -> bool:
    """Apply `mask` in place to the texts in errors and in failed calls' results, and tell whether any has changed.

    A result that is no error is left as the server gave it. A part of an error that is too large to parse is left out.
    """
    # A list of work, since the values may be nested more deeply than Python can recurse.
    pending: list[Any] = []
    is_changed = False
    for message in messages:
        if isinstance(message.get("error"), Bulk):
            message["error"] = _LEFT_OUT
            is_changed = True
        if "error" in message:
            pending.append(message["error"])
        if get_object(message, "result").get("isError"):
            pending.append(message["result"])

    while pending:
        container = pending.pop()
        for key, value in _entries_of(container):
            if isinstance(value, Bulk):
                container[key] = [{"type": "text", "text": _LEFT_OUT}] if key == "content" else _LEFT_OUT
                is_changed = True
            elif not isinstance(value, str):
                pending.append(value)
            elif key != "type":  # A client could not read content whose type was masked.
                masked = mask(value)
                if masked != value:
                    container[key] = masked
                    is_changed = True
    return is_changed


def _entries_of(value: object) -> Iterable[tuple[Any, Any]]:
    """Return the keys and values of an object, or the indexes and items of an array. Other JSON has none."""
    if isinstance(value, dict):
        return value.items()
    if isinstance(value, list):
        return enumerate(value)
    return ()
