"""Copies of trees, made of hard links, for sandboxes to mount. Removing the original takes nothing from a process."""

import contextlib
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from boxd.backends.local import files

_KEEP_UNUSED_SEC = 600


@dataclass(frozen=True)
class LocalTree:
    """A tree whose layers have been found on the daemon's disk."""

    target: str
    layers: tuple[Path, ...]
    # One for each layer. It changes whenever the layer does.
    versions: tuple[int, ...]


@dataclass
class _CachedCopy:
    """What is known about the copy of one tree."""

    # The versions of the layers that it was made from, or None until it has been made.
    versions: tuple[int, ...] | None = None
    used_at: float = 0
    readers: set[int] = field(default_factory=set)


class TreeCache:
    """The copies of some trees, each kept while it has readers and for a while after.

    `path_of` says where the copy of a tree belongs, and `mode` is that of its directory. `on_readers` is told whenever
    the readers of a copy change. The methods block, and may be called from any thread.
    """

    def __init__(
        self,
        path_of: Callable[[LocalTree], Path],
        mode: int = 0o755,
        on_readers: Callable[[Path, set[int]], None] = lambda path, readers: None,
    ) -> None:
        self.path_of = path_of
        self._mode = mode
        self._on_readers = on_readers
        self._copies: dict[Path, _CachedCopy] = {}
        self._lock = threading.Lock()

    def place(self, trees: Sequence[LocalTree]) -> None:
        """Make the copies of these trees, or bring them up to date."""
        with self._lock:
            for tree in trees:
                path = self.path_of(tree)
                copy = self._copies.setdefault(path, _CachedCopy())
                if copy.versions != tree.versions or not path.exists():
                    path.mkdir(mode=self._mode, exist_ok=True)
                    files.mirror(tree.layers, path)
                copy.versions = tree.versions
                copy.used_at = time.monotonic()
        self.drop_unused(_KEEP_UNUSED_SEC)

    def hold(self, reader: int, trees: Sequence[LocalTree]) -> None:
        """Keep the copies of these trees until `reader` is released. Any number may stand for a reader."""
        with self._lock:
            for tree in trees:
                path = self.path_of(tree)
                copy = self._copies.setdefault(path, _CachedCopy())
                copy.readers.add(reader)
                self._on_readers(path, copy.readers)

    def release(self, reader: int) -> None:
        """Stop keeping any copy for this reader."""
        with self._lock:
            for path, copy in self._copies.items():
                if reader in copy.readers:
                    copy.readers.remove(reader)
                    copy.used_at = time.monotonic()
                    # Someone may have deleted the copy from under the daemon.
                    with contextlib.suppress(FileNotFoundError):
                        self._on_readers(path, copy.readers)

    def drop_unused(self, seconds: float) -> None:
        """Remove the copies that have had no reader for that long."""
        with self._lock:
            for path, copy in list(self._copies.items()):
                if not copy.readers and time.monotonic() - copy.used_at >= seconds:
                    del self._copies[path]
                    files.remove(path)
