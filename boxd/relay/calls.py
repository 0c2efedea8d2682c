"""Records calls of tools in the call history, each once, whether or not it reaches a process."""

import asyncio
import contextlib
import time
from collections.abc import Iterator

from boxd.errors import BoxdError
from boxd.protocol.messages import Message, RequestId, get_object, has_id
from boxd.protocol.trace_context import TRACE_KEYS, TraceContext, context_of, with_contexts
from boxd.supervisor.process import ServerProcess
from boxd.telemetry.history import Call, CallOrigin, History
from boxd.telemetry.redactor import Redactor
from boxd.tenants import DAEMON, Tenant, current_tenant

# The reason that boxd gives a server when it cancels a call for taking too long. It is that call's outcome too.
TIMED_OUT = "tool_timeout"

_NO_SECRETS = Redactor()
_NO_CONTEXT: TraceContext = {}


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
        self.tenant = _tenant_for(agent)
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
        call = self._history.begin(CallOrigin(self.server, self.tenant), self.tool, None, self.context, self.began)
        self._history.end(call, _NO_SECRETS, outcome)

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
        # The trace contexts that must replace those in the requests that were just noted. See `with_new_contexts`.
        self.new_contexts: dict[RequestId, TraceContext] = {}
        self._history = process.watch.history
        self._origin = CallOrigin(process.server.label, _tenant_for(process.server.agent))
        self._progress = process.progress
        self._open: dict[RequestId, Call] = {}
        self._expected: dict[RequestId, CallAttempt] = {}

    def expect(self, request_id: RequestId, attempt: CallAttempt) -> None:
        """Take over an attempt whose request is about to come, so that the call's time counts from its beginning."""
        attempt.note_sent()
        self._expected[request_id] = attempt

    def note_request(self, request: Message) -> None:
        """Begin a call, if the request is one, and decide on the trace context that the server is to get."""
        request_id = request["id"]
        params = get_object(request, "params")
        context = _NO_CONTEXT
        meta = params.get("_meta")
        if isinstance(meta, dict) and not TRACE_KEYS.isdisjoint(meta):
            context = context_of(params)
            if context != {key: meta[key] for key in TRACE_KEYS if key in meta}:
                self.new_contexts[request_id] = context

        if request["method"] == "tools/call":
            if request_id in self._open:
                self.end(request_id, "cancelled")
            call = self._begin(request, params, context)
            self._open[request_id] = call
            if call.span:
                self.new_contexts[request_id] = call.span.context_for_server()

    def with_new_contexts(self, line: bytes) -> bytes:
        """Return the line whose requests were just noted, with the `new_contexts` in them."""
        contexts = self.new_contexts
        self.new_contexts = {}
        return with_contexts(line.rstrip(), contexts) + b"\n"

    def note_reply(self, reply: Message, error_code: str | None) -> None:
        """End the call that a reply answers. `error_code` is that of an error that the client gets in its place."""
        call = self._open.pop(reply["id"], None)
        if call is None:
            return
        if error_code:
            self._record(call, error_code)
        elif "error" in reply:
            code = get_object(reply, "error").get("code")
            self._record(call, "error", reply["error"], code if type(code) is int else None)
        else:
            self._record(call, _outcome_of(reply), reply.get("result"))

    def note_cancellation(self, params: Message) -> None:
        """End the call that a client's cancellation names."""
        outcome = TIMED_OUT if params.get("reason") == TIMED_OUT else "cancelled"
        self.end(params["requestId"], outcome)

    def record_disabled(self, messages: list[Message]) -> None:
        """Record each message as a call of a disabled tool, however its method is spelt."""
        for message in messages:
            self._record_unsent(message, "disabled")

    def record_turned_away(self, messages: list[Message], outcome: str) -> None:
        """Record the calls among messages that were never sent to the process."""
        for message in messages:
            if message.get("method") == "tools/call":
                self._record_unsent(message, outcome)

    def end(self, request_id: RequestId, outcome: str) -> None:
        """End a call that has had no reply, if it is open."""
        call = self._open.pop(request_id, None)
        if call is not None:
            self._record(call, outcome)

    def end_all(self, outcome: str) -> None:
        for request_id in list(self._open):
            self.end(request_id, outcome)

    def _begin(self, request: Message, params: Message, context: TraceContext) -> Call:
        origin = self._origin
        began = None
        attempt = self._expected.pop(request["id"], None) if self._expected and has_id(request) else None
        if attempt:
            began = attempt.began
            # The clients of a shared process may have different tokens.
            if attempt.tenant != origin.tenant:
                origin = CallOrigin(origin.server, attempt.tenant)
        return self._history.begin(origin, params.get("name"), params.get("arguments"), context, began)

    def _record_unsent(self, message: Message, outcome: str) -> None:
        params = get_object(message, "params")
        self._record(self._begin(message, params, context_of(params)), outcome)

    def _record(self, call: Call, outcome: str, result: object = None, rpc_code: int | None = None) -> None:
        self._history.end(call, self._progress.redactor, outcome, result, rpc_code)


def _tenant_for(agent: str | None) -> Tenant:
    """The tenant of a call for that agent. A call for none is that of the token or the user who is being served."""
    if agent is not None:
        return Tenant("agent", agent)
    tenant = current_tenant.get()
    return DAEMON if tenant.kind == "agent" else tenant


def _outcome_of(reply: Message) -> str:
    result = get_object(reply, "result")
    if result.get("isError"):
        return "error"
    return "input_required" if result.get("resultType") == "input_required" else "ok"
