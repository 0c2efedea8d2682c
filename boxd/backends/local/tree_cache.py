"""Copies of trees, made of hard links, for sandboxes to mount. Removing the original takes nothing from a process."""

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from boxd.backends import Tree
from boxd.backends.local import files

_KEEP_UNUSED_SEC = 600


@dataclass
class _Copy:
    version: int | None = None
    used_at: float = 0
    readers: set[int] = field(default_factory=set)


class TreeCache:
    """Its methods block, and may be called from any thread. Writable trees are never copied."""

    def __init__(
        self,
        locate: Callable[[Tree], Path],
        mode: int = 0o755,
        on_readers: Callable[[Path, set[int]], None] = lambda path, readers: None,
    ) -> None:
        self.locate = locate
        self._mode = mode
        self._on_readers = on_readers
        self._copies: dict[Path, _Copy] = {}
        self._lock = threading.Lock()

    def place(self, trees: Sequence[Tree]) -> None:
        with self._lock:
            for tree in trees:
                if not tree.writable:
                    path = self.locate(tree)
                    copy = self._copies.setdefault(path, _Copy())
                    if copy.version != tree.version:
                        path.mkdir(mode=self._mode, exist_ok=True)
                        files.mirror(tree.layers, path)
                    copy.version, copy.used_at = tree.version, time.monotonic()
        self.drop_unused(_KEEP_UNUSED_SEC)

    def hold(self, reader: int, trees: Sequence[Tree]) -> None:
        """Keep the trees' copies until `reader` is released."""
        with self._lock:
            for path in (self.locate(tree) for tree in trees if not tree.writable):
                copy = self._copies.setdefault(path, _Copy())
                copy.readers.add(reader)
                self._on_readers(path, copy.readers)

    def release(self, reader: int) -> None:
        with self._lock:
            for path, copy in self._copies.items():
                if reader in copy.readers:
                    copy.readers.remove(reader)
                    copy.used_at = time.monotonic()
                    self._on_readers(path, copy.readers)

    def drop_unused(self, seconds: float) -> None:
        with self._lock:
            for path, copy in list(self._copies.items()):
                if not copy.readers and time.monotonic() - copy.used_at >= seconds:
                    del self._copies[path]
                    files.remove(path)
