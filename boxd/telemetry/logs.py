"""Each server's log: bounded on disk, free of `env` values, and safe to print on a terminal."""

import asyncio
import base64
import hashlib
import json
import logging
import re
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from pathlib import Path
from urllib.parse import quote, quote_plus

from boxd.diagnostics import Notice
from boxd.model.config import MEGABYTE, Config
from boxd.telemetry.lines import GAP
from boxd.telemetry.rolling import LogEntry, RollingFile

logger = logging.getLogger("boxd")

MAX_LINE_CHARS = 2000
# A longer line keeps this much of its start. The rest of the room is for its end, where the cause of a crash is.
_START_CHARS = 500
_CUT = " [cut] "
_MASK = "***"
# Room for what is left of a character or a colour code that was cut in two.
_DEBRIS_CHARS = 32
# Of two files, the older being dropped when the newer fills.
MAX_FILE_BYTES = 1024 * 1024
# Shorter values, such as "1" or "true", would mask half of every log.
MIN_MASKED_CHARS = 6
_FOLLOWER_BACKLOG = 1000
# Generated names start with this. Their logs go with the daemon.
UNSAVED_PREFIX = "unsaved-"
_UNPRINTABLE = re.compile(r"\x1b\[[0-9;?]*[ -/]*[@-~]|[\x00-\x08\x0a-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


class Cleaner:
    """Makes a line of a program's output fit to keep."""

    def __init__(self, values: Iterable[str] = (), secrets: Iterable[str] = ()) -> None:
        """`values` are masked if they are long enough, and `secrets` whatever their length."""
        secrets = set(secrets)
        forms = {form for value in {*values, *secrets} for form in _forms(value) if len(form) >= MIN_MASKED_CHARS}
        self._masked = sorted(forms | secrets, key=len, reverse=True)

    def __call__(self, line: str) -> str:
        line = self.uncut(line).replace(GAP, _CUT)
        if len(line) <= MAX_LINE_CHARS:
            return line
        end_chars = MAX_LINE_CHARS - _START_CHARS - len(_CUT)
        return line[:_START_CHARS] + _CUT + line[-end_chars:]

    def uncut(self, line: str) -> str:
        """The line, masked and printable but not shortened, so that another cleaner can still find its secrets."""
        if GAP not in line:
            return self._printable(line)
        # A piece of a secret cannot be recognised, so all that is near enough to the gap to be one is dropped.
        start = self._printable(line.partition(GAP)[0])
        end = self._printable(line.rpartition(GAP)[2])
        reach = self._longest_piece()
        return start[: max(0, len(start) - reach)] + GAP + end[reach:]

    def mask(self, line: str) -> str:
        for form in self._masked:
            line = line.replace(form, _MASK)
        return line

    def _printable(self, line: str) -> str:
        # Both before and after, since a secret may hold a control character, or be printed with colours inside it.
        line = self.mask(line)
        printable, dropped = _UNPRINTABLE.subn("", line)
        return self.mask(printable) if dropped else printable

    def _longest_piece(self) -> int:
        """How many characters of a masked line a piece of a secret can take up."""
        if not self._masked:
            return 0
        longest = len(self._masked[0])
        # A secret that is shorter than its mask makes any piece that holds it grow.
        if len(self._masked[-1]) < len(_MASK):
            longest *= len(_MASK)
        return longest + _DEBRIS_CHARS


def _forms(value: str) -> list[str]:
    """How programs print a value: as it is, in JSON, in a traceback, in a URL, as a host name, and in base64."""
    data = value.encode(errors="replace")
    quoted = json.dumps(value)[1:-1], json.dumps(value, ensure_ascii=False)[1:-1], repr(value)[1:-1]
    in_urls = quote(data), quote(data, safe=""), quote_plus(data)
    encoded = base64.b64encode(data).decode().rstrip("=") if len(value) >= MIN_MASKED_CHARS else ""
    # Inside a longer text, as after a user's name, it starts at any of three places in a group of base64.
    within = [_inside_base64(data, offset) for offset in range(3 if len(value) >= MIN_MASKED_CHARS else 0)]
    lines = (form for line in value.splitlines() for form in (line, line.strip()))
    return [*lines, *quoted, *in_urls, value.lower(), encoded, *within]


def _inside_base64(data: bytes, offset: int) -> str:
    """The characters that depend on `data` alone."""
    return base64.b64encode(bytes(offset) + data).decode()[-(-offset * 4 // 3) : (offset + len(data)) * 4 // 3]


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
