"""Carries the traffic between a client that stays connected and a process that it shares."""

import asyncio
from dataclasses import dataclass

from boxd import clock
from boxd.errors import BOXD_ERROR, BoxdError, InputEndedError
from boxd.model.config import MEGABYTE
from boxd.protocol.long_text import LongText
from boxd.protocol.messages import (
    CANCELLED,
    Frame,
    Message,
    Text,
    boxd_error_reply,
    error_reply,
    get_object,
    invalid_request,
    is_request,
    parse,
    unreadable,
    weight_of,
)
from boxd.protocol.text_reader import excess_error
from boxd.protocol.trace_context import context_of
from boxd.relay.calls import CallAttempt
from boxd.relay.connection import LAST_REPLIES_WAIT_SEC, Client
from boxd.relay.mailbox import Mailbox
from boxd.relay.shared_client import SharedClient
from boxd.relay.shared_router import needs_a_process
from boxd.tasks import first_of, in_background, is_done_within
from boxd.telemetry.progress import Listener

# While this much of a client's input waits for the process, no more is read.
_MAX_QUEUED_BYTES = 4 * MEGABYTE
# What a queued message is reckoned to cost, beside its text.
_MESSAGE_OVERHEAD_BYTES = 4000
# A shell reports a process that a signal has ended with this status plus the signal's number.
_SIGNAL_STATUS_BASE = 128


@dataclass(eq=False)
class _QueuedMessage:
    """A client's message that has not been routed yet."""

    message: Message
    # About how much memory it takes.
    size: int
    # Set for a call of a tool.
    attempt: CallAttempt | None = None
    is_cancelled: bool = False

    def record_outcome(self, outcome: str) -> None:
        """Record in the call history why a call was never sent."""
        if self.attempt:
            self.attempt.end(outcome)


class SharedConnection:
    """A `Connection` to a shared process. It outlasts that process: after a crash, the next request starts another.

    The client's messages go through a queue, so that it can cancel a request, or leave, while the process starts.
    """

    _client: Client

    def __init__(self, shared_client: SharedClient, listener: Listener) -> None:
        """`listener` hears how the first start goes."""
        self._shared_client = shared_client
        self._shared = shared_client.shared
        self._listener = listener
        self._input_ended = asyncio.Event()
        self._signal_number: int | None = None
        self._queue = Mailbox[_QueuedMessage]()
        # The requests that have been queued, until each is sent or cancelled.
        self._unsent: list[_QueuedMessage] = []
        self._used_at = clock.now()

    @property
    def idle_since(self) -> float | None:
        return self._used_at if self._has_had_all_replies() else None

    async def wait_until_ready(self) -> None:
        self._shared_client.listener = self._listener
        try:
            await self._shared_client.wait_until_ready()
        finally:
            self._shared_client.listener = None

    async def run(self, client: Client, *, lingers: bool = False) -> BoxdError | None:
        # A failed start does not end this connection, so it has no need to linger.
        self._client = client
        try:
            async with in_background(self._finish_after_the_input()):
                await first_of(self._queue_from_client(), self._route_from_queue(), self._carry_to_client())
            return self._shared_client.error
        finally:
            error = self._shared_client.error
            for queued in self._unsent:
                queued.record_outcome(error.code if error else "cancelled")

    def end_input(self) -> None:
        self._input_ended.set()

    async def signal(self, number: int) -> None:
        """End this client's use, as the signal would have ended a process of its own."""
        self._signal_number = number
        self._shared.dismiss(self._shared_client, InputEndedError())

    def follow_output(self, listener: Listener) -> None:
        """Do nothing, since a shared process's stderr may tell of other clients' calls."""

    def exit_status(self, ending: BoxdError) -> int | None:
        return 0 if self._signal_number is None else _SIGNAL_STATUS_BASE + self._signal_number

    async def _finish_after_the_input(self) -> None:
        await self._input_ended.wait()
        await is_done_within(LAST_REPLIES_WAIT_SEC, self._shared.traffic.wait_until(self._has_had_all_replies))
        self._shared.dismiss(self._shared_client, InputEndedError())

    def _has_had_all_replies(self) -> bool:
        return not self._unsent and not self._shared.owes_replies(self._shared_client)

    async def _queue_from_client(self) -> None:
        """Run until the client leaves."""
        while (text := await self._client.receive()) is not None:
            self._used_at = clock.now()
            self._take_frame(text)
            # A long message must not stay in memory until the next one comes.
            del text
            await self._queue.until_below(_MAX_QUEUED_BYTES)

    def _take_frame(self, text: Text) -> None:
        messages = parse(text)
        if isinstance(text, LongText) and (text.excess or (messages and text.had_odd_numbers)):
            self._refuse(text)
        elif not messages:
            self._shared.deliver(self._shared_client, unreadable(messages))
        else:
            size = weight_of(text) // len(messages) + _MESSAGE_OVERHEAD_BYTES
            for message in messages:
                self._enqueue(message, size)

    def _refuse(self, text: LongText) -> None:
        """Answer a long frame that has an excess, or that has NaN, which the server's parser might not survive."""
        request_ids = [message["id"] for message in text.messages or () if is_request(message)]
        if text.excess and text.may_hide_ids:
            request_ids.append(None)
        error = excess_error(text, "client")
        reply = error_reply(None, BOXD_ERROR, error.message, error.as_json()) if text.excess else invalid_request(None)
        for request_id in request_ids:
            self._shared.deliver(self._shared_client, reply | {"id": request_id})

    def _enqueue(self, message: Message, size: int) -> None:
        queued = _QueuedMessage(message, size)
        params = get_object(message, "params")
        if needs_a_process(message):
            self._unsent.append(queued)
            if message["method"] == "tools/call":
                queued.attempt = self._shared.begin_attempt(params.get("name"))
                queued.attempt.context = context_of(params)
        elif message.get("method") == CANCELLED:
            self._cancel_if_unsent(params.get("requestId"))
        self._queue.put(queued, size)
        self._shared_client.holding.add(size)

    def _cancel_if_unsent(self, request_id: object) -> None:
        for queued in self._unsent:
            if queued.message["id"] == request_id:
                self._unsent.remove(queued)
                queued.is_cancelled = True
                queued.record_outcome("cancelled")
                return

    async def _route_from_queue(self) -> None:
        while queued := await self._queue.get():
            await self._route(queued)
            self._shared_client.holding.add(-queued.size)
            del queued

    async def _route(self, queued: _QueuedMessage) -> None:
        if not needs_a_process(queued.message):
            self._shared.send_nowait(self._shared_client, queued.message)
            return

        await self._send_request(queued)
        if not queued.is_cancelled:
            self._unsent.remove(queued)
            # If the start has failed, the request was answered without being routed.
            self._shared.traffic.notify()

    async def _send_request(self, queued: _QueuedMessage) -> None:
        """Send a request, starting the process if need be. If that fails, the reason is the reply."""
        try:
            await self._shared_client.wait_for_a_turn()
        except BoxdError as error:
            self._shared.deliver(self._shared_client, boxd_error_reply(queued.message["id"], error))
            queued.record_outcome(error.code)
            return
        if not queued.is_cancelled:
            self._shared.send_nowait(self._shared_client, queued.message, queued.attempt)

    async def _carry_to_client(self) -> None:
        """Run until the client has been dismissed, and has been sent all that came before."""
        while message := await self._shared_client.inbox.get():
            await self._client.send(Frame.from_message(message))
            del message
