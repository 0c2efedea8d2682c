"""Drives the traffic between a client that stays connected and its seat at a hub."""

import asyncio
import time
from functools import partial
from typing import Any

from boxd.errors import BoxdError, InputEndedError
from boxd.relay.hub import Seat
from boxd.relay.mailbox import Mailbox
from boxd.relay.messages import CANCELLED, Message, RequestId, dump, parse, table, unreadable
from boxd.relay.pump import LAST_REPLIES_WAIT_SEC, Client
from boxd.relay.switchboard import needs_a_process
from boxd.spec.config import MEGABYTE

_HELD_BYTES, _MESSAGE_BYTES = 4 * MEGABYTE, 4000


class SharedRelay:
    """Like `Relay`, but the connection outlasts a process."""

    def __init__(self, client: Client, seat: Seat) -> None:
        self._client = client
        self._seat = seat
        self._input_ended = asyncio.Event()
        # What has come while the process starts, with each request's id until it is cancelled or sent.
        self._held = Mailbox[Message]()
        self._unsent: list[RequestId] = []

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
            for task in (*pumps, finishing):
                task.cancel()
            await asyncio.wait([*pumps, finishing])

    def end_input(self) -> None:
        self._input_ended.set()

    async def _finish(self) -> None:
        await self._input_ended.wait()
        hub, deadline = self._seat.hub, time.monotonic() + LAST_REPLIES_WAIT_SEC
        while (self._unsent or hub.board.owes_replies(self._seat.number)) and time.monotonic() < deadline:
            await asyncio.sleep(0.02)
        hub.dismiss(self._seat, InputEndedError())

    async def _from_client(self) -> None:
        while (frame := await self._client.receive()) is not None:
            if not (messages := parse(frame)):
                self._seat.hub.post(self._seat, unreadable(messages), 0)
            for message in messages or ():
                if needs_a_process(message):
                    self._unsent.append(message["id"])
                elif message.get("method") == CANCELLED:
                    self._take_back(table(message, "params").get("requestId"))
                self._held.put(message, len(frame) + _MESSAGE_BYTES)
                await self._held.until_below(_HELD_BYTES)

    async def _to_hub(self) -> None:
        while message := await self._held.get():
            if needs_a_process(message):
                await self._seat.send(message, partial(self._is_withdrawn, message["id"]))
                self._take_back(message["id"])
            else:
                self._seat.hub.switch(self._seat, message)

    def _is_withdrawn(self, number: RequestId) -> bool:
        return number not in self._unsent

    def _take_back(self, number: Any) -> None:
        if number in self._unsent:
            self._unsent.remove(number)

    async def _to_client(self) -> None:
        while message := await self._seat.mail.get():
            await self._client.send(dump(message))
