"""Cuts a long JSON text into short pieces, each of which a parser can read alone.

A cut is made before a comma or inside a string. The piece is then given the brackets that it lacks at either end:

    the text      {"a": [1, 2, 3], "b": 4}
    first piece   {"a": [1, 2        ,"END"]}
    second piece  {"START":[0        , 3], "b": 4}

The whole text is valid if and only if each piece is. So no step takes longer than one short piece does, whatever the
length and the shape of the text.
"""

import itertools
import re
import secrets
from dataclasses import dataclass

from boxd.protocol.mending import KEPT_LEVELS, TOO_DEEP

PIECE_BYTES = 16 * 1024
# A key or a number cannot be cut, so it has to fit into one piece.
MAX_TOKEN_BYTES = 128 * 1024
# These mark what is added to a piece. They are random, so that no text can pass for them.
START = secrets.token_hex(8)
END = secrets.token_hex(8)
# By its opening bracket: how a container is opened again, and the last member that it is given if the cut is in it.
REOPENINGS = {ord("["): b"[", ord("{"): f'{{"{START}":'.encode()}
LAST_MEMBERS = {ord("["): f',"{END}"'.encode(), ord("{"): f',"{END}":0'.encode()}
# What stands for the value before the comma at which a piece begins.
EARLIER_VALUE = b"0"

# The strict parser takes no more.
_MAX_LEVELS = 200
# A string is cut only if this much of it has come.
_MIN_CUT_STRING_BYTES = 1024
_ESCAPE_BYTES = len(r"\u0000")
_HIGH_SURROGATE = re.compile(rb"\\ud[89ab]..", re.IGNORECASE)
_BRACKET = re.compile(rb"[\[\]{}]")
_NOT_BRACKETS = bytes(byte for byte in range(256) if byte not in b"[]{}")
_CLOSINGS = bytes.maketrans(b"[{", b"]}")
# As signed bytes, these are the steps by which each bracket changes the depth.
_DOWN = b"\x01"
_UP = b"\xff"
_STEPS = bytes.maketrans(b"[{]}", _DOWN * 2 + _UP * 2)


class NotJsonError(ValueError):
    """The text cannot be JSON."""


class LongTokenError(NotJsonError):
    """The text has a key or a number of more than `MAX_TOKEN_BYTES`."""


@dataclass(slots=True)
class Piece:
    """A stretch of the text, and what has to stand before and after it to make it JSON."""

    before: bytes
    body: bytes
    after: bytes
    # The body with zeros in the place of the contents of strings.
    outline: bytes

    @property
    def is_within_a_string(self) -> bool:
        return self.before.endswith(b'"') and bool(self.after) and b'"' not in self.outline


class JsonCutter:
    """Takes a text bit by bit, and gives its pieces. A value that is nested too deeply becomes a note."""

    def __init__(self) -> None:
        self.has_left_out_deep_values = False
        # The state at the end of all that has been fed.
        self._is_in_string = False
        self._is_escaped = False
        self._depth = 0
        # While a deep value is being left out, the depth at which it ends.
        self._resumes_at: int | None = None
        # What has come since the last cut, and the state at that cut.
        self._text = b""
        self._outline = b""
        self._open_brackets = b""
        self._before = b""

    def feed(self, data: bytes) -> Piece | None:
        """Take about `PIECE_BYTES` more, and return a piece if one can be cut off. Raises NotJsonError."""
        self._take(data)
        piece = self._cut_in_a_string() or self._cut_at_a_comma()
        if piece:
            return piece

        if not self._is_in_string and self._text[-1:].isspace():
            self._text = self._text.rstrip(b" \t\r\n") + b" "
            self._outline = self._outline[: len(self._text) - 1] + b" "
        if len(self._text) > MAX_TOKEN_BYTES:
            raise LongTokenError
        return None

    def finish(self, data: bytes) -> Piece:
        """Take the end of the text, and return the last piece."""
        self._take(data)
        return Piece(self._before, self._text, b"", self._outline)

    def _take(self, data: bytes) -> None:
        outline = self._outline_of(data)
        is_within_a_string = self._is_in_string and b'"' not in outline
        steps = b"" if is_within_a_string else outline.translate(_STEPS, _NOT_BRACKETS)
        ups = steps.count(_UP)
        stays_left_out = self._resumes_at is not None and self._depth - ups > self._resumes_at
        if not stays_left_out:
            if self._resumes_at is not None or self._goes_too_deep(steps):
                self._take_without_deep_values(data, outline)
            else:
                self._text += data
                self._outline += outline
        self._depth += len(steps) - 2 * ups

    def _outline_of(self, data: bytes) -> bytes:
        if self._is_escaped and data:
            data = b"_" + data[1:]
            self._is_escaped = False
        if b"\\" in data:
            data = data.replace(b"\\\\", b"__").replace(b'\\"', b"__")
            self._is_escaped = data.endswith(b"\\")
        if b'"' not in data:
            return bytes(len(data)) if self._is_in_string else data

        # Stretches inside and outside of strings take turns.
        stretches = data.split(b'"')
        strings = slice(0 if self._is_in_string else 1, None, 2)
        stretches[strings] = map(bytes, map(len, stretches[strings]))
        if len(stretches) % 2 == 0:
            self._is_in_string = not self._is_in_string
        return b'"'.join(stretches)

    def _goes_too_deep(self, steps: bytes) -> bool:
        # Without its empty containers the text is at most one level shallower, and is much quicker to measure.
        if self._depth + steps.replace(_DOWN + _UP, b"").count(_DOWN) < _MAX_LEVELS:
            return False
        return max(itertools.accumulate(memoryview(steps).cast("b"), initial=self._depth)) > _MAX_LEVELS

    def _take_without_deep_values(self, data: bytes, outline: bytes) -> None:
        self.has_left_out_deep_values = True
        note = TOO_DEEP.encode()
        texts = [self._text]
        outlines = [self._outline]
        depth = self._depth
        kept_from = 0
        for found in _BRACKET.finditer(outline):
            if found[0] in b"]}":
                depth -= 1
                if depth == self._resumes_at:
                    self._resumes_at = None
                    kept_from = found.end()
                continue
            if depth >= KEPT_LEVELS and self._resumes_at is None:
                self._resumes_at = depth
                texts += [data[kept_from : found.start()], note]
                outlines += [outline[kept_from : found.start()], b'"%b"' % bytes(len(note) - 2)]
            depth += 1

        if self._resumes_at is None:
            texts.append(data[kept_from:])
            outlines.append(outline[kept_from:])
        self._text = b"".join(texts)
        self._outline = b"".join(outlines)

    def _cut_in_a_string(self) -> Piece | None:
        quote = self._outline.rfind(b'"')
        is_in_string = self._is_in_string and self._resumes_at is None
        if not is_in_string or len(self._text) - quote < _MIN_CUT_STRING_BYTES:
            return None

        brackets = self._brackets_open_at(max(quote, 0))
        is_key = quote >= 0 and brackets.endswith(b"{") and not self._outline[:quote].rstrip().endswith(b":")
        if is_key:
            return None
        return self._cut(_end_of_whole_characters(self._text), brackets, f'{END}"'.encode(), b'"')

    def _cut_at_a_comma(self) -> Piece | None:
        comma = self._outline.rfind(b",")
        if comma <= 0:
            return None
        brackets = self._brackets_open_at(comma)
        if not brackets:
            raise NotJsonError
        return self._cut(comma, brackets, LAST_MEMBERS[brackets[-1]], EARLIER_VALUE)

    def _cut(self, position: int, brackets: bytes, ending: bytes, next_beginning: bytes) -> Piece:
        after = ending + brackets[::-1].translate(_CLOSINGS)
        piece = Piece(self._before, self._text[:position], after, self._outline[:position])
        self._text = self._text[position:]
        self._outline = self._outline[position:]
        self._open_brackets = brackets
        self._before = b"".join(map(REOPENINGS.__getitem__, brackets)) + next_beginning
        return piece

    def _brackets_open_at(self, position: int) -> bytes:
        """Return the brackets that are open there, outermost first. Whether they match is left to the parser."""
        brackets = self._outline[:position].translate(None, _NOT_BRACKETS)
        still_open = bytearray(self._open_brackets)
        for bracket in brackets.replace(b"[]", b"").replace(b"{}", b""):
            if bracket in REOPENINGS:
                still_open.append(bracket)
            elif still_open:
                still_open.pop()
            else:
                raise NotJsonError
        return bytes(still_open)


def _end_of_whole_characters(text: bytes) -> int:
    """Return a place near the end of a string that is not inside a character, an escape or a surrogate pair."""
    end = len(text)
    # A character of UTF-8 has a first byte from 0xC0 up, and at most three more from 0x80 up.
    for start in range(end - 1, end - 4, -1):
        if text[start] >= 0xC0:
            end = start
            break
    if b"\\" not in text[end - 2 * _ESCAPE_BYTES :]:
        return end

    plain = text.replace(b"\\\\", b"__")
    escape = plain.rfind(b"\\", end - _ESCAPE_BYTES, end)
    if escape >= 0:
        end = escape
    if _HIGH_SURROGATE.match(plain, end - _ESCAPE_BYTES):
        end -= _ESCAPE_BYTES
    return end
