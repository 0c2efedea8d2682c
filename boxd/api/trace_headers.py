"""Moves the trace context in a request's HTTP headers into its message, in which it travels on to the server."""

from starlette.datastructures import Headers

from boxd.protocol.trace_context import TRACE_KEYS, TraceContext, combine, context_of, read_context, with_context

_HEADER_NAMES = frozenset(key.encode() for key in TRACE_KEYS)


def with_header_context(headers: Headers, body: bytes) -> bytes:
    """Return a posted JSON-RPC request, with the context of its headers added to its `_meta`."""
    context = _header_context(headers)
    return with_context(body, context, keeps_own=True) if context else body


def context_of_call(headers: Headers, call: object) -> TraceContext:
    """Return the context of a call that is posted without JSON-RPC around it."""
    return combine(context_of(call), _header_context(headers))


def _header_context(headers: Headers) -> TraceContext:
    if not any(name in _HEADER_NAMES for name, _ in headers.raw):
        return {}
    # A list may be spread over several headers. Two parents that are joined so are malformed, as they should be.
    return read_context({key: ",".join(headers.getlist(key)) for key in TRACE_KEYS})
