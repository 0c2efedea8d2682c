"""Reads one of a server's lists, page by page, within bounds."""

import json
from dataclasses import dataclass
from typing import Any

from boxd.errors import BOXD_ERROR, BoxdError, MessageTooLargeError, ProtocolError, from_json
from boxd.relay.eras import ENVELOPE
from boxd.relay.hub import Seat
from boxd.relay.messages import METHOD_NOT_FOUND, Message, table
from boxd.spec.config import MEGABYTE
from boxd.store.catalog import Items

MAX_ITEMS, MAX_PAGES, MAX_LIST_MB, MAX_DEPTH = 10_000, 1000, 16, 64
_PAGE_TIMEOUT_SEC = 60


@dataclass(frozen=True)
class Kind:
    # Its key in a result.
    key: str
    method: str
    capability: str
    # The key that tells its items apart.
    identity: str


TOOLS = Kind("tools", "tools/list", "tools", "name")
PROMPTS = Kind("prompts", "prompts/list", "prompts", "name")
RESOURCES = Kind("resources", "resources/list", "resources", "uri")
TEMPLATES = Kind("resourceTemplates", "resources/templates/list", "resources", "uriTemplate")
KINDS = (TOOLS, RESOURCES, TEMPLATES, PROMPTS)


async def read_list(seat: Seat, kind: Kind) -> Items:
    if not (await seat.hub.ready(seat)).has(kind.capability):
        return []
    found: dict[str, Message] = {}
    cursors: list[Any] = []
    room, left_out = MAX_LIST_MB * MEGABYTE, 0
    while True:
        page = await _page(seat, kind, {"cursor": cursors[-1]} if cursors else {})
        for item in page[kind.key] if isinstance(page.get(kind.key), list) else ():
            if (size := _size(item, kind)) is None or item[kind.identity] in found:
                left_out += 1
            else:
                found[item[kind.identity]] = item
                room -= size
        if len(found) > MAX_ITEMS or len(cursors) >= MAX_PAGES or room < 0:
            limits = f"{MAX_ITEMS} entries, {MAX_PAGES} pages or {MAX_LIST_MB} MB"
            raise ProtocolError(f"Its answer to {kind.method} has more than {limits}.", "Use it through its relay.")
        if not (cursor := page.get("nextCursor")) or cursor in cursors:
            break
        cursors.append(cursor)
    if left_out and seat.hub.process:
        seat.hub.process.journal.note(f"{kind.method}: {left_out} entries are left out, being malformed or repeated.")
    return list(found.values())


def boxd_error(reply: Message) -> BoxdError | None:
    """The failure of boxd's own that a reply stands for."""
    error = table(reply, "error")
    found = from_json(table(error, "data")) if error.get("code") == BOXD_ERROR else None
    # A server can write one too, and must not pass for a refusal of the caller.
    return found if found and (found.status >= 500 or isinstance(found, MessageTooLargeError)) else None


async def _page(seat: Seat, kind: Kind, params: Message) -> Message:
    try:
        reply = await seat.ask(kind.method, params | {"_meta": ENVELOPE}, _PAGE_TIMEOUT_SEC)
    except TimeoutError:
        raise ProtocolError(f"It did not answer {kind.method} in {_PAGE_TIMEOUT_SEC} s.", "Look at its log.") from None
    if (error := table(reply, "error")) and (params or error.get("code") != METHOD_NOT_FOUND):
        said = f"It answered {kind.method} with an error: {str(error.get('message'))[:500]}"
        raise boxd_error(reply) or ProtocolError(said, "Look at its log.")
    return table(reply, "result")


def _size(item: object, kind: Kind) -> int | None:
    """None for one that would spoil a reply which has other servers' entries too."""
    if not isinstance(item, dict) or not isinstance(item.get(kind.identity), str) or not item[kind.identity]:
        return None
    level: list[Any] = [item]
    for _ in range(MAX_DEPTH):
        inside = (each.values() if isinstance(each, dict) else each for each in level)
        level = [value for values in inside for value in values if isinstance(value, dict | list)]
        if not level:
            try:
                return len(json.dumps(item, allow_nan=False, ensure_ascii=False).encode())
            except ValueError:
                break
    return None
