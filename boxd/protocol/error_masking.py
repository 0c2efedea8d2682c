"""Takes a server's secrets out of its errors, which often quote the request that failed."""

from collections.abc import Callable
from typing import Any


def mask_errors(messages: list[dict[str, Any]], mask: Callable[[str], str]) -> bool:
    """Tells whether that changed anything. A result that is no error is the server's to give."""
    result_failed = (
        each for each in messages if isinstance(each.get("result"), dict) and each["result"].get("isError")
    )
    pending: list[Any] = [each["error"] for each in messages if "error" in each]
    pending += [each["result"] for each in result_failed]
    changed = False
    while pending:
        node = pending.pop()
        for key, value in node.items() if isinstance(node, dict) else enumerate(node if isinstance(node, list) else ()):
            if not isinstance(value, str):
                pending.append(value)
            elif key != "type" and (masked := mask(value)) != value:
                node[key], changed = masked, True
    return changed
