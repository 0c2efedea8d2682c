"""Opens sessions on a Docker engine."""

import asyncio
import contextlib
import os
import re
import secrets
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import docker

from boxd.backends import Image, Report, Tree
from boxd.backends.docker import images, read_only, seccomp
from boxd.backends.docker.container import HOME_LABEL, container_config
from boxd.backends.docker.engine import Engine, EngineRefusedError
from boxd.backends.docker.helper import Helper
from boxd.backends.docker.ownership import OwnerChanger
from boxd.backends.docker.session import DockerSession
from boxd.backends.local import files, setuid, submounts
from boxd.errors import BackendUnavailableError, BoxdError
from boxd.gate import Gate
from boxd.model.config import Config
from boxd.policy.plan import Abilities, Plan, SessionPlan, User
from boxd.policy.planner import path_policy
from boxd.tasks import in_thread, run_uncancelled

# Every daemon on the engine uses this one network, on which no container can reach another.
_NETWORK = "boxd-isolated"
_NEIGHBOUR_TRAFFIC = "com.docker.network.bridge.enable_icc"
_MTU = "com.docker.network.driver.mtu"
_RUNTIME_NEEDS_OPENAT2 = re.compile(r"unsafe procfs detected: openat2 \S+ function not implemented")


class DockerBackend:
    name = "docker"
    abilities = Abilities(images=True, shared_sessions=True, any_user=True)

    def __init__(
        self,
        socket: Path,
        directory: Path,
        home_id: str,
        config: Callable[[], Config],
        on_use: Callable[[], None],
        own_files: Sequence[Path],
    ) -> None:
        self._own_files = own_files
        self._on_use = on_use
        self._engine = Engine(socket)
        self._helper = Helper(self._engine, directory / "helper", home_id)
        self._owner_changer = OwnerChanger(self._engine, directory / "chown", home_id)
        self._directory = directory
        self._home_id = home_id
        self._config = config
        self._host_cpus = 0
        self._runtime_needs_openat2 = False
        self._lock = asyncio.Lock()
        files.remove(directory)
        directory.mkdir()

    async def check(self) -> dict[str, str]:
        async with self._lock:
            info = await self._engine.describe()
            if not self._host_cpus:
                # A daemon that died between making a container and starting it leaves one that never ends.
                mine = {"label": f"{HOME_LABEL}={self._home_id}"}
                for found in await self._engine.call(lambda api: api.containers(all=True, filters=mine)):
                    await self._engine.remove(found["Id"])
            self._host_cpus = info["NCPU"]
        return {
            "version": str(info.get("ServerVersion")),
            "limits": f"cgroups v{info.get('CgroupVersion', 1)}",
            "network": "a bridge of boxd's own: all that the host reaches, but not its loopback or other sessions",
        }

    async def find_image(self, plan: Plan) -> Image | None:
        if not self._host_cpus:
            await self.check()
        return await images.find(self._engine, plan.session.image or images.own_image_name(self._config().base_image))

    async def fetch_image(self, name: str | None, report: Report) -> Image:
        return await (images.pull(self._engine, name, report) if name else self.build_image(None, report))

    async def build_image(self, base: str | None, report: Report, *, fresh: bool = False) -> Image:
        config = self._config()
        settings = {**os.environ, **config.install.env}
        # The builder keeps these arguments out of the image and its history.
        arguments = {
            key.lower(): value
            for key, value in settings.items()
            if key.lower() in ("http_proxy", "https_proxy", "no_proxy")
        }
        if base := base or config.base_image:
            arguments["BASE"] = base
        return await images.build(
            self._engine, images.own_image_name(config.base_image), arguments, report, fresh=fresh
        )

    async def open(self, plan: SessionPlan, image: Image, trees: Sequence[Tree], gate: Gate | None) -> DockerSession:
        """runc 1.2.8 and 1.3.3 cannot start a container that is refused openat2, as the setuid rule would have it.

        There a session gets that call if all that it can write is in the daemon's state, where no other user of the
        host can reach a file. Any other session is refused.
        """
        has_setuid_rule = setuid.applies_to(plan)
        may_have_openat2 = not any(mount.writable for mount in plan.mounts)
        has_openat2 = not has_setuid_rule or (may_have_openat2 and self._runtime_needs_openat2)
        try:
            profile = seccomp.profile(setuid_rule=has_setuid_rule, openat2=has_openat2)
            return await self._open(plan, image, trees, gate, profile)
        except EngineRefusedError as error:
            if has_openat2 or not _RUNTIME_NEEDS_OPENAT2.search(error.explanation):
                raise
            if not may_have_openat2:
                error.advice = "Update runc. With this version, boxd cannot keep setuid files out of a writable mount."
                raise
        self._runtime_needs_openat2 = True
        return await self.open(plan, image, trees, gate)

    async def _open(
        self, plan: SessionPlan, image: Image, trees: Sequence[Tree], gate: Gate | None, seccomp_profile: str
    ) -> DockerSession:
        await self._engine.sweep()
        network = "none"
        if plan.network:
            async with self._lock:
                network = await self._engine.call(_isolated_network)

        found = await in_thread(submounts.find, plan.mounts, lambda: path_policy(self._config(), self._own_files))
        below = read_only.choose(found, plan.mounts)

        def configure(binds: list[dict[str, Any]]) -> dict[str, Any]:
            binds = [*binds, *read_only.binds(below)]
            return container_config(
                plan,
                image,
                binds,
                home_id=self._home_id,
                network=network,
                host_cpus=self._host_cpus,
                seccomp_profile=seccomp_profile,
            )

        session = DockerSession(
            self._engine, plan, image, self._directory / secrets.token_hex(6), self._config().docker_stdio == "fifo"
        )
        try:
            await session.open(trees, configure)
            if below:
                read_only.verify(below, submounts.parse_table(await self._helper.mount_table(session.name)))
            if gate:
                await session.connect_to(gate, self._helper)
        except BaseException as error:
            with contextlib.suppress(BoxdError):
                await run_uncancelled(session.close())
            if isinstance(error, EngineRefusedError) and str(self._directory) in error.explanation:
                error.advice = "The engine must see boxd's state at the same path as the daemon does. Move BOXD_HOME."
            raise
        self._on_use()
        return session

    async def hand_over(self, directory: Path, user: User) -> None:
        if directory.stat().st_uid == user.uid:
            return
        if os.geteuid() == 0:
            await in_thread(files.hand_over, directory, user)
        else:
            await self._owner_changer.hand_over(directory, user)

    async def collect(self) -> None:
        """Each session has its own copies, which go with it."""

    async def close(self) -> None:
        await self._engine.sweep()
        self._engine.close()


def _isolated_network(api: docker.APIClient) -> str:
    def existing() -> list[dict[str, Any]]:
        return [network for network in api.networks(names=[_NETWORK]) if network["Name"] == _NETWORK]

    found = existing()
    if not found:
        # A new network would not inherit the engine's --mtu, and large packets would be lost.
        usual = {key: value for bridge in api.networks(names=["bridge"]) for key, value in bridge["Options"].items()}
        options = {_NEIGHBOUR_TRAFFIC: "false", _MTU: usual.get(_MTU, "1500")}
        try:
            api.create_network(_NETWORK, driver="bridge", options=options, check_duplicate=True)
        except docker.errors.APIError:
            if not existing():  # Otherwise another daemon was quicker.
                raise
        found = existing()
    network = min(found, key=lambda network: str(network["Created"]))
    if network["Driver"] != "bridge" or network["Options"].get(_NEIGHBOUR_TRAFFIC) != "false":
        raise BackendUnavailableError(
            f"The Docker network {_NETWORK} lets its containers reach each other.",
            f"Run `docker network rm {_NETWORK}`, and boxd will make it anew.",
        )
    return str(network["Id"])
