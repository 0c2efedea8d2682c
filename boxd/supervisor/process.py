"""One running copy of a server, from the request for it until all that it started is gone."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from boxd import backends, clock
from boxd.diagnostics import Step
from boxd.errors import BoxdError, ShuttingDownError, StoppedError
from boxd.model.server import ServerSpec
from boxd.policy.plan import Plan
from boxd.provision.journal import Journal, Listener
from boxd.registry.pins import ServerPins, ServerVersion
from boxd.streams import send
from boxd.supervisor.advice import explain_refused_write
from boxd.supervisor.preparer import Prepared
from boxd.tasks import Tasks, run_uncancelled
from boxd.telemetry.lines import OutputLines
from boxd.telemetry.monitor import ProcessWatch

# After the end of stdin, and again after SIGTERM.
GRACE_SEC = 2.0
_READ_BYTES = 16 * 1024

# It prepares the process, has it supervised, and tells why it ended.
Run = Callable[["ServerProcess"], Awaitable[BoxdError]]


@dataclass(frozen=True)
class Errand:
    """What makes a process a shell's command, which is expected to end, and whose stderr is not logged."""

    # The shell whose session it runs in. None gives it a session of its own.
    kept_for: str | None


class ServerProcess:
    """The runtime owns it. Whoever asked for it must call `release`."""

    def __init__(
        self,
        server: str,
        spec: ServerSpec,
        journal: Journal,
        run: Run,
        watch: ProcessWatch,
        tasks: Tasks,
        errand: Errand | None,
        trees: Sequence[backends.Tree],
    ) -> None:
        self.id = secrets.token_hex(4)
        self.server = server
        self.spec = spec
        self.journal = journal
        self.watch = watch
        self.errand = errand
        # What it sees beside the files of its plan.
        self.trees = trees
        # Set when it should finish the calls that it has, and take no more.
        self.draining = asyncio.Event()
        self.created_at = time.time()
        self.state: Literal["preparing", "starting", "running", "stopping"] = "preparing"
        self.prepared: Prepared | None = None
        self.exit_status: int | None = None
        self.plan: Plan | None = None
        # None for a server that is trusted or not saved.
        self.pins: ServerPins | None = None
        self.basis = ServerVersion("")
        # Its agent, if that has given it keys of its own.
        self.keyed_agent: str | None = None
        # Set while it could be stopped with no harm to a call.
        self.idle_since: float | None = None
        self.has_given_way = False
        # Set while it waits for its first client.
        self.is_warm = False
        self.started_at: float | None = None
        # While this is set, its end is no sign of a crash loop.
        self.is_probed = False
        self._warned = False
        self._handle: backends.Process | None = None
        # Why boxd stopped it, if it did.
        self.reason: BoxdError | None = None
        self._grace_sec = 0 if errand else GRACE_SEC
        self._time_left = 0.0
        self._clock: asyncio.TimerHandle | None = None
        self._settled = asyncio.Event()
        self._is_released = False
        # Set once its client has been sent all that it is owed.
        self.drained = asyncio.Event()
        self.task = tasks.spawn(self._live(run))
        self.task.add_done_callback(self._over)

    @property
    def is_alive(self) -> bool:
        """The end of its pipes is known sooner than its exit."""
        has_hung_up = self._handle and (self._handle.stdin.is_closing() or self._handle.stdout.at_eof())
        return self.state != "stopping" and not has_hung_up

    @property
    def own_agent(self) -> str | None:
        """Its agent, if that agent's keys or HOME can make it offer other tools than the rest get."""
        return self.journal.agent if self.keyed_agent or (self.plan and self.plan.persist) else None

    def hand_to(self, listener: Listener, *, reads_logs: bool) -> None:
        """A warm process has got its client."""
        self.is_warm = False
        self.watch.taken(self.id)
        self.journal.hand_to(listener, reads_logs=reads_logs)
        if self._handle:
            self.journal.start_clock(self.journal.timeout_sec)
            self._time_left = self.journal.timeout_sec
            self.journal.tell_progress(Step.WAS_WARM, f"Process {self.id} was warm")

    async def started(self) -> bool:
        """Wait until it runs, or never will."""
        await self._settled.wait()
        return self._handle is not None

    async def ended(self) -> BoxdError:
        """Wait until it is gone, and tell why."""
        await asyncio.wait([self.task])
        return self.outcome()

    def outcome(self) -> BoxdError:
        """Why it is gone, once it is."""
        return self.reason or ShuttingDownError() if self.task.cancelled() else self.task.result()

    async def read(self, *, stderr: bool = False) -> bytes:
        """Empty at the end of the stream."""
        assert self._handle
        return await _read_fairly(self._handle.stderr if stderr else self._handle.stdout)

    async def write(self, data: bytes, patience_sec: float | None) -> None:
        """Queue input, and unless `patience_sec` is None wait for room for more.

        Input for a process that is ending is dropped: its open requests get the reason.
        """
        assert self._handle
        stdin = self._handle.stdin
        if send(stdin, data) and patience_sec and stdin.transport.get_write_buffer_size():
            try:
                await asyncio.wait_for(stdin.drain(), max(patience_sec, self.journal.timeout_sec))
            except TimeoutError:
                self.stop(
                    StoppedError("The server has stopped reading its input.", "Look at its log, and connect again.")
                )
            except ConnectionError:
                pass

    def close_stdin(self) -> None:
        if self._handle:
            self._handle.stdin.close()

    def expect_answer(self) -> None:
        """A request is waiting, so what is left of the start-up time runs from now."""
        if self.state == "starting" and self._clock is None:
            self._clock = asyncio.get_running_loop().call_later(self._time_left, self._time_out)

    def answered(self) -> None:
        if self.state == "starting":
            self.state = "running"
            self.journal.phase = "run"

    def overhear(self, text: str) -> None:
        """Warn, once, if what the server said tells of a write that the sandbox refused."""
        if self.plan and not self._warned and (notice := explain_refused_write(text, self.plan)):
            self._warned = True
            self.journal.warn(notice)

    async def signal(self, number: int) -> None:
        if self._handle and not self.task.done():
            await self._handle.signal(number)

    def stop(self, reason: BoxdError) -> None:
        if self.state != "stopping":
            self.state = "stopping"
            self.reason = reason
            self.task.cancel()

    def release(self) -> None:
        self._is_released = True
        self.drained.set()
        self.stop(StoppedError("The client has left.", "Connect again for a new process."))
        if self.task.done() and self._handle:
            self._handle.close()

    async def usage(self) -> backends.Usage | None:
        return await self._handle.usage() if self._handle else None

    def _time_out(self) -> None:
        if self.state == "starting":
            self._grace_sec = 0
            self.stop(self.journal.too_late())

    async def _live(self, run: Run) -> BoxdError:
        try:
            error: Exception = await run(self)
        except Exception as failure:
            error = failure
        return self.journal.failure(error)

    async def supervise(self, handle: backends.Process, session_id: str | None) -> backends.Exit:
        """For whatever runs it: from its start until all that it started is gone."""
        self._handle, self.started_at = handle, clock.now()
        self.watch.started(self.id, session_id, self.journal.agent)
        self.state = "starting"
        self._time_left = self.journal.deadline - clock.now()
        self._settled.set()
        self.journal.note(f"Process {self.id} started.")
        logging_stderr = asyncio.create_task(self._log_stderr(handle.stderr))
        try:
            with contextlib.suppress(asyncio.CancelledError):  # That is `stop`, which is carried out below.
                await handle.wait()
            self.state = "stopping"
            ending = await run_uncancelled(handle.stop(self._grace_sec))
            self.exit_status = ending.status
            await asyncio.wait([logging_stderr], timeout=GRACE_SEC)
            return ending
        finally:
            logging_stderr.cancel()

    async def _log_stderr(self, stderr: asyncio.StreamReader) -> None:
        lines = OutputLines()
        while not self.errand and (chunk := await _read_fairly(stderr)):
            self.overhear("\n".join(self.journal.record("stderr", lines.feed(chunk))))
        self.journal.record("stderr", lines.finish())

    def _over(self, _: object) -> None:
        self.state = "stopping"
        self._settled.set()
        self.watch.ended(self.id, self.outcome())
        if self._clock:
            self._clock.cancel()
        if self._is_released and self._handle:
            self._handle.close()


async def _read_fairly(stream: asyncio.StreamReader) -> bytes:
    """A read of buffered data never yields, so a flood would keep every other server's traffic waiting."""
    chunk = await stream.read(_READ_BYTES)
    if len(chunk) == _READ_BYTES:
        await asyncio.sleep(0)
    return chunk
