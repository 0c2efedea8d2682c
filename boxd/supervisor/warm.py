"""Processes that are started ahead of clients. Each is handed out once, and only if it is what a start would give."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from boxd import clock
from boxd.backoff import Backoff
from boxd.errors import BoxdError, ShuttingDownError, StoppedError
from boxd.model.config import Config
from boxd.registry.agents import Caller
from boxd.registry.references import ServerReference
from boxd.registry.servers import Servers
from boxd.supervisor.lease import Lease
from boxd.supervisor.process import ServerProcess
from boxd.supervisor.process_table import ProcessTable, stop_all
from boxd.supervisor.request import StartRequest
from boxd.supervisor.sessions import Sessions
from boxd.supervisor.start_inputs import StartInputs, StartInputsReader
from boxd.supervisor.supervisor import Supervisor
from boxd.tasks import Tasks, is_done_within
from boxd.telemetry import audit
from boxd.telemetry.progress import Listener

# The client that has just been served has the CPU first, and a file that was just written settles.
_PAUSE_SEC = 0.2
# An idle session that closes makes room and tells nobody, so a server that is short looks again after this.
_ROOM_SEC = 5
# Between two looks at the projects' files: this long, or this many times as long as a look takes.
_WATCH_SEC = 2
_WATCH_FACTOR = 300
_BACKOFF = Backoff(first_sec=2, longest_sec=300, free_failures=2)
_OUTDATED = StoppedError("It was warm, and something that it was started from has changed.", "It is replaced.")


@dataclass
class _Stock:
    """The warm processes of one server."""

    # With what each was started from. None is unknown, and never matches.
    waiting: dict[ServerProcess, StartInputs | None] = field(default_factory=dict)
    # When the HOME of all that wait was last known to be as they had read it.
    checked_at: float = 0
    needs_a_look: asyncio.Event = field(default_factory=asyncio.Event)
    # How many in a row have ended without a client, and when the next may start.
    losses: int = 0
    not_before: float = 0

    def refill_soon(self) -> None:
        """Have what is missing started, whatever was lost before."""
        self.losses = 0
        self.not_before = 0
        self.needs_a_look.set()

    def empty(self, reason: BoxdError) -> None:
        stop_all(self.waiting, reason)
        self.waiting.clear()


class WarmPool:
    """Keeps as many processes waiting as each saved server's `warm` asks for, and gives clients their processes."""

    def __init__(
        self,
        *,
        config: Callable[[], Config],
        servers: Servers,
        supervisor: Supervisor,
        processes: ProcessTable,
        sessions: Sessions,
        inputs: StartInputsReader,
    ) -> None:
        self._config = config
        self._servers = servers
        self._supervisor = supervisor
        self._processes = processes
        self._sessions = sessions
        self._inputs = inputs
        self._stocks: dict[str, _Stock] = {}
        self._tasks = Tasks()
        self._watching_files: asyncio.Task[None] | None = None
        self._is_closed = False

    @property
    def is_wanted(self) -> bool:
        """Whether any server asks for warm processes."""
        return bool(self._stocks)

    async def acquire(self, reference: ServerReference, caller: Caller, listener: Listener) -> Lease:
        """A process for one client: a warm one, or else a new one. An agent's is always new, since it is a tenant."""
        lease = await self._take_or_start(reference, caller, listener)
        lease.token = caller.token
        return lease

    def follow(self, name: str) -> None:
        """Act on a server that is new, or is no longer what its warm processes were started from."""
        stock = self._stocks.get(name)
        if stock:
            stock.empty(_OUTDATED)
        self.resize(name)

    def resize(self, name: str) -> None:
        """Keep as many processes waiting as the server asks for now. Of those that wait, the oldest stay."""
        stock = self._stocks.get(name)
        if stock:
            for process in list(stock.waiting)[self._wanted(name) :]:
                del stock.waiting[process]
                process.stop(StoppedError("It was warm, and is no longer wanted.", "Raise `warm` to keep more."))
            stock.refill_soon()
        elif self._wanted(name):
            self._stocks[name] = _Stock()
            self._tasks.spawn(self._keep_stocked(name, self._stocks[name]))
            if self._watching_files is None or self._watching_files.done():
                self._watching_files = self._tasks.spawn(self._watch_files())

    def use_free_room(self) -> None:
        """Start the processes that are missing, since there may be room for them now."""
        for name, stock in self._stocks.items():
            if self._is_short(name, stock):
                stock.needs_a_look.set()

    def check_all(self) -> None:
        """Replace the processes that a start would no longer give, as after a change of the policy."""
        for stock in self._stocks.values():
            stock.needs_a_look.set()

    async def close(self) -> None:
        """Stop the warm processes, and start no more."""
        self._is_closed = True
        for stock in self._stocks.values():
            stock.empty(ShuttingDownError())
        await self._tasks.close()

    def _wanted(self, name: str) -> int:
        spec = self._servers.saved_spec(name)
        if spec is None or not spec.enabled or self._is_closed:
            return 0
        return spec.warm

    def _is_short(self, name: str, stock: _Stock) -> bool:
        return len(stock.waiting) < self._wanted(name)

    async def _take_or_start(self, reference: ServerReference, caller: Caller, listener: Listener) -> Lease:
        self._supervisor.require_open()
        server = self._servers.require_enabled(reference, caller.agent)
        if server.is_saved and caller.agent is None and server.name in self._stocks:
            process = await self._take(server.name)
            if process:
                return _hand_over(process, listener, reads_logs=caller.admin)
            # It may have been edited while its warm processes were checked.
            server = self._servers.require_enabled(reference)
        return self._supervisor.start(StartRequest(server), listener, reads_logs=caller.admin)

    async def _take(self, name: str) -> ServerProcess | None:
        stock = self._stocks[name]
        if stock.waiting:
            await self._stop_outdated(name, stock)
        stock.refill_soon()
        for process in stock.waiting:
            if process.is_alive:
                del stock.waiting[process]
                return process
        return None

    async def _keep_stocked(self, name: str, stock: _Stock) -> None:
        # The task would otherwise put its starts down to whoever saved the server.
        audit.caller.set("daemon")
        try:
            await asyncio.sleep(_PAUSE_SEC)
            while self._wanted(name):
                stock.needs_a_look.clear()
                backoff_sec = stock.not_before - clock.now()
                if backoff_sec > 0:
                    await is_done_within(backoff_sec, stock.needs_a_look.wait())
                else:
                    await self._add_one(name, stock)
                    await is_done_within(_ROOM_SEC if self._is_short(name, stock) else None, stock.needs_a_look.wait())
                await asyncio.sleep(_PAUSE_SEC)
        finally:
            del self._stocks[name]

    async def _add_one(self, name: str, stock: _Stock) -> None:
        """Start a process if one is missing. One that will be refused is started too, so that its log says why."""
        inputs = await self._stop_outdated(name, stock)
        if not self._is_short(name, stock) or stock.needs_a_look.is_set() or not self._has_free_room(inputs):
            return
        process = self._supervisor.start_warm(self._servers.require_enabled(name))
        stock.waiting[process] = inputs
        self._tasks.spawn(self._count_its_loss(stock, process))
        await process.started()
        stock.needs_a_look.set()

    def _has_free_room(self, inputs: StartInputs | None) -> bool:
        """Whether a start would displace nothing."""
        if len(self._processes) >= self._config().limits.max_processes:
            return False
        if inputs is None:
            return self._sessions.has_room()
        return self._sessions.has_room(inputs.plan.session, inputs.image)

    async def _stop_outdated(self, name: str, stock: _Stock) -> StartInputs | None:
        """Stop the waiting processes that differ from what a start would have now, and give what that is."""
        earlier = dict(stock.waiting)
        last_checked_at = stock.checked_at
        began_at = clock.now()
        current = await self._inputs.read(name)
        stock.checked_at = began_at

        # With no client, only the warm processes' own starts can have written their HOME.
        home_counts = self._processes.has_had_a_client_since(name, last_checked_at)
        for process, had in earlier.items():
            if process not in stock.waiting:
                continue
            if had and current and had == current and (not home_counts or had.has_the_same_home_files(current)):
                stock.waiting[process] = current
            else:
                process.stop(_OUTDATED)
        return current

    async def _count_its_loss(self, stock: _Stock, process: ServerProcess) -> None:
        """A server that keeps dying, or whose source keeps changing, is started ever less often until it is used."""
        await process.ended()
        if process not in stock.waiting:
            return
        del stock.waiting[process]

        lived_sec = 0 if process.started_at is None else clock.now() - process.started_at
        was_healthy = lived_sec > self._config().limits.healthy_after_sec
        stock.losses = 0 if was_healthy else stock.losses + 1
        stock.not_before = clock.now() + _BACKOFF.wait_after(stock.losses)
        stock.needs_a_look.set()

    async def _watch_files(self) -> None:
        """Notice edits of projects. `acquire` checks anyway, so this only spares the next client its wait."""
        cpu_sec = 0.0
        while self._stocks:
            await asyncio.sleep(max(_WATCH_SEC, _WATCH_FACTOR * cpu_sec))
            began = time.process_time()
            for name, stock in list(self._stocks.items()):
                inputs = next(iter(stock.waiting.values()), None)
                if inputs and await self._inputs.have_files_changed(name, inputs):
                    stock.needs_a_look.set()
            cpu_sec = time.process_time() - began


def _hand_over(process: ServerProcess, listener: Listener, *, reads_logs: bool) -> Lease:
    process.watch.record_warm_start(process.id)
    process.progress.replace_listener(listener, reads_logs=reads_logs)
    return Lease(process)
