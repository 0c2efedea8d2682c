"""The servers' logs, which take a bounded amount of disk and can be followed as they grow."""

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

# The names that boxd generates for unsaved servers start with this. Their logs do not outlast the daemon.
UNSAVED_PREFIX = "unsaved-"
_GENERATED_NAME = re.compile(UNSAVED_PREFIX + "[0-9a-f]{12}")

# The size of each of the two files of one server's log.
_MAX_FILE_BYTES = MEGABYTE
# A follower that is this many entries behind misses the next ones.
_FOLLOWER_BACKLOG = 1000
# The unit of `st_blocks`.
_BLOCK_BYTES = 512
_FILE_NAME_CHARS = 24

# The entries that one follower has not read yet. None tells it to stop.
_Follower = asyncio.Queue[LogEntry | None]


def given_name(label: str) -> str | None:
    """Return the name that a user gave a server, by which commands find it. None if boxd has generated its label."""
    return None if label.startswith(UNSAVED_PREFIX) else label


class Logs:
    """Writes and reads each server's log.

    It stores the text that it is given. `ProgressReporter` has masked the `env` values in that, and has made it safe
    to print on a terminal.
    """

    def __init__(self, directory: Path, config: Callable[[], Config]) -> None:
        self._directory = directory
        self._config = config
        self._has_last_write_failed = False
        self._followers: defaultdict[str, set[_Follower]] = defaultdict(set)

        directory.mkdir(exist_ok=True)
        for left_by_the_last_daemon in directory.glob(f"{UNSAVED_PREFIX}*"):
            left_by_the_last_daemon.unlink()

    def write(self, server: str, source: str, lines: Sequence[str]) -> None:
        """Add lines to a server's log. `source` says who wrote them, such as `stderr` or `boxd`."""
        now = _timestamp()
        self._append(server, [{"time": now, "source": source, "text": line} for line in lines])

    def write_warning(self, server: str, notice: Notice) -> None:
        """Add a warning of boxd's to a server's log, both as a sentence and as data."""
        entry = {"time": _timestamp(), "source": "boxd", "text": notice.text, "notice": notice.as_json()}
        self._append(server, [entry])

    def tail(self, server: str, count: int) -> list[LogEntry]:
        """Read the last `count` entries of a server's log, oldest first."""
        return self._file(server).tail(count)

    async def follow(self, server: str, count: int) -> AsyncGenerator[LogEntry]:
        """Yield the last `count` entries and then each new one, until `dismiss_followers` is called."""
        follower = _Follower()
        self._followers[server].add(follower)
        try:
            for entry in self.tail(server, count):
                yield entry
            while True:
                new_entry = await follower.get()
                if new_entry is None:
                    return
                yield new_entry
        finally:
            self._followers[server].discard(follower)
            if not self._followers[server]:
                del self._followers[server]

    def dismiss_followers(self) -> None:
        """End every `follow`, once it has yielded what was written so far."""
        for followers in self._followers.values():
            for follower in followers:
                follower.put_nowait(None)

    def remove(self, server: str) -> None:
        self._file(server).remove()

    def exists(self, server: str) -> bool:
        return self._file(server).exists()

    def _append(self, server: str, entries: list[LogEntry]) -> None:
        self._append_to_the_file(server, entries)
        for follower in self._followers.get(server, ()):
            room = _FOLLOWER_BACKLOG - follower.qsize()
            for entry in entries[:room]:
                follower.put_nowait(entry)

    def _append_to_the_file(self, server: str, entries: list[LogEntry]) -> None:
        try:
            began_a_file = self._file(server).append(entries)
            if began_a_file:
                self._remove_oldest_files()
        except OSError as error:
            # A server keeps running on a full disk, so this is only reported, and only once.
            if not self._has_last_write_failed:
                logger.warning("Cannot write the log of %s: %s", server, error.strerror)
            self._has_last_write_failed = True
        else:
            self._has_last_write_failed = False

    def _remove_oldest_files(self) -> None:
        """Remove the files that were written to longest ago, until the rest are within the bound on all logs."""
        stats = {file: file.stat() for file in self._directory.iterdir()}
        newest_first = sorted(stats, key=lambda file: stats[file].st_mtime, reverse=True)

        room = self._config().limits.max_logs_mb * MEGABYTE
        for file in newest_first:
            room -= stats[file].st_blocks * _BLOCK_BYTES
            if room < 0:
                file.unlink()

    def _file(self, server: str) -> RollingFile:
        # A generated name is used as it is, so that the next daemon can tell which files to remove.
        stem = server if _GENERATED_NAME.fullmatch(server) else file_name(server)
        return RollingFile(self._directory / stem, _MAX_FILE_BYTES)


def file_name(name: str) -> str:
    """The file name that stands for a name. It is a digest, since 64 letters can be too many bytes for a file name."""
    return hashlib.sha256(name.encode()).hexdigest()[:_FILE_NAME_CHARS]


def _timestamp() -> float:
    return round(time.time(), 3)
