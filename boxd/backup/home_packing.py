"""Writes the files of a kept HOME into an archive, while its server may be changing them.

Each step opens one name inside a directory that is open already, and follows no link. So no path leads out of the HOME,
whatever is swapped in meanwhile.
"""

import contextlib
import os
import stat
import tarfile
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from boxd.backup.layout import MAX_PATH_BYTES
from boxd.files import MAX_DEPTH

_PIECE_BYTES = 2**20
_SPOOLED_IN_MEMORY_BYTES = 32 * 2**20
_READ_ATTEMPTS = 3
# A file of holes takes no room in a HOME, so a server could make one whose copy fills any disk.
_MAX_HOLE_BYTES = 2**30
_BLOCK_BYTES = 512


class _LeftOutError(Exception):
    """An entry cannot be copied. The message says why."""


@dataclass
class Omissions:
    """What a backup does not have as it should. Each line names a HOME's owner and a path."""

    left_out: list[str] = field(default_factory=list)
    # These are in the backup, but kept changing while they were read.
    changing: list[str] = field(default_factory=list)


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

    def pack(self, directory: Path) -> None:
        self._add(str(directory), None, self._top)

    def _add(self, name: str, parent: int | None, path: str) -> None:
        try:
            if path.count("/") > MAX_DEPTH or len(os.fsencode(path)) > MAX_PATH_BYTES:
                raise _LeftOutError("it lies too deep")
            with _opened(name, os.O_PATH | os.O_NOFOLLOW, parent) as descriptor:
                self._add_opened(descriptor, path)
        except FileNotFoundError:
            pass  # The server has removed it since.
        except PermissionError:
            self._omissions.left_out.append(f"{self._describe(path)}: this user may not read it")
        except _LeftOutError as error:
            self._omissions.left_out.append(f"{self._describe(path)}: {error}")

    def _add_opened(self, descriptor: int, path: str) -> None:
        status = os.fstat(descriptor)
        member = tarfile.TarInfo(path)
        member.mode = status.st_mode & 0o777
        member.mtime = status.st_mtime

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
            self._add_file(descriptor, member)
            if status.st_nlink > 1:
                self._first_names[status.st_ino] = path

    def _add_file(self, descriptor: int, member: tarfile.TarInfo) -> None:
        """An archive needs a file's length first, and takes nothing back. So the file is copied before it is added."""
        with (
            # This opens the very file that was checked. Without O_NONBLOCK, a lease on it would hold up the call.
            _opened(f"/proc/self/fd/{descriptor}", os.O_RDONLY | os.O_NONBLOCK, None) as file,
            tempfile.SpooledTemporaryFile(_SPOOLED_IN_MEMORY_BYTES, dir=str(self._scratch)) as copy,
        ):
            if not any(_copy_if_unchanged(file, copy) for _ in range(_READ_ATTEMPTS)):
                self._omissions.changing.append(self._describe(member.name))
            member.size = copy.tell()
            copy.seek(0)
            self._archive.addfile(member, copy)

    def _describe(self, path: str) -> str:
        return f"{self._owner}: ~{path.removeprefix(self._top)}"


def _copy_if_unchanged(file: int, copy: IO[bytes]) -> bool:
    """Replace the content of `copy` with a file's, and tell whether the file stayed the same meanwhile."""
    before = os.fstat(file)
    if before.st_size - before.st_blocks * _BLOCK_BYTES > _MAX_HOLE_BYTES:
        raise _LeftOutError("it has more than 1 GB of holes")

    copy.seek(0)
    copy.truncate()
    while piece := os.pread(file, min(_PIECE_BYTES, before.st_size - copy.tell()), copy.tell()):
        copy.write(piece)
    after = os.fstat(file)
    return after.st_ctime_ns == before.st_ctime_ns and after.st_size == before.st_size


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
