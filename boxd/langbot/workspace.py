"""The host directory that LangBot shares with its sandboxes: making it, and measuring it."""

import contextlib
import os
import re
import shlex
import stat
from collections import Counter, defaultdict
from pathlib import PurePosixPath
from typing import Any

from boxd.backends.local.files import MAX_DEPTH
from boxd.errors import MountNotAllowedError, OutsideRootsError
from boxd.policy.paths import PathPolicy, opened_path, resolve

_FIELD = "host_path"
_PARTS = {".mcp": "mcp", "inbox": "inbox", "outbox": "outbox"}
_MAX_ENTRIES = 500_000


def make(paths: PathPolicy, workspace: str, *, writable: bool) -> str | None:
    """Make it if it is missing, for the owner of the nearest directory that exists, who is taken to be LangBot's user.

    Where the daemon cannot act as that user, this gives that directory instead. It blocks.
    """
    resolved = PurePosixPath(resolve(workspace))
    host_root = re.sub(r"(/default)?/tenants/ws-[0-9a-f]{24}$", "", str(resolved))
    try:
        paths.admit(workspace, str(resolved), _FIELD, writable)
    except OutsideRootsError as error:
        raise OutsideRootsError(error.message, host_root) from None
    nearest = next(path for path in (resolved, *resolved.parents) if os.path.lexists(path))
    if nearest == resolved:
        return None
    try:
        if _make_below(nearest, resolved.relative_to(nearest).parts):
            return None
        if paths.under_a_root(str(nearest)):
            return str(nearest)
        reason = f"{nearest} is another user's, and is outside allowed_mount_roots"
    except OSError as error:
        reason = str(error.strerror)
    raise MountNotAllowedError(
        f"{_FIELD}: cannot make {workspace}: {reason}.",
        f"Run `mkdir -p {shlex.quote(host_root)}` as LangBot's user. The daemon's user must be able to reach it.",
    )


def _make_below(nearest: PurePosixPath, names: tuple[str, ...]) -> bool:
    """By descriptors and through no link, since a sandbox may be able to write on the way."""
    with contextlib.ExitStack() as opened:

        def enter(name: str, flags: int, parent: int | None) -> int:
            descriptor = os.open(name, flags | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
            opened.callback(os.close, descriptor)
            return descriptor

        directory = enter(str(nearest), os.O_PATH, None)
        owner = os.fstat(directory)
        if opened_path(directory) != str(nearest):
            raise OSError(0, "its path changed meanwhile")
        if os.geteuid() not in (0, owner.st_uid):
            return False
        for name in names:
            try:
                os.mkdir(name, dir_fd=directory)
            except FileExistsError:
                directory = enter(name, os.O_PATH, directory)
                continue
            directory = enter(name, os.O_RDONLY, directory)
            if os.geteuid() == 0:
                os.fchown(directory, owner.st_uid, owner.st_gid)
    return True


def measure(paths: PathPolicy, workspace: str) -> list[dict[str, Any]]:
    """The entries of LangBot's storage page. What cannot be read, or is past the bounds, counts as an error."""
    totals, seen = defaultdict[str, Counter[str]](Counter), 0
    whole = totals["workspace"]
    with paths.check(workspace, _FIELD).open_directory() as root:
        for path, folders, names, parent in os.fwalk(onerror=lambda _: whole.update(error_count=1), dir_fd=root):
            found, steps = Counter[str](), path.split("/")
            if len(steps) > MAX_DEPTH or (seen := seen + len(names) + len(folders)) > _MAX_ENTRIES:
                found["error_count"] += 1
                folders.clear()
                names.clear()
            for name in names:
                try:
                    facts = os.lstat(name, dir_fd=parent)
                except OSError:
                    found["error_count"] += 1
                else:
                    found.update(file_count=1, size_bytes=facts.st_size * stat.S_ISREG(facts.st_mode))
            whole.update(found)
            if steps[1:] and steps[1] in _PARTS:
                totals[_PARTS[steps[1]]].update(found)

    def entry(key: str, path: str, **more: str) -> dict[str, Any]:
        numbers = {name: totals.get(key, Counter())[name] for name in ("size_bytes", "file_count", "error_count")}
        return {"key": key, "path": path, "exists": key in totals, "scope": "runtime_host", **numbers, **more}

    parts = (entry(key, f"{workspace}/{name}", kind="detail", parent_key="workspace") for name, key in _PARTS.items())
    return [entry("workspace", workspace, kind="root"), *parts]
