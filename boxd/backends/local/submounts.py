"""The file systems that are mounted below a directory that a server is given. They come with that directory."""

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

# These show the kernel's own state or the machine's devices, wherever they are mounted.
_KERNEL_TYPES = {
    *("proc", "sysfs", "devtmpfs", "devpts", "mqueue", "cgroup", "cgroup2", "nsfs", "bpf", "debugfs", "tracefs"),
    *("securityfs", "selinuxfs", "configfs", "efivarfs", "pstore", "binfmt_misc", "fusectl", "rpc_pipefs", "nfsd"),
}


@dataclass(frozen=True)
class Mounted:
    """One line of the kernel's mount table: the directory `root` of the file system `device` appears at `point`."""

    id: str
    parent_id: str
    device: str
    root: str
    point: str
    read_only: bool
    type: str
    type_options: tuple[str, ...]

    def shows_the_same_as(self, other: "Mounted") -> bool:
        return self.device == other.device and self.root == other.root


@dataclass(frozen=True)
class Submounts:
    """One of a plan's mounts that has other file systems below it."""

    mount: Mount
    # What the table would say of the mount's source, if that were mounted by itself.
    top: Mounted
    below: tuple[Mounted, ...]


def parse_table(table: bytes) -> list[Mounted]:
    """Read a /proc/PID/mountinfo."""
    entries = []
    for line in filter(None, table.split(b"\n")):
        fields = [_unescape(field) for field in line.split(b" ")]
        of_type = fields[fields.index("-", 6) + 1 :]
        entry = Mounted(
            id=fields[0],
            parent_id=fields[1],
            device=fields[2],
            root=fields[3],
            point=fields[4],
            read_only="ro" in fields[5].split(","),
            type=of_type[0],
            type_options=tuple(of_type[2].split(",")),
        )
        entries.append(entry)
    return entries


def find(mounts: Sequence[Mount], make_policy: Callable[[], PathPolicy]) -> list[Submounts]:
    """What lies below these mounts on the host. It refuses a mount with a protected file system below it."""
    if not mounts:
        return []
    table = parse_table(Path("/proc/self/mountinfo").read_bytes())
    visible = list(_visible(table))
    found = []
    for mount in mounts:
        source = mount.source.resolved
        below = tuple(entry for entry in visible if entry.point != source and is_within(entry.point, source))
        if below:
            policy = make_policy()
            for entry in below:
                _refuse_if_protected(mount, entry, table, policy)
            found.append(Submounts(mount, _as_mounted(source, visible), below))
    return found


def moved(path: str, source: str, target: str) -> str:
    """Where a path in the directory `source` is when that directory appears at `target`."""
    return normalize(f"{target}/{posixpath.relpath(path, source)}")


def _unescape(field: bytes) -> str:
    return os.fsdecode(re.sub(rb"\\([0-3][0-7]{2})", lambda digits: bytes([int(digits[1], 8)]), field))


def _visible(table: Sequence[Mounted]) -> Iterator[Mounted]:
    """The table also lists mounts that a later one covers, at the same point or above it."""
    ids = {entry.id for entry in table}
    children = defaultdict(list)
    pending = []
    for entry in table:
        if entry.parent_id in ids and entry.parent_id != entry.id:
            children[entry.parent_id].append(entry)
        else:
            pending.append(entry)
    while pending:
        entry = pending.pop()
        points = {child.point for child in children[entry.id]}
        if entry.point not in points:
            yield entry
        for child in children[entry.id]:
            if points.isdisjoint(map(str, PurePosixPath(child.point).parents)):
                pending.append(child)


def _as_mounted(path: str, visible: Sequence[Mounted]) -> Mounted:
    holders = [entry for entry in visible if is_within(path, entry.point)]
    if not holders:  # In a chroot the table lacks the file system of the root.
        raise MountNotAllowedError(
            f"box.mounts: {path} has other file systems below it, and is itself on none that the kernel lists.",
            "Name a narrower directory.",
        )
    holder = max(holders, key=lambda entry: len(entry.point))
    return replace(holder, root=moved(path, holder.point, holder.root), point=path)


def _refuse_if_protected(mount: Mount, entry: Mounted, table: Sequence[Mounted], policy: PathPolicy) -> None:
    if entry.type in _KERNEL_TYPES:
        raise _refusal(mount, entry, f"it is the kernel's {entry.type} file system")
    for path in _other_names(entry, table):
        reason = policy.protection(path, writable=mount.writable)
        if reason:
            raise _refusal(mount, entry, f"it shows {path}, and {reason}")


def _other_names(entry: Mounted, table: Sequence[Mounted]) -> Iterator[str]:
    """Each path at which the host has these files or some of them. A bind mount of /etc is still /etc."""
    for other in table:
        if other.device != entry.device:
            continue
        if is_within(entry.root, other.root):
            yield moved(entry.root, other.root, other.point)
        elif is_within(other.root, entry.root):
            yield other.point


def _refusal(mount: Mount, entry: Mounted, reason: str) -> MountNotAllowedError:
    return MountNotAllowedError(
        f"box.mounts: {mount.source.written} contains {entry.point}, which is never given to a server: {reason}.",
        "Name a narrower directory, or unmount that.",
    )
