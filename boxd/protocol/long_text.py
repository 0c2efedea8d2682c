"""The forms in which a long message is kept.

Parsing 64 MB of JSON at once takes seconds and gigabytes, and even copying it would make every other client wait. So a
long message stays in pieces from its sender to its receiver, and only the parts that a rule may look at are parsed.
"""

from dataclasses import dataclass
from typing import Any

# A text of up to this size is an ordinary string, and is parsed at once.
MAX_SHORT_BYTES = 64 * 1024
# What a parsed value is reckoned to take in memory, beside its text.
VALUE_BYTES = 80


@dataclass(frozen=True, slots=True, repr=False)
class Bulk:
    """A value in a message that is too large to parse, as valid JSON in pieces. `messages.write` puts it back."""

    pieces: list[bytes]
    size: int

    def __repr__(self) -> str:
        return f"[{self.size} bytes of JSON]"


@dataclass(slots=True, kw_only=True, repr=False)
class LongText:
    """The text of a long frame, together with what has been read from it. Its length is its size in bytes."""

    # Joined, these are the text as one line of UTF-8.
    pieces: list[bytes]
    size: int
    # What `messages.parse` gives for it. The messages may have a `Bulk` in the place of a large value.
    messages: list[dict[str, Any]] | None
    is_batch: bool = False
    # About how much memory the parsed values take.
    parsed_bytes: int = 0
    # Whether it had what `mending` rewrites, and whether that was NaN or an infinity.
    was_mended: bool = False
    had_odd_numbers: bool = False
    # If this is set, it says what the text has too much of. It must not be passed on, and `messages` may lack some.
    excess: str | None = None

    def __len__(self) -> int:
        return self.size
