"""A log of JSON lines that takes a bounded amount of disk. All of this blocks, so call it in a thread."""

import contextlib
import json
import os
import time
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, BinaryIO, ClassVar, Generic, TypeVar

import msgspec

from boxd.protocol.mending import mend

LogEntry = dict[str, Any]

# A thread that parses keeps the event loop from running. So it does one block at a time, and pauses in between.
_BLOCK_BYTES = 64 * 1024
_PAUSE_SEC = 0.0001
_PARTS_OF_A_FILE = 16


class EntryHead(msgspec.Struct, kw_only=True, gc=False):
    """The keys by which an entry is sorted and chosen. A line that lacks them is damaged."""

    # A line has an owner only if one of these is in it.
    OWNER_MARKS: ClassVar[tuple[bytes, ...]] = (b'"agent": "',)

    time: float
    agent: str | None = None

    def owner(self) -> str | None:
        """The tenant whose share of the log the entry counts towards."""
        return self.agent


Head = TypeVar("Head", bound=EntryHead)


class RollingFile(Generic[Head]):
    """A log in three files, which each take a third of `max_bytes`.

    Entries are added to `STEM.log`. When that is full it replaces `STEM.1`, whose entries move on to `STEM.2`. There
    each tenant keeps its newest entries up to an equal share, so one that floods the log pushes out only its own.

    No file is held open, so an instance is cheap to make and needs no closing.
    """

    def __init__(self, stem: Path, max_bytes: int, head: type[Head]) -> None:
        self._newest = stem.with_suffix(".log")
        self._older = stem.with_suffix(".1")
        self._oldest = stem.with_suffix(".2")
        self._max_file_bytes = max_bytes // 3
        self._head = head

    def append(self, lines: bytes) -> bool:
        """Add whole lines, and tell whether a file was begun or moved. Raises OSError if they cannot be written."""
        has_changed_files = False
        start = 0
        while start < len(lines):
            # Many lines are written in parts, so that no file grows far past its size.
            end = lines.find(b"\n", start + self._max_file_bytes // _PARTS_OF_A_FILE) + 1 or len(lines)
            size = self._write(lines[start:end])
            is_full = size > self._max_file_bytes
            if is_full:
                self._roll_over()
            has_changed_files |= is_full or size == end - start
            start = end
        return has_changed_files

    def newest_first(self) -> Iterator[tuple[Head, bytes]]:
        """Yield each entry's head and its line, reading no further than is asked for. Damaged lines are skipped."""
        return self._read(self._newest, self._older, self._oldest)

    def disk_bytes(self) -> int:
        """How much of the disk its files take."""
        total = 0
        for path in (self._newest, self._older, self._oldest):
            with contextlib.suppress(FileNotFoundError):
                status = path.stat()
                total += max(status.st_size, status.st_blksize)
        return total

    def remove_oldest_file(self) -> None:
        for path in (self._oldest, self._older, self._newest):
            with contextlib.suppress(FileNotFoundError):
                path.unlink()
                return

    def remove(self) -> None:
        for path in (self._oldest, self._older, self._newest):
            path.unlink(missing_ok=True)

    def _write(self, lines: bytes) -> int:
        """Add the lines to the newest file, and give its size."""
        try:
            file = self._newest.open("a+b", buffering=0)
        except FileNotFoundError:
            # Only the log's own folder is made again. The state directory above it must be made private.
            self._newest.parent.mkdir(exist_ok=True)
            file = self._newest.open("a+b", buffering=0)

        with file:
            size_before = file.tell()
            # A crash may have left half a line, and the next entry would be joined to it.
            if size_before and os.pread(file.fileno(), 1, size_before - 1) != b"\n":
                lines = b"\n" + lines
            unwritten = memoryview(lines)
            try:
                while unwritten:
                    unwritten = unwritten[file.write(unwritten) :]
            except OSError:
                file.truncate(size_before)
                raise
        return size_before + len(lines)

    def _roll_over(self) -> None:
        # On a full disk the log must still roll over, since that is what frees room.
        with contextlib.suppress(OSError):
            if self._has_owners(self._older) or self._has_owners(self._oldest):
                self._keep_fair_shares()
            else:
                # The log of a lone user is not worth parsing.
                self._older.replace(self._oldest)
        self._newest.replace(self._older)

    def _has_owners(self, path: Path) -> bool:
        with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
            while block := file.read(_BLOCK_BYTES) + file.readline(_BLOCK_BYTES):
                if any(mark in block for mark in self._head.OWNER_MARKS):
                    return True
        return False

    def _keep_fair_shares(self) -> None:
        draft = self._oldest.with_suffix(".draft")
        try:
            draft.write_bytes(self._fair_part_of(self._older, self._oldest))
            # Should the daemon die here, entries are lost rather than shown twice.
            self._older.unlink(missing_ok=True)
            draft.replace(self._oldest)
        finally:
            draft.unlink(missing_ok=True)

    def _fair_part_of(self, *paths: Path) -> bytes:
        """Join each owner's newest lines, up to an equal share of one file, with the oldest line first."""
        sizes: defaultdict[str | None, int] = defaultdict(int)
        for head, line in self._read(*paths):
            sizes[head.owner()] += len(line) + 1
        share = _equal_share(sizes.values(), self._max_file_bytes)
        room = {owner: min(size, share) for owner, size in sizes.items()}

        kept = [b""]
        for head, line in self._read(*paths):
            owner = head.owner()
            if owner in room:
                room[owner] -= len(line) + 1
                if room[owner] >= 0:
                    kept.append(line)
                if room[owner] <= 0:
                    del room[owner]
            if not room:
                break
        return b"\n".join(reversed(kept))

    def _read(self, *paths: Path) -> Iterator[tuple[Head, bytes]]:
        decode = msgspec.json.Decoder(self._head).decode
        with contextlib.ExitStack() as stack:
            # All are opened first, since the log may roll over while it is read.
            files: dict[int, BinaryIO] = {}
            for path in paths:
                with contextlib.suppress(FileNotFoundError):
                    file = stack.enter_context(path.open("rb"))
                    files.setdefault(os.fstat(file.fileno()).st_ino, file)

            for each in files.values():
                for line in _lines_backwards(each):
                    try:
                        yield decode(line), line
                    except (msgspec.DecodeError, RecursionError):
                        # Half a surrogate pair in a tool's name must not hide the call.
                        with contextlib.suppress(msgspec.DecodeError, RecursionError):
                            mended = mend(line.decode()).encode()
                            yield decode(mended), mended


def json_line(entry: LogEntry) -> bytes:
    return json.dumps(entry).encode() + b"\n"


def _lines_backwards(file: BinaryIO) -> Iterator[bytes]:
    """Yield a file's lines from the last to the first. Entries are ASCII, so any other line is left out."""
    position = file.seek(0, os.SEEK_END)
    rest = b""
    while position:
        size = min(position, _BLOCK_BYTES)
        position -= size
        lines = (os.pread(file.fileno(), size, position) + rest).split(b"\n")
        rest = lines.pop(0) if position else b""
        yield from filter(bytes.isascii, filter(None, reversed(lines)))
        if position:
            time.sleep(_PAUSE_SEC)


def _equal_share(sizes: Collection[int], room: int) -> int:
    """The most that each owner may keep. What the small ones do not need goes to the others."""
    owners_left = len(sizes)
    for size in sorted(sizes):
        if size * owners_left > room:
            return room // owners_left
        room -= size
        owners_left -= 1
    return max(sizes, default=0)
