"""Reads the text of a frame as it arrives, so that no single step takes long."""

import asyncio
import json
from collections.abc import Callable
from typing import Any

import msgspec

from boxd.errors import MessageTooLargeError
from boxd.protocol.envelopes import Builder, ParseCounts, Part, message_builder, whole_builder
from boxd.protocol.long_text import MAX_SHORT_BYTES, Bulk, LongText
from boxd.protocol.mending import LONG_NUMBER_DIGITS, mend_values
from boxd.protocol.messages import Message, Text, messages_in
from boxd.protocol.pieces import MAX_TOKEN_BYTES, PIECE_BYTES, JsonCutter, LongTokenError, NotJsonError, Piece

# The most values that are parsed for code that needs all of a message, such as to convert it.
MAX_WHOLE_VALUES = 100_000

# A `Bulk` lies no deeper in a message than in `params._meta`.
_BULK_LEVELS = 3
_BOM = "\ufeff".encode()
_DIGITS_AS_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
_LONG_NUMBER = b"0" * LONG_NUMBER_DIGITS
_check_json = msgspec.json.Decoder(msgspec.Raw).decode


class LongReader:
    """Reads one long frame. Each call of `feed` takes a time that depends only on what it is given.

    What a strict parser would refuse is mended in the messages. In the text it is mended only `for_a_client`, since
    what a client sends is passed on as it was written. Bytes that are not UTF-8 become U+FFFD in both.
    """

    def __init__(
        self,
        *,
        for_a_client: bool,
        builder_for: Callable[[int, ParseCounts], Builder] = message_builder,
        finds_repeated_keys: bool = False,
    ) -> None:
        self.size = 0
        self.tally = ParseCounts()
        self.has_bad_utf8 = False
        self.had_odd_numbers = False
        # How many values have been read, at most.
        self.values = 0
        self._for_a_client = for_a_client
        self._builder_for = builder_for
        self._finds_repeated_keys = finds_repeated_keys
        self._builder: Builder | None = None
        self._cutter = JsonCutter()
        self._unread = b""
        self._pieces: list[bytes] = []
        self._kept_bytes = 0
        self._is_json = True
        self._first_byte = b""
        self._was_mended = False

    @property
    def held_bytes(self) -> int:
        return self._kept_bytes + self.tally.parsed_bytes

    def feed(self, data: bytes) -> None:
        if not self.size and self._for_a_client:
            data = data.removeprefix(_BOM)
        self.size += len(data)
        self._first_byte = self._first_byte or data.lstrip()[:1]
        data = self._unread + data
        whole_bytes = len(data) - len(data) % PIECE_BYTES
        for start in range(0, whole_bytes, PIECE_BYTES):
            self._read(self._cutter.feed, data[start : start + PIECE_BYTES])
        self._unread = data[whole_bytes:]

    def finish_value(self) -> Any:
        """Return what was built from the text, or None if that was no JSON."""
        self._read(self._cutter.finish, self._unread)
        if self._cutter.has_left_out_deep_values and not self._for_a_client:
            self._is_json = False
        # Of a text with an excess, the part that could be read may still say whom to tell.
        return self._builder.finish() if self._builder and (self._is_json or self.tally.excess) else None

    def finish(self) -> LongText:
        value = self.finish_value()
        if self._pieces:
            self._pieces[-1] = self._pieces[-1].rstrip()
        return LongText(
            pieces=self._pieces,
            size=self.size,
            messages=None if value is None else messages_in(value),
            is_batch=self._first_byte == b"[",
            parsed_bytes=self.tally.parsed_bytes,
            was_mended=self._was_mended or self._cutter.has_left_out_deep_values,
            had_odd_numbers=self.had_odd_numbers,
            excess=self.tally.excess,
        )

    def _read(self, cut: Callable[[bytes], Piece | None], data: bytes) -> None:
        if not self._is_json:
            return
        try:
            piece = cut(data)
            if piece:
                self._take(piece)
        except ValueError as error:
            if isinstance(error, LongTokenError) and self._first_byte in (b"{", b"["):
                self.tally.excess = f"a key or a number of more than {MAX_TOKEN_BYTES // 1024} KB"
            self._is_json = False
            self._pieces = []

    def _take(self, piece: Piece) -> None:
        # Most of a large message is usually one string, whose pieces need not be searched for anything.
        is_within_a_string = piece.is_within_a_string
        if is_within_a_string:
            piece = Piece(b'"', piece.body, b'"', outline=b"")

        written = self._as_utf8(piece.body)
        if b"\n" in written or b"\r" in written:
            written = _on_one_line(written, piece.outline)
        body = written
        text = b"".join((piece.before, body, piece.after))
        if not _is_strict(text, piece.outline):
            text = mend_values(text.decode()).encode()
            _check_json(text)
            body = text[len(piece.before) : len(text) - len(piece.after)]
            self._was_mended = True
            self.had_odd_numbers |= b"NaN" in piece.outline or b"Infinity" in piece.outline

        kept = body if self._for_a_client else written
        self._pieces.append(kept)
        self._kept_bytes += len(kept)
        if kept is not body:
            # A `Bulk` has the mended piece.
            self.tally.copied_bytes += len(body)
        if self._builder is None:
            text = text.lstrip()
            if self._builder_for is message_builder and not text.startswith((b"{", b"[")):
                raise NotJsonError
            self._builder = self._builder_for(text[0], self.tally)

        if self._finds_repeated_keys and not is_within_a_string:
            # The builder sees a key that is repeated in a later piece, but not one that is repeated in the same.
            json.loads(text, object_pairs_hook=self._note_repeated_keys)
        values = piece.outline.count(b",") + piece.outline.count(b"[") + piece.outline.count(b"{")
        self.values += values
        self._builder.take(Part(text, piece.before, piece.after, values, body, is_within_a_string))

    def _note_repeated_keys(self, pairs: list[tuple[str, object]]) -> None:
        if len(dict(pairs)) < len(pairs):
            self.tally.has_repeated_keys = True

    def _as_utf8(self, data: bytes) -> bytes:
        try:
            data.decode()
        except UnicodeDecodeError:
            self.has_bad_utf8 = True
            return data.decode(errors="replace").encode()
        return data


def _on_one_line(body: bytes, outline: bytes) -> bytes:
    """Put spaces in the place of line breaks. In valid JSON those can only stand between tokens."""
    if any(body.count(each) != outline.count(each) for each in (b"\n", b"\r")):
        raise NotJsonError
    return body.replace(b"\n", b" ").replace(b"\r", b" ")


def _is_strict(text: bytes, outline: bytes) -> bool:
    try:
        _check_json(text)
    except ValueError:
        return False
    return _LONG_NUMBER not in outline.translate(_DIGITS_AS_ZEROS)


class TextReader:
    """Collects one frame, and turns to a `LongReader` once that is long."""

    def __init__(self, *, for_a_client: bool) -> None:
        self.size = 0
        self._for_a_client = for_a_client
        self._start = bytearray()
        self._long: LongReader | None = None

    @property
    def held_bytes(self) -> int:
        return len(self._start) + (self._long.held_bytes if self._long else 0)

    def feed(self, data: bytes) -> None:
        self.size += len(data)
        if self._long:
            self._long.feed(data)
            return
        self._start += data
        if self.size > MAX_SHORT_BYTES:
            self._long = LongReader(for_a_client=self._for_a_client)
            self._long.feed(bytes(self._start))

    def finish(self, errors: str = "strict") -> Text:
        """Return the frame's text. Unless `errors` is "replace", raises UnicodeError if that is not UTF-8."""
        if self._long is None:
            return self._start.decode(errors=errors)
        text = self._long.finish()
        if self._long.has_bad_utf8 and errors != "replace":
            raise UnicodeError
        return text


def bulks_in(value: object, levels: int = _BULK_LEVELS) -> list[Bulk]:
    """Return the values in a message that have not been parsed."""
    if isinstance(value, Bulk):
        return [value]
    if not isinstance(value, dict) or not levels:
        return []
    return [bulk for member in value.values() if not isinstance(member, str) for bulk in bulks_in(member, levels - 1)]


async def without_bulk(message: Message, max_values: int = MAX_WHOLE_VALUES) -> Message:
    """Return a message in which each `Bulk` is parsed, piece by piece, for code that needs all of its values.

    Raises MessageTooLargeError if those are more than `max_values`.
    """
    bulks = bulks_in(message)
    if not bulks:
        return message
    if sum(bulk.values for bulk in bulks) > max_values:
        raise too_many_values(max_values)
    whole: Message = await _parsed(message, _BULK_LEVELS)
    return whole


def too_many_values(max_values: int) -> MessageTooLargeError:
    return MessageTooLargeError(
        f"The message has more than {max_values} values, which is more than this route takes.",
        "Send or ask for less at a time, or use the server's own endpoint, which passes it on unread.",
    )


def excess_error(text: LongText, sender: str) -> MessageTooLargeError:
    """Build the error for a text from the "client" or the "server" that has an `excess`."""
    return MessageTooLargeError(f"A message from the {sender} had {text.excess}.", "Send or ask for less at a time.")


async def _parsed(value: object, levels: int) -> Any:
    if isinstance(value, dict) and levels:
        return {key: await _parsed(member, levels - 1) for key, member in value.items()}
    if not isinstance(value, Bulk):
        return value

    reader = LongReader(for_a_client=True, builder_for=whole_builder)
    for piece in value.pieces:
        reader.feed(piece)
        await asyncio.sleep(0)
    return reader.finish_value()
