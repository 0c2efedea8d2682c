"""Checks which host paths a sandbox may be given, and where they may appear in it."""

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

# Whoever has one of these can take over the host.
_SYSTEM_PATHS = (
    *("/proc", "/sys", "/dev", "/run", "/etc", "/boot"),
    *("/var/lib/docker", "/var/lib/containerd", "/var/lib/containers", "/var/spool/cron"),
)
# A directory inside one of these may be given, but not all of it.
_SHARED_SCRATCH = ("/tmp", "/var/tmp")
# A path that has one of these names in it is refused, wherever it lies.
_CREDENTIALS = (".ssh", ".gnupg", ".aws", ".azure", ".kube", ".docker", ".password-store", ".netrc", ".git-credentials")
# These are refused in each person's home, and so is the place that a link of that name leads to.
_PROTECTED_IN_HOMES = (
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
# The accounts of people have these ids. The others are for services.
_PEOPLES_UIDS = range(1000, 60000)
# The kernel gives up on a path after as many links.
_MAX_LINKS = 40
# The kernel takes no longer path.
_MAX_PATH_BYTES = 4095
# Work on each directory above a path grows with the square of its depth.
_MAX_PATH_DEPTH = 128
_SHOWN_START_CHARS = 60


def is_within(path: str, directory: str) -> bool:
    """Return whether `path` is `directory` or lies under it. Both must be absolute and normal."""
    return path == directory or path.startswith(directory.rstrip("/") + "/")


def normalize(path: str) -> str:
    """Return the path with one leading slash, and without `.`, `..` or doubled slashes. No link is followed."""
    return posixpath.normpath("/" + path.lstrip("/"))


def is_oversized(path: str) -> bool:
    """Return whether a path is longer or deeper than boxd takes."""
    return len(os.fsencode(path)) > _MAX_PATH_BYTES or path.count("/") > _MAX_PATH_DEPTH


def check_size(path: str, field: str) -> None:
    """Raise if a path is longer or deeper than boxd takes. Call it before any other work on a path from a spec."""
    if is_oversized(path):
        raise InvalidSpecError(
            f"{field}: the path that begins with {path[:_SHOWN_START_CHARS]!r} is too long.",
            f"A path may have up to {_MAX_PATH_BYTES} bytes, and be up to {_MAX_PATH_DEPTH} directories deep.",
        )


def resolve(path: str | PurePath) -> str:
    """Return the path with its links followed, as far as it exists.

    Use this in place of `os.path.realpath` wherever a server may write, since that fails if a link goes away under it.
    """
    try:
        return os.path.realpath(path)
    except OSError:  # What was a link a moment ago is none now.
        raise MountNotAllowedError(
            f"{path} changed while it was being checked.", "Stop whatever is replacing it, and connect again."
        ) from None


def follow_trusted_links(path: str, untrusted: Sequence[str]) -> str | None:
    """Follow the links of an absolute path one at a time. Unlike `resolve`, this does not raise if one changes.

    The result is None for a loop, and if a link lies in one of the resolved directories `untrusted`, where a server
    could have put it.
    """
    resolved = "/"
    remaining_parts = path.split("/")
    links_followed = 0
    while remaining_parts:
        step = normalize(f"{resolved}/{remaining_parts.pop(0)}")
        try:
            link = os.readlink(step)
        except OSError:  # It is no link.
            resolved = step
            continue

        links_followed += 1
        if links_followed > _MAX_LINKS or any(is_within(resolved, directory) for directory in untrusted):
            return None
        if link.startswith("/"):
            resolved = "/"
        remaining_parts = link.split("/") + remaining_parts
    return resolved


def resolve_if_trusted(path: str, untrusted: Sequence[str]) -> str | None:
    """Return where an absolute path leads, unless that or a link on the way lies in an `untrusted` directory.

    Such a link could lead to another place that a server can write, like its kept HOME.
    """
    resolved = follow_trusted_links(path, untrusted)
    if resolved is None or any(is_within(resolved, directory) for directory in untrusted):
        return None
    return resolved


def follow_all_links(paths: Iterable[str]) -> list[str]:
    """Return where each absolute path leads now, even if a server is changing it. One that loops is left out."""
    resolved = [follow_trusted_links(path, untrusted=()) for path in paths]
    return [path for path in resolved if path is not None]


def directory_of(path: str) -> str:
    """Return the narrowest mount root that admits `path`."""
    resolved = resolve(path)
    return posixpath.dirname(resolved) if os.path.isfile(resolved) else resolved


def opened_path(descriptor: int) -> str:
    """Return where the kernel says an open file is, whatever links led to it."""
    return os.readlink(f"/proc/self/fd/{descriptor}")


@dataclass(frozen=True)
class HostPath:
    """A path that passed the policy, and the very file that it named at that moment."""

    # The path as the spec has it, and the same with its links followed.
    written: str
    resolved: str
    device: int
    inode: int
    uid: int
    gid: int
    is_directory: bool

    def changed(self) -> MountNotAllowedError:
        """Return the error to raise once the path no longer names that file."""
        return MountNotAllowedError(
            f"{self.written} was replaced after boxd checked it, so the server was not started.",
            "Find what moves or relinks that path, then connect again.",
        )

    @contextmanager
    def open_directory(self) -> Iterator[int]:
        """Yield a descriptor of the directory that was checked. Raises if another has taken its place."""
        try:
            descriptor = os.open(self.resolved, os.O_PATH | os.O_DIRECTORY)
        except OSError:
            raise self.changed() from None

        try:
            status = os.fstat(descriptor)
            is_same_file = status.st_dev == self.device and status.st_ino == self.inode
            if not is_same_file or opened_path(descriptor) != self.resolved:
                raise self.changed()
            yield descriptor
        finally:
            os.close(descriptor)


class PathPolicy:
    """The mount roots and the protected paths.

    Their links are followed when it is made, so make a new one for each decision. Making one blocks.
    """

    def __init__(self, roots: Sequence[str], own_files: Iterable[Path]) -> None:
        self.roots = _resolve_roots(roots)

        protected = [*_SYSTEM_PATHS, *map(str, own_files)]
        for home in _find_homes():
            protected += [f"{home}/{name}" for name in _PROTECTED_IN_HOMES]
        self._protected = [*map(normalize, protected), *map(resolve, protected)]

        # A server that could write boxd's code, or its Python, could run anything as the daemon.
        own_code = (Path(__file__).parents[1], sys.prefix, sys.base_prefix)
        self._write_protected = self._protected + [resolve(path) for path in own_code]

    def under_a_root(self, resolved: str) -> bool:
        return any(is_within(resolved, root) for root in self.roots)

    def protection(self, resolved: str, *, writable: bool = False) -> str | None:
        """Return why no mount root can admit this path, or None if one can."""
        protected = self._write_protected if writable else self._protected
        for path in protected:
            if is_within(resolved, path):
                return f"{path} is protected"
            if is_within(path, resolved):
                return f"it contains {path}, which is protected"

        if any(is_within(path, resolved) for path in _SHARED_SCRATCH):
            return "every program on the host keeps files there"
        for part in resolved.split("/"):
            if part in _CREDENTIALS:
                return f"{part} holds credentials"
        return None

    def check(self, path: str, field: str, *, writable: bool = False) -> HostPath:
        """Return the file that `path` names now, if a server may be given it. An error names the spec's `field`."""
        check_size(path, field)
        try:
            descriptor = os.open(path, os.O_PATH)
        except OSError as error:
            # A refusal comes first, so that the error does not tell whether a forbidden path exists.
            self.admit(path, resolve(path), field, writable)
            raise _cannot_open_error(path, field, error) from None

        try:
            # Both answers come from the one open file, so no swap can come between them.
            resolved = opened_path(descriptor)
            status = os.fstat(descriptor)
        finally:
            os.close(descriptor)

        self.admit(path, resolved, field, writable)
        is_directory = stat.S_ISDIR(status.st_mode)
        if not is_directory and not stat.S_ISREG(status.st_mode):
            raise MountNotAllowedError(
                f"{field}: {path} is a socket, a pipe or a device.", "Only directories and plain files can be mounted."
            )
        return HostPath(
            written=normalize(path),
            resolved=resolved,
            device=status.st_dev,
            inode=status.st_ino,
            uid=status.st_uid,
            gid=status.st_gid,
            is_directory=is_directory,
        )

    def admit(self, path: str, resolved: str, field: str, writable: bool) -> None:
        """Raise if a path is protected or lies outside the roots. Unlike `check`, this goes by its name alone."""
        shown = path if path == resolved else f"{path} (really {resolved})"
        reason = self.protection(resolved, writable=writable)
        if reason:
            purpose = " to write" if writable else ""
            raise MountNotAllowedError(
                f"{field}: {shown} is never given to a server{purpose}: {reason}.",
                "Name a narrower directory, or copy what the server needs into one of its own.",
            )
        if not self.under_a_root(resolved):
            roots = ", ".join(self.roots) or "none are set"
            raise OutsideRootsError(
                f"{field}: {shown} is outside allowed_mount_roots ({roots}).", directory_of(resolved)
            )


def check_target(target: str, field: str) -> str:
    """Return a mount's target in normal form. Raises if the mount would hide part of the sandbox's own system."""
    check_size(target, field)
    target = normalize(target)
    if target == "/tmp" or any(is_within(target, path) or is_within(path, target) for path in _RESERVED_TARGETS):
        raise MountNotAllowedError(
            f"{field}: a mount at {target} would hide part of the sandbox's own system.",
            'To mount it somewhere else, write {"source": ..., "target": "/data"} in a spec (--spec).',
        )
    return target


def _cannot_open_error(path: str, field: str, error: OSError) -> InvalidSpecError:
    if ":/" in path:  # It is probably SOURCE:TARGET, as Docker writes a mount.
        hint = 'To mount a path somewhere else, write {"source": ..., "target": ...} in a spec (--spec).'
    else:
        hint = (
            "Create it, or correct the path. The daemon's user must be able to reach it. "
            "The system's service is given a new mount root by `sudo systemctl reload boxd`."
        )
    return InvalidSpecError(f"{field}: cannot open {path}: {error.strerror}.", hint)


def _find_homes() -> set[str]:
    """Return the homes of the daemon's user, of root and of each person."""
    homes = {user.pw_dir for user in pwd.getpwall() if user.pw_uid == 0 or user.pw_uid in _PEOPLES_UIDS}
    homes.add(os.path.expanduser("~"))
    return homes


def _resolve_roots(roots: Sequence[str]) -> list[str]:
    """Follow the links of each root, and leave out those that cannot be trusted."""
    mountable = follow_all_links(roots)
    resolved = [follow_trusted_links(root, mountable) for root in roots]
    return [root for root in resolved if root is not None]
