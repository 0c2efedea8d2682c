"""A short path for the kind of WebSocket frame that the relay mostly carries: a whole, short text. Free of I/O.

The websockets library takes several times as long over each such frame. It still gets every other frame, and any that
is not valid. Section 5.2 of RFC 6455 has the layout of a frame.
"""

from collections.abc import Iterator

from boxd.protocol.long_text import MAX_SHORT_BYTES

# The bits of a frame's first byte.
_FINAL = 0x80
_CONTROL = 0x08
_TEXT = 0x01
_CONTINUATION = 0x00
_WHOLE_TEXT = _FINAL | _TEXT
# The bits of its second byte.
_MASKED = 0x80
_LENGTH = 0x7F
# These two lengths say that the real one follows, in two or in eight bytes.
_TWO_BYTE_LENGTH = 126
_EIGHT_BYTE_LENGTH = 127
_LENGTH_BYTES = {_TWO_BYTE_LENGTH: 2, _EIGHT_BYTE_LENGTH: 8}
_MASK_BYTES = 4
# The library unmasks in C, which makes it the quicker for a longer text.
MAX_SHORT_TEXT_BYTES = 1024


class ShortTextReader:
    """Picks the whole, short texts out of the bytes that a client sends.

    The library would collect all of a long frame, and then copy it several times in one step. So a long frame of up to
    `max_split_bytes` is given to it as fragments, one for each stretch that arrives.
    """

    def __init__(self, max_split_bytes: int = 0) -> None:
        self._max_split_bytes = max_split_bytes
        # While a frame is being split: the first byte that its rest would have, and the mask from there on.
        self._first_byte = 0
        self._mask = b""
        self._partial_header = b""
        # What is still to come of a frame that is left to the library.
        self._bytes_to_pass = 0
        self._is_in_fragments = False

    @property
    def is_in_a_long_frame(self) -> bool:
        return self._bytes_to_pass > MAX_SHORT_BYTES

    def feed(self, data: bytes) -> Iterator[str | bytes]:
        """Yield, in order, each short text that is whole in `data`, and the bytes of the other frames."""
        data = self._partial_header + data
        self._partial_header = b""
        available = len(data)
        position = 0
        while position < available:
            if self._bytes_to_pass:
                piece = data[position : position + self._bytes_to_pass]
                self._bytes_to_pass -= len(piece)
                position += len(piece)
                yield self._as_fragment(piece) if self._mask else piece
                continue

            first_byte = data[position]
            second_byte = data[position + 1] if position + 1 < available else 0
            length = second_byte & _LENGTH
            mask_start = position + 2 + _LENGTH_BYTES.get(length, 0)
            start = mask_start + _MASK_BYTES if second_byte & _MASKED else mask_start
            if start > available:
                self._partial_header = data[position:]
                return
            if length >= _TWO_BYTE_LENGTH:
                length = int.from_bytes(data[position + 2 : mask_start])
            end = start + length

            is_whole_text = first_byte == _WHOLE_TEXT and end <= available and not self._is_in_fragments
            if is_whole_text and second_byte & _MASKED and length <= MAX_SHORT_TEXT_BYTES:
                text = _unmasked_text(data[start:end], data[mask_start:start])
                if text is not None:
                    position = end
                    yield text
                    continue
            if not first_byte & _CONTROL:
                self._is_in_fragments = not first_byte & _FINAL
                if second_byte & _MASKED and MAX_SHORT_BYTES < length <= self._max_split_bytes:
                    self._first_byte = first_byte
                    self._mask = data[mask_start:start]
                    position = start
            self._bytes_to_pass = end - position

    def _as_fragment(self, payload: bytes) -> bytes:
        """Return the next stretch of the frame that is being split, as a frame of its own."""
        first_byte = self._first_byte & ~_FINAL if self._bytes_to_pass else self._first_byte
        fragment = _header(first_byte, len(payload), _MASKED) + self._mask + payload

        self._first_byte = self._first_byte & _FINAL | _CONTINUATION
        turn = len(payload) % _MASK_BYTES
        self._mask = self._mask[turn:] + self._mask[:turn] if self._bytes_to_pass else b""
        return fragment


def _unmasked_text(payload: bytes, mask: bytes) -> str | None:
    """Unmask a payload, and return None if it is not UTF-8.

    Each byte is XORed with a byte of the mask, which is quickest to do as one large number.
    """
    length = len(payload)
    repeated_mask = (mask * (length // _MASK_BYTES + 1))[:length]
    unmasked = (int.from_bytes(payload) ^ int.from_bytes(repeated_mask)).to_bytes(length)
    try:
        return unmasked.decode()
    except UnicodeDecodeError:
        return None


def text_frames(texts: list[str]) -> bytes:
    """Return one frame for each text, as a server sends them, which is with no mask."""
    pieces = []
    for text in texts:
        payload = text.encode()
        pieces.append(_SHORTEST_HEADERS.get(len(payload)) or _header(_WHOLE_TEXT, len(payload)))
        pieces.append(payload)
    return b"".join(pieces)


def text_fragment(payload: bytes, *, is_first: bool, is_last: bool) -> bytes:
    """Return the frame for one stretch of a text, as a server sends it."""
    opcode = _TEXT if is_first else _CONTINUATION
    return _header(_FINAL | opcode if is_last else opcode, len(payload)) + payload


def _header(first_byte: int, length: int, mask_bit: int = 0) -> bytes:
    if length < _TWO_BYTE_LENGTH:
        return b"%c%c" % (first_byte, mask_bit | length)
    if length < 2**16:
        return b"%c%c%b" % (first_byte, mask_bit | _TWO_BYTE_LENGTH, length.to_bytes(2))
    return b"%c%c%b" % (first_byte, mask_bit | _EIGHT_BYTE_LENGTH, length.to_bytes(8))


# Those of most messages, by the length of the text.
_SHORTEST_HEADERS = {length: _header(_WHOLE_TEXT, length) for length in range(MAX_SHORT_TEXT_BYTES)}
