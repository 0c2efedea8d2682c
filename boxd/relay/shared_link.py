"""The one connection over which a `SharedProcess` talks to the process that runs now."""

import time
from collections.abc import Callable

from boxd.errors import BOXD_ERROR, TOOL_DISABLED
from boxd.model.config import DaemonLimits
from boxd.protocol.messages import PROGRESS, Frame, Message, Text, get_object, weight_of
from boxd.relay.connection import Client
from boxd.relay.exclusive_connection import ExclusiveConnection
from boxd.relay.freeze_watch import FreezeWatch
from boxd.relay.handshake import Handshake
from boxd.relay.server_queue import ServerQueue
from boxd.supervisor.lease import Lease


class SharedLink(Client):
    """The only client of a shared process's exclusive connection. It lasts as long as that one process.

    `on_message` is given each message of the server's that is no part of the handshake, and the size of its frame.
    """

    def __init__(
        self,
        lease: Lease,
        limits: DaemonLimits,
        next_id: Callable[[], int],
        on_message: Callable[[Message, int], None],
    ) -> None:
        self.connection = ExclusiveConnection(lease, limits, is_shared=True)
        self.queue = ServerQueue(lease)
        self.handshake = Handshake(self.queue.put, next_id)
        self.freeze_watch = FreezeWatch(lease.process, self.handshake.ask)
        self._on_message = on_message

    async def run(self) -> None:
        """Carry messages until the process has ended."""
        try:
            await self.connection.run(self)
        finally:
            self.queue.close()
            # Both lead back to this link, and such a cycle would stay until a garbage collection.
            del self.connection.client, self._on_message

    async def receive(self) -> Text | None:
        return await self.queue.get()

    async def send(self, frame: Frame) -> None:
        size = weight_of(frame.text) // len(frame.messages)
        for message in frame.messages:
            began = time.perf_counter()
            if _shows_life(message):
                self.freeze_watch.note_answer()
            if not self._tells_of_the_end(message) and not self.handshake.take_reply(message):
                self._on_message(message, size)
            if self.queue.must_pause(began):
                await self.queue.pause()

    def _tells_of_the_end(self, message: Message) -> bool:
        """Tell whether a message is the connection's own error for a process that has ended.

        Such an error has the server's log, which not every client may see. The `SharedProcess` writes its own.
        """
        return self.connection.process.has_ended and get_object(message, "error").get("code") == BOXD_ERROR


def _shows_life(message: Message) -> bool:
    """Tell whether a message shows that the server still serves. Another thread of it could be writing a log."""
    if "error" not in message:
        return "id" in message or message.get("method") == PROGRESS
    error = get_object(message, "error")
    return error.get("code") != BOXD_ERROR and error.get("data") != TOOL_DISABLED
