"""Gives a container the file systems that lie below its read-only mounts.

An engine before Docker 25 would leave them writable if they came along with the mount. So a read-only mount comes
alone, and each of them is mounted again inside it, read-only too.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from boxd.backends.docker.container import bind
from boxd.backends.local.submounts import Mounted, Submounts, moved
from boxd.policy.paths import is_within
from boxd.policy.plan import Mount

logger = logging.getLogger("boxd")


def choose(found: Sequence[Submounts], mounts: Sequence[Mount]) -> list[Submounts]:
    """Those that must be mounted one by one. A writable mount brings its own along."""
    chosen = []
    for each in found:
        below = tuple(entry for entry in each.below if _is_wanted(each.mount, entry, mounts))
        if below and not each.mount.writable:
            chosen.append(replace(each, below=below))
    return chosen


def binds(chosen: Sequence[Submounts]) -> list[dict[str, Any]]:
    return [bind(entry.point, _target(each.mount, entry), writable=False) for each in chosen for entry in each.below]


def verify(chosen: Sequence[Submounts], inside: Sequence[Mounted]) -> None:
    """Compare them with the container's mount table.

    The engine looked up each source and each target by name, through directories that someone may be able to write
    in. A link that was swapped in there would have mounted another source, or put this one somewhere else.
    """
    read_only = {entry.point: entry for entry in inside if entry.read_only}
    for each in chosen:
        # A link of the image's own may have moved the whole mount, so it is found by what it shows.
        places = [entry.point for entry in inside if entry.shows_the_same_as(each.top)]
        places = [each.mount.target] if each.mount.target in places else places
        if not any(_is_complete(each, place, read_only) for place in places):
            raise each.mount.source.changed()


def _is_complete(submounts: Submounts, place: str, read_only: dict[str, Mounted]) -> bool:
    for wanted in submounts.below:
        found = read_only.get(moved(wanted.point, submounts.top.point, place))
        if found is None or not found.shows_the_same_as(wanted):
            return False
    return True


def _target(mount: Mount, entry: Mounted) -> str:
    return moved(entry.point, mount.source.resolved, mount.target)


def _is_wanted(mount: Mount, entry: Mounted, mounts: Sequence[Mount]) -> bool:
    for other in mounts:
        if (
            other is not mount
            and is_within(other.target, mount.target)
            and is_within(_target(mount, entry), other.target)
        ):
            return False  # The spec puts another mount there.
    # FUSE admits only the user who mounted it, unless they chose otherwise, and the engine is root.
    if entry.type.startswith("fuse") and {"allow_other", "user_id=0"}.isdisjoint(entry.type_options):
        logger.warning("%s looks empty to servers, because it was mounted without allow_other", entry.point)
        return False
    # Nothing is mounted at an automounter's point yet, and binding it would wait for whatever is behind it.
    return entry.type != "autofs"
