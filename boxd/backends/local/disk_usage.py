"""Measures how much of the disk a sandbox's files take. These functions block, and follow no link.

A daemon that may not read those files runs this module as a script in a container. So it imports nothing of boxd's.
"""

import contextlib
import functools
import json
import os
import select
import signal
import socket
import stat
import sys
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

# Each name counts as at least this much, since a disk also runs out of room for empty files.
ENTRY_BYTES = 4096

_BLOCK_BYTES = 512
# The walk holds a descriptor for each level.
_MAX_DEPTH = 4096
# A file that is moved during a walk may be met twice. It is worth remembering only if it is this large.
_LARGE_BYTES = 256 * 1024
_READ_AND_ENTER = stat.S_IRUSR | stat.S_IXUSR
_DELETED = " (deleted)"
_PROCESS_LIST_SEC = 0.25


class Place(NamedTuple):
    """A directory of the host that sandboxes can write, and the path at which they have it."""

    directory: str
    target: str


class Tally:
    """The bytes that one measurement has found so far. It ends early once they are more than `stop_at`."""

    def __init__(self, stop_at: float) -> None:
        self.total_bytes = 0
        # This is false if some directory or process is another user's, and could not be looked into.
        self.is_complete = True
        self._stop_at = min(stop_at, sys.maxsize - 1)
        self._seen: set[tuple[int, int]] = set()

    @property
    def is_enough(self) -> bool:
        return self.total_bytes > self._stop_at

    def add(self, status: os.stat_result) -> bool:
        """Count one name by the blocks of its file, and tell whether that file is met for the first time."""
        size = status.st_blocks * _BLOCK_BYTES
        identity = (status.st_dev, status.st_ino)
        is_new = identity not in self._seen
        if status.st_nlink != 1 or size >= _LARGE_BYTES:
            self._seen.add(identity)
        self.total_bytes += max(size, ENTRY_BYTES) if is_new else ENTRY_BYTES
        return is_new

    def add_unknown(self) -> None:
        """Count what a sandbox keeps from being measured as more than any bound."""
        self.total_bytes = sys.maxsize


def measure(places: Sequence[Place], stop_at: float) -> Tally:
    """Add up the files in these places, and those that were deleted there but that a process still holds."""
    tally = Tally(stop_at)
    for place in places:
        _add_directory(tally, place.directory)
        if not tally.is_enough:
            _add_deleted_files(tally, place)
    return tally


class _Level:
    """A directory that the walk is in. If its owner has closed it and is the daemon's user, it is opened meanwhile."""

    def __init__(self, name: str, parent: int | None) -> None:
        self.unvisited: list[str] = []
        self.descriptor = os.open(name, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
        self._path = f"/proc/self/fd/{self.descriptor}"
        self._closed_mode: int | None = None

    def read(self, tally: Tally) -> None:
        """Count its entries, and note its directories."""
        status = os.fstat(self.descriptor)
        is_ours = status.st_uid == os.geteuid()
        if is_ours and not os.access(self._path, os.R_OK | os.X_OK):
            self._closed_mode = stat.S_IMODE(status.st_mode)
            os.chmod(self._path, self._closed_mode | _READ_AND_ENTER)

        try:
            self._count_entries(tally)
        except PermissionError:
            if self._closed_mode is None:
                tally.is_complete = False
            else:
                tally.add_unknown()

    def close(self) -> None:
        if self._closed_mode is not None:
            with contextlib.suppress(OSError):
                # A mode that the server has set since then stays.
                if stat.S_IMODE(os.fstat(self.descriptor).st_mode) == self._closed_mode | _READ_AND_ENTER:
                    os.chmod(self._path, self._closed_mode)
        os.close(self.descriptor)

    def _count_entries(self, tally: Tally) -> None:
        with os.scandir(self._path) as entries:
            for entry in entries:
                try:
                    status = os.lstat(entry.name, dir_fd=self.descriptor)
                except FileNotFoundError:
                    continue
                if tally.add(status) and stat.S_ISDIR(status.st_mode):
                    self.unvisited.append(entry.name)
                if tally.is_enough:
                    return


def _add_directory(tally: Tally, top: str) -> None:
    """Walk by descriptors and without recursion, since a sandbox can nest directories deeper than a path is long."""
    levels: list[_Level] = []

    def enter(name: str, parent: int | None) -> None:
        try:
            levels.append(_Level(name, parent))
            levels[-1].read(tally)
        except (FileNotFoundError, NotADirectoryError):
            pass  # It was removed or replaced meanwhile.
        except PermissionError:
            tally.is_complete = False

    try:
        enter(top, None)
        while levels and not tally.is_enough:
            level = levels[-1]
            if len(levels) > _MAX_DEPTH:
                tally.add_unknown()
            elif level.unvisited:
                enter(level.unvisited.pop(), level.descriptor)
            else:
                levels.pop().close()
    finally:
        for level in reversed(levels):
            level.close()


def _add_deleted_files(tally: Tally, place: Place) -> None:
    try:
        directory = os.stat(place.directory)
    except OSError:
        return
    if os.geteuid() not in (0, directory.st_uid):
        tally.is_complete = False
        return

    for pid in _processes_that_have(place.target, directory):
        # The process may end at any moment.
        with contextlib.suppress(OSError):
            for link in _links_to_deleted_files(pid, f"{place.target}/"):
                with contextlib.suppress(OSError):
                    status = os.stat(link)
                    if status.st_nlink == 0:
                        tally.add(status)


def _links_to_deleted_files(pid: str, prefix: str) -> Iterator[str]:
    """Yield the links in /proc to the deleted files below a path that a process has open or has mapped."""
    for folder in (f"/proc/{pid}/fd", f"/proc/{pid}/map_files"):
        for name in os.listdir(folder):
            try:
                path = os.readlink(f"{folder}/{name}")
            except OSError:
                continue
            if path.startswith(prefix) and path.endswith(_DELETED):
                yield f"{folder}/{name}"


def _processes_that_have(target: str, directory: os.stat_result) -> Iterator[str]:
    """Yield the pids of the processes that have a directory at this path, and run as its owner."""
    for pids in _processes_by_root(time.monotonic() // _PROCESS_LIST_SEC):
        if not _has_at(pids, target, directory):
            continue
        for pid in pids:
            with contextlib.suppress(OSError):
                # The entries of a process that has shut out debuggers belong to root.
                if os.stat(f"/proc/{pid}/fd").st_uid in (directory.st_uid, 0):
                    yield pid


def _has_at(pids: Sequence[str], target: str, directory: os.stat_result) -> bool:
    """Tell whether processes with one root have a directory at this path. The first that lives decides."""
    for pid in pids:
        root = f"/proc/{pid}/root"
        try:
            return os.path.samestat(os.stat(root + target), directory)
        except OSError:
            if os.path.exists(root):
                return False
    return False


@functools.lru_cache(maxsize=1)
def _processes_by_root(moment: float) -> list[list[str]]:
    """Group the host's processes by sandbox. All the places that are measured at one `moment` share the result."""
    pids_by_root: dict[tuple[int, int], list[str]] = {}
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            root = os.stat(f"/proc/{pid}/root")
            pids_by_root.setdefault((root.st_dev, root.st_ino), []).append(pid)
    return list(pids_by_root.values())


def _serve(path: str, idle_sec: float) -> None:
    """Answer each connection's line of JSON with a number of bytes, until stdin ends or none has come for a while."""
    # The kernel then removes the children that have ended.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    os.umask(0)
    with socket.create_server(path, family=socket.AF_UNIX) as listener:
        print("listening", flush=True)
        while True:
            ready, _, _ = select.select([listener, sys.stdin], [], [], idle_sec)
            if sys.stdin in ready:
                return
            if not ready:
                break
            connection, _ = listener.accept()
            with connection:
                # Each request gets a process, so that a place with many files holds up no other.
                if os.fork() == 0:
                    listener.close()
                    _answer(connection)
                    return
    # The socket's file stays, since by now it may be a successor's.
    # When this process ends, so does the container with the measurements that still run in it.
    with contextlib.suppress(ChildProcessError):
        os.wait()


def _answer(connection: socket.socket) -> None:
    request = json.loads(connection.makefile("rb").readline())
    places = [Place(*place) for place in request["places"]]
    tally = measure(places, request["stop_at"])
    connection.sendall(b"%d\n" % tally.total_bytes)


if __name__ == "__main__":
    _serve(sys.argv[1], float(sys.argv[2]))
