"""The two ways in which the daemon reaches the cgroups and the processes of the engine's host.

A daemon that is root there needs no help. Any other has a helper container do each step for it.
"""

import asyncio
import contextlib
import os
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from boxd.backends import cgroup_files
from boxd.backends.docker import host_programs
from boxd.backends.docker.attached_stream import AttachedStream
from boxd.backends.docker.container_config import bind_mount
from boxd.backends.docker.host_programs import LazyCopy
from boxd.backends.docker.one_shot import OneShot, OneShotRunner
from boxd.errors import BoxdError
from boxd.streams import send
from boxd.tasks import in_thread, uncancellable

_KIT = "/kit"
_LOADER = host_programs.loader_argv(_KIT)
_PROGRAMS = ("sh", "mkdir", "rmdir")
_ANSWER_TIMEOUT_SEC = 10
# The helper takes an order on each line of its input, and ends when that does. It answers with each line of a file
# after a ">", with any complaint as it is, and at last with "=" and the status.
_SERVE_ORDERS = f"""
while read -r verb subject value; do
    case "$verb" in
        read) while IFS= read -r line; do printf '>%s\\n' "$line"; done <"$subject" ;;
        write) printf '%s\\n' "$value" 1<>"$subject" ;;
        mkdir | rmdir) {" ".join(_LOADER)} "{_KIT}/$verb" "$subject" ;;
        signal) kill "-$subject" $value ;;
    esac 2>&1
    echo "=$?"
done
"""


class CgroupAccess(Protocol):
    """A way to use the files of the host's /sys/fs/cgroup and /proc. A step that fails raises OSError."""

    async def hold(self) -> None:
        """Get ready for use, and stay so until `release`. Call that even if this fails."""

    async def release(self) -> None:
        """Undo one call of `hold`."""

    async def read(self, path: str) -> str:
        """Return the text of a file."""

    async def write(self, path: str, value: int | str) -> None:
        """Write to a file that exists."""

    async def make_directory(self, path: str) -> None:
        """Make a cgroup."""

    async def remove_directory(self, path: str) -> None:
        """Remove a cgroup that has no processes."""

    async def signal(self, pids: Sequence[int], number: int) -> None:
        """Send a signal to each of these processes. If that fails for one, the others still get it."""


class DirectAccess:
    """The `CgroupAccess` of a daemon that is root on the engine's host."""

    async def hold(self) -> None:
        pass

    async def release(self) -> None:
        pass

    async def read(self, path: str) -> str:
        return await in_thread(Path(path).read_text, errors="replace")

    async def write(self, path: str, value: int | str) -> None:
        await in_thread(_write_to_existing_file, path, value)

    async def make_directory(self, path: str) -> None:
        await in_thread(os.mkdir, path)

    async def remove_directory(self, path: str) -> None:
        await in_thread(os.rmdir, path)

    async def signal(self, pids: Sequence[int], number: int) -> None:
        await in_thread(_signal_each, pids, number)


class HelperAccess:
    """The `CgroupAccess` that goes through the engine. It keeps a copy of the host's shell in `directory`.

    One helper serves all of a daemon's sessions, since one for each would double the time to open a session. It runs
    only while there is a session, has no network and no image's code, and takes orders from the daemon alone.
    """

    def __init__(self, runner: OneShotRunner, directory: Path) -> None:
        self._runner = runner
        self._kit = LazyCopy(directory, _copy_programs)
        self._holders = 0
        # This is held while the helper is started, is stopped, or carries out an order.
        self._lock = asyncio.Lock()
        self._running = contextlib.AsyncExitStack()
        self._stream: AttachedStream | None = None

    async def hold(self) -> None:
        self._holders += 1
        if self._stream is None:
            await self.read("/proc/self/cgroup")

    async def release(self) -> None:
        self._holders -= 1
        async with self._lock:
            if not self._holders:
                await self._stop()

    async def read(self, path: str) -> str:
        return await self._order("read", path)

    async def write(self, path: str, value: int | str) -> None:
        await self._order("write", path, str(value))

    async def make_directory(self, path: str) -> None:
        await self._order("mkdir", path)

    async def remove_directory(self, path: str) -> None:
        await self._order("rmdir", path)

    async def signal(self, pids: Sequence[int], number: int) -> None:
        await self._order("signal", str(int(number)), " ".join(map(str, pids)))

    @uncancellable
    async def _order(self, verb: str, subject: str, value: str = "") -> str:
        """Have the helper carry out one order. If it has gone, as when someone removed it, another is started."""
        if subject.split() != [subject]:
            raise OSError(f"the path {subject!r} has a space in it")
        order = f"{verb} {subject} {value}\n".encode()

        async with self._lock:
            if not self._holders:
                raise OSError("the session is closed")
            try:
                answer = await self._exchange(order) or await self._exchange(order)
            except BoxdError as error:
                raise OSError(f"the helper container did not start: {error.message}") from None

        if not answer:
            raise OSError("the helper container does not answer")
        *lines, status = answer
        if status != "=0":
            raise OSError(f"{verb} {subject}: {' '.join(lines)[-200:]}")
        return "".join(f"{line[1:]}\n" for line in lines if line.startswith(">"))

    async def _exchange(self, order: bytes) -> list[str]:
        """Send an order, and return the lines of the answer. If none comes, the helper is stopped."""
        stream = self._stream or await self._start()
        send(stream.stdin, order)
        output = b""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_ANSWER_TIMEOUT_SEC):
                async for data in stream:
                    output += data
                    last_line = output[:-1].rpartition(b"\n")[2]
                    if output.endswith(b"\n") and last_line.startswith(b"="):
                        return output[:-1].decode(errors="replace").split("\n")
        await self._stop()
        return []

    async def _start(self) -> AttachedStream:
        job = OneShot(
            name=f"boxd-limits-{secrets.token_hex(6)}",
            argv=[*_LOADER, f"{_KIT}/sh", "-c", _SERVE_ORDERS, "boxd"],
            capabilities=["KILL"],
            mounts=[
                bind_mount(await self._kit.ensure(), _KIT, writable=False),
                bind_mount(cgroup_files.ROOT, cgroup_files.ROOT, writable=True),
            ],
            pid_mode="host",
            cgroup_namespace_mode="host",
            takes_orders=True,
        )
        self._stream = await self._running.enter_async_context(self._runner.start(job))
        return self._stream

    async def _stop(self) -> None:
        self._stream = None
        await self._running.aclose()


def _write_to_existing_file(path: str, value: int | str) -> None:
    with open(path, "r+b", buffering=0) as file:
        file.write(str(value).encode())


def _signal_each(pids: Sequence[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


def _copy_programs(directory: Path) -> None:
    directory.mkdir()
    host_programs.copy_into(directory, host_programs.find_with_libraries(_PROGRAMS))
