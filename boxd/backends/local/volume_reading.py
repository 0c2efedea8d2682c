"""Reads the files of a volume, which a server has written and may be changing. These functions block.

Each step opens one name inside a directory that is open already, and follows no link. So no path leads out of the
volume, whatever is swapped in meanwhile. Only plain files are opened for reading.
"""

import contextlib
import errno
import itertools
import os
import posixpath
import stat
from collections.abc import Generator, Iterator
from dataclasses import replace
from pathlib import Path

from boxd.backends import FileKind, VolumeEntry
from boxd.errors import BoxdError, ForbiddenError, InvalidRequestError, NotFoundError
from boxd.files import MAX_DEPTH, MAX_ENTRIES

_PIECE_BYTES = 256 * 1024
_MAX_PATH_CHARS = 1024
_LIST_THE_FILES = "`boxd files NAME` lists what is there."


def walk(top: Path, path: str) -> Generator[VolumeEntry]:
    """Do what `Volumes.walk` promises, for the volume whose files are in `top`."""
    with _located(top, path) as descriptor:
        yield from _VolumeWalk().entries(descriptor, path)


def read(top: Path, path: str) -> Generator[bytes]:
    """Do what `Volumes.read_file` promises, for the volume whose files are in `top`."""
    with _located(top, path) as descriptor:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise InvalidRequestError(f"{path!r} is not a plain file.", _LIST_THE_FILES)
        # This opens the very file that was checked. Without O_NONBLOCK, a lease on it would hold up the call.
        with _opened(f"/proc/self/fd/{descriptor}", os.O_RDONLY | os.O_NONBLOCK) as file:
            bytes_left = status.st_size
            while piece := os.read(file, min(bytes_left, _PIECE_BYTES)):
                bytes_left -= len(piece)
                yield piece


class _VolumeWalk:
    """One walk through a volume, which reads at most MAX_ENTRIES names."""

    def __init__(self) -> None:
        self._names_left = MAX_ENTRIES

    def entries(self, descriptor: int, path: str) -> Iterator[VolumeEntry]:
        """Yield the entry of what was opened with O_PATH, and then those below it."""
        status = os.fstat(descriptor)
        kind = _kind_of(status)
        entry = VolumeEntry(path, kind, status.st_size if kind is FileKind.FILE else 0, status.st_mtime)
        names = self._names_in(descriptor, path) if kind is FileKind.DIRECTORY else []
        if isinstance(names, str):
            yield replace(entry, why_not_listed=names)
            return

        yield entry
        for name in names:
            # The server may have removed it since.
            with contextlib.suppress(FileNotFoundError), _opened(name, os.O_PATH | os.O_NOFOLLOW, descriptor) as child:
                yield from self.entries(child, name if path == "." else posixpath.join(path, name))

    def _names_in(self, descriptor: int, path: str) -> list[str] | str:
        """Return the names in a directory, or the reason why they are left out."""
        if path.count("/") >= MAX_DEPTH or len(path) > _MAX_PATH_CHARS:
            return "It lies too deep."
        try:
            with _opened(".", os.O_RDONLY | os.O_DIRECTORY, descriptor) as directory, os.scandir(directory) as found:
                names = [entry.name for entry in itertools.islice(found, self._names_left + 1)]
        except OSError as error:
            return f"The daemon cannot read it: {error.strerror}."

        if len(names) > self._names_left:
            self._names_left = 0
            return f"There are more than {MAX_ENTRIES} entries."
        self._names_left -= len(names)
        return sorted(names)


@contextlib.contextmanager
def _located(top: Path, path: str) -> Iterator[int]:
    """Give an O_PATH descriptor of a path in the volume. An OSError of the block becomes a BoxdError too."""
    names = path.split("/")
    if ".." in names or "" in names or "\0" in path or len(names) > 2 * MAX_DEPTH:
        raise InvalidRequestError(f"{path!r} is not a path inside the HOME.", _LIST_THE_FILES)
    try:
        with contextlib.ExitStack() as opened:
            descriptor = opened.enter_context(_opened(top, os.O_PATH | os.O_NOFOLLOW))
            for name in names:
                descriptor = opened.enter_context(_opened(name, os.O_PATH | os.O_NOFOLLOW, descriptor))
            yield descriptor
    except OSError as error:
        raise _explained(error, path) from None


@contextlib.contextmanager
def _opened(path: str | Path, flags: int, directory: int | None = None) -> Iterator[int]:
    descriptor = os.open(path, flags, dir_fd=directory)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _explained(error: OSError, path: str) -> BoxdError:
    if error.errno in (errno.ENOENT, errno.ENAMETOOLONG):
        return NotFoundError(f"The HOME has no {path!r}.", _LIST_THE_FILES)
    if error.errno in (errno.ENOTDIR, errno.ELOOP):
        return NotFoundError(f"The way to {path!r} leads through a link or a file.", _LIST_THE_FILES)
    return ForbiddenError(f"The daemon cannot read {path!r}: {error.strerror}.")


def _kind_of(status: os.stat_result) -> FileKind:
    if stat.S_ISREG(status.st_mode):
        return FileKind.FILE
    if stat.S_ISDIR(status.st_mode):
        return FileKind.DIRECTORY
    return FileKind.LINK if stat.S_ISLNK(status.st_mode) else FileKind.SPECIAL
