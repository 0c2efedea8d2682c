"""Reads the JSON-RPC message that a client posts, and refuses a request that MCP's rules for HTTP do not allow."""

from dataclasses import dataclass
from http import HTTPStatus

from mcp.types import JSONRPCMessage, JSONRPCNotification, JSONRPCRequest, jsonrpc_message_adapter
from pydantic_core import from_json
from starlette.requests import Request
from starlette.responses import Response

from boxd.api.bodies import McpBody
from boxd.protocol.messages import INVALID_REQUEST, PARSE_ERROR, RequestId, Text, dump, error_reply, has_id, is_request


@dataclass(frozen=True)
class Post:
    """The one message in the body of a POST."""

    # As the client wrote it.
    text: Text
    message: JSONRPCMessage
    request: Request


class HttpRefusalError(Exception):
    """A request that is refused before any server sees it. The client gets an HTTP status and a JSON-RPC error."""

    def __init__(
        self,
        status: int,
        text: str,
        *,
        code: int = INVALID_REQUEST,
        request_id: RequestId | None = None,
        data: object = None,
    ) -> None:
        super().__init__(text)
        self.response = Response(dump(error_reply(request_id, code, text, data)), status, media_type="application/json")


def read_post(request: Request, body: McpBody) -> Post:
    """Return the message in a POST.

    Raises HttpRefusalError unless the body is one valid message, and the client can take either kind of answer.
    """
    if not (_accepts(request, "application/json") and _accepts(request, "text/event-stream")):
        raise HttpRefusalError(HTTPStatus.NOT_ACCEPTABLE, "Accept both application/json and text/event-stream.")
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise HttpRefusalError(HTTPStatus.UNSUPPORTED_MEDIA_TYPE, "Send the Content-Type application/json.")
    try:
        text = body.decode() if isinstance(body, bytes) else body
        value = _value_in(body)
    except ValueError:
        raise HttpRefusalError(HTTPStatus.BAD_REQUEST, "Parse error", code=PARSE_ERROR) from None
    try:
        return Post(text, _as_message(value), request)
    except ValueError:
        raise HttpRefusalError(
            HTTPStatus.BAD_REQUEST,
            "The body must be a single JSON-RPC message.",
            request_id=value["id"] if isinstance(value, dict) and is_request(value) else None,
        ) from None


def require_event_stream(request: Request) -> None:
    """Raises HttpRefusalError unless the client can take a stream of events."""
    if not _accepts(request, "text/event-stream"):
        raise HttpRefusalError(HTTPStatus.NOT_ACCEPTABLE, "Accept text/event-stream.")


def _accepts(request: Request, media_type: str) -> bool:
    """Whether the Accept header names this type, or has a wildcard that covers it."""
    family = media_type.partition("/")[0]
    for entry in request.headers.get("accept", "").split(","):
        if entry.partition(";")[0].strip().lower() in (media_type, f"{family}/*", "*/*"):
            return True
    return False


def _value_in(body: McpBody) -> object:
    """Raises ValueError if the body is no JSON."""
    if isinstance(body, bytes):
        return from_json(body)
    if body.messages is None:
        raise ValueError("The body is no JSON.")
    return body.messages[0] if body.messages and not body.is_batch else None


def _as_message(value: object) -> JSONRPCMessage:
    if not isinstance(value, dict) or "method" not in value:
        return jsonrpc_message_adapter.validate_python(value)
    # The adapter would take a request with a bad id for a notification, and the client would wait for ever.
    if "id" not in value:
        return JSONRPCNotification.model_validate(value)
    if not has_id(value):
        raise ValueError("The id is neither a number nor a short string.")
    return JSONRPCRequest.model_validate(value)
