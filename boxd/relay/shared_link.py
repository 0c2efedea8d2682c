"""The one connection over which a `SharedProcess` talks to the process that runs now."""

from collections.abc import Callable

from boxd.errors import BOXD_ERROR
from boxd.model.config import MEGABYTE, DaemonLimits
from boxd.protocol.messages import Frame, Message, dump, get_object
from boxd.relay.connection import Client
from boxd.relay.exclusive_connection import ExclusiveConnection
from boxd.relay.handshake import Handshake
from boxd.relay.mailbox import Mailbox
from boxd.supervisor.lease import Lease

# While this much waits for the process, whoever sends more has to wait.
_MAX_QUEUED_BYTES = 4 * MEGABYTE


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
        self.connection = ExclusiveConnection(lease, limits, always_announces=True)
        self.handshake = Handshake(self.put, next_id)
        self._on_message = on_message
        self._to_server = Mailbox[str]()

    async def run(self) -> None:
        """Carry messages until the process has ended."""
        try:
            await self.connection.run(self)
        finally:
            self._to_server.close(discard=True)

    def put(self, message: Message) -> None:
        """Queue a message for the server. Once the process has ended, it is dropped."""
        text = dump(message)
        self._to_server.put(text, len(text))

    async def wait_for_room(self) -> None:
        await self._to_server.until_below(_MAX_QUEUED_BYTES)

    async def receive(self) -> str | None:
        return await self._to_server.get()

    async def send(self, frame: Frame) -> None:
        for message in frame.messages:
            if not self._tells_of_the_end(message) and not self.handshake.take_reply(message):
                self._on_message(message, len(frame.text))

    def _tells_of_the_end(self, message: Message) -> bool:
        """Tell whether a message is the connection's own error for a process that has ended.

        Such an error has the server's log, which not every client may see. The `SharedProcess` writes its own.
        """
        return self.connection.process.has_ended and get_object(message, "error").get("code") == BOXD_ERROR
