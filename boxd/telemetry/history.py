"""The call history, which has one entry for each call of a tool, on whatever route.

The relay runs this code for every call, so it does as little as it can until a batch of entries is written.
"""

import asyncio
import functools
import itertools
import json
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from boxd.model.config import MEGABYTE, Config
from boxd.protocol.mending import TOO_DEEP, mend
from boxd.protocol.trace_context import TraceContext
from boxd.tasks import in_thread
from boxd.telemetry.lines import GAP
from boxd.telemetry.metrics import Metrics
from boxd.telemetry.redactor import Redactor
from boxd.telemetry.rolling import EntryHead, RollingFile
from boxd.telemetry.writer import LogWriter
from boxd.tenants import Tenant

if TYPE_CHECKING:
    from boxd.telemetry.spans import CallSpan, CallTracer

_MAX_CONTENT_CHARS = 16_000
_MAX_TOOL_CHARS = 200
# Handling each call by itself would slow the relay. So an entry waits this long, or until there are this many.
_FLUSH_SEC = 0.5
_FLUSH_ENTRIES = 200


class CallOrigin(NamedTuple):
    """Which server is called, and for whom. `server` is None if no server has the tool."""

    server: str | None
    tenant: Tenant

    @property
    def agent(self) -> str | None:
        return self.tenant.name if self.tenant.kind == "agent" else None


@dataclass(slots=True)
class Call:
    """A call that has begun. `History.begin` makes one, and `History.end` must take it back."""

    origin: CallOrigin
    tool: str
    # As JSON, if the config has the contents of calls kept. Their secrets may not be known until the process starts.
    unmasked_arguments: str
    # By `time.monotonic`.
    began: float
    # None unless calls are traced.
    span: "CallSpan | None"


@dataclass(slots=True)
class _EndedCall:
    """A call that has ended, and is not in the file or the metrics yet."""

    call: Call
    seconds: float
    # `ok`, `error`, `input_required`, `cancelled`, `disabled` or a code of boxd's. None of these needs escaping.
    outcome: str
    # Its arguments and its result, as further members of a JSON object. Empty if those are not kept.
    contents: str


class _CallHead(EntryHead, kw_only=True, gc=False):
    """The keys that every entry of the history has, and the token of a call that was for no agent."""

    OWNER_MARKS = (b'"agent": "', b'"token": "')

    server: str | None
    tool: str
    duration_ms: float
    outcome: str
    token: str | None = None

    def owner(self) -> str | None:
        return self.agent or self.token


class History:
    """Records each call in the call history, in the metrics and as a span. It also reads the history."""

    def __init__(self, stem: Path, config: Callable[[], Config], metrics: Metrics, tracer: "CallTracer | None") -> None:
        self.writer = LogWriter("the call history", lambda _, lines: self._file().append(lines))
        self._stem = stem
        self._config = config
        self._metrics = metrics
        self._loop_holds = metrics.loop_holds
        self._tracer = tracer
        self._unwritten: list[_EndedCall] = []
        self._flush_timer: asyncio.TimerHandle | None = None

    def begin(
        self, origin: CallOrigin, tool: object, arguments: object, context: TraceContext, began: float | None = None
    ) -> Call:
        """Note the start of a call. `began` is when the caller started to wait, if that was earlier than now."""
        arguments_json = _bounded_json(arguments) if self._config().history.contents else "null"
        # Anything else than text may be megabytes of the caller's data.
        name = tool[:_MAX_TOOL_CHARS] if isinstance(tool, str) else ""
        began = began or time.monotonic()
        self._loop_holds.running += 1
        self._loop_holds.wake()
        span = self._tracer.begin(name, context, began) if self._tracer else None
        return Call(origin, name, arguments_json, began, span)

    def end(
        self, call: Call, redactor: Redactor, outcome: str, result: object = None, rpc_code: int | None = None
    ) -> None:
        """Record a call. `redactor` masks the secrets in its arguments and its result, if those are kept.

        `rpc_code` is that of the JSON-RPC error with which the server has answered, if it has.
        """
        self._loop_holds.running -= 1
        if call.span:
            call.span.end(call.origin.server, call.origin.agent, outcome, rpc_code)

        contents = ""
        if self._config().history.contents:
            arguments_json = _masked_json(call.unmasked_arguments, redactor)
            result_json = _masked_json(_bounded_json(result), redactor)
            contents = f', "arguments": {arguments_json}, "result": {result_json}'
        self._unwritten.append(_EndedCall(call, time.monotonic() - call.began, outcome, contents))

        # An entry with contents can be large, so it waits only in the writer's queue, which counts bytes.
        if contents or len(self._unwritten) >= _FLUSH_ENTRIES:
            self.flush()
        elif self._flush_timer is None:
            self._flush_timer = asyncio.get_running_loop().call_later(_FLUSH_SEC, self.flush)

    def flush(self) -> None:
        """Give the calls that have ended to the metrics and to the writer."""
        if self._flush_timer:
            self._flush_timer.cancel()
            self._flush_timer = None
        ended_calls = self._unwritten
        self._unwritten = []

        durations: defaultdict[tuple[CallOrigin, str], list[float]] = defaultdict(list)
        for each in ended_calls:
            durations[each.call.origin, each.outcome].append(each.seconds)
        for (origin, outcome), seconds in durations.items():
            self._metrics.count_calls(origin.server, origin.agent, origin.tenant, outcome, seconds)

        for tenant, run in itertools.groupby(ended_calls, key=attrgetter("call.origin.tenant")):
            self.writer.add("calls", _json_lines(run).encode(), tenant)

    async def read(self, count: int, server: str | None = None, agent: str | None = None) -> list[bytes]:
        """Read the last `count` entries as JSON, oldest first. `server` and `agent` choose among them."""
        self.flush()
        await self.writer.flush()
        return await in_thread(self._read, count, server, agent)

    async def close(self) -> None:
        """Write the last entries, and send the last spans."""
        self.flush()
        await self.writer.close()
        if self._tracer:
            await in_thread(self._tracer.close)

    def _read(self, count: int, server: str | None, agent: str | None) -> list[bytes]:
        entries = self._file().newest_first()
        lines = (line for head, line in entries if server in (None, head.server) and agent in (None, head.agent))
        return list(itertools.islice(lines, count))[::-1]

    def _file(self) -> RollingFile[_CallHead]:
        return RollingFile(self._stem, self._config().history.max_mb * MEGABYTE, _CallHead)


def _json_lines(ended_calls: Iterable[_EndedCall]) -> str:
    """Write the entries by hand, since `json.dumps` of each would be a fifth of the relay's work."""
    monotonic_to_unix = time.time() - time.monotonic()
    lines = []
    for each in ended_calls:
        call = each.call
        lines.append(
            f'{{"time": {call.began + monotonic_to_unix:.3f}, {_names_as_json_members(call.origin, call.tool)}, '
            f'"duration_ms": {each.seconds * 1000:.1f}, "outcome": "{each.outcome}"{each.contents}}}\n'
        )
    return "".join(lines)


@functools.lru_cache(256)
def _names_as_json_members(origin: CallOrigin, tool: str) -> str:
    names = {"server": origin.server, "tool": tool, "agent": origin.agent}
    if origin.tenant.kind == "token":
        names["token"] = origin.tenant.name
    return json.dumps(names).removeprefix("{").removesuffix("}")


def _bounded_json(value: object) -> str:
    """A value as JSON. Of a long one, enough is kept to fill an entry once it is masked."""
    try:
        # A large part of a message is not parsed, and describes itself.
        text = json.dumps(value, default=repr)
    except RecursionError:
        return TOO_DEEP
    return text if len(text) <= 2 * _MAX_CONTENT_CHARS else text[: 2 * _MAX_CONTENT_CHARS] + GAP


def _masked_json(text: str, redactor: Redactor) -> str:
    """The JSON with its secrets masked. If that is too long or is broken, it is kept as a JSON string."""
    is_cut = text.endswith(GAP)
    text = redactor.redact_without_cutting(text).partition(GAP)[0] if is_cut else redactor.mask(text)
    if is_cut or len(text) > _MAX_CONTENT_CHARS:
        return json.dumps(text[:_MAX_CONTENT_CHARS] + " [cut]")
    try:
        return json.dumps(json.loads(mend(text)))
    except ValueError:
        # Masking has broken the JSON, as when the secret was a number.
        return json.dumps(text)
