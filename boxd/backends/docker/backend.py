"""The Docker backend itself, which checks the engine and opens sessions on it."""

import asyncio
import contextlib
import os
import re
import secrets
from collections.abc import Callable, Sequence
from operator import methodcaller
from pathlib import Path

from boxd.backends import Egress, Health, Image, SessionFiles
from boxd.backends.docker import read_only, seccomp
from boxd.backends.docker.cgroup_access import CgroupAccess
from boxd.backends.docker.cgroup_ways import CgroupWays
from boxd.backends.docker.container_config import HELPER_LABEL, HOME_LABEL, BindMount, ContainerConfig, session_config
from boxd.backends.docker.disk_meter import DiskMeter
from boxd.backends.docker.engine import Engine, EngineRefusedError
from boxd.backends.docker.helper import SessionHelper
from boxd.backends.docker.images import DockerImages
from boxd.backends.docker.network import ensure_isolated_network
from boxd.backends.docker.one_shot import OneShotRunner
from boxd.backends.docker.ownership import OwnerChanger
from boxd.backends.docker.package_builder import PackageBuilder
from boxd.backends.docker.package_images import DockerPackageImages
from boxd.backends.docker.session import CannotDivideError, DockerSession
from boxd.backends.local import files, setuid, submounts
from boxd.backends.local.storage import LocalStorage
from boxd.errors import BoxdError
from boxd.model.config import Config
from boxd.model.home import Home
from boxd.policy.plan import Capabilities, SessionPlan, User
from boxd.policy.planner import path_policy
from boxd.tasks import in_thread, run_uncancelled

_RUNTIME_NEEDS_OPENAT2 = re.compile(r"unsafe procfs detected: openat2 \S+ function not implemented")


class DockerBackend:
    """The `Backend` of the engine at `socket`. `on_use` is called whenever it has opened a session."""

    name = "docker"
    capabilities = Capabilities(images=True, shared_sessions=True, any_user=True)

    def __init__(
        self,
        socket: Path,
        home: Home,
        config: Callable[[], Config],
        own_files: Sequence[Path],
        on_use: Callable[[], None],
    ) -> None:
        self._home_id = home.id
        self._config = config
        self._own_files = own_files
        self._on_use = on_use
        self._directory = home.state / "sessions"
        files.make_empty_directory(self._directory)

        self._engine = Engine(socket)
        one_shot_runner = OneShotRunner(self._engine, home.id)
        self._helper = SessionHelper(one_shot_runner, self._directory / "helper")
        self._owner_changer = OwnerChanger(one_shot_runner, self._directory / "chown")
        self._cgroup_ways = CgroupWays(one_shot_runner, self._directory / "limits")
        self.images = DockerImages(self._engine, config, self._check_engine_once)
        builder = PackageBuilder(self._engine, self._helper, self._directory, home.id, self._network_for)
        self.package_images = DockerPackageImages(self._engine, builder, home.id)
        homes = home.state / "homes"
        self._meter = DiskMeter(one_shot_runner, self._helper.python_job, homes, self._directory / "meter")
        measure_as_root = self._meter.measure if os.geteuid() != 0 else None
        self.storage = LocalStorage(home.state, self._hand_over, any_user=True, measure_as_root=measure_as_root)

        # This is 0 until the engine has first been found healthy.
        self._host_cpus = 0
        self._runtime_needs_openat2 = False
        self._engine_setup = asyncio.Lock()

    async def health(self) -> Health:
        async with self._engine_setup:
            info = await self._engine.check()
            if not self._host_cpus:
                await self._remove_old_containers()
            self._host_cpus = info["NCPU"]
        limits = f"cgroups v{info.get('CgroupVersion', 1)}"
        if not self._cgroup_ways.to_try():
            limits += ", with a container for each process"
        return Health(
            version=str(info.get("ServerVersion")),
            limits=limits,
            network="a bridge of boxd's own: all that the host reaches, but not its loopback or other sessions",
            shares_loopback=False,
        )

    async def open(self, plan: SessionPlan, image: Image, files: SessionFiles, egress: Egress | None) -> DockerSession:
        """Start a container for the session.

        runc 1.2.8 and 1.3.3 cannot start a container that is refused openat2, as the setuid rule would have it. There a
        session gets that call if all that it can write is in the daemon's state, where no other user of the host can
        reach a file. Any other session is refused.
        """
        has_setuid_rule = setuid.applies_to(plan)
        may_have_openat2 = not any(mount.writable for mount in plan.mounts)
        has_openat2 = not has_setuid_rule or (may_have_openat2 and self._runtime_needs_openat2)
        try:
            profile = seccomp.profile(setuid_rule=has_setuid_rule, openat2=has_openat2)
            return await self._open_divided_if_possible(plan, image, files, egress, profile)
        except EngineRefusedError as error:
            if has_openat2 or not _RUNTIME_NEEDS_OPENAT2.search(error.explanation):
                raise
            if not may_have_openat2:
                error.advice = "Update runc. With this version, boxd cannot keep setuid files out of a writable mount."
                raise

        self._runtime_needs_openat2 = True
        return await self.open(plan, image, files, egress)

    async def aclose(self) -> None:
        await self._meter.close()
        await self._engine.retry_removals()
        self._engine.close()

    async def _open_divided_if_possible(
        self, plan: SessionPlan, image: Image, files: SessionFiles, egress: Egress | None, seccomp_profile: str
    ) -> DockerSession:
        """Open a session whose processes get cgroups of their own, or else one that has the limits of one process."""
        # The steps of an install share their limits, and end with their container.
        is_for_an_install = plan.is_install or bool(files.workspaces)
        for access in [] if is_for_an_install else self._cgroup_ways.to_try():
            try:
                return await self._open(plan, image, files, egress, seccomp_profile, access)
            except CannotDivideError as error:
                self._cgroup_ways.note_failure(access, error.message)
        return await self._open(plan, image, files, egress, seccomp_profile, None)

    async def _open(
        self,
        plan: SessionPlan,
        image: Image,
        session_files: SessionFiles,
        egress: Egress | None,
        seccomp_profile: str,
        cgroup_access: CgroupAccess | None,
    ) -> DockerSession:
        """Open a session with this seccomp profile, and check its mounts. If that fails, nothing is left behind."""
        await self._engine.retry_removals()
        network = await self._network_for(plan)

        found = await in_thread(submounts.find, plan.mounts, lambda: path_policy(self._config(), self._own_files))
        read_only_submounts = read_only.choose(found, plan.mounts)

        def make_config(session_mounts: list[BindMount]) -> ContainerConfig:
            return session_config(
                plan,
                image,
                [*session_mounts, *read_only.bind_mounts(read_only_submounts)],
                home_id=self._home_id,
                network=network,
                host_cpus=self._host_cpus,
                seccomp_profile=seccomp_profile,
                is_divided=cgroup_access is not None,
                has_ipv6=os.path.isdir("/proc/sys/net/ipv6"),
            )

        directory = self._directory / secrets.token_hex(6)
        session = DockerSession(
            self._engine,
            self.storage,
            plan,
            image,
            session_files,
            directory,
            has_fifos=self._config().docker_stdio == "fifo",
            cgroup_access=cgroup_access,
            host_cpus=self._host_cpus,
        )
        try:
            await session.open(make_config)
            if read_only_submounts:
                mount_table = await self._helper.read_mount_table(session.container_name)
                read_only.verify(read_only_submounts, submounts.parse_table(mount_table))
            if egress:
                await session.connect_to(egress, self._helper)
            if plan.ports:
                session.allow_connections(self._helper)
        except BaseException as error:
            with contextlib.suppress(BoxdError):
                await run_uncancelled(session.aclose())
            if isinstance(error, EngineRefusedError) and str(self._directory) in error.explanation:
                error.advice = "The engine must see boxd's state at the same path as the daemon does. Move BOXD_HOME."
            raise

        self._on_use()
        return session

    async def _network_for(self, plan: SessionPlan) -> str:
        """Return the id of the Docker network that a container with this plan joins, or "none"."""
        if not plan.network:
            return "none"
        async with self._engine_setup:
            return await self._engine.call(ensure_isolated_network)

    async def _check_engine_once(self) -> None:
        if not self._host_cpus:
            await self.health()

    async def _remove_old_containers(self) -> None:
        """Remove the containers that an earlier run of this daemon has left.

        If it died between making a container and starting it, that container would never remove itself.
        """
        for label in (HOME_LABEL, HELPER_LABEL):
            of_this_daemon = {"label": f"{label}={self._home_id}"}
            listing = methodcaller("containers", all=True, filters=of_this_daemon)
            for container in await self._engine.call(listing):
                await self._engine.remove(container["Id"])

    async def _hand_over(self, directory: Path, user: User) -> None:
        """Make `user` the owner of a directory and of all that is in it, unless the directory is theirs already."""
        if directory.stat().st_uid == user.uid:
            return
        if os.geteuid() == 0:
            await in_thread(files.hand_over, directory, user)
        else:
            await self._owner_changer.hand_over(directory, user)
