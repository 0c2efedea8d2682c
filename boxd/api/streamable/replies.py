"""Converts boxd's plain messages and errors to what the handlers of the SDK's server need."""

import contextlib
from collections.abc import Iterator
from typing import Any, cast

from mcp import MCPError
from mcp.server import ServerRequestContext
from mcp.types import INTERNAL_ERROR, Notification

from boxd.catalog.server_request import OnEvent
from boxd.errors import BOXD_ERROR, BoxdError, InvalidRequestError, NotFoundError
from boxd.protocol.messages import INVALID_PARAMS, Message, get_object

Context = ServerRequestContext[Any, Any]


def result_of(reply: Message) -> Message:
    """The result in a server's reply. Raises MCPError if the reply is an error."""
    if "error" not in reply:
        return get_object(reply, "result")
    error = get_object(reply, "error")
    code = error["code"] if type(error.get("code")) is int else INTERNAL_ERROR
    raise MCPError(code=code, message=str(error.get("message")), data=error.get("data"))


@contextlib.contextmanager
def as_mcp_errors() -> Iterator[None]:
    """Raise each of boxd's errors as the MCPError that a client should get for it."""
    try:
        yield
    except BoxdError as error:
        code = INVALID_PARAMS if isinstance(error, NotFoundError | InvalidRequestError) else BOXD_ERROR
        raise MCPError(code=code, message=error.text_for_clients, data=error.as_json()) from None


def make_forwarder(context: Context) -> OnEvent:
    """Return a function that sends a server's notification on the stream of this request."""

    async def forward(message: Message) -> None:
        event = Notification[Message, str](method=message["method"], params=get_object(message, "params"))
        await context.session.send_notification(cast(Any, event), related_request_id=context.request_id)

    return forward
