"""The audit log: who changed what, which processes started and stopped, and what was refused."""

import logging
import time
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path
from typing import Literal, get_args

from boxd.model.config import MEGABYTE, Config
from boxd.telemetry.redactor import Redactor
from boxd.telemetry.rolling import LogEntry, RollingFile

logger = logging.getLogger("boxd")

AuditKind = Literal["change", "process", "refusal"]
KINDS: tuple[AuditKind, ...] = get_args(AuditKind)

# Whose request is being served. A task inherits it, so a process is put down to whoever asked for it.
caller: ContextVar[str] = ContextVar("caller", default="daemon")


class Audit:
    """Each kind has files of its own, so that a flood of refusals cannot push out the record of a change."""

    def __init__(self, directory: Path, config: Callable[[], Config]) -> None:
        self._directory = directory
        self._config = config
        self._redactor = Redactor()
        directory.mkdir(exist_ok=True)

    def record(self, kind: AuditKind, event: str, **details: str | int | None) -> None:
        entry = {"kind": kind, "event": event, "by": caller.get()} | {
            key: self._redactor.redact(value) if isinstance(value, str) else value
            for key, value in details.items()
            if value is not None
        }
        logger.info("%s", event, extra={"fields": entry})
        try:
            self._file(kind).append([{"time": round(time.time(), 6), **entry}])
        except OSError as error:  # The daemon's own output has it still.
            logger.warning("Cannot write the audit log: %s", error.strerror)

    def tail(self, count: int, kind: AuditKind | None) -> list[LogEntry]:
        entries = [entry for each in ([kind] if kind else KINDS) for entry in self._file(each).tail(count)]
        return sorted(entries, key=lambda entry: entry["time"])[max(len(entries) - count, 0) :]

    def _file(self, kind: AuditKind) -> RollingFile:
        return RollingFile(self._directory / kind, self._config().limits.max_audit_mb * MEGABYTE // (2 * len(KINDS)))
