"""JSON-RPC messages, as parsed JSON."""

import json
from typing import Any

from boxd.errors import BOXD_ERROR, BoxdError
from boxd.protocol.mending import mend, parse_strictly

PARSE_ERROR = -32700
INVALID_REQUEST = -32600
METHOD_NOT_FOUND = -32601
INVALID_PARAMS = -32602
MAX_ID_CHARS = 1024
CANCELLED = "notifications/cancelled"

Message = dict[str, Any]
RequestId = str | int | float


def parse(text: str) -> list[Message] | None:
    """The message or batch in `text`: empty if it is other JSON, and None if it is no JSON at all."""
    try:
        value = parse_strictly(text)
    except (ValueError, TypeError):
        try:  # It is five times slower, and takes NaN, deep nesting and half a surrogate pair, as servers' parsers do.
            value = json.loads(text)
        except (ValueError, RecursionError):
            return None
    return _messages_in(value)


def parse_mended(text: str) -> tuple[list[Message] | None, str]:
    """Like `parse`, but what a strict parser would refuse is mended first. Gives the text that was parsed too."""
    try:
        return _messages_in(parse_strictly(text)), text
    except ValueError:
        if not text.lstrip().startswith(("{", "[")):
            return None, text
    mended = mend(text)
    try:
        return _messages_in(parse_strictly(mended)), mended
    except ValueError:
        return None, text


def dump(value: object) -> str:
    """Always valid JSON, though a number such as 1e999 is parsed as infinity."""
    try:
        return json.dumps(value, separators=(",", ":"), allow_nan=False)
    except ValueError:
        return mend(json.dumps(value, separators=(",", ":")))


def has_id(message: Message, key: str = "id") -> bool:
    found = message.get(key)
    return type(found) is int or type(found) is float or (isinstance(found, str) and len(found) <= MAX_ID_CHARS)


def get_object(parent: Message, key: str) -> Message:
    """The object under `key`, or an empty one where there is something else."""
    return found if isinstance(found := parent.get(key), dict) else {}


def request(number: RequestId, method: str, params: Message | None) -> Message:
    return {"jsonrpc": "2.0", "id": number, "method": method} | ({} if params is None else {"params": params})


def notification(method: str, params: Message | None = None) -> Message:
    return {"jsonrpc": "2.0", "method": method} | ({"params": params} if params else {})


def success(number: RequestId, result: object) -> Message:
    return {"jsonrpc": "2.0", "id": number, "result": result}


def refusal(number: RequestId | None, code: int, text: str, data: object = None) -> Message:
    error = {"code": code, "message": text} | ({} if data is None else {"data": data})
    return {"jsonrpc": "2.0", "id": number, "error": error}


def failure(number: RequestId, error: BoxdError) -> Message:
    return refusal(number, BOXD_ERROR, error.message, error.as_json())


def unreadable(messages: list[Message] | None) -> Message:
    """The answer to a frame in which `parse` found no message."""
    return refusal(None, *((PARSE_ERROR, "Parse error") if messages is None else (INVALID_REQUEST, "Invalid Request")))


def _messages_in(value: object) -> list[Message]:
    if isinstance(value, list):
        return value if all(map(_is_message, value)) else []
    return [value] if isinstance(value, dict) and _is_message(value) else []


def _is_message(value: object) -> bool:
    if not isinstance(value, dict) or value.get("jsonrpc") != "2.0":
        return False
    return "method" in value or "result" in value or "error" in value
