"""Reads the calls that `boxd call` is to make, from its arguments or from stdin."""

import asyncio
import itertools
import sys
import threading
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

from boxd.cli import output
from boxd.errors import InvalidRequestError
from boxd.model.raw import read_json

_STDIN = 0
_MAX_LINE_MB = 64
_MAX_LINE_BYTES = _MAX_LINE_MB * 1024 * 1024


@dataclass(frozen=True)
class TypedCall:
    """One call of a tool, as the user wrote it."""

    tool: str
    arguments: dict[str, Any]


def calls_in_words(words: list[str]) -> list[TypedCall]:
    """Read `TOOL JSON TOOL JSON ...`. Only the last tool may lack its JSON, so that a slip never becomes a call."""
    if "-" in words:
        raise InvalidRequestError("A - reads the calls from stdin, so it must stand alone.", "Give them all one way.")
    pairs = itertools.zip_longest(words[::2], words[1::2], fillvalue="{}")
    return [_parse_call(tool, arguments.encode(errors="replace")) for tool, arguments in pairs]


async def calls_on_stdin(prompt: str | None) -> AsyncIterator[TypedCall]:
    """Yield the call on each line of stdin, which is read only once the call before it is over.

    With a `prompt` a person is typing, so a mistake is shown and the next line is read.
    """
    # The file is never closed, since a thread may still be waiting in it when the command ends.
    stdin = open(_STDIN, "rb", closefd=False)  # noqa: SIM115
    loop = asyncio.get_running_loop()
    lines: asyncio.Queue[bytes | OSError] = asyncio.Queue()

    def read_a_line() -> None:
        try:
            loop.call_soon_threadsafe(lines.put_nowait, stdin.readline(_MAX_LINE_BYTES + 1))
        except OSError as error:
            loop.call_soon_threadsafe(lines.put_nowait, error)

    while True:
        if prompt:
            print(prompt, end="", file=sys.stderr, flush=True)
        # asyncio would wait for a thread of its own before Ctrl-C could end the command.
        threading.Thread(target=read_a_line, daemon=True).start()
        line = await lines.get()
        if isinstance(line, OSError):
            raise InvalidRequestError(f"Cannot read stdin: {line.strerror}.", "Give the calls as arguments instead.")
        if not line:
            return
        try:
            call = _call_in_line(line)
        except InvalidRequestError as error:
            if not prompt:
                raise
            output.failure(error.message, error.hint)
        else:
            if call:
                yield call


def _call_in_line(line: bytes) -> TypedCall | None:
    """Read `TOOL [JSON]`. The result is None for a line that is blank or a comment."""
    if len(line) > _MAX_LINE_BYTES:
        raise InvalidRequestError(f"A line of stdin has more than {_MAX_LINE_MB} MB.", "Send less at a time.")
    words = line.removeprefix(b"\xef\xbb\xbf").split(maxsplit=1)
    if not words or words[0].startswith(b"#"):
        return None
    return _parse_call(words[0].decode(errors="replace"), words[1] if len(words) > 1 else b"{}")


def _parse_call(tool: str, arguments: bytes) -> TypedCall:
    if tool.lstrip().startswith("{"):
        raise InvalidRequestError("JSON stands where a tool's name should.", "Write each call as TOOL JSON.")
    parsed = read_json(arguments)
    if not isinstance(parsed, dict):
        raise InvalidRequestError("A tool's arguments are a JSON object.", """Write them like '{"name": "value"}'.""")
    return TypedCall(tool, parsed)
