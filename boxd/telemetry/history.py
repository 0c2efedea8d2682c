"""The call history, which has one entry for each call of a tool, on whatever route.

The relay runs this code for every call, so it does as little as it can until a batch of entries is written.
"""

import asyncio
import functools
import json
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from boxd.model.config import MEGABYTE, Config
from boxd.protocol.mending import TOO_DEEP, mend
from boxd.telemetry.redactor import Redactor
from boxd.telemetry.rolling import LogEntry, RollingFile, bytes_for_each_file

logger = logging.getLogger("boxd")

_MAX_CONTENT_CHARS = 16_000
_MAX_TOOL_CHARS = 200
# A write for each call would slow the relay. So an entry waits this long, or until there are this many.
_FLUSH_SEC = 0.5
_FLUSH_ENTRIES = 200


@dataclass(slots=True)
class Call:
    """A call that has begun. `History.begin` makes one, and `History.end` takes it back."""

    tool: str
    # None unless the config has the contents of calls kept.
    arguments: object
    # By `time.monotonic`.
    began: float


@dataclass(slots=True)
class _EndedCall:
    """A call that has ended, and is not in the file yet."""

    server: str | None
    agent: str | None
    call: Call
    # By `time.monotonic`.
    ended: float
    # `ok`, `error`, `input_required`, `cancelled`, `disabled` or a code of boxd's. None of these needs escaping.
    outcome: str
    # Its arguments and its result, as further members of a JSON object. Empty if those are not kept.
    contents: str


class History:
    """Writes and reads the call history."""

    def __init__(self, stem: Path, config: Callable[[], Config]) -> None:
        self._stem = stem
        self._config = config
        self._unwritten: list[_EndedCall] = []
        self._flush_timer: asyncio.TimerHandle | None = None

    def begin(self, tool: object, arguments: object, began: float | None = None) -> Call:
        """Note the start of a call. `began` is when the caller started to wait, if that was earlier than now."""
        if not self._config().history.contents:
            arguments = None
        return Call(str(tool)[:_MAX_TOOL_CHARS], arguments, began or time.monotonic())

    def end(
        self, server: str | None, agent: str | None, redactor: Redactor, call: Call, outcome: str, result: object
    ) -> None:
        """Record a call. `redactor` masks the secrets in its arguments and its result, if those are kept."""
        contents = ""
        if self._config().history.contents:
            arguments_json = _masked_json(call.arguments, redactor)
            result_json = _masked_json(result, redactor)
            contents = f', "arguments": {arguments_json}, "result": {result_json}'
        self._unwritten.append(_EndedCall(server, agent, call, time.monotonic(), outcome, contents))

        # An entry with contents can be large, so it does not wait in memory.
        if contents or len(self._unwritten) >= _FLUSH_ENTRIES:
            self.flush()
        elif self._flush_timer is None:
            self._flush_timer = asyncio.get_running_loop().call_later(_FLUSH_SEC, self.flush)

    def flush(self) -> None:
        """Write the entries that are waiting. If the disk does not take them, they are lost."""
        if self._flush_timer:
            self._flush_timer.cancel()
            self._flush_timer = None
        if not self._unwritten:
            return

        lines = _json_lines(self._unwritten)
        self._unwritten = []
        try:
            self._file().append_lines(lines.encode())
        except OSError as error:
            logger.warning("Cannot write the call history: %s", error.strerror)

    def tail(self, count: int, **wanted: str | None) -> list[LogEntry]:
        """Read the last `count` entries that have the `wanted` values, oldest first. None stands for any value."""
        self.flush()
        required = {key: value for key, value in wanted.items() if value is not None}
        return self._file().tail(count, required)

    def _file(self) -> RollingFile:
        return RollingFile(self._stem, bytes_for_each_file(self._config().history.max_mb * MEGABYTE))


def _json_lines(ended_calls: list[_EndedCall]) -> str:
    """Write the entries by hand, since `json.dumps` of each would be a fifth of the relay's work."""
    monotonic_to_unix = time.time() - time.monotonic()
    lines = []
    for each in ended_calls:
        call = each.call
        names = _names_as_json_members(each.server, call.tool, each.agent)
        duration_ms = (each.ended - call.began) * 1000
        lines.append(
            f'{{"time": {call.began + monotonic_to_unix:.3f}, {names}, '
            f'"duration_ms": {duration_ms:.1f}, "outcome": "{each.outcome}"{each.contents}}}\n'
        )
    return "".join(lines)


@functools.lru_cache(256)
def _names_as_json_members(server: str | None, tool: str, agent: str | None) -> str:
    names = json.dumps({"server": server, "tool": tool, "agent": agent})
    return names.removeprefix("{").removesuffix("}")


def _masked_json(value: object, redactor: Redactor) -> str:
    """A value as JSON, with its secrets masked. If that is too long or is broken, it is kept as a JSON string."""
    try:
        text = redactor.mask(json.dumps(value))
    except RecursionError:
        return TOO_DEEP

    if len(text) > _MAX_CONTENT_CHARS:
        return json.dumps(text[:_MAX_CONTENT_CHARS] + " [cut]")
    try:
        return json.dumps(json.loads(mend(text)))
    except ValueError:
        # Masking has broken the JSON, as when the secret was a number.
        return json.dumps(text)
