"""Makes a span for each call of a tool, by OpenTelemetry's conventions for MCP. It needs the extra `otel`."""

import sys
import threading
import time
from collections.abc import Collection, Mapping

from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter
from opentelemetry.trace import Span, SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from boxd import __version__
from boxd.protocol.trace_context import TraceContext

_METHOD = "tools/call"
_NOT_ERRORS = ("ok", "input_required")
# The event loop competes with the thread that encodes a batch, so that is smaller than the library's 512 spans.
_BATCH_SPANS = 64
_LAST_EXPORT_WAIT_SEC = 3
_NANOSECONDS = 10**9
_PROPAGATOR = TraceContextTextMapPropagator()


class CallSpan:
    """The span of one call. It is never given the call's arguments, its result or the text of an error."""

    def __init__(self, span: Span, caller: TraceContext) -> None:
        self._span = span
        self._caller = caller

    def context_for_server(self) -> TraceContext:
        """The caller's context, with this span as the parent."""
        own: TraceContext = {}
        _PROPAGATOR.inject(own, set_span_in_context(self._span, Context()))
        return own | {key: value for key, value in self._caller.items() if key != "traceparent"}

    def end(self, server: str | None, agent: str | None, outcome: str, rpc_code: int | None) -> None:
        """End the span. `rpc_code` is that of the JSON-RPC error with which the server has answered, if it has."""
        span = self._span
        span.set_attribute("boxd.outcome", outcome)
        if server:
            span.set_attribute("boxd.server", server)
        if agent:
            span.set_attribute("boxd.agent", agent)
        if outcome == "not_found":
            # The name is whatever the caller has made up, and spans are grouped by their names.
            span.update_name(_METHOD)

        if rpc_code is not None:
            span.set_attributes({"error.type": str(rpc_code), "rpc.response.status_code": str(rpc_code)})
        elif outcome not in _NOT_ERRORS:
            span.set_attribute("error.type", "tool_error" if outcome == "error" else outcome)
        if outcome not in _NOT_ERRORS:
            span.set_status(StatusCode.ERROR)
        span.end()


class CallTracer:
    """Begins the spans of calls, and sends them from a thread with a bounded queue.

    Its provider is not made the global one, since libraries would then send addresses and errors that may hold keys.
    """

    def __init__(self, exporters: Collection[str], variables: Mapping[str, str]) -> None:
        defaults = Resource.create({"service.name": "boxd", "service.version": __version__})
        resource = defaults.merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)

        is_sized = "OTEL_BSP_MAX_EXPORT_BATCH_SIZE" in variables or "OTEL_BSP_MAX_QUEUE_SIZE" in variables
        for name in exporters:
            # A personal daemon's stdout is closed once it has started.
            exporter = OTLPSpanExporter() if name == "otlp" else ConsoleSpanExporter(out=sys.stderr)
            processor = BatchSpanProcessor(exporter, max_export_batch_size=None if is_sized else _BATCH_SPANS)
            self._provider.add_span_processor(processor)
        self._tracer = self._provider.get_tracer("boxd", __version__)

    def begin(self, tool: str, caller: TraceContext, began: float) -> CallSpan:
        """Begin the span of a call. `began` is by `time.monotonic`."""
        # Half a surrogate pair cannot be encoded, and would cost the whole batch.
        tool = tool.encode(errors="replace").decode()
        waited_sec = time.monotonic() - began
        span = self._tracer.start_span(
            f"{_METHOD} {tool}",
            _PROPAGATOR.extract(caller, Context()),
            SpanKind.SERVER,
            {"mcp.method.name": _METHOD, "gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": tool},
            start_time=time.time_ns() - int(waited_sec * _NANOSECONDS),
        )
        return CallSpan(span, caller)

    def close(self) -> None:
        """Send the last spans. This blocks, but a collector that does not answer holds it up only briefly."""
        closing = threading.Thread(target=self._provider.shutdown, daemon=True)
        closing.start()
        closing.join(_LAST_EXPORT_WAIT_SEC)
