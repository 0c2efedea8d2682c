"""Keeps one process for many clients: started on first use, stopped when idle, and replaced after a crash."""

import asyncio
import itertools
import json
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass, field

from boxd import clock
from boxd.backoff import Backoff
from boxd.diagnostics import Event
from boxd.errors import BOXD_ERROR, BoxdError, ProcessExitedError, ShuttingDownError, StoppedError
from boxd.model.config import MEGABYTE, Config
from boxd.model.server import IDLE_TIMEOUT_SEC
from boxd.protocol.messages import (
    CANCELLED,
    INVALID_REQUEST,
    Message,
    RequestId,
    dump,
    failure,
    get_object,
    notification,
    parse,
    parse_mended,
    refusal,
    request,
    success,
)
from boxd.protocol.tool_filters import hide_tools, is_a_listing
from boxd.protocol.versions import SUBSCRIPTION, Greeting
from boxd.registry.agents import Caller
from boxd.registry.changes import Changes, ListChanged
from boxd.registry.references import ServerReference
from boxd.relay.calls import TIMED_OUT, Attempt
from boxd.relay.connection import Client
from boxd.relay.exclusive_connection import ExclusiveConnection
from boxd.relay.handshake import Handshake, Known
from boxd.relay.mailbox import Mailbox
from boxd.relay.shared_router import Deliveries, SharedRouter, needs_a_process
from boxd.relay.tool_guard import ToolGuard
from boxd.supervisor.lease import Lease
from boxd.supervisor.process import ServerProcess
from boxd.supervisor.supervisor import Supervisor
from boxd.supervisor.warm import WarmPool
from boxd.tasks import Tasks, Wakeup, in_background
from boxd.telemetry.history import History
from boxd.telemetry.progress import Listener

_QUEUED_BYTES = 4 * MEGABYTE
# What a message costs beside its text.
_MESSAGE_BYTES = 1000
# Requests that come this soon after a failed start share its error, and subscribers wait this long for a new process.
_RETRY_SEC = 1.0
_RENEWAL_BACKOFF = Backoff(first_sec=1, longest_sec=30)


@dataclass(frozen=True)
class SharedKey:
    server: str
    agent: str | None
    # Set for a server that is not shared, of which each token is one client.
    token: str | None

    def is_for(self, servers: Collection[str], agent: str | None) -> bool:
        """Whether it is a key of one of these servers, for that agent. None stands for any agent."""
        return self.server in servers and agent in (None, self.agent)


@dataclass(frozen=True, kw_only=True)
class SharingContext:
    """What all shared processes have in common."""

    config: Callable[[], Config]
    supervisor: Supervisor
    warm: WarmPool
    changes: Changes
    history: History
    # The owner of their tasks.
    tasks: Tasks
    # What each server's earlier processes have shown.
    known: defaultdict[str, Known]
    on_closed: Callable[[SharedKey], object]


@dataclass(eq=False)
class SharedClient:
    """One client's place at a hub. Whoever took it must call `leave`."""

    shared: "SharedProcess"
    number: int
    admin: bool
    # Whether it keeps the process from being idle, as a client that comes for one request does.
    holds: bool
    # Whether it is the catalog's, which sees the disabled tools too.
    lists_only: bool
    mail: Mailbox[Message] = field(default_factory=Mailbox)
    # Why the hub let it go.
    error: BoxdError | None = None
    listener: Listener | None = None
    _ids: "itertools.count[int]" = field(default_factory=itertools.count)

    def shown(self, error: BoxdError) -> BoxdError:
        return error.shown(with_log=self.admin)

    async def wait_until_ready(self) -> Greeting:
        """Wait until the process takes requests, starting it if need be. Gives what it said of itself."""
        return await self.shared.ready(self)

    async def send(self, message: Message, is_withdrawn: Callable[[], bool], attempt: Attempt | None) -> None:
        """Send a request, starting the process if need be. If that fails, the reason is the reply."""
        try:
            await self.wait_until_ready()
        except BoxdError as error:
            self.shared.post(self, failure(message["id"], error), 0)
            if attempt:
                attempt.end(error.code)
        else:
            if not is_withdrawn():
                await self.shared.take(self, message, attempt)

    async def ask(
        self,
        method: str,
        params: Message | None,
        seconds: float | None = None,
        on_event: Callable[[Message], Awaitable[None]] | None = None,
        number: RequestId | None = None,
        attempt: Attempt | None = None,
    ) -> Message:
        """The reply. After `seconds` the request is cancelled at the server, and this raises TimeoutError."""
        await self.wait_until_ready()
        number = next(self._ids) if number is None else number
        try:
            async with asyncio.timeout(seconds):
                await self.shared.take(self, request(number, method, params), attempt)
                while message := await self.mail.get():
                    if "method" not in message:
                        return message
                    if message["method"] == CANCELLED:  # That is how a server on stdio may end a subscription.
                        return success(number, {"resultType": "complete", "_meta": {SUBSCRIPTION: number}})
                    if on_event:
                        await on_event(message)
        except TimeoutError:
            self.shared.switch(self, notification(CANCELLED, {"requestId": number, "reason": TIMED_OUT}))
            raise
        raise self.shown(self.error or ShuttingDownError())

    def leave(self) -> None:
        self.shared.dismiss(self, None)


class _Line(Client):
    """The hub's end of the relay to its process."""

    def __init__(self, on_frame: Callable[[str], None]) -> None:
        self.frames = Mailbox[str]()
        self._on_frame = on_frame

    def put(self, message: Message) -> None:
        self.frames.put(text := dump(message), len(text))

    async def receive(self) -> str | None:
        return await self.frames.get()

    async def send(self, frame: str) -> None:
        self._on_frame(frame)


class SharedProcess:
    def __init__(self, key: SharedKey, reference: ServerReference, label: str, context: SharingContext) -> None:
        self.key = key
        # Notified whenever a message has been routed.
        self.traffic = Wakeup()
        self._reference = reference
        self._label = label
        self._lease: Lease | None = None
        self.router = SharedRouter()
        # Whether a client has come for more than its lists. If none has, the process goes with the last seat.
        self.is_wanted = False
        self._context = context
        self._seats: dict[int, SharedClient] = {}
        self._numbers = itertools.count()
        self._line = _Line(lambda frame: None)
        self._relay: ExclusiveConnection | None = None
        self._serving: asyncio.Task[None] | None = None
        self._settled = Wakeup()
        self._waiting = 0
        self._renewal: asyncio.TimerHandle | None = None
        self._renewals = 0
        self._allows_tool: Callable[[str], bool] | None = None
        self._failure: tuple[BoxdError, float] | None = None
        self._closed_with: BoxdError | None = None

    @property
    def process(self) -> ServerProcess | None:
        return self._lease.process if self._lease else None

    @property
    def is_running(self) -> bool:
        return bool(self.router.greeting and self.process and self.process.state != "stopping")

    @property
    def has_clients(self) -> bool:
        return bool(self._seats)

    @property
    def is_busy(self) -> bool:
        """Whether stopping its process now could cut a request short."""
        seats = self._seats.values()
        return bool(self._waiting) or any(seat.holds or self.router.owes_replies(seat.number) for seat in seats)

    @property
    def guard(self) -> ToolGuard | None:
        return self._relay.guard if self._relay else None

    def attempt(self, tool: object) -> Attempt:
        """A call of that tool, whose caller starts to wait now."""
        return Attempt(self._context.history, self._label, self.key.agent, tool)

    def add_client(self, caller: Caller, *, holds: bool, lists_only: bool) -> SharedClient:
        seat = SharedClient(self, next(self._numbers), caller.admin, holds, lists_only)
        self._seats[seat.number] = seat
        self.is_wanted |= not lists_only
        self._note_use()
        return seat

    async def ready(self, seat: SharedClient) -> Greeting:
        """Wait until the process takes requests, starting it if need be."""
        self._waiting += 1
        try:
            while not seat.error:
                if self.is_running and self.router.greeting:
                    return self.router.greeting
                if self._failure and clock.now() < self._failure[1] + _RETRY_SEC:
                    raise seat.shown(self._failure[0])
                if not self._serving:
                    self._serving = self._context.tasks.spawn(self._serve())
                await self._settled.wait()
            raise seat.error
        finally:
            self._waiting -= 1
            self._note_use()

    async def take(self, seat: SharedClient, message: Message, attempt: Attempt | None = None) -> None:
        self.switch(seat, message, attempt)
        await self._line.frames.until_below(_QUEUED_BYTES)

    def switch(self, seat: SharedClient, message: Message, attempt: Attempt | None = None) -> None:
        if seat.number not in self._seats:
            return
        try:
            json.dumps(message, allow_nan=False)
        except (ValueError, RecursionError):  # The server's parser might not survive it.
            self.post(
                seat,
                refusal(message.get("id") if needs_a_process(message) else None, INVALID_REQUEST, "Invalid Request"),
                0,
            )
        else:
            out = self.router.from_client(seat.number, message, wants_whole_lists=seat.lists_only)
            if attempt and out.to_server and self._relay:
                self._relay.calls.expect(out.to_server[0]["id"], attempt)
            self._carry(out, 0)

    def post(self, seat: SharedClient, message: Message, size: int) -> None:
        limit = self._context.config().limits.max_message_mb
        if seat.mail.size <= limit * MEGABYTE:
            seat.mail.put(message, size + _MESSAGE_BYTES)
            return
        seat.mail.close(discard=True)
        behind = f"The client fell more than limits.max_message_mb ({limit} MB) behind a shared process."
        self.dismiss(seat, StoppedError(behind, "Read replies as they come, and connect again."))

    def dismiss(self, seat: SharedClient, error: BoxdError | None) -> None:
        if self._seats.pop(seat.number, None):
            seat.error = error or StoppedError("The client has left.", "Connect again.")
            seat.mail.close()
            self._carry(self.router.leave(seat.number), 0)
            self._close_if_unneeded()

    def close(self, error: BoxdError) -> None:
        if self._closed_with:
            return
        self._closed_with = error
        self._context.on_closed(self.key)
        if self.process:
            self.process.stop(error)
        self._fail_open_requests(error)
        for seat in list(self._seats.values()):
            self.dismiss(seat, error)
        self._settle()

    def forget_failure(self) -> None:
        self._failure = None

    def _close_if_unneeded(self) -> None:
        if not self._seats and not (self.is_wanted and self._serving):
            self.close(StoppedError("Nothing is using it.", "Use it again for a new process."))

    async def _serve(self) -> None:
        """Subscribers would wait for ever, unaware, so while there are any a process that ends is replaced."""
        try:
            while not self._closed_with:
                try:
                    self._failure = None
                    await self._start_and_run(self._context.known[self.key.server])
                except BoxdError as error:
                    self._failure = error, clock.now()
                    self._settle()
                if not self.router.in_use or self._context.supervisor.is_closing:
                    break
                await asyncio.sleep(_RETRY_SEC)
        finally:
            self._serving = None
            self._lease = None
            self._settle()
            self._close_if_unneeded()

    async def _start_and_run(self, known: Known) -> None:
        """Raises unless a process came to take requests."""
        had_greeted, error = await self._run_process(known, probes=known.is_worth_probing)
        if self._lease and self._lease.is_probing and isinstance(error, ProcessExitedError) and not self._closed_with:
            self._lease.process.progress.log("It is started again, since some old servers die of `server/discover`.")
            had_greeted, error = await self._run_process(known, probes=False)
        if not had_greeted:
            raise error

    async def _run_process(self, known: Known, *, probes: bool) -> tuple[bool, BoxdError]:
        """Tells whether it came to take requests, and why it ended."""
        lease = await self._context.warm.acquire(self._reference, Caller(agent=self.key.agent), self._tell_progress)
        self._lease = lease
        process = lease.process
        if self._closed_with:
            process.stop(self._closed_with)

        def on_frame(frame: str) -> None:
            parsed = parse_mended(frame)
            if parsed is None:
                return
            for message in parsed.messages:
                # The relay's own errors for an ended process have its log, which not every client may see.
                is_last_word = process.has_ended and get_object(message, "error").get("code") == BOXD_ERROR
                if not is_last_word and not greeter.takes(message):
                    fitted = self._fitted(message, None if parsed.text is frame else frame)
                    self._carry(self.router.from_server(fitted), len(frame))

        line = self._line = _Line(on_frame)
        self._allows_tool = process.server.spec.tool_filter()
        greeter = Handshake(line.put, iter(self.router.next_id, None))
        self._relay = ExclusiveConnection(lease, self._context.config().limits, for_sharing=True)
        try:
            async with in_background(self._attend(lease, greeter, known, probes=probes)):
                await self._relay.run(line)
        finally:
            line.frames.close(discard=True)
        had_greeted, error = self.router.greeting is not None, await process.ended()
        self._fail_open_requests(error)
        return had_greeted, error

    async def _attend(self, lease: Lease, greeter: Handshake, known: Known, *, probes: bool) -> None:
        """Greet the process, and stop it once it has been idle for long enough."""
        process = lease.process
        if not await process.started():
            return
        lease.is_probing = probes and not known.is_modern
        try:
            async with process.deadline.enforced():
                greeting = await greeter.greet(known, probe=probes)
        except BoxdError as error:
            lease.is_probing = False
            process.stop(error)
            return
        lease.is_probing = False
        known.deaths = 0 if probes else known.deaths + known.is_worth_probing
        self._renewals = 0
        self._carry(self.router.connected(greeting, fragile=bool(known.deaths)), 0)
        self._settle()
        patience = process.server.spec.idle_timeout_sec or IDLE_TIMEOUT_SEC
        while (left := patience - (clock.now() - (lease.idle_since or clock.now()))) > 0:
            await asyncio.sleep(left)
        process.stop(StoppedError(f"It was idle for {patience:g} s.", "Use it again for a new process."))

    def _fitted(self, message: Message, unmended: str | None) -> Message:
        """A message of the server's, as the client that it answers may have it."""
        if unmended is None and not is_a_listing(message.get("result")):
            return message
        asked = self.router.answered_by(message)
        if asked is None:
            return message
        if self._seats[asked.client].lists_only:
            # The catalog leaves out an entry that is not plain JSON, since mending could change its name or schema.
            as_written = parse(unmended or "") or []
            return as_written[0] if len(as_written) == 1 else message
        if asked.method == "tools/list" and is_a_listing(message.get("result")):
            result = message["result"]
            if self.guard:
                self.guard.hide(result, self._allows_tool)
        if self._allows_tool:
            hide_tools([message], self._allows_tool)
        return message

    def _fail_open_requests(self, error: BoxdError) -> None:
        self._carry(self.router.disconnected(lambda seat, number: failure(number, self._seats[seat].shown(error))), 0)

    def _carry(self, out: Deliveries, size: int) -> None:
        for message in out.to_server:
            self._line.put(message)
        for number, message in out.to_clients:
            if seat := self._seats.get(number):
                self.post(seat, message, size)
        if out.to_log and self.process:
            self.process.progress.record_output("stdout", out.to_log)
        for kind in out.changed_lists:
            self._context.changes.publish(ListChanged(self.key.server, self.key.agent, self.key.token, kind))
        if out.needs_renewal and not self._renewal:
            self._renewals += 1
            seconds = _RENEWAL_BACKOFF.wait_after(self._renewals)
            self._renewal = asyncio.get_running_loop().call_later(seconds, self._renew)
        self._note_use()
        self.traffic.notify()

    def _renew(self) -> None:
        self._renewal = None
        self._carry(self.router.renew(), 0)

    def _note_use(self) -> None:
        if self._lease:
            is_busy = not self.router.greeting or self._waiting or self.router.in_use
            is_busy = is_busy or any(seat.holds for seat in self._seats.values())
            self._lease.set_idle(not is_busy)

    def _settle(self) -> None:
        self._settled.notify()

    def _tell_progress(self, event: Event) -> None:
        for seat in self._seats.values():
            if seat.admin and seat.listener:
                seat.listener(event)
