"""Makes a session's workspace, which is the host directory that LangBot shares with its sandboxes."""

import contextlib
import os
import re
import shlex
from pathlib import PurePosixPath

from boxd.errors import MountNotAllowedError, OutsideRootsError
from boxd.policy.paths import PathPolicy, opened_path, resolve

# The key of a request that names the workspace.
WORKSPACE_FIELD = "host_path"

# What LangBot appends to its `host_root` setting to get the path of one workspace.
_WORKSPACE_SUFFIX = re.compile(r"(/default)?/tenants/ws-[0-9a-f]{24}$")
_ROOT_UID = 0


def make_workspace(paths: PathPolicy, workspace: str, *, writable: bool) -> str | None:
    """Check a workspace against the policy, and make it if it is missing. This blocks, so call it in a thread.

    It is made for the owner of its nearest ancestor that exists, who is taken to be LangBot's user. If the daemon
    cannot act as that user, this makes nothing and returns that ancestor. Otherwise it returns None.
    """
    resolved = PurePosixPath(resolve(workspace))
    # An error advises on the directory that holds all workspaces, so that one fix serves them all.
    host_root = _WORKSPACE_SUFFIX.sub("", str(resolved))
    try:
        paths.admit(workspace, str(resolved), WORKSPACE_FIELD, writable)
    except OutsideRootsError as error:
        raise OutsideRootsError(error.message, host_root) from None

    ancestor = next(path for path in (resolved, *resolved.parents) if os.path.lexists(path))
    if ancestor == resolved:
        return None

    try:
        was_made = _make_directories(ancestor, resolved.relative_to(ancestor).parts)
        if was_made:
            return None
        if paths.under_a_root(str(ancestor)):
            return str(ancestor)
        reason = f"{ancestor} is another user's, and is outside allowed_mount_roots"
    except OSError as error:
        reason = str(error.strerror)
    raise MountNotAllowedError(
        f"{WORKSPACE_FIELD}: cannot make {workspace}: {reason}.",
        f"Run `mkdir -p {shlex.quote(host_root)}` as LangBot's user. The daemon's user must be able to reach it.",
    )


def _make_directories(ancestor: PurePosixPath, names: tuple[str, ...]) -> bool:
    """Make nested directories for the owner of `ancestor`. Return False if the daemon cannot act as that user.

    A sandbox may be able to write somewhere on the way. So this goes by descriptors, and follows no link.
    """
    with contextlib.ExitStack() as descriptors:
        directory = _open_directory(descriptors, str(ancestor), os.O_PATH, parent=None)
        owner = os.fstat(directory)
        if opened_path(directory) != str(ancestor):
            raise OSError(0, "its path changed meanwhile")
        if os.geteuid() not in (_ROOT_UID, owner.st_uid):
            return False

        for name in names:
            try:
                os.mkdir(name, dir_fd=directory)
            except FileExistsError:
                directory = _open_directory(descriptors, name, os.O_PATH, parent=directory)
                continue
            directory = _open_directory(descriptors, name, os.O_RDONLY, parent=directory)
            if os.geteuid() == _ROOT_UID:
                os.fchown(directory, owner.st_uid, owner.st_gid)
    return True


def _open_directory(descriptors: contextlib.ExitStack, name: str, flags: int, *, parent: int | None) -> int:
    """Open a directory that is not a link. It is closed when `descriptors` is."""
    descriptor = os.open(name, flags | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
    descriptors.callback(os.close, descriptor)
    return descriptor
