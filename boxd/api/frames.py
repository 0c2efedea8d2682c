"""A short path for the kind of WebSocket frame that the relay mostly carries: a whole, short text. Free of I/O.

The websockets library takes several times as long over each such frame. It still gets every other frame, and any that
is not valid. Section 5.2 of RFC 6455 has the layout of a frame.
"""

from collections.abc import Iterator

# The bits of a frame's first byte.
_FINAL = 0x80
_CONTROL = 0x08
_WHOLE_TEXT = 0x81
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
    """Picks the whole, short texts out of the bytes that a client sends."""

    def __init__(self) -> None:
        self._partial_header = b""
        # What is still to come of a frame that is left to the library.
        self._bytes_to_pass = 0
        self._is_in_fragments = False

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
                yield piece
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
            self._bytes_to_pass = end - position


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
        length = len(payload)
        if length < _TWO_BYTE_LENGTH:
            header = b"%c%c" % (_WHOLE_TEXT, length)
        elif length < 2**16:
            header = b"%c%c%b" % (_WHOLE_TEXT, _TWO_BYTE_LENGTH, length.to_bytes(2))
        else:
            header = b"%c%c%b" % (_WHOLE_TEXT, _EIGHT_BYTE_LENGTH, length.to_bytes(8))
        pieces.append(header)
        pieces.append(payload)
    return b"".join(pieces)
