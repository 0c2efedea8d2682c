"""A session on bubblewrap: one plan and its files. Each command in it runs in a sandbox of its own."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from boxd.backends import (
    ArtifactId,
    ByteReader,
    Egress,
    Exit,
    ExitReason,
    Image,
    Launch,
    OwnedStream,
    Report,
    SessionFiles,
    Tree,
    Usage,
)
from boxd.backends.bubblewrap import arguments, devices, propagation
from boxd.backends.bubblewrap.arguments import Bind
from boxd.backends.bubblewrap.helper import run_helper
from boxd.backends.bubblewrap.host import SYSTEM_PATH, Host
from boxd.backends.bubblewrap.limits import Enforcer
from boxd.backends.bubblewrap.process import Sandbox
from boxd.backends.local import files, setuid, users
from boxd.backends.local.gate_sockets import GateSockets, write_name_files
from boxd.backends.local.helper_sockets import HelperFailedError
from boxd.backends.local.sandbox_loopback import SandboxLoopback
from boxd.backends.local.storage import LocalSessionFiles, LocalStorage
from boxd.backends.local.tree_cache import TreeCache
from boxd.errors import SessionFailedError
from boxd.policy.plan import SessionPlan
from boxd.tasks import in_thread, run_uncancelled
from boxd.telemetry.lines import report_lines

_READY = b"boxd-ready\n"
# bwrap and setpriv run with privileges, and a variable such as LD_PRELOAD would let a server run code in them. So the
# server's variables get this prefix, and the launch script takes it off again.
_CARRIED_PREFIX = "BOXD_CARRIED_"
# This script is the first thing to run in a sandbox. Its arguments are:
#
#     OWN_DIRECTORY CWD UMASK [MOUNT_TARGET...] -- [VARIABLE_NAME...] -- ARGV...
#
# It prints the device and inode of each mount, says that it is ready, and waits for a line on stdin. So nothing of the
# server's runs until the daemon has checked the sandbox. The script has no variables of its own, which could clash with
# the server's, and it evaluates only the names of variables, never their values.
_LAUNCH_SCRIPT = f"""
ulimit -c 0
mkdir -m 700 "$1" "$1/home" "$1/tmp" || exit 125
cd "$2" || exit 125
umask "$3"
shift 3
while [ "$1" != -- ]; do stat -c %d:%i -- "$1" || exit 125; shift; done
shift
echo {_READY.decode().strip()}
read -r _ || exit 125
while [ "$1" != -- ]; do eval "export $1=\\"\\${_CARRIED_PREFIX}$1\\"; unset {_CARRIED_PREFIX}$1"; shift; done
shift
exec "$@"
"""
_NAME_SERVICES = "passwd: files\ngroup: files\nhosts: files dns\n"
_INSTALL_UMASK = "022"
_READ_BYTES = 16 * 1024


@dataclass(frozen=True)
class SharedParts:
    """What all of a backend's sessions use."""

    bwrap: str
    seccomp: bytes
    seccomp_without_setuid_rule: bytes
    host: Host
    enforcer: Enforcer
    storage: LocalStorage
    tree_cache: TreeCache
    own_files: Sequence[Path]


class BubblewrapSession:
    """The `Session` of bubblewrap. `directory` is for the files that it mounts, and goes with it."""

    # A sandbox is so cheap that no session is shared.
    accepting = False

    def __init__(
        self,
        parts: SharedParts,
        plan: SessionPlan,
        image: Image,
        session_files: SessionFiles,
        egress: Egress | None,
        directory: Path,
    ) -> None:
        self._parts = parts
        self._plan = plan
        self._image = image
        self._files = LocalSessionFiles(parts.storage, plan, session_files)
        self._egress = egress
        self._directory = directory
        self._hostname = f"boxd-{directory.name}"
        self._seccomp = parts.seccomp if setuid.applies_to(plan) else parts.seccomp_without_setuid_rule
        self._sandboxes: list[Sandbox] = []
        self._gate_sockets: list[GateSockets] = []
        self._loopback: SandboxLoopback | None = None
        self._is_closed = False

        # Only a daemon that is root can give the session a uid that no other process has.
        self._has_own_user = os.geteuid() == 0 and plan.user is None and not self._files.writable
        if self._has_own_user:
            self._user = users.new_user()
        else:
            self._user = plan.user or users.user_for_writable_files()

    @property
    def has_hosts_loopback(self) -> bool:
        return self._plan.network

    def lay_out(self) -> None:
        """Make the session's files on the host. This blocks. Call `aclose` even if it fails."""
        self._directory.mkdir()
        self._accounts = users.Accounts(self._directory, runs_as_root=self._user.uid == 0)
        self._write_name_files()
        self._binds = [Bind(file, f"/etc/{file.name}") for file in self._directory.iterdir()]
        if self._user.uid == 0:
            self._binds += devices.make_copies(self._directory / "dev")

        for tree in self._files.trees:
            self._binds.append(Bind(self._parts.tree_cache.path_of(tree), tree.target))
        for writable in self._files.writable:
            files.hand_over(writable.source, self._user)
            self._binds.append(Bind(writable.source, writable.target, writable=True))
        self._parts.tree_cache.hold(id(self), self._files.trees)

    async def place(self, trees: Sequence[Tree]) -> None:
        await self._parts.storage.artifacts.place(trees, self._parts.tree_cache)

    async def exec(self, launch: Launch) -> Sandbox:
        sandbox = await self._launch(launch, users.umask(self._plan), merge_output=False)
        if self._plan.ports:
            self._loopback = SandboxLoopback(self._directory, partial(_run_helper_if_alive, sandbox, self._directory))
        return sandbox

    async def connect(self, port: int) -> OwnedStream | None:
        assert self._loopback
        return await self._loopback.connect(port)

    async def run(self, launch: Launch, report: Report) -> Exit:
        sandbox = await self._launch(launch, _INSTALL_UMASK, merge_output=True)
        sandbox.stdin.close()
        with contextlib.closing(sandbox):
            try:
                await report_lines(_chunks(sandbox.stdout), report)
                await sandbox.wait()
            finally:
                ending = await run_uncancelled(sandbox.stop(0))

        if ending.reason is ExitReason.SESSION_LOST:
            raise SessionFailedError("The sandbox was killed while a command ran.", "Connect again.")
        return ending

    async def export(self, target: str, artifact: ArtifactId) -> None:
        await run_uncancelled(self.aclose())
        await self._files.export(target, artifact)

    async def usage(self) -> Usage | None:
        return await self._sandboxes[-1].usage() if self._sandboxes else None

    async def root_size(self) -> int | None:
        return None

    async def aclose(self) -> None:
        if self._is_closed:
            return
        if self._loopback:
            await self._loopback.close()
        for sandbox in self._sandboxes:
            await sandbox.stop(0)
        for gate_sockets in self._gate_sockets:
            await gate_sockets.close()

        self._files.close()
        await in_thread(self._parts.tree_cache.release, id(self))
        await in_thread(files.remove, self._directory)
        self._is_closed = True

    def _write_name_files(self) -> None:
        """Write the files of /etc that say how the sandbox looks up users and hosts."""
        name_files = write_name_files(self._directory, self._hostname)
        (self._directory / "nsswitch.conf").write_text(_NAME_SERVICES)
        if self._plan.network:
            # With the host's network, the sandbox also gets the host's resolver and names.
            name_files.resolv_conf.unlink()
            if os.path.exists("/etc/hosts"):
                name_files.hosts.write_bytes(name_files.hosts.read_bytes() + Path("/etc/hosts").read_bytes())

    async def _launch(self, launch: Launch, umask: str, *, merge_output: bool) -> Sandbox:
        """Make a sandbox, check it and connect it to its gate, and only then let the command run in it."""
        own_directory = users.new_process_directory()
        home = launch.home or f"{own_directory}/home"
        env = {**self._accounts.log_in(self._user, home, own_directory), **launch.env}
        mount_targets = [mount.target for mount in self._plan.mounts]
        command = (*self._image.wrapper, *launch.argv)
        script_args = [own_directory, launch.cwd or home, umask, *mount_targets, "--", *env, "--", *command]
        argv = await in_thread(self._bwrap_argv, script_args)
        confine = partial(self._parts.enforcer.confine, limits=self._plan.limits, own_user=self._has_own_user)

        sandbox = Sandbox()
        self._sandboxes.append(sandbox)
        try:
            await run_uncancelled(
                sandbox.spawn(argv, _bwrap_environment(env), self._seccomp, confine, merge_output=merge_output)
            )
            await self._await_launch_script(sandbox)
            if any(not mount.writable for mount in self._plan.mounts):
                await in_thread(propagation.stop, sandbox.pid)
            if self._egress:
                await self._connect_to_gate(sandbox, self._egress)
        except BaseException:
            await run_uncancelled(sandbox.stop(0))
            sandbox.close()
            raise

        # The launch script waits for this line before it runs the command.
        sandbox.stdin.write(b"\n")
        return sandbox

    def _bwrap_argv(self, script_args: Sequence[str]) -> list[str]:
        """Return the command line that runs the launch script in a new sandbox. This blocks."""
        parts = self._parts
        return [
            parts.bwrap,
            *arguments.isolation(self._plan, self._user),
            *("--hostname", self._hostname),
            *arguments.file_system(parts.bwrap, self._plan, parts.host, self._binds, parts.own_files),
            "--",
            *arguments.switch_user(self._user),
            *("/bin/sh", "-c", _LAUNCH_SCRIPT, "boxd"),
            *script_args,
        ]

    async def _await_launch_script(self, sandbox: Sandbox) -> None:
        """Wait until the sandbox is set up, and check that its mounts are the files that the policy saw."""
        try:
            output = await sandbox.stdout.readuntil(_READY)
        except asyncio.IncompleteReadError as cut_short:
            await sandbox.stop(0)
            raise SessionFailedError(
                "The sandbox could not be set up.",
                "Check that `cwd` exists, and that no mount's target is under /usr. `boxd doctor` checks the host.",
                log=(cut_short.partial + await sandbox.stderr.read()).decode(errors="replace").strip(),
            ) from None

        # bwrap looked each path up again, and a link may have been swapped in since the policy did.
        identities = output.decode(errors="replace").split()
        for mount, identity in zip(self._plan.mounts, identities, strict=False):
            if identity != f"{mount.source.device}:{mount.source.inode}":
                raise mount.source.changed()

    async def _connect_to_gate(self, sandbox: Sandbox, egress: Egress) -> None:
        gate_sockets = GateSockets(egress)
        self._gate_sockets.append(gate_sockets)
        await gate_sockets.open(self._directory, partial(run_helper, sandbox.pid, self._directory))


async def _run_helper_if_alive(sandbox: Sandbox, directory: Path, arguments: list[str]) -> str:
    """Run the helper in a sandbox whose command has begun. Once that has ended, its pid may be another process's."""
    if sandbox.is_alive:
        output = await run_helper(sandbox.pid, directory, arguments)
        if sandbox.is_alive:
            return output
    raise HelperFailedError("the sandbox has ended")


def _bwrap_environment(env: Mapping[str, str]) -> dict[str, str]:
    """Return bwrap's own variables, from which the launch script takes the command's."""
    return {"PATH": SYSTEM_PATH} | {_CARRIED_PREFIX + name: value for name, value in env.items()}


async def _chunks(reader: ByteReader) -> AsyncIterator[bytes]:
    while chunk := await reader.read(_READ_BYTES):
        yield chunk
