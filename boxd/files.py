"""Bounds and helpers for the daemon's own work with files. None of them follows a link inside a directory."""

import contextlib
import itertools
import os
import shutil
import stat
import time
from collections.abc import Iterator, Set
from pathlib import Path

# The bounds on a directory that boxd copies or walks.
MAX_DEPTH = 100
MAX_ENTRIES = 200_000
# The names of the directories in which tools keep their caches.
CACHES = frozenset(("__pycache__", ".cache", ".tox", ".nox", ".mypy_cache", ".pytest_cache", ".ruff_cache"))

_SETTLED_NS = 100_000_000
# With more files than this, it is quicker to wait once for all that the machine has written.
_MOST_FILES_SYNCED_SINGLY = 500
_SPARE_ROOM = "spare-room"
_SPARE_ROOM_BYTES = 8 * 1024 * 1024


class UnknownFingerprintError(Exception):
    """The files are too many to fingerprint, or one of them has only just changed."""


def is_settled(status: os.stat_result) -> bool:
    """Tell whether a file's next change will show in its timestamps. Right after a change, another one may not."""
    return time.time_ns() - status.st_ctime_ns > _SETTLED_NS


def fingerprint_directory(descriptor: int, left_out: Set[str], *, skips_venvs: bool = False) -> int:
    """Return a number that changes when the files below an open directory do, without reading them.

    It blocks, and raises OSError or UnknownFingerprintError. The number means nothing to another process.
    """

    def raise_error(error: OSError) -> None:
        raise error

    fingerprint = 0
    entry_count = 0
    for path, folders, names, parent in os.fwalk(onerror=raise_error, dir_fd=descriptor):
        if skips_venvs and path != "." and "pyvenv.cfg" in names:
            folders.clear()
            continue
        folders[:] = [name for name in folders if name not in left_out]

        entry_count += len(folders) + len(names)
        if entry_count > MAX_ENTRIES or path.count("/") > MAX_DEPTH:
            raise UnknownFingerprintError
        for name in {*folders, *names} - left_out:
            fingerprint += fingerprint_file(f"{path}/{name}", os.lstat(name, dir_fd=parent))
    return fingerprint


def fingerprint_file(path: str, status: os.stat_result) -> int:
    """Return a number that changes when one file does, or raise UnknownFingerprintError."""
    if stat.S_ISDIR(status.st_mode):
        # A directory's own times move with the caches in it, so they are left out.
        return hash(path)

    is_from_the_future = status.st_ctime_ns > time.time_ns()
    if not is_settled(status) and not is_from_the_future:
        raise UnknownFingerprintError
    return hash((path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))


def sync_tree(top: Path) -> None:
    """Wait until a directory and all that is in it are on the disk."""
    paths = [str(top)]
    for parent, folders, names in os.walk(top):
        paths += [f"{parent}/{name}" for name in folders + names]

    if len(paths) <= _MOST_FILES_SYNCED_SINGLY:
        # A file whose mode keeps even its owner out cannot be opened for this.
        with contextlib.suppress(PermissionError):
            for path in itertools.filterfalse(os.path.islink, paths):
                descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW)
                try:
                    os.fsync(descriptor)
                finally:
                    os.close(descriptor)
            return
    os.sync()


@contextlib.contextmanager
def short_path(path: Path) -> Iterator[str]:
    """Give a short name for a path while the block runs, because the path of a socket is limited to 107 bytes."""
    directory = os.open(path.parent, os.O_PATH)
    try:
        yield f"/proc/self/fd/{directory}/{path.name}"
    finally:
        os.close(directory)


def keep_spare_room(state: Path) -> None:
    """Make a file that does nothing but take up some of the disk, if it is missing and the disk has room to spare."""
    path = state / _SPARE_ROOM
    if path.exists():
        return
    with contextlib.suppress(OSError):
        disk = shutil.disk_usage(state)
        size = min(_SPARE_ROOM_BYTES, disk.total // 32)
        if disk.free > 4 * size:
            with path.open("xb") as file:
                os.posix_fallocate(file.fileno(), 0, size)


def give_up_spare_room(state: Path) -> None:
    """Delete that file if the disk is full. Starting the daemon and freeing the disk both take a little room."""
    with contextlib.suppress(OSError):
        disk = os.statvfs(state)
        has_no_inodes = disk.f_files and not disk.f_favail
        if disk.f_bavail * disk.f_frsize < _SPARE_ROOM_BYTES // 8 or has_no_inodes:
            (state / _SPARE_ROOM).unlink()
