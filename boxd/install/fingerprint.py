"""Tells whether a project has changed, without reading or copying its files."""

import os
import stat
import time

from boxd.errors import BoxdError
from boxd.install.staging import LEFT_OUT, MAX_ENTRIES, SETTLED_NS
from boxd.policy.plan import Project
from boxd.sandbox.files import MAX_DEPTH


def fingerprint(project: Project | None) -> int | None:
    """It covers what staging would copy, and holds for this daemon's life. None if it cannot be told. This blocks."""
    if project is None:
        return 0
    digest, entries, unsettled = 0, 0, time.time_ns() - SETTLED_NS
    try:
        with project.source.open_directory() as root:
            for path, folders, names, parent in os.fwalk(dir_fd=root):
                if path != "." and "pyvenv.cfg" in names:
                    folders.clear()
                    continue
                folders[:] = [name for name in folders if name not in LEFT_OUT]
                if (entries := entries + len(folders) + len(names)) > MAX_ENTRIES or path.count("/") > MAX_DEPTH:
                    return None
                for name in {*folders, *names} - LEFT_OUT:
                    found = os.lstat(name, dir_fd=parent)
                    if stat.S_ISDIR(found.st_mode):  # Its own times move with the caches in it.
                        digest += hash((path, name))
                    elif unsettled < found.st_ctime_ns <= time.time_ns():
                        return None
                    else:
                        digest += hash((path, name, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns))
    except (OSError, BoxdError):
        return None
    return digest
