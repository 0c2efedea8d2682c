"""A process in a container, from the moment that it has been launched until it has been stopped."""

import signal
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from boxd.backends import Exit, ExitReason, LimitsHit, Usage
from boxd.backends.docker import scripts
from boxd.backends.docker.execs import Exec
from boxd.backends.docker.process_limits import Allotment
from boxd.backends.docker.running_container import RunningContainer
from boxd.backends.docker.stdio import Stdio
from boxd.backends.local.process_tree import ProcessTree
from boxd.policy.plan import User
from boxd.tasks import in_thread, is_done_within

# As the target of a signal, this stands for every other process of the sender's user.
_ALL_OF_THE_UID = -1


@dataclass(frozen=True)
class ProcessIdentity:
    """How boxd finds a process, inside its container and from outside."""

    user: User
    pid: int
    # A shell's commands all have one user, so they are told apart by their process groups.
    is_in_a_shell: bool
    # These two are None in a container that is not divided.
    allotment: Allotment | None
    pid_on_the_host: int | None


class DockerProcess:
    """The `Process` of one exec. `reap` kills it with all that it started, and tells which limits it met."""

    def __init__(
        self,
        container: RunningContainer,
        command: Exec,
        stdio: Stdio,
        identity: ProcessIdentity,
        reap: Callable[[], Awaitable[LimitsHit]],
    ) -> None:
        self.stdin = stdio.stdin
        self.stdout = stdio.stdout
        self.stderr = stdio.stderr
        self._container = container
        self._command = command
        self._stdio = stdio
        self._identity = identity
        self._reap = reap
        self._has_exited = False

    async def wait(self) -> None:
        await self._stdio.wait_for_exit(self._command)
        self._has_exited = True

    async def signal(self, number: signal.Signals) -> None:
        identity = self._identity
        if identity.allotment:
            await identity.allotment.cgroup.signal(number, only=identity.pid_on_the_host)
        else:
            await self._container.run_chore(identity.user, scripts.SIGNAL, number.value, identity.pid)

    async def stop(self, grace_sec: float) -> Exit:
        self._stdio.begin_to_stop()
        if grace_sec and not await self._exits_within(grace_sec):
            await self._terminate_all()
            await self._exits_within(grace_sec)

        has_exited = self._has_exited
        status = await self._command.exit_status() if has_exited else None
        limits_hit = await self._reap()
        await self._stdio.finish(self._command)

        # The engine records a status for a process that it killed with its container, too.
        if self._container.is_lost:
            return Exit(ExitReason.SESSION_LOST, None, limits_hit)
        if not has_exited:
            return Exit(ExitReason.STOPPED, None, limits_hit)
        return Exit.from_status(status, limits_hit)

    def close(self) -> None:
        self._command.stream.close()
        self._stdio.close()

    async def limits_hit(self) -> LimitsHit:
        allotment = self._identity.allotment
        return await allotment.limits_hit() if allotment else LimitsHit()

    async def usage(self) -> Usage | None:
        identity = self._identity
        if identity.allotment and not identity.is_in_a_shell:
            return None if self._has_exited else await identity.allotment.cgroup.usage()

        pid_on_the_host = await self._command.pid_on_the_host()
        if not pid_on_the_host or self._has_exited:
            return None
        return await in_thread(ProcessTree(pid_on_the_host).usage)

    async def _terminate_all(self) -> None:
        """Send SIGTERM to the process and to all that it started."""
        identity = self._identity
        if identity.is_in_a_shell:
            await self._container.run_chore(identity.user, scripts.SIGNAL, signal.SIGTERM.value, -identity.pid)
        elif identity.allotment:
            await identity.allotment.cgroup.signal(signal.SIGTERM)
        else:
            await self._container.run_chore(identity.user, scripts.SIGNAL, signal.SIGTERM.value, _ALL_OF_THE_UID)

    async def _exits_within(self, seconds: float) -> bool:
        await is_done_within(seconds, self.wait())
        return self._has_exited
