"""Writes the catalog's entries as JSON, and keeps what it has written within a bound.

A platform may ask for thousands of tools before every turn of a model. So an entry is written once in each form, for
all agents alike, and a reply is joined together from those texts.
"""

import asyncio
from collections import OrderedDict
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from boxd.catalog.offers import CatalogEntry, Offer
from boxd.catalog.pacing import Pace
from boxd.model.config import MEGABYTE

T = TypeVar("T")

_MAX_KEPT_BYTES = 64 * MEGABYTE
# What a kept text is reckoned to cost, beside its own bytes.
_TEXT_OVERHEAD_BYTES = 100
# Rewriting the schema of a larger entry can take longer than the event loop may be held.
_MAX_BYTES_ON_THE_LOOP = 8000
# These are not the threads in which servers are started, so that no start waits for a schema.
_REWRITERS = ThreadPoolExecutor(max_workers=2, thread_name_prefix="boxd-rewriter")


@dataclass(frozen=True)
class EntryForm:
    """One way of writing entries, such as in a provider's format."""

    # Forms with the same name must write the same.
    name: str
    # It gives no bytes for an entry that has to be left out.
    write: Callable[[CatalogEntry], bytes]


class _TextsKey(NamedTuple):
    """All that the texts of a list's entries depend on."""

    contents_number: int
    trusted: bool
    form: str


@dataclass(eq=False, slots=True)
class _WrittenTexts:
    """What has been written of one list in one form."""

    by_name: dict[str, bytes] = field(default_factory=dict)
    size: int = 0
    # Held while any are being written, so that those who ask together do the work once.
    writing: asyncio.Lock = field(default_factory=asyncio.Lock)


class EntryTexts:
    """The entries that have been written. Those that were used longest ago are forgotten first."""

    def __init__(self) -> None:
        self._kept: OrderedDict[_TextsKey, _WrittenTexts] = OrderedDict()
        self._size = 0

    async def get(self, offer: Offer, names: Collection[str], form: EntryForm, pace: Pace) -> list[bytes]:
        """The text of each of these entries of an offer."""
        if not names or offer.contents is None:
            return []
        key = _TextsKey(offer.contents.number, offer.trusted, form.name)
        written = self._kept.get(key) or self._kept.setdefault(key, _WrittenTexts())
        self._kept.move_to_end(key)

        missing = [name for name in names if name not in written.by_name]
        if missing:
            async with written.writing:
                for name in missing:
                    await pace.step()
                    if name not in written.by_name:
                        self._add(key, written, name, await work_on_entry(offer, name, form.write))
        return [written.by_name[name] for name in names]

    def _add(self, key: _TextsKey, written: _WrittenTexts, name: str, text: bytes) -> None:
        written.by_name[name] = text
        if self._kept.get(key) is not written:
            return
        written.size += len(text) + _TEXT_OVERHEAD_BYTES
        self._size += len(text) + _TEXT_OVERHEAD_BYTES
        while self._size > _MAX_KEPT_BYTES:
            _, oldest = self._kept.popitem(last=False)
            self._size -= oldest.size


async def work_on_entry(offer: Offer, name: str, work: Callable[[CatalogEntry], T]) -> T:
    """Call `work` with one of an offer's entries, in a thread if that entry is large."""
    if offer.size_of(name) <= _MAX_BYTES_ON_THE_LOOP:
        return work(offer.entry(name))
    return await asyncio.get_running_loop().run_in_executor(_REWRITERS, lambda: work(offer.entry(name)))
