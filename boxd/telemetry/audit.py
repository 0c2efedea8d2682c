"""The audit log: who changed what, which processes started and stopped, and what was refused."""

import logging
import time
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path
from typing import Literal, get_args

from boxd.model.config import MEGABYTE, Config
from boxd.telemetry.redactor import Redactor
from boxd.telemetry.rolling import LogEntry, RollingFile, bytes_for_each_file

logger = logging.getLogger("boxd")

AuditKind = Literal["change", "process", "refusal"]
_KINDS: tuple[AuditKind, ...] = get_args(AuditKind)

# Whose request is being served. A task inherits it, so a process is put down to whoever asked for it.
caller: ContextVar[str] = ContextVar("caller", default="daemon")
# The name of that request's token, and the agent that it acts for. Both are set only once they are known to exist.
caller_token: ContextVar[str | None] = ContextVar("caller_token", default=None)
caller_agent: ContextVar[str | None] = ContextVar("caller_agent", default=None)


class Audit:
    """Writes and reads the audit log.

    Each kind of entry has files of its own, so that a flood of refusals cannot push out the record of a change.
    """

    def __init__(self, directory: Path, config: Callable[[], Config]) -> None:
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
        try:
            self._file(kind).append([{"time": round(time.time(), 6), **entry}])
        except OSError as error:
            # The daemon's own output still has the entry.
            logger.warning("Cannot write the audit log: %s", error.strerror)

    def tail(self, count: int, kind: AuditKind | None) -> list[LogEntry]:
        """Read the last `count` entries of one kind, or of all kinds, oldest first."""
        kinds = [kind] if kind else _KINDS
        entries = []
        for each in kinds:
            entries += self._file(each).tail(count)

        entries.sort(key=lambda entry: entry["time"])
        surplus = max(len(entries) - count, 0)
        return entries[surplus:]

    def _file(self, kind: AuditKind) -> RollingFile:
        bytes_for_each_kind = self._config().limits.max_audit_mb * MEGABYTE // len(_KINDS)
        return RollingFile(self._directory / kind, bytes_for_each_file(bytes_for_each_kind))
