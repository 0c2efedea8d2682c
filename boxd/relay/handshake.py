"""Finds out which era a new shared process speaks, and greets it in that."""

import asyncio
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from boxd.errors import BOXD_ERROR, ProtocolError
from boxd.protocol.messages import Message, get_object, notification, request
from boxd.protocol.versions import ENVELOPE, HELLO, Greeting

# Some servers ignore a method that they do not know. One that is only slow still answers, and refuses what follows.
_PROBE_SEC = 3
_PROBE_OF_A_MODERN_SERVER_SEC = 30


@dataclass
class Known:
    """What earlier processes of a server have shown."""

    is_modern: bool | None = None
    # How often one has died of the probe, and the next has lived without it. Once may be chance.
    deaths: int = 0

    @property
    def is_worth_probing(self) -> bool:
        return self.is_modern is not False and self.deaths < 2


class Handshake:
    def __init__(self, send: Callable[[Message], None], numbers: Iterator[int]) -> None:
        self._send = send
        self._numbers = numbers
        self._replies: dict[int, asyncio.Future[Message]] = {}

    def takes(self, message: Message) -> bool:
        """Whether that was a reply to one of its requests."""
        number = message.get("id")
        if "method" in message or type(number) is not int or not (reply := self._replies.pop(number, None)):
            return False
        if not reply.done():
            reply.set_result(message)
        return True

    async def greet(self, known: Known, *, probe: bool) -> Greeting:
        """The modern era is tried first, since only there can a client of a shared process be asked for input."""
        discovery = self._ask("server/discover", {"_meta": ENVELOPE}) if probe else None

        def discovered() -> Greeting | None:
            found = Greeting.from_discovery(discovery.result()) if discovery and discovery.done() else None
            known.is_modern = True if found else known.is_modern
            return found

        if discovery:
            await asyncio.wait([discovery], timeout=_PROBE_OF_A_MODERN_SERVER_SEC if known.is_modern else _PROBE_SEC)
        if greeting := discovered():
            return greeting
        reply = await self._ask("initialize", HELLO)
        if greeting := Greeting.from_handshake(reply):
            if discovery and not discovered():
                never_arrived = discovery.done() and get_object(discovery.result(), "error").get("code") == BOXD_ERROR
                known.is_modern = None if never_arrived else False
            self._send(notification("notifications/initialized"))
            return greeting
        discovery = discovery or self._ask("server/discover", {"_meta": ENVELOPE})
        await asyncio.wait([discovery], timeout=_PROBE_SEC)
        if greeting := discovered():
            return greeting
        raise ProtocolError(
            f"The server refused the handshake: {str(get_object(reply, 'error').get('message'))[:500]}",
            "Check its settings, and look at its log.",
            phase="start",
        )

    def _ask(self, method: str, params: Message) -> asyncio.Future[Message]:
        number = next(self._numbers)
        reply = self._replies[number] = asyncio.get_running_loop().create_future()
        self._send(request(number, method, params))
        return reply
