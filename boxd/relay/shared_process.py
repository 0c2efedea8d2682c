"""Keeps one process for many clients: started on first use, stopped when idle, and replaced after a crash."""

import asyncio
import itertools
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial

from boxd import clock
from boxd.backoff import Backoff
from boxd.diagnostics import Event
from boxd.errors import BoxdError, ProcessExitedError, StoppedError
from boxd.model.config import MEGABYTE, Config
from boxd.model.edits import keys_for_a_new_process
from boxd.model.server import IDLE_TIMEOUT_SEC
from boxd.protocol.messages import CANCELLED, Message, RequestId, boxd_error_reply, invalid_request, is_plain_json
from boxd.protocol.versions import LISTEN, Greeting
from boxd.registry.agents import Caller
from boxd.registry.changes import Changes, ListChanged
from boxd.registry.references import Server, ServerReference
from boxd.relay.calls import CallAttempt
from boxd.relay.handshake import ProbeRecord
from boxd.relay.leave_to_ask import LeaveToAsk
from boxd.relay.predecessors import start_after
from boxd.relay.server_queue import ServerQueue
from boxd.relay.shared_client import SharedClient
from boxd.relay.shared_link import SharedLink
from boxd.relay.shared_router import Deliveries, SharedRouter, needs_a_process
from boxd.relay.tool_guard import ToolGuard
from boxd.relay.tool_switches import changes_the_tools
from boxd.supervisor.lease import Lease
from boxd.supervisor.process import ServerProcess
from boxd.supervisor.supervisor import Supervisor
from boxd.supervisor.warm import WarmPool
from boxd.tasks import Tasks, Wakeup, first_of, in_background, is_done_within
from boxd.telemetry.history import History
from boxd.tenants import Tenant

# What a message in a client's inbox is reckoned to cost, beside its text.
_MESSAGE_OVERHEAD_BYTES = 1000
# Requests that come this soon after a failed start share its error, and subscribers wait this long for a new process.
_RETRY_SEC = 1.0
# How long boxd waits before it asks again for a subscription that the server has ended.
_RENEWAL_BACKOFF = Backoff(first_sec=1, longest_sec=30)


@dataclass(frozen=True)
class SharedKey:
    """Says whose shared process something is. Callers with equal keys use the same one."""

    server: str
    agent: str | None
    # Set for a server whose spec does not ask for sharing. Then only the requests of one token share a process.
    token: str | None

    def is_for(self, servers: Collection[str], agent: str | None) -> bool:
        """Tell whether this is a key of one of these servers, for that agent. None stands for any agent."""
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
    # What each server's earlier processes have shown, by the server's name.
    probe_records: defaultdict[str, ProbeRecord]
    on_closed: Callable[[SharedKey], object]


@dataclass(frozen=True)
class _FailedStart:
    """Why the last start failed, and when."""

    error: BoxdError
    failed_at: float


@dataclass(frozen=True)
class _ProcessEnding:
    """Why a process ended, and whether its handshake had succeeded by then."""

    error: BoxdError
    was_ready: bool


class SharedProcess:
    """A group of clients, and the process that serves them. It outlasts each process, until it is closed.

    Its `SharedRouter` decides where each message goes. This class delivers the messages, and starts the processes.
    A process that an edit has outdated keeps its router until its calls are answered, and the next gets a new one.
    """

    def __init__(self, key: SharedKey, reference: ServerReference, server: Server, context: SharingContext) -> None:
        self.key = key
        # The server as the clients have it since the last edit.
        self.server = server
        self.router = SharedRouter()
        # Notified whenever a message has been routed.
        self.traffic = Wakeup()
        self.leave_to_ask = LeaveToAsk()

        self._reference = reference
        self._context = context
        self._closed_with: BoxdError | None = None

        self._clients: dict[int, SharedClient] = {}
        self._client_numbers = itertools.count()
        self._tenants: set[Tenant] = set()
        # How many clients wait for a process now.
        self._waiting_count = 0

        # The task that starts and runs processes, while there is one.
        self._serving: asyncio.Task[None] | None = None
        self._lease: Lease | None = None
        self._link: SharedLink | None = None
        # The outdated processes that have not ended yet.
        self._finishing: dict[SharedRouter, SharedLink] = {}
        self._edited = Wakeup()
        self._failed_start: _FailedStart | None = None
        # Notified whenever a start has succeeded or failed, or will no longer be made.
        self._start_settled = Wakeup()

        self._renewal_timer: asyncio.TimerHandle | None = None
        self._renewal_count = 0

    @property
    def process(self) -> ServerProcess | None:
        return self._lease.process if self._lease else None

    @property
    def guard(self) -> ToolGuard | None:
        """The guard of the latest process's tools, if those are pinned."""
        return self._link.connection.guard if self._link else None

    @property
    def queue(self) -> ServerQueue | None:
        """The queue that a new request would go to."""
        return self._link.queue if self._link else None

    @property
    def is_running(self) -> bool:
        """Whether a process takes requests now."""
        return bool(self.router.greeting and self.process and self.process.state != "stopping")

    @property
    def is_wanted(self) -> bool:
        """Whether any client has come for more than the lists. If none has, the process stops with the last client."""
        return self.leave_to_ask.has_callers

    @property
    def is_barred_from_asking(self) -> bool:
        """Whether a process runs that was not told that it may ask questions. It may offer fewer tools for that."""
        greeting = self.router.greeting
        return greeting is not None and not greeting.is_modern and not self.leave_to_ask.was_given

    @property
    def has_clients(self) -> bool:
        return bool(self._clients)

    @property
    def is_busy(self) -> bool:
        """Whether stopping the process now could cut a request short."""
        if self._waiting_count:
            return True
        return any(client.holds or self.router.owes_replies(client.number) for client in self._clients.values())

    def owes_replies(self, client: SharedClient) -> bool:
        """Tell whether a client waits for a reply, from the process that runs now or from an outdated one."""
        return any(router.owes_replies(client.number) for router in (self.router, *self._finishing))

    def begin_attempt(self, tool: object) -> CallAttempt:
        """Begin a call of that tool, whose caller starts to wait now."""
        return CallAttempt(self._context.history, self.server.label, self.key.agent, tool)

    def add_client(self, caller: Caller, *, holds: bool, lists_only: bool) -> SharedClient:
        """Add a client, which must `leave` in the end. This starts no process."""
        number = next(self._client_numbers)
        client = SharedClient(self, number, is_admin=caller.admin, holds=holds, lists_only=lists_only)
        self._clients[number] = client
        self._tenants.add(caller.tenant)
        if not lists_only:
            self.leave_to_ask.has_callers = True
        # A client that stays says what it can do only once the process runs, so it is taken to be able to answer. That
        # guess is no reason to replace a process, whose clients would lose the state that they share.
        if not holds and not (self.is_running and self.is_barred_from_asking):
            self.leave_to_ask.has_answerers = True
        self._update_idleness()
        return client

    async def wait_until_ready(self, client: SharedClient) -> Greeting:
        """Wait until a process takes requests, starting one if need be. Raises why the client cannot have one."""
        if client.is_admin and client.listener and self.process and self.process.state == "starting":
            # Another client has begun this start, which may be waiting for someone to log in.
            self.process.progress.repeat_warnings(client.listener)

        self._waiting_count += 1
        try:
            while not client.error:
                if self.is_running and self.router.greeting:
                    return self.router.greeting
                if self._failed_start and clock.now() < self._failed_start.failed_at + _RETRY_SEC:
                    raise client.visible_part_of(self._failed_start.error)
                if not self._serving:
                    self._serving = self._context.tasks.spawn(self._serve(self.router))
                await self._start_settled.wait()
            raise client.error
        finally:
            self._waiting_count -= 1
            self._update_idleness()

    async def send(self, client: SharedClient, message: Message, attempt: CallAttempt | None = None) -> None:
        """Route a client's message, and then wait while too much is queued for the process."""
        self.send_nowait(client, message, attempt)
        del message
        if self._link:
            await self._link.queue.wait_for_room()

    def send_nowait(self, client: SharedClient, message: Message, attempt: CallAttempt | None = None) -> None:
        """Route a client's message. For one that `needs_a_process`, the client must have waited until one is ready."""
        if client.number not in self._clients:
            return
        if not is_plain_json(message):
            # The server's parser might not survive it, and other clients would suffer.
            request_id = message["id"] if needs_a_process(message) else None
            self.deliver(client, invalid_request(request_id))
            return

        if "id" not in message or "method" not in message:
            self._take_cancellation_or_reply(client, message)

        out = self.router.from_client(client.number, message, wants_whole_lists=client.lists_only)
        if out.forwarded_id is not None and self._link:
            if message["method"] != LISTEN:
                self._link.freeze_watch.note_request()
            if attempt:
                self._link.connection.calls.expect(out.forwarded_id, attempt)
            if client.lists_only:
                self._link.connection.expect_raw_reply(out.forwarded_id)
        self._carry_out(out)

    def deliver(self, client: SharedClient, message: Message, size: int = 0) -> None:
        """Put a message in a client's inbox. One that is too far behind is dismissed, so that it holds up no other."""
        limit_mb = self._context.config().limits.max_message_mb
        if client.inbox.size <= limit_mb * MEGABYTE:
            client.inbox.put(message, size + _MESSAGE_OVERHEAD_BYTES)
            return
        client.inbox.close(discard=True)
        behind = f"The client fell more than limits.max_message_mb ({limit_mb} MB) behind a shared process."
        self.dismiss(client, StoppedError(behind, "Read replies as they come, and connect again."))

    def dismiss(self, client: SharedClient, error: BoxdError | None) -> None:
        """Remove a client, and cancel its open requests. `error` is None if it leaves of its own accord."""
        if self._clients.pop(client.number, None) is None:
            return
        client.error = error or StoppedError("The client has left.", "Connect again.")
        client.inbox.close()
        if self.router.owes_replies(client.number) and self._link:
            self._link.freeze_watch.note_giving_up()
        for router in list(self._finishing):
            self._carry_out_for(router, router.leave(client.number))
        self._carry_out(self.router.leave(client.number))
        self._close_if_unneeded()

    def close(self, error: BoxdError) -> None:
        """Stop the process and dismiss every client, for that reason. Calling this again does nothing."""
        if self._closed_with:
            return
        self._closed_with = error
        self._context.on_closed(self.key)

        if self.process:
            self.process.stop(error)
        for link in self._finishing.values():
            link.connection.process.stop(error)
        for router in (self.router, *self._finishing):
            self._fail_open_requests(router, error)
        for client in list(self._clients.values()):
            self.dismiss(client, error)
        self._start_settled.notify()

    def replace_if_misinformed(self) -> None:
        """Replace a legacy process if what it was told about questions does not fit the clients that have come since.

        It finishes its calls.
        """
        greeting = self.router.greeting
        is_misinformed = self.leave_to_ask.was_given != self.leave_to_ask.is_due
        if self.process and greeting and not greeting.is_modern and is_misinformed:
            reason = "A server of its version learns only at its start whether its callers can answer questions."
            self.process.outdate(StoppedError(reason, "Call it again."))

    def forget_failure(self) -> None:
        """Let the next request start a process at once, though the last start has only just failed."""
        self._failed_start = None

    def follow_edit(self, server: Server) -> None:
        """Take note of an edit that lets the clients stay, and tell them if it has switched one of their tools."""
        before = self.server
        self.server = server
        names = self._link.connection.conversation.tool_names if self._link and server.is_saved else None
        if changes_the_tools(before.spec, server.spec, names) or keys_for_a_new_process(before.spec, server.spec):
            self._carry_out(self.router.announce_changed_tools(self._clients))
        if self._link:
            self._link.freeze_watch.follow_edit(has_calls=self._has_calls(self.router))
        self._edited.notify()

    def _take_cancellation_or_reply(self, client: SharedClient, message: Message) -> None:
        """Offer it to the outdated processes too. Each router ignores what is about no request of its own."""
        for router in list(self._finishing):
            self._carry_out_for(router, router.from_client(client.number, message))
        if self._link and message.get("method") == CANCELLED:
            self._link.freeze_watch.note_giving_up()
        elif self._link and self.router.questions.any_open():
            # The server's time begins again with the user's answer.
            self._link.freeze_watch.note_request()

    def _decide_whether_it_may_ask(self) -> None:
        # A client that stays may have joined an earlier process, which could not be told any more.
        if any(not client.holds for client in self._clients.values()):
            self.leave_to_ask.has_answerers = True
        self.leave_to_ask.was_given = self.leave_to_ask.is_due

    def _has_calls(self, router: SharedRouter) -> bool:
        return any(map(router.owes_replies, self._clients))

    def _close_if_unneeded(self) -> None:
        stays_for_later_clients = self.is_wanted and (self._serving is not None or bool(self._finishing))
        if not self._clients and not stays_for_later_clients:
            self.close(StoppedError("Nothing is using it.", "Use it again for a new process."))

    # Starting and running processes.

    async def _serve(self, router: SharedRouter) -> None:
        """Run a process, and replace it for as long as there are subscribers, who would otherwise wait unaware.

        Once an edit has given `router` a successor, this only sees its last process to its end.
        """
        try:
            while not self._closed_with:
                self._failed_start = None
                try:
                    predecessors = [link.connection.process for link in self._finishing.values()]
                    await start_after(predecessors, partial(self._start_and_run, router))
                except BoxdError as error:
                    # Its traceback leads back here, and that cycle would keep all until a garbage collection.
                    self._failed_start = _FailedStart(error.with_traceback(None), clock.now())
                    self._start_settled.notify()

                if router is not self.router or not router.in_use or self._context.supervisor.is_closing:
                    break
                await asyncio.sleep(_RETRY_SEC)
        finally:
            if router is self.router:
                self._serving = None
                self._lease = None
            self._finishing.pop(router, None)
            self._start_settled.notify()
            self._close_if_unneeded()

    def _hand_over(self, link: SharedLink) -> None:
        """Let a process that an edit has outdated finish its calls, and have later requests start a new one."""
        assert self._serving
        old_router = self.router
        self.router = old_router.hand_over(self._clients)
        self.router.questions.take_over_from(old_router.questions)
        self._finishing[old_router] = link
        if old_router.greeting is None:
            # It has been sent no client's request, and its start must not count as a failed one.
            self._serving.cancel()

        self._serving = None
        self._lease = None
        self._link = None
        self._carry_out_for(old_router, Deliveries())
        if self.router.in_use:
            self._serving = self._context.tasks.spawn(self._serve(self.router))
        self._start_settled.notify()

    async def _start_and_run(self, router: SharedRouter) -> None:
        """Run a process until it ends. Raises why it ended, if it never came to take requests."""
        if self._closed_with:
            return
        record = self._context.probe_records[self.key.server]
        if self.server.spec.legacy_protocol:
            record.is_modern = False
        ending = await self._run_process(router, record, probes=record.is_worth_probing)
        if ending.was_ready:
            return

        lease = self._lease
        if lease and lease.is_probing and isinstance(ending.error, ProcessExitedError) and not self._closed_with:
            lease.process.progress.log("It is started again, since some old servers die of `server/discover`.")
            ending = await self._run_process(router, record, probes=False, probed=lease.process)

        if not ending.was_ready:
            raise ending.error

    async def _run_process(
        self, router: SharedRouter, record: ProbeRecord, *, probes: bool, probed: ServerProcess | None = None
    ) -> _ProcessEnding:
        """Run one process. `probed` is the one that has just died while it was probed."""
        listener = partial(_report_progress, self._clients)
        lease = await self._context.warm.acquire(self._reference, Caller(agent=self.key.agent), listener)
        self._lease = lease
        lease.shared_by = self._tenants
        if probed:
            lease.process.continue_start_of(probed)
        if self._closed_with:
            lease.process.stop(self._closed_with)

        link = SharedLink(lease, self._context.config().limits, router.next_id, partial(self._take_from_server, router))
        self._link = link
        lease.on_outdated = partial(self._hand_over, link)
        async with in_background(self._look_after(lease, link, record, probes=probes)):
            await link.run()

        was_ready = router.greeting is not None
        error = await lease.process.ended()
        self._fail_open_requests(router, error)
        return _ProcessEnding(error, was_ready)

    async def _look_after(self, lease: Lease, link: SharedLink, record: ProbeRecord, *, probes: bool) -> None:
        """Make the handshake with a new process, let the clients use it, and stop it if it is long idle or frozen."""
        process = lease.process
        if not await process.started():
            return

        # If the process exits during the handshake, this task is cancelled and the flag stays set.
        lease.is_probing = probes and not record.is_modern
        if not process.outdated_by:
            self._decide_whether_it_may_ask()
        try:
            async with process.deadline.enforced():
                greeting = await link.handshake.perform(record, probes=probes, may_ask=self.leave_to_ask.was_given)
        except BoxdError as error:
            lease.is_probing = False
            process.stop(error)
            return
        lease.is_probing = False
        if process.outdated_by:
            return
        record.note_success(was_probed=probes)

        self._renewal_count = 0
        self._carry_out(self.router.connected(greeting, fragile=record.deaths > 0))
        self._start_settled.notify()
        has_calls = partial(self._has_calls, self.router)
        watching = link.freeze_watch.run(greeting, has_calls, self.router.questions.any_open)
        await first_of(_stop_when_idle(lease, self._edited), watching)

    def _update_idleness(self) -> None:
        if self._lease is None:
            return
        is_needed = self.router.greeting is None or self._waiting_count > 0 or self.router.in_use
        self._lease.set_idle(not is_needed and not any(client.holds for client in self._clients.values()))

    # Doing what the router says.

    def _take_from_server(self, router: SharedRouter, message: Message, size: int) -> None:
        if router is self.router:
            self._carry_out(router.from_server(message), size)
        else:
            self._carry_out_for(router, router.from_server(message), size)

    def _fail_open_requests(self, router: SharedRouter, error: BoxdError) -> None:
        def reply_for(client: int, request_id: RequestId) -> Message:
            return boxd_error_reply(request_id, self._clients[client].visible_part_of(error))

        self._carry_out(router.disconnected(reply_for))

    def _carry_out_for(self, old_router: SharedRouter, out: Deliveries, size: int = 0) -> None:
        """Like `_carry_out`, for an outdated process. That is stopped once it has no call left."""
        link = self._finishing[old_router]
        process = link.connection.process
        for message in out.to_server:
            link.queue.put(message)
        if out.to_log:
            process.progress.record_output("stdout", out.to_log)
        self._carry_out(Deliveries(to_clients=out.to_clients), size)
        if not old_router.in_use:
            process.stop_as_outdated()

    def _carry_out(self, out: Deliveries, size: int = 0) -> None:
        """Send everything where the router says. `size` is that of the server's frame that has led to it."""
        if self._link:
            for message in out.to_server:
                self._link.queue.put(message)
        for number, message in out.to_clients:
            if number in self._clients:
                self.deliver(self._clients[number], message, size)
        if out.to_log and self.process:
            self.process.progress.record_output("stdout", out.to_log)

        for kind in out.changed_lists:
            self._context.changes.publish(ListChanged(self.key.server, self.key.agent, self.key.token, kind))
        if out.needs_renewal:
            self._schedule_renewal()

        self._update_idleness()
        self.traffic.notify()

    def _schedule_renewal(self) -> None:
        if self._renewal_timer is None:
            self._renewal_count += 1
            seconds = _RENEWAL_BACKOFF.wait_after(self._renewal_count)
            self._renewal_timer = asyncio.get_running_loop().call_later(seconds, self._renew_subscriptions)

    def _renew_subscriptions(self) -> None:
        self._renewal_timer = None
        self._carry_out(self.router.renew())


def _report_progress(clients: dict[int, SharedClient], event: Event) -> None:
    for client in clients.values():
        if client.is_admin and client.listener:
            client.listener(event)


async def _stop_when_idle(lease: Lease, edited: Wakeup) -> None:
    """Stop a process once it has been idle for its server's `idle_timeout_sec`."""
    # Each sleep lasts until the earliest moment at which the timeout could be over, so a call need not reset a timer.
    while True:
        timeout_sec = lease.process.server.spec.idle_timeout_sec or IDLE_TIMEOUT_SEC
        idle_sec = 0.0 if lease.idle_since is None else clock.now() - lease.idle_since
        if idle_sec >= timeout_sec:
            break
        await is_done_within(timeout_sec - idle_sec, edited.wait())
    lease.process.stop(StoppedError(f"It was idle for {timeout_sec:g} s.", "Use it again for a new process."))
