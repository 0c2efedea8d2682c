"""Carries the traffic between one client and a process that is its alone. Each direction waits for its reader."""

import asyncio
import json
import signal
from functools import partial

from boxd.diagnostics import Notice, NoticeCode
from boxd.errors import (
    BoxdError,
    InputEndedError,
    MessageTooLargeError,
    ProcessExitedError,
    ShuttingDownError,
    StoppedError,
)
from boxd.model.config import MEGABYTE, DaemonLimits
from boxd.protocol.messages import Frame, Line, RequestId, Text
from boxd.relay.calls import Calls
from boxd.relay.connection import LAST_REPLIES_WAIT_SEC, Client
from boxd.relay.conversation import Conversation
from boxd.relay.exchange import Exchange
from boxd.relay.routed import Routed
from boxd.relay.server_input import ServerInput
from boxd.relay.tool_guard import ToolGuard
from boxd.relay.tool_rules import ToolRules
from boxd.relay.tool_screen import ToolScreen
from boxd.relay.tool_switches import changes_the_tools, has_other_switches
from boxd.supervisor.lease import Lease
from boxd.supervisor.process import GRACE_SEC, ServerProcess
from boxd.tasks import Wakeup, first_of, in_background, is_done_within
from boxd.telemetry.progress import Listener
from boxd.telemetry.symptoms import mentions_a_refused_write

# While this much of a client's input waits for the process or for its list of tools, no more is read.
_MAX_WAITING_BYTES = 4 * MEGABYTE
# A server can fail before its client has asked anything, and a client that probes asks twice. Both should hear why.
_FIRST_REQUEST_WAIT_SEC = 4
_NEXT_REQUEST_WAIT_SEC = 1.5
# How long a server has to exit by itself, after the end of its input.
_OWN_EXIT_WAIT_SEC = 10
# How long boxd waits for a page of the list of tools, when it asks for that before it lets a call through.
_LIST_WAIT_SEC = 10
# A longer reply is no error message, and is not worth searching for a complaint.
_MAX_ERROR_CHARS = 4096
_KILLED_STATUSES = (128 + signal.SIGTERM, 128 + signal.SIGKILL)


class ExclusiveConnection:
    """A `Connection` to a leased process. It ends with that process, and `run` releases the lease.

    All the rules are in its `Exchange`, which does no I/O. This class moves the bytes, and keeps the time.
    """

    # `run` sets this. Whoever calls `serve` does so first.
    client: Client

    def __init__(
        self, lease: Lease, limits: DaemonLimits, *, is_shared: bool = False, outlasts_a_drain: bool = False
    ) -> None:
        """With `is_shared` the client is a `SharedLink`, which is told unasked when a tool is accepted."""
        process = lease.process
        self.process = process
        self.calls = Calls(process)
        self.guard: ToolGuard | None = None
        self._lease = lease
        self._patience_sec = limits.client_timeout_sec
        self._is_shared = is_shared
        self._outlasts_a_drain = outlasts_a_drain

        self._input_ended = asyncio.Event()
        # The lists that have changed, of which the client has not been told yet.
        self._unannounced: set[str] = set()
        self._lists_changed = Wakeup()
        self._edited = Wakeup()
        # Set once the process runs, or never will.
        self._start_settled = asyncio.Event()
        # Set once the client has been told why the process has ended.
        self._failure_told = asyncio.Event()
        # A revocation fails the calls before the process ends. That end must wait until a slow client has been told.
        self._telling_failures = asyncio.Lock()
        # Notified whenever the exchange has taken something in, and its results have been delivered.
        self._traffic = Wakeup()
        # The lines that came before the process ran. None once they have been passed on.
        self._early_lines: list[Line] | None = []
        self._ending: BoxdError | None = None

        self._screen: ToolScreen | None = None
        if process.pins is not None:
            self.guard = ToolGuard(process, process.pins, partial(self.announce, "tools"))
            self._screen = ToolScreen(self.guard)
        spec = process.server.spec
        self._exchange = Exchange(
            limits.max_message_mb * MEGABYTE,
            spec.tool_filter(),
            # A remote server may get a login's token at any time.
            partial(_mask_secrets, process) if spec.secret_names() or spec.url else None,
            self.calls,
            self._screen,
            is_editable=process.server.is_saved,
        )
        self._input = ServerInput(lease, self._exchange)
        self._spec = spec
        lease.on_edited = self._follow_edit
        lease.has_calls = lambda: self._exchange.owed_replies

    @property
    def conversation(self) -> Conversation:
        """What the client has set up and been shown. Only a saved server's connection keeps that."""
        return self._rules.conversation

    @property
    def has_running_calls(self) -> bool:
        return self._exchange.has_running_calls

    @property
    def _rules(self) -> ToolRules:
        assert self._exchange.tool_rules
        return self._exchange.tool_rules

    @property
    def idle_since(self) -> float | None:
        return None if self._exchange.owed_replies else self._lease.used_at

    async def wait_until_ready(self) -> None:
        if not await self.process.started():
            raise await self.process.ended()

    async def run(self, client: Client, *, lingers: bool = False) -> BoxdError | None:
        self.client = client
        try:
            await first_of(self._carry_from_client(), self.serve(lingers=lingers))
            return self._ending
        finally:
            self.close()

    async def serve(self, *, lingers: bool = False) -> BoxdError | None:
        """Like `run`, for a caller that reads the client itself and gives its frames to `take`. It must `close`."""
        chores = [self._finish_after_the_input(), self._finish_at_a_drain(), self._fail_calls_when_revoked()]
        if self.process.server.is_saved:
            chores += [self._announce_changed_lists(), self._limit_waits_for_the_list()]
        async with in_background(*chores):
            await self._carry_from_server(lingers=lingers)
        return self._ending

    async def take(self, *texts: Text) -> None:
        """Take the client's next frames, and wait while the process is too far behind."""
        routed = self._exchange.from_client(*texts)
        if self._ending:
            routed.to_server.clear()
            routed.to_client += self._exchange.fail(self._ending)
            if routed.to_client:
                self._failure_told.set()
        elif self._early_lines is not None:
            self._early_lines += routed.to_server
            self._input.kept_back_bytes += sum(map(len, routed.to_server))
            routed.to_server.clear()
            if self._input.kept_back_bytes > _MAX_WAITING_BYTES:
                self._input.recount()
                await self._start_settled.wait()
        elif not self._exchange.server_spoke:
            self._keep_probes_from_an_old_server(routed)
            if self._exchange.waiting:
                self._lease.expect_answer()
        await self._deliver(routed, "boxd")
        if self._is_too_much_screened():
            await self._traffic.wait_until(lambda: not self._is_too_much_screened())

    def close(self) -> None:
        """Release the lease, which stops the process. Calling this again does nothing."""
        self._lease.release()
        self._input.close()
        self.calls.end_all("cancelled")
        if self.guard:
            self.guard.close()

    def is_open(self, request_id: RequestId) -> bool:
        return self._exchange.is_open(request_id)

    async def wait_until_answered(self) -> None:
        """Wait until the client has been sent every reply that it is owed."""
        await self._traffic.wait_until(lambda: not self._exchange.owed_replies)

    def announce(self, kind: str) -> None:
        """Have the client told that one of its lists, such as "tools", has changed."""
        self._unannounced.add(kind)
        self._lists_changed.notify()

    def end_input(self) -> None:
        self._input_ended.set()

    async def signal(self, number: int) -> None:
        await self._lease.signal(number)

    def follow_output(self, listener: Listener) -> None:
        self.process.progress.follow_output(listener)

    def exit_status(self, ending: BoxdError) -> int | None:
        status = self.process.exit_status
        # Many servers stay after the end of their input. One that boxd has stopped for that did nothing wrong.
        if isinstance(ending, InputEndedError) and (status is None or status in _KILLED_STATUSES):
            return 0
        return status

    def expect_raw_reply(self, request_id: RequestId) -> None:
        """Have the reply to a request that is about to come passed on unmended, and with all of its tools."""
        self._exchange.expect_raw_reply(request_id)

    def abandon_requests(self) -> None:
        """Forget the open requests, since nobody waits for their replies any more."""
        self.calls.end_all("cancelled")
        self._exchange.fail(InputEndedError())
        self._traffic.notify()

    async def _carry_from_client(self) -> None:
        """Run until the client leaves."""
        while (text := await self.client.receive()) is not None:
            await self.take(text, *self.client.receive_buffered())
            # An idle connection must not keep its last message in memory.
            del text

    async def _carry_from_server(self, *, lingers: bool) -> None:
        """Run until the process has ended, and every open request has been told why."""
        if await self.process.started():
            await self._pass_on_early_lines()
            await self._carry_stdout()
        self._ending = await self.process.ended()
        self._early_lines = None
        self._input.kept_back_bytes = 0
        self._start_settled.set()

        await self._fail_open_requests(self._ending)

        was_on_purpose = isinstance(self._ending, StoppedError | MessageTooLargeError)
        if lingers and not self._exchange.server_spoke and not was_on_purpose:
            await is_done_within(_FIRST_REQUEST_WAIT_SEC, self._failure_told.wait())
            await asyncio.sleep(_NEXT_REQUEST_WAIT_SEC)

    async def _fail_open_requests(self, error: BoxdError) -> None:
        async with self._telling_failures:
            while replies := self._exchange.fail_some(error):
                await self._deliver(Routed(to_client=replies), "boxd")
                await asyncio.sleep(0)
            replies = self._exchange.fail(error)
            if replies:
                self._failure_told.set()
            await self._deliver(Routed(to_client=replies), "boxd")

    async def _fail_calls_when_revoked(self) -> None:
        await self.process.revoked.wait()
        if self.process.stop_reason and not self._ending:
            # A shared process passes this on to clients that may not see the log.
            self._ending = self.process.stop_reason.shown(with_log=False)
            await self._fail_open_requests(self._ending)

    async def _pass_on_early_lines(self) -> None:
        lines = self._early_lines or []
        self._early_lines = None
        self._input.kept_back_bytes = 0
        self._start_settled.set()
        self.process.watch.metrics.to_server.inc(len(lines))
        await self._send_first_lines(lines)

    async def _send_first_lines(self, lines: list[Line]) -> None:
        """Give a program that has just started all that the client has sent so far."""
        routed = Routed(to_server=lines)
        self._keep_probes_from_an_old_server(routed)
        if self._exchange.waiting:
            self._lease.expect_answer()
        await self._input.write(routed.to_server, None)
        await self._deliver(Routed(to_client=routed.to_client), "boxd")

    def _keep_probes_from_an_old_server(self, routed: Routed) -> None:
        """Some old SDKs die of a modern client's first message. If boxd chose such an SDK, it answers in its place."""
        # A shared process finds out for itself what its server survives.
        if not self._exchange.server_spoke and self.process.is_too_old_for_a_probe and not self._lease.is_probing:
            self._exchange.refuse_probes(routed)

    async def _carry_stdout(self) -> None:
        while True:
            data = await self._lease.read_stdout()
            if data and self.process.revoked.is_set():
                continue
            had_spoken = self._exchange.server_spoke
            routed = self._exchange.from_server(data)
            if self._exchange.server_spoke and not had_spoken:
                self._lease.note_answer()
            self._check_for_complaints(routed.to_client)
            await self._deliver(routed, "stdout")
            del routed

            if self._exchange.overflowed:
                self.process.stop(self._exchange.too_large("server"))
                return
            if not data:
                unanswered = await self._lease.follow_second_program()
                if unanswered is None:
                    break
                await self._send_first_lines(list(unanswered))
                # The end of the input was passed on already, but to the first program.
                if self._input_ended.is_set() and not self._exchange.owed_replies:
                    self._lease.close_stdin()

        # It may well have exited even so, since a busy engine can take longer than this to tell.
        if not await is_done_within(GRACE_SEC, self.process.ended()):
            reason = ProcessExitedError("The server's stdout has ended.", "Look at its log, and connect again.")
            self.process.stop(reason)

    def _check_for_complaints(self, frames: list[Frame]) -> None:
        for frame in frames:
            text = frame.text
            if not isinstance(text, str):
                continue
            if "redirect_uri=" in text and self.process.login_watch:
                self.process.login_watch.check_reply(text)
            if len(text) >= _MAX_ERROR_CHARS:
                continue
            # Every reply comes through here, and this is much quicker than the search for what the complaint is.
            if '"error"' in text or '"isError"' in text or mentions_a_refused_write(text):
                self.process.check_for_a_complaint(text)

    async def _deliver(self, routed: Routed, log_source: str) -> None:
        """Send each part of what the exchange has routed to where it goes."""
        self._input.recount()
        if routed.released:
            # At once, so that no later frame overtakes these. Waiting for room could keep the server's output unread.
            await self._input.write(routed.released, None)
        if routed.to_log:
            self.process.record_output(log_source, routed.to_log)
        watch = self.process.watch
        for code, message in routed.refusals:
            watch.record_refusal(code, message)
        if routed.to_client:
            await self.client.send_all(routed.to_client)
            watch.metrics.to_client.inc(len(routed.to_client))
        self._traffic.notify()
        if routed.to_server:
            await self._input.write(routed.to_server, self._patience_sec)
            watch.metrics.to_server.inc(len(routed.to_server))

    async def _finish_after_the_input(self) -> None:
        await self._input_ended.wait()
        await self._start_settled.wait()
        # A server on the official SDKs drops the calls it is working on when its stdin ends, so that must wait.
        await is_done_within(LAST_REPLIES_WAIT_SEC, self.wait_until_answered())
        self._lease.close_stdin()

        await is_done_within(_OWN_EXIT_WAIT_SEC, self.process.ended())
        if self.process.state != "stopping":
            message = f"The server is stopped, {_OWN_EXIT_WAIT_SEC} s after the end of its input."
            self.process.progress.warn(Notice(NoticeCode.STOPPED_AFTER_INPUT, message))
            self.process.stop(InputEndedError())

    async def _finish_at_a_drain(self) -> None:
        await self._lease.drain_requested.wait()
        self._exchange.closed_with = ShuttingDownError()
        await self._traffic.wait_until(lambda: not self._exchange.has_running_calls)
        if self._outlasts_a_drain:
            self._lease.drained.set()
        else:
            self.process.stop(ShuttingDownError())

    async def _announce_changed_lists(self) -> None:
        while True:
            await self._lists_changed.wait_until(lambda: self._unannounced)
            frames = self.conversation.announcements(self._unannounced.pop(), even_unasked=self._is_shared)
            await self._deliver(Routed(to_client=frames), "boxd")

    async def _limit_waits_for_the_list(self) -> None:
        """Stop waiting for a page of tools that boxd has asked for, if the server does not give it in time."""
        await self._start_settled.wait()
        await self._edited.wait_until(lambda: self._screen)
        screen = self._screen
        assert screen
        while True:
            await screen.began_asking.wait_until(lambda: screen.own_request_id)
            request_id = screen.own_request_id
            await asyncio.sleep(_LIST_WAIT_SEC)
            if screen.own_request_id == request_id:
                await self._deliver(self._exchange.stop_waiting_for_the_list(), "boxd")

    def _follow_edit(self) -> None:
        """Go by the switches and the trust that the server has now."""
        before = self._spec
        self._spec = self.process.server.spec
        if has_other_switches(before, self._spec):
            self._rules.switch_tools(self._spec.tool_filter())
            # A shared process tells its clients itself, since it must do so too while nothing runs.
            if not self._is_shared and changes_the_tools(before, self._spec, self.conversation.tool_names):
                self.announce("tools")

        if before.trusted != self._spec.trusted:
            self._follow_trust()
        self._edited.notify()

    def _follow_trust(self) -> None:
        if self.process.pins is None:
            assert self.guard
            self.guard.trust()
            return

        self.guard = ToolGuard(self.process, self.process.pins, partial(self.announce, "tools"))
        if self.conversation.opening:
            self.guard.note_request(json.loads(self.conversation.opening))
        if self._screen:
            self._screen.guard = self.guard
        else:
            self._screen = ToolScreen(self.guard)
            self._rules.start_screening(self._screen)

    def _is_too_much_screened(self) -> bool:
        return self._screen is not None and self._screen.waiting_bytes > _MAX_WAITING_BYTES


def _mask_secrets(process: ServerProcess, text: str) -> str:
    # The redactor is looked up each time, since it is replaced when the start has read the secrets.
    return process.progress.secrets_redactor.mask(text)
