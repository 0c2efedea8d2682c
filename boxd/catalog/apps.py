"""Reads the MCP Apps extension in a tool's `_meta`: who may call the tool, and which page shows its results."""

from typing import Literal

from boxd.protocol.messages import Message, get_object

UI_SCHEME = "ui://"
# The extension still accepts this older spelling of `ui.resourceUri`.
_FLAT_KEY = "ui/resourceUri"


def is_visible_to(audience: Literal["model", "app"], tool: Message) -> bool:
    """Whether a model, or an app's page, may call the tool. One that has no `visibility` is for both."""
    ui = get_object(get_object(tool, "_meta"), "ui")
    visibility = ui.get("visibility")
    return not isinstance(visibility, list) or audience in visibility


def page_of(tool: Message) -> str | None:
    """The URI of the tool's page, if it has one. The server need not have it in its list of resources."""
    meta = get_object(tool, "_meta")
    uri = get_object(meta, "ui").get("resourceUri") or meta.get(_FLAT_KEY)
    if isinstance(uri, str) and uri.startswith(UI_SCHEME):
        return uri
    return None


def with_page(tool: Message, uri: str) -> Message:
    """Copy a tool with another URI for its page, in each spelling that the tool uses."""
    meta = dict(get_object(tool, "_meta"))
    if "resourceUri" in get_object(meta, "ui"):
        meta["ui"] = meta["ui"] | {"resourceUri": uri}
    if _FLAT_KEY in meta:
        meta[_FLAT_KEY] = uri
    return tool | {"_meta": meta}
