"""Gives a container the file systems that lie below its read-only mounts.

If these came along with the mount, an engine before Docker 25 would leave them writable. So a read-only mount comes
alone, and each file system below it is mounted again by itself, read-only too.

The backend calls `choose` and `bind_mounts` before it makes the container, and `verify` once the container runs.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace

from boxd.backends.docker.container_config import BindMount, bind_mount
from boxd.backends.local.submounts import MountTableEntry, Submounts, relocate
from boxd.policy.paths import is_within
from boxd.policy.plan import Mount

logger = logging.getLogger("boxd")

# FUSE admits only the user who mounted it, unless they chose otherwise. The engine is root, so it needs one of these.
_FUSE_OPTIONS_THAT_ADMIT_ROOT = {"allow_other", "user_id=0"}


def choose(found: Sequence[Submounts], plan_mounts: Sequence[Mount]) -> list[Submounts]:
    """Choose the file systems that must be mounted one by one, from all that were found below a plan's mounts."""
    chosen = []
    for submounts in found:
        mount = submounts.mount
        wanted = tuple(entry for entry in submounts.below if _is_wanted(entry, mount, plan_mounts))
        # A writable mount brings the file systems below it along.
        if wanted and not mount.writable:
            chosen.append(replace(submounts, below=wanted))
    return chosen


def bind_mounts(chosen: Sequence[Submounts]) -> list[BindMount]:
    """Return a read-only mount for each of the chosen file systems."""
    mounts = []
    for submounts in chosen:
        for entry in submounts.below:
            target = _path_in_the_container(entry, submounts.mount)
            mounts.append(bind_mount(entry.point, target, writable=False))
    return mounts


def verify(chosen: Sequence[Submounts], container_table: Sequence[MountTableEntry]) -> None:
    """Check in a container's mount table that each chosen file system is in its place, and is read-only.

    The engine looked up each source and each target by name, through directories that someone may be able to write
    in. A link that was swapped in there would have mounted another source, or put this one somewhere else. This
    raises MountNotAllowedError if so.
    """
    read_only_by_path = {entry.point: entry for entry in container_table if entry.read_only}
    for submounts in chosen:
        locations = _find_locations(submounts, container_table)
        if not any(_has_all_below(location, submounts, read_only_by_path) for location in locations):
            raise submounts.mount.source.changed()


def _find_locations(submounts: Submounts, container_table: Sequence[MountTableEntry]) -> list[str]:
    """Return the paths at which the container may have one of the plan's mounts.

    If the image has a link on the way to the mount's target, the whole mount is somewhere else. So it is recognised by
    what it shows, and not by its path.
    """
    locations = [entry.point for entry in container_table if entry.shows_the_same_as(submounts.top)]
    if submounts.mount.target in locations:
        return [submounts.mount.target]
    return locations


def _has_all_below(location: str, submounts: Submounts, read_only_by_path: Mapping[str, MountTableEntry]) -> bool:
    """Tell whether each of the file systems is mounted read-only where it belongs, if their mount is at `location`."""
    for expected in submounts.below:
        path = relocate(expected.point, submounts.top.point, location)
        actual = read_only_by_path.get(path)
        if actual is None or not actual.shows_the_same_as(expected):
            return False
    return True


def _is_wanted(entry: MountTableEntry, mount: Mount, plan_mounts: Sequence[Mount]) -> bool:
    """Tell whether a file system that lies below `mount` on the host should appear in the container."""
    if _is_covered(entry, mount, plan_mounts):
        return False
    if entry.type.startswith("fuse") and _FUSE_OPTIONS_THAT_ADMIT_ROOT.isdisjoint(entry.type_options):
        logger.warning("%s looks empty to servers, because it was mounted without allow_other", entry.point)
        return False
    # Nothing is mounted at an automounter's point yet, and binding it would wait for whatever is behind it.
    return entry.type != "autofs"


def _is_covered(entry: MountTableEntry, mount: Mount, plan_mounts: Sequence[Mount]) -> bool:
    """Tell whether the plan puts another mount inside `mount`, over the place where this file system would appear."""
    path = _path_in_the_container(entry, mount)
    inner_mounts = [other for other in plan_mounts if other is not mount and is_within(other.target, mount.target)]
    return any(is_within(path, inner.target) for inner in inner_mounts)


def _path_in_the_container(entry: MountTableEntry, mount: Mount) -> str:
    return relocate(entry.point, mount.source.resolved, mount.target)
