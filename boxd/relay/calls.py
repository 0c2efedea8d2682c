"""Records calls of tools in the call history, each once, whether or not it reaches a process."""

import asyncio
import contextlib
import time
from collections.abc import Iterator

from boxd.errors import BoxdError
from boxd.protocol.messages import Message, RequestId, get_object, has_id
from boxd.protocol.trace_context import TraceContext
from boxd.supervisor.process import ServerProcess
from boxd.telemetry.history import Call, History
from boxd.telemetry.redactor import Redactor

# The reason that boxd gives a server when it cancels a call for taking too long. It is that call's outcome too.
TIMED_OUT = "tool_timeout"


class CallAttempt:
    """A call on its way to a shared process, which may have to start first.

    If the call fails before it is sent, this records it. Once it is sent, the `Calls` of that process does.
    """

    def __init__(self, history: History, server: str | None, agent: str | None, tool: object) -> None:
        # The caller may correct these two, once it has found out which server has the tool and under which name.
        self.server = server
        self.tool = tool
        self.began = time.monotonic()
        # The caller's trace context. Whoever knows the call's params sets it.
        self.context: TraceContext = {}
        self._history = history
        self._agent = agent
        self._is_accounted_for = False

    def note_sent(self) -> None:
        """Leave the recording to the process's `Calls`."""
        self._is_accounted_for = True

    def end(self, outcome: str) -> None:
        """Record the call with that outcome, unless it has been sent or recorded already."""
        if self._is_accounted_for:
            return
        self._is_accounted_for = True

        # The arguments are not kept, since only a process knows which secrets to mask in them.
        call = self._history.begin(self.tool, None, self.began)
        self._history.end(self.server, self._agent, Redactor(), call, outcome, None)

    @contextlib.contextmanager
    def recorded(self) -> Iterator[None]:
        """Record the call if the block fails, or is cancelled, before the call is sent."""
        try:
            yield
        except BoxdError as error:
            self.end(error.code)
            raise
        except asyncio.CancelledError:
            self.end("cancelled")
            raise


class Calls:
    """The calls that one process has been sent and has not answered. Each is recorded when it ends."""

    def __init__(self, process: ServerProcess) -> None:
        self._history = process.watch.history
        self._server = process.server
        self._progress = process.progress
        self._open: dict[RequestId, Call] = {}
        # For each call that is expected, when its caller began to wait.
        self._began_at: dict[RequestId, float] = {}

    def expect(self, request_id: RequestId, attempt: CallAttempt) -> None:
        """Take over an attempt whose request is about to come, so that the call's time counts from its beginning."""
        attempt.note_sent()
        self._began_at[request_id] = attempt.began

    def note_request(self, request: Message) -> None:
        """Begin a call, if the request is one."""
        if request["method"] == "tools/call":
            self._open[request["id"]] = self._begin(request)

    def note_reply(self, reply: Message, error_code: str | None) -> None:
        """End the call that a reply answers. `error_code` is that of an error that the client gets in its place."""
        call = self._open.pop(reply["id"], None)
        if call is None:
            return
        if error_code:
            self._record(call, error_code)
        else:
            self._record(call, _outcome_of(reply), reply.get("result", reply.get("error")))

    def note_cancellation(self, params: Message) -> None:
        """End the call that a client's cancellation names."""
        outcome = TIMED_OUT if params.get("reason") == TIMED_OUT else "cancelled"
        self.end(params["requestId"], outcome)

    def record_disabled(self, messages: list[Message]) -> None:
        """Record each message as a call of a disabled tool, however its method is spelt."""
        for message in messages:
            self._record(self._begin(message), "disabled")

    def record_turned_away(self, messages: list[Message], outcome: str) -> None:
        """Record the calls among messages that were never sent to the process."""
        for message in messages:
            if message.get("method") == "tools/call":
                self._record(self._begin(message), outcome)

    def end(self, request_id: RequestId, outcome: str) -> None:
        """End a call that has had no reply, if it is open."""
        call = self._open.pop(request_id, None)
        if call is not None:
            self._record(call, outcome)

    def end_all(self, outcome: str) -> None:
        for request_id in list(self._open):
            self.end(request_id, outcome)

    def _begin(self, request: Message) -> Call:
        began_at = None
        if self._began_at and has_id(request):
            began_at = self._began_at.pop(request["id"], None)
        params = get_object(request, "params")
        return self._history.begin(params.get("name"), params.get("arguments"), began_at)

    def _record(self, call: Call, outcome: str, result: object = None) -> None:
        self._history.end(self._server.label, self._server.agent, self._progress.redactor, call, outcome, result)


def _outcome_of(reply: Message) -> str:
    result = get_object(reply, "result")
    if "error" in reply or result.get("isError"):
        return "error"
    return "input_required" if result.get("resultType") == "input_required" else "ok"
