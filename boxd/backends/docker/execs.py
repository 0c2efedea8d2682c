"""Commands executed in a running container."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from boxd.backends.docker.engine import Engine, Stream
from boxd.errors import BoxdError
from boxd.policy.plan import User

_MAX_OUTPUT = 64 * 1024


@dataclass
class Exec:
    engine: Engine
    id: str
    # It ends when the command does.
    output: Stream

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
    ) -> "Exec":
        # Unlike a container's environment, an exec's shows in no inspect call.
        created = await engine.call(
            lambda api: api.exec_create(
                container,
                list(argv),
                stdin=stdin,
                user=f"{user.uid}:{user.gid}",
                environment=dict(env or {}),
            )
        )
        output = await engine.attach(f"/exec/{created['Id']}/start", {"Detach": False, "Tty": False})
        return cls(engine, created["Id"], output)

    async def inspect(self) -> dict[str, Any]:
        """Empty if the container or the engine has gone."""
        try:
            return dict(await self.engine.call(lambda api: api.exec_inspect(self.id)))
        except BoxdError:
            return {}

    async def status(self) -> int | None:
        """The exit status, once the output has ended. The engine can take a moment to record it."""
        for _ in range(100):
            state = await self.inspect()
            if not state.get("Running"):
                return state.get("ExitCode")
            await asyncio.sleep(0.02)
        return None

    async def read(self, until: bytes | None = None) -> bytes:
        """The end of the output so far, once it is complete or ends with `until`."""
        text = b""
        async for chunk in self.output:
            text = (text + chunk)[-_MAX_OUTPUT:]
            if until and text.endswith(until):
                break
        return text

    async def finish(self) -> tuple[int | None, str]:
        try:
            text = await self.read()
        finally:
            self.output.close()
        return await self.status(), text.decode(errors="replace")
