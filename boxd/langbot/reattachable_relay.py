"""A process that outlives its clients. This is its one client, and passes its traffic on to whoever is attached."""

import asyncio

from boxd.errors import BoxdError, StoppedError
from boxd.langbot.reattach_router import ReattachRouter
from boxd.model.config import MEGABYTE
from boxd.relay.connection import Client
from boxd.relay.exchange import Routed
from boxd.relay.exclusive_connection import ExclusiveConnection
from boxd.relay.mailbox import Mailbox

_HELD_BYTES, _MESSAGE_BYTES = 4 * MEGABYTE, 200
_REPLACED = StoppedError("Another client has attached.", "Attach again to take the process back.")


class ReattachableRelay(Client):
    def __init__(self, connection: ExclusiveConnection, turns: ReattachRouter) -> None:
        self._relay = connection
        self._process = connection.process
        self._turns = turns
        self._inbox = Mailbox[str]()
        self._outbox: Mailbox[str] | None = None

    @property
    def is_attached(self) -> bool:
        return self._outbox is not None

    async def run(self) -> None:
        """Until the process has ended."""
        try:
            await self._relay.run(self)
        finally:
            self._inbox.close(discard=True)
            if self._outbox:
                self._outbox.close()

    async def serve(self, client: Client) -> BoxdError | None:
        """Until the client leaves, or is let go for the reason given. A new client replaces one that may have hung."""
        outbox = Mailbox[str]()
        self._hand_over(outbox)
        if self._inbox.is_closed:
            outbox.close()

        async def take() -> None:
            while (frame := await client.receive()) is not None and self._outbox is outbox:
                self._post(self._turns.from_client(frame))
                await self._inbox.until_below(_HELD_BYTES)
                await outbox.until_below(2 * _HELD_BYTES)

        async def give() -> None:
            while frame := await outbox.get():
                await client.send(frame)

        pumps = asyncio.create_task(take()), asyncio.create_task(give())
        try:
            done, _ = await asyncio.wait(pumps, return_when=asyncio.FIRST_COMPLETED)
            done.pop().result()
            if self._outbox is not outbox:
                return _REPLACED
            return await self._process.ended() if outbox.is_closed else None
        finally:
            if self._outbox is outbox:
                self._hand_over(None)
            for pump in pumps:
                pump.cancel()
            await asyncio.wait(pumps)

    async def receive(self) -> str | None:
        return await self._inbox.get()

    async def send(self, frame: str) -> None:
        routed = self._turns.from_server(frame)
        if self._inbox.size > 4 * _HELD_BYTES:  # The server asks and asks, and reads no answer.
            routed.to_server.clear()
        self._post(routed)
        if self._outbox:
            await self._outbox.until_below(_HELD_BYTES)

    def _hand_over(self, outbox: Mailbox[str] | None) -> None:
        if self._outbox:
            self._outbox.close(discard=True)
            self._relay.abandon_requests()
        self._outbox = outbox
        self._post(self._turns.hand_over(is_taken=outbox is not None))

    def _post(self, routed: Routed) -> None:
        if routed.to_log:
            self._process.progress.record_output("boxd", routed.to_log)
        for code, message in routed.refusals:
            self._process.watch.refused(code, message)
        for line in routed.to_server:
            self._inbox.put(line.decode(), len(line) + _MESSAGE_BYTES)
        if self._outbox:
            for frame in routed.to_client:
                self._outbox.put(frame, len(frame) + _MESSAGE_BYTES)
