"""Finds out which protocol version a new shared process speaks, and opens the conversation in that version.

To probe a server is to send it `server/discover`, which only a modern server answers. A legacy server may refuse it,
ignore it or crash.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from boxd.errors import BOXD_ERROR, ProtocolError
from boxd.protocol.messages import Message, get_object, notification, request
from boxd.protocol.versions import ENVELOPE, INITIALIZE_PARAMS, INITIALIZE_PARAMS_WITH_QUESTIONS, Greeting

# Some servers ignore a method that they do not know. One that is only slow still answers, and refuses what follows.
_PROBE_SEC = 3
_PROBE_OF_A_MODERN_SERVER_SEC = 30
# One death during a probe may be chance.
_DEATHS_THAT_END_PROBING = 2
_MAX_QUOTED_CHARS = 500


@dataclass
class ProbeRecord:
    """What the earlier processes of a server have shown when they were probed."""

    # None until that is known.
    is_modern: bool | None = None
    # How often in a row one has died of the probe, and the next has lived without it.
    deaths: int = 0

    @property
    def is_worth_probing(self) -> bool:
        return self.is_modern is not False and self.deaths < _DEATHS_THAT_END_PROBING

    def note_success(self, *, was_probed: bool) -> None:
        """Record a handshake that has succeeded."""
        if was_probed:
            self.deaths = 0
        elif self.is_worth_probing:
            # The probe was left out only because the process before this one died of it.
            self.deaths += 1


class Handshake:
    """The first requests that boxd sends to a shared process. Its owner offers it each message, with `take_reply`."""

    def __init__(self, send: Callable[[Message], None], next_id: Callable[[], int]) -> None:
        self._send = send
        self._next_id = next_id
        self._replies: dict[int, asyncio.Future[Message]] = {}

    def take_reply(self, message: Message) -> bool:
        """Take a message of the server's if it answers a request of the handshake, and tell whether it did."""
        request_id = message.get("id")
        if "method" in message or type(request_id) is not int or request_id not in self._replies:
            return False
        reply = self._replies.pop(request_id)
        if not reply.done():
            reply.set_result(message)
        return True

    async def perform(self, record: ProbeRecord, *, probes: bool, may_ask: bool) -> Greeting:
        """Return what the server says of itself, and update `record`. Raises ProtocolError if it refuses.

        With `probes` the modern version is tried first, since only there can a client be asked for input.
        With `may_ask`, a legacy server is told that it may ask the user questions.
        """
        probe = None
        if probes:
            probe = self._probe()
            await asyncio.wait([probe], timeout=_PROBE_OF_A_MODERN_SERVER_SEC if record.is_modern else _PROBE_SEC)
            greeting = _read_probe(probe, record)
            if greeting:
                return greeting

        reply = await self.ask("initialize", INITIALIZE_PARAMS_WITH_QUESTIONS if may_ask else INITIALIZE_PARAMS)
        greeting = Greeting.from_handshake(reply)
        if greeting:
            if probe and not _read_probe(probe, record):
                record.is_modern = None if _never_reached_the_server(probe) else False
            self._send(notification("notifications/initialized"))
            return greeting

        # A modern server refuses `initialize`. It may have been slow to answer the probe, or not have been probed.
        probe = probe or self._probe()
        await asyncio.wait([probe], timeout=_PROBE_SEC)
        greeting = _read_probe(probe, record)
        if greeting:
            return greeting

        reason = str(get_object(reply, "error").get("message"))[:_MAX_QUOTED_CHARS]
        raise ProtocolError(
            f"The server refused the handshake: {reason}", "Check its settings, and look at its log.", phase="start"
        )

    def _probe(self) -> asyncio.Future[Message]:
        return self.ask("server/discover", {"_meta": ENVELOPE})

    def ask(self, method: str, params: Message) -> asyncio.Future[Message]:
        """Send a request of boxd's own, whose reply no client gets."""
        request_id = self._next_id()
        reply: asyncio.Future[Message] = asyncio.get_running_loop().create_future()
        self._replies[request_id] = reply
        self._send(request(request_id, method, params))
        return reply


def _read_probe(probe: asyncio.Future[Message], record: ProbeRecord) -> Greeting | None:
    """Return a modern server's greeting if the probe has brought one by now, and record that."""
    greeting = Greeting.from_discovery(probe.result()) if probe.done() else None
    if greeting:
        record.is_modern = True
    return greeting


def _never_reached_the_server(probe: asyncio.Future[Message]) -> bool:
    """Tell whether boxd itself has failed the probe, which then says nothing about the server."""
    return probe.done() and get_object(probe.result(), "error").get("code") == BOXD_ERROR
