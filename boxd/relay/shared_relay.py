"""Drives the traffic between a client that stays connected and its seat at a hub."""

import asyncio
from dataclasses import dataclass

from boxd import clock
from boxd.errors import BoxdError, InputEndedError
from boxd.model.config import MEGABYTE
from boxd.protocol.messages import CANCELLED, Message, dump, get_object, parse, unreadable
from boxd.relay.calls import Attempt
from boxd.relay.mailbox import Mailbox
from boxd.relay.process_relay import LAST_REPLIES_WAIT_SEC, Client
from boxd.relay.shared_process import SharedClient
from boxd.relay.shared_router import needs_a_process

_HELD_BYTES, _MESSAGE_BYTES = 4 * MEGABYTE, 4000


@dataclass(eq=False)
class _Pending:
    """A client's message that has not reached the hub yet."""

    message: Message
    # Set for a call of a tool.
    attempt: Attempt | None = None
    is_cancelled: bool = False

    def is_withdrawn(self) -> bool:
        return self.is_cancelled

    def end(self, outcome: str) -> None:
        if self.attempt:
            self.attempt.end(outcome)


class SharedRelay:
    """Like `Relay`, but the connection outlasts a process."""

    def __init__(self, client: Client, seat: SharedClient) -> None:
        self._client = client
        self._seat = seat
        self._input_ended = asyncio.Event()
        # What has come while the process starts, and of that each request until it is cancelled or sent.
        self._held = Mailbox[_Pending]()
        self._unsent: list[_Pending] = []

    async def run(self) -> BoxdError | None:
        """Relay until the client leaves, or until the hub lets it go, which gives the reason."""
        pumps = [asyncio.create_task(each) for each in (self._from_client(), self._to_hub(), self._to_client())]
        finishing = asyncio.create_task(self._finish())
        try:
            done, _ = await asyncio.wait(pumps, return_when=asyncio.FIRST_COMPLETED)
            for pump in done:
                pump.result()
            return self._seat.error
        finally:
            for pending in self._unsent:
                pending.end(self._seat.error.code if self._seat.error else "cancelled")
            for task in (*pumps, finishing):
                task.cancel()
            await asyncio.wait([*pumps, finishing])

    def end_input(self) -> None:
        self._input_ended.set()

    async def _finish(self) -> None:
        await self._input_ended.wait()
        hub, deadline = self._seat.hub, clock.now() + LAST_REPLIES_WAIT_SEC
        while (self._unsent or hub.board.owes_replies(self._seat.number)) and clock.now() < deadline:
            await asyncio.sleep(0.02)
        hub.dismiss(self._seat, InputEndedError())

    async def _from_client(self) -> None:
        while (frame := await self._client.receive()) is not None:
            if not (messages := parse(frame)):
                self._seat.hub.post(self._seat, unreadable(messages), 0)
            for message in messages or ():
                pending = _Pending(message)
                params = get_object(message, "params")
                if needs_a_process(message):
                    self._unsent.append(pending)
                    if message["method"] == "tools/call":
                        pending.attempt = self._seat.hub.attempt(params.get("name"))
                elif message.get("method") == CANCELLED:
                    self._take_back(params.get("requestId"))
                self._held.put(pending, len(frame) + _MESSAGE_BYTES)
                await self._held.until_below(_HELD_BYTES)

    async def _to_hub(self) -> None:
        while pending := await self._held.get():
            if not needs_a_process(pending.message):
                self._seat.hub.switch(self._seat, pending.message)
                continue
            await self._seat.send(pending.message, pending.is_withdrawn, pending.attempt)
            if not pending.is_cancelled:
                self._unsent.remove(pending)

    def _take_back(self, number: object) -> None:
        pending = next((each for each in self._unsent if each.message["id"] == number), None)
        if pending:
            self._unsent.remove(pending)
            pending.is_cancelled = True
            pending.end("cancelled")

    async def _to_client(self) -> None:
        while message := await self._seat.mail.get():
            await self._client.send(dump(message))
