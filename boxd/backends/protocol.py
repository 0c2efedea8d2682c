"""What a backend, its sessions and their processes must do.

A server's start goes through these calls, in this order:

    image = await backend.images.find(plan)
    session = await backend.open(plan.session, image, files, egress)
    await session.place(launch.trees)
    process = await session.exec(launch)
    await process.wait()
    ending = await process.stop(grace_sec)
    process.close()
    await session.aclose()

An install opens a session with workspaces instead, calls `run` for each of its steps, and then calls `export`.

Every path here is a path inside a sandbox. Files are named by the ids of `boxd.backends.storage`. A method that fails
raises a BoxdError that says what to do about it. tests/contract holds each backend to what the docstrings promise.
"""

import signal
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Protocol, Self

from boxd.backends.egress import Egress
from boxd.backends.packages import PackageInstall, Packages
from boxd.backends.storage import ArtifactId, Layer, Storage, VolumeLoan
from boxd.backends.streams import ByteReader, ByteWriter, OwnedStream
from boxd.diagnostics import Fix
from boxd.errors import SessionFailedError
from boxd.policy.plan import Capabilities, Plan, SessionPlan

# The directory of a sandbox in which trees appear, unless they must stand elsewhere.
TREES = "/boxd"
# The directory of a sandbox in which volumes appear.
HOMES = f"{TREES}/homes"

# A function that is given each line of a slow job's output.
Report = Callable[[str], None]


@dataclass(frozen=True)
class Health:
    """The facts about a backend that works. `GET /v1/daemon` and `boxd doctor` show them."""

    version: str
    # What enforces the limits, such as "cgroups v2".
    limits: str
    # What `network = "on"` reaches, in words.
    network: str
    # Whether a sandbox with a network finds the daemon's machine at 127.0.0.1. If not, it finds it at its gateway.
    shares_loopback: bool


@dataclass(frozen=True)
class Tree:
    """A read-only directory of a sandbox, which shows the merged content of some layers."""

    target: str
    # Where two layers have the same path, the earlier one wins.
    layers: tuple[Layer, ...]


@dataclass(frozen=True)
class Image:
    """The programs that a sandbox has before anything is installed."""

    # A digest that changes whenever the content does. An environment is used only with the image that built it.
    id: str
    name: str
    # The value of PATH that finds its programs.
    path: str
    # What to do about a program that it lacks.
    remedies: tuple[Fix, ...]
    entrypoint: tuple[str, ...] = ()
    default_args: tuple[str, ...] = ()
    workdir: str | None = None
    # The directories that it expects to be writable.
    volumes: tuple[str, ...] = ()
    # The variables that its programs need. A server's own `env` wins over them.
    env: Mapping[str, str] = field(default_factory=dict)
    # The programs that boxd has added to it, such as another version of Node. Installs and servers both get them.
    trees: tuple[Tree, ...] = ()
    # The id of the image that the backend is to run, if that is not `id`. It differs where `id` counts the programs
    # that boxd has added, and where an install has a compiler.
    base_id: str | None = None
    # On a backend without images: the host's other installations of Python or Node that it uses, by their executables.
    host_runtimes: tuple[str, ...] = ()
    # The words that go before each command of a session. They name a program in `trees`, which becomes that command.
    wrapper: tuple[str, ...] = ()


@dataclass(frozen=True)
class Workspace:
    """A writable directory of a private session, whose content comes back by `Session.export`."""

    target: str
    # What it holds at first. The session uses this artifact up, and afterwards the caller may only delete it.
    content: ArtifactId


@dataclass(frozen=True)
class SessionFiles:
    """The files that a backend must know of when it opens a session, because mounts cannot be added later."""

    # The trees of the first process. Later processes may bring other trees, if those lie inside TREES.
    trees: tuple[Tree, ...] = ()
    workspaces: tuple[Workspace, ...] = ()
    # The first process's kept HOME. A shared session also serves all the other volumes of its agent's group.
    volume: VolumeLoan | None = None


@dataclass(frozen=True)
class Launch:
    """What to run in a session, and which files it gets."""

    argv: tuple[str, ...]
    env: Mapping[str, str] = field(repr=False)
    # None stands for the process's HOME.
    cwd: str | None
    # The process can read these, and not the trees of the session's other processes.
    trees: tuple[Tree, ...] = ()
    # The path of its HOME. None gives it a new directory, which goes when the process does.
    home: str | None = None
    # The volume that `home` is on, if it is a kept one. No other server's process can read it.
    volume: VolumeLoan | None = None


class ExitReason(Enum):
    """Why a process ended."""

    # It exited, or a signal other than those below ended it.
    EXITED = auto()
    # It was killed because it had reached its memory limit.
    OUT_OF_MEMORY = auto()
    # `Process.stop` had to kill it.
    STOPPED = auto()
    # Its sandbox went away, as when the engine is restarted.
    SESSION_LOST = auto()


@dataclass(frozen=True)
class LimitsHit:
    """The limits that a process ran into, with all that it started. The commands of a shell share their limits."""

    memory: bool = False
    pids: bool = False


@dataclass(frozen=True)
class Exit:
    """How a process ended."""

    reason: ExitReason
    # The status as a shell gives it, with 128 added to the number of a signal. None if it is not known.
    status: int | None = None
    limits_hit: LimitsHit = LimitsHit()
    # A sentence that says why the session was lost, if the backend knows.
    cause: str = ""

    @classmethod
    def from_status(cls, status: int | None, limits_hit: LimitsHit) -> Self:
        """Describe a process that ended without being killed by `stop`. With no status, its sandbox went away."""
        if status is None:
            return cls(ExitReason.SESSION_LOST, None, limits_hit)
        if limits_hit.memory and status == 128 + signal.SIGKILL:
            return cls(ExitReason.OUT_OF_MEMORY, status, limits_hit)
        return cls(ExitReason.EXITED, status, limits_hit)


@dataclass(frozen=True)
class Usage:
    """The CPU time that something has used so far, and the memory that it uses now."""

    cpu_seconds: float
    memory_bytes: int


class SessionTakenError(SessionFailedError):
    """A session that was opened for several processes turned out to have limits for only one, and has that one."""


class Process(Protocol):
    """A running command, together with all the processes that it starts."""

    @property
    def stdin(self) -> ByteWriter:
        """The command's input."""

    @property
    def stdout(self) -> ByteReader:
        """The command's output. It ends after `stop` at the latest."""

    @property
    def stderr(self) -> ByteReader:
        """The command's error output. The caller must read it, or the command may block."""

    async def wait(self) -> None:
        """Wait until the command itself has exited.

        What it started may still run, so call `stop` afterwards, which also tells how it ended. It may be cancelled.
        """

    async def signal(self, number: signal.Signals) -> None:
        """Send a signal to the command itself, and not to the processes that it started.

        It does nothing if the command has exited.
        """

    async def stop(self, grace_sec: float) -> Exit:
        """End the command and all that it started, and return how the command ended.

        This closes stdin and waits for `grace_sec`, sends SIGTERM and waits again, and then kills what is left. Call it
        once for every process, even for one that has exited, and do not cancel it.
        """

    def close(self) -> None:
        """Drop the streams, with whatever was not read. Call it after `stop`."""

    async def limits_hit(self) -> LimitsHit:
        """Tell which limits it has run into so far, as far as that is cheap to find out. It raises nothing."""

    async def usage(self) -> Usage | None:
        """Measure the command and all that it started. The result is None if they cannot be measured, or are gone."""


class Session(Protocol):
    """A sandbox that enforces one session plan, in which commands can run."""

    @property
    def accepting(self) -> bool:
        """Whether it can take another process, after its first. Once this is false, it stays false."""

    @property
    def has_hosts_loopback(self) -> bool:
        """Whether its loopback is that of the daemon's machine. What listens there needs no `connect` to be reached."""

    async def place(self, trees: Sequence[Tree]) -> None:
        """Make the current content of these trees available to the commands that name them.

        Call it before each `exec` or `run`. Once it has returned, deleting an artifact takes nothing from the session.
        """

    async def exec(self, launch: Launch) -> Process:
        """Start a command, and return once it runs.

        The plan's limits hold for it and all that it starts, whatever the session's other processes use. Only the
        commands of a shell share them.

        A program that does not exist gives a process that exits with status 127. If this fails or is cancelled, nothing
        of the command is left running. In a session that is kept for a shell, whatever a command leaves running when
        it exits lasts until `aclose`. It raises SessionTakenError if the caller should try another session.
        """

    async def connect(self, port: int) -> OwnedStream | None:
        """Open a TCP connection to 127.0.0.1 inside the sandbox, or else to ::1. The result is None if nothing listens.

        Call it only after `exec`, for one of the plan's `ports`, and not if it `has_hosts_loopback`. It works whatever
        the plan's network is, and gives the sandbox no way out but this connection. It may be cancelled, and be called
        many times at once. After `aclose` the result is None, but what a program had sent can still be read from an
        earlier connection. It raises SessionFailedError if it cannot tell whether anything listens.
        """

    async def run(self, launch: Launch, report: Report) -> Exit:
        """Run one step of an install to its end, and report each line that it prints on either stream.

        Call it only in a session with workspaces, and give the launch a `cwd` and a `home`. It is cheaper than `exec`,
        because the step gets no input and nothing is cleaned up after it. So if this is cancelled, the step may run
        until `aclose`. It raises SessionFailedError if the sandbox goes away.
        """

    async def export(self, target: str, artifact: ArtifactId) -> None:
        """Store the content of the workspace at `target` as a new artifact.

        It first ends everything that runs in the session, so only `export` and `aclose` may follow. The artifact has
        only directories, links and plain files, and none of them is setuid. It raises InstallFailedError if the
        directories are nested too deeply.
        """

    async def usage(self) -> Usage | None:
        """Measure the whole session. The result is None if it cannot be measured."""

    async def root_size(self) -> int | None:
        """Return the bytes that were written to a writable root. The result is None if it has none, or is gone."""

    async def aclose(self) -> None:
        """End everything in the session, and remove what the session made.

        Nothing of it runs once this has returned. Call it for every session, and do not cancel it.
        """


class Images(Protocol):
    """The images that a backend can run."""

    async def find(self, plan: Plan) -> Image | None:
        """Look up the image that a plan needs. The result is None if it must be fetched first.

        It is called before every start, so it must be quick. It raises ImageUnavailableError if no image can serve.
        """

    async def fetch(self, name: str | None, report: Report, *, platform: str | None = None) -> Image:
        """Get the newest image of a name, and report the progress. None stands for boxd's own image.

        An image for another `platform` than the machine's must not become what `find` gives to a plan without one.
        It may be cancelled. It raises ImageUnavailableError if the image cannot be had.
        """

    async def comes_from_its_registry(self, plan: Plan) -> bool:
        """Tell whether the image that `find` gives came from the registry that `fetch` would ask. It may be slow."""

    async def digest_in_registry(self, name: str) -> str:
        """Ask an image's registry for the digest that its name has now, like `sha256:...`. Nothing is pulled.

        It raises ImageUnavailableError if the registry does not say, or if the backend runs no images.
        """

    async def restore(self, image: Image) -> None:
        """Undo a `fetch`, so that `find` again gives this image, which it gave before."""

    async def build(self, base: str | None, report: Report, *, fresh: bool) -> Image:
        """Build boxd's own image, on `base` or else on the configured base. With `fresh`, no cached step is used.

        It may be cancelled. It raises ImageUnavailableError if the build fails, or if the backend builds no images.
        """


class PackageImages(Protocol):
    """The images that are another image with Debian packages added. Only their `id` and `name` differ from its."""

    async def find(self, base: Image, packages: Packages) -> Image | None:
        """Look up such an image. The result is None if it must be made first.

        It is called before every start that asks for packages, so it must be quick. A backend that cannot add packages
        returns `base` if that has them, and otherwise raises ImageUnavailableError.
        """

    async def make(self, base: Image, install: PackageInstall, report: Report) -> Image:
        """Make an image that `find` did not have, within the bounds of `install`, and report the progress.

        It raises ImageUnavailableError. If it fails or is cancelled, it leaves nothing behind.
        """

    async def collect(self, kept_ids: Collection[str]) -> int:
        """Remove the images that this daemon has made, except for these and those in use. Return how many went."""


class Backend(Protocol):
    """A way to make sandboxes. A daemon has one, from its start until it stops."""

    @property
    def name(self) -> str:
        """Its name in the registry. Show it to people, and use `capabilities` to decide anything."""

    @property
    def capabilities(self) -> Capabilities:
        """What it can do. Policy refuses a spec that needs more, so `open` never gets such a plan."""

    @property
    def images(self) -> Images:
        """The images that it can run."""

    @property
    def package_images(self) -> PackageImages:
        """The images to which it has added packages."""

    @property
    def storage(self) -> Storage:
        """The files that it keeps for its sessions."""

    async def health(self) -> Health:
        """Check that sessions can be opened and their plans enforced, and return the facts for people to read.

        It raises BackendUnavailableError if not. It may be called at any time, and may succeed after it has failed.
        The first time that it succeeds, it also removes any sandboxes that an earlier daemon of this home has left.
        """

    async def open(self, plan: SessionPlan, image: Image, files: SessionFiles, egress: Egress | None) -> Session:
        """Open a session that enforces the plan.

        A plan with a host list comes with an `egress`, which is then the session's only way out. If this fails or is
        cancelled, it leaves nothing behind. Otherwise the caller must close the session.

        It raises BackendUnavailableError for a plan that it cannot enforce in full. It never opens a weaker session.
        """

    async def aclose(self) -> None:
        """Release what the backend holds. Call it last, once every session is closed."""
