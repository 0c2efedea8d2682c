"""Cuts a process's stdout into lines, in bounded memory."""

from typing import NamedTuple

from boxd.protocol.long_text import MAX_SHORT_BYTES, LongText
from boxd.protocol.text_reader import LongReader

# How much of each end of a long line is kept, in case it turns out to be no message.
_END_BYTES = 16 * 1024


class StrayLine(NamedTuple):
    """The two ends of a long line that has no message."""

    start: str
    end: str


class StdoutLines:
    """Takes stdout in pieces that may be cut anywhere, and returns whole lines. A long one is read as it comes."""

    def __init__(self, max_line_bytes: int, *, for_a_client: bool = True) -> None:
        """See `LongReader` for `for_a_client`."""
        # Set once a line has been too long. Neither that line nor any later one is returned.
        self.overflowed = False
        # About how much memory the unfinished line takes.
        self.held_bytes = 0
        self._max_line_bytes = max_line_bytes
        self._max_short_bytes = min(max_line_bytes, MAX_SHORT_BYTES)
        self._for_a_client = for_a_client
        self._start = b""
        self._end = b""
        self._long: LongReader | None = None

    def feed(self, data: bytes) -> list[bytes | LongText | StrayLine]:
        """Return the lines that this piece completes, without their line feeds. An empty piece ends the stream."""
        if self.overflowed:
            return []
        if not data and self._start:
            data = b"\n"

        lines: list[bytes | LongText | StrayLine] = []
        ended = data.split(b"\n")
        rest = ended.pop()
        for stretch in ended:
            if not self._start and len(stretch) <= self._max_short_bytes:
                lines.append(stretch)
                continue
            self._extend(stretch)
            if self.overflowed:
                return lines
            lines.append(self._finish())
        if rest:
            self._extend(rest)
        return lines

    def _extend(self, data: bytes) -> None:
        size = self._long.size if self._long else len(self._start)
        if size + len(data) > self._max_line_bytes:
            self.overflowed = True
            self._forget()
            return

        if self._long is None:
            self._start += data
            self.held_bytes = len(self._start)
            if len(self._start) <= MAX_SHORT_BYTES:
                return
            self._long = LongReader(for_a_client=self._for_a_client)
            data = self._start
            self._start = data[:_END_BYTES]
        self._long.feed(data)
        self._end = (self._end + data[-_END_BYTES:])[-_END_BYTES:]
        self.held_bytes = self._long.held_bytes

    def _finish(self) -> bytes | LongText | StrayLine:
        start = self._start
        end = self._end
        text = self._long.finish() if self._long else None
        self._forget()
        if text is None:
            return start

        if end.endswith(b"\r"):
            text.size -= 1
        if text.messages or (text.excess and b'"jsonrpc"' in start + end):
            return text
        return StrayLine(start.decode(errors="replace"), end.decode(errors="replace").removesuffix("\r"))

    def _forget(self) -> None:
        self.held_bytes = 0
        self._start = b""
        self._end = b""
        self._long = None
