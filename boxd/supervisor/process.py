"""One running copy of a server, from the request for it until all that it started is gone."""

import asyncio
import secrets
import time
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Literal

from boxd import backends, clock
from boxd.backends.protocol import SessionTakenError
from boxd.diagnostics import NoticeCode, Step
from boxd.errors import BoxdError, SessionFailedError, ShuttingDownError, StartupTimeoutError, StoppedError
from boxd.policy.plan import Plan, RemotePlan
from boxd.protocol.versions import MODERN
from boxd.provision.deadline import StartupDeadline
from boxd.provision.drift import Fallback
from boxd.registry.pins import ServerPins, ServerVersion
from boxd.registry.references import Server
from boxd.supervisor.advice import explain_complaint, explain_exit
from boxd.supervisor.drift_signs import looks_like_drift
from boxd.supervisor.login_watch import LoginWatch
from boxd.supervisor.outlived_limits import OutlivedLimits
from boxd.supervisor.output import read_lines
from boxd.supervisor.ports import HostPorts, PortHolder
from boxd.supervisor.preparer import Prepared
from boxd.supervisor.request import Purpose, StartRequest
from boxd.supervisor.second_try import SecondTry
from boxd.tasks import Tasks, first_of, run_uncancelled
from boxd.telemetry.monitor import ProcessWatch
from boxd.telemetry.progress import ProgressReporter

if TYPE_CHECKING:
    from boxd.supervisor.launcher import Launcher
    from boxd.supervisor.lease import Lease

# How long a process has to exit after the end of its stdin, and again after SIGTERM.
GRACE_SEC = 2.0
# How long a process that an edit has outdated may go on with its calls, unless its `tool_timeout_sec` is longer.
FINISHING_SEC = 3600

State = Literal["preparing", "starting", "running", "stopping"]


class _SessionWentAwayError(Exception):
    """The shared session that was chosen for a process was gone before the process could start in it."""


class ServerProcess:
    """One process of a server.

    The coroutine `run` alone takes it through its life: it prepares, starts and ends the program. Others write none of
    its attributes. They wait for it with `started` and `ended`, and may ask it to `stop`. Its client reads and writes
    through a `Lease`, which tells it of two things: that it has a client, and that the server has answered.

    If the program dies of drifted dependencies before its first message, a second program takes its place. The process
    is then `preparing` once more, and gets another `handle`.
    """

    def __init__(
        self,
        request: StartRequest,
        progress: ProgressReporter,
        watch: ProcessWatch,
        pins: ServerPins | None,
        version: ServerVersion,
    ) -> None:
        self.id = secrets.token_hex(4)
        self.created_at = time.time()
        self.request = request
        self.server = request.server
        self.progress = progress
        self.deadline = StartupDeadline(progress)
        self.watch = watch
        self.outlived_limits = OutlivedLimits(progress)
        # `run` sets this for a server that runs in a sandbox.
        self.login_watch: LoginWatch | None = None
        # None for a server that is trusted or not saved.
        self.pins = pins
        # What the operator had made of the server. `run` adds the digest of its source, once there is a plan.
        self.version = version

        # Its lease reports these. It is warm for as long as it waits for its first client, and so has no lease.
        self.lease: Lease | None = None
        self.is_warm = True
        self.has_answered = False

        # `run` sets these, in this order. A remote server has only a `remote_plan`, and nothing is prepared for it.
        self.plan: Plan | None = None
        self.remote_plan: RemotePlan | None = None
        self.prepared: Prepared | None = None
        self.handle: backends.Process | None = None
        self.started_at: float | None = None
        # What was left of the start-up time when the program began to run.
        self.seconds_left_to_answer = 0.0
        self.exit_status: int | None = None
        self._is_exiting = False
        self._outcome: BoxdError | None = None
        self._has_started_or_failed = asyncio.Event()
        self._has_ended = asyncio.Event()
        self._task: asyncio.Task[object] | None = None

        # `run` sets these for drifted dependencies. There is a fallback for as long as it could be used.
        self._fallback: Fallback | None = None
        self._seems_drifted = False
        self._is_between_programs = False
        self._has_its_last_program = asyncio.Event()
        self._all_handles: list[backends.Process] = []

        # `continue_start_of` sets this.
        self._probed: ServerProcess | None = None

        # `outdate` sets these.
        self.outdated_by: StoppedError | None = None
        self._finishing_timer: asyncio.TimerHandle | None = None

        # `stop` and its like set these.
        self.stop_reason: BoxdError | None = None
        self.revoked = asyncio.Event()
        self._waits_for_its_turn = asyncio.Event()
        self._is_stop_requested = asyncio.Event()
        self._grace_sec = 0 if request.purpose is Purpose.COMMAND else GRACE_SEC

        self._complaints_warned_of: set[NoticeCode] = set()

    @property
    def state(self) -> State:
        """`starting` lasts from when the program runs until it first answers. `stopping` is for good."""
        if self.stop_reason or self._is_exiting:
            return "stopping"
        if self.handle is None or self._is_between_programs:
            return "preparing"
        return "running" if self.has_answered else "starting"

    @property
    def has_ended(self) -> bool:
        return self._has_ended.is_set()

    @property
    def is_alive(self) -> bool:
        """Whether it could serve a client. The end of its pipes is known sooner than its exit, so that counts too."""
        if self.handle and (self.handle.stdin.is_closed() or self.handle.stdout.at_eof()):
            return False
        return self.state != "stopping"

    @property
    def is_too_old_for_a_probe(self) -> bool:
        """Whether its dependencies are held back to a day when MCP had no `server/discover`."""
        day = self.prepared.provisioned.chosen.held_back_to if self.prepared else None
        # A version of MCP is named by its date.
        return day is not None and day < MODERN

    @property
    def keyed_agent(self) -> str | None:
        """Its agent, if that has given it keys of its own. Only such an agent gets a first list pinned for itself."""
        return self.server.agent if self.server.has_agents_keys else None

    @property
    def own_agent(self) -> str | None:
        """Its agent, if that agent's keys or HOME can make it offer other tools than the rest get.

        The definitions that it offers are then recorded as that agent's.
        """
        keeps_a_home = self.plan is not None and self.plan.persist
        return self.server.agent if self.server.has_agents_keys or keeps_a_home else None

    @property
    def outcome(self) -> BoxdError:
        """Why it has ended. Ask only once it has."""
        assert self._outcome
        return self._outcome

    async def started(self) -> bool:
        """Wait until its program runs, or never will, and tell which."""
        await self._has_started_or_failed.wait()
        return self.handle is not None

    async def last_program(self) -> backends.Process | None:
        """Wait until no other program can take the place of its present one, and return that one."""
        await self._has_its_last_program.wait()
        return self.handle

    async def ended(self) -> BoxdError:
        """Wait until it is gone, and tell why."""
        await self._has_ended.wait()
        return self.outcome

    def stop(self, reason: BoxdError, *, at_once: bool = False) -> None:
        """Ask it to end. Only the first reason counts. With `at_once` it gets no time to exit by itself."""
        if self.state == "stopping":
            self.stop_now()
            return
        if self._is_between_programs and isinstance(reason, StartupTimeoutError):
            # The second try has the same deadline, and then reports the error that matters: why the server died.
            return
        is_preparing = self.state == "preparing"
        self.stop_reason = reason
        if at_once:
            self._grace_sec = 0
        self.stop_now()
        if self._task and is_preparing:
            self._task.cancel()

    def revoke(self, reason: BoxdError) -> None:
        """Like `stop`, for a process that has something which it must no longer have.

        It gets the usual time to save its state, but its calls fail now, and no client hears any more of it.
        """
        self.stop(reason)
        self.revoked.set()

    def stop_in_its_turn(self, reason: BoxdError) -> None:
        """Like `stop`, for a process that is only no longer needed. Its program runs on until `stop_now`."""
        if self.state == "preparing" or not self._grace_sec:
            self.stop(reason)
        elif self.state != "stopping":
            self.stop_reason = reason
            self._waits_for_its_turn.set()

    def stop_now(self) -> None:
        """Begin to end a process that is `stopping`, if that has not begun yet."""
        self._is_stop_requested.set()

    def follow_edit(self, server: Server, pins: ServerPins | None, spec_digest: str) -> None:
        """Go on under an edit that needs no new process. `spec_digest` is what `pins` know the server's spec by."""
        self.server = server
        if pins is not self.pins:
            self.pins = pins
            self.version = replace(self.version, spec=spec_digest)
        if self.lease:
            self.lease.on_edited()

    def outdate(self, reason: StoppedError) -> None:
        """Have it end once it has finished the calls that it has. A program that has not started yet never does."""
        if self.outdated_by or self.state == "stopping":
            return
        self.outdated_by = reason
        if self.lease is None or self.state == "preparing":
            self.stop(reason)
        if self.lease:
            self.lease.on_outdated()
        if self.stop_reason:
            return

        self.progress.log(f"{reason.message} Process {self.id} finishes its calls, and takes no more.")
        seconds = max(FINISHING_SEC, self.server.spec.tool_timeout_sec or 0)
        overdue = StoppedError(f"{reason.message} This call had not finished {seconds:g} s later.", "Call it again.")
        self._finishing_timer = asyncio.get_running_loop().call_later(seconds, self.stop, overdue)

    def stop_as_outdated(self) -> None:
        """Ask it to end, for the reason that `outdate` was given."""
        assert self.outdated_by
        self.stop(self.outdated_by)

    def attach(self, lease: "Lease") -> None:
        """Take its one client. A warm process may have waited for hours, so its start-up time begins again."""
        self.lease = lease
        self.is_warm = False
        if self.handle is not None:
            self.deadline.start(self.deadline.timeout_sec)
            self.seconds_left_to_answer = self.deadline.timeout_sec
            self.progress.report_step(Step.WAS_WARM, f"Process {self.id} was warm")

    def continue_start_of(self, probed: "ServerProcess") -> None:
        """Take over from a process that died while it was probed. A second try gets only the time that is left."""
        self._probed = probed

    def note_answer(self) -> None:
        """Take note that the server has spoken MCP, which ends its start."""
        if self.state != "starting":
            return
        self._begin_to_run()
        if self._fallback:
            self._fallback.note_answer()
            self._fallback = None
            self._has_its_last_program.set()

    def record_output(self, source: str, lines: Sequence[str]) -> list[str]:
        """Log lines that the server has printed, and show a login address in them. Gives those that were kept."""
        kept = self.progress.record_output(source, lines)
        if self.login_watch:
            self.login_watch.check_output(lines)
        return kept

    def check_for_a_complaint(self, text: str) -> None:
        """Warn, once for each kind, if what the server said tells of something that its sandbox lacks or refuses."""
        if self.plan is None:
            return
        self.outlived_limits.suspect()
        notice = explain_complaint(text, self.plan)
        if notice and notice.code not in self._complaints_warned_of:
            self._complaints_warned_of.add(notice.code)
            self.progress.warn(notice)

    async def usage(self) -> backends.Usage | None:
        return await self.handle.usage() if self.handle else None

    def close_streams_if_unneeded(self) -> None:
        """Close its streams once it has ended and no client can still read what is left in them."""
        if self.has_ended and (self.lease is None or self.lease.is_released):
            for handle in self._all_handles:
                handle.close()

    def forget_lease(self) -> None:
        """Call this once its end has been dealt with. The two would keep each other until a garbage collection."""
        self.lease = None

    async def run(self, launcher: "Launcher") -> None:
        """Prepare the process, start it, and wait for its end.

        Run it as a task of its own, since `stop` cancels that task if the program has not started yet.
        """
        self._task = asyncio.current_task()
        try:
            if self.stop_reason:
                self._outcome = self.stop_reason
            else:
                # Even a clean exit is an error, since that is what a request that is still open must be told.
                ending = await self._live(launcher)
                self._outcome = self.progress.report_failure(ending)
        except asyncio.CancelledError:
            self._outcome = self.stop_reason or ShuttingDownError()
        except Exception as failure:
            self._outcome = self.progress.report_failure(failure)

        if self._finishing_timer:
            self._finishing_timer.cancel()
        self._is_exiting = True
        self._has_started_or_failed.set()
        self._has_its_last_program.set()
        self._has_ended.set()
        self.watch.record_end(self.id, self.outcome)
        self.close_streams_if_unneeded()

    async def _live(self, launcher: "Launcher") -> BoxdError:
        """Gives why the process has ended, or raises why it could not start."""
        plan = await launcher.plan(self.request, self.progress)
        if isinstance(plan, RemotePlan):
            self.remote_plan = plan
            return await self._live_as_a_remote_server(launcher, plan)

        self.plan = plan
        source = await launcher.record_start(self.server, plan)
        self.version = ServerVersion(self.version.spec, source, self.version.order)
        ending = await self._live_in_any_session(launcher, plan)
        if not (self._fallback and self._deserves_a_second_try()):
            return ending

        self._is_between_programs = True
        fallback = self._fallback
        if self._probed and self._probed._fallback:
            self.deadline.end_with(self._probed.deadline)
            fallback = replace(fallback, was_just_installed=self._probed._fallback.was_just_installed)
        prepare = partial(self._prepare, launcher)
        held_back = await SecondTry(self.request, fallback, prepare, self.progress, self.deadline).run(ending)
        return await self._live_in_any_session(launcher, held_back)

    def _deserves_a_second_try(self) -> bool:
        if self.stop_reason or not self._seems_drifted:
            return False
        # A server that dies while it is probed is started again without the probe, and that start decides.
        return self.lease is None or (self.lease.has_all_its_input and not self.lease.is_probing)

    def _prepare(self, launcher: "Launcher", plan: Plan) -> AbstractAsyncContextManager[Prepared]:
        return launcher.prepare(self.request, plan, self.progress, self.deadline)

    async def _live_in_any_session(self, launcher: "Launcher", plan: Plan) -> BoxdError:
        may_retry = True
        while True:
            try:
                return await self._live_in_a_sandbox(launcher, plan, may_retry=may_retry)
            except SessionTakenError:
                # Each time that this happens, one of the starts that met in the session has got it.
                continue
            except _SessionWentAwayError:
                # A shared session can go away just as it is chosen. The server has not run, so nothing is repeated.
                may_retry = False

    async def _live_in_a_sandbox(self, launcher: "Launcher", plan: Plan, *, may_retry: bool) -> BoxdError:
        async with self._prepare(launcher, plan) as prepared:
            self.prepared = prepared
            if self.request.purpose is not Purpose.COMMAND:
                self._fallback = prepared.provisioned.chosen.fallback
            self.login_watch = LoginWatch(
                plan,
                self.progress,
                self.deadline,
                has_hosts_loopback=prepared.session.has_hosts_loopback,
            )
            self.progress.enter_phase("start")
            self.progress.report_step(Step.STARTING, "Starting the server")
            try:
                async with self.deadline.enforced():
                    handle = await prepared.session.exec(self.request.launch_from(prepared.provisioned.launch))
            except SessionTakenError:
                raise
            except SessionFailedError:
                if may_retry and plan.session.takes_many and not prepared.session.accepting:
                    raise _SessionWentAwayError from None
                raise

            ports = self._offering_ports(launcher.host_ports, plan, prepared.session)
            ending = await self._watch_until_exit(handle, prepared.session_id, ports)
            self._seems_drifted = self._fallback is not None and looks_like_drift(ending, self.progress.recent_output())
            if self.stop_reason:
                # A server may outlive a limit and only hang, as one does whose browser cannot start a thread.
                return self.outlived_limits.explain_stop(self.stop_reason, ending.limits_hit, plan)
            who = "command" if self.request.purpose is Purpose.COMMAND else "server"
            return explain_exit(who, ending, plan, prepared.provisioned, self.progress)

    async def _live_as_a_remote_server(self, launcher: "Launcher", plan: RemotePlan) -> BoxdError:
        self.deadline.start(plan.startup_timeout_sec)
        self.progress.enter_phase("start")
        self.progress.report_step(Step.CONNECTING, f"Connecting to {plan.host}")
        async with launcher.connect(self.server, plan, self.progress) as remote:
            await self._watch_until_exit(remote, None, nullcontext())
        return self.stop_reason or remote.ending(self.progress.phase)

    def _offering_ports(
        self, host_ports: HostPorts, plan: Plan, session: backends.Session
    ) -> AbstractContextManager[None]:
        if not plan.session.ports or session.has_hosts_loopback:
            return nullcontext()
        holder = PortHolder(self.server, session, lambda: self.is_warm, self.progress.warn, self.revoked)
        return host_ports.offer(plan.session.ports, holder)

    async def _watch_until_exit(
        self, handle: backends.Process, session_id: str | None, ports: AbstractContextManager[None]
    ) -> backends.Exit:
        """Wait until the program exits or is to be stopped, and then end all that it started.

        It loses its `ports` before the time that it gets to exit by itself.
        """
        self.handle = handle
        self._all_handles.append(handle)
        self._is_between_programs = False
        if self._fallback is None:
            self._has_its_last_program.set()
        self.started_at = clock.now()
        self.seconds_left_to_answer = self.deadline.seconds_left()
        self._has_started_or_failed.set()
        self.watch.record_start(self.id, session_id, self.server.agent)
        self.progress.log(f"Process {self.id} started.")

        helpers = Tasks()
        logging_stderr = None
        if self.request.purpose is Purpose.COMMAND:
            # A command has no first answer to wait for.
            self._begin_to_run()
        else:
            logging_stderr = helpers.spawn(self._log_stderr(handle.stderr))
            if self.plan:
                helpers.spawn(self.outlived_limits.watch(handle, self.plan))
        try:
            try:
                with ports:
                    await first_of(handle.wait(), self.until_stop_is_requested())
            finally:
                # While a second program may follow, a request to stop must still be heard.
                self._is_exiting = self._fallback is None
                ending = await run_uncancelled(handle.stop(self._grace_sec))
            self.exit_status = ending.status
            if logging_stderr:
                await asyncio.wait([logging_stderr], timeout=GRACE_SEC)
            return ending
        finally:
            await helpers.close()

    def _begin_to_run(self) -> None:
        self.has_answered = True
        self.progress.enter_run_phase()

    async def until_it_needs_a_turn_to_stop(self) -> None:
        await self._waits_for_its_turn.wait()

    async def until_stop_is_requested(self) -> None:
        await self._is_stop_requested.wait()

    async def _log_stderr(self, stderr: backends.ByteReader) -> None:
        async for lines in read_lines(stderr):
            kept = self.record_output("stderr", lines)
            self.check_for_a_complaint("\n".join(kept))
