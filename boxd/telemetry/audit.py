"""The audit log: who changed what, which processes started and stopped, and what was refused."""

import heapq
import itertools
import logging
import time
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path
from typing import Literal, get_args

from boxd.model.config import MEGABYTE, Config
from boxd.tasks import in_thread
from boxd.telemetry.redactor import Redactor
from boxd.telemetry.rolling import EntryHead, LogEntry, RollingFile, json_line
from boxd.telemetry.writer import LogWriter

logger = logging.getLogger("boxd")

AuditKind = Literal["change", "process", "refusal"]
_KINDS: tuple[AuditKind, ...] = get_args(AuditKind)

# Whose request is being served. A task inherits it, so a process is put down to whoever asked for it.
caller: ContextVar[str] = ContextVar("caller", default="daemon")


class _AuditHead(EntryHead, kw_only=True, gc=False):
    """The keys that every entry of the audit log has."""

    OWNER_MARKS = (b'"by": "',)

    kind: AuditKind
    event: str
    by: str

    def owner(self) -> str:
        # A change names the agent that was changed, which is not who did it.
        if self.agent and self.kind != "change":
            return self.agent
        # A token is one tenant, at whatever address. So are all who have shown none.
        return self.by.rpartition(" at ")[0] or (self.by if self.by.startswith("uid ") else "")


class Audit:
    """Writes and reads the audit log.

    Each kind of entry has files of its own, so that a flood of refusals cannot push out the record of a change.
    """

    def __init__(self, directory: Path, config: Callable[[], Config]) -> None:
        self.writer = LogWriter("the audit log", lambda kind, lines: self._file(kind).append(lines))
        self._directory = directory
        self._config = config
        # It knows no secrets. It only shortens a value, and makes it safe to print.
        self._redactor = Redactor()
        directory.mkdir(exist_ok=True)

    def record(self, kind: AuditKind, event: str, **details: str | int | None) -> None:
        """Add an entry to the audit log and to the daemon's own output. Details that are None are left out."""
        entry: LogEntry = {"kind": kind, "event": event, "by": caller.get()}
        for key, value in details.items():
            if isinstance(value, str):
                entry[key] = self._redactor.redact(value)
            elif value is not None:
                entry[key] = value

        logger.info("%s", event, extra={"fields": entry})
        line = json_line({"time": round(time.time(), 6), **entry})
        self.writer.add(kind, line, (kind, entry["by"], entry.get("agent")))
        if kind == "change":
            # The change itself outlasts a crash, so its record waits for no batch.
            self.writer.send_soon()

    async def read(self, count: int, kind: AuditKind | None = None, agent: str | None = None) -> list[bytes]:
        """Read the last `count` entries as JSON, oldest first. `kind` and `agent` choose among them."""
        await self.writer.flush()
        return await in_thread(self._read, count, (kind,) if kind else _KINDS, agent)

    def _read(self, count: int, kinds: tuple[AuditKind, ...], agent: str | None) -> list[bytes]:
        logs = [self._file(kind).newest_first() for kind in kinds]
        merged = heapq.merge(*logs, key=lambda entry: entry[0].time, reverse=True)
        lines = (line for head, line in merged if agent in (None, head.agent))
        return list(itertools.islice(lines, count))[::-1]

    def _file(self, kind: str) -> RollingFile[_AuditHead]:
        bytes_for_each_kind = self._config().limits.max_audit_mb * MEGABYTE // len(_KINDS)
        return RollingFile(self._directory / kind, bytes_for_each_kind, _AuditHead)
