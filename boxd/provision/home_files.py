"""How kept HOMEs lie on the disk. These functions block.

    homes/FOLDER/ID/home          the server's files, which belong to the user that it runs as
    homes/FOLDER/ID/record.json   what boxd knows of them
    homes/set-aside-TIME-ID       an ID directory whose server or agent is gone, until `boxd gc`

A FOLDER has the HOMEs of one agent, and is what that agent's shared sessions mount. No server can list it. An ID
directory stays the daemon's, so that a server can neither open its HOME to others nor swap it for a link.
"""

import contextlib
import json
import os
import re
import time
from dataclasses import asdict, dataclass
from pathlib import Path

from boxd.backends import HOMES, TREES
from boxd.backends.local import files, users
from boxd.telemetry.logs import file_name

SET_ASIDE_PREFIX = "set-aside-"
_FILES = "home"
_RECORD = "record.json"
_NO_AGENT = "no-agent"
_AGENT_PREFIX = "agent-"
# The first layout had the server's files directly in homes/ID, or for an agent in homes/ID-AGENT.
# Those that it had set aside were in homes/removed-*.
_FIRST_LAYOUT = re.compile(r"(?P<id>(?:run-)?[0-9a-f]{24})(?:-(?P<agent>[0-9a-f]{24}))?")
_FIRST_LAYOUTS_PATH = f"{TREES}/home"


@dataclass(frozen=True)
class Record:
    """What boxd knows of one kept HOME."""

    # The user that its server runs as, unless the server has mounts.
    uid: int
    # Where sandboxes have it. That never changes, since a server's files may hold absolute paths.
    path: str
    server: str = "a server of an earlier release"
    agent: str | None = None
    claim: str | None = None

    @property
    def fits_a_shared_session(self) -> bool:
        return self.path.startswith(f"{HOMES}/")

    @property
    def owner(self) -> str:
        return f"{self.server}, for the agent {self.agent}" if self.agent else self.server


def folder_of(homes: Path, agent: str | None) -> Path:
    return homes / (_AGENT_PREFIX + file_name(agent) if agent else _NO_AGENT)


def all_folders(homes: Path) -> list[Path]:
    return [*homes.glob(_NO_AGENT), *homes.glob(f"{_AGENT_PREFIX}*")]


def make_folder(folder: Path) -> None:
    folder.mkdir(mode=0o711, exist_ok=True)


def files_of(directory: Path) -> Path:
    return directory / _FILES


def read_record(directory: Path) -> Record | None:
    """None if there is none, or a crash has damaged it. A new one then serves the same files."""
    try:
        return Record(**json.loads((directory / _RECORD).read_bytes()))
    except (FileNotFoundError, NotADirectoryError, ValueError, TypeError):
        return None


def write_record(directory: Path, record: Record) -> None:
    draft = directory / f"{_RECORD}.new"
    draft.write_text(json.dumps(asdict(record)))
    files.sync(draft)
    draft.replace(directory / _RECORD)


def new_record(directory: Path, path: str | None = None) -> Record:
    """Make the directory, and give a record for it that is still to be written."""
    make_folder(directory.parent)
    directory.mkdir(mode=0o700, exist_ok=True)
    neighbours = filter(None, map(read_record, directory.parent.iterdir()))
    uid = users.new_home_uid(taken={record.uid for record in neighbours})
    return Record(uid, path or f"{HOMES}/{directory.name}/{_FILES}")


def note_use(directory: Path) -> None:
    with contextlib.suppress(OSError):  # It may have been set aside, and the disk may be full.
        os.utime(directory)


def unused_for_sec(directory: Path) -> float:
    return time.time() - directory.stat().st_mtime


def is_empty(directory: Path) -> bool:
    """One that cannot be listed is not known to be."""
    try:
        return not os.listdir(files_of(directory))
    except OSError:
        return False


def set_aside(directory: Path, homes: Path) -> None:
    directory.rename(homes / f"{SET_ASIDE_PREFIX}{time.time_ns()}-{directory.name}")


def migrate(homes: Path) -> None:
    """Move the HOMEs of the first layout into this one. Interrupted, it carries on at the next start."""
    for old in list(homes.iterdir()):
        name = _FIRST_LAYOUT.fullmatch(old.name)
        if name:
            directory = homes / (_AGENT_PREFIX + name["agent"] if name["agent"] else _NO_AGENT) / name["id"]
        elif old.name.startswith("removed-"):
            directory = homes / (SET_ASIDE_PREFIX + old.name)
        else:
            continue
        if files_of(directory).exists():  # An older boxd has run here since. What it wrote stays where it is.
            continue
        write_record(directory, new_record(directory, _FIRST_LAYOUTS_PATH))
        old.chmod(0o700)  # Moving a directory takes the right to write it.
        old.rename(files_of(directory))
