"""A log of JSON lines that takes a bounded amount of disk."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

LogEntry = dict[str, Any]


class RollingFile:
    """A log in two files, `STEM.log` and `STEM.1`.

    Entries are added to the first. When that has grown past `max_file_bytes` it replaces the second, whose entries are
    lost. No file is held open, so an instance is cheap to make and needs no closing.
    """

    def __init__(self, stem: Path, max_file_bytes: int) -> None:
        self._older = stem.with_suffix(".1")
        self._newer = stem.with_suffix(".log")
        self._max_file_bytes = max_file_bytes

    def append(self, entries: Sequence[LogEntry]) -> bool:
        """Add entries, and tell whether they began a new file. Raises OSError if they cannot be written."""
        text = "".join(json.dumps(entry) + "\n" for entry in entries)
        return self.append_lines(text.encode())

    def append_lines(self, lines: bytes) -> bool:
        """Like `append`, for entries that are already written as JSON lines."""
        with self._newer.open("ab", buffering=0) as file:
            size_before = file.tell()
            unwritten = memoryview(lines)
            try:
                while unwritten:
                    written = file.write(unwritten)
                    unwritten = unwritten[written:]
            except OSError:
                # A full disk may have taken half a line, and the next entry would be joined to it.
                file.truncate(size_before)
                raise

        if size_before + len(lines) > self._max_file_bytes:
            self._newer.replace(self._older)
        return size_before == 0

    def tail(self, count: int, wanted: LogEntry | None = None) -> list[LogEntry]:
        """Read the last `count` entries, oldest first. With `wanted`, only entries that have those values count."""
        entries: list[LogEntry] = []
        for line in reversed(self._read_lines()):
            if len(entries) >= count:
                break
            try:
                entry = json.loads(line)
            except ValueError:
                # A crash can cut a line short.
                continue
            if not wanted or wanted.items() <= entry.items():
                entries.append(entry)

        entries.reverse()
        return entries

    def exists(self) -> bool:
        return self._older.exists() or self._newer.exists()

    def remove(self) -> None:
        self._older.unlink(missing_ok=True)
        self._newer.unlink(missing_ok=True)

    def _read_lines(self) -> list[bytes]:
        lines = []
        for file in (self._older, self._newer):
            if file.exists():
                lines += file.read_bytes().splitlines()
        return lines


def bytes_for_each_file(total_bytes: int) -> int:
    """The `max_file_bytes` with which a log's two files together take about `total_bytes`."""
    return total_bytes // 2
