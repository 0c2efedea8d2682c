"""A managed process: one of boxd's processes, as LangBot knows it."""

import time
from datetime import UTC, datetime
from typing import Any

from boxd.backends import Tree
from boxd.diagnostics import Event, OutputEvent, ProgressEvent, WarningEvent
from boxd.errors import MessageTooLargeError, OutOfMemoryError, ProcessExitedError, StoppedError
from boxd.langbot.reattach_router import ReattachRouter
from boxd.langbot.reattachable_relay import ReattachableRelay
from boxd.langbot.services import LangBotServices
from boxd.langbot.wire import ProcessSpec
from boxd.model.config import MEGABYTE
from boxd.registry.references import InlineServer
from boxd.supervisor.request import StartRequest
from boxd.tasks import in_background

# LangBot drops its connection at a longer message, and then restarts the server.
_MAX_MESSAGE_BYTES = MEGABYTE
_TOO_LARGE = MessageTooLargeError(
    "The server's message is larger than the 1 MiB that LangBot accepts.", "Ask the tool for less at a time."
)
_PREVIEW_CHARS = 4000


def moment(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat()


class Managed:
    """Its owner calls `run`."""

    def __init__(
        self, services: LangBotServices, server: InlineServer, session_id: str, spec: ProcessSpec, settings: Tree
    ) -> None:
        self.exited_at: float | None = None
        self._asked = {"session_id": session_id, "env_keys": sorted(spec.env)}
        self._asked |= spec.model_dump(include={"process_id", "command", "args", "cwd"})
        self._preview = ""
        # LangBot shows its servers' logs.
        request = StartRequest(services.servers.require_enabled(server), extra_trees=(settings,))
        connection = services.connector.start_new(request, self._hear)
        connection.follow_output(self._hear)
        self.process = connection.process
        self.relay = ReattachableRelay(connection, ReattachRouter(_MAX_MESSAGE_BYTES, _TOO_LARGE))

    async def run(self) -> None:
        """Relay until the process has ended."""
        async with in_background(self._note_its_end()):
            await self.relay.run()
            await self.process.ended()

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

    async def _note_its_end(self) -> None:
        error = await self.process.ended()
        self.exited_at = time.time()
        # The advice on an exit is about options that LangBot does not have.
        is_plain = isinstance(error, ProcessExitedError) and not isinstance(error, OutOfMemoryError)
        self._show(f"boxd: {error.message}" + f" {error.hint}" * (not is_plain))
