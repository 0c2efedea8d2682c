"""Applies the limits that depend on which message is posted over Streamable HTTP."""

from http import HTTPStatus

from starlette.requests import Request
from starlette.responses import Response

from boxd.api.bodies import McpBody
from boxd.api.call_rates import may_be_a_call
from boxd.api.replies import error_response
from boxd.api.served_requests import current_request
from boxd.api.services import services_of
from boxd.api.streamable.posts import HttpRefusalError, read_post
from boxd.errors import BoxdError, RateLimitedError
from boxd.protocol.messages import Message, boxd_error_reply, dump, is_request, parse, write
from boxd.protocol.tool_filters import called_tool
from boxd.registry.agents import Caller


def refusal_of(request: Request, body: McpBody, caller: Caller, server: str | None) -> Response | None:
    """Return the response that refuses a request, or None if it may go on. A call is counted for its agent's rate."""
    served = current_request()
    lack_of_room = served.refusal if served and request.method == "POST" else None
    if not lack_of_room and not _is_metered(request, caller):
        return None
    try:
        message = _posted_message(request, body)
    except HttpRefusalError as refusal:
        return refusal.response

    if lack_of_room and (is_request(message) or may_be_a_call(message)):
        return _refuse(request, message, lack_of_room, server)
    try:
        if may_be_a_call(message):
            services_of(request).call_rates.count(caller.agent, server, called_tool(message))
    except RateLimitedError as error:
        response = _refuse(request, message, error, server)
        response.headers["Retry-After"] = str(error.retry_after_sec)
        return response
    return None


def with_one_reading(request: Request, body: McpBody, caller: Caller) -> McpBody:
    """Return a body that `refusal_of` has let through, in a form that can be passed on to a server.

    A message that was not counted is written anew. If it had two methods, a server might read the other one.
    """
    if not _is_metered(request, caller):
        return body
    message = _posted_message(request, body)
    if may_be_a_call(message):
        return body
    text = write(message)
    return text.encode() if isinstance(text, str) else text


def _refuse(request: Request, message: Message, error: BoxdError, server: str | None) -> Response:
    services_of(request).monitor.record_refusal(error.code, error.message, server=server)
    if not is_request(message):
        return error_response(error)
    # MCP's clients take an HTTP error for a broken connection, so this is an ordinary reply.
    return Response(dump(boxd_error_reply(message["id"], error)), HTTPStatus.OK, media_type="application/json")


def _is_metered(request: Request, caller: Caller) -> bool:
    return request.method == "POST" and services_of(request).call_rates.is_limited(caller.agent)


def _posted_message(request: Request, body: McpBody) -> Message:
    (message,) = parse(read_post(request, body).text) or [{}]
    return message
