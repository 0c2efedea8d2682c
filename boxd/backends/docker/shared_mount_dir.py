"""The host directory through which a running container is given files.

A container's mounts are fixed when it is made, so each session mounts one directory, read-only, and the daemon
fills it with hard links. In a shared session an access control list on each tree admits only the processes that use it.
It names their gids, since the processes of a server with a kept HOME have one uid.
"""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from boxd.backends import TREES, Tree
from boxd.backends.docker.container import bind
from boxd.backends.local import files
from boxd.backends.local.tree_cache import TreeCache
from boxd.policy.paths import within
from boxd.policy.plan import User


class SharedMountDir:
    """Its methods block, and may be called from any thread."""

    def __init__(self, directory: Path, *, private: bool) -> None:
        self._directory = directory
        self._private = private
        self.shelf = TreeCache(lambda tree: self._path(tree.target), 0o755 if private else 0o700, self._restrict)
        directory.mkdir(mode=0o711)

    def binds(self, trees: Sequence[Tree], user: User | None) -> list[dict[str, Any]]:
        """The mounts that the container needs for these trees."""
        binds = [bind(self._directory, TREES, writable=False)]
        for tree in trees:
            if tree.writable or not within(tree.target, TREES):
                self._path(tree.target).mkdir(parents=True)
                if tree.writable and self._private:
                    assert user
                    files.hand_over(tree.layers[0], user)
                source = tree.layers[0] if tree.writable else self._path(tree.target)
                binds.append(bind(source, tree.target, writable=tree.writable))
        return binds

    def admit(self, user: User, trees: Sequence[Tree]) -> None:
        self.shelf.hold(user.gid, trees)

    def make_fifos(self, user: User, start: int) -> tuple[Path, str]:
        """For a process's stdio. Gives their directory, outside and inside."""
        inside = f"{TREES}/io-{start}"
        fifos = self._path(inside)
        fifos.mkdir(mode=0o755 if self._private else 0o700)
        for name in ("stdin", "stdout", "stderr"):
            os.mkfifo(fifos / name)
            os.chmod(fifos / name, 0o666)
        self._restrict(fifos, {user.gid})
        return fifos, inside

    def dismiss(self, user: User, start: int) -> None:
        files.remove(self._path(f"{TREES}/io-{start}"))
        self.shelf.release(user.gid)

    def _path(self, target: str) -> Path:
        if within(target, TREES):
            return self._directory / os.path.relpath(target, TREES)
        return self._directory / hashlib.sha256(os.fsencode(target)).hexdigest()[:16]

    def _restrict(self, directory: Path, gids: set[int]) -> None:
        if not self._private:
            files.admit_only(directory, gids=gids)
