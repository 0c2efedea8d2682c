"""Starts a command in a running container, and finds out how it ended. Docker calls such a command an exec."""

import asyncio
import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from boxd.backends.docker.attached_stream import AttachedStream
from boxd.backends.docker.engine import Engine
from boxd.errors import BoxdError
from boxd.policy.plan import User

_MAX_OUTPUT_BYTES = 64 * 1024
# Together these give the engine two seconds to record an exit status.
_STATUS_ATTEMPTS = 100
_STATUS_RETRY_SEC = 0.02


@dataclass(frozen=True)
class ExecResult:
    """The exit status of an exec, which is None if it is not known, and the last part of what it printed."""

    status: int | None
    output: str


class Exec:
    """A command that was started in a running container. Its owner must close `stream`, or call `finish`."""

    def __init__(self, engine: Engine, exec_id: str, stream: AttachedStream) -> None:
        self._engine = engine
        self._id = exec_id
        # This carries the command's stdio, and ends when the command does.
        self.stream = stream

    @classmethod
    async def start(
        cls,
        engine: Engine,
        container: str,
        user: User,
        argv: Sequence[str],
        env: Mapping[str, str] | None = None,
        *,
        stdin: bool = False,
    ) -> Self:
        """Start a command as `user`. With `stdin`, what is written to the stream becomes its input.

        `env` may hold secrets. Unlike a container's environment, an exec's is not shown by any inspect call.
        """
        created = await engine.call(
            lambda api: api.exec_create(
                container,
                list(argv),
                stdin=stdin,
                user=f"{user.uid}:{user.gid}",
                environment=dict(env or {}),
            )
        )
        exec_id = created["Id"]
        stream = await engine.attach(f"/exec/{exec_id}/start", {"Detach": False, "Tty": False})
        return cls(engine, exec_id, stream)

    async def is_running(self) -> bool:
        """Ask the engine whether the command still runs."""
        state = await self._inspect()
        return bool(state.get("Running"))

    async def pid_on_the_host(self) -> int | None:
        """Ask the engine for the pid that the command has outside its container. The result is None if it has none."""
        state = await self._inspect()
        return state.get("Pid") or None

    async def exit_status(self) -> int | None:
        """Return the exit status, or None if the engine does not tell it. Call this once the stream has ended."""
        # The engine may end the stream a moment before it records the status.
        for _ in range(_STATUS_ATTEMPTS):
            state = await self._inspect()
            if not state.get("Running"):
                return state.get("ExitCode")
            await asyncio.sleep(_STATUS_RETRY_SEC)
        return None

    async def read_output(self, until: bytes | None = None) -> bytes:
        """Read both outputs until the stream ends, or until what was read ends with `until`. Return the last part."""
        output = b""
        async for data in self.stream:
            output = (output + data)[-_MAX_OUTPUT_BYTES:]
            if until and output.endswith(until):
                break
        return output

    async def finish(self) -> ExecResult:
        """Wait until the command has exited, close its stream, and return how it ended."""
        with contextlib.closing(self.stream):
            output = await self.read_output()
        status = await self.exit_status()
        return ExecResult(status, output.decode(errors="replace"))

    async def _inspect(self) -> dict[str, Any]:
        """Return what the engine knows of the command. The result is empty if the container or the engine has gone."""
        try:
            return dict(await self._engine.call(lambda api: api.exec_inspect(self._id)))
        except BoxdError:
            return {}
