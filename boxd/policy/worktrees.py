"""Finds the git directory of a linked worktree or of a submodule, without which a mount of one is no repository.

Such a checkout has a file `.git` that names its git directory. A server may have written that file, so it is believed
only if the git directory names the checkout in return, in a file that the server cannot write. No link is followed.

The functions here block.
"""

import os
import posixpath
import re
import stat
from collections.abc import Sequence
from dataclasses import dataclass

from boxd.errors import BoxdError
from boxd.policy.paths import PathPolicy, check_target, is_within, normalize, opened_path, resolve
from boxd.policy.plan import Mount

_FIELD = "box.mounts"
_MAX_FILE_BYTES = 256 * 1024
# A server can write these files, so neither pattern may take quadratic time over a long run of spaces.
_GIT_FILE = re.compile(r"gitdir: (?P<path>[^\0\r\n]++)\s*+")
# The line of a submodule's config that names its checkout.
_WORKTREE_SETTING = re.compile(r'^[ \t]*worktree[ \t]*=[ \t]*+"?(?P<path>[^"\r\n]*[^"\s])', re.MULTILINE)


@dataclass(frozen=True)
class _GitDirectory:
    """The directory that holds a checkout's history: where the host has it, and where git looks for it in a sandbox."""

    source: str
    target: str


def mounts_for_git(mounts: Sequence[Mount], paths: PathPolicy) -> list[Mount]:
    """Return a mount for the git directory of each mounted checkout that has it elsewhere, if the policy admits that.

    It is writable if the checkout is, just as the `.git` inside an ordinary checkout would be.
    """
    added: list[Mount] = []
    # Where two checkouts share a git directory, the writable one decides.
    for checkout in sorted(mounts, key=lambda mount: not mount.writable):
        found = _find(checkout.source.resolved, checkout.target, mounts)
        if found is None or _overlaps(found, [*mounts, *added]):
            continue
        try:
            source = paths.check(found.source, _FIELD, writable=checkout.writable)
            target = check_target(found.target, _FIELD)
        except BoxdError:
            # The server starts without it, and is warned with the way to allow it.
            continue

        # A process runs as the owner of its mounts, so they must have the same one.
        if source.resolved == found.source and source.uid == checkout.source.uid:
            added.append(Mount(source, target, checkout.writable))
    return added


def missing_git_directory(checkout: str, mounts: Sequence[Mount]) -> str | None:
    """Return the git directory that a server needs beside a host directory, unless these mounts give it already."""
    resolved = resolve(checkout)
    found = _find(resolved, resolved, mounts)
    if found is None or any(is_within(found.source, mount.source.resolved) for mount in mounts):
        return None
    return found.source


def _find(checkout: str, checkout_target: str, mounts: Sequence[Mount]) -> _GitDirectory | None:
    git_file = _GIT_FILE.fullmatch(_read(f"{checkout}/.git"))
    if not git_file:
        return None
    source = _join(checkout, git_file["path"])
    target = _join(checkout_target, git_file["path"])

    writable = [mount.source.resolved for mount in mounts if mount.writable]
    if any(is_within(source, directory) for directory in (checkout, *writable)):
        return None

    # A linked worktree has a directory of its own in the repository's, which it needs whole.
    if _is_worktree_entry(source, checkout):
        source = _join(source, "../..")
        target = _join(target, "../..")
    elif not _is_submodule_directory(source, checkout):
        return None

    is_a_repository = _read(f"{source}/HEAD") and os.path.isdir(f"{source}/objects")
    return _GitDirectory(source, target) if is_a_repository else None


def _is_worktree_entry(directory: str, checkout: str) -> bool:
    back_link = _read(f"{directory}/gitdir").rstrip("\r\n")
    is_among_worktrees = posixpath.basename(posixpath.dirname(directory)) == "worktrees"
    return is_among_worktrees and _join(directory, back_link) == f"{checkout}/.git"


def _is_submodule_directory(directory: str, checkout: str) -> bool:
    setting = _WORKTREE_SETTING.search(_read(f"{directory}/config"))
    return setting is not None and _join(directory, setting["path"]) == checkout


def _overlaps(found: _GitDirectory, mounts: Sequence[Mount]) -> bool:
    """Tell whether it lies in a mount or holds one. What the user has said of that mount then stands as it is."""
    for mount in mounts:
        if is_within(found.source, mount.source.resolved) or is_within(mount.source.resolved, found.source):
            return True
        if is_within(found.target, mount.target) or is_within(mount.target, found.target):
            return True
    return False


def _read(path: str) -> str:
    """Return the start of a plain file. The result is empty if there is none, or if a link leads to it."""
    try:
        # O_PATH does not open the file itself, which could be a pipe or a device.
        descriptor = os.open(path, os.O_PATH)
    except OSError:
        return ""
    try:
        if opened_path(descriptor) != path or not stat.S_ISREG(os.fstat(descriptor).st_mode):
            return ""
        with open(f"/proc/self/fd/{descriptor}", "rb") as file:
            return os.fsdecode(file.read(_MAX_FILE_BYTES))
    except OSError:
        return ""
    finally:
        os.close(descriptor)


def _join(directory: str, path: str) -> str:
    return normalize(posixpath.join(directory, path))
