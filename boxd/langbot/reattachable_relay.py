"""Lets a process outlive its clients, as LangBot expects: a client may detach, and another attach later."""

from boxd.errors import BoxdError, StoppedError
from boxd.langbot.reattach_router import ReattachRouter
from boxd.model.config import MEGABYTE
from boxd.protocol.messages import Frame, Text, weight_of
from boxd.relay.connection import Client
from boxd.relay.exclusive_connection import ExclusiveConnection
from boxd.relay.mailbox import Mailbox
from boxd.relay.routed import Routed
from boxd.supervisor.buffers import Holding
from boxd.tasks import Wakeup, first_of, is_done_within

# While this much is queued for one side, no more is read from the other.
_MAX_QUEUED_BYTES = 4 * MEGABYTE
# boxd's own answers add to the queues too. A client that lets this much gather is no longer read from.
_MAX_UNREAD_BY_CLIENT_BYTES = 2 * _MAX_QUEUED_BYTES
# A server that lets this much gather, by asking without reading, gets no more answers from boxd.
_MAX_UNREAD_BY_SERVER_BYTES = 4 * _MAX_QUEUED_BYTES
# What a queued message is reckoned to cost, beside its text.
_MESSAGE_OVERHEAD_BYTES = 200

_REPLACED = StoppedError("Another client has attached.", "Attach again to take the process back.")


class ReattachableRelay(Client):
    """The one lasting client of a process. It passes the traffic on to whichever real client is attached."""

    def __init__(self, connection: ExclusiveConnection, router: ReattachRouter) -> None:
        self._connection = connection
        self._process = connection.process
        self._router = router
        self._holding = Holding(self._cut_off, self._process.request.tenant)
        self._to_server = Mailbox[Text](self._holding)
        # Each client gets a queue of its own. This is None while no client is attached.
        self._to_client: Mailbox[Frame] | None = None
        self._client_changed = Wakeup()

    @property
    def is_attached(self) -> bool:
        return self._to_client is not None

    async def run(self) -> None:
        """Carry the process's traffic until it has ended. Its owner calls this once."""
        try:
            await self._connection.run(self)
        finally:
            self._to_server.close(discard=True)
            if self._to_client:
                self._to_client.close()

    async def serve(self, client: Client) -> BoxdError | None:
        """Attach a client until it leaves, which gives None, or until it is let go, which gives why.

        It replaces any client that is attached, since that one may have hung.
        """
        queue = Mailbox[Frame](self._holding)
        self._change_client(queue)
        if self._to_server.is_closed:
            queue.close()

        try:
            await first_of(self._carry_from_client(client, queue), _carry_to_client(client, queue))
            if self._to_client is not queue:
                return _REPLACED
            if queue.is_closed:
                return await self._process.ended()
            return None
        finally:
            if self._to_client is queue:
                self._change_client(None)

    async def until_abandoned(self, seconds: float) -> None:
        """Return once no client has been attached for that long."""
        while True:
            await self._client_changed.wait_until(lambda: not self.is_attached)
            if not await is_done_within(seconds, self._client_changed.wait()):
                return

    async def receive(self) -> Text | None:
        return await self._to_server.get()

    async def send(self, frame: Frame) -> None:
        routed = self._router.from_server(frame)
        if self._to_server.size > _MAX_UNREAD_BY_SERVER_BYTES:
            routed.to_server.clear()
        self._deliver(routed)
        if self._to_client:
            await self._to_client.until_below(_MAX_QUEUED_BYTES)

    async def _carry_from_client(self, client: Client, queue: Mailbox[Frame]) -> None:
        """Run until the client leaves, or sends something after it was replaced."""
        while True:
            text = await client.receive()
            if text is None or self._to_client is not queue:
                return
            self._deliver(self._router.from_client(text))
            # A long message must not stay in memory until the next one comes.
            del text
            await self._to_server.until_below(_MAX_QUEUED_BYTES)
            await queue.until_below(_MAX_UNREAD_BY_CLIENT_BYTES)

    def _change_client(self, queue: Mailbox[Frame] | None) -> None:
        if self._to_client:
            self._to_client.close(discard=True)
            self._connection.abandon_requests()
        self._to_client = queue
        self._client_changed.notify()
        self._deliver(self._router.change_client(is_attached=queue is not None))

    def _deliver(self, routed: Routed) -> None:
        if routed.to_log:
            self._process.progress.record_output("boxd", routed.to_log)
        for code, message in routed.refusals:
            self._process.watch.record_refusal(code, message)
        for line in routed.to_server:
            text = line.decode() if isinstance(line, bytes) else line
            self._to_server.put(text, len(text) + _MESSAGE_OVERHEAD_BYTES)
        if self._to_client:
            for frame in routed.to_client:
                self._to_client.put(frame, weight_of(frame.text) + _MESSAGE_OVERHEAD_BYTES)

    def _cut_off(self, error: BoxdError) -> None:
        self._process.stop(error)
        if self._to_client:
            self._to_client.close(discard=True)


async def _carry_to_client(client: Client, queue: Mailbox[Frame]) -> None:
    """Run until the queue is closed and empty."""
    while frame := await queue.get():
        await client.send(frame)
        del frame
