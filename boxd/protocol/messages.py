"""Reads, writes and builds JSON-RPC messages. A message is kept as plain parsed JSON.

In a long frame, a large value that no rule looks at may be a `Bulk` instead. See `boxd.protocol.long_text`.
"""

import json
import secrets
from dataclasses import dataclass
from typing import Any, Self

import msgspec

from boxd.errors import BOXD_ERROR, BoxdError
from boxd.protocol.long_text import MAX_SHORT_BYTES, VALUE_BYTES, Bulk, LongText
from boxd.protocol.mending import mend, parse_strictly
from boxd.protocol.trace_context import TRACE_KEYS, TraceContext

PARSE_ERROR = -32700
INVALID_REQUEST = -32600
METHOD_NOT_FOUND = -32601
INVALID_PARAMS = -32602

CANCELLED = "notifications/cancelled"
PROGRESS = "notifications/progress"

# An id is remembered while its request is open, so a longer one does not count as an id.
MAX_ID_CHARS = 1024

_SHORTEST_MESSAGE_CHARS = len('{"jsonrpc":"2.0","error":0}')
_STRICT_ENCODER = json.JSONEncoder(allow_nan=False, check_circular=False, default=repr)
# What stands for a `Bulk` while the rest of its message is written. It is random, so that no text can pass for it.
_BULK_MARK = secrets.token_hex(16)
_WRITTEN_BULK_MARK = f'"{_BULK_MARK}"'.encode()
# JSON allows these in a string, but some readers of lines take them for the end of one.
_ESCAPES_OF_LINE_BREAKS = {each.encode(): json.dumps(each)[1:-1].encode() for each in "\x85\u2028\u2029"}

Message = dict[str, Any]
RequestId = str | int | float
# The text of a frame, and the same as a line for a server's stdin.
Text = str | LongText
Line = bytes | LongText


@dataclass(slots=True)
class Frame:
    """One message or one batch, both as text and parsed, so that nobody who is given it has to parse it again."""

    text: Text
    messages: list[Message]

    @classmethod
    def from_message(cls, message: Message) -> Self:
        return cls(write(message), [message])

    @property
    def is_batch(self) -> bool:
        return self.text.lstrip().startswith("[") if isinstance(self.text, str) else self.text.is_batch

    def with_messages(self, messages: list[Message]) -> "Frame":
        """Return a frame whose text is written anew from these messages. A batch stays a batch."""
        return Frame(write(messages if self.is_batch else messages[0]), messages)


def parse(text: Text) -> list[Message] | None:
    """Return the messages in the text of a frame. The list is empty for other JSON, and None means no JSON at all."""
    if not isinstance(text, str):
        # What could be read of a text with an excess is not all of it, and must not be written anew.
        return [] if text.excess else text.messages
    try:
        value = parse_strictly(text)
    except (ValueError, TypeError):
        # Servers' parsers take NaN, deep nesting and half a surrogate pair. So does this one, at a fifth of the speed.
        try:
            value = json.loads(text)
        except (ValueError, RecursionError):
            return None
    return messages_in(value)


def parse_mended(text: str) -> Frame | None:
    """Parse the text of a frame, after mending whatever a strict parser would refuse. None means it has no message.

    If there was nothing to mend, the frame's text is the very object that was given.
    """
    try:
        value = parse_strictly(text)
    except ValueError:
        if len(text) < _SHORTEST_MESSAGE_CHARS or not text.lstrip().startswith(("{", "[")):
            return None
        text = mend(text)
        try:
            value = parse_strictly(text)
        except ValueError:
            return None

    messages = messages_in(value)
    return Frame(text, messages) if messages else None


def dump(value: object) -> str:
    """Write a value as compact JSON that is always valid. What may have a `Bulk` in it needs `write`."""
    try:
        return json.dumps(value, separators=(",", ":"), allow_nan=False)
    except ValueError:
        # Even valid input can lead here, since a number such as 1e999 is parsed as infinity.
        return mend(json.dumps(value, separators=(",", ":")))


def dump_for_a_log(value: object) -> str:
    """Write a value as compact JSON, with a note in the place of each `Bulk`."""
    return json.dumps(value, separators=(",", ":"), default=repr)


def write(value: Message | list[Message]) -> Text:
    """Write a message or a batch for its receiver. The text of a `Bulk` is neither read nor copied."""
    bulks: list[Bulk] = []

    def mark(bulk: object) -> str:
        if not isinstance(bulk, Bulk):
            raise TypeError(f"A {type(bulk).__name__} is no JSON value.")
        bulks.append(bulk)
        return _BULK_MARK

    try:
        data = msgspec.json.encode(value, enc_hook=mark)
    except UnicodeEncodeError:
        # Half of a surrogate pair has no UTF-8, but it has an escape.
        bulks.clear()
        text = json.dumps(value, separators=(",", ":"), default=mark)
        data = (text if is_plain_json(value) else mend(text)).encode()
    if not data.isascii():
        for line_break, escape in _ESCAPES_OF_LINE_BREAKS.items():
            data = data.replace(line_break, escape)
    if not bulks and len(data) <= MAX_SHORT_BYTES:
        return data.decode()

    pieces = []
    for index, stretch in enumerate(data.split(_WRITTEN_BULK_MARK)):
        if index:
            pieces += bulks[index - 1].pieces
        pieces += [stretch[start : start + MAX_SHORT_BYTES] for start in range(0, len(stretch), MAX_SHORT_BYTES)]
    messages = value if isinstance(value, list) else [value]
    is_batch = isinstance(value, list)
    size = sum(map(len, pieces))
    return LongText(pieces=pieces, size=size, messages=messages, is_batch=is_batch, parsed_bytes=len(data))


def line_of(text: Text) -> Line:
    """Return a frame's text as a line for a server. A long one stays as it is, and gets its line feed when written."""
    if not isinstance(text, str):
        return text
    # In valid JSON a raw line break can only stand between tokens, where a space means the same.
    return text.replace("\n", " ").replace("\r", " ").encode() + b"\n"


def pieces_of(text: Text) -> list[bytes]:
    """Return a frame's text as UTF-8."""
    return [text.encode()] if isinstance(text, str) else text.pieces


def is_plain_json(message: Message | list[Message]) -> bool:
    """Tell whether a message is free of NaN, infinities and nesting that is too deep to write."""
    try:
        # This encoder is ten times as quick, but it writes NaN as null, and refuses some of what counts as plain.
        if b"null" not in msgspec.json.encode(message):
            return True
    except (TypeError, ValueError, RecursionError):
        pass
    try:
        _STRICT_ENCODER.encode(message)
    except (ValueError, RecursionError):
        return False
    return True


def weight_of(text: Text) -> int:
    """Return about how much memory a frame takes once it is parsed."""
    if not isinstance(text, str):
        return text.size + text.parsed_bytes
    return len(text) + VALUE_BYTES * (text.count(",") + text.count("[") + text.count("{"))


def has_id(message: Message, key: str = "id") -> bool:
    """Tell whether the value under `key` can serve as a request's id. A boolean cannot."""
    found = message.get(key)
    return type(found) is int or type(found) is float or (isinstance(found, str) and len(found) <= MAX_ID_CHARS)


def is_request(message: Message) -> bool:
    """Tell whether a message expects a reply."""
    return "method" in message and (type(message.get("id")) is int or has_id(message))


def is_reply(message: Message) -> bool:
    """Tell whether a message is a result or an error that says which request it answers."""
    return "method" not in message and (type(message.get("id")) is int or has_id(message))


def get_object(parent: Message, key: str) -> Message:
    """Return the object under `key`, or an empty one if something else is there."""
    found = parent.get(key)
    return found if isinstance(found, dict) else {}


def without_keys(table: Message, *keys: str) -> Message:
    """Return a shallow copy of an object that lacks those keys."""
    return {key: value for key, value in table.items() if key not in keys}


def with_meta(body: Message, meta: Message) -> Message:
    """Return a copy of some params or of a result, with `meta` as its `_meta`. An empty one is left out."""
    copy = without_keys(body, "_meta")
    if meta:
        copy["_meta"] = meta
    return copy


def set_trace_context(request: Message, context: TraceContext) -> None:
    """Put a trace context in the place of a request's own. A request whose params are no object stays as it is."""
    params = get_object(request, "params")
    params["_meta"] = without_keys(get_object(params, "_meta"), *TRACE_KEYS) | context


def request(request_id: RequestId, method: str, params: Message | None) -> Message:
    message: Message = {"jsonrpc": "2.0", "id": request_id, "method": method}
    if params is not None:
        message["params"] = params
    return message


def notification(method: str, params: Message | None = None) -> Message:
    message: Message = {"jsonrpc": "2.0", "method": method}
    if params:
        message["params"] = params
    return message


def result_reply(request_id: RequestId, result: object) -> Message:
    """Build a reply that has a result."""
    return {"jsonrpc": "2.0", "id": request_id, "result": result}


def error_reply(request_id: RequestId | None, code: int, text: str, data: object = None) -> Message:
    """Build a reply that has an error of JSON-RPC or of MCP."""
    error: Message = {"code": code, "message": text}
    if data is not None:
        error["data"] = data
    return {"jsonrpc": "2.0", "id": request_id, "error": error}


def boxd_error_reply(request_id: RequestId, error: BoxdError) -> Message:
    """Build a reply that has an error of boxd's own."""
    return error_reply(request_id, BOXD_ERROR, error.text_for_clients, error.as_json())


def invalid_request(request_id: RequestId | None) -> Message:
    """Build the reply to a message that is no valid request."""
    return error_reply(request_id, INVALID_REQUEST, "Invalid Request")


def unreadable(messages: list[Message] | None) -> Message:
    """Build the reply to a frame in which `parse` found no message, given what it returned."""
    if messages is None:
        return error_reply(None, PARSE_ERROR, "Parse error")
    return invalid_request(None)


def messages_in(value: object) -> list[Message]:
    """Return the message that some JSON is, or the messages of a batch. Other JSON has none."""
    messages: list[Any] = value if isinstance(value, list) else [value]
    for each in messages:
        if not isinstance(each, dict) or each.get("jsonrpc") != "2.0":
            return []
        if "method" not in each and "result" not in each and "error" not in each:
            return []
    return messages
