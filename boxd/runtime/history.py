"""The calls of tools, on every route."""

import asyncio
import contextlib
import json
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from boxd.runtime.logs import Cleaner
from boxd.runtime.rolling import Entry, RollingFile
from boxd.spec.config import MEGABYTE, Config

logger = logging.getLogger("boxd")

_MAX_CONTENT_CHARS = 16_000
_MAX_TOOL_CHARS = 200
# A write for each call would slow the relay.
_FLUSH_SEC, _FLUSH_ENTRIES = 0.5, 200


@dataclass(slots=True)
class Call:
    tool: str
    arguments: object
    began: float = field(default_factory=time.monotonic)


class History:
    def __init__(self, stem: Path, config: Callable[[], Config]) -> None:
        self._stem = stem
        self._config = config
        self._unwritten: list[Entry] = []
        self._timer: asyncio.TimerHandle | None = None

    def begin(self, tool: object, arguments: object) -> Call:
        return Call(str(tool)[:_MAX_TOOL_CHARS], arguments if self._config().history.contents else None)

    def end(
        self, server: str | None, agent: str | None, clean: Cleaner, call: Call, outcome: str, result: object
    ) -> None:
        seconds = time.monotonic() - call.began
        entry: Entry = {
            "time": round(time.time() - seconds, 3),
            "server": server,
            "tool": call.tool,
            "agent": agent,
            "duration_ms": round(seconds * 1000, 1),
            "outcome": outcome,
        }
        if self._config().history.contents:
            entry |= {"arguments": _kept(call.arguments, clean), "result": _kept(result, clean)}
        self._unwritten.append(entry)
        if len(self._unwritten) >= _FLUSH_ENTRIES or "result" in entry:
            self.flush()
        elif not self._timer:
            self._timer = asyncio.get_running_loop().call_later(_FLUSH_SEC, self.flush)

    def flush(self) -> None:
        if self._timer:
            self._timer.cancel()
        entries, self._unwritten, self._timer = self._unwritten, [], None
        try:
            if entries:
                self._file().append(entries)
        except OSError as error:
            logger.warning("Cannot write the call history: %s", error.strerror)

    def tail(self, count: int, **wanted: str | None) -> list[Entry]:
        self.flush()
        return self._file().tail(count, {key: value for key, value in wanted.items() if value is not None})

    def _file(self) -> RollingFile:
        return RollingFile(self._stem, self._config().history.max_mb * MEGABYTE // 2)


def _kept(value: object, clean: Cleaner) -> object:
    """A value that is too long, or that masking breaks, is kept as the start of its JSON."""
    text = clean.mask(json.dumps(value))
    with contextlib.suppress(ValueError):
        if len(text) <= _MAX_CONTENT_CHARS:
            return json.loads(text, parse_constant=str)
    return text[:_MAX_CONTENT_CHARS] + " [cut]" * (len(text) > _MAX_CONTENT_CHARS)
