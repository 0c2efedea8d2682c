"""The text by which two definitions of a tool are compared."""

import json
from typing import Any


class ListedTool(dict[str, Any]):
    """A tool in a long list, which must not be changed. Its `canonical` text is written while the list arrives.

    Writing those of thousands of tools in one step would make every other client wait.
    """

    __slots__ = ("canonical",)

    def __init__(self, tool: dict[str, Any]) -> None:
        super().__init__(tool)
        self.canonical: str = canonical(tool)


def canonical(tool: dict[str, Any]) -> str:
    """Write a tool so that two definitions have the same text exactly if they count as the same."""
    if isinstance(tool, ListedTool):
        return tool.canonical
    # `execution` is about tasks. A server gives it in only some protocol versions, and that is no change of the tool.
    compared = {key: value for key, value in tool.items() if key != "execution"}
    return json.dumps(compared, sort_keys=True)
