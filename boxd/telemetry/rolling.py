"""JSON lines in two files, the older being dropped when the newer fills."""

import contextlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

LogEntry = dict[str, Any]


class RollingFile:
    def __init__(self, stem: Path, max_file_bytes: int) -> None:
        self.files = stem.with_suffix(".1"), stem.with_suffix(".log")
        self._max_file_bytes = max_file_bytes

    def append(self, entries: Sequence[LogEntry]) -> bool:
        """Tells whether a file was begun. Raises OSError, and then leaves no half line for the next to join."""
        return self.append_lines("".join(json.dumps(entry) + "\n" for entry in entries).encode())

    def append_lines(self, text: bytes) -> bool:
        older, newer = self.files
        with newer.open("ab", buffering=0) as file:
            size, rest = file.tell(), memoryview(text)
            try:
                while rest:
                    rest = rest[file.write(rest) :]
            except OSError:
                file.truncate(size)
                raise
        if size + len(text) > self._max_file_bytes:
            newer.replace(older)
        return size == 0

    def tail(self, count: int, wanted: LogEntry | None = None) -> list[LogEntry]:
        """With `wanted`, only of the entries that have those values."""
        lines = [line for file in self.files if file.exists() for line in file.read_bytes().splitlines()]
        entries: list[LogEntry] = []
        while lines and len(entries) < count:
            with contextlib.suppress(ValueError):  # A line that a crash cut short.
                if (entry := json.loads(lines.pop())) | (wanted or {}) == entry:
                    entries.append(entry)
        return entries[::-1]
