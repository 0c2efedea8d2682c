"""Drives the traffic between a client that stays connected and its seat at a hub."""

import asyncio
import time

from boxd.errors import BoxdError, InputEndedError
from boxd.relay.hub import Seat
from boxd.relay.messages import dump, parse, unreadable
from boxd.relay.pump import LAST_REPLIES_WAIT_SEC, Client


class SharedRelay:
    """Like `Relay`, but the connection outlasts a process."""

    def __init__(self, client: Client, seat: Seat) -> None:
        self._client = client
        self._seat = seat
        self._input_ended = asyncio.Event()

    async def run(self) -> BoxdError | None:
        """Relay until the client leaves, or until the hub lets it go, which gives the reason."""
        pumps = asyncio.create_task(self._from_client()), asyncio.create_task(self._to_client())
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
        while hub.board.owes_replies(self._seat.number) and time.monotonic() < deadline:
            await asyncio.sleep(0.02)
        hub.dismiss(self._seat, InputEndedError())

    async def _from_client(self) -> None:
        while (frame := await self._client.receive()) is not None:
            if not (messages := parse(frame)):
                self._seat.hub.post(self._seat, unreadable(messages), 0)
            for message in messages or ():
                await self._seat.send(message)

    async def _to_client(self) -> None:
        while message := await self._seat.mail.get():
            await self._client.send(dump(message))
