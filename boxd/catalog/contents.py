"""What a list has in it, kept as JSON text.

Parsed, the lists of a large daemon would be hundreds of thousands of objects, and each full garbage collection would
hold up the event loop. So an item is parsed only for the moment in which it is needed.
"""

import itertools
import json

import msgspec

from boxd.catalog.kinds import ListKind
from boxd.catalog.pacing import Pace
from boxd.protocol.messages import Message

_numbers = itertools.count()


class DamagedListError(Exception):
    """A text is not a list as boxd writes one."""


class _Identities(msgspec.Struct, gc=False):
    """The keys that can tell items apart. Reading only these skips the rest of an item."""

    name: object = None
    uri: object = None
    uriTemplate: object = None
    text: object = None


_ITEM_TEXTS = msgspec.json.Decoder(list[msgspec.Raw])
_IDENTITIES = msgspec.json.Decoder(list[_Identities])


class ListContents:
    """The items of one list of one server. It never changes, so what is computed from it can be cached."""

    def __init__(self, kind: ListKind, text: str, allowed: frozenset[str] = frozenset()) -> None:
        """`text` is a JSON array of the items. Raises DamagedListError if it is not."""
        self.text = text
        # The tools that its process may offer, whatever has been pinned since.
        self.allowed = allowed
        # No other has this number, so a cache can use it without keeping the text alive.
        self.number = next(_numbers)

        try:
            identities = [getattr(item, kind.identity) for item in _IDENTITIES.decode(text)]
            texts = _ITEM_TEXTS.decode(text)
        except (ValueError, TypeError, RecursionError):
            raise DamagedListError from None
        if not all(isinstance(identity, str) for identity in identities):
            raise DamagedListError
        # Each is a view of `text`, and not a copy.
        self._texts: dict[str, msgspec.Raw] = dict(zip(identities, texts, strict=True))

    @property
    def identities(self) -> list[str]:
        """The name or the URI of each item, in the server's order."""
        return list(self._texts)

    @property
    def is_empty(self) -> bool:
        return not self._texts

    def item(self, identity: str) -> Message | None:
        """Parse the item that has this name or URI, if there is one."""
        text = self._texts.get(identity)
        return None if text is None else dict(json.loads(bytes(text)))

    def size_of(self, identity: str) -> int:
        """The length of an item's text."""
        return len(self._texts[identity])

    async def items(self) -> list[Message]:
        """Parse all the items, while other tasks go on."""
        pace = Pace()
        items = []
        for text in self._texts.values():
            await pace.step()
            items.append(json.loads(bytes(text)))
        return items
