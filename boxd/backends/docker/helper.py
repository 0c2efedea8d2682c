"""Runs boxd's own code for a moment beside a session, in a container that shares only its network or only its pids.

That container can have privileges over the network, so nothing of the session's image is in it. It runs a copy of the
daemon's Python.
"""

import threading
from dataclasses import replace
from pathlib import Path

from boxd.backends.docker import interpreter
from boxd.backends.docker.container import bind
from boxd.backends.docker.engine import Engine
from boxd.backends.docker.one_shot import OneShot
from boxd.backends.local import files
from boxd.errors import SessionFailedError
from boxd.tasks import in_thread

_KIT = "/kit"
_PRINT_MOUNT_TABLE = "import sys; sys.stdout.buffer.write(open('/proc/1/mountinfo', 'rb').read())"


class Helper:
    """The short-lived containers that work beside a backend's sessions."""

    def __init__(self, engine: Engine, directory: Path, home_id: str) -> None:
        self._engine = engine
        self._directory = directory
        self._home_id = home_id
        self._lock = threading.Lock()

    async def run(self, container: str, directory: Path, arguments: list[str]) -> str:
        """Run the gate's helper in the container's network, and give the end of what it printed."""
        python = await self._python(f"{container}-gate", arguments)
        job = replace(
            python,
            capabilities=["NET_ADMIN", "NET_BIND_SERVICE", "NET_RAW"],
            network=f"container:{container}",
            mounts=[*python.mounts, bind(directory, "/gate", writable=False)],
            working_directory="/gate",
        )
        return await job.run(self._engine, self._home_id)

    async def mount_table(self, container: str) -> bytes:
        """The container's mountinfo. No program in it is asked, since a misplaced mount could have replaced that."""
        python = await self._python(f"{container}-mounts", [_PRINT_MOUNT_TABLE])
        job = replace(python, pids=f"container:{container}")
        table = bytearray()
        errors = bytearray()
        async with job.started(self._engine, self._home_id) as output:
            while frame := await output.read_frame():
                is_error, data = frame
                (errors if is_error else table).extend(data)
        if not table.endswith(b"\n"):
            raise SessionFailedError(
                "The container's mounts could not be checked.",
                "Connect again. If it keeps failing, mount directories that have no other file system below them.",
                log=errors.decode(errors="replace"),
            )
        return bytes(table)

    async def _python(self, name: str, arguments: list[str]) -> OneShot:
        """A run of `python -c` with these arguments, and with no privileges."""
        await in_thread(self._copy_python)
        return OneShot(
            name=name,
            argv=[*interpreter.command(_KIT), *arguments],
            capabilities=[],
            mounts=[bind(self._directory, _KIT, writable=False)],
            env=interpreter.environment(_KIT),
        )

    def _copy_python(self) -> None:
        with self._lock:
            if not self._directory.exists():
                draft = self._directory.with_suffix(".draft")
                files.remove(draft)
                interpreter.copy_to(draft)
                draft.rename(self._directory)
