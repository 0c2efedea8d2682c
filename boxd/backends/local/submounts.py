"""Finds the *submounts* of a plan: the file systems that the host has mounted below a directory that a server is given.

The server gets those along with the directory. Policy has checked only the directory's own path, so they are checked
here.
"""

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from boxd.errors import MountNotAllowedError
from boxd.policy.paths import PathPolicy, is_within, normalize
from boxd.policy.plan import Mount

# These file systems show the kernel's own state or the machine's devices, wherever they are mounted.
_KERNEL_TYPES = {
    *("proc", "sysfs", "devtmpfs", "devpts", "mqueue", "cgroup", "cgroup2", "nsfs", "bpf", "debugfs", "tracefs"),
    *("securityfs", "selinuxfs", "configfs", "efivarfs", "pstore", "binfmt_misc", "fusectl", "rpc_pipefs", "nfsd"),
}
# The mount table writes a space, and a few other bytes, as a backslash and three octal digits.
_OCTAL_ESCAPE = re.compile(rb"\\([0-3][0-7]{2})")


@dataclass(frozen=True)
class MountTableEntry:
    """One line of the kernel's mount table: the directory `root` of the file system `device` appears at `point`."""

    id: str
    # The id of the mount that `point` lies on.
    parent_id: str
    device: str
    root: str
    point: str
    read_only: bool
    # The type of the file system, such as "ext4", and the options of the file system as a whole.
    type: str
    type_options: tuple[str, ...]

    def shows_the_same_as(self, other: "MountTableEntry") -> bool:
        """Return whether both are mounts of the same directory, wherever each of them appears."""
        return self.device == other.device and self.root == other.root


@dataclass(frozen=True)
class Submounts:
    """One of a plan's mounts, together with the file systems that are mounted below its source."""

    mount: Mount
    # What the mount table would say of the mount's source, if that were mounted by itself.
    top: MountTableEntry
    below: tuple[MountTableEntry, ...]


def find(mounts: Sequence[Mount], make_policy: Callable[[], PathPolicy]) -> list[Submounts]:
    """Return the submounts of those mounts that have any. This blocks.

    It raises MountNotAllowedError if one of them is protected. `make_policy` is called only if there is one to check.
    """
    if not mounts:
        return []
    table = parse_table(Path("/proc/self/mountinfo").read_bytes())
    visible = list(_visible_entries(table))

    found = []
    for mount in mounts:
        source = mount.source.resolved
        below = tuple(entry for entry in visible if entry.point != source and is_within(entry.point, source))
        if not below:
            continue

        policy = make_policy()
        for entry in below:
            _refuse_if_protected(mount, entry, table, policy)
        found.append(Submounts(mount, _entry_for_directory(source, visible), below))
    return found


def parse_table(table: bytes) -> list[MountTableEntry]:
    """Parse a mount table, which is the content of /proc/PID/mountinfo."""
    return [_parse_line(line) for line in table.split(b"\n") if line]


def relocate(path: str, source: str, target: str) -> str:
    """Return where a path in the directory `source` is, when that directory appears at `target`."""
    return normalize(f"{target}/{posixpath.relpath(path, source)}")


def _parse_line(line: bytes) -> MountTableEntry:
    """Parse one line of a mount table, whose fields are these:

    ID PARENT_ID DEVICE ROOT POINT OPTIONS [OPTIONAL...] - TYPE SOURCE TYPE_OPTIONS
    """
    fields = [_unescape(field) for field in line.split(b" ")]
    mount_id, parent_id, device, root, point, options, *rest = fields
    after_the_dash = rest[rest.index("-") + 1 :]
    type_name, _source, type_options, *_ = after_the_dash
    return MountTableEntry(
        id=mount_id,
        parent_id=parent_id,
        device=device,
        root=root,
        point=point,
        read_only="ro" in options.split(","),
        type=type_name,
        type_options=tuple(type_options.split(",")),
    )


def _unescape(field: bytes) -> str:
    def to_byte(escape: re.Match[bytes]) -> bytes:
        return bytes([int(escape[1], 8)])

    return os.fsdecode(_OCTAL_ESCAPE.sub(to_byte, field))


def _visible_entries(table: Sequence[MountTableEntry]) -> Iterator[MountTableEntry]:
    """Yield the mounts that a path can reach. The table also lists those that a later mount has covered."""
    ids = {entry.id for entry in table}
    children_by_id = defaultdict(list)
    pending = []
    for entry in table:
        has_parent = entry.parent_id in ids and entry.parent_id != entry.id
        if has_parent:
            children_by_id[entry.parent_id].append(entry)
        else:
            pending.append(entry)

    while pending:
        entry = pending.pop()
        children = children_by_id[entry.id]
        child_points = {child.point for child in children}
        # A mount is covered by a child at its own point.
        if entry.point not in child_points:
            yield entry

        # A child is covered, with all that is mounted on it, by another child at a directory above it.
        for child in children:
            directories_above = map(str, PurePosixPath(child.point).parents)
            if child_points.isdisjoint(directories_above):
                pending.append(child)


def _entry_for_directory(path: str, visible: Sequence[MountTableEntry]) -> MountTableEntry:
    """Return the line that the mount table would have for a directory, if that were mounted by itself."""
    mounts_above = [entry for entry in visible if is_within(path, entry.point)]
    if not mounts_above:
        # In a chroot, the table lacks the file system that the root directory is on.
        raise MountNotAllowedError(
            f"box.mounts: {path} has other file systems below it, and is itself on none that the kernel lists.",
            "Name a narrower directory.",
        )
    nearest = max(mounts_above, key=lambda entry: len(entry.point))
    return replace(nearest, root=relocate(path, nearest.point, nearest.root), point=path)


def _refuse_if_protected(
    mount: Mount, entry: MountTableEntry, table: Sequence[MountTableEntry], policy: PathPolicy
) -> None:
    """Raise MountNotAllowedError if `entry`, which lies below `mount`, shows something that no server may have."""
    if entry.type in _KERNEL_TYPES:
        raise _refusal(mount, entry, f"it is the kernel's {entry.type} file system")
    for path in _paths_to_the_same_files(entry, table):
        reason = policy.protection(path, writable=mount.writable)
        if reason:
            raise _refusal(mount, entry, f"it shows {path}, and {reason}")


def _paths_to_the_same_files(entry: MountTableEntry, table: Sequence[MountTableEntry]) -> Iterator[str]:
    """Yield each path at which the host has a mount's files, or some of them.

    Policy protects files by their paths, and a bind mount of /etc must be refused wherever it appears.
    """
    for other in table:
        if other.device != entry.device:
            continue
        if is_within(entry.root, other.root):
            yield relocate(entry.root, other.root, other.point)
        elif is_within(other.root, entry.root):
            yield other.point


def _refusal(mount: Mount, entry: MountTableEntry, reason: str) -> MountNotAllowedError:
    return MountNotAllowedError(
        f"box.mounts: {mount.source.written} contains {entry.point}, which is never given to a server: {reason}.",
        "Name a narrower directory, or unmount that.",
    )
