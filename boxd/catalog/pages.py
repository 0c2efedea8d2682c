"""Reads one of a server's lists, page by page, within bounds."""

import json
from dataclasses import dataclass
from typing import Any

from boxd.errors import BOXD_ERROR, BoxdError, MessageTooLargeError, ProtocolError, from_json
from boxd.model.config import MEGABYTE
from boxd.protocol.messages import METHOD_NOT_FOUND, Message, get_object
from boxd.protocol.paging import MAX_PAGES, Paging
from boxd.protocol.versions import ENVELOPE
from boxd.relay.shared_process import SharedClient
from boxd.store.catalog import Items

MAX_ITEMS = 10_000
MAX_LIST_MB = 16
MAX_DEPTH = 64
_PAGE_TIMEOUT_SEC = 60


@dataclass(frozen=True)
class ListKind:
    # Its key in a result.
    key: str
    method: str
    capability: str
    # The key that tells its items apart.
    identity: str


TOOLS = ListKind("tools", "tools/list", "tools", "name")
PROMPTS = ListKind("prompts", "prompts/list", "prompts", "name")
RESOURCES = ListKind("resources", "resources/list", "resources", "uri")
TEMPLATES = ListKind("resourceTemplates", "resources/templates/list", "resources", "uriTemplate")
KINDS = (TOOLS, RESOURCES, TEMPLATES, PROMPTS)


async def read_list(seat: SharedClient, kind: ListKind) -> Items:
    if not (await seat.wait_until_ready()).has(kind.capability):
        return []
    found: dict[str, Message] = {}
    paging = Paging()
    room = MAX_LIST_MB * MEGABYTE
    left_out = 0
    has_more = True
    while has_more:
        page = await _page(seat, kind, paging)
        items = page[kind.key] if isinstance(page.get(kind.key), list) else []
        added = 0
        for item in items:
            size = _size(item, kind)
            if size is not None and item[kind.identity] not in found:
                found[item[kind.identity]] = item
                room -= size
                added += 1
        # A page that only starts the list again is no fault worth a line in the log.
        if added or not paging.may_be_past_the_end:
            left_out += len(items) - added
        has_more = paging.turn(page.get("nextCursor"), had_news=added > 0)
        if len(found) > MAX_ITEMS or room < 0 or (has_more and paging.pages_read >= MAX_PAGES):
            limits = f"{MAX_ITEMS} entries, {MAX_PAGES} pages or {MAX_LIST_MB} MB"
            raise ProtocolError(f"Its answer to {kind.method} has more than {limits}.", "Use it through its relay.")
    if left_out:
        _note(seat, f"{kind.method}: {left_out} entries are left out, being malformed or repeated.")
    return list(found.values())


def boxd_error(reply: Message) -> BoxdError | None:
    """The failure of boxd's own that a reply stands for."""
    error = get_object(reply, "error")
    found = from_json(get_object(error, "data")) if error.get("code") == BOXD_ERROR else None
    # A server can write one too, and must not pass for a refusal of the caller.
    return found if found and (found.status >= 500 or isinstance(found, MessageTooLargeError)) else None


async def _page(seat: SharedClient, kind: ListKind, paging: Paging) -> Message:
    params = {} if paging.cursor is None else {"cursor": paging.cursor}
    try:
        reply = await seat.ask(kind.method, {**params, "_meta": ENVELOPE}, _PAGE_TIMEOUT_SEC)
    except TimeoutError:
        raise ProtocolError(f"It did not answer {kind.method} in {_PAGE_TIMEOUT_SEC} s.", "Look at its log.") from None
    error = get_object(reply, "error")
    if not error:
        return get_object(reply, "result")
    failure = boxd_error(reply)
    if failure:
        raise failure
    said = str(error.get("message"))
    if paging.may_be_past_the_end:
        _note(seat, f"{kind.method}: the list is taken to end at its empty cursor, which it refused: {said}")
        return {}
    if not params and error.get("code") == METHOD_NOT_FOUND:
        return {}
    raise ProtocolError(f"It answered {kind.method} with an error: {said[:500]}", "Look at its log.")


def _note(seat: SharedClient, message: str) -> None:
    if seat.shared.process:
        seat.shared.process.progress.log(message)


def _size(item: object, kind: ListKind) -> int | None:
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
