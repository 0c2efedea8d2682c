"""Managed processes, which is what LangBot calls the MCP servers that it has started."""

import time

from boxd.diagnostics import Event, OutputEvent, ProgressEvent, WarningEvent
from boxd.errors import BoxdError, MessageTooLargeError, OutOfMemoryError, ProcessExitedError, StoppedError
from boxd.langbot.reattach_router import ReattachRouter
from boxd.langbot.reattachable_relay import ReattachableRelay
from boxd.langbot.wire import Payload, ProcessSpec, format_time
from boxd.model.config import MEGABYTE
from boxd.relay.connector import Connector
from boxd.relay.exclusive_connection import ExclusiveConnection
from boxd.supervisor.request import StartRequest
from boxd.tasks import in_background, is_done_within

# LangBot drops its connection at a longer message, and then restarts the server.
_MAX_MESSAGE_BYTES = MEGABYTE
_TOO_LARGE = MessageTooLargeError(
    "The server's message is larger than the 1 MiB that LangBot accepts.", "Ask the tool for less at a time."
)
_MAX_PREVIEW_CHARS = 4000


class StderrPreview:
    """The end of a server's stderr, mixed with what boxd has to say about it. LangBot shows it as the server's log."""

    def __init__(self) -> None:
        self.text = ""

    def add_event(self, event: Event) -> None:
        """Add the server's output, a warning or a step of its start."""
        match event:
            case OutputEvent():
                self._add_lines(*event.lines)
            case WarningEvent():
                self._add_lines(f"boxd: {event.notice.text}")
            case ProgressEvent():
                self._add_lines(f"boxd: {event.message}")

    def add_end_reason(self, reason: BoxdError) -> None:
        """Add why the process has ended."""
        is_ordinary_exit = isinstance(reason, ProcessExitedError) and not isinstance(reason, OutOfMemoryError)
        if is_ordinary_exit:
            # Its hint is about options that LangBot does not have.
            self._add_lines(f"boxd: {reason.message}")
        else:
            self._add_lines(f"boxd: {reason.message} {reason.hint}")

    def _add_lines(self, *lines: str) -> None:
        joined = "\n".join(line for line in (self.text, *lines) if line)
        self.text = joined[-_MAX_PREVIEW_CHARS:]


class ManagedProcess:
    """One of boxd's processes, as LangBot knows it. It runs on while no client is attached to its `relay`."""

    def __init__(
        self, session_id: str, spec: ProcessSpec, connection: ExclusiveConnection, preview: StderrPreview
    ) -> None:
        self.relay = ReattachableRelay(connection, ReattachRouter(_MAX_MESSAGE_BYTES, _TOO_LARGE))
        # In seconds since the epoch. None until it has exited.
        self.exited_at: float | None = None
        self._session_id = session_id
        self._spec = spec
        self._process = connection.process
        self._preview = preview

    @property
    def has_ended(self) -> bool:
        return self._process.has_ended

    async def run(self, idle_sec: float) -> None:
        """Relay its messages until the process has ended. It is stopped if it has no client for `idle_sec`."""
        async with in_background(self._record_its_end(), self._stop_when_abandoned(idle_sec)):
            await self.relay.run()
            await self._process.ended()

    async def wait_for_start(self, timeout_sec: float) -> None:
        """Wait until its program runs, and raise if that fails. At the timeout, return and let the start go on."""
        is_settled = await is_done_within(timeout_sec, self._process.started())
        if is_settled and not await self._process.started():
            raise await self._process.ended()

    async def stop(self, message: str) -> None:
        """Stop the process, and wait until it is gone. `message` tells its client why."""
        self._process.stop(StoppedError(message, "Start the server again in LangBot."))
        await self._process.ended()

    def describe(self) -> Payload:
        """Return its state for a reply. The values of its variables may be secrets, and are left out."""
        return {
            "session_id": self._session_id,
            "env_keys": sorted(self._spec.env),
            "process_id": self._spec.process_id,
            "command": self._spec.command,
            "args": self._spec.args,
            "cwd": self._spec.cwd,
            "status": "exited" if self.exited_at else "running",
            "attached": self.relay.is_attached,
            "started_at": format_time(self._process.created_at),
            "exited_at": format_time(self.exited_at) if self.exited_at else None,
            "exit_code": self._process.exit_status if self.exited_at else None,
            "stderr_preview": self._preview.text,
        }

    async def _stop_when_abandoned(self, idle_sec: float) -> None:
        # If a server was slow to answer its first handshake, LangBot does not stop it when it is removed.
        await self._process.started()
        await self.relay.until_abandoned(idle_sec)
        await self.stop(f"LangBot has not been attached to it for {idle_sec:g} s.")

    async def _record_its_end(self) -> None:
        reason = await self._process.ended()
        self.exited_at = time.time()
        self._preview.add_end_reason(reason)


def start_managed_process(
    connector: Connector, request: StartRequest, session_id: str, spec: ProcessSpec
) -> ManagedProcess:
    """Begin to start a process. The caller must call `run` on the result."""
    preview = StderrPreview()
    connection = connector.start_new(request, preview.add_event)
    connection.follow_output(preview.add_event)
    return ManagedProcess(session_id, spec, connection, preview)
