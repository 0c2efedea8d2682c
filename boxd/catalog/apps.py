"""What the MCP Apps extension says in a tool's `_meta`: who may call the tool, and which page shows its results."""

from boxd.protocol.messages import Message, get_object

UI_SCHEME = "ui://"
# The extension still accepts this older spelling of `ui.resourceUri`.
_FLAT_KEY = "ui/resourceUri"


def is_visible_to(audience: str, tool: Message) -> bool:
    """`audience` is `model` or `app`. A tool that names neither is for both."""
    visibility = get_object(get_object(tool, "_meta"), "ui").get("visibility")
    return not isinstance(visibility, list) or audience in visibility


def page_of(tool: Message) -> str | None:
    """The URI of its page, which the server need not have in its list of resources."""
    meta = get_object(tool, "_meta")
    uri = get_object(meta, "ui").get("resourceUri") or meta.get(_FLAT_KEY)
    return uri if isinstance(uri, str) and uri.startswith(UI_SCHEME) else None


def with_page(tool: Message, uri: str) -> Message:
    meta = dict(get_object(tool, "_meta"))
    if "resourceUri" in get_object(meta, "ui"):
        meta["ui"] = meta["ui"] | {"resourceUri": uri}
    if _FLAT_KEY in meta:
        meta[_FLAT_KEY] = uri
    return tool | {"_meta": meta}
