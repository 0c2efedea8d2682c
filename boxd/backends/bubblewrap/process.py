"""Runs bwrap once, and watches and stops all that is inside its sandbox."""

import asyncio
import contextlib
import json
import os
import signal
import subprocess
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from boxd.backends import ByteWriter, Exit, ExitReason, LimitsHit, Usage
from boxd.backends.bubblewrap.limits import Confinement
from boxd.backends.local.pipes import Pipes
from boxd.backends.local.process_tree import ProcessTree, send_signal
from boxd.tasks import in_thread, is_done_within

# Inside the sandbox, bwrap's own process has pid 1, and the command has this one.
_PID_OF_THE_COMMAND = 2
_DEATH_CHECK_SEC = 0.005


@dataclass(frozen=True)
class _Pipe:
    """The two descriptors of a pipe between the daemon and bwrap."""

    ours: int
    theirs: int


class Sandbox:
    """The `Process` of one run of bwrap.

    The bwrap that the daemon starts stays outside the sandbox. Its child is pid 1 inside, and is called the *head*.
    The head starts the command, and when the head dies, the kernel kills everything else in the sandbox.
    """

    def __init__(self) -> None:
        self._pipes = Pipes()
        self.stdout = self._pipes.stdout
        self.stderr = self._pipes.stderr
        # bwrap writes lines of JSON here, of which the first has the pid of the head.
        self._status = asyncio.StreamReader()
        self._bwrap: subprocess.Popen[bytes] | None = None
        self._processes: ProcessTree | None = None
        self._confinement: Confinement | None = None
        self._exited = asyncio.Event()
        self._watching: asyncio.Task[None] | None = None
        self._stopping: asyncio.Task[Exit] | None = None

    @property
    def stdin(self) -> ByteWriter:
        return self._pipes.stdin

    @property
    def pid(self) -> int:
        """The pid that its head has on the host."""
        assert self._processes
        return self._processes.pid

    @property
    def is_alive(self) -> bool:
        """Whether `pid` still names its head."""
        return self._processes is not None and self._processes.is_head_alive()

    async def spawn(
        self,
        argv: Sequence[str],
        env: Mapping[str, str],
        seccomp: bytes,
        confine: Callable[[ProcessTree], Confinement],
        *,
        merge_output: bool,
    ) -> None:
        """Start bwrap with this command line, and put it under its limits before anything runs inside.

        Do not cancel this, and call `stop` even if it fails.
        """
        with contextlib.ExitStack() as our_ends:
            with contextlib.ExitStack() as their_ends:
                stdin, rules, block = (_open_pipe(our_ends, their_ends, to_them=True) for _ in range(3))
                stdout, stderr, status = (_open_pipe(our_ends, their_ends, to_them=False) for _ in range(3))
                os.write(rules.ours, seccomp)

                # bwrap runs nothing in the sandbox until our end of `block` is closed.
                descriptors = {"--seccomp": rules.theirs, "--block-fd": block.theirs, "--json-status-fd": status.theirs}
                options = []
                for option, descriptor in descriptors.items():
                    options += [option, str(descriptor)]
                # This is done on the event loop, because --die-with-parent follows the thread that started bwrap.
                self._bwrap = subprocess.Popen(
                    [argv[0], *options, *argv[1:]],
                    stdin=stdin.theirs,
                    stdout=stdout.theirs,
                    stderr=stdout.theirs if merge_output else stderr.theirs,
                    pass_fds=list(descriptors.values()),
                    env=env,
                    cwd="/",
                    start_new_session=True,
                )

            # bwrap reads the rules to their end. This closes our end of them, without freeing its number yet.
            os.dup2(stdin.ours, rules.ours, inheritable=False)
            await self._pipes.connect(stdin.ours, stdout.ours, stderr.ours)
            await self._pipes.feed(self._status, status.ours)
            await self._find_and_confine(confine)

    async def wait(self) -> None:
        await self._exited.wait()

    async def signal(self, number: signal.Signals) -> None:
        members = await in_thread(self._processes.members) if self._processes else []
        send_signal([member for member in members if _pid_inside(member.pid) == _PID_OF_THE_COMMAND], number)

    async def stop(self, grace_sec: float) -> Exit:
        """End the sandbox. Its session also calls this when it closes, so a later call gives the first one's result."""
        if self._stopping is None:
            self._stopping = asyncio.create_task(self._stop(grace_sec))
        return await asyncio.shield(self._stopping)

    def close(self) -> None:
        self._pipes.close()

    async def limits_hit(self) -> LimitsHit:
        return await in_thread(self._confinement.limits_hit) if self._confinement else LimitsHit()

    async def usage(self) -> Usage | None:
        return await in_thread(self._processes.usage) if self._processes else None

    async def _find_and_confine(self, confine: Callable[[ProcessTree], Confinement]) -> None:
        """Learn the head's pid from bwrap, and put the head under its limits. If bwrap failed early, there is none."""
        first_line = await self._status.readline()
        self._watching = asyncio.create_task(self._watch())
        head_pid = json.loads(first_line).get("child-pid") if first_line else None
        if not head_pid:
            return

        self._processes = ProcessTree(head_pid)
        try:
            self._confinement = await in_thread(confine, self._processes)
        except ProcessLookupError:
            pass  # bwrap has failed already, and says why on stderr.
        except BaseException:
            # It must die before our end of `block` is closed, which would let it run without limits.
            self._processes.kill_head()
            raise

    async def _watch(self) -> None:
        # Only the outer bwrap holds this pipe, and it exits when the command does.
        await self._status.read()
        self._exited.set()

    async def _stop(self, grace_sec: float) -> Exit:
        if self._bwrap is None:
            return Exit(ExitReason.SESSION_LOST)

        if self._processes:
            await self._ask_to_exit(self._processes, grace_sec)
        has_exited = self._exited.is_set()
        if self._processes:
            await _kill_all(self._processes)
        else:
            self._bwrap.kill()

        return_code = await in_thread(self._bwrap.wait)
        # A negative code means that a signal killed bwrap itself, so the command's status is not known.
        status = return_code if return_code >= 0 else None
        if self._watching:
            await self._watching
        limits_hit = await in_thread(self._confinement.end) if self._confinement else LimitsHit()

        if not has_exited:
            return Exit(ExitReason.STOPPED, status, limits_hit)
        return Exit.from_status(status, limits_hit)

    async def _ask_to_exit(self, processes: ProcessTree, grace_sec: float) -> None:
        """Close stdin and then send SIGTERM, and give the command `grace_sec` to exit after each."""
        self.stdin.close()
        if grace_sec and not await self._exits_within(grace_sec):
            all_but_the_head = (await in_thread(processes.members))[1:]
            send_signal(all_but_the_head, signal.SIGTERM)
            await self._exits_within(grace_sec)

    async def _exits_within(self, seconds: float) -> bool:
        return await is_done_within(seconds, self.wait())


def _open_pipe(our_ends: contextlib.ExitStack, their_ends: contextlib.ExitStack, *, to_them: bool) -> _Pipe:
    """Open a pipe to bwrap or from it, and leave the closing of each end to its stack."""
    reading, writing = os.pipe()
    pipe = _Pipe(ours=writing, theirs=reading) if to_them else _Pipe(ours=reading, theirs=writing)
    our_ends.callback(os.close, pipe.ours)
    their_ends.callback(os.close, pipe.theirs)
    # Without this, a process of another uid could not open /dev/stderr.
    os.fchmod(pipe.theirs, 0o666)
    return pipe


async def _kill_all(processes: ProcessTree) -> None:
    """Kill the head, and wait until it is dead. The kernel lets it die only after all the rest.

    It is not the daemon's child, and before Linux 5.3 there is no event for the death of such a process.
    """
    processes.kill_head()
    while processes.is_head_alive():
        await asyncio.sleep(_DEATH_CHECK_SEC)


def _pid_inside(pid: int) -> int | None:
    """Return the pid that a process of the host has in its sandbox, or None if it is gone."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/status", "rb") as status:
        for line in status:
            if line.startswith(b"NSpid:"):
                return int(line.split()[-1])
    return None
