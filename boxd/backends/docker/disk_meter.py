"""Measures the files of servers for a daemon that is not root, and so may not read all of them.

The engine runs as root, so such a daemon has a container do it. Starting one takes longer than a server needs to fill
a disk. So the container stays for a while, and takes requests on a socket. It ends with its stdin, which the daemon
holds, and so however the daemon dies.
"""

import asyncio
import contextlib
import inspect
import json
import logging
import os
import secrets
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from pathlib import Path

from boxd.backends.docker.container_config import bind_mount
from boxd.backends.docker.one_shot import OneShot, OneShotRunner
from boxd.backends.local import disk_usage, files
from boxd.backends.local.disk_usage import Place
from boxd.errors import BoxdError
from boxd.files import short_path
from boxd.tasks import Tasks

logger = logging.getLogger("boxd")

# These are paths in the container.
_HOMES_DIRECTORY = "/homes"
_SOCKET_DIRECTORY = "/meter"

_SOCKET = "socket"
_IDLE_SEC = 30

# A function that describes a container with this name, which runs `python -c` with these arguments.
PythonJob = Callable[[str, list[str]], Awaitable[OneShot]]


class DiskMeter:
    """A container that can read the kept HOMEs in `homes`, and see which files their processes hold open.

    It has no network, and can write only in `directory`, where its socket is.
    """

    def __init__(self, runner: OneShotRunner, python_job: PythonJob, homes: Path, directory: Path) -> None:
        self._runner = runner
        self._python_job = python_job
        self._homes = homes
        self._directory = directory
        self._starting = asyncio.Lock()
        self._tasks = Tasks()
        # The folder of HOMEs that the container has mounted, as it was then.
        self._mounted: os.stat_result | None = None

    async def measure(self, places: Sequence[Place], stop_at: float) -> int | None:
        """Measure places in `homes`, as `disk_usage.measure` does. The result is None if that fails."""
        inside = [
            Place(f"{_HOMES_DIRECTORY}/{Path(place.directory).relative_to(self._homes)}", place.target)
            for place in places
        ]
        try:
            reader, writer = await self._connect()
            with contextlib.closing(writer):
                writer.write(json.dumps({"places": inside, "stop_at": stop_at}).encode() + b"\n")
                return int(await reader.readline())
        except (OSError, ValueError):
            return None

    async def close(self) -> None:
        """Remove the container, if it runs."""
        await self._tasks.close()

    async def _connect(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        async with self._starting:
            # If the folder was deleted and made again, a container that runs sees only the old one.
            homes = self._homes.stat()
            if self._mounted and os.path.samestat(homes, self._mounted):
                with contextlib.suppress(OSError):
                    return await self._open_socket()

            self._mounted = homes
            is_settled = asyncio.Event()
            self._tasks.spawn(self._run(is_settled))
            await is_settled.wait()
            return await self._open_socket()

    async def _open_socket(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        with short_path(self._directory / _SOCKET) as path:
            return await asyncio.open_unix_connection(path)

    async def _run(self, is_settled: asyncio.Event) -> None:
        """Run the container to its end. `is_settled` is set once it listens, or never will."""
        try:
            self._directory.mkdir(exist_ok=True)
            # The container's root may not write in another user's directory. The state keeps the host's users out.
            self._directory.chmod(0o777)
            files.remove(self._directory / _SOCKET)
            async with self._runner.start(await self._job()) as output:
                async for _ in output:
                    is_settled.set()
        except (BoxdError, OSError) as error:
            logger.warning("Cannot measure the kept HOMEs in full: %s", error)
        finally:
            is_settled.set()

    async def _job(self) -> OneShot:
        arguments = [inspect.getsource(disk_usage), f"{_SOCKET_DIRECTORY}/{_SOCKET}", str(_IDLE_SEC)]
        job = await self._python_job(f"boxd-meter-{secrets.token_hex(6)}", arguments)
        return replace(
            job,
            # These let it list any directory, and look at the open files of the servers' processes.
            capabilities=["DAC_READ_SEARCH", "SYS_PTRACE"],
            pid_mode="host",
            takes_orders=True,
            mounts=[
                *job.mounts,
                bind_mount(self._homes, _HOMES_DIRECTORY, writable=False),
                bind_mount(self._directory, _SOCKET_DIRECTORY, writable=True),
            ],
        )
