"""Each server's log: bounded on disk, free of `env` values, and safe to print on a terminal."""

import asyncio
import contextlib
import hashlib
import json
import logging
import re
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, Iterable, Sequence
from pathlib import Path
from typing import Any

logger = logging.getLogger("boxd")

MAX_LINE_CHARS = 2000
# Of two files, the older being dropped when the newer fills.
MAX_FILE_BYTES = 1024 * 1024
# Shorter values, such as "1" or "true", would mask half of every log.
MIN_MASKED_CHARS = 6
_FOLLOWER_BACKLOG = 1000
# Generated names start with this. Their logs go with the daemon.
UNSAVED_PREFIX = "unsaved-"
_UNPRINTABLE = re.compile(r"\x1b\[[0-9;?]*[ -/]*[@-~]|[\x00-\x08\x0a-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")

Entry = dict[str, Any]


class Cleaner:
    """Makes a line of a program's output fit to keep."""

    def __init__(self, secrets: Iterable[str] = ()) -> None:
        forms = {
            form
            for secret in secrets
            for form in (*secret.splitlines(), json.dumps(secret)[1:-1], repr(secret)[1:-1])
            if len(form) >= MIN_MASKED_CHARS
        }
        self._secrets = sorted(forms, key=len, reverse=True)

    def __call__(self, line: str) -> str:
        for secret in self._secrets:
            line = line.replace(secret, "***")
        cut = line[:MAX_LINE_CHARS] + " [cut]" if len(line) > MAX_LINE_CHARS else line
        return _UNPRINTABLE.sub("", cut)


class Logs:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._followers: defaultdict[str, set[asyncio.Queue[Entry | None]]] = defaultdict(set)
        directory.mkdir(exist_ok=True)
        for file in directory.glob(f"{UNSAVED_PREFIX}*"):
            file.unlink()

    def write(self, server: str, source: str, lines: Sequence[str]) -> None:
        now = round(time.time(), 3)
        entries = [{"time": now, "source": source, "text": line} for line in lines]
        older, newer = self._files(server)
        try:
            with newer.open("a") as file:
                file.writelines(json.dumps(entry) + "\n" for entry in entries)
                full = file.tell() > MAX_FILE_BYTES
            if full:
                newer.replace(older)
        except OSError as error:  # A server keeps running on a full disk.
            logger.warning("Cannot write the log of %s: %s", server, error.strerror)
        for follower in self._followers.get(server, ()):
            for entry in entries[: _FOLLOWER_BACKLOG - follower.qsize()]:
                follower.put_nowait(entry)

    def tail(self, server: str, count: int) -> list[Entry]:
        lines = [line for file in self._files(server) if file.exists() for line in file.read_bytes().splitlines()]
        entries = []
        for line in lines[max(len(lines) - count, 0) :]:
            with contextlib.suppress(ValueError):  # A line that a crash cut short.
                entries.append(json.loads(line))
        return entries

    async def follow(self, server: str, count: int) -> AsyncGenerator[Entry]:
        follower: asyncio.Queue[Entry | None] = asyncio.Queue()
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
        for file in self._files(server):
            file.unlink(missing_ok=True)

    def exists(self, server: str) -> bool:
        return any(file.exists() for file in self._files(server))

    def _files(self, server: str) -> tuple[Path, Path]:
        stem = self._directory / (
            server if re.fullmatch(f"{UNSAVED_PREFIX}[0-9a-f]{{12}}", server) else file_name(server)
        )
        return stem.with_suffix(".1"), stem.with_suffix(".log")


def file_name(server: str) -> str:
    # A name of 64 letters can be longer, in bytes, than a file's may be.
    return hashlib.sha256(server.encode()).hexdigest()[:24]
