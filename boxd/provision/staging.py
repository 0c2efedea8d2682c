"""Copies a project out of a directory that others may be changing.

Every step goes through a directory descriptor and follows no link, so nothing outside the project is ever read.
"""

import asyncio
import errno
import hashlib
import os
import shlex
import stat
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from boxd.backends.local import files
from boxd.diagnostics import AddMount, BoxKey, SetOption
from boxd.errors import DiskFullError, StageFailedError, is_disk_full
from boxd.model.config import MEGABYTE
from boxd.policy.paths import HostPath
from boxd.tasks import in_thread

CACHES = frozenset(("__pycache__", ".cache", ".tox", ".nox", ".mypy_cache", ".pytest_cache", ".ruff_cache"))
LEFT_OUT = frozenset((".git", ".hg", ".svn", ".venv", "node_modules", *CACHES))
MAX_ENTRIES = 200_000
_CHANGED_MEANWHILE = (errno.ENOENT, errno.ELOOP, errno.ENOTDIR, errno.EINVAL)
# A file changed this recently could change again without its timestamps moving.
SETTLED_NS = 100_000_000

# What a copied file was, by name; for a directory, the index of what is in it.
Index = dict[str, "tuple[int, ...] | Index"]


class Copy:
    """One pass over a project, bringing `destination` up to date with it."""

    def __init__(
        self,
        project: HostPath,
        max_mb: int,
        *,
        for_installer: bool = False,
        whole: bool = False,
        without: Sequence[HostPath] = (),
    ) -> None:
        self._project = project
        self._max_mb = max_mb
        self._for_installer = for_installer
        self._whole = whole
        self._without = {(path.device, path.inode) for path in without}
        self.bytes = self._entries = 0
        self._cancelled = threading.Event()
        self.changed = False

    async def into(self, destination: Path, index: Index) -> None:
        """`index` says what is there already, and is kept true even if this fails."""
        work = asyncio.ensure_future(in_thread(self._run, destination, index))
        try:
            await asyncio.shield(work)
        finally:
            self._cancelled.set()
            await asyncio.wait([work])

    def _run(self, destination: Path, index: Index) -> None:
        with self._project.open_directory() as root:
            self._entry(root, ".", str(destination), index, "")

    def _entry(self, parent: int, name: str, destination: str, index: Index, shown: str) -> None:
        """Copy the directory `name`, or the project itself."""
        if shown.count("/") > files.MAX_DEPTH:
            raise self._too_large(f"is nested deeper than {files.MAX_DEPTH} directories")
        try:
            directory = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
        except OSError as error:
            self._unreadable(error, shown)
            return
        try:
            names = {name for name in os.listdir(directory) if self._whole or not self._left_out(name)}
            if shown and "pyvenv.cfg" in names and not self._whole:  # A virtual environment, under any name.
                names.clear()
            for gone in index.keys() - names:
                self._forget(destination, index, gone)
            for child in names:
                if self._cancelled.is_set():
                    return
                try:
                    self._child(directory, child, destination, index, f"{shown}/{child}")
                except OSError as error:
                    self._unreadable(error, f"{shown}/{child}")
                    self._forget(destination, index, child)
        finally:
            os.close(directory)

    def _child(self, parent: int, name: str, destination: str, index: Index, shown: str) -> None:
        found, path, known = os.lstat(name, dir_fd=parent), f"{destination}/{name}", index.get(name)
        if (found.st_dev, found.st_ino) in self._without:
            return
        self._count(found)
        if self._for_installer and os.path.lexists(path):
            # A manifest, or its directory: the installer gets the very bytes that were hashed.
            if stat.S_ISDIR(found.st_mode) and os.path.isdir(path):
                self._entry(parent, name, path, {}, shown)
        elif stat.S_ISDIR(found.st_mode):
            if not isinstance(known, dict):
                self._forget(destination, index, name)
                os.mkdir(path)
                known = index[name] = {}
                self.changed = True
            self._entry(parent, name, path, known, shown)
        elif known != (signature := (found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns)):
            # Always a new file: sessions hold hard links to the old one.
            self._forget(destination, index, name)
            index[name] = ()
            settled = time.time_ns() - found.st_ctime_ns > SETTLED_NS
            self.changed = True
            if stat.S_ISLNK(found.st_mode):
                os.symlink(os.readlink(name, dir_fd=parent), path)
            elif stat.S_ISREG(found.st_mode):
                _copy_file(parent, name, path, found.st_size)
            if settled:
                index[name] = signature

    def _left_out(self, name: str) -> bool:
        return name in LEFT_OUT or (self._for_installer and (name in (".env", ".envrc") or name.startswith(".env.")))

    def _forget(self, destination: str, index: Index, name: str) -> None:
        if index.pop(name, None) is not None:
            files.remove(f"{destination}/{name}")
            self.changed = True

    def _count(self, found: os.stat_result) -> None:
        self._entries += 1
        self.bytes += found.st_size if stat.S_ISREG(found.st_mode) else 0
        if self._entries > MAX_ENTRIES:
            raise self._too_large(f"has more than {MAX_ENTRIES} files")
        if self.bytes > self._max_mb * MEGABYTE:
            raise self._too_large(f"is larger than limits.max_project_mb ({self._max_mb} MB)")

    def _too_large(self, what: str) -> StageFailedError:
        return StageFailedError(
            f"The project {self._project.written} {what}.",
            fixes=[
                SetOption(BoxKey.HOST_PATH, purpose="To make the project the code alone"),
                AddMount(None, purpose="To give the server its data"),
            ],
        )

    def _unreadable(self, error: OSError, shown: str) -> None:
        if error.errno in _CHANGED_MEANWHILE:
            return
        if is_disk_full(error):
            raise DiskFullError("stage") from None
        hint = "Check the disk that holds boxd's state, and the project's."
        if isinstance(error, PermissionError):
            command = f"setfacl -R -m u:{os.geteuid()}:rX {shlex.quote(self._project.resolved)}"
            hint = f"Let the daemon's user read the project: `{command}`."
        raise StageFailedError(f"Cannot stage {self._project.written}{shown}: {error.strerror}.", hint) from None


def _copy_file(parent: int, name: str, destination: str, size: int) -> None:
    with open(os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=parent), "rb", 0) as source:
        found = os.fstat(source.fileno())
        if not stat.S_ISREG(found.st_mode):
            return
        with open(destination, "xb", 0) as copy:
            # No more than was counted against the limit, even if the file is growing.
            while size and (sent := os.sendfile(copy.fileno(), source.fileno(), None, size)):
                size -= sent
            os.fchmod(copy.fileno(), 0o755 if found.st_mode & 0o111 else 0o644)
            os.utime(copy.fileno(), ns=(found.st_atime_ns, found.st_mtime_ns))


@dataclass
class Stage:
    """The daemon's copy of one project. Hold `lock` to change it or to read it."""

    directory: Path
    version: int = 0
    size: int = 0
    used_at: float = 0
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    _index: Index = field(default_factory=dict)

    async def refresh(self, project: HostPath, max_mb: int) -> None:
        copy = Copy(project, max_mb)
        async with self.lock:
            self.directory.mkdir(exist_ok=True)
            try:
                await copy.into(self.directory, self._index)
            finally:
                self.version += copy.changed
                self.size, self.used_at = copy.bytes, time.monotonic()

    def links(self, targets: Mapping[str, str]) -> Path:
        """A layer for over the copy, with a link at each of these relative paths. None may lie inside another."""
        layer = self.directory.with_suffix(".links") / hashlib.sha256(ascii(targets).encode()).hexdigest()[:16]
        for place, target in targets.items():
            (layer / place).parent.mkdir(parents=True, exist_ok=True)
            if not (layer / place).is_symlink():
                (layer / place).symlink_to(target)
        return layer

    async def empty(self) -> None:
        async with self.lock:
            self._index.clear()
            self.version += 1
            self.size = 0
            for directory in (self.directory, self.directory.with_suffix(".links")):
                await in_thread(files.remove, directory)


class Stages:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._stages: dict[str, Stage] = {}
        files.remove(directory)
        directory.mkdir()

    def of(self, project: HostPath) -> Stage:
        name = hashlib.sha256(os.fsencode(project.resolved)).hexdigest()[:16]
        return self._stages.setdefault(project.resolved, Stage(self._directory / name))

    def all(self) -> list[Stage]:
        return list(self._stages.values())
