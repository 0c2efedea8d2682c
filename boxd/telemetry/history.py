"""The calls of tools, on every route."""

import asyncio
import contextlib
import functools
import json
import logging
import time
from collections.abc import Callable
from pathlib import Path

from boxd.model.config import MEGABYTE, Config
from boxd.protocol.mending import TOO_DEEP, mend
from boxd.telemetry.redactor import Redactor
from boxd.telemetry.rolling import LogEntry, RollingFile

logger = logging.getLogger("boxd")

_MAX_CONTENT_CHARS = 16_000
_MAX_TOOL_CHARS = 200
# A write for each call would slow the relay.
_FLUSH_SEC, _FLUSH_ENTRIES = 0.5, 200


# The tool's name, its arguments if those are kept, and when it began.
Call = tuple[str, object, float]
# The server, the agent, the call, when it ended, its outcome, and its contents as more members of a JSON object.
_Ended = tuple[str | None, str | None, Call, float, str, str]


class History:
    def __init__(self, stem: Path, config: Callable[[], Config]) -> None:
        self._stem = stem
        self._config = config
        self._unwritten: list[_Ended] = []
        self._timer: asyncio.TimerHandle | None = None

    def begin(self, tool: object, arguments: object, began: float | None = None) -> Call:
        """`began` is when the caller started to wait, if that was earlier."""
        kept = arguments if self._config().history.contents else None
        return str(tool)[:_MAX_TOOL_CHARS], kept, began or time.monotonic()

    def end(
        self, server: str | None, agent: str | None, redactor: Redactor, call: Call, outcome: str, result: object
    ) -> None:
        contents = ""
        if self._config().history.contents:
            contents = f', "arguments": {_kept(call[1], redactor)}, "result": {_kept(result, redactor)}'
        self._unwritten.append((server, agent, call, time.monotonic(), outcome, contents))
        if len(self._unwritten) >= _FLUSH_ENTRIES or contents:
            self.flush()
        elif not self._timer:
            self._timer = asyncio.get_running_loop().call_later(_FLUSH_SEC, self.flush)

    def flush(self) -> None:
        if self._timer:
            self._timer.cancel()
        ended, self._unwritten, self._timer = self._unwritten, [], None
        epoch = time.time() - time.monotonic()
        # json.dumps of each entry would be a fifth of the relay's work.
        lines = [
            f'{{"time": {epoch + began:.3f}, {_names(server, tool, agent)}, '
            f'"duration_ms": {(over - began) * 1000:.1f}, "outcome": "{outcome}"{contents}}}\n'
            for server, agent, (tool, _, began), over, outcome, contents in ended
        ]
        try:
            if lines:
                self._file().append_lines("".join(lines).encode())
        except OSError as error:
            logger.warning("Cannot write the call history: %s", error.strerror)

    def tail(self, count: int, **wanted: str | None) -> list[LogEntry]:
        self.flush()
        return self._file().tail(count, {key: value for key, value in wanted.items() if value is not None})

    def _file(self) -> RollingFile:
        return RollingFile(self._stem, self._config().history.max_mb * MEGABYTE // 2)


@functools.lru_cache(256)
def _names(server: str | None, tool: str, agent: str | None) -> str:
    return json.dumps({"server": server, "tool": tool, "agent": agent})[1:-1]


def _kept(value: object, redactor: Redactor) -> str:
    """As JSON. A value that is too long, or that masking breaks, is kept as the start of its JSON."""
    try:
        text = redactor.mask(json.dumps(value))
    except RecursionError:
        return TOO_DEEP
    with contextlib.suppress(ValueError):
        if len(text) <= _MAX_CONTENT_CHARS:
            return json.dumps(json.loads(mend(text)))
    return json.dumps(text[:_MAX_CONTENT_CHARS] + " [cut]" * (len(text) > _MAX_CONTENT_CHARS))
