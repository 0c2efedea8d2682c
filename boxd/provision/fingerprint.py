"""Tells whether the files that a process starts from have changed, without reading or copying them."""

import contextlib
import os
import stat
import time
from pathlib import Path

from boxd.backends.local.files import MAX_DEPTH
from boxd.errors import BoxdError
from boxd.policy.plan import Plan
from boxd.provision.staging import CACHES, LEFT_OUT, MAX_ENTRIES, SETTLED_NS


class _UnknownError(Exception):
    pass


def fingerprint(plan: Plan) -> int | None:
    """Of its source and its writable mounts. None if it cannot be told. This blocks.

    It holds for this daemon's life.
    """
    digest = 0
    try:
        if plan.project and not plan.project.live:
            with plan.project.source.open_directory() as root:
                digest += _tree(root, is_staged=True)
        for source in (mount.source for mount in plan.session.mounts if mount.writable):
            if source.is_directory:
                with source.open_directory() as root:
                    digest += _tree(root, is_staged=False)
            else:
                digest += _entry(source.resolved, os.lstat(source.resolved))
    except (OSError, BoxdError, _UnknownError):
        return None
    return digest


def home_fingerprint(kept_home: Path | None) -> int | None:
    """The same for a kept HOME, which need not exist yet."""
    if kept_home is None or not kept_home.exists():
        return 0
    with contextlib.suppress(OSError, _UnknownError), contextlib.ExitStack() as opened:
        root = os.open(kept_home, os.O_PATH)
        opened.callback(os.close, root)
        return _tree(root, is_staged=False)
    return None


def _tree(root: int, *, is_staged: bool) -> int:
    def give_up(error: OSError) -> None:
        raise error

    digest, entries, left_out = 0, 0, LEFT_OUT if is_staged else CACHES
    for path, folders, names, parent in os.fwalk(onerror=give_up, dir_fd=root):
        if is_staged and path != "." and "pyvenv.cfg" in names:
            folders.clear()
            continue
        folders[:] = [name for name in folders if name not in left_out]
        if (entries := entries + len(folders) + len(names)) > MAX_ENTRIES or path.count("/") > MAX_DEPTH:
            raise _UnknownError
        digest += sum(_entry(f"{path}/{name}", os.lstat(name, dir_fd=parent)) for name in {*folders, *names} - left_out)
    return digest


def _entry(path: str, found: os.stat_result) -> int:
    if stat.S_ISDIR(found.st_mode):  # Its own times move with the caches in it.
        return hash(path)
    if 0 <= time.time_ns() - found.st_ctime_ns < SETTLED_NS:
        raise _UnknownError
    return hash((path, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns))
