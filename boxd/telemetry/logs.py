"""Each server's log: bounded on disk, free of `env` values, and safe to print on a terminal."""

import asyncio
import hashlib
import logging
import re
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Sequence
from pathlib import Path

from boxd.diagnostics import Notice
from boxd.model.config import MEGABYTE, Config
from boxd.telemetry.rolling import LogEntry, RollingFile

logger = logging.getLogger("boxd")

# Of two files, the older being dropped when the newer fills.
MAX_FILE_BYTES = 1024 * 1024
_FOLLOWER_BACKLOG = 1000
# Generated names start with this. Their logs go with the daemon.
UNSAVED_PREFIX = "unsaved-"


class Logs:
    def __init__(self, directory: Path, config: Callable[[], Config]) -> None:
        self._directory = directory
        self._config = config
        self._failing = False
        self._followers: defaultdict[str, set[asyncio.Queue[LogEntry | None]]] = defaultdict(set)
        directory.mkdir(exist_ok=True)
        for file in directory.glob(f"{UNSAVED_PREFIX}*"):
            file.unlink()

    def write(self, server: str, source: str, lines: Sequence[str]) -> None:
        now = round(time.time(), 3)
        self._append(server, [{"time": now, "source": source, "text": line} for line in lines])

    def write_warning(self, server: str, notice: Notice) -> None:
        entry = {"time": round(time.time(), 3), "source": "boxd", "text": notice.text, "notice": notice.as_json()}
        self._append(server, [entry])

    def _append(self, server: str, entries: list[LogEntry]) -> None:
        try:
            if self._file(server).append(entries):
                self._make_room()
            self._failing = False
        except OSError as error:  # A server keeps running on a full disk.
            if not self._failing:
                logger.warning("Cannot write the log of %s: %s", server, error.strerror)
            self._failing = True
        for follower in self._followers.get(server, ()):
            for entry in entries[: _FOLLOWER_BACKLOG - follower.qsize()]:
                follower.put_nowait(entry)

    def tail(self, server: str, count: int) -> list[LogEntry]:
        return self._file(server).tail(count)

    async def follow(self, server: str, count: int) -> AsyncGenerator[LogEntry]:
        follower: asyncio.Queue[LogEntry | None] = asyncio.Queue()
        self._followers[server].add(follower)
        try:
            for entry in self.tail(server, count):
                yield entry
            while new := await follower.get():
                yield new
        finally:
            self._followers[server].discard(follower)
            if not self._followers[server]:
                del self._followers[server]

    def dismiss_followers(self) -> None:
        for followers in self._followers.values():
            for follower in followers:
                follower.put_nowait(None)

    def remove(self, server: str) -> None:
        for file in self._file(server).files:
            file.unlink(missing_ok=True)

    def exists(self, server: str) -> bool:
        return any(file.exists() for file in self._file(server).files)

    def _make_room(self) -> None:
        """Drop the files that were written to longest ago, until the rest are within the bound on all logs."""
        found = sorted(((file.stat(), file) for file in self._directory.iterdir()), key=lambda each: -each[0].st_mtime)
        room = self._config().limits.max_logs_mb * MEGABYTE
        for facts, file in found:
            if (room := room - facts.st_blocks * 512) < 0:
                file.unlink()

    def _file(self, server: str) -> RollingFile:
        stem = self._directory / (
            server if re.fullmatch(f"{UNSAVED_PREFIX}[0-9a-f]{{12}}", server) else file_name(server)
        )
        return RollingFile(stem, MAX_FILE_BYTES)


def file_name(server: str) -> str:
    # A name of 64 letters can be longer, in bytes, than a file's may be.
    return hashlib.sha256(server.encode()).hexdigest()[:24]
