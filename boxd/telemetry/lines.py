"""Cuts a program's output into lines of text, in bounded memory."""

import asyncio
from collections.abc import AsyncIterable, Callable

# Stands where output was dropped before it was masked. A piece of a secret may lie on either side of it.
GAP = "[output left out]"
# How much is kept of each end of a long line. The log drops as much as the longest `env` value on each side of a gap,
# so this is more than any such value.
KEPT_BYTES = 256 * 1024
_MAX_LINES_AT_ONCE = 100
_LAST_WORDS_BYTES = 2000


class OutputLines:
    """Splits a stream of bytes into lines. LF, CRLF and CR each end one, and `GAP` replaces a long one's middle."""

    def __init__(self) -> None:
        # The line that has not ended yet: its first bytes, its last bytes, and whether any were dropped in between.
        self._start = b""
        self._end = bytearray()
        self._has_gap = False
        self._follows_cr = False

    def feed(self, data: bytes) -> list[str]:
        """Take in more of the stream, and give the lines that it completes."""
        if self._follows_cr:
            # A CRLF can be split between two reads, and its CR has ended the line already.
            data = data.removeprefix(b"\n")
        self._follows_cr = data.endswith(b"\r")

        pieces = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n").split(b"\n")
        self._extend_line(pieces[0])
        if len(pieces) == 1:
            return []

        lines = [self._end_line()]
        lines += [whole.decode(errors="replace") for whole in pieces[1:-1]]
        self._extend_line(pieces[-1])
        return lines

    def finish(self) -> list[str]:
        """Give the last line, if the stream has ended in the middle of one."""
        return [self._end_line()] if self._start else []

    def _extend_line(self, data: bytes) -> None:
        room_at_the_start = KEPT_BYTES - len(self._start)
        self._start += data[:room_at_the_start]
        self._end += data[room_at_the_start:]
        if len(self._end) > KEPT_BYTES:
            del self._end[:-KEPT_BYTES]
            self._has_gap = True

    def _end_line(self) -> str:
        middle = GAP.encode() if self._has_gap else b""
        line = self._start + middle + self._end

        self._start = b""
        self._end.clear()
        self._has_gap = False
        return line.decode(errors="replace")


async def report_lines(output: AsyncIterable[bytes], report: Callable[[str], None]) -> None:
    """Call `report` with each line of the output until it ends. Of very many lines in one read, only the last count."""
    lines = OutputLines()
    async for chunk in output:
        for line in lines.feed(chunk)[-_MAX_LINES_AT_ONCE:]:
            report(line)
        # During a flood the next read never waits, which would keep the servers' traffic waiting.
        await asyncio.sleep(0)

    for line in lines.finish():
        report(line)


async def last_words(output: AsyncIterable[bytes]) -> str:
    """Read the output until it ends, and give its last part, which usually says why a program failed."""
    text = b""
    async for chunk in output:
        text += chunk
        if len(text) > _LAST_WORDS_BYTES:
            text = GAP.encode() + text[-_LAST_WORDS_BYTES:]
    return text.decode(errors="replace").strip()
