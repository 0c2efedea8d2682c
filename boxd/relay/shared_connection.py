"""Drives the traffic between a client that stays connected and its seat at a hub."""

import asyncio
from dataclasses import dataclass

from boxd.errors import BoxdError, InputEndedError
from boxd.model.config import MEGABYTE
from boxd.protocol.messages import CANCELLED, Message, dump, get_object, parse, unreadable
from boxd.relay.calls import Attempt
from boxd.relay.connection import LAST_REPLIES_WAIT_SEC, Client
from boxd.relay.mailbox import Mailbox
from boxd.relay.shared_process import SharedClient
from boxd.relay.shared_router import needs_a_process
from boxd.tasks import first_of, in_background, is_done_within
from boxd.telemetry.progress import Listener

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


class SharedConnection:
    """A `Connection` to a shared process. It outlasts that process: after a crash, the next request starts another."""

    _client: Client

    def __init__(self, seat: SharedClient, listener: Listener) -> None:
        """`listener` hears how the first start goes."""
        self._seat = seat
        self._listener = listener
        self._input_ended = asyncio.Event()
        self._signal_number: int | None = None
        # What has come while the process starts, and of that each request until it is cancelled or sent.
        self._held = Mailbox[_Pending]()
        self._unsent: list[_Pending] = []

    async def wait_until_ready(self) -> None:
        self._seat.listener = self._listener
        try:
            await self._seat.wait_until_ready()
        finally:
            self._seat.listener = None

    async def run(self, client: Client, *, lingers: bool = False) -> BoxdError | None:
        # A failed start does not end this connection, so it has no need to linger.
        self._client = client
        try:
            async with in_background(self._finish_after_the_input()):
                await first_of(self._from_client(), self._to_hub(), self._to_client())
            return self._seat.error
        finally:
            for pending in self._unsent:
                pending.end(self._seat.error.code if self._seat.error else "cancelled")

    def end_input(self) -> None:
        self._input_ended.set()

    async def signal(self, number: int) -> None:
        """End this client's use, as the signal would have ended a process of its own."""
        self._signal_number = number
        self._seat.shared.dismiss(self._seat, InputEndedError())

    def follow_output(self, listener: Listener) -> None:
        """Do nothing, since a shared process's stderr may tell of other clients' calls."""

    def exit_status(self, ending: BoxdError) -> int | None:
        return 0 if self._signal_number is None else 128 + self._signal_number

    async def _finish_after_the_input(self) -> None:
        await self._input_ended.wait()
        shared = self._seat.shared
        await is_done_within(LAST_REPLIES_WAIT_SEC, shared.traffic.wait_until(self._has_had_all_replies))
        shared.dismiss(self._seat, InputEndedError())

    def _has_had_all_replies(self) -> bool:
        return not self._unsent and not self._seat.shared.router.owes_replies(self._seat.number)

    async def _from_client(self) -> None:
        while (frame := await self._client.receive()) is not None:
            if not (messages := parse(frame)):
                self._seat.shared.post(self._seat, unreadable(messages), 0)
            for message in messages or ():
                pending = _Pending(message)
                params = get_object(message, "params")
                if needs_a_process(message):
                    self._unsent.append(pending)
                    if message["method"] == "tools/call":
                        pending.attempt = self._seat.shared.attempt(params.get("name"))
                elif message.get("method") == CANCELLED:
                    self._take_back(params.get("requestId"))
                self._held.put(pending, len(frame) + _MESSAGE_BYTES)
                await self._held.until_below(_HELD_BYTES)

    async def _to_hub(self) -> None:
        while pending := await self._held.get():
            if not needs_a_process(pending.message):
                self._seat.shared.switch(self._seat, pending.message)
                continue
            await self._seat.send(pending.message, pending.is_withdrawn, pending.attempt)
            if not pending.is_cancelled:
                self._unsent.remove(pending)
                # If the start has failed, the request was answered without being routed.
                self._seat.shared.traffic.notify()

    def _take_back(self, number: object) -> None:
        pending = next((each for each in self._unsent if each.message["id"] == number), None)
        if pending:
            self._unsent.remove(pending)
            pending.is_cancelled = True
            pending.end("cancelled")

    async def _to_client(self) -> None:
        while message := await self._seat.mail.get():
            await self._client.send(dump(message))
