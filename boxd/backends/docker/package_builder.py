"""Makes an image by installing Debian packages in a container of another image.

`docker build` is not used, because its steps have the engine's whole network and its default privileges. This
container is a session's, with its limits, its seccomp profile and its gate. It differs only in that its root directory
is writable, and in that apt runs as root with the few capabilities that unpacking a package takes.
"""

import asyncio
import contextlib
import secrets
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

from boxd.backends import Image, Report
from boxd.backends.docker import apt, seccomp
from boxd.backends.docker.container_config import HOME_LABEL, BindMount, bind_mount, session_config
from boxd.backends.docker.engine import Engine
from boxd.backends.docker.helper import SessionHelper
from boxd.backends.docker.running_container import RunningContainer
from boxd.backends.local import files
from boxd.backends.local.gate_sockets import GateSockets, write_name_files
from boxd.backends.packages import PackageInstall
from boxd.diagnostics import BoxKey, SetOption
from boxd.errors import ImageUnavailableError
from boxd.model.config import MEGABYTE
from boxd.policy.plan import SessionPlan
from boxd.tasks import first_of, in_thread, run_uncancelled

# dpkg gives files to other users and groups, and apt downloads as a user of its own.
_CAPABILITIES = ["CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "SETGID", "SETUID", "KILL"]
_SIZE_CHECK_INTERVAL_SEC = 10
# Storing a large layer takes longer than the SDK waits for a reply.
_COMMIT_TIMEOUT_SEC = 1800


class PackageBuilder:
    """Adds packages to images. Each of its containers has a folder in `directory` for the files that it mounts."""

    def __init__(
        self,
        engine: Engine,
        helper: SessionHelper,
        directory: Path,
        home_id: str,
        network_for: Callable[[SessionPlan], Awaitable[str]],
    ) -> None:
        self._engine = engine
        self._helper = helper
        self._directory = directory
        self._home_id = home_id
        self._network_for = network_for

    async def build(self, base: Image, install: PackageInstall, report: Report) -> str:
        """Return the id of a new image that has the packages, or that of `base` if it has them already."""
        plan = SessionPlan(None, install.network, install.limits, private=True, read_only_root=False, is_install=True)
        directory = self._directory / secrets.token_hex(6)
        container = RunningContainer(self._engine, f"boxd-{directory.name}", plan, base)

        cleanup = contextlib.AsyncExitStack()
        cleanup.push_async_callback(in_thread, files.remove, directory)
        cleanup.push_async_callback(container.remove)
        try:
            mounts = await in_thread(_lay_out, directory, container.name, install)
            await self._start(container, plan, base, mounts)
            package_manager = apt.Apt(container, base, install, report)
            missing = await package_manager.find_missing(install.packages)
            if not missing:
                return base.base_id or base.id

            if install.open_gate:
                gate_sockets = GateSockets(install.open_gate(await package_manager.sources()))
                cleanup.push_async_callback(gate_sockets.close)
                run_helper = partial(self._helper.run_gate_helper, container.name, directory / "gate")
                await gate_sockets.open(directory / "gate", run_helper)
            elif not install.network:
                raise ImageUnavailableError(
                    f"{', '.join(missing)} cannot be added to {base.name}, because install_network is off.",
                    fixes=[SetOption(BoxKey.INSTALL_NETWORK, "indexes", purpose="To let it reach the package sources")],
                )

            await first_of(package_manager.install(missing), self._watch_size(container, install.max_size_mb))
            await self._check_size(container, install.max_size_mb)
            report("Storing the image")
            return await self._commit(container)
        finally:
            await run_uncancelled(cleanup.aclose())

    async def _start(
        self, container: RunningContainer, plan: SessionPlan, base: Image, mounts: list[BindMount]
    ) -> None:
        info = await self._engine.check()
        config = session_config(
            plan,
            base,
            mounts,
            home_id=self._home_id,
            network=await self._network_for(plan),
            host_cpus=info["NCPU"],
            seccomp_profile=seccomp.profile(setuid_rule=False, openat2=True),
        )
        # An exec gets these capabilities only in a container whose own user is root.
        config["User"] = "0:0"
        config["HostConfig"]["CapAdd"] = _CAPABILITIES
        await container.start(config)

    async def _watch_size(self, container: RunningContainer, max_mb: int) -> None:
        while True:
            await asyncio.sleep(_SIZE_CHECK_INTERVAL_SEC)
            await self._check_size(container, max_mb)

    async def _check_size(self, container: RunningContainer, max_mb: int) -> None:
        found = await self._engine.call(lambda api: api.containers(size=True, filters={"name": container.name}))
        if any(each.get("SizeRw", 0) > max_mb * MEGABYTE for each in found):
            raise ImageUnavailableError(
                f"box.packages: they take more than limits.max_cache_mb ({max_mb} MB).",
                "Ask for fewer, or raise that limit in boxd.toml.",
            )

    async def _commit(self, container: RunningContainer) -> str:
        # A container that someone makes from the image by hand must not pass for one of this daemon's.
        settings = {"Labels": {HOME_LABEL: ""}}
        committed = await self._engine.call_with_timeout(
            lambda api: api.commit(container.name, conf=settings), _COMMIT_TIMEOUT_SEC
        )
        return str(committed["Id"])


def _lay_out(directory: Path, hostname: str, install: PackageInstall) -> list[BindMount]:
    """Make a container's files on the host, and return the mounts that bring them in. This blocks."""
    (directory / "gate").mkdir(parents=True)
    targets = {}
    if install.certificates:
        certificates = directory / "certificates.pem"
        certificates.write_text(install.certificates)
        targets[certificates] = apt.CERTIFICATES
    if install.open_gate:
        name_files = write_name_files(directory, hostname)
        targets[name_files.resolv_conf] = "/etc/resolv.conf"
        targets[name_files.hosts] = "/etc/hosts"
    return [bind_mount(file, target, writable=False) for file, target in targets.items()]
