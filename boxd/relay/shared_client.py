"""One client's use of a shared process."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from boxd.errors import BoxdError, ShuttingDownError
from boxd.protocol.envelopes import MAX_LIST_VALUES
from boxd.protocol.messages import CANCELLED, Message, RequestId, get_object, notification, request, result_reply
from boxd.protocol.text_reader import MAX_WHOLE_VALUES, without_bulk
from boxd.protocol.versions import SUBSCRIPTION_KEY, Greeting
from boxd.relay.calls import TIMED_OUT, CallAttempt
from boxd.relay.mailbox import Mailbox
from boxd.supervisor.buffers import Holding
from boxd.telemetry.progress import Listener
from boxd.tenants import current_tenant

if TYPE_CHECKING:
    from boxd.relay.shared_process import SharedProcess


class SharedClient:
    """One of the clients of a `SharedProcess`. `Connector.share` gives one.

    A caller with one request at a time uses `ask`. A `SharedConnection` reads the `inbox` itself.
    """

    def __init__(self, shared: "SharedProcess", number: int, *, is_admin: bool, holds: bool, lists_only: bool) -> None:
        self.shared = shared
        # What the router knows this client by.
        self.number = number
        self.is_admin = is_admin
        # Whether it keeps the process from being idle, as a client that comes for one request does.
        self.holds = holds
        # Whether it is the catalog's, which gets the lists as the server wrote them.
        self.lists_only = lists_only

        # All that waits for this client, or that it has sent and that waits for the process.
        self.holding = Holding(self._cut_off, current_tenant.get())
        # The replies and notifications that it has not read yet. This is closed when the client is dismissed.
        self.inbox = Mailbox[Message](self.holding)
        # Why it was dismissed.
        self.error: BoxdError | None = None
        # If this is set, and the client is an admin's, it hears how a start goes.
        self.listener: Listener | None = None
        self._request_ids = itertools.count()

    def visible_part_of(self, error: BoxdError) -> BoxdError:
        """Return an error as this client may see it. Only an admin is shown the server's log."""
        return error.shown(with_log=self.is_admin)

    async def wait_until_ready(self) -> Greeting:
        """Wait until the process takes requests, starting it if need be, and return what it said of itself."""
        return await self.shared.wait_until_ready(self)

    async def wait_until_ready_for_a_call(self, *, can_answer: bool) -> None:
        """Like `wait_until_ready`, for a process that was told the right thing about whether it may ask questions."""
        if can_answer:
            self.shared.leave_to_ask.has_answerers = True
        await self.wait_until_ready()
        self.shared.replace_if_misinformed()
        await self.wait_until_ready()

    async def wait_for_a_turn(self) -> None:
        """Wait until the process takes requests, and has room for another.

        A request thus waits in its client's holding, and one client's flood cannot get the process cut off.
        """
        await self.wait_until_ready()
        while self.shared.queue and self.shared.queue.is_full:
            await self.shared.queue.wait_for_room()
            await self.wait_until_ready()

    async def ask(
        self,
        method: str,
        params: Message | None,
        timeout_sec: float | None = None,
        on_event: Callable[[Message], Awaitable[None]] | None = None,
        request_id: RequestId | None = None,
        attempt: CallAttempt | None = None,
        *,
        keeps_bulk: bool = False,
    ) -> Message:
        """Send a request, starting the process if need be, and return the reply.

        After `timeout_sec` the request is cancelled at the server, and this raises TimeoutError. `on_event` is given
        each notification that comes meanwhile. Pass `request_id` only if the request's id matters to the caller.

        A caller that only passes messages on `keeps_bulk`. For any other, all values are parsed, and a message that has
        too many raises MessageTooLargeError.
        """
        await self.wait_until_ready()
        if request_id is None:
            request_id = next(self._request_ids)
        try:
            async with asyncio.timeout(timeout_sec):
                await self.wait_for_a_turn()
                await self.shared.send(self, request(request_id, method, params), attempt)
                return await self._wait_for_reply(request_id, on_event, keeps_bulk=keeps_bulk)
        except TimeoutError:
            self.shared.send_nowait(self, notification(CANCELLED, {"requestId": request_id, "reason": TIMED_OUT}))
            raise

    def leave(self) -> None:
        """Stop using the process, which cancels this client's open requests. Calling this again does nothing."""
        self.shared.dismiss(self, None)
        self.holding.close()

    def _cut_off(self, error: BoxdError) -> None:
        self.inbox.close(discard=True)
        self.shared.dismiss(self, error)

    async def _wait_for_reply(
        self, request_id: RequestId, on_event: Callable[[Message], Awaitable[None]] | None, *, keeps_bulk: bool
    ) -> Message:
        while message := await self.inbox.get():
            if not keeps_bulk:
                message = await without_bulk(message, MAX_LIST_VALUES if self.lists_only else MAX_WHOLE_VALUES)
            if "method" not in message:
                return message
            if message["method"] == CANCELLED and get_object(message, "params").get("requestId") == request_id:
                # That is how a server on stdio may end a subscription.
                return result_reply(request_id, {"resultType": "complete", "_meta": {SUBSCRIPTION_KEY: request_id}})
            if on_event:
                await on_event(message)
        raise self.visible_part_of(self.error or ShuttingDownError())
