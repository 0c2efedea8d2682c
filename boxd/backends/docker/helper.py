"""Runs boxd's own Python code beside a session, in a container that shares only its network or only its processes.

That container can have privileges over the network, so nothing of the session's image is in it. It runs a copy of the
daemon's Python.
"""

import secrets
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from boxd.backends.docker import interpreter
from boxd.backends.docker.container_config import bind_mount
from boxd.backends.docker.host_programs import LazyCopy
from boxd.backends.docker.one_shot import OneShot, OneShotRunner
from boxd.errors import SessionFailedError

# These are paths in the helper's container.
_PYTHON_DIRECTORY = "/kit"
_GATE_DIRECTORY = "/gate"

# The gate's helper gives the loopback device more addresses, binds low ports, and opens a raw socket.
_GATE_CAPABILITIES = ("NET_ADMIN", "NET_BIND_SERVICE", "NET_RAW")
# The helper sees the session's processes, so process 1 is the session's init.
_PRINT_MOUNT_TABLE = "import sys; sys.stdout.buffer.write(open('/proc/1/mountinfo', 'rb').read())"


class SessionHelper:
    """Does the jobs for which boxd must enter a namespace of a session. It keeps its copy of Python in `directory`."""

    def __init__(self, runner: OneShotRunner, directory: Path) -> None:
        self._runner = runner
        self._python = LazyCopy(directory, interpreter.copy_to)

    async def run_gate_helper(self, container: str, gate_directory: Path, arguments: list[str]) -> str:
        """Run the program that opens the gate's sockets in a container's network, and return the end of its output.

        `arguments` are those of `python -c`, and `gate_directory` becomes the program's working directory.
        """
        return await self._run_in_network(container, "gate", _GATE_CAPABILITIES, gate_directory, arguments)

    async def run_port_helper(self, container: str, directory: Path, arguments: list[str]) -> str:
        """Like `run_gate_helper`, for the sockets that connect to a container's ports. They need no privileges."""
        # The engine may still be removing the container of the last run.
        return await self._run_in_network(container, f"ports-{secrets.token_hex(3)}", (), directory, arguments)

    async def read_mount_table(self, container: str) -> bytes:
        """Return a container's mount table, in the format of /proc/PID/mountinfo.

        No program of that container is asked for it, because a misplaced mount could have replaced the program.
        """
        python_job = await self.python_job(f"{container}-mounts", [_PRINT_MOUNT_TABLE])
        job = replace(python_job, pid_mode=f"container:{container}")

        table = bytearray()
        errors = bytearray()
        async with self._runner.start(job) as stream:
            async for chunk in stream.chunks():
                if chunk.is_stderr:
                    errors += chunk.data
                else:
                    table += chunk.data

        # A table that is empty or stops in the middle of a line shows that the program failed.
        if not table.endswith(b"\n"):
            raise SessionFailedError(
                "The container's mounts could not be checked.",
                "Connect again. If it keeps failing, mount directories that have no other file system below them.",
                log=errors.decode(errors="replace"),
            )
        return bytes(table)

    async def python_job(self, name: str, arguments: list[str]) -> OneShot:
        """Describe a container that runs `python -c` with these arguments, and has no privileges."""
        python_copy = await self._python.ensure()
        return OneShot(
            name=name,
            argv=[*interpreter.command(_PYTHON_DIRECTORY), *arguments],
            capabilities=[],
            mounts=[bind_mount(python_copy, _PYTHON_DIRECTORY, writable=False)],
            env=interpreter.environment(_PYTHON_DIRECTORY),
        )

    async def _run_in_network(
        self, container: str, job_name: str, capabilities: Sequence[str], directory: Path, arguments: list[str]
    ) -> str:
        python_job = await self.python_job(f"{container}-{job_name}", arguments)
        job = replace(
            python_job,
            capabilities=capabilities,
            network_mode=f"container:{container}",
            mounts=[*python_job.mounts, bind_mount(directory, _GATE_DIRECTORY, writable=False)],
            working_directory=_GATE_DIRECTORY,
        )
        return await self._runner.run(job)
