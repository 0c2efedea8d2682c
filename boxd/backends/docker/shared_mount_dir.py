"""The host directory through which a running container is given files.

A container's mounts are fixed when it is made, so each session mounts one directory, read-only, and the daemon
fills it with hard links. In a shared session an access control list on each tree admits only the processes that use it.
It names their gids, since the processes of a server with a kept HOME have one uid.
"""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from boxd.backends import TREES
from boxd.backends.docker.container_config import BindMount, bind_mount
from boxd.backends.local import files
from boxd.backends.local.storage import LocalSessionFiles
from boxd.backends.local.tree_cache import LocalTree, TreeCache
from boxd.policy.paths import is_within
from boxd.policy.plan import User


@dataclass(frozen=True)
class FifoDirectory:
    """The directory that has the FIFOs of one process's stdio."""

    on_the_host: Path
    in_the_container: str


class SharedMountDir:
    """The directory that one container has at TREES. Its methods block, and may be called from any thread."""

    def __init__(self, directory: Path, *, private: bool) -> None:
        self.directory = directory
        self._private = private
        self._mode = 0o755 if private else 0o700
        self.cache = TreeCache(lambda tree: self._host_path(tree.target), self._mode, self._restrict)

    def lay_out(self, session_files: LocalSessionFiles) -> list[BindMount]:
        """Make the directory with its mount points, and return the mounts that the container needs."""
        self.directory.mkdir(mode=0o711)
        mounts = [bind_mount(self.directory, TREES, writable=False)]
        for tree in session_files.trees:
            if not is_within(tree.target, TREES):
                self._host_path(tree.target).mkdir(parents=True)
                mounts.append(bind_mount(self._host_path(tree.target), tree.target, writable=False))
        for writable in session_files.writable:
            self._host_path(writable.target).mkdir(parents=True)
            mounts.append(bind_mount(writable.source, writable.target, writable=True))
        return mounts

    def admit(self, user: User, trees: Sequence[LocalTree]) -> None:
        """Let the process that runs as this user read these trees, until it is dismissed."""
        self.cache.hold(user.gid, trees)

    def make_fifos(self, user: User, process_number: int) -> FifoDirectory:
        """Make the FIFOs for a process's stdio, in a directory that only that process can enter."""
        fifos = self._fifo_directory(process_number)
        fifos.on_the_host.mkdir(mode=self._mode)
        for name in ("stdin", "stdout", "stderr"):
            os.mkfifo(fifos.on_the_host / name)
            os.chmod(fifos.on_the_host / name, 0o666)
        self._restrict(fifos.on_the_host, {user.gid})
        return fifos

    def dismiss(self, user: User, process_number: int) -> None:
        """Remove the FIFOs of a process that has ended, and take its trees from its user."""
        files.remove(self._fifo_directory(process_number).on_the_host)
        self.cache.release(user.gid)

    def _fifo_directory(self, process_number: int) -> FifoDirectory:
        in_the_container = f"{TREES}/io-{process_number}"
        return FifoDirectory(self._host_path(in_the_container), in_the_container)

    def _host_path(self, target: str) -> Path:
        """Return where the host has a directory of the container. One outside TREES is named by a hash of its path."""
        if is_within(target, TREES):
            return self.directory / os.path.relpath(target, TREES)
        return self.directory / hashlib.sha256(os.fsencode(target)).hexdigest()[:16]

    def _restrict(self, directory: Path, gids: set[int]) -> None:
        """Admit only these gids to a directory. A private session has no neighbours to keep out."""
        if not self._private:
            files.admit_only(directory, gids=gids)
