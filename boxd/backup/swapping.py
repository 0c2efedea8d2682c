"""Puts an unpacked backup in the place of a home's state, in such a way that a crash never leaves a mixture in use.

    state/restore-draft   where a backup is unpacked. It means nothing to a daemon
    state/restore-ready   the same directory, once the user has agreed
    state/replaced-TIME   the database, the HOMEs and the bundles that a restore has replaced

From the rename to `restore-ready` on, the restore is decided. A daemon finishes it before it opens the database.
"""

import contextlib
import fcntl
import os
import time
from collections.abc import Iterator
from pathlib import Path

from boxd.backends.local import files
from boxd.backup import layout
from boxd.backup.database_copy import drop_revoked_tokens, update_logins
from boxd.errors import ConflictError
from boxd.files import sync_tree
from boxd.model.bundle import BUNDLES
from boxd.store.database import DATABASE_NAME, SIDE_FILE_SUFFIXES, sync_directory
from boxd.store.removals import MARKERS_NAME

_DRAFT = "restore-draft"
_READY = "restore-ready"
_REPLACED = "replaced"
# For each part of a backup, all that it takes the place of.
_PARTS = {
    layout.HOMES: [layout.HOMES],
    BUNDLES: [BUNDLES],
    DATABASE_NAME: [DATABASE_NAME, *(DATABASE_NAME + suffix for suffix in SIDE_FILE_SUFFIXES), MARKERS_NAME],
}


@contextlib.contextmanager
def draft_directory(state: Path) -> Iterator[Path]:
    """Give the empty directory to unpack a backup in. It is deleted afterwards, unless `decide` has taken it."""
    state.mkdir(mode=0o700, parents=True, exist_ok=True)
    with (state / "restore.lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConflictError("Another restore is under way.", "Wait until it has ended.") from None
        if is_decided(state):
            raise ConflictError("An earlier restore is not finished.", "Start the daemon again, which finishes it.")

        draft = state / _DRAFT
        files.make_empty_directory(draft)
        try:
            yield draft
        finally:
            files.remove(draft)


def decide(draft: Path) -> None:
    """Have the next holder of the home's lock put an unpacked backup in place."""
    sync_tree(draft)
    draft.rename(draft.with_name(_READY))
    sync_directory(draft.parent)


def withdraw(state: Path) -> None:
    """Undo `decide`, for a daemon that has refused to take the restore up."""
    (state / _READY).rename(state / _DRAFT)


def is_decided(state: Path) -> bool:
    return (state / _READY).exists()


def finish_restore(state: Path) -> bool:
    """Put a restore that is decided in place, and tell whether there was one. The caller has the home's lock.

    If this is interrupted, calling it again carries on.
    """
    ready = state / _READY
    if not ready.exists():
        return False

    replaced = ready / _REPLACED
    if (ready / DATABASE_NAME).exists():
        # A token may have been revoked since the backup was unpacked.
        drop_revoked_tokens(ready / DATABASE_NAME, state)
        update_logins(ready / DATABASE_NAME, state)
    for part, old_names in _PARTS.items():
        if not (ready / part).exists():
            continue
        for name in old_names:
            if os.path.lexists(state / name):
                replaced.mkdir(mode=0o700, exist_ok=True)
                (state / name).rename(replaced / name)
        (ready / part).rename(state / part)

    if replaced.exists():
        replaced.rename(_new_place_for_replaced(state))
    sync_directory(state)
    files.remove(ready)
    return True


def replaced_directories(state: Path) -> set[Path]:
    """The directories in which earlier restores have kept what they replaced."""
    return set(state.glob(f"{_REPLACED}-*"))


def _new_place_for_replaced(state: Path) -> Path:
    place = state / f"{_REPLACED}-{time.strftime('%Y%m%d-%H%M%S')}"
    while place.exists():
        place = place.with_name(f"{place.name}+")
    return place
