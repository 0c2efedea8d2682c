"""The forms in which a long message is kept.

Parsing 64 MB of JSON at once takes seconds and gigabytes, and even copying it would make every other client wait. So a
long message stays in pieces from its sender to its receiver, and only the parts that a rule may look at are parsed.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

# A text of up to this size is an ordinary string, and is parsed at once.
MAX_SHORT_BYTES = 64 * 1024
# About how much is given to a socket at once.
WRITE_BYTES = 256 * 1024
# What a parsed value is reckoned to take in memory, beside its text.
VALUE_BYTES = 80


class Bulk:
    """A value in a message that is too large to parse, as valid JSON in pieces. `messages.write` puts it back.

    It is no dataclass, since encoders would write the fields of one instead of refusing it.
    """

    def __init__(self, pieces: list[bytes], size: int, values: int) -> None:
        self.pieces = pieces
        self.size = size
        # How many values it has inside it, at most.
        self.values = values

    def __repr__(self) -> str:
        return f"[{self.size} bytes of JSON]"


def is_an_object(value: object) -> bool:
    """Tell whether a value in a message is a JSON object, parsed or not."""
    return value.pieces[0].startswith(b"{") if isinstance(value, Bulk) else isinstance(value, dict)


@dataclass(slots=True, kw_only=True, repr=False)
class LongText:
    """The text of a long frame, together with what has been read from it. Its length is its size in bytes."""

    # Joined, these are the text as one line of UTF-8.
    pieces: list[bytes]
    size: int
    # None if it is no JSON, and empty for other JSON. The messages may have a `Bulk` in the place of a large value.
    messages: list[dict[str, Any]] | None
    is_batch: bool = False
    # About how much memory the parsed values take.
    parsed_bytes: int = 0
    # Whether it had what `mending` rewrites, and whether that was NaN or an infinity.
    was_mended: bool = False
    had_odd_numbers: bool = False
    # If this is set, it says what the text has too much of. It must not be passed on, and `messages` may lack some.
    excess: str | None = None

    @property
    def may_hide_ids(self) -> bool:
        """Whether a text that has an `excess` may have requests or replies that `messages` does not tell of."""
        if self.is_batch or not self.messages:
            return True
        return "id" not in self.messages[0] and "method" not in self.messages[0]

    def __len__(self) -> int:
        return self.size


class Write(NamedTuple):
    """Some pieces, joined to be given to a socket at once."""

    data: bytes
    is_last: bool


def in_writes(pieces: Iterable[bytes]) -> Iterator[Write]:
    """Join pieces to writes of about `WRITE_BYTES`. There is always a last one."""
    gathered: list[bytes] = []
    size = 0
    for piece in pieces:
        if size >= WRITE_BYTES:
            yield Write(b"".join(gathered), is_last=False)
            gathered = []
            size = 0
        gathered.append(piece)
        size += len(piece)
    yield Write(b"".join(gathered), is_last=True)
