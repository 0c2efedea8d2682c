"""How files reach a backend, which need not share the daemon's disk.

An artifact is a directory that sandboxes only read, such as an environment or the copy of a project. A volume is a
directory that a server writes and that outlasts its sessions, which is what a kept HOME is. The caller chooses the id
of each. A path inside an artifact is relative, with "." for the top, and no method follows a link in one.
"""

import secrets
from collections.abc import AsyncGenerator, Collection, Hashable, Mapping
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from dataclasses import dataclass
from enum import Enum, StrEnum, auto
from typing import Any, BinaryIO, Protocol, Self

from boxd.policy.paths import HostPath
from boxd.policy.plan import SessionPlan
from boxd.telemetry.logs import file_name


class ArtifactKind(Enum):
    """What an artifact is for, which decides how long it lasts."""

    # The result of an install. It never changes, and it outlasts the daemon.
    ENVIRONMENT = auto()
    # The copy of a project, which is brought up to date before each start. It need not outlast the daemon.
    STAGE = auto()
    # Anything else. Its maker deletes it, and it does not outlast the daemon.
    TEMPORARY = auto()


@dataclass(frozen=True)
class ArtifactId:
    """The id of an artifact. Its name has only lowercase letters, digits and hyphens."""

    kind: ArtifactKind
    name: str

    @classmethod
    def new_temporary(cls) -> Self:
        """Make up an id that no artifact has."""
        return cls(ArtifactKind.TEMPORARY, secrets.token_hex(8))


@dataclass(frozen=True)
class Layer:
    """A directory of an artifact, as one part of what a tree shows."""

    artifact: ArtifactId
    path: str = "."


@dataclass(frozen=True)
class DirectoryEntry:
    """A file, a directory or a link in an artifact."""

    # Its path from the top of the artifact.
    path: str
    # This is false for a link to a directory.
    is_directory: bool
    is_link: bool


class DirectoryWriter(Protocol):
    """One directory of an artifact, while `Artifacts.put` fills it. Its methods block, and raise OSError.

    A `version` is any value that changes whenever a file does, or None if there is no such value.
    """

    def keep(self, name: str, version: Hashable) -> bool:
        """Keep the file or link that an earlier `put` wrote, if it has this version. Otherwise return False."""

    def copy_file(self, name: str, file: BinaryIO, size: int, version: Hashable | None) -> None:
        """Add a copy of the first `size` bytes of an open file, which keeps its times and whether it is executable."""

    def add_file(self, name: str, content: bytes) -> None:
        """Add a file that is not executable."""

    def add_link(self, name: str, target: str, version: Hashable | None) -> None:
        """Add a symbolic link."""

    def add_directory(self, name: str) -> AbstractContextManager["DirectoryWriter"]:
        """Add a directory. It holds what is added or kept while the block runs."""


class FileSource(Protocol):
    """The files that are to go into an artifact."""

    def write_to(self, directory: DirectoryWriter) -> None:
        """Add or keep every file, link and directory. It is called in a thread, so it may block."""


class Artifacts(Protocol):
    """A backend's artifacts. Calls that change the same artifact take effect in the order in which they were made."""

    async def put(self, artifact: ArtifactId, source: FileSource) -> None:
        """Make an artifact hold exactly the files of `source`. It may exist already, unless it is an environment.

        What `source` raises is passed on. After a failure or a cancellation, `put` the artifact again or delete it.
        """

    async def move(self, source: ArtifactId, destination: ArtifactId, paths: Mapping[str, str]) -> None:
        """Move files or directories between two temporary artifacts. `paths` maps each old path to the new one.

        A path that `source` lacks is skipped. Missing directories are made, and whatever is in the way is replaced.
        """

    async def publish(self, draft: ArtifactId, environment: ArtifactId, metadata: Mapping[str, Any]) -> None:
        """Turn a temporary artifact into an environment, and store JSON `metadata` with it.

        The environment appears whole or not at all. If the machine goes down before `flush`, it may be gone afterwards.
        """

    async def flush(self) -> None:
        """Make sure that the published environments would survive a power cut. It is too slow for a start to await."""

    async def metadata(self, environment: ArtifactId) -> dict[str, Any] | None:
        """Return what was published with an environment, or None if there is no such environment."""

    async def environments(self) -> set[ArtifactId]:
        """Return the ids of all the environments."""

    async def exists(self, artifact: ArtifactId) -> bool:
        """Tell whether an artifact is there. Someone may have deleted it from under the daemon."""

    async def list_directories(self, artifact: ArtifactId, paths: Collection[str]) -> list[DirectoryEntry]:
        """Return the entries directly inside these directories. A path that is not a directory has none."""

    async def read_file(self, artifact: ArtifactId, path: str, max_bytes: int) -> bytes | None:
        """Return the start of a file, or None if there is no plain file at that path."""

    async def size(self, artifact: ArtifactId) -> int:
        """Return the bytes that an artifact takes up. It may be slow."""

    async def is_nearly_full(self) -> bool:
        """Tell whether so little room is left that an install may have run out of it."""

    async def delete(self, artifact: ArtifactId) -> None:
        """Delete an artifact, if it exists. A session in which it has been placed keeps its files."""


def volume_group(agent: str | None) -> str:
    """Return the group of the volumes that the sessions of this agent use."""
    return f"agent-{file_name(agent)}" if agent else "no-agent"


@dataclass(frozen=True)
class VolumeId:
    """The id of a volume. Both parts have only lowercase letters, digits and hyphens."""

    # See `volume_group`. A session never reaches the volumes of another group.
    group: str
    name: str


@dataclass(frozen=True)
class Volume:
    """What is known about a volume."""

    # What `Volumes.ensure` was last given. They are empty if they were lost.
    labels: Mapping[str, str | None]
    unused_for_sec: float
    # This is false where it cannot be told.
    is_empty: bool
    # Where sandboxes have it. None if that was lost.
    path: str | None = None


class FileKind(StrEnum):
    """What an entry of a directory is. A `special` one is a FIFO, a socket or a device."""

    FILE = "file"
    DIRECTORY = "directory"
    LINK = "link"
    SPECIAL = "special"


@dataclass(frozen=True)
class VolumeEntry:
    """A file, a directory or another entry in a volume."""

    # Its path from the top of the volume, with "." for the top. Bytes that are not UTF-8 are surrogate escapes.
    path: str
    kind: FileKind
    # This is 0 for all but a file.
    size: int
    modified_at: float
    # For a directory whose entries are left out: a sentence that says why.
    why_not_listed: str = ""


@dataclass(frozen=True)
class VolumeLoan:
    """A volume that is ready for one process."""

    id: VolumeId
    # Where sandboxes have it. That never changes, since a server's files may hold absolute paths.
    path: str
    # The plan to open the process's session with. The volume may need it to be private, or to have a certain user.
    plan: SessionPlan


class Volumes(Protocol):
    """A backend's volumes. They outlast the daemon, and only `delete_set_aside` destroys one."""

    async def ids(self) -> list[VolumeId]:
        """Return the ids of all the volumes that are not set aside."""

    async def describe(self, volume: VolumeId) -> Volume | None:
        """Return what is known about a volume, or None if it does not exist."""

    async def ensure(self, volume: VolumeId, labels: Mapping[str, str | None]) -> None:
        """Make an empty volume if there is none with this id, and store the labels with it."""

    def lend(self, volume: VolumeId, plan: SessionPlan) -> AbstractAsyncContextManager[VolumeLoan]:
        """Get a volume ready for one process, which must start and end while the block runs. Call `ensure` first.

        Several processes may have a volume at once. It raises ConflictError if this one cannot share it with the rest.
        """

    async def fingerprint(self, volume: VolumeId) -> int | None:
        """Return a number that changes when the volume's files do, or None if that cannot be told just now.

        A volume that does not exist has the number of an empty one. The numbers hold until the daemon stops.
        """

    def walk(self, volume: VolumeId, path: str) -> AsyncGenerator[VolumeEntry]:
        """Yield the entry at `path`, and then all those below it. Each directory is followed by its entries, by name.

        A server may be changing the volume meanwhile. No link is followed, and the walk keeps to the bounds in
        `boxd.files`. If there is no such entry, it raises NotFoundError before it yields anything.
        """

    def read_file(self, volume: VolumeId, path: str) -> AsyncGenerator[bytes]:
        """Yield a plain file in pieces, up to the length that it had when it was opened.

        No link is followed. If there is no plain file at `path`, it raises a BoxdError before it yields anything.
        """

    async def set_aside(self, volume: VolumeId) -> None:
        """Free a volume's id, and keep its files until `delete_set_aside`. It does nothing if there is no volume."""

    async def delete_set_aside(self) -> list[Volume]:
        """Delete the volumes that were set aside, and return what was known about each."""


@dataclass(frozen=True)
class Room:
    """How full the disk of a storage is. Where it has a fixed number of files, those count too."""

    total_bytes: int
    # What a server could still write.
    free_bytes: int
    # Only its changes mean anything. It rises by about as much as `Storage.measure` would find added.
    used_bytes: int


@dataclass(frozen=True)
class MeasuredSize:
    """How much of the disk some files take."""

    size_bytes: int
    # If this is false, there may be more.
    is_complete: bool = True


# The directories that a sandbox can write, by the paths at which it has them.
WritablePlaces = Mapping[str, ArtifactId | VolumeId | HostPath]


class Storage(Protocol):
    """The files that a backend keeps for its sessions."""

    @property
    def artifacts(self) -> Artifacts:
        """The directories that sandboxes only read."""

    @property
    def volumes(self) -> Volumes:
        """The directories that servers write and keep."""

    def room(self) -> Room | None:
        """Return how full the disk is, or None if that cannot be told. It is called many times a second."""

    async def measure(self, places: WritablePlaces, stop_at: float, *, thorough: bool) -> MeasuredSize:
        """Measure what sandboxes have written, even while they run. It may stop once it has passed `stop_at` bytes.

        A file counts by the blocks that it takes, even if it is deleted but still open, and each name counts as at
        least 4 KB. Without `thorough`, whatever would take a sandbox of its own to measure is left out.
        """

    def mend(self) -> None:
        """Make again whatever the storage needs and someone has deleted, or raise OSError if it cannot be written.

        It is called before every start and for every check of readiness, so it must be quick.
        """

    async def discard_leftovers(self) -> None:
        """Delete the temporary artifacts that an earlier daemon left.

        It is called once, before any artifact is made. That is after the first `Backend.health`, because an install of
        a daemon that crashed could write to its workspace until then.
        """

    async def collect(self) -> None:
        """Give up whatever is kept only to make later starts quicker. `boxd gc` calls it, at any time."""
