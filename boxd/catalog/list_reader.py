"""Reads one of a server's lists, page by page, within bounds."""

import json
from typing import Any

from boxd.catalog.failures import raise_if_relay_failed
from boxd.catalog.kinds import ListKind
from boxd.catalog.pacing import Pace
from boxd.errors import ProtocolError
from boxd.model.config import MEGABYTE
from boxd.protocol.messages import METHOD_NOT_FOUND, Message, get_object
from boxd.protocol.paging import MAX_PAGES, Paging
from boxd.protocol.versions import ENVELOPE
from boxd.relay.shared_client import SharedClient

_MAX_ITEMS = 10_000
_MAX_LIST_MB = 16
_MAX_DEPTH = 64
# An entry is parsed and written in one step, which must not hold the event loop for long.
_MAX_ITEM_BYTES = 2 * MEGABYTE
_MAX_ITEM_VALUES = 30_000
_MAX_QUOTED_CHARS = 500
_PAGE_TIMEOUT_SEC = 60


async def read_list(client: SharedClient, kind: ListKind) -> str:
    """Ask a process for all of one list, starting it if need be, and give it as a JSON array.

    Malformed, oversized and repeated items are left out.
    """
    greeting = await client.wait_until_ready()
    if not greeting.has(kind.capability):
        return "[]"
    return await _ListReader(client, kind).read()


class _ListReader:
    """One reading of one list."""

    def __init__(self, client: SharedClient, kind: ListKind) -> None:
        self._client = client
        self._kind = kind
        self._paging = Paging()
        self._pace = Pace()
        # The text of each, by its name or its URI.
        self._items: dict[str, str] = {}
        self._total_bytes = 0
        self._left_out = 0

    async def read(self) -> str:
        has_more = True
        while has_more:
            page = await self._ask_for_the_next_page()
            added = await self._add_items(page.get(self._kind.key))
            has_more = self._paging.advance(page.get("nextCursor"), had_news=added > 0)
            self._check_bounds(has_more=has_more)

        if self._left_out:
            self._log(f"{self._left_out} entries are left out, being malformed or repeated.")
        return f"[{','.join(self._items.values())}]"

    async def _ask_for_the_next_page(self) -> Message:
        """Give the result. It is empty if the server's error only means that there is nothing, or nothing more."""
        method = self._kind.method
        cursor = self._paging.cursor
        params = {} if cursor is None else {"cursor": cursor}
        try:
            reply = await self._client.ask(method, {**params, "_meta": ENVELOPE}, _PAGE_TIMEOUT_SEC)
        except TimeoutError:
            raise ProtocolError(f"It did not answer {method} in {_PAGE_TIMEOUT_SEC} s.", "Look at its log.") from None

        error = get_object(reply, "error")
        if not error:
            return get_object(reply, "result")
        raise_if_relay_failed(reply)

        message = str(error.get("message"))
        if self._paging.may_be_past_the_end:
            self._log(f"the list is taken to end at its empty cursor, which it refused: {message}")
            return {}
        if cursor is None and error.get("code") == METHOD_NOT_FOUND:
            return {}
        raise ProtocolError(f"It answered {method} with an error: {message[:_MAX_QUOTED_CHARS]}", "Look at its log.")

    async def _add_items(self, items: object) -> int:
        """Add a page's items that are usable and new, and tell how many those are."""
        if not isinstance(items, list):
            return 0

        added = 0
        for item in items:
            await self._pace.step()
            identity = _identity_of(item, self._kind)
            if identity is None or identity in self._items:
                continue
            size = _size_as_plain_json(item)
            if size is None:
                continue
            if size > _MAX_ITEM_BYTES:
                self._log(f"{identity[:_MAX_QUOTED_CHARS]!r} is larger than {_MAX_ITEM_BYTES // MEGABYTE} MB.")
            else:
                self._items[identity] = json.dumps(item, separators=(",", ":"))
                added += 1
            self._total_bytes += size
            self._check_bounds(has_more=False)

        # A page that only starts the list again is no fault worth a line in the log.
        starts_again = not added and self._paging.may_be_past_the_end
        if not starts_again:
            self._left_out += len(items) - added
        return added

    def _check_bounds(self, *, has_more: bool) -> None:
        has_too_many_pages = has_more and self._paging.pages_read >= MAX_PAGES
        if has_too_many_pages or len(self._items) > _MAX_ITEMS or self._total_bytes > _MAX_LIST_MB * MEGABYTE:
            limits = f"{_MAX_ITEMS} entries, {MAX_PAGES} pages or {_MAX_LIST_MB} MB"
            message = f"Its answer to {self._kind.method} has more than {limits}."
            raise ProtocolError(message, "Use it through its relay.")

    def _log(self, message: str) -> None:
        process = self._client.shared.process
        if process:
            process.progress.log(f"{self._kind.method}: {message}")


def _identity_of(item: object, kind: ListKind) -> str | None:
    """An item's name or URI, or None if it has none."""
    if not isinstance(item, dict):
        return None
    identity = item.get(kind.identity)
    return identity if isinstance(identity, str) and identity else None


def _size_as_plain_json(item: Message) -> int | None:
    """An item's size in bytes, or None if it would spoil a reply which has other servers' items too."""
    if _is_too_intricate(item):
        return None
    try:
        return len(json.dumps(item, allow_nan=False, ensure_ascii=False).encode())
    except ValueError:
        # It has NaN, an infinity, or half of a surrogate pair.
        return None


def _is_too_intricate(item: Message) -> bool:
    """Whether an item is nested too deeply, or has too many values."""
    containers: list[Any] = [item]
    value_count = 0
    for _ in range(_MAX_DEPTH):
        next_level = []
        for container in containers:
            value_count += len(container)
            if value_count > _MAX_ITEM_VALUES:
                return True
            values = container.values() if isinstance(container, dict) else container
            next_level += [value for value in values if isinstance(value, (dict, list))]
        if not next_level:
            return False
        containers = next_level
    return True
