"""Opens sessions with bubblewrap."""

import asyncio
import hashlib
import os
import secrets
import shutil
import stat
import subprocess
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from pathlib import Path

from boxd.backends import Egress, Health, Image, Launch, Report, SessionFiles
from boxd.backends.bubblewrap import abstract_sockets, filters
from boxd.backends.bubblewrap.cgroups import Cgroups
from boxd.backends.bubblewrap.failures import explain_failed_trial
from boxd.backends.bubblewrap.host import SYSTEM_PATH, Host
from boxd.backends.bubblewrap.limits import Enforcer
from boxd.backends.bubblewrap.packages import HostPackages
from boxd.backends.bubblewrap.session import BubblewrapSession, SharedParts
from boxd.backends.bubblewrap.watchdog import Watchdog
from boxd.backends.local import files, submounts
from boxd.backends.local.storage import LocalStorage
from boxd.backends.local.tree_cache import LocalTree, TreeCache
from boxd.errors import BackendUnavailableError, ImageUnavailableError, SessionFailedError
from boxd.model.home import Home
from boxd.policy.paths import PathPolicy
from boxd.policy.plan import Capabilities, Limits, Plan, SessionPlan, User
from boxd.tasks import in_thread, run_uncancelled

_TRIAL_PLAN = SessionPlan(None, network=False, limits=Limits(cpus=1, memory_mb=64, pids_limit=16), private=True)
_TRIAL_IMAGE = Image(id="host", name="the host", path=SYSTEM_PATH, remedies=())


class HostImages:
    """The `Images` of bubblewrap, which has none: the host's own programs stand in for one."""

    def __init__(self, shared_parts: Callable[[], Awaitable[SharedParts]]) -> None:
        self._shared_parts = shared_parts

    async def find(self, plan: Plan) -> Image:
        parts = await self._shared_parts()
        return await in_thread(parts.host.image, plan)

    async def fetch(self, name: str | None, report: Report, *, platform: str | None = None) -> Image:
        return await self.build(None, report, fresh=False)

    async def comes_from_its_registry(self, plan: Plan) -> bool:
        return False

    async def digest_in_registry(self, name: str) -> str:
        raise ImageUnavailableError(f"This daemon uses bubblewrap, which cannot run the image {name}.")

    async def restore(self, image: Image) -> None:
        """Nothing is ever fetched, so there is nothing to undo."""

    async def build(self, base: str | None, report: Report, *, fresh: bool) -> Image:
        raise ImageUnavailableError(
            "This daemon uses bubblewrap, which runs the host's own programs and has no image.",
            "Nothing needs building. `boxd doctor` tells what it would take to use Docker.",
        )


class BubblewrapBackend:
    """The `Backend` that runs bwrap. Make it on the event loop's thread, which starts every sandbox."""

    name = "bubblewrap"

    def __init__(self, home: Home, own_files: Sequence[Path]) -> None:
        is_root = os.geteuid() == 0
        self.capabilities = Capabilities(
            images=False,
            shared_sessions=False,
            any_user=is_root,
            why_no_images="needs Docker, and this daemon uses bubblewrap, which runs the host's own programs.",
            how_to_get_images=(
                'If boxd.toml has backend = "bubblewrap", change that to "docker". '
                "If Docker Engine is missing, install it (on Debian, `sudo apt-get install docker.io`) and join the "
                "docker group. Then run `boxd shutdown`; for a service, `boxd service install --backend docker` "
                "instead. `boxd doctor` tells why Docker is not in use."
            ),
        )
        self._own_files = own_files
        self._directory = home.state / "sessions"
        files.make_empty_directory(self._directory)

        self._tree_cache = TreeCache(self._path_of_copy)
        self.images = HostImages(self._shared_parts)
        self.package_images = HostPackages()
        self.storage = LocalStorage(home.state, _hand_over, any_user=is_root, tree_cache=self._tree_cache)
        self._enforcer = _best_enforcer(home.id)

        # These are set once a trial sandbox has worked.
        self._parts: SharedParts | None = None
        self._health: Health | None = None
        self._setting_up = asyncio.Lock()

    async def health(self) -> Health:
        await self._shared_parts()
        assert self._health
        return self._health

    async def open(
        self, plan: SessionPlan, image: Image, files: SessionFiles, egress: Egress | None
    ) -> BubblewrapSession:
        # bwrap brings along all that is mounted below a directory, so what is protected must be refused first.
        await in_thread(submounts.find, plan.mounts, lambda: PathPolicy([], self._own_files))
        parts = await self._shared_parts()
        if image.host_runtimes:
            parts = replace(parts, host=await in_thread(parts.host.including, image.host_runtimes))
        return await self._open(parts, plan, image, files, egress)

    async def aclose(self) -> None:
        await in_thread(self._enforcer.close)
        await in_thread(self._tree_cache.drop_unused, 0)

    async def _open(
        self, parts: SharedParts, plan: SessionPlan, image: Image, session_files: SessionFiles, egress: Egress | None
    ) -> BubblewrapSession:
        directory = self._directory / secrets.token_hex(6)
        session = BubblewrapSession(parts, plan, image, session_files, egress, directory)
        try:
            await in_thread(session.lay_out)
        except BaseException:
            await run_uncancelled(session.aclose())
            raise
        return session

    async def _shared_parts(self) -> SharedParts:
        """Return what all sessions use, and set the backend up first if that has not yet worked.

        Each call tries again after a failure, so that installing what is missing needs no restart.
        """
        async with self._setting_up:
            if self._parts is None:
                parts = await in_thread(self._gather_parts)
                # Shutting abstract sockets out also disables setuid programs, so a setuid bwrap would not work.
                is_setuid = os.stat(parts.bwrap).st_mode & stat.S_ISUID
                shuts_out_abstract_sockets = not is_setuid and abstract_sockets.shut_out()
                await self._try_a_sandbox(parts)
                self._health = await _describe(parts, shuts_out_abstract_sockets=shuts_out_abstract_sockets)
                self._parts = parts
        return self._parts

    def _gather_parts(self) -> SharedParts:
        """Find bwrap and the host's programs, and compile the filters. This blocks."""
        bwrap = shutil.which("bwrap", path=SYSTEM_PATH) or shutil.which("bwrap")
        if bwrap is None:
            raise BackendUnavailableError(
                "There is no sandbox to use: neither a Docker engine nor bubblewrap.",
                "Install bubblewrap, like `sudo apt-get install bubblewrap`. `boxd doctor` tells about Docker.",
            )
        return SharedParts(
            bwrap=bwrap,
            seccomp=filters.seccomp_program(setuid_rule=True),
            seccomp_without_setuid_rule=filters.seccomp_program(setuid_rule=False),
            host=Host(self._own_files),
            enforcer=self._enforcer,
            storage=self.storage,
            tree_cache=self._tree_cache,
            own_files=self._own_files,
        )

    async def _try_a_sandbox(self, parts: SharedParts) -> None:
        """Run `true` in a sandbox, and raise BackendUnavailableError with the reason if that fails."""
        session = await self._open(parts, _TRIAL_PLAN, _TRIAL_IMAGE, SessionFiles(), None)
        try:
            await session.run(Launch(("true",), {}, None), lambda line: None)
        except SessionFailedError as error:
            raise explain_failed_trial(error.log) from None
        finally:
            await session.aclose()

    def _path_of_copy(self, tree: LocalTree) -> Path:
        """Return where the copy of a tree belongs. All the sessions that show the same layers share one copy."""
        digest = hashlib.sha256(ascii(tree.layers).encode()).hexdigest()
        return self._directory / f"tree-{digest[:16]}"


def _best_enforcer(home_id: str) -> Enforcer:
    """Return cgroups if the daemon may make them, and otherwise a running watchdog."""
    try:
        return Cgroups(home_id)
    except OSError:
        watchdog = Watchdog()
        watchdog.start()
        return watchdog


async def _hand_over(directory: Path, user: User) -> None:
    await in_thread(files.hand_over, directory, user)


async def _describe(parts: SharedParts, *, shuts_out_abstract_sockets: bool) -> Health:
    version_line = await in_thread(subprocess.check_output, [parts.bwrap, "--version"])
    network = "the host's own network, loopback included"
    if not shuts_out_abstract_sockets:
        network += ", and its abstract Unix sockets, such as the X server's"
    version = version_line.decode().split()[-1]
    return Health(version, parts.enforcer.name, network, shares_loopback=True)
