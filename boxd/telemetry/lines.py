"""Cuts a program's output into lines of text, in bounded memory."""

import asyncio
from collections.abc import AsyncIterable, Callable

Report = Callable[[str], None]

# Stands where output was dropped before it was masked. A piece of a secret may lie on either side of it.
GAP = "[output left out]"
# How much is kept of each end of a long line. It is more than any `env` value, since the log drops that much more.
KEPT_BYTES = 256 * 1024
_MAX_LINES_AT_ONCE = 100
_LAST_WORDS_BYTES = 2000


class OutputLines:
    """The lines in a stream of bytes. LF, CRLF and CR each end one, and `GAP` replaces the middle of a long one."""

    def __init__(self) -> None:
        self._start = b""
        self._end = bytearray()
        self._has_gap = False
        self._follows_cr = False

    def feed(self, data: bytes) -> list[str]:
        """The lines that `data` completes."""
        if self._follows_cr:
            data = data.removeprefix(b"\n")
        self._follows_cr = data.endswith(b"\r")
        first, *others = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n").split(b"\n")
        self._add(first)
        if not others:
            return []
        lines = [self._take(), *(line.decode(errors="replace") for line in others[:-1])]
        self._add(others[-1])
        return lines

    def finish(self) -> list[str]:
        """The last line, if nothing ended it."""
        return [self._take()] if self._start else []

    def _add(self, data: bytes) -> None:
        room = KEPT_BYTES - len(self._start)
        self._start += data[:room]
        self._end += data[room:]
        if len(self._end) > KEPT_BYTES:
            del self._end[:-KEPT_BYTES]
            self._has_gap = True

    def _take(self) -> str:
        middle = GAP.encode() if self._has_gap else b""
        line = self._start + middle + self._end
        self._start = b""
        self._end.clear()
        self._has_gap = False
        return line.decode(errors="replace")


async def report_lines(output: AsyncIterable[bytes], report: Report) -> None:
    lines = OutputLines()
    async for chunk in output:
        for line in lines.feed(chunk)[-_MAX_LINES_AT_ONCE:]:
            report(line)
        await asyncio.sleep(0)  # A flood must not keep the servers' traffic waiting.
    for line in lines.finish():
        report(line)


async def last_words(output: AsyncIterable[bytes]) -> str:
    text = b""
    async for chunk in output:
        text += chunk
        if len(text) > _LAST_WORDS_BYTES:
            text = GAP.encode() + text[-_LAST_WORDS_BYTES:]
    return text.decode(errors="replace").strip()
