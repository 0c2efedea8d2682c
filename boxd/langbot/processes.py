"""A managed process: one of boxd's processes, as LangBot knows it."""

import time
from datetime import UTC, datetime
from typing import Any

from boxd.backends import Tree
from boxd.diagnostics import Event, OutputEvent, ProgressEvent, WarningEvent
from boxd.errors import MessageTooLargeError, OutOfMemoryError, ProcessExitedError, StoppedError
from boxd.langbot.reattach_router import ReattachRouter
from boxd.langbot.reattachable_relay import ReattachableRelay
from boxd.langbot.wire import ProcessSpec
from boxd.model.config import MEGABYTE
from boxd.registry.agents import Caller
from boxd.supervisor.runtime import Runtime

# LangBot drops its connection at a longer message, and then restarts the server.
_MAX_MESSAGE_BYTES = MEGABYTE
_TOO_LARGE = MessageTooLargeError(
    "The server's message is larger than the 1 MiB that LangBot accepts.", "Ask the tool for less at a time."
)
_PREVIEW_CHARS = 4000


def moment(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat()


class Managed:
    """Its owner runs `relay`."""

    def __init__(self, runtime: Runtime, server: str, session_id: str, spec: ProcessSpec, settings: Tree) -> None:
        self.exited_at: float | None = None
        self._asked = {"session_id": session_id, "env_keys": sorted(spec.env)}
        self._asked |= spec.model_dump(include={"process_id", "command", "args", "cwd"})
        self._preview = ""
        # LangBot shows its servers' logs.
        self.process = runtime.connect(server, self._hear, Caller(admin=True), trees=[settings])
        self.process.journal.follow_output(self._hear)
        self.process.task.add_done_callback(self._over)
        self.relay = ReattachableRelay(
            self.process, ReattachRouter(_MAX_MESSAGE_BYTES, _TOO_LARGE), runtime.config().limits
        )

    def info(self) -> dict[str, Any]:
        return self._asked | {
            "status": "exited" if self.exited_at else "running",
            "attached": self.relay.is_attached,
            "started_at": moment(self.process.created_at),
            "exited_at": self.exited_at and moment(self.exited_at),
            "exit_code": self.process.exit_status if self.exited_at else None,
            "stderr_preview": self._preview,
        }

    async def stop(self, why: str) -> None:
        self.process.stop(StoppedError(why, "Start the server again in LangBot."))
        await self.process.ended()

    def _hear(self, event: Event) -> None:
        match event:
            case OutputEvent():
                self._show(*event.lines)
            case WarningEvent():
                self._show(f"boxd: {event.notice.text}")
            case ProgressEvent():
                self._show(f"boxd: {event.message}")

    def _show(self, *lines: str) -> None:
        self._preview = "\n".join(filter(None, (self._preview, *lines)))[-_PREVIEW_CHARS:]

    def _over(self, _: object) -> None:
        self.exited_at, error = time.time(), self.process.outcome()
        # The advice on an exit is about options that LangBot does not have.
        is_plain = isinstance(error, ProcessExitedError) and not isinstance(error, OutOfMemoryError)
        self._show(f"boxd: {error.message}" + f" {error.hint}" * (not is_plain))
