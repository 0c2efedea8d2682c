"""A session on Docker: one container, the files that it is given, and the processes in it."""

import asyncio
import contextlib
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from boxd.backends import (
    ArtifactId,
    Egress,
    Exit,
    Image,
    Launch,
    LimitsHit,
    OwnedStream,
    Report,
    SessionFiles,
    Tree,
    Usage,
)
from boxd.backends.docker import host_tools, scripts
from boxd.backends.docker.cgroup_access import CgroupAccess
from boxd.backends.docker.cgroups import DividedCgroup
from boxd.backends.docker.container_config import BindMount, ContainerConfig, bind_mount, scratch_directories
from boxd.backends.docker.engine import Engine, EngineRefusedError
from boxd.backends.docker.helper import SessionHelper
from boxd.backends.docker.process import DockerProcess, ProcessIdentity
from boxd.backends.docker.process_limits import Allotment, ProcessLimits
from boxd.backends.docker.running_container import CHORE_TIMEOUT_SEC, RunningContainer
from boxd.backends.docker.shared_mount_dir import FifoDirectory, SharedMountDir
from boxd.backends.docker.stdio import EngineStdio, FifoStdio, Stdio
from boxd.backends.local import files, users
from boxd.backends.local.gate_sockets import GateSockets, write_name_files
from boxd.backends.local.sandbox_loopback import SandboxLoopback
from boxd.backends.local.storage import LocalSessionFiles, LocalStorage
from boxd.backends.local.tree_cache import LocalTree
from boxd.backends.protocol import SessionTakenError
from boxd.diagnostics import BoxKey, RaiseLimit
from boxd.errors import BoxdError, ProcessExitedError, SessionFailedError
from boxd.policy.plan import SessionPlan, User
from boxd.tasks import in_thread, run_uncancelled
from boxd.telemetry.lines import report_lines

# Each start leaves a line in the session's /etc/passwd, so a busy session is replaced now and then.
_MAX_STARTS = 1000
_LAUNCHED_PID = re.compile(rb"(\d+) %s$" % scripts.STARTED)
_CANNOT_FORK = re.compile("(?i)(can.?t|cannot) fork|temporarily unavailable")


@dataclass(frozen=True)
class _Login:
    """The directory that a process has to itself, and the variables that tell it its user, HOME and TMPDIR."""

    own_directory: str
    env: dict[str, str]


@dataclass(frozen=True)
class _Occupant:
    """One process of the session, from before it is launched until it has been killed."""

    number: int
    user: User
    login: _Login
    # The container's own counts, which are what tells of a process that has no allotment.
    limit_counts_before: Counter[str]
    allotment: Allotment | None = None


class CannotDivideError(SessionFailedError):
    """A container's cgroup could not be given children."""


class DockerSession:
    """The `Session` of one container. `directory` is for the files that it mounts, and goes with it.

    With `cgroup_access` the container is *divided*: each process gets a cgroup of its own. Without, the limits are the
    container's, and so it takes only one process, or the commands of one shell or one install.
    """

    has_hosts_loopback = False

    def __init__(
        self,
        engine: Engine,
        storage: LocalStorage,
        plan: SessionPlan,
        image: Image,
        session_files: SessionFiles,
        directory: Path,
        *,
        has_fifos: bool,
        cgroup_access: CgroupAccess | None,
        host_cpus: int,
    ) -> None:
        self._cgroup_access = cgroup_access
        self._host_cpus = host_cpus
        self._limits: ProcessLimits | None = None
        self._held = contextlib.AsyncExitStack()
        # The directories from which the files of a dead process are removed.
        self._scratch_directories: list[str] = []
        self._storage = storage
        self._plan = plan
        self._wrapper = image.wrapper
        self._directory = directory
        self._has_fifos = has_fifos
        self._files = LocalSessionFiles(storage, plan, session_files)
        self._container = RunningContainer(engine, f"boxd-{directory.name}", plan, image)
        self._mount_dir = SharedMountDir(directory / "trees", private=plan.private)
        self._gate_sockets: GateSockets | None = None
        self._loopback: SandboxLoopback | None = None
        self._is_closed = False

        # The user of all its processes. With None, each gets a user of its own.
        self._user = plan.user
        if self._user is None and plan.private and self._files.writable:
            self._user = users.user_for_writable_files()
        if self._user is None and plan.kept_for:
            self._user = users.new_user()
        # This is set in a shell's session, whose commands share it.
        self._shell_login: _Login | None = None
        self._start_count = 0

    @property
    def accepting(self) -> bool:
        has_reached_max_starts = self._start_count >= _MAX_STARTS and not self._shell_login
        has_room = self._plan.private or (self._limits is not None and self._limits.has_room)
        if not self._container.is_usable or not has_room or has_reached_max_starts:
            return False
        # A container keeps the directories that it has mounted, and would not see new ones made in their place.
        return self._directory.exists() and self._files.is_intact()

    @property
    def container_name(self) -> str:
        """The name by which the engine knows its container."""
        return self._container.name

    async def open(self, make_config: Callable[[list[BindMount]], ContainerConfig]) -> None:
        """Start the container, whose settings `make_config` makes from its mounts. Call `aclose` even if this fails.

        It raises CannotDivideError if its way to the cgroups does not work.
        """
        config = make_config(await in_thread(self._lay_out))
        if not self._plan.private:
            self._scratch_directories = scratch_directories(config)
        if self._cgroup_access:
            await self._start_divided(config, self._cgroup_access)
        else:
            await self._container.start(config)
        await self._check_mounts()

    async def connect_to(self, egress: Egress, helper: SessionHelper) -> None:
        """Carry the container's lookups and connections to its gate."""
        directory = self._directory / "gate"
        directory.mkdir()
        self._gate_sockets = GateSockets(egress)
        run_helper = partial(helper.run_gate_helper, self._container.name, directory)
        if not await self._gate_sockets.open(directory, run_helper):
            # The next connection then gets a new session, and so another try.
            self._container.is_retired = True

    def allow_connections(self, helper: SessionHelper) -> None:
        """Get ready for `connect`."""
        directory = self._directory / "ports"
        directory.mkdir()
        # The helper is root without capabilities, so the daemon's umask must not keep it out.
        directory.chmod(0o755)
        self._loopback = SandboxLoopback(directory, partial(helper.run_port_helper, self._container.name, directory))

    async def connect(self, port: int) -> OwnedStream | None:
        assert self._loopback
        return await self._loopback.connect(port)

    async def place(self, trees: Sequence[Tree]) -> None:
        await self._storage.artifacts.place(trees, self._mount_dir.cache)

    async def exec(self, launch: Launch) -> DockerProcess:
        if self._start_count and not self._limits and not self._plan.private:
            raise SessionTakenError("The session has no limits for another process.", "Connect again.")
        occupant = await self._with_allotment(self._new_occupant(launch))

        with contextlib.ExitStack() as on_failure:
            # The launch has a task of its own, so that a cancellation cannot leave a command half started.
            launching = asyncio.create_task(self._launch(launch, occupant, on_failure))
            try:
                outcome = await asyncio.shield(launching)
            except BaseException:
                await run_uncancelled(self._abandon(launching, occupant))
                raise
            if isinstance(outcome, DockerProcess):
                on_failure.pop_all()
                return outcome

        # The launch script failed, and `outcome` is what it printed.
        limits_hit = await run_uncancelled(self._reap(occupant))
        raise await self._launch_failure(limits_hit, outcome)

    async def run(self, launch: Launch, report: Report) -> Exit:
        assert self._user, "only a session with workspaces runs the steps of an install"
        assert not self._limits
        assert launch.cwd
        assert launch.home
        limit_counts_before = self._container.limit_counts()
        env = {"HOME": launch.home, "USER": self._accounts.add(self._user, launch.home), **launch.env}

        args = [launch.cwd, *self._wrapper, *launch.argv]
        command = await self._container.start_script(self._user, scripts.RUN_INSTALL_STEP, args, env)
        with contextlib.closing(command.stream):
            await report_lines(command.stream, report)

        status = await command.exit_status()
        if status is None:
            raise await self._container.failure("The sandbox ended while a command ran.", "")
        if status:
            await self._container.run_chore(self._user, scripts.PRINT_LIMIT_COUNTS)
        return Exit.from_status(status, self._container.limits_hit_since(limit_counts_before))

    async def export(self, target: str, artifact: ArtifactId) -> None:
        await run_uncancelled(self.aclose())
        await self._files.export(target, artifact)

    async def usage(self) -> Usage | None:
        # The engine reads the same files, at many times the cost.
        return await self._limits.usage() if self._limits else await self._container.usage()

    async def root_size(self) -> int | None:
        return None if self._plan.read_only_root else await self._container.root_size()

    async def aclose(self) -> None:
        if self._is_closed:
            return
        if self._loopback:
            await self._loopback.close()
        if self._limits:
            await self._limits.close()
        try:
            await self._container.remove()
        finally:
            await self._held.aclose()
            if self._gate_sockets:
                await self._gate_sockets.close()
            self._files.close()
            await in_thread(files.remove, self._directory)
        self._is_closed = True

    def _lay_out(self) -> list[BindMount]:
        """Make the session's files on the host, and return the mounts that bring them in. This blocks."""
        self._directory.mkdir()
        self._accounts = users.Accounts(self._directory, runs_as_root=bool(self._user and self._user.uid == 0))
        if self._user and self._plan.kept_for:
            self._shell_login = self._log_in(self._user, None)
        # The volumes of a shared session each have an owner of their own.
        if self._user and self._plan.private:
            for writable in self._files.writable:
                files.hand_over(writable.source, self._user)

        mounts = self._mount_dir.lay_out(self._files)
        if self._plan.entry_point:
            host_tools.copy_to(self._mount_dir.directory)

        etc_files = [self._accounts.passwd, self._accounts.group]
        if self._plan.hosts is not None:
            name_files = write_name_files(self._directory, self._container.name)
            etc_files += [name_files.resolv_conf, name_files.hosts]
        return mounts + [bind_mount(file, f"/etc/{file.name}", writable=False) for file in etc_files]

    async def _start_divided(self, config: ContainerConfig, access: CgroupAccess) -> None:
        """Start the container, and make its cgroup ready for the first process."""
        # A helper takes as long to start as the container does, so the two start together.
        self._held.push_async_callback(access.release)
        holding = asyncio.create_task(access.hold())
        try:
            await self._container.start(config)
        finally:
            await run_uncancelled(asyncio.gather(holding, return_exceptions=True))

        try:
            holding.result()
            found = await self._container.locate()
            divided = await DividedCgroup.divide(access, found.id, found.init_pid)
            limits = ProcessLimits(divided, self._plan, self._host_cpus)
            await limits.prepare()
        except (OSError, EngineRefusedError) as error:
            if await self._container.has_ended():
                raise await self._container.failure("The container has stopped.", "") from None
            raise CannotDivideError(str(error)) from None
        self._limits = limits

    async def _with_allotment(self, occupant: _Occupant) -> _Occupant:
        """Give a process its cgroup, if the container is divided."""
        if not self._limits:
            return occupant
        try:
            allotment = await self._limits.allot()
            is_full = self._shell_login and await allotment.cgroup.count_threads() >= self._plan.limits.pids_limit
        except OSError as error:
            self._container.is_retired = True
            raise SessionFailedError(f"The process could not be given its limits: {error}.", "Connect again.") from None
        if is_full:
            raise await self._launch_failure(LimitsHit(pids=True), "")
        return replace(occupant, allotment=allotment)

    async def _check_mounts(self) -> None:
        """Check that each mount shows the very file or directory that the policy allowed.

        The engine looked each path up again, and a link may have been swapped in since the policy did.
        """
        if not self._plan.mounts:
            return
        assert self._user
        targets = [mount.target for mount in self._plan.mounts]
        command = await self._container.start_script(self._user, scripts.PRINT_INODES, targets)
        result = await command.finish()
        if result.status != 0:
            raise await self._container.failure("The mounts could not be checked with `stat`.", result.output)

        identities = iter(result.output.split())
        for mount in self._plan.mounts:
            if next(identities, None) != f"{mount.source.device}:{mount.source.inode}":
                raise mount.source.changed()

    def _new_occupant(self, launch: Launch) -> _Occupant:
        """Choose the user and the directories for a process that is about to be launched."""
        self._start_count += 1
        user = self._user or users.new_user()
        if launch.volume and not self._plan.private:
            # It shares its uid with the other processes that have this volume, and so only its gid is its own.
            user = User(self._storage.volumes.owner_of(launch.volume.id), user.gid)
        login = self._shell_login or self._log_in(user, launch.home)
        return _Occupant(self._start_count, user, login, self._container.limit_counts())

    def _log_in(self, user: User, home: str | None) -> _Login:
        own_directory = users.new_process_directory()
        return _Login(own_directory, self._accounts.log_in(user, home or f"{own_directory}/home", own_directory))

    async def _launch(
        self, launch: Launch, occupant: _Occupant, on_failure: contextlib.ExitStack
    ) -> DockerProcess | str:
        """Run the launch script, and return the process, or else what the script printed before it failed."""
        fifos = await in_thread(self._admit, occupant, self._storage.artifacts.locate(launch.trees))
        stdio: Stdio = FifoStdio(fifos.on_the_host) if fifos else EngineStdio()
        on_failure.callback(stdio.close)

        is_in_a_shell = self._shell_login is not None
        script = scripts.LAUNCH_IN_A_SHELL if is_in_a_shell else scripts.LAUNCH
        args = [
            fifos.in_the_container if fifos else "",
            occupant.login.own_directory,
            launch.cwd or occupant.login.env["HOME"],
            users.umask(self._plan),
            *self._wrapper,
            *launch.argv,
        ]
        env = scripts.launch_environment({**occupant.login.env, **launch.env})
        command = await self._container.start_script(occupant.user, script, args, env, stdin=fifos is None)
        on_failure.callback(command.stream.close)

        output = await stdio.read_launch_output(command)
        launched = _LAUNCHED_PID.search(output)
        if not launched:
            return output.decode(errors="replace")
        pid = int(launched[1])
        pid_on_the_host = None
        if self._limits and occupant.allotment:
            try:
                pid_on_the_host = await self._limits.place(pid, occupant.allotment)
            except OSError as error:
                return f"It could not be put under its limits: {error}"

        await stdio.connect(command)
        # The launch script waits for this line, so nothing of the server's has run outside its limits.
        stdio.stdin.write(b"\n")

        identity = ProcessIdentity(occupant.user, pid, is_in_a_shell, occupant.allotment, pid_on_the_host)
        reap = partial(self._reap, occupant, shell_command_pid=identity.pid if is_in_a_shell else None)
        return DockerProcess(self._container, command, stdio, identity, reap)

    def _admit(self, occupant: _Occupant, trees: Sequence[LocalTree]) -> FifoDirectory | None:
        """Open its trees to a process, and make its FIFOs if it is to have them. This blocks."""
        self._mount_dir.admit(occupant.user, trees)
        return self._mount_dir.make_fifos(occupant.user, occupant.number) if self._has_fifos else None

    async def _abandon(self, launching: asyncio.Task[Any], occupant: _Occupant) -> None:
        """Kill a process whose launch has failed or was cancelled.

        A command that the engine is still starting would escape the kill, so the launch is given time to finish first.
        """
        await asyncio.wait([launching], timeout=CHORE_TIMEOUT_SEC / 2)
        if launching.cancel():
            self._container.is_retired = True
        await asyncio.gather(launching, return_exceptions=True)
        await self._reap(occupant)

    async def _reap(self, occupant: _Occupant, shell_command_pid: int | None = None) -> LimitsHit:
        """Kill a process and all that it started, and return the limits that were hit while it lived."""
        user = occupant.user
        allotment = occupant.allotment
        # This is read first, because the kill itself refuses forks.
        limits_hit = await allotment.limits_hit() if allotment else None

        if shell_command_pid is not None:
            await self._container.kill(user, scripts.KILL_SHELL_COMMAND, shell_command_pid)
        elif allotment and not self._shell_login:
            await self._end_allotment(user, allotment)
        else:
            await self._container.kill(user, scripts.KILL_UID)

        await in_thread(self._mount_dir.dismiss, user, occupant.number)
        return limits_hit or self._container.limits_hit_since(occupant.limit_counts_before)

    async def _end_allotment(self, user: User, allotment: Allotment) -> None:
        """Kill all that is in a process's cgroup, and remove its temporary files and then the cgroup."""
        assert self._limits
        try:
            await allotment.cgroup.kill()
        except TimeoutError:
            # What is left has been sent SIGKILL and is stuck in the kernel. Ending its neighbours would not free it.
            self._container.is_retired = True
        except OSError:
            await self._container.give_up()
            return
        await self._container.clean_up(user, self._scratch_directories)
        await self._limits.take_back(allotment)

    async def _launch_failure(self, limits_hit: LimitsHit, output: str) -> BoxdError:
        """Return the error for a launch script that failed. A session that is at its pids limit is retired."""
        if not limits_hit.pids and not _CANNOT_FORK.search(output):
            return await self._container.failure("The process could not be launched.", output)

        self._container.is_retired = True
        pids_limit = self._plan.limits.pids_limit
        return ProcessExitedError(
            f"The process could not start: its session is at pids_limit ({pids_limit}).",
            "Connect again for a new session.",
            fixes=[RaiseLimit(BoxKey.PIDS_LIMIT, pids_limit)],
            phase="start",
            log=output,
        )
