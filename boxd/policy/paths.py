"""Which host paths a sandbox may be given, and where they may appear in it."""

import os
import posixpath
import pwd
import stat
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePath

from boxd.errors import InvalidSpecError, MountNotAllowedError, OutsideRootsError

_SYSTEM = (
    *("/proc", "/sys", "/dev", "/run", "/etc", "/boot"),
    *("/var/lib/docker", "/var/lib/containerd", "/var/lib/containers", "/var/spool/cron"),
)
_MAX_LINKS = 40
_SHARED_SCRATCH = ("/tmp", "/var/tmp")
# Refused under these names wherever they are, and in each user's home also where a link leads.
_CREDENTIALS = (".ssh", ".gnupg", ".aws", ".azure", ".kube", ".docker", ".password-store", ".netrc", ".git-credentials")
_IN_HOMES = (
    *_CREDENTIALS,
    ".config/gcloud",
    ".config/gh",
    ".config/boxd",
    ".local/share/keyrings",
    ".npmrc",
    ".pypirc",
)
# A mount at or under these would replace what boxd runs in a sandbox to check the mounts.
_RESERVED_TARGETS = (
    *("/boxd", "/proc", "/sys", "/dev", "/run", "/bin", "/sbin", "/lib", "/lib64"),
    *("/usr/bin", "/usr/sbin", "/usr/lib", "/usr/lib64", "/usr/local/bin", "/usr/local/sbin", "/usr/local/lib"),
    *("/etc/passwd", "/etc/group", "/etc/hosts", "/etc/resolv.conf", "/etc/ld.so.preload", "/etc/ld.so.cache"),
)


def within(path: str, directory: str) -> bool:
    """Whether `path` is `directory` or lies under it. Both are absolute and normal."""
    return path == directory or path.startswith(directory.rstrip("/") + "/")


def normal(path: str) -> str:
    return posixpath.normpath("/" + path.lstrip("/"))


def resolve(path: str | PurePath) -> str:
    """With its links followed, as far as it exists."""
    try:
        return os.path.realpath(path)
    except OSError:  # What was a link a moment ago is none now.
        raise MountNotAllowedError(
            f"{path} changed while it was being checked.", "Stop whatever is replacing it, and connect again."
        ) from None


def directory_of(path: str) -> str:
    """The narrowest mount root that admits `path`."""
    resolved = resolve(path)
    return posixpath.dirname(resolved) if os.path.isfile(resolved) else resolved


def opened_path(descriptor: int) -> str:
    """Where the kernel says an open file is, whatever links led to it."""
    return os.readlink(f"/proc/self/fd/{descriptor}")


@dataclass(frozen=True)
class HostPath:
    """A path that passed the policy, and the very file that it named at that moment."""

    written: str
    resolved: str
    device: int
    inode: int
    uid: int
    gid: int
    is_directory: bool

    def changed(self) -> MountNotAllowedError:
        return MountNotAllowedError(
            f"{self.written} was replaced after boxd checked it, so the server was not started.",
            "Find what moves or relinks that path, then connect again.",
        )

    @contextmanager
    def open_directory(self) -> Iterator[int]:
        """A descriptor of the directory that was checked, and of no other."""
        try:
            descriptor = os.open(self.resolved, os.O_PATH | os.O_DIRECTORY)
        except OSError:
            raise self.changed() from None
        try:
            found = os.fstat(descriptor)
            if (opened_path(descriptor), found.st_dev, found.st_ino) != (self.resolved, self.device, self.inode):
                raise self.changed()
            yield descriptor
        finally:
            os.close(descriptor)


class PathPolicy:
    """The mount roots and the protected paths, with their links resolved as they stand now."""

    def __init__(self, roots: Sequence[str], own_files: Iterable[Path]) -> None:
        reachable = [resolve(root) for root in roots]
        self.roots = [found for root in roots if (found := _resolve_root(root, reachable))]
        people = [user.pw_dir for user in pwd.getpwall() if user.pw_uid == 0 or 1000 <= user.pw_uid < 60000]
        homes = {os.path.expanduser("~"), *people}
        protected = [*_SYSTEM, *map(str, own_files), *(f"{home}/{name}" for home in homes for name in _IN_HOMES)]
        self._protected = [*map(normal, protected), *map(resolve, protected)]
        self._own_code = [resolve(path) for path in (Path(__file__).parents[1], sys.prefix, sys.base_prefix)]

    def under_a_root(self, resolved: str) -> bool:
        return any(within(resolved, root) for root in self.roots)

    def protection(self, resolved: str, *, writable: bool = False) -> str | None:
        """Why no root can admit this path, or None."""
        for path in self._protected + (self._own_code if writable else []):
            if within(resolved, path):
                return f"{path} is protected"
            if within(path, resolved):
                return f"it contains {path}, which is protected"
        if any(within(path, resolved) for path in _SHARED_SCRATCH):
            return "every program on the host keeps files there"
        return next((f"{part} holds credentials" for part in resolved.split("/") if part in _CREDENTIALS), None)

    def check(self, path: str, field: str, *, writable: bool = False) -> HostPath:
        try:
            descriptor = os.open(path, os.O_PATH)
        except OSError as error:
            self.admit(path, resolve(path), field, writable)
            hint = "Create it, or correct the path. The daemon's user must be able to reach it."
            hint += " The system's service is given a new mount root by `sudo systemctl reload boxd`."
            if ":/" in path:
                hint = 'To mount a path somewhere else, write {"source": ..., "target": ...} in a spec (--spec).'
            raise InvalidSpecError(f"{field}: cannot open {path}: {error.strerror}.", hint) from None
        try:
            # Both answers come from the one open file, so no swap can come between them.
            resolved, found = opened_path(descriptor), os.fstat(descriptor)
        finally:
            os.close(descriptor)
        self.admit(path, resolved, field, writable)
        is_directory = stat.S_ISDIR(found.st_mode)
        if not is_directory and not stat.S_ISREG(found.st_mode):
            raise MountNotAllowedError(
                f"{field}: {path} is a socket, a pipe or a device.", "Only directories and plain files can be mounted."
            )
        return HostPath(normal(path), resolved, found.st_dev, found.st_ino, found.st_uid, found.st_gid, is_directory)

    def admit(self, path: str, resolved: str, field: str, writable: bool) -> None:
        """Like `check`, by name alone."""
        shown = path if path == resolved else f"{path} (really {resolved})"
        if reason := self.protection(resolved, writable=writable):
            raise MountNotAllowedError(
                f"{field}: {shown} is never given to a server{' to write' if writable else ''}: {reason}.",
                "Name a narrower directory, or copy what the server needs into one of its own.",
            )
        if not self.under_a_root(resolved):
            roots = ", ".join(self.roots) or "none are set"
            raise OutsideRootsError(
                f"{field}: {shown} is outside allowed_mount_roots ({roots}).", directory_of(resolved)
            )


def _resolve_root(root: str, reachable: Sequence[str]) -> str | None:
    """None for a root that is reached through a link inside a root, where a server could have put it."""
    resolved, pending, links = "/", root.split("/"), 0
    while pending:
        step = normal(f"{resolved}/{pending.pop(0)}")
        try:
            link = os.readlink(step)
        except OSError:
            resolved = step
            continue
        if (links := links + 1) > _MAX_LINKS or any(within(resolved, other) for other in reachable):
            return None
        resolved, pending = "/" if link.startswith("/") else resolved, link.split("/") + pending
    return resolved


def check_target(target: str, field: str) -> str:
    target = normal(target)
    if target == "/tmp" or any(within(target, path) or within(path, target) for path in _RESERVED_TARGETS):
        raise MountNotAllowedError(
            f"{field}: a mount at {target} would hide part of the sandbox's own system.",
            'Mount it somewhere else, with {"source": ..., "target": "/data"} in box.mounts.',
        )
    return target
