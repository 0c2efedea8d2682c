"""The sandboxes of an install, as the steps of a recipe see them."""

from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass, field

from boxd.backends import TREES, Exit, Image, Launch, Report, Session
from boxd.diagnostics import BoxKey, Fix, SetOption
from boxd.errors import DiskFullError, InstallFailedError
from boxd.policy.plan import Plan
from boxd.provision.install.missing_packages import what_the_index_lacks
from boxd.provision.install.runtime_signs import unmet_runtimes

# Where an installer has its HOME, and where it finds the programs that boxd gives it.
SCRATCH = f"{TREES}/scratch"
TOOLS = f"{TREES}/tools"

_KEPT_LINES = 20
_COMMAND_NOT_FOUND = 127
_SIGNS_OF_A_FULL_DISK = ("No space left on device", "ENOSPC")
_SIGNS_OF_A_MISSING_PYTHON = ("No interpreter found", "Python requirement", "requires a different Python")


@dataclass
class Layout:
    """What an install made, and so how to start the server. It is stored as the environment's metadata."""

    # Directories for PATH, relative to the environment and to the project.
    environment_bins: list[str] = field(default_factory=list)
    project_bins: list[str] = field(default_factory=list)
    # This stands in for argv[0], where only the installed package could tell the executable's name.
    program: str | None = None
    # A script of the project's that `program` is to run.
    script: str | None = None
    # Whether a setup has left files in its HOME, which the server's HOME must get.
    fills_home: bool = False
    # Whether the project's own package manager was asked for. Earlier releases installed every project with npm.
    follows_manager: bool = False
    # The project's files that the server must see as the install left them.
    replaced_files: list[str] = field(default_factory=list)
    # The project's node_modules directories.
    node_modules: list[str] = field(default_factory=list)
    # The release of Python that the command asked for, if it asked for one.
    python_release: str | None = None
    # A digest of each index that the user's settings named at the install. None if that is not known.
    users_indexes: list[str] | None = None
    # The release of Python that the virtual environment has, if there is one.
    venv_release: str | None = None
    # Those of `node_modules` that have links to local packages. None until this and `venv_release` are found out.
    linked_node_modules: list[str] | None = None
    # The day of the package's release, like "2025-04-25", if its dependencies were resolved as of then.
    held_back_to: str | None = None


@dataclass(frozen=True)
class Access:
    """The variables of one sandbox, and the files in its HOME. They hold whatever logins it may use."""

    env: Mapping[str, str] = field(repr=False)
    files: Mapping[str, str] = field(repr=False)


@dataclass
class InstallContext:
    """Where one part of a recipe is installed. Call `run` and `can_run` only inside `sandbox`."""

    # This opens a sandbox whose HOME is new and holds the given files.
    open_session: Callable[[Mapping[str, str]], AbstractAsyncContextManager[Session]]
    plan: Plan
    # The recipe's files, by their paths in the project.
    manifests: Mapping[str, bytes]
    image: Image
    # Where the environment and the project are, both here and when the server runs.
    environment: str
    project: str
    report: Report
    is_disk_full: Callable[[], Awaitable[bool]]
    layout: Layout
    _unmet_runtimes: dict[str, str] = field(init=False, default_factory=dict)
    _session: Session = field(init=False)
    _env: Mapping[str, str] = field(init=False, repr=False)

    @asynccontextmanager
    async def sandbox(self, access: Access, files: Mapping[str, str]) -> AsyncIterator[None]:
        """Open a sandbox for the steps in the block, with `files` in its HOME.

        No process of an earlier sandbox is left in this one, and no file but the project and the environment.
        """
        async with self.open_session({**access.files, **files}) as session:
            self._session = session
            usual_env = {"LANG": "C.UTF-8", "PATH": self.image.path, "TMPDIR": f"{SCRATCH}/tmp"}
            self._env = {**usual_env, **self.image.env, **access.env}
            yield

    async def can_run(self, *argv: str, cwd: str = SCRATCH) -> bool:
        """Run a command whose output does not matter, and tell whether it succeeded."""
        ending = await self._session.run(Launch(argv, self._env, cwd, home=SCRATCH), lambda line: None)
        return ending.status == 0

    async def run(
        self, *argv: str, cwd: str = SCRATCH, env: Mapping[str, str] | None = None, quiet: bool = False
    ) -> str:
        """Run one step, and return the last line of its output. With `quiet`, that is reported only if it fails."""
        last_lines: deque[str] = deque(maxlen=_KEPT_LINES)

        def report(line: str) -> None:
            last_lines.append(line)
            self._unmet_runtimes.update(unmet_runtimes(line).items())
            if not quiet:
                self.report(line)

        ending = await self._session.run(Launch(argv, {**self._env, **(env or {})}, cwd, home=SCRATCH), report)
        if ending.status == 0:
            return last_lines[-1] if last_lines else ""

        if quiet:
            for line in last_lines:
                self.report(line)
        output = "\n".join(last_lines)
        if any(sign in output for sign in _SIGNS_OF_A_FULL_DISK) and await self.is_disk_full():
            raise DiskFullError("install")
        error = self._failure(argv[0].rpartition("/")[2], ending, output)
        error.unmet_runtimes = self._unmet_runtimes
        raise error

    def _failure(self, program: str, ending: Exit, output: str) -> InstallFailedError:
        def failed(advice: str, *fixes: Fix) -> InstallFailedError:
            message = f"Installing the dependencies failed: {program} exited with status {ending.status}."
            return InstallFailedError(message, advice, fixes=fixes)

        if ending.limits_hit.memory or ending.limits_hit.pids:
            setting = "memory_mb" if ending.limits_hit.memory else "pids_limit"
            return failed(f"The install ran into its own limit. Raise {setting} under [install] in boxd.toml.")
        if ending.status == _COMMAND_NOT_FOUND:
            return failed(f"The sandbox ({self.image.name}) has no `{program}`.", *self.image.remedies)

        if any(sign in output for sign in _SIGNS_OF_A_MISSING_PYTHON):
            return failed(
                f"The sandbox ({self.image.name}) lacks the Python that is needed.",
                SetOption(BoxKey.PYTHON, purpose="To run it on another version"),
            )
        if "not a workspace member" in output:
            return failed(
                "The project must be the root of the workspace, and that must be under a mount root.",
                SetOption(BoxKey.HOST_PATH, purpose="To name that root"),
            )
        if "Failed to build" in output and f"file://{self.project}" in output:
            return failed(
                "The project did not build. If it need not be a package, set `package = false` under [tool.uv]."
            )
        if "--uploaded-prior-to" in output:
            return failed(
                "In this image a cutoff date needs pip 26 or later.",
                SetOption(BoxKey.IMAGE, purpose="To use a newer image"),
            )

        lacking = what_the_index_lacks(output)
        if lacking and self.plan.install_network:
            return InstallFailedError(
                f"Installing the dependencies failed: the index has {lacking}.",
                "Check the name and the version. It may be in another index than those under [install], need a login "
                "there, or be newer than a cutoff date. The log names any host that its install_network refused it.",
            )

        if self.plan.install_indexes:
            return failed(
                "The log has the installer's reason, and names any host that its install_network refused it. "
                "Correct the manifest or the command, or the index under [install]."
            )
        if self.plan.install_hosts is not None:
            return failed(
                "The log has the installer's reason, and names each host that its install_network refused it."
            )
        if not self.plan.install_network:
            return failed(
                "The log has the installer's reason. The install had no network, so no index could be reached.",
                SetOption(BoxKey.INSTALL_NETWORK, "indexes", purpose="To let it reach the indexes"),
            )
        return failed(
            "The log has the installer's reason. Correct the manifest or the command, or the index under [install]."
        )
