"""Starts processes, keeps count of their failures, and stops them all when the daemon does."""

import asyncio
import contextlib
import os
from collections.abc import Callable

from boxd import clock
from boxd.errors import (
    BoxdError,
    InstallFailedError,
    LoginRequiredError,
    ProcessExitedError,
    ShuttingDownError,
    StartupTimeoutError,
    StoppedError,
)
from boxd.model.agent import AgentLimits
from boxd.model.config import Config
from boxd.registry.changes import Changes, ProcessEnded
from boxd.registry.pins import Pins, ServerVersion
from boxd.registry.references import Server
from boxd.registry.unsaved import UnsavedServers
from boxd.supervisor.crash_loops import CrashLoops, FailureKey
from boxd.supervisor.eviction import ProcessAsOccupant, find_a_place
from boxd.supervisor.launcher import Launcher
from boxd.supervisor.lease import Lease
from boxd.supervisor.occupant import set_current_occupant
from boxd.supervisor.process import ServerProcess
from boxd.supervisor.process_table import ProcessTable, stop_all, wait_for_all
from boxd.supervisor.request import Purpose, StartRequest
from boxd.tasks import Tasks, first_of, is_done_within
from boxd.telemetry.logs import Logs
from boxd.telemetry.monitor import Monitor
from boxd.telemetry.progress import Listener, ProgressReporter, ignore_event
from boxd.tenants import DAEMON, current_tenant
from boxd.turns import Turns

# A burst of starts takes turns, so that another tenant's start finds the engine and the threads free. A start that
# takes longer than a turn is waiting for something else, such as an install, and goes on without one.
# Stops take turns too, or the processes of hundreds of clients that leave together would take every CPU to exit.
_TURNS_AT_ONCE = min(16, max(4, 2 * (os.cpu_count() or 1)))
_TURN_SEC = 1


class Supervisor:
    """The owner of every process's task."""

    def __init__(
        self,
        *,
        config: Callable[[], Config],
        agent_limits: Callable[[str], AgentLimits],
        processes: ProcessTable,
        launcher: Launcher,
        crash_loops: CrashLoops,
        unsaved: UnsavedServers,
        pins: Pins,
        changes: Changes,
        logs: Logs,
        monitor: Monitor,
    ) -> None:
        self.is_closing = False
        self._config = config
        self._agent_limits = agent_limits
        self._processes = processes
        self._launcher = launcher
        self._crash_loops = crash_loops
        self._unsaved = unsaved
        self._pins = pins
        self._changes = changes
        self._logs = logs
        self._monitor = monitor
        self._tasks = Tasks()
        self._starts = Turns(_TURNS_AT_ONCE)
        self._stops = Turns(_TURNS_AT_ONCE)
        self._last_failures: dict[str, BoxdError] = {}

    def require_open(self) -> None:
        """Raise if the daemon takes no more clients."""
        if self.is_closing:
            raise ShuttingDownError()

    def stop_admitting(self) -> None:
        """Refuse every new client and start from now on."""
        self.is_closing = True

    def start(self, request: StartRequest, listener: Listener = ignore_event, *, reads_logs: bool = True) -> Lease:
        """Ask for a new process, which is prepared and started in the background. `listener` hears how that goes."""
        return Lease(self._spawn(request, listener, reads_logs=reads_logs))

    def start_warm(self, server: Server) -> ServerProcess:
        """Ask for a new process that has no client yet."""
        return self._spawn(StartRequest(server, Purpose.WARM, asked_by=DAEMON), ignore_event, reads_logs=True)

    def last_failure(self, name: str) -> BoxdError | None:
        """Why a saved server's last process ended, if that was a failure."""
        return self._last_failures.get(name)

    def forget_last_failure(self, name: str) -> None:
        self._last_failures.pop(name, None)

    async def drain(self) -> None:
        """Have every client take no more calls, and return when those that are running have been answered."""
        leases = [process.lease for process in self._processes if process.lease]
        for lease in leases:
            lease.drain_requested.set()
            if lease.process.state == "preparing":
                lease.process.stop(ShuttingDownError())
        for lease in leases:
            await lease.drained.wait()

    async def close(self) -> None:
        """Stop every process, and wait until all are gone."""
        processes = list(self._processes)
        stop_all(processes, ShuttingDownError())
        await wait_for_all(processes)
        await self._launcher.host_ports.close()
        await self._tasks.close()

    def _spawn(self, request: StartRequest, listener: Listener, *, reads_logs: bool) -> ServerProcess:
        self.require_open()
        server = request.server
        own_limit = self._agent_limits(server.agent).max_processes if server.agent else None
        predecessor = find_a_place(self._processes, request.tenant, self._config().limits.max_processes, own_limit)

        process = ServerProcess(
            request,
            ProgressReporter(
                server.label, self._logs, listener, is_saved=server.is_saved, reads_logs=reads_logs, agent=server.agent
            ),
            self._monitor.watch(server.label, saved=server.is_saved),
            pins=self._pins.for_server(server.name) if server.is_saved else None,
            version=self._pins.current_version(server.name) if server.is_saved else ServerVersion(""),
        )
        self._processes.add(process, predecessor)

        # The hold must begin now, since the caller's own may end before the task first runs.
        held = contextlib.ExitStack()
        held.enter_context(self._unsaved.holding(server))
        self._tasks.spawn(self._supervise(process, held))
        return process

    async def _supervise(self, process: ServerProcess, held: contextlib.ExitStack) -> None:
        occupant = ProcessAsOccupant(process)
        set_current_occupant(occupant)
        current_tenant.set(process.request.tenant)
        began_at = clock.now()
        may_start = asyncio.Event()
        turns = self._tasks.spawn(self._take_turns(process, may_start))
        with held:
            try:
                await first_of(may_start.wait(), process.until_stop_is_requested())
                await process.run(self._launcher)
            finally:
                turns.cancel()
                self._processes.remove(process)
            self._count_a_crash(process, began_at)
            self._remember_how_it_ended(process)
        process.forget_lease()
        self._changes.publish(ProcessEnded())

    async def _take_turns(self, process: ServerProcess, may_start: asyncio.Event) -> None:
        """Get the process its place and a turn in which to start, and later one in which to stop."""
        await self._processes.until_it_has_a_place(process)
        async with self._starts.take(process.request.tenant):
            may_start.set()
            await is_done_within(_TURN_SEC, process.started())

        await process.until_it_needs_a_turn_to_stop()
        async with self._stops.take(process.request.tenant):
            process.stop_now()
            await is_done_within(_TURN_SEC, process.ended())

    def _count_a_crash(self, process: ServerProcess, began_at: float) -> None:
        # The warm pool has a back-off of its own, for the processes that no client has had.
        has_served = process.request.purpose in (Purpose.CLIENT, Purpose.WARM) and not process.is_warm
        if has_served and not _was_being_probed(process) and _is_its_own_failure(process):
            healthy_sec = self._config().limits.healthy_after_sec
            self._crash_loops.note_failure(FailureKey.for_server(process.server), began_at, clock.now(), healthy_sec)

    def _remember_how_it_ended(self, process: ServerProcess) -> None:
        if not process.server.is_saved or process.request.purpose in (Purpose.UPDATE, Purpose.COMMAND):
            return
        if isinstance(process.outcome, LoginRequiredError) and process.server.agent:
            # One agent's login says nothing about the server.
            return
        was_stopped = isinstance(process.outcome, StoppedError)
        has_finished = process.has_answered and process.exit_status == 0
        if not (was_stopped or has_finished or _was_being_probed(process)):
            self._last_failures[process.server.name] = process.outcome
        elif process.has_answered:
            self.forget_last_failure(process.server.name)


def _was_being_probed(process: ServerProcess) -> bool:
    return process.lease is not None and process.lease.is_probing


def _is_its_own_failure(process: ServerProcess) -> bool:
    """Whether the server is to blame for its end. A session that went away, or an engine that is down, is not."""
    if isinstance(process.outcome, ProcessExitedError) and process.exit_status is not None:
        return process.exit_status != 0 or not process.has_answered
    return isinstance(process.outcome, StartupTimeoutError | InstallFailedError)
