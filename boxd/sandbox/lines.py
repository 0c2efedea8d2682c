"""Cuts a program's output into lines of text, in bounded memory."""

import asyncio
from collections.abc import AsyncIterable

from boxd.sandbox import Report

# Longer than any `env` value, so that a value is still whole when the log masks it.
MAX_LINE_BYTES = 256 * 1024
_MAX_LINES_AT_ONCE = 100


class OutputLines:
    """The end of a line that is too long is dropped."""

    def __init__(self) -> None:
        self._partial = b""

    def feed(self, data: bytes) -> list[str]:
        if len(self._partial) >= MAX_LINE_BYTES and b"\n" not in data:
            return []
        first, *others = data.split(b"\n")
        *lines, self._partial = (self._partial + first)[:MAX_LINE_BYTES], *others
        return [line.decode(errors="replace") for line in lines]

    def finish(self) -> list[str]:
        return self.feed(b"\n") if self._partial else []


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
        text = (text + chunk)[-2000:]
    return text.decode(errors="replace").strip()
