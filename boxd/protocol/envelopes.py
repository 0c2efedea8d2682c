"""Builds the envelope of a long message from its pieces: the parts that boxd's rules look at.

Each other value is parsed only while the message's allowance lasts. After that it is kept as a `Bulk`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import msgspec

from boxd.model.config import MEGABYTE
from boxd.protocol.listed_tools import ListedTool
from boxd.protocol.long_text import VALUE_BYTES, Bulk
from boxd.protocol.mending import parse_strictly
from boxd.protocol.pieces import EARLIER_VALUE, END, LAST_MEMBERS, REOPENINGS

# The rules go through the members of the objects that are opened, and through the messages of a batch.
MAX_MEMBERS = 10_000
MAX_BATCH = 1000
# The rules need the whole of a list of tools.
MAX_LIST_VALUES = 500_000
MAX_LIST_MB = 32
# They also go through all of its tools in one step.
MAX_LIST_TOOLS = 25_000

_MAX_PARSED_VALUES = 20_000
_MAX_PARSED_BYTES = MEGABYTE
# A string or a number of this size is always parsed, so that nothing before it can hide it from a rule.
_ALWAYS_PARSED_BYTES = 4096
# These are kept of a message that has too many members, so that it can be answered.
_ADDRESS_KEYS = ("jsonrpc", "id", "method", "result", "error")

_OBJECT = ord("{")
_ARRAY = ord("[")
_QUOTE = ord('"')
_read_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_read_items = msgspec.json.Decoder(list[msgspec.Raw]).decode


@dataclass(slots=True)
class Part:
    """What one piece has of one value. `text` is valid JSON, since it has `before` and `after` at its ends."""

    text: bytes
    # Empty if the value begins in this piece.
    before: bytes
    # Empty if the value ends in this piece.
    after: bytes
    # The number of values in the whole piece, and the piece's own stretch of the text.
    piece_values: int
    piece_body: bytes
    # Whether the piece lies wholly in one string. `text` is then that stretch of the string, whatever is around it.
    is_within_a_string: bool = False

    @property
    def values(self) -> int:
        """How many values it may have, at most."""
        return 1 if self.text[0] == _QUOTE else min(self.piece_values, len(self.text) // 2) + 1

    @property
    def body(self) -> bytes:
        end = len(self.text) - len(self.after)
        # Most pieces lie wholly in one value, and need not be kept twice.
        is_whole_piece = end - len(self.before) == len(self.piece_body)
        return self.piece_body if is_whole_piece else self.text[len(self.before) : end]


@dataclass
class ParseCounts:
    """How much of one message has been parsed so far."""

    members: int = 0
    argument_members: int = 0
    values: int = 0
    size: int = 0
    list_values: int = 0
    list_size: int = 0
    # How much of the text is kept in a second, mended form.
    copied_bytes: int = 0
    # Whether an object was found to have a key twice.
    has_repeated_keys: bool = False
    # What the message has too much of, if anything.
    excess: str | None = None

    @property
    def parsed_bytes(self) -> int:
        values = self.members + self.argument_members + self.values + self.list_values
        return self.size + 2 * self.list_size + self.copied_bytes + VALUE_BYTES * values


class Builder(Protocol):
    """Makes one value from its parts."""

    def take(self, part: Part) -> None:
        """Take the value's next part."""

    def finish(self) -> Any:
        """Return the value, or as much of it as has come."""


def message_builder(first_byte: int, tally: ParseCounts) -> Builder:
    """Return the builder for a frame that begins with that bracket."""
    return _Message(tally) if first_byte == _OBJECT else _Batch(tally)


def whole_builder(first_byte: int, tally: ParseCounts) -> Builder:
    """Return a builder that parses all of a value."""
    if first_byte == _QUOTE:
        return _String()
    return _Whole(first_byte, tally) if first_byte in REOPENINGS else _Leaf(tally)


def call_builder(first_byte: int, tally: ParseCounts) -> Builder:
    """Return the builder for the params of a tool's call, when those come with no message around them."""
    return _Opened(tally, "params") if first_byte == _OBJECT else _Leaf(tally)


class _Container:
    """An object or an array whose members are told apart. A subclass says what becomes of each."""

    def __init__(self, bracket: int, tally: ParseCounts) -> None:
        self._bracket = bracket
        self._tally = tally
        # An array's items are kept by their numbers.
        self._members: dict[str | int, Any] = {}
        # The member that goes on in the next piece.
        self._unfinished_key: str | int = 0
        self._unfinished: Builder | None = None

    def take(self, part: Part) -> None:
        if part.is_within_a_string:
            if self._unfinished:
                self._unfinished.take(part)
            return

        before = part.before[len(REOPENINGS[self._bracket]) :]
        after = part.after[:-1]
        texts = self._texts_in(part)
        if after == LAST_MEMBERS[self._bracket]:
            texts.popitem()
            after = b""
        # A repeated key keeps its first place, so the member that was cut need not be the last.
        cut_key = next(key for key in reversed(texts) if bytes(texts[key]).endswith(after)) if after else None

        for index, (key, raw) in enumerate(texts.items()):
            member = Part(bytes(raw), b"", after if key == cut_key else b"", part.piece_values, part.piece_body)
            if index > 0 or not before:
                self._begin(key if self._bracket == _OBJECT else len(self._members), member)
            elif self._unfinished and before != EARLIER_VALUE:
                member.before = before
                self._continue(self._unfinished, member)

    def finish(self) -> Any:
        return self._members if self._bracket == _OBJECT else list(self._members.values())

    def _builder_for(self, key: str | int, part: Part) -> Builder | None:
        """Return the builder of a member that begins with this part, or None to leave it out."""
        raise NotImplementedError

    def _finished(self, builder: Builder) -> Any:
        return builder.finish()

    def _texts_in(self, part: Part) -> dict[Any, msgspec.Raw]:
        if self._bracket == _OBJECT:
            return _read_members(part.text)
        return dict(enumerate(_read_items(part.text)))

    def _begin(self, key: str | int, part: Part) -> None:
        if key in self._members:
            self._tally.has_repeated_keys = True
        builder = self._builder_for(key, part)
        if builder is None:
            return
        builder.take(part)
        if part.after:
            self._members[key] = None
            self._unfinished_key = key
            self._unfinished = builder
        else:
            self._members[key] = self._finished(builder)

    def _continue(self, builder: Builder, part: Part) -> None:
        builder.take(part)
        if not part.after:
            self._members[self._unfinished_key] = self._finished(builder)
            self._unfinished = None


class _Batch(_Container):
    """An array of messages."""

    def __init__(self, tally: ParseCounts) -> None:
        super().__init__(_ARRAY, tally)

    def _builder_for(self, key: str | int, part: Part) -> Builder | None:
        if len(self._members) >= MAX_BATCH or self._tally.members > MAX_MEMBERS:
            self._tally.excess = f"more than {MAX_BATCH} messages or {MAX_MEMBERS} keys in one batch"
            return None
        return _Message(self._tally) if part.text[0] == _OBJECT else _Leaf(self._tally)


class _Opened(_Container):
    """An object in which a rule may look for a key."""

    def __init__(self, tally: ParseCounts, name: str | int) -> None:
        """`name` is the key under which it stands, in the object above it."""
        super().__init__(_OBJECT, tally)
        self._name = name

    def _builder_for(self, key: str | int, part: Part) -> Builder | None:
        tally = self._tally
        tally.members += 1
        if tally.members > MAX_MEMBERS:
            tally.excess = f"more than {MAX_MEMBERS} keys in its envelope"
            return None
        tally.size += len(str(key))

        is_object = part.text[0] == _OBJECT
        if is_object and key in _OPENED_KEYS.get(self._name, ()):
            return _Opened(tally, key)
        if is_object and self._name == "params" and key == "arguments":
            return _Arguments(tally)
        if part.text[0] == _ARRAY and self._name == "result" and key == "tools":
            return _Tools(tally)
        return _Leaf(tally)


_OPENED_KEYS: Mapping[str | int, tuple[str, ...]] = {
    "message": ("params", "result", "error"),
    "params": ("_meta",),
    "result": ("_meta",),
}


class _Message(_Opened):
    """One JSON-RPC message."""

    def __init__(self, tally: ParseCounts) -> None:
        super().__init__(tally, "message")

    def finish(self) -> Any:
        # A lax server might find a tool's call in these, where no rule has.
        params = self._members.get("params")
        name = params.get("name") if isinstance(params, dict) else None
        if isinstance(self._members.get("method"), Bulk) or isinstance(name, Bulk):
            self._tally.excess = "a method or a name that is too long"
        return self._members

    def _builder_for(self, key: str | int, part: Part) -> Builder | None:
        builder = super()._builder_for(key, part)
        if builder is None and key in _ADDRESS_KEYS:
            return _Leaf(self._tally)
        return builder


class _Arguments(_Container):
    """The arguments of a call. Some may be wanted for HTTP headers, so they are told apart unless very many."""

    def __init__(self, tally: ParseCounts) -> None:
        super().__init__(_OBJECT, tally)
        self._as_one = _Leaf(tally)
        self._are_too_many = False

    def take(self, part: Part) -> None:
        self._as_one.take(part)
        if not self._are_too_many:
            super().take(part)

    def finish(self) -> Any:
        return self._as_one.finish() if self._are_too_many else self._members

    def _builder_for(self, key: str | int, part: Part) -> Builder | None:
        self._tally.argument_members += 1
        self._tally.size += len(str(key))
        self._are_too_many = self._tally.argument_members > MAX_MEMBERS or self._tally.size > 2 * _MAX_PARSED_BYTES
        return None if self._are_too_many else _Leaf(self._tally)


class _Whole(_Container):
    """A container that is parsed to the bottom."""

    def _builder_for(self, key: str | int, part: Part) -> Builder | None:
        return whole_builder(part.text[0], self._tally) if part.after else _Parsed()


class _Tools(_Whole):
    """A page of tools."""

    def __init__(self, tally: ParseCounts) -> None:
        super().__init__(_ARRAY, tally)

    def take(self, part: Part) -> None:
        tally = self._tally
        if tally.list_values > MAX_LIST_VALUES or tally.list_size > MAX_LIST_MB * MEGABYTE:
            tally.excess = f"more than {MAX_LIST_VALUES} values or {MAX_LIST_MB} MB in one page of tools"
            self._members.clear()
            return
        tally.list_values += part.values
        tally.list_size += len(part.text)
        super().take(part)

    def _builder_for(self, key: str | int, part: Part) -> Builder | None:
        if len(self._members) >= MAX_LIST_TOOLS:
            self._tally.excess = f"more than {MAX_LIST_TOOLS} tools in one page"
            return None
        return super()._builder_for(key, part)

    def _finished(self, builder: Builder) -> Any:
        tool = builder.finish()
        return ListedTool(tool) if isinstance(tool, dict) else tool


class _Parsed:
    """A value that lies wholly in one piece."""

    def take(self, part: Part) -> None:
        self._value = parse_strictly(part.text)

    def finish(self) -> Any:
        return self._value


class _String:
    """A string that is parsed piece by piece."""

    def __init__(self) -> None:
        self._stretches: list[str] = []

    def take(self, part: Part) -> None:
        self._stretches.append(str(parse_strictly(part.text)).removesuffix(END))

    def finish(self) -> Any:
        return "".join(self._stretches)


@dataclass(slots=True)
class _Leaf:
    """A value that no rule looks into."""

    tally: ParseCounts
    pieces: list[bytes] = field(default_factory=list)
    size: int = 0
    values: int = 0

    def take(self, part: Part) -> None:
        body = part.body
        self.pieces.append(body)
        self.size += len(body)
        self.values += part.values if self.pieces[0][0] in REOPENINGS else 0

    def finish(self) -> Any:
        tally = self.tally
        is_small_scalar = not self.values and self.size <= _ALWAYS_PARSED_BYTES
        fits = tally.values + self.values <= _MAX_PARSED_VALUES and tally.size + self.size <= _MAX_PARSED_BYTES
        if not is_small_scalar and not fits:
            return Bulk(self.pieces, self.size, self.values)
        tally.values += self.values
        tally.size += self.size
        return parse_strictly(b"".join(self.pieces))
