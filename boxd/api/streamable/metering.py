"""Holds the calls that are posted over Streamable HTTP to their agent's `calls_per_minute`."""

from http import HTTPStatus

from starlette.requests import Request
from starlette.responses import Response

from boxd.api.bodies import McpBody
from boxd.api.call_rates import may_be_a_call
from boxd.api.replies import error_response
from boxd.api.services import services_of
from boxd.api.streamable.posts import HttpRefusalError, read_post
from boxd.errors import RateLimitedError
from boxd.protocol.messages import Message, boxd_error_reply, dump, is_request, parse, write
from boxd.protocol.tool_filters import called_tool
from boxd.registry.agents import Caller


def rate_refusal(request: Request, body: McpBody, caller: Caller, server: str | None) -> Response | None:
    """Count the request if it is a call. Return the response that refuses it, or None if it may go on."""
    if not _is_metered(request, caller):
        return None
    try:
        message = _posted_message(request, body)
    except HttpRefusalError as refusal:
        return refusal.response
    if not may_be_a_call(message):
        return None

    services = services_of(request)
    try:
        services.call_rates.count(caller.agent, server, called_tool(message))
    except RateLimitedError as error:
        services.monitor.record_refusal(error.code, error.message, server=server)
        if not is_request(message):
            return error_response(error)
        # MCP's clients take an HTTP error for a broken connection, so this is an ordinary reply.
        headers = {"Retry-After": str(error.retry_after_sec)}
        return Response(dump(boxd_error_reply(message["id"], error)), HTTPStatus.OK, headers, "application/json")
    return None


def with_one_reading(request: Request, body: McpBody, caller: Caller) -> McpBody:
    """Return a body that `rate_refusal` has let through, in a form that can be passed on to a server.

    A message that was not counted is written anew. If it had two methods, a server might read the other one.
    """
    if not _is_metered(request, caller):
        return body
    message = _posted_message(request, body)
    if may_be_a_call(message):
        return body
    text = write(message)
    return text.encode() if isinstance(text, str) else text


def _is_metered(request: Request, caller: Caller) -> bool:
    return request.method == "POST" and services_of(request).call_rates.is_limited(caller.agent)


def _posted_message(request: Request, body: McpBody) -> Message:
    (message,) = parse(read_post(request, body).text) or [{}]
    return message
