"""A short way for the one kind of WebSocket frame that the relay lives on: a whole text. Free of I/O.

Every other frame, and any that is not valid, is left to the library, which takes several times as long over each.
"""

from collections.abc import Iterator

from websockets.frames import apply_mask  # type: ignore[attr-defined]  # It is the C one where that is built.

_WHOLE_TEXT, _FINAL, _MASKED, _CONTROL = 0x81, 0x80, 0x80, 0x08
_LENGTH_BYTES = {126: 2, 127: 8}


class Splitter:
    def __init__(self) -> None:
        self._partial_header = b""
        self._bytes_to_pass = 0
        self._is_in_fragments = False

    def feed(self, data: bytes) -> Iterator[str | bytes]:
        """In order: each text that is whole in `data`, and the bytes of the other frames."""
        data, self._partial_header, at = self._partial_header + data, b"", 0
        while at < len(data):
            if self._bytes_to_pass:
                piece = data[at : at + self._bytes_to_pass]
                self._bytes_to_pass, at = self._bytes_to_pass - len(piece), at + len(piece)
                yield piece
                continue
            first, second = data[at], data[at + 1] if at + 1 < len(data) else 0
            more = _LENGTH_BYTES.get(size := second & 127, 0)
            if (start := at + 2 + more + (4 if second & _MASKED else 0)) > len(data):
                self._partial_header = data[at:]
                return
            end = start + (int.from_bytes(data[at + 2 : at + 2 + more]) if more else size)
            if first == _WHOLE_TEXT and second & _MASKED and end <= len(data) and not self._is_in_fragments:
                try:
                    text = apply_mask(data[start:end], data[start - 4 : start]).decode()
                except UnicodeDecodeError:
                    pass
                else:
                    at = end
                    yield text
                    continue
            if not first & _CONTROL:
                self._is_in_fragments = not first & _FINAL
            self._bytes_to_pass = end - at


def text_frames(texts: list[str]) -> bytes:
    """As a server sends them."""
    pieces: list[bytes] = []
    for data in map(str.encode, texts):
        if (size := len(data)) < 126:
            pieces += b"\x81%c" % size, data
        else:
            pieces += b"\x81\x7e" + size.to_bytes(2) if size < 2**16 else b"\x81\x7f" + size.to_bytes(8), data
    return b"".join(pieces)
