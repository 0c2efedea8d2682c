"""One run of bwrap, and all that is inside it."""

import asyncio
import contextlib
import json
import os
import signal
import subprocess
from collections.abc import Callable, Mapping, Sequence

from boxd.backends import Exit, Usage
from boxd.backends.bubblewrap.limits import Confinement
from boxd.backends.local.pipes import Pipes
from boxd.backends.local.process_tree import ProcessTree, send_signal
from boxd.tasks import in_thread


class Sandbox:
    """Its head is bwrap's pid 1, whose death kills all the rest."""

    def __init__(self) -> None:
        self._pipes = Pipes()
        self.stdout, self.stderr = self._pipes.stdout, self._pipes.stderr
        self._status = asyncio.StreamReader()
        self._bwrap: subprocess.Popen[bytes] | None = None
        self._family: ProcessTree | None = None
        self._confinement: Confinement | None = None
        self._ending: asyncio.Task[Exit] | None = None
        self._exited = asyncio.Event()
        self._watching: asyncio.Task[None] | None = None

    async def spawn(
        self,
        argv: Sequence[str],
        env: Mapping[str, str],
        seccomp: bytes,
        confine: Callable[[ProcessTree], Confinement],
        *,
        merge_output: bool,
    ) -> None:
        """`argv` is bwrap's. Do not cancel this, and call `stop` even if it fails."""
        with contextlib.ExitStack() as ours:
            with contextlib.ExitStack() as theirs:

                def pipe(*, to_them: bool) -> tuple[int, int]:
                    reading, writing = os.pipe()
                    our_end, their_end = (writing, reading) if to_them else (reading, writing)
                    ours.callback(os.close, our_end)
                    theirs.callback(os.close, their_end)
                    os.fchmod(their_end, 0o666)  # Or another uid could not open /dev/stderr.
                    return our_end, their_end

                stdin, rules, go = (pipe(to_them=True) for _ in range(3))
                stdout, stderr, status = (pipe(to_them=False) for _ in range(3))
                os.write(rules[0], seccomp)
                passed = {"--seccomp": rules[1], "--block-fd": go[1], "--json-status-fd": status[1]}
                # Here on the event loop, because --die-with-parent follows the thread that started bwrap.
                self._bwrap = subprocess.Popen(
                    [argv[0], *(str(word) for option in passed.items() for word in option), *argv[1:]],
                    stdin=stdin[1],
                    stdout=stdout[1],
                    stderr=stdout[1] if merge_output else stderr[1],
                    pass_fds=list(passed.values()),
                    env=env,
                    cwd="/",
                    start_new_session=True,
                )
            os.dup2(stdin[0], rules[0], inheritable=False)  # The end of the rules, without freeing their number.
            await self._pipes.connect(stdin[0], stdout[0], stderr[0])
            self.stdin = self._pipes.stdin
            await self._pipes.read(status[0], self._status)
            first = await self._status.readline()
            self._watching = asyncio.create_task(self._watch())
            if pid := first and json.loads(first).get("child-pid"):
                self._family = ProcessTree(pid)
                try:
                    self._confinement = await in_thread(confine, self._family)
                except ProcessLookupError:
                    pass  # bwrap has failed already, and says why on stderr.
                except BaseException:
                    self._family.kill_head()  # Before `go` closes, which would let it run without limits.
                    raise

    @property
    def pid(self) -> int:
        """That of its head, on the host."""
        assert self._family
        return self._family.pid

    async def wait(self) -> None:
        await self._exited.wait()

    async def signal(self, number: int) -> None:
        members = await in_thread(self._family.members) if self._family else []
        send_signal([member for member in members if _pid_inside(member.pid) == 2], number)

    async def stop(self, grace_sec: float) -> Exit:
        self._ending = self._ending or asyncio.create_task(self._end(grace_sec))
        return await asyncio.shield(self._ending)

    def close(self) -> None:
        self._pipes.close()

    async def usage(self) -> Usage | None:
        return await in_thread(self._family.usage) if self._family else None

    async def _watch(self) -> None:
        await self._status.read()  # Only the outer bwrap holds this pipe, and it exits when the command does.
        self._exited.set()

    async def _end(self, grace_sec: float) -> Exit:
        if self._bwrap is None:
            return Exit(None)
        if self._family:
            self.stdin.close()
            if grace_sec and not await self._exits_within(grace_sec):
                send_signal((await in_thread(self._family.members))[1:], signal.SIGTERM)
                await self._exits_within(grace_sec)
            self._family.kill_head()
            while self._family.head_lives():  # It dies last.
                await asyncio.sleep(0.005)
        else:
            self._bwrap.kill()
        status = await in_thread(self._bwrap.wait)
        if self._watching:
            await self._watching
        limits = await in_thread(self._confinement.end) if self._confinement else (False, False)
        return Exit(status if status >= 0 else None, *limits)

    async def _exits_within(self, seconds: float) -> bool:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.wait(), seconds)
        return self._exited.is_set()


def _pid_inside(pid: int) -> int | None:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/status", "rb") as status:
        return next((int(line.split()[-1]) for line in status if line.startswith(b"NSpid:")), None)
    return None
