"""The requests and relays that are being served: their number, and ending those of a token that is revoked."""

import asyncio
import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from boxd.api.replies import error_response
from boxd.errors import UnauthorizedError

_CLOSE_WAIT_SEC = 5


@dataclass(eq=False)
class _Call:
    token: str | None
    # It never runs out by itself.
    deadline: asyncio.Timeout


# An edit runs in a task of its own, which inherits this from its request.
_current_call: ContextVar[_Call | None] = ContextVar("current_call", default=None)


class Callers:
    def __init__(self) -> None:
        self._calls: set[_Call] = set()

    def __len__(self) -> int:
        return len(self._calls)

    def dismiss(self, token: str) -> int:
        """A token may revoke itself, and that one request is still answered."""
        calls = [call for call in self._calls if call.token == token and call is not _current_call.get()]
        for call in calls:
            if not call.deadline.expired():
                call.deadline.reschedule(0)
        return len(calls)

    async def serve(self, token: str | None, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        has_begun = is_sse = False

        async def noting(message: Message) -> None:
            nonlocal has_begun, is_sse
            is_sse |= any(value.startswith(b"text/event-stream") for _, value in message.get("headers", ()))
            await send(message)
            has_begun = True

        try:
            async with asyncio.timeout(None) as deadline:
                with self._counted(_Call(token, deadline)):
                    await app(scope, receive, noting if token else send)
        except TimeoutError:
            if not deadline.expired():
                raise
            error = UnauthorizedError("The token was revoked.", "Ask the daemon's operator for another.")
            with contextlib.suppress(OSError, RuntimeError):  # It has left, reads nothing, or had its whole reply.
                async with asyncio.timeout(_CLOSE_WAIT_SEC):
                    if not has_begun:
                        await error_response(error)(scope, receive, send)
                    elif scope["type"] == "websocket":
                        await send(
                            {"type": "websocket.close", "code": 1008, "reason": f"{error.code}: {error.message}"}
                        )
                    else:
                        await send(
                            {
                                "type": "http.response.body",
                                "body": (b": %s\n\n" if is_sse else b"%s\n") % error_response(error).body,
                            }
                        )

    @contextlib.contextmanager
    def _counted(self, call: _Call) -> Iterator[None]:
        self._calls.add(call)
        _current_call.set(call)
        try:
            yield
        finally:
            self._calls.remove(call)
