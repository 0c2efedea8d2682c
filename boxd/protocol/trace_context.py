"""Reads and writes a caller's W3C trace context, which MCP carries in a request's `_meta`."""

import re
from collections.abc import Mapping
from typing import Any

import msgspec

# The well-formed ones among `traceparent`, `tracestate` and `baggage`. Each value is fit for an HTTP header.
TraceContext = dict[str, str]

TRACE_KEYS = frozenset({"traceparent", "tracestate", "baggage"})

# W3C's bound for baggage. The other two are shorter.
_MAX_CHARS = 8192
# Neither id may be all zeros. A version after 00 may have more fields, and ff is no version.
_TRACEPARENT = re.compile(
    r"(?!ff)(?!00.{53}.)[0-9a-f]{2}-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}(-[!-~]*)?"
)
_TRACESTATE_MEMBER = re.compile(r"[a-z0-9][a-z0-9_*/@-]{0,255}=[ -<>-~]{1,256}")
_BAGGAGE_MEMBER = re.compile(r"[0-9A-Za-z!#$%&'*+.^_`|~-]+ *=[ !#-\[\]-~]*")
_MAX_TRACESTATE_MEMBERS = 32
_MAX_BAGGAGE_MEMBERS = 180

_Members = dict[str, msgspec.Raw]
_decode_members = msgspec.json.Decoder(_Members).decode


class _Identified(msgspec.Struct):
    """The id of a message, if it has one."""

    id: str | int | float | None = None


def read_context(carrier: Mapping[str, object]) -> TraceContext:
    """Return the trace context in a `_meta` or in HTTP headers, without whatever is malformed."""
    context = {}
    parent = _text(carrier.get("traceparent"))
    if _TRACEPARENT.fullmatch(parent):
        context["traceparent"] = parent
        # A state means nothing without its parent.
        state = _text(carrier.get("tracestate"))
        if _is_list_of(_TRACESTATE_MEMBER, state, _MAX_TRACESTATE_MEMBERS):
            context["tracestate"] = state

    baggage = _text(carrier.get("baggage"))
    if _is_list_of(_BAGGAGE_MEMBER, baggage, _MAX_BAGGAGE_MEMBERS):
        context["baggage"] = baggage
    return context


def context_of(params: object) -> TraceContext:
    """Return the trace context in a request's params."""
    meta = params.get("_meta") if isinstance(params, dict) else None
    if not isinstance(meta, dict) or TRACE_KEYS.isdisjoint(meta):
        return {}
    return read_context(meta)


def combine(own: TraceContext, of_headers: TraceContext) -> TraceContext:
    """Return a message's own context, with what it lacks taken from the headers that it came with."""
    combined = of_headers | own
    if "traceparent" in own and "tracestate" not in own:
        combined.pop("tracestate", None)
    return combined


def with_context(request: bytes, context: TraceContext, *, keeps_own: bool = False) -> bytes:
    """Return the text of a request with that context in its `_meta`. Its arguments are neither parsed nor changed.

    With `keeps_own`, a context that the request has already comes first. Text that is no request, or has no place for a
    `_meta`, is returned as it is.
    """
    try:
        message = _decode_members(request)
        if "method" not in message or "id" not in message:
            return request
        params = _object_in(message, "params")
        meta = _object_in(params, "_meta")
        written = {key: meta.pop(key) for key in TRACE_KEYS if key in meta}
        if keeps_own:
            own = {key: msgspec.json.decode(value) for key, value in written.items() if len(value) <= 2 * _MAX_CHARS}
            context = combine(read_context(own), context)
        return msgspec.json.encode({**message, "params": {**params, "_meta": {**meta, **context}}})
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return request


def with_contexts(frame: bytes, contexts: Mapping[Any, TraceContext]) -> bytes:
    """Like `with_context`, for one request or a batch. `contexts` has the new ones, by their requests' ids."""
    if not frame.lstrip().startswith(b"["):
        (context,) = contexts.values()
        return with_context(frame, context)
    try:
        messages = [bytes(raw) for raw in msgspec.json.decode(frame, type=list[msgspec.Raw])]
        for place, message in enumerate(messages):
            request_id = msgspec.json.decode(message, type=_Identified).id
            if request_id in contexts:
                messages[place] = with_context(message, contexts[request_id])
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return frame
    return b"[%s]" % b",".join(messages)


def _object_in(parent: _Members, key: str) -> _Members:
    value = parent.get(key)
    if value is None or value == msgspec.Raw(b"null"):
        return {}
    return _decode_members(value)


def _text(value: object) -> str:
    return value.strip(" \t") if isinstance(value, str) and len(value) <= _MAX_CHARS else ""


def _is_list_of(member: re.Pattern[str], text: str, most: int) -> bool:
    members = [each.strip(" \t") for each in text.split(",") if each.strip(" \t")]
    return 0 < len(members) <= most and all(map(member.fullmatch, members))
