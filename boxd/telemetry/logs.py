"""The servers' logs, which take a bounded amount of disk and can be followed as they grow."""

import asyncio
import hashlib
import json
import re
import time
from collections import Counter, defaultdict
from collections.abc import AsyncGenerator, Callable, Sequence
from pathlib import Path

from boxd.diagnostics import Notice
from boxd.model.config import Config
from boxd.telemetry.log_files import LogFiles
from boxd.telemetry.rolling import LogEntry, json_line
from boxd.telemetry.writer import LogWriter

# The names that boxd generates for unsaved servers start with this. Their logs do not outlast the daemon.
UNSAVED_PREFIX = "unsaved-"
_GENERATED_NAME = re.compile(UNSAVED_PREFIX + "[0-9a-f]{12}")

# A follower that is this many entries behind misses the next ones.
_FOLLOWER_BACKLOG = 1000
# Sending to a quick follower never waits, so other clients get a turn after this many entries.
_ENTRIES_IN_A_TURN = 50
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
        self._files = LogFiles(directory, config)
        self.writer = LogWriter("the servers' logs", self._files.append)
        self._followers: defaultdict[str, set[_Follower]] = defaultdict(set)
        # How many lines of each log have found no room in the writer's queue, since the log last said so.
        self._dropped = Counter[str]()

        directory.mkdir(exist_ok=True)
        for left_by_the_last_daemon in directory.glob(f"{UNSAVED_PREFIX}*"):
            left_by_the_last_daemon.unlink()
        self._stems = {file.stem for file in directory.iterdir()}

    def write(self, server: str, source: str, lines: Sequence[str], agent: str | None = None) -> None:
        """Add lines to a server's log. `source` says who wrote them, such as `stderr` or `boxd`."""
        now = _timestamp()
        self._append(server, agent, [{"time": now, "source": source, "text": line} for line in lines])

    def write_warning(self, server: str, notice: Notice, agent: str | None = None) -> None:
        """Add a warning of boxd's to a server's log, both as a sentence and as data."""
        entry = {"time": _timestamp(), "source": "boxd", "text": notice.text, "notice": notice.as_json()}
        self._append(server, agent, [entry])

    async def read(self, server: str, count: int) -> list[bytes]:
        """Read the last `count` entries of a server's log as JSON, oldest first."""
        return await self.writer.afterwards(lambda: self._files.read(_stem_of(server), count))

    async def follow(self, server: str, count: int) -> AsyncGenerator[LogEntry]:
        """Yield the last `count` entries and then each new one, until `dismiss_followers` is called."""
        follower = _Follower()
        self._followers[server].add(follower)
        try:
            # The read takes its place in the writer's queue at once, so no entry is missed or comes twice.
            for number, line in enumerate(await self.read(server, count)):
                if number % _ENTRIES_IN_A_TURN == 0:
                    await asyncio.sleep(0)
                yield json.loads(line)
            while entry := await follower.get():
                yield entry
                if follower.qsize() % _ENTRIES_IN_A_TURN == 0:
                    await asyncio.sleep(0)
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
        stem = _stem_of(server)
        self._dropped.pop(stem, None)
        if stem in self._stems:
            self._stems.remove(stem)
            self.writer.afterwards(lambda: self._files.remove(stem))

    def exists(self, server: str) -> bool:
        return _stem_of(server) in self._stems

    def _append(self, server: str, agent: str | None, entries: list[LogEntry]) -> None:
        if agent:
            for entry in entries:
                entry["agent"] = agent
        for follower in self._followers.get(server, ()):
            room = max(_FOLLOWER_BACKLOG - follower.qsize(), 0)
            for entry in entries[:room]:
                follower.put_nowait(entry)

        stem = _stem_of(server)
        self._stems.add(stem)
        lines = b"".join(map(json_line, entries))
        owner = (server, agent)
        if stem in self._dropped and self.writer.has_room(len(lines), owner):
            note = f"[{self._dropped.pop(stem)} lines came faster than the disk took them, and are left out]"
            self.writer.add(stem, json_line({"time": _timestamp(), "source": "boxd", "text": note}), None)
        if not self.writer.add(stem, lines, owner):
            self._dropped[stem] += len(entries)


def _stem_of(server: str) -> str:
    # A generated name is used as it is, so that the next daemon can tell which files to remove.
    return server if _GENERATED_NAME.fullmatch(server) else file_name(server)


def file_name(name: str) -> str:
    """The file name that stands for a name. It is a digest, since 64 letters can be too many bytes for a file name."""
    return hashlib.sha256(name.encode()).hexdigest()[:_FILE_NAME_CHARS]


def _timestamp() -> float:
    return round(time.time(), 3)
