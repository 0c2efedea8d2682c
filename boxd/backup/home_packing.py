"""Writes the files of a kept HOME into an archive, while its server may be changing them.

Each step opens one name inside a directory that is open already, and follows no link. So no path leads out of the HOME,
whatever is swapped in meanwhile.
"""

import contextlib
import fcntl
import os
import stat
import tarfile
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from boxd.backup.layout import LATEST_TIME, MAX_PATH_BYTES
from boxd.files import MAX_DEPTH

_PIECE_BYTES = 2**20
_SPOOLED_IN_MEMORY_BYTES = 32 * 2**20
_READ_ATTEMPTS = 3
# Holes take no room in a HOME, so a server could make files whose copies fill any disk.
_MAX_HOLE_BYTES = 2**30
_BLOCK_BYTES = 512

# Many servers keep a database of SQLite's. With a log from another time than its own, its copy would be corrupt.
_SQLITE_START = b"SQLite format 3\0"
_SQLITE_LOG_SUFFIXES = ("-wal", "-journal")
# SQLite makes the last of these again from the log.
_SQLITE_SIDE_SUFFIXES = (*_SQLITE_LOG_SUFFIXES, "-shm")
_SQLITE_LOG_HEADER_BYTES = 32
# Each of SQLite's readers locks these bytes, and a writer must have them to itself unless the database has a WAL.
_SQLITE_READERS_OFFSET = 2**30 + 2
_SQLITE_READERS_BYTES = 510
_LOCK_ATTEMPTS = 1000
_LOCK_PAUSE_SEC = 0.001


class _LeftOutError(Exception):
    """An entry cannot be copied. The message says why."""


@dataclass
class Omissions:
    """What a backup does not have as it should. Each line names a bundle, or a HOME's owner and a path."""

    left_out: list[str] = field(default_factory=list)
    # These are in the backup, but kept changing while they were read.
    changing: list[str] = field(default_factory=list)
    # The same for databases, whose copies cannot be trusted then.
    changing_databases: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _Copy:
    """The content of a file that is still open, with the status that the file had before it was read."""

    path: str
    file: int
    status: os.stat_result
    hole_bytes: int
    content: IO[bytes]

    def is_unchanged(self) -> bool:
        now = os.fstat(self.file)
        return now.st_ctime_ns == self.status.st_ctime_ns and now.st_size == self.status.st_size

    def has_the_same_header(self) -> bool:
        """Tell whether a log has only grown, which does no harm. SQLite gives it a new header when it starts over."""
        self.content.seek(0)
        return self.content.read(_SQLITE_LOG_HEADER_BYTES) == os.pread(self.file, _SQLITE_LOG_HEADER_BYTES, 0)


class HomePacker:
    """Adds one HOME's files to an archive, under the name `top`. Sockets, FIFOs and devices hold no data, and stay out.

    `scratch` is a directory for the copy of a large file, and `owner` names the HOME in `omissions`.
    """

    def __init__(self, archive: tarfile.TarFile, top: str, owner: str, scratch: Path, omissions: Omissions) -> None:
        self._archive = archive
        self._top = top
        self._owner = owner
        self._scratch = scratch
        self._omissions = omissions
        # For each file that has several names, the one that its content was stored under, by its inode.
        self._first_names: dict[int, str] = {}
        # The paths of the files that belong to a database which has been added. None may be added by itself.
        self._side_files: set[str] = set()
        self._hole_bytes = 0

    def pack(self, directory: Path) -> None:
        self._add(str(directory), None, self._top)

    def _add(self, name: str, parent: int | None, path: str) -> None:
        try:
            if path.count("/") > MAX_DEPTH or len(os.fsencode(path)) > MAX_PATH_BYTES:
                raise _LeftOutError("it lies too deep")
            with _opened(name, os.O_PATH | os.O_NOFOLLOW, parent) as descriptor:
                self._add_opened(descriptor, parent, path)
        except FileNotFoundError:
            pass  # The server has removed it since.
        except PermissionError:
            self._omissions.left_out.append(f"{self._describe(path)}: this user may not read it")
        except _LeftOutError as error:
            self._omissions.left_out.append(f"{self._describe(path)}: {error}")

    def _add_opened(self, descriptor: int, parent: int | None, path: str) -> None:
        status = os.fstat(descriptor)
        if path in self._side_files and _could_be_a_side_file(status):
            return
        member = _member(path, status)

        if stat.S_ISDIR(status.st_mode):
            member.type = tarfile.DIRTYPE
            self._archive.addfile(member)
            with _opened(".", os.O_RDONLY | os.O_DIRECTORY, descriptor) as directory:
                names = sorted(os.listdir(directory))
            for name in names:
                self._add(name, descriptor, f"{path}/{name}")
        elif stat.S_ISLNK(status.st_mode):
            member.type = tarfile.SYMTYPE
            member.linkname = os.readlink("", dir_fd=descriptor)
            self._archive.addfile(member)
        elif stat.S_ISREG(status.st_mode) and status.st_nlink > 1 and status.st_ino in self._first_names:
            member.type = tarfile.LNKTYPE
            member.linkname = self._first_names[status.st_ino]
            self._archive.addfile(member)
        elif stat.S_ISREG(status.st_mode):
            self._add_file(descriptor, parent, path)
            if status.st_nlink > 1:
                self._first_names[status.st_ino] = path

    def _add_file(self, descriptor: int, parent: int | None, path: str) -> None:
        """Add a file, and if it is a database of SQLite's, its logs as they were at the same time.

        An archive needs a file's length first, and takes nothing back. So each file is copied before it is added.
        """
        with _opened_to_read(descriptor) as file, contextlib.ExitStack() as attempt:
            is_database = os.pread(file, len(_SQLITE_START), 0) == _SQLITE_START
            for number in range(_READ_ATTEMPTS):
                attempt.close()
                # The server's writes wait for the lock, so it is taken only once a copy has failed without it.
                with _locked_as_a_reader(file) if is_database and number else contextlib.nullcontext():
                    main = self._copy(file, path, attempt)
                    logs = self._copy_logs(parent, path, attempt) if is_database else []
                    if main.is_unchanged() and all(log.has_the_same_header() for log in logs):
                        break
            else:
                changing = self._omissions.changing_databases if is_database else self._omissions.changing
                changing.append(self._describe(path))

            for copy in (main, *logs):
                self._hole_bytes += copy.hole_bytes
                member = _member(copy.path, copy.status)
                member.size = copy.content.seek(0, os.SEEK_END)
                copy.content.seek(0)
                self._archive.addfile(member, copy.content)
        if is_database:
            self._side_files.update(path + suffix for suffix in _SQLITE_SIDE_SUFFIXES)

    def _copy_logs(self, parent: int | None, database: str, attempt: contextlib.ExitStack) -> list[_Copy]:
        copies = []
        for suffix in _SQLITE_LOG_SUFFIXES:
            name = os.path.basename(database) + suffix
            if not os.access(name, os.F_OK, dir_fd=parent, follow_symlinks=False):
                continue
            with contextlib.suppress(FileNotFoundError), _opened(name, os.O_PATH | os.O_NOFOLLOW, parent) as descriptor:
                if _could_be_a_side_file(os.fstat(descriptor)):
                    log = attempt.enter_context(_opened_to_read(descriptor))
                    copies.append(self._copy(log, database + suffix, attempt))
        return copies

    def _copy(self, file: int, path: str, attempt: contextlib.ExitStack) -> _Copy:
        """Copy an open file to a temporary one, which goes when `attempt` is closed."""
        status = os.fstat(file)
        hole_bytes = _count_hole_bytes(file, status)
        if self._hole_bytes + hole_bytes > _MAX_HOLE_BYTES:
            raise _LeftOutError("with it, the HOME has more than 1 GB of holes")

        spool = tempfile.SpooledTemporaryFile(_SPOOLED_IN_MEMORY_BYTES, dir=str(self._scratch))  # noqa: SIM115
        content = attempt.enter_context(spool)
        while piece := os.pread(file, min(_PIECE_BYTES, status.st_size - content.tell()), content.tell()):
            content.write(piece)
        return _Copy(path, file, status, hole_bytes, content)

    def _describe(self, path: str) -> str:
        return f"{self._owner}: ~{path.removeprefix(self._top)}"


def _could_be_a_side_file(status: os.stat_result) -> bool:
    """SQLite gives a log no second name. One that has many would be copied once for each, and could fill the disk."""
    return stat.S_ISREG(status.st_mode) and status.st_nlink <= 1


def _member(path: str, status: os.stat_result) -> tarfile.TarInfo:
    member = tarfile.TarInfo(path)
    member.mode = status.st_mode & 0o777
    # A server can give its file a time that a restore could not set.
    member.mtime = min(max(status.st_mtime, 0), LATEST_TIME)
    return member


def _count_hole_bytes(file: int, status: os.stat_result) -> int:
    unstored_bytes = status.st_size - status.st_blocks * _BLOCK_BYTES
    # On a file system that compresses, a file without holes also takes less than its length.
    with contextlib.suppress(OSError):
        if unstored_bytes > 0 and os.lseek(file, 0, os.SEEK_HOLE) >= status.st_size:
            return 0
    return max(unstored_bytes, 0)


@contextlib.contextmanager
def _locked_as_a_reader(database: int) -> Iterator[None]:
    """Keep SQLite's writers out of a database, if there is a moment between two of their transactions."""
    for _ in range(_LOCK_ATTEMPTS):
        try:
            fcntl.lockf(database, fcntl.LOCK_SH | fcntl.LOCK_NB, _SQLITE_READERS_BYTES, _SQLITE_READERS_OFFSET)
            break
        except (BlockingIOError, PermissionError):
            time.sleep(_LOCK_PAUSE_SEC)
    try:
        yield
    finally:
        fcntl.lockf(database, fcntl.LOCK_UN, _SQLITE_READERS_BYTES, _SQLITE_READERS_OFFSET)


def _opened_to_read(descriptor: int) -> contextlib.AbstractContextManager[int]:
    # This opens the very file that was checked. Without O_NONBLOCK, a lease on it would hold up the call.
    return _opened(f"/proc/self/fd/{descriptor}", os.O_RDONLY | os.O_NONBLOCK, None)


@contextlib.contextmanager
def _opened(name: str, flags: int, parent: int | None) -> Iterator[int]:
    try:
        descriptor = os.open(name, flags, dir_fd=parent)
    except BlockingIOError:
        raise _LeftOutError("its server has locked it") from None
    try:
        yield descriptor
    finally:
        os.close(descriptor)
