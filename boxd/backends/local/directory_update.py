"""Brings a directory in the daemon's state up to date with a source of files, writing only what has changed."""

import asyncio
import contextlib
import os
import threading
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import BinaryIO

from boxd.backends import FileSource
from boxd.backends.local import files
from boxd.tasks import run_uncancelled

# What a directory holds, by name: the version of each file or link, and the index of each directory.
Index = dict[str, "Hashable | Index"]


class _AbandonedError(Exception):
    """Nobody waits for the update any more."""


class DirectoryUpdate:
    """One pass over a source of files. `index` says what the directory holds, and stays true even if the pass fails."""

    def __init__(self, directory: Path, index: Index) -> None:
        self.has_changed = False
        self.abandoned = threading.Event()
        self._directory = directory
        self._index = index

    async def run(self, source: FileSource) -> None:
        """Write the files in a thread. If this is cancelled, the thread stops at the next file, and is waited for."""
        writing = asyncio.ensure_future(asyncio.to_thread(self._write, source))
        try:
            await asyncio.shield(writing)
        except asyncio.CancelledError:
            self.abandoned.set()
            await run_uncancelled(asyncio.gather(writing, return_exceptions=True))
            raise

    def _write(self, source: FileSource) -> None:
        self._directory.mkdir(exist_ok=True)
        if not self._index and os.listdir(self._directory):
            # Something else wrote these files, so none of them is known to be right.
            self.has_changed = True
            files.make_empty_directory(self._directory)

        writer = _LocalDirectoryWriter(self, str(self._directory), self._index)
        with contextlib.suppress(_AbandonedError):
            source.write_to(writer)
            writer.remove_the_rest()


class _LocalDirectoryWriter:
    """The DirectoryWriter of one directory on the daemon's disk."""

    def __init__(self, update: DirectoryUpdate, path: str, index: Index) -> None:
        self._update = update
        self._path = path
        self._index = index
        self._wanted: set[str] = set()
        # Someone may have deleted files from under the daemon.
        for name in index.keys() - set(os.listdir(path)):
            del index[name]
            update.has_changed = True

    def keep(self, name: str, version: Hashable) -> bool:
        if version is None or self._index.get(name) != version:
            return False
        self._wanted.add(name)
        return True

    def copy_file(self, name: str, file: BinaryIO, size: int, version: Hashable | None) -> None:
        status = os.fstat(file.fileno())
        with open(self._make_way(name), "xb", 0) as copy:
            left = size
            while left and (sent := os.sendfile(copy.fileno(), file.fileno(), None, left)):
                left -= sent
            os.fchmod(copy.fileno(), 0o755 if status.st_mode & 0o111 else 0o644)
            os.utime(copy.fileno(), ns=(status.st_atime_ns, status.st_mtime_ns))
        self._note_written(name, version)

    def add_file(self, name: str, content: bytes) -> None:
        with open(self._make_way(name), "xb") as file:
            file.write(content)
        self._note_written(name, None)

    def add_link(self, name: str, target: str, version: Hashable | None) -> None:
        os.symlink(target, self._make_way(name))
        self._note_written(name, version)

    @contextlib.contextmanager
    def add_directory(self, name: str) -> Iterator["_LocalDirectoryWriter"]:
        self._stop_if_abandoned()
        index = self._index.get(name)
        if not isinstance(index, dict):
            os.mkdir(self._make_way(name))
            index = {}
            self._index[name] = index

        writer = _LocalDirectoryWriter(self._update, f"{self._path}/{name}", index)
        yield writer
        writer.remove_the_rest()
        self._wanted.add(name)

    def remove_the_rest(self) -> None:
        """Remove what an earlier pass wrote, and this one has neither kept nor added."""
        for name in self._index.keys() - self._wanted:
            self._remove(name)

    def _make_way(self, name: str) -> str:
        """Remove whatever has this name, and return the path at which to make the new entry.

        An old file is never written over, because sessions hold hard links to it.
        """
        self._stop_if_abandoned()
        if "/" in name or name in ("", ".", ".."):
            raise ValueError(f"{name!r} is not the name of a file")
        if name in self._index:
            self._remove(name)

        # Until the entry is complete, the index says only that something may be there.
        self._index[name] = None
        self._update.has_changed = True
        return f"{self._path}/{name}"

    def _note_written(self, name: str, version: Hashable | None) -> None:
        self._index[name] = version
        self._wanted.add(name)

    def _remove(self, name: str) -> None:
        self._index[name] = None
        self._update.has_changed = True
        files.remove(f"{self._path}/{name}")
        del self._index[name]

    def _stop_if_abandoned(self) -> None:
        if self._update.abandoned.is_set():
            raise _AbandonedError
