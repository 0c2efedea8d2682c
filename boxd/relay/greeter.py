"""Finds out which era a new shared process speaks, and greets it in that."""

import asyncio
from collections.abc import Callable, Iterator

from boxd.errors import ProtocolError
from boxd.relay.eras import ENVELOPE, HELLO, Greeting
from boxd.relay.messages import Message, notification, request, table

# Some servers ignore a method that they do not know. One that is only slow still answers, and refuses what follows.
_PROBE_SEC = 3
_PROBE_OF_A_MODERN_SERVER_SEC = 30


class Greeter:
    def __init__(self, send: Callable[[Message], None], numbers: Iterator[int]) -> None:
        self._send = send
        self._numbers = numbers
        self._replies: dict[int, asyncio.Future[Message]] = {}
        self.knows_modern = True

    def takes(self, message: Message) -> bool:
        """Whether that was a reply to one of its requests."""
        number = message.get("id")
        if "method" in message or type(number) is not int or not (reply := self._replies.pop(number, None)):
            return False
        if not reply.done():
            reply.set_result(message)
        return True

    async def greet(self, was_modern: bool | None) -> Greeting:
        """The modern era is tried first, since only there can a client of a shared process be asked for input."""
        discovery = self._ask("server/discover", {"_meta": ENVELOPE}) if was_modern is not False else None

        def discovered() -> Greeting | None:
            return Greeting.from_discovery(discovery.result()) if discovery and discovery.done() else None

        if discovery:
            await asyncio.wait([discovery], timeout=_PROBE_OF_A_MODERN_SERVER_SEC if was_modern else _PROBE_SEC)
        if greeting := discovered():
            return greeting
        reply = await self._ask("initialize", HELLO)
        if greeting := Greeting.from_handshake(reply):
            self.knows_modern = bool(discovered())
            self._send(notification("notifications/initialized"))
            return greeting
        discovery = discovery or self._ask("server/discover", {"_meta": ENVELOPE})
        await asyncio.wait([discovery], timeout=_PROBE_SEC)
        if greeting := discovered():
            return greeting
        raise ProtocolError(
            f"The server refused the handshake: {str(table(reply, 'error').get('message'))[:500]}",
            "Check its settings, and look at its log.",
            phase="start",
        )

    def _ask(self, method: str, params: Message) -> asyncio.Future[Message]:
        number = next(self._numbers)
        reply = self._replies[number] = asyncio.get_running_loop().create_future()
        self._send(request(number, method, params))
        return reply
