"""How volumes lie on the daemon's disk. These functions block.

    homes/GROUP/NAME/home          the server's files, which belong to the user that it runs as
    homes/GROUP/NAME/record.json   that user's uid, the volume's path in a sandbox, and its labels
    homes/set-aside-TIME-NAME      a NAME directory that was set aside

A shared session mounts the folder of its agent's GROUP, which no server can list. A NAME directory stays the daemon's,
so that a server can neither open its files to others nor swap them for a link.
"""

import contextlib
import json
import os
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from boxd.backends import HOMES, TREES, Volume, volume_group
from boxd.backends.local import files, users

_SET_ASIDE_PREFIX = "set-aside-"
_FILES = "home"
_RECORD = "record.json"
_GROUP_OF_NO_AGENT = volume_group(None)
_AGENT_GROUP_PREFIX = "agent-"
# The first layout had the server's files directly in homes/NAME, or for an agent in homes/NAME-AGENT.
# Those that it had set aside were in homes/removed-*.
_FIRST_LAYOUT = re.compile(r"(?P<name>(?:run-)?[0-9a-f]{24})(?:-(?P<agent>[0-9a-f]{24}))?")
PATH_OF_THE_FIRST_LAYOUT = f"{TREES}/home"


@dataclass(frozen=True)
class VolumeRecord:
    """What is stored beside the files of one volume."""

    # The user that its server runs as, unless the server has mounts.
    uid: int
    # Where sandboxes have it.
    path: str
    labels: Mapping[str, str | None] = field(default_factory=dict)

    @property
    def fits_a_shared_session(self) -> bool:
        """Whether its path lies in the folder that a shared session mounts. That of the first layout does not."""
        return self.path.startswith(f"{HOMES}/")


def group_folders(homes: Path) -> list[Path]:
    """Return the folder of every group."""
    return [*homes.glob(_GROUP_OF_NO_AGENT), *homes.glob(f"{_AGENT_GROUP_PREFIX}*")]


def make_group_folder(folder: Path) -> None:
    """Make a group's folder, if it is missing. Servers can pass through it, but cannot list it."""
    folder.mkdir(mode=0o711, exist_ok=True)


def files_of(directory: Path) -> Path:
    """Return the directory of the server's own files, given a volume's NAME directory."""
    return directory / _FILES


def read_record(directory: Path) -> VolumeRecord | None:
    """Return a volume's record, or None if it is missing or damaged. A new record then serves the same files."""
    try:
        stored = dict(json.loads((directory / _RECORD).read_bytes()))
        uid = stored.pop("uid")
        path = stored.pop("path")
    except (FileNotFoundError, NotADirectoryError, ValueError, TypeError, KeyError):
        return None
    return VolumeRecord(uid, path, labels=stored)


def write_record(directory: Path, record: VolumeRecord) -> None:
    """Replace a volume's record, in such a way that a crash leaves either the old one or the new one."""
    draft = directory / f"{_RECORD}.new"
    draft.write_text(json.dumps({"uid": record.uid, "path": record.path, **record.labels}))
    files.sync(draft)
    draft.replace(directory / _RECORD)


def new_record(directory: Path, path: str | None = None) -> VolumeRecord:
    """Make a volume's directory, and return a record for it that is still to be written."""
    make_group_folder(directory.parent)
    directory.mkdir(mode=0o700, exist_ok=True)

    neighbours = [read_record(neighbour) for neighbour in directory.parent.iterdir()]
    uid = users.new_home_uid(taken={record.uid for record in neighbours if record})
    return VolumeRecord(uid, path or f"{HOMES}/{directory.name}/{_FILES}")


def describe(directory: Path) -> Volume | None:
    """Return what is known about the volume in a directory, or None if there is no such directory."""
    try:
        unused_for_sec = time.time() - directory.stat().st_mtime
    except FileNotFoundError:
        return None
    record = read_record(directory)
    if record is None:
        return Volume({}, unused_for_sec, _is_empty(directory))
    return Volume(record.labels, unused_for_sec, _is_empty(directory), record.path)


def note_use(directory: Path) -> None:
    """Record that a volume is in use now."""
    # It may have been set aside, and the disk may be full.
    with contextlib.suppress(OSError):
        os.utime(directory)


def set_aside(directory: Path, homes: Path) -> None:
    """Move a volume out of its group's folder."""
    directory.rename(homes / f"{_SET_ASIDE_PREFIX}{time.time_ns()}-{directory.name}")


def set_aside_directories(homes: Path) -> list[Path]:
    """Return the directories of the volumes that were set aside, the earliest first."""
    return sorted(homes.glob(f"{_SET_ASIDE_PREFIX}*"))


def volumes_of_the_first_layout(homes: Path) -> dict[Path, Path]:
    """Return the directory of each volume that is still in the first layout, with the NAME directory that it gets."""
    found = {}
    for old in homes.glob("*"):
        match = _FIRST_LAYOUT.fullmatch(old.name)
        if match:
            group = _AGENT_GROUP_PREFIX + match["agent"] if match["agent"] else _GROUP_OF_NO_AGENT
            found[old] = homes / group / match["name"]
    return found


def migrate(homes: Path) -> None:
    """Move the volumes of the first layout into this one. If it is interrupted, it carries on at the next start."""
    removed = {old: homes / (_SET_ASIDE_PREFIX + old.name) for old in homes.glob("removed-*")}
    for old, directory in (volumes_of_the_first_layout(homes) | removed).items():
        # If the new place is taken, an older boxd has run here since the move. What it wrote stays where it is.
        if files_of(directory).exists():
            continue
        write_record(directory, new_record(directory, PATH_OF_THE_FIRST_LAYOUT))
        # Moving a directory takes the right to write it.
        old.chmod(0o700)
        old.rename(files_of(directory))


def _is_empty(directory: Path) -> bool:
    """Return whether a volume is known to have no files. One that cannot be listed may have some."""
    try:
        with os.scandir(files_of(directory)) as entries:
            return next(entries, None) is None
    except OSError:
        return False
