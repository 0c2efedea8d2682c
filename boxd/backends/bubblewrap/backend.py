"""Opens sessions with bubblewrap."""

import asyncio
import contextlib
import hashlib
import os
import secrets
import shutil
import stat
import subprocess
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from boxd.backends import Image, Launch, Report, Tree
from boxd.backends.bubblewrap import filters
from boxd.backends.bubblewrap.cgroups import Cgroups
from boxd.backends.bubblewrap.host import SYSTEM_PATH, Host
from boxd.backends.bubblewrap.limits import Enforcer
from boxd.backends.bubblewrap.session import BubblewrapSession, Means
from boxd.backends.bubblewrap.watchdog import Watchdog
from boxd.backends.local import files, setuid, submounts
from boxd.backends.local.tree_cache import TreeCache
from boxd.errors import BackendUnavailableError, ImageUnavailableError, SessionFailedError
from boxd.gate import Gate
from boxd.policy.paths import PathPolicy
from boxd.policy.plan import Abilities, Limits, Plan, SessionPlan, User
from boxd.tasks import in_thread, run_uncancelled

_TRIAL = SessionPlan(None, network=False, limits=Limits(1, 64, 16), private=True)
# The setting, the value that forbids user namespaces, and the one that allows them.
_SWITCHES = (
    ("user.max_user_namespaces", "0", "15000"),
    ("kernel.unprivileged_userns_clone", "0", "1"),
    ("kernel.apparmor_restrict_unprivileged_userns", "1", "0"),
)


class BubblewrapBackend:
    name = "bubblewrap"

    def __init__(self, directory: Path, home_id: str, own_files: Sequence[Path]) -> None:
        """Make it on the event loop's thread, which starts every sandbox."""
        self.abilities = Abilities(images=False, shared_sessions=False, any_user=os.geteuid() == 0)
        self._directory = directory
        self._own_files = own_files
        self._shelf = TreeCache(self._locate)
        self._means: Means | None = None
        self._install_seccomp = b""
        self._facts: dict[str, str] = {}
        self._lock = asyncio.Lock()
        self._enforcer: Enforcer
        try:
            self._enforcer = Cgroups(home_id)
        except OSError:
            self._enforcer = Watchdog()
        files.remove(directory)
        directory.mkdir()

    async def check(self) -> dict[str, str]:
        await self._ready()
        return self._facts

    async def find_image(self, plan: Plan) -> Image:
        return await in_thread((await self._ready()).host.image, plan)

    async def fetch_image(self, name: str | None, report: Report) -> Image:
        return await self.build_image(None, report)

    async def build_image(self, base: str | None, report: Report, *, fresh: bool = False) -> Image:
        raise ImageUnavailableError(
            "This daemon uses bubblewrap, which runs the host's own programs and has no image.",
            "Nothing needs building. `boxd doctor` tells what it would take to use Docker.",
        )

    async def open(
        self, plan: SessionPlan, image: Image, trees: Sequence[Tree], gate: Gate | None
    ) -> BubblewrapSession:
        # bwrap brings along all that is mounted below a directory, so what is protected must be refused first.
        await in_thread(submounts.find, plan.mounts, lambda: PathPolicy([], self._own_files))
        means = await self._ready()
        if not setuid.applies_to(plan):
            means = replace(means, seccomp=self._install_seccomp)
        return await self._open(means, plan, trees, gate)

    async def hand_over(self, directory: Path, user: User) -> None:
        await in_thread(files.hand_over, directory, user)

    async def collect(self) -> None:
        await in_thread(self._shelf.drop_unused, 0)

    async def close(self) -> None:
        await in_thread(self._enforcer.close)
        await self.collect()

    async def _open(
        self, means: Means, plan: SessionPlan, trees: Sequence[Tree], gate: Gate | None
    ) -> BubblewrapSession:
        session = BubblewrapSession(means, plan, trees, gate, self._directory / secrets.token_hex(6))
        try:
            await in_thread(session.lay_out)
        except BaseException:
            await run_uncancelled(session.close())
            raise
        return session

    async def _ready(self) -> Means:
        """Tried until it works, so that installing what is missing needs no restart."""
        async with self._lock:
            if self._means is None:
                bwrap = shutil.which("bwrap", path=SYSTEM_PATH) or shutil.which("bwrap")
                if bwrap is None:
                    raise BackendUnavailableError(
                        "There is no sandbox to use: neither a Docker engine nor bubblewrap.",
                        "Install bubblewrap, like `sudo apt-get install bubblewrap`. `boxd doctor` tells about Docker.",
                    )
                seccomp = await in_thread(partial(filters.seccomp_program, setuid_rule=True))
                self._install_seccomp = await in_thread(partial(filters.seccomp_program, setuid_rule=False))
                host = await in_thread(Host, self._own_files)
                means = Means(bwrap, seccomp, host, self._enforcer, self._shelf, self._own_files)
                # That takes no-new-privileges, under which a setuid bwrap cannot work.
                scoped = not os.stat(bwrap).st_mode & stat.S_ISUID and filters.shut_out_abstract_sockets()
                await self._try(means)
                version = await in_thread(subprocess.check_output, [bwrap, "--version"])
                sockets = "" if scoped else ", and its abstract Unix sockets, such as the X server's"
                self._facts = {
                    "version": version.decode().split()[-1],
                    "limits": self._enforcer.name,
                    "network": f"the host's own network, loopback included{sockets}",
                }
                self._means = means
        return self._means

    async def _try(self, means: Means) -> None:
        session = await self._open(means, _TRIAL, (), None)
        try:
            await session.run(Launch(("true",), {}, None), lambda line: None)
        except SessionFailedError as error:
            raise _cannot_start(error.log) from None
        finally:
            await session.close()

    def _locate(self, tree: Tree) -> Path:
        return self._directory / f"tree-{hashlib.sha256(ascii(tree.layers).encode()).hexdigest()[:16]}"


def _cannot_start(said: str) -> BackendUnavailableError:
    if "max_*_namespaces" in said:
        return BackendUnavailableError(
            "User namespaces are forbidden here or used up (user.max_user_namespaces), and bubblewrap needs them.",
            "Allow them with `sudo sysctl -w user.max_user_namespaces=15000`, and keep that in /etc/sysctl.d. "
            "Or use Docker.",
            log=said,
        )
    for name, forbidding, allowing in _SWITCHES if os.geteuid() else ():
        with contextlib.suppress(OSError):
            if Path("/proc/sys", name.replace(".", "/")).read_text().strip() == forbidding:
                profile = "Load an AppArmor profile that lets bwrap use them (bwrap-userns-restrict), or allow"
                return BackendUnavailableError(
                    f"User namespaces are forbidden here ({name} is {forbidding}), and bubblewrap needs them.",
                    f"{profile if 'apparmor' in name else 'Allow'} them with `sudo sysctl -w {name}={allowing}`, "
                    "and keep that in /etc/sysctl.d. Or use Docker.",
                    log=said,
                )
    return BackendUnavailableError(
        f"bubblewrap cannot make a sandbox here: {said.rpartition(chr(10))[2] or 'it gave no reason'}",
        "It needs bubblewrap 0.5 or later, user namespaces, and as root `setpriv` (util-linux). "
        "A container or a hardened unit that forbids namespaces must allow them. Or use Docker.",
    )
