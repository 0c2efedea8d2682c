"""A session: one plan and its files. Each command in it runs in a sandbox of its own."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from boxd.backends import Exit, Launch, Report, Tree, Usage
from boxd.backends.bubblewrap import arguments, devices, propagation
from boxd.backends.bubblewrap.arguments import Bind
from boxd.backends.bubblewrap.helper import run_helper
from boxd.backends.bubblewrap.host import SYSTEM_PATH, Host
from boxd.backends.bubblewrap.limits import Enforcer
from boxd.backends.bubblewrap.process import Sandbox
from boxd.backends.local import files, users
from boxd.backends.local.gate_sockets import GateSockets, lay_out_names
from boxd.backends.local.tree_cache import TreeCache
from boxd.errors import SessionFailedError
from boxd.gate import Gate
from boxd.policy.plan import SessionPlan
from boxd.streams import send, send_end
from boxd.tasks import in_thread, run_uncancelled
from boxd.telemetry.lines import report_lines

_READY = b"boxd-ready\n"
# bwrap and setpriv run with privileges, so the server's variables (LD_PRELOAD!) pass them under other names.
_CARRIED = "BOXD_CARRIED_"
# Arguments: the process's own directory, its working directory and its umask; the mounts' targets, then `--`;
# the variables' names, then `--`; its argv. Nothing of the server's runs until the daemon has answered.
# It sets no variable, and only names are evaluated, never values.
_LAUNCH = f"""
ulimit -c 0
mkdir -m 700 "$1" "$1/home" "$1/tmp" || exit 125
cd "$2" || exit 125
umask "$3"
shift 3
while [ "$1" != -- ]; do stat -c %d:%i -- "$1" || exit 125; shift; done
shift
echo {_READY.decode().strip()}
read -r _ || exit 125
while [ "$1" != -- ]; do eval "export $1=\\"\\${_CARRIED}$1\\"; unset {_CARRIED}$1"; shift; done
shift
exec "$@"
"""
_NAME_SERVICES = "passwd: files\ngroup: files\nhosts: files dns\n"
_READ_BYTES = 16 * 1024


@dataclass(frozen=True)
class Means:
    """What all of a backend's sessions use."""

    bwrap: str
    seccomp: bytes
    host: Host
    enforcer: Enforcer
    shelf: TreeCache
    own_files: Sequence[Path]


class BubblewrapSession:
    accepting = False

    def __init__(
        self, means: Means, plan: SessionPlan, trees: Sequence[Tree], gate: Gate | None, directory: Path
    ) -> None:
        self._means = means
        self._plan = plan
        self._trees = trees
        self._gate = gate
        self._entrances: list[GateSockets] = []
        self._directory = directory
        self._hostname = f"boxd-{directory.name}"
        self._sandboxes: list[Sandbox] = []
        self._own_user = not (plan.user or os.geteuid() or any(tree.writable for tree in trees))
        self._user = plan.user or (users.new_user() if self._own_user else users.writer())

    def lay_out(self) -> None:
        """This blocks. The caller closes the session even if it fails."""
        means, plan, trees, directory = self._means, self._plan, self._trees, self._directory
        directory.mkdir()
        self._accounts = users.Accounts(directory, runs_as_root=self._user.uid == 0)
        resolver, hosts = lay_out_names(directory, self._hostname)
        if plan.network:
            resolver.unlink()  # The host's own stands there.
            if os.path.exists("/etc/hosts"):
                hosts.write_bytes(hosts.read_bytes() + Path("/etc/hosts").read_bytes())
        (directory / "nsswitch.conf").write_text(_NAME_SERVICES)
        self._binds = [Bind(file, f"/etc/{file.name}") for file in directory.iterdir()]
        if self._user.uid == 0:
            self._binds += devices.make_copies(directory / "dev")
        for tree in trees:
            if tree.writable:
                files.hand_over(tree.layers[0], self._user)
            self._binds.append(
                Bind(tree.layers[0] if tree.writable else means.shelf.locate(tree), tree.target, tree.writable)
            )
        means.shelf.hold(id(self), trees)

    async def place(self, trees: Sequence[Tree]) -> None:
        await in_thread(self._means.shelf.place, trees)

    async def run(self, launch: Launch, report: Report) -> Exit:
        sandbox = await self._launch(launch, "022", merge_output=True)
        send_end(sandbox.stdin)

        async def output() -> AsyncIterator[bytes]:
            while chunk := await sandbox.stdout.read(_READ_BYTES):
                yield chunk

        with contextlib.closing(sandbox):
            try:
                await report_lines(output(), report)
                await sandbox.wait()
            finally:
                ending = await run_uncancelled(sandbox.stop(0))
        if ending.status is None:
            raise SessionFailedError("The sandbox was killed while a command ran.", "Connect again.")
        return ending

    async def start(self, launch: Launch) -> Sandbox:
        return await self._launch(launch, users.umask(self._plan), merge_output=False)

    async def usage(self) -> Usage | None:
        return await self._sandboxes[-1].usage() if self._sandboxes else None

    async def close(self) -> None:
        for sandbox in self._sandboxes:
            await sandbox.stop(0)
        for entrance in self._entrances:
            await entrance.close()
        await in_thread(self._means.shelf.release, id(self))
        await in_thread(files.remove, self._directory)

    async def _launch(self, launch: Launch, umask: str, *, merge_output: bool) -> Sandbox:
        means, plan, own = self._means, self._plan, users.own_directory()
        home = launch.home or f"{own}/home"
        env = {**self._accounts.log_in(self._user, home, own), **launch.env}
        layout = await in_thread(arguments.file_system, means.bwrap, plan, means.host, self._binds, means.own_files)
        argv = [
            *(means.bwrap, *arguments.isolation(plan, self._user), "--hostname", self._hostname, *layout),
            *("--", *arguments.become(self._user), "/bin/sh", "-c", _LAUNCH, "boxd", own, launch.cwd or home, umask),
            *(*(mount.target for mount in plan.mounts), "--", *env, "--", *launch.argv),
        ]
        carried = {"PATH": SYSTEM_PATH} | {_CARRIED + name: value for name, value in env.items()}
        confine = partial(means.enforcer.confine, limits=plan.limits, own_user=self._own_user)
        sandbox = Sandbox()
        self._sandboxes.append(sandbox)
        try:
            await run_uncancelled(sandbox.spawn(argv, carried, means.seccomp, confine, merge_output=merge_output))
            await self._await_launcher(sandbox)
            if any(not mount.writable for mount in plan.mounts):
                await in_thread(propagation.stop, sandbox.pid)
            if self._gate:
                self._entrances.append(GateSockets(self._gate))
                helper = partial(run_helper, sandbox.pid, self._directory)
                await self._entrances[-1].open(self._directory, helper)
        except BaseException:
            await run_uncancelled(sandbox.stop(0))
            sandbox.close()
            raise
        send(sandbox.stdin, b"\n")
        return sandbox

    async def _await_launcher(self, sandbox: Sandbox) -> None:
        try:
            said = await sandbox.stdout.readuntil(_READY)
        except asyncio.IncompleteReadError as cut_short:
            await sandbox.stop(0)
            raise SessionFailedError(
                "The sandbox could not be set up.",
                "Check that `cwd` exists, and that no mount's target is under /usr. `boxd doctor` checks the host.",
                log=(cut_short.partial + await sandbox.stderr.read()).decode(errors="replace").strip(),
            ) from None
        # bwrap looked each path up again, and a link may have been swapped in since the policy did.
        for mount, found in zip(self._plan.mounts, said.decode(errors="replace").split(), strict=False):
            if found != f"{mount.source.device}:{mount.source.inode}":
                raise mount.source.changed()
