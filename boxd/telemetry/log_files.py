"""The files of all servers' logs, which together take a bounded amount of disk."""

import contextlib
import itertools
import os
from collections.abc import Callable
from pathlib import Path

from boxd.model.config import MEGABYTE, Config
from boxd.telemetry.rolling import EntryHead, RollingFile

_MAX_LOG_BYTES = 2 * MEGABYTE


class _LogHead(EntryHead, kw_only=True, gc=False):
    """The keys that every entry of a server's log has."""

    source: str
    text: str


class LogFiles:
    """The logs in one directory, each by its files' stem. Its methods block, so call them in one thread."""

    def __init__(self, directory: Path, config: Callable[[], Config]) -> None:
        self._directory = directory
        self._config = config
        # The bytes that each log takes. The one that was written to longest ago comes first.
        self._sizes: dict[str, int] = {}
        self._total_bytes = 0
        self._is_measured = False

    def append(self, stem: str, lines: bytes) -> None:
        """Add lines to a log, and make room for them among the others."""
        if not self._is_measured:
            self._measure_all()
        file = self._file(stem)
        has_changed_files = file.append(lines)
        size_before = self._forget(stem)
        self._note(stem, file.disk_bytes() if has_changed_files else size_before + len(lines))

        if self._total_bytes > self._config().limits.max_logs_mb * MEGABYTE:
            self._make_room()

    def read(self, stem: str, count: int) -> list[bytes]:
        """Read the last `count` entries of a log, oldest first."""
        lines = (line for _, line in self._file(stem).newest_first())
        # A log has fewer entries than twice its bytes, and `islice` refuses a huge number.
        return list(itertools.islice(lines, min(count, 2 * _MAX_LOG_BYTES)))[::-1]

    def remove(self, stem: str) -> None:
        with contextlib.suppress(OSError):
            self._file(stem).remove()
            self._forget(stem)

    def _make_room(self) -> None:
        """Shorten the logs that were written to longest ago, sparing those that are within an equal share."""
        room = self._config().limits.max_logs_mb * MEGABYTE
        while self._total_bytes > room:
            share = room // len(self._sizes)
            stem = next(stem for stem, size in self._sizes.items() if size > share)
            file = self._file(stem)
            file.remove_oldest_file()
            size = file.disk_bytes()
            self._total_bytes += size - self._sizes[stem]
            self._sizes[stem] = size
            if not size:
                del self._sizes[stem]

    def _measure_all(self) -> None:
        written_at: dict[str, float] = {}
        with contextlib.suppress(FileNotFoundError), os.scandir(self._directory) as entries:
            for entry in entries:
                stem = Path(entry.name).stem
                written_at[stem] = max(written_at.get(stem, 0), entry.stat().st_mtime)
        for stem in sorted(written_at, key=written_at.__getitem__):
            self._forget(stem)
            self._note(stem, self._file(stem).disk_bytes())
        self._is_measured = True

    def _note(self, stem: str, size: int) -> None:
        self._sizes[stem] = size
        self._total_bytes += size

    def _forget(self, stem: str) -> int:
        size = self._sizes.pop(stem, 0)
        self._total_bytes -= size
        return size

    def _file(self, stem: str) -> RollingFile[_LogHead]:
        return RollingFile(self._directory / stem, _MAX_LOG_BYTES, _LogHead)
