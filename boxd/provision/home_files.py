"""Finds a server's kept HOME, and the paths in it, for someone who wants to read its files."""

import posixpath
import shlex
from dataclasses import dataclass
from urllib.parse import unquote

from boxd.backends import VolumeId, Volumes, volume_group
from boxd.errors import InvalidRequestError, NotFoundError
from boxd.policy.paths import is_within
from boxd.provision import home_names


@dataclass(frozen=True)
class FoundHome:
    """A kept HOME that exists."""

    volume: VolumeId
    # Where sandboxes have it.
    path: str

    def relative_path(self, written: str) -> str:
        """Return the path inside this HOME that a server or a user means, with "." for its top."""
        path = written
        if path.startswith("file://"):
            path = unquote(path.removeprefix("file://"), errors="surrogateescape")
        if path == "~" or path.startswith("~/"):
            path = "." + path.removeprefix("~")

        absolute = posixpath.normpath(posixpath.join(self.path, path))
        if not is_within(absolute, self.path):
            raise InvalidRequestError(
                f"{written!r} is outside the server's HOME, which is {self.path} in its sandbox.",
                "Only the HOME is kept, and /tmp is not. Have the server write to its HOME, or to a mount.",
            )
        return posixpath.relpath(absolute, self.path)


async def find_home(volumes: Volumes, name: str, agent: str | None, *, is_saved: bool) -> FoundHome:
    """Return the HOME of a saved server, or of a `boxd run --name`. Raises NotFoundError if there is none.

    The daemon forgets an unsaved server's spec when it stops, so that HOME is found by the name alone. If several
    programs have used the name, it is the one that was used last.
    """
    prefix = home_names.for_saved(name).id if is_saved else home_names.label_id(name)
    unused_for_sec = {}
    for volume in await volumes.ids():
        if volume.group == volume_group(agent) and volume.name.startswith(prefix):
            described = await volumes.describe(volume)
            if described and described.path:
                unused_for_sec[FoundHome(volume, described.path)] = described.unused_for_sec
    if unused_for_sec:
        return min(unused_for_sec, key=unused_for_sec.__getitem__)

    if not is_saved:
        raise NotFoundError(
            f"There is no server named {name!r} that has a kept HOME.",
            "`boxd ls` lists the saved ones. One from `boxd run` needs a --name, and must have run.",
        )
    whose = f" for the agent {agent!r}" if agent else ""
    raise NotFoundError(
        f"{name} has no kept HOME{whose}.",
        f"It gets one when it first runs, unless that is off: `boxd edit {shlex.quote(name)} --persist` turns it on. "
        "Each agent has its own, which --agent chooses.",
    )
