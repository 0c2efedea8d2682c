"""What a backend provides. It speaks of plans, trees of files, argv and byte streams, never of an engine."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from boxd.diagnostics import Fix
from boxd.policy.plan import Abilities, Plan, SessionPlan, User

if TYPE_CHECKING:
    from boxd.gate import Gate

# Where trees appear in a sandbox, unless they must stand elsewhere.
TREES = "/boxd"
HOMES = f"{TREES}/homes"

Report = Callable[[str], None]


@dataclass(frozen=True)
class Image:
    # Changes whenever the image's content does.
    id: str
    name: str
    path: str
    # What to do about a program that it lacks.
    remedies: tuple[Fix, ...]
    entrypoint: tuple[str, ...] = ()
    default_args: tuple[str, ...] = ()
    workdir: str | None = None
    volumes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Tree:
    """Files of the daemon's that a sandbox sees at `target`."""

    target: str
    # Merged, the earlier layer winning. A writable tree has one, which holds the changes once the session is closed.
    layers: tuple[Path, ...]
    version: int = 0
    writable: bool = False


@dataclass(frozen=True)
class Launch:
    argv: tuple[str, ...]
    env: Mapping[str, str] = field(repr=False)
    # None is the process's HOME.
    cwd: str | None
    # Placed beforehand. The process can read these, and no other process's.
    trees: tuple[Tree, ...] = ()
    # None is a new directory that goes with the process.
    home: str | None = None
    # In a shared session, the owner of that HOME. Otherwise the process gets a uid that no other has.
    uid: int | None = None


@dataclass(frozen=True)
class Exit:
    # None if the sandbox itself went away.
    status: int | None
    # Whether the session ran into these limits while the process lived.
    hit_memory_limit: bool = False
    hit_pids_limit: bool = False


@dataclass(frozen=True)
class Usage:
    cpu_seconds: float
    memory_bytes: int


class Process(Protocol):
    stdin: asyncio.StreamWriter
    stdout: asyncio.StreamReader
    stderr: asyncio.StreamReader

    async def wait(self) -> None:
        """Return once the process has exited."""

    async def signal(self, number: int) -> None:
        """Send a signal to the process itself, and not to those that it started."""

    async def stop(self, grace_sec: float) -> Exit:
        """Close stdin, then SIGTERM, then SIGKILL all that it started. Its output ends after this."""

    def close(self) -> None:
        """Drop the streams, with whatever was not read."""

    async def usage(self) -> Usage | None: ...


class Session(Protocol):
    @property
    def accepting(self) -> bool:
        """Whether it can take another process."""

    async def place(self, trees: Sequence[Tree]) -> None:
        """Make the trees' current content available. Their layers must not change meanwhile."""

    async def run(self, launch: Launch, report: Report) -> Exit:
        """Run a command to completion, reporting each line of its output. Cancelled, it lasts until `close`."""

    async def start(self, launch: Launch) -> Process:
        """In a session that is kept for a shell, what a process leaves when it exits lasts until `close`."""

    async def usage(self) -> Usage | None: ...

    async def close(self) -> None:
        """End everything in the session. Nothing of it runs once this has returned."""


class Backend(Protocol):
    name: str
    abilities: Abilities

    async def check(self) -> dict[str, str]:
        """Raise BackendUnavailableError unless sessions can be opened and their plans enforced.

        Gives facts for people to read: its `version`, what enforces the `limits`, and what the `network` is.
        """

    async def find_image(self, plan: Plan) -> Image | None:
        """The plan's image, if it is here already."""

    async def fetch_image(self, name: str | None, report: Report) -> Image:
        """Pull the image, or build boxd's own."""

    async def build_image(self, base: str | None, report: Report, *, fresh: bool = False) -> Image: ...

    async def open(self, plan: SessionPlan, image: Image, trees: Sequence[Tree], gate: "Gate | None") -> Session:
        """Open a session. Trees that are writable or outside TREES must be named here.

        A private session's user is given its writable trees. A shared session leaves their owners as they are.

        A plan with hosts comes with its gate, which the caller closes after the session.
        """

    async def hand_over(self, directory: Path, user: User) -> None:
        """Make a directory of the daemon's, and all that sandboxes have written in it, that user's."""

    async def collect(self) -> None:
        """Give up the files that are kept for later sessions."""

    async def close(self) -> None: ...
