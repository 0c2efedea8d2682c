"""The messages that wait for a shared process, and the pace at which that process is listened to."""

import asyncio
import time

from boxd.model.config import MEGABYTE
from boxd.protocol.messages import Message, Text, weight_of, write
from boxd.relay.mailbox import Mailbox
from boxd.supervisor.buffers import Holding
from boxd.supervisor.lease import Lease

# While this much waits for the process, whoever sends more has to wait.
_MAX_QUEUED_BYTES = 4 * MEGABYTE
# A server that has asked for this much without reading the answers is not listened to until it reads.
_MAX_ANSWER_BYTES = MEGABYTE
# How long a server's messages may be routed in a row. One notification can go to hundreds of clients.
_TURN_SEC = 0.002


class ServerQueue:
    """What the clients and boxd itself send to one shared process, until its connection takes it."""

    def __init__(self, lease: Lease) -> None:
        self._texts = Mailbox[Text](Holding(lease.process.stop, lease.tenant))
        # The size of the answers to the server's own requests, since the queue was last empty.
        self._answer_bytes = 0
        self._routing_sec = 0.0

    @property
    def is_full(self) -> bool:
        return self._texts.size >= _MAX_QUEUED_BYTES

    def put(self, message: Message) -> None:
        """Queue a message. Once the queue is closed, it is dropped."""
        text = write(message)
        size = len(text) if isinstance(text, str) else weight_of(text)
        if "method" not in message:
            self._answer_bytes += size
        self._texts.put(text, size)

    async def get(self) -> Text | None:
        if not self._texts.size:
            self._answer_bytes = 0
        return await self._texts.get()

    async def wait_for_room(self) -> None:
        await self._texts.until_below(_MAX_QUEUED_BYTES)

    def must_pause(self, began: float) -> bool:
        """Tell whether to `pause` after a message of the server's, whose routing `began` by `time.perf_counter`."""
        self._routing_sec += time.perf_counter() - began
        return self._routing_sec > _TURN_SEC or self._answer_bytes > _MAX_ANSWER_BYTES

    async def pause(self) -> None:
        """Let the daemon's other work have a turn, and wait for a server that asks faster than it reads."""
        self._routing_sec = 0.0
        await asyncio.sleep(0)
        if self._answer_bytes > _MAX_ANSWER_BYTES:
            await self._texts.until_below(_MAX_ANSWER_BYTES)
            self._answer_bytes = 0

    def close(self) -> None:
        self._texts.close(discard=True)
