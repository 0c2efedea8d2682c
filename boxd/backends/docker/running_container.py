"""A session's container, and the scripts of boxd's own that run in it.

A *chore* is a short script that boxd runs to its end, such as one that sends a signal or kills a process.
"""

import asyncio
import contextlib
import logging
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from boxd.backends import Image, LimitsHit, Usage
from boxd.backends.docker import host_tools, scripts
from boxd.backends.docker.attached_stream import AttachedStream
from boxd.backends.docker.container_config import ContainerConfig
from boxd.backends.docker.engine import Engine, EngineRefusedError
from boxd.backends.docker.execs import Exec
from boxd.errors import BoxdError, SessionFailedError
from boxd.policy.plan import SessionPlan, User
from boxd.telemetry.lines import last_words
from boxd.tenants import current_tenant

logger = logging.getLogger("boxd")

CHORE_TIMEOUT_SEC = 10
_MAX_CHORE_OUTPUT_BYTES = 4096
_KILL_ATTEMPTS = 3
# The runtime needs several threads to start a script.
_PIDS_FOR_A_SCRIPT = 6
# How long the engine may take to tell that a container has ended.
_END_NOTICE_SEC = 1
_LIMIT_COUNTER = re.compile(r"^(memory|pids)=(\d{1,18})$", re.MULTILINE)


@dataclass(frozen=True)
class ContainerOnTheHost:
    """How the engine's host knows a container that runs."""

    id: str
    init_pid: int


class RunningContainer:
    """One container, from its start until it is removed."""

    def __init__(self, engine: Engine, name: str, plan: SessionPlan, image: Image) -> None:
        self.name = name
        # This is set once no further process may be started in it.
        self.is_retired = False
        # This is set once it is known to have ended without boxd's doing.
        self.is_lost = False
        self._engine = engine
        self._image = image
        self._plan = plan
        # This is the stdio of the main process. The container ends when it is closed, for whatever reason.
        self._main_stream: AttachedStream | None = None
        # This task ends when the container does. Its result is the last part of what the main process printed.
        self._main_output: asyncio.Task[str] | None = None
        # How often the container has run into its "memory" and its "pids" limit, as last read.
        self._limit_counts = Counter[str]()

    @property
    def is_usable(self) -> bool:
        """Whether it runs, and may be given another process."""
        return self._main_output is not None and not self._main_output.done() and not self.is_retired

    async def start(self, config: ContainerConfig) -> None:
        """Make the container and start it. Call `remove` even if this fails."""
        with_hostname = {**config, "Hostname": self.name}
        await self._engine.call(lambda api: api.create_container_from_config(with_hostname, self.name))
        attach_route = f"/containers/{self.name}/attach?stream=1&stdin=1&stdout=1&stderr=1"
        self._main_stream = await self._engine.attach(attach_route)
        self._main_output = asyncio.create_task(last_words(self._main_stream))
        await self._engine.call(lambda api: api.start(self.name))

    async def locate(self) -> ContainerOnTheHost:
        """Ask the engine for the container's id and the pid of its init."""
        found = await self._engine.call(lambda api: api.inspect_container(self.name))
        return ContainerOnTheHost(found["Id"], found["State"]["Pid"])

    async def remove(self) -> None:
        """End the container with all that runs in it."""
        self.is_retired = True
        try:
            await self._engine.remove(self.name)
        finally:
            if self._main_stream:
                self._main_stream.close()
            if self._main_output:
                await asyncio.wait([self._main_output])

    async def start_script(
        self, user: User, script: str, args: Sequence[str], env: Mapping[str, str] | None = None, *, stdin: bool = False
    ) -> Exec:
        """Start one of boxd's scripts, or raise SessionFailedError if the container has stopped."""
        argv = [*host_tools.script_argv(self._plan, script), *args]
        try:
            return await Exec.start(self._engine, self.name, user, argv, env, stdin=stdin)
        except EngineRefusedError as error:
            raise await self.failure("The container has stopped.", error.explanation) from None

    async def run_chore(self, user: User, script: str, *args: int | str) -> str:
        """Run a short script, note the counters of limits that it prints, and return as much output as came in time.

        It raises nothing, since such a script is often run in a container that is in trouble.
        """
        argv = [*host_tools.script_argv(self._plan, script), *map(str, args)]
        output = b""
        with contextlib.suppress(BoxdError, TimeoutError):
            async with asyncio.timeout(CHORE_TIMEOUT_SEC):
                command = await Exec.start(self._engine, self.name, user, argv)
                with contextlib.closing(command.stream):
                    async for chunk in command.stream:
                        output = (output + chunk)[:_MAX_CHORE_OUTPUT_BYTES]

        text = output.decode(errors="replace")
        for limit, count in _LIMIT_COUNTER.findall(text):
            self._limit_counts[limit] = max(self._limit_counts[limit], int(count))
        return text

    async def kill(self, user: User, script: str, *args: int) -> None:
        """Run a script that kills processes. If it does not report success, remove the whole container.

        The script runs as the process's own user, so a hostile one can kill it first. Nor can every runtime start it in
        a container that is at its pids limit.
        """
        for _ in range(_KILL_ATTEMPTS):
            if scripts.KILLED in await self.run_chore(user, script, *args):
                return

        if await self._is_full_of_pids():
            self._limit_counts["pids"] += 1
        await self.give_up()

    async def clean_up(self, user: User, directories: Sequence[str]) -> None:
        """Remove a dead process's files from these directories, and find out whether the container went with it."""
        async with self._engine.clean_ups.take(current_tenant.get()):
            output = await self.run_chore(user, scripts.REMOVE_TEMPORARY_FILES, *directories)
        if scripts.KILLED not in output:
            self.is_lost = await self.has_ended()

    async def give_up(self) -> None:
        """Remove the container, because one of its processes cannot be killed in any other way."""
        self.is_lost = await self.has_ended()
        if self.is_usable:
            logger.warning("A process in %s could not be killed, so its whole session is closed", self.name)
        self.is_retired = True
        await self._engine.try_to_remove(self.name)

    def limit_counts(self) -> Counter[str]:
        """Return how often each limit has been hit so far, for a later call of `limits_hit_since`."""
        return self._limit_counts.copy()

    def limits_hit_since(self, earlier: Counter[str]) -> LimitsHit:
        """Tell which limits have been hit since then, as far as the last chore has read."""
        increase = self._limit_counts - earlier
        return LimitsHit(memory="memory" in increase, pids="pids" in increase)

    async def usage(self) -> Usage | None:
        """Measure the container, without the files that the kernel only caches for it."""
        try:
            stats: Any = await self._engine.call(lambda api: api.stats(self.name, stream=False, one_shot=True))
            memory = stats["memory_stats"]
            cache = memory["stats"].get("total_inactive_file", memory["stats"].get("inactive_file", 0))
            return Usage(stats["cpu_stats"]["cpu_usage"]["total_usage"] / 1e9, memory["usage"] - cache)
        except (BoxdError, KeyError):
            return None

    async def root_size(self) -> int | None:
        """Ask the engine how many bytes were written to the container's root. The result is None if it has gone."""
        try:
            found = await self._engine.call(lambda api: api.containers(size=True, filters={"name": self.name}))
        except BoxdError:
            return None
        # The filter also finds the helpers, whose names begin with this one.
        sizes = [int(each.get("SizeRw", 0)) for each in found if f"/{self.name}" in each["Names"]]
        return sizes[0] if sizes else None

    async def failure(self, message: str, output: str) -> SessionFailedError:
        """Return the error for a script that did not run, with what it and the container's main process printed."""
        assert self._main_output
        main_output = self._main_output.result() if await self.has_ended() else ""
        return SessionFailedError(
            message,
            f"Check that the image {self._image.name} has `sh` and the usual utilities, and that `cwd` exists.",
            log="\n".join(filter(None, (main_output, output.strip()))),
        )

    async def has_ended(self) -> bool:
        """Tell whether the container has ended, after giving the engine a moment to say so."""
        assert self._main_output
        await asyncio.wait([self._main_output], timeout=_END_NOTICE_SEC)
        return self._main_output.done()

    async def _is_full_of_pids(self) -> bool:
        """Ask the engine whether the pids limit leaves no room to start a script, which could not tell that itself."""
        try:
            stats: Any = await self._engine.call(lambda api: api.stats(self.name, stream=False, one_shot=True))
            return bool(stats["pids_stats"]["current"] + _PIDS_FOR_A_SCRIPT > stats["pids_stats"]["limit"])
        except (BoxdError, KeyError):
            return False
