"""One container, and the processes in it."""

import asyncio
import contextlib
import logging
import re
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from boxd.backends import Exit, Image, Launch, Report, Tree, Usage
from boxd.backends.docker import host_tools, scripts
from boxd.backends.docker.container import bind
from boxd.backends.docker.engine import Engine, EngineRefusedError, Stream
from boxd.backends.docker.execs import Exec
from boxd.backends.docker.helper import Helper
from boxd.backends.docker.process import DockerProcess
from boxd.backends.docker.shared_mount_dir import SharedMountDir
from boxd.backends.docker.siblings import Siblings
from boxd.backends.docker.stdio import ExecSocket, Fifos, Stdio
from boxd.backends.local import files, users
from boxd.backends.local.gate_sockets import GateSockets, lay_out_names
from boxd.diagnostics import BoxKey, RaiseLimit, SetOption
from boxd.errors import BoxdError, ProcessExitedError, SessionFailedError
from boxd.gate import Gate
from boxd.policy.plan import SessionPlan, User
from boxd.tasks import in_thread, run_uncancelled
from boxd.telemetry.lines import last_words, report_lines

logger = logging.getLogger("boxd")

# Each start leaves a line in the session's /etc/passwd, so a busy session is replaced now and then.
_MAX_STARTS = 1000
_CHORE_TIMEOUT_SEC = 10
_KILL_ATTEMPTS = 3


class DockerSession:
    def __init__(self, engine: Engine, plan: SessionPlan, image: Image, directory: Path, has_fifos: bool) -> None:
        self._has_fifos = has_fifos
        self._engine = engine
        self._plan = plan
        self._image = image
        self._directory = directory
        self._name = f"boxd-{directory.name}"
        self._user = plan.user
        self._shell = host_tools.shell(plan)
        self._lifeline: Stream | None = None
        self._main: asyncio.Task[str] | None = None
        self._entrance: GateSockets | None = None
        self._starts = 0
        # The own directory and the variables that a shell's commands share.
        self._login: tuple[str, dict[str, str]] | None = None
        self._siblings = defaultdict[int, Siblings](Siblings)
        self._retired = self._lost = False
        self._limit_hits = {"memory": 0, "pids": 0}

    @property
    def accepting(self) -> bool:
        is_worn = self._starts >= _MAX_STARTS and not self._login
        return bool(self._main and not self._main.done() and not self._retired and not is_worn)

    @property
    def name(self) -> str:
        """That of its container."""
        return self._name

    async def open(self, trees: Sequence[Tree], configure: Callable[[list[dict[str, Any]]], dict[str, Any]]) -> None:
        """Start the container. The caller closes the session even if this fails."""
        if self._user is None and self._plan.private and any(tree.writable for tree in trees):
            self._user = users.writer()
        self._directory.mkdir()
        self._accounts = users.Accounts(self._directory, runs_as_root=bool(self._user and self._user.uid == 0))
        if self._plan.kept_for:
            self._user = self._user or users.new_user()
            self._login = self._log_in(self._user, None)
        self._hatch = SharedMountDir(self._directory / "trees", private=self._plan.private)
        binds = await in_thread(self._hatch.binds, trees, self._user)
        if self._plan.entry_point:
            await in_thread(host_tools.lay_out, self._directory / "trees")
        binds += [
            bind(self._accounts.passwd, "/etc/passwd", writable=False),
            bind(self._accounts.group, "/etc/group", writable=False),
        ]
        if self._plan.hosts is not None:
            for file in lay_out_names(self._directory, self._name):
                binds.append(bind(file, f"/etc/{file.name}", writable=False))
        config = configure(binds) | {"Hostname": self._name}
        await self._engine.call(lambda api: api.create_container_from_config(config, self._name))
        self._lifeline = await self._engine.attach(
            f"/containers/{self._name}/attach?stream=1&stdin=1&stdout=1&stderr=1"
        )
        self._main = asyncio.create_task(last_words(self._lifeline))
        await self._engine.call(lambda api: api.start(self._name))
        await self._check_mounts()

    async def connect_to(self, gate: Gate, helper: Helper) -> None:
        directory, self._entrance = self._directory / "gate", GateSockets(gate)
        directory.mkdir()
        if not await self._entrance.open(directory, partial(helper.run, self._name, directory)):
            self._retired = True  # So that the next connection gets another try.

    async def _check_mounts(self) -> None:
        """The engine looked each path up again, and a link may have been swapped in since the policy did."""
        if not self._plan.mounts:
            return
        assert self._user
        targets = [mount.target for mount in self._plan.mounts]
        status, output = await (await self._exec(self._user, scripts.IDENTIFY, targets)).finish()
        if status != 0:
            raise await self._failure("The mounts could not be checked with `stat`.", output)
        found = output.split()
        for index, mount in enumerate(self._plan.mounts):
            if found[index : index + 1] != [f"{mount.source.device}:{mount.source.inode}"]:
                raise mount.source.changed()

    async def place(self, trees: Sequence[Tree]) -> None:
        await in_thread(self._hatch.shelf.place, trees)

    async def run(self, launch: Launch, report: Report) -> Exit:
        assert self._user, "only a session with a writable tree runs commands"
        assert launch.cwd
        assert launch.home
        before = dict(self._limit_hits)
        env = {"HOME": launch.home, "USER": self._accounts.add(self._user, launch.home), **launch.env}
        command = await self._exec(self._user, scripts.RUN, [launch.cwd, *launch.argv], env)
        with contextlib.closing(command.output):
            await report_lines(command.output, report)
        status = await command.status()
        if status is None:
            raise await self._failure("The sandbox ended while a command ran.", "")
        if status:
            await self._chore(self._user, scripts.COUNTERS)
        return self._exit(status, before)

    async def start(self, launch: Launch) -> DockerProcess:
        self._starts += 1
        start = self._starts
        user = self._user or users.new_user()
        if launch.uid is not None:
            user = User(launch.uid, user.gid)
        own, login = self._login or self._log_in(user, launch.home)
        await self._siblings[user.uid].join()
        reap = partial(self._reap, user, start, dict(self._limit_hits))

        async def launch_it(undo: contextlib.ExitStack) -> DockerProcess | bytes:
            place = await in_thread(self._admit, user, start, launch.trees)
            stdio: Stdio = undo.enter_context(contextlib.closing(Fifos(place[0]) if place else ExecSocket()))
            args = [place[1] if place else "", own, launch.cwd or login["HOME"], users.umask(self._plan), *launch.argv]
            script = scripts.LAUNCH_BESIDE if self._login else scripts.LAUNCH
            command = await self._exec(user, script, args, {**login, **launch.env}, stdin=not place)
            undo.callback(command.output.close)
            output = await stdio.launched(command)
            if not (said := re.search(rb"(\d+) %s$" % scripts.STARTED, output)):
                return output
            await stdio.connect(command)
            pid = int(said[1])
            signal_one = partial(self._signal, user, pid)
            if self._login:
                signal_all = partial(self._signal, user, -pid)
            else:
                signal_all = partial(self._chore, user, scripts.SIGNAL_GROUP)
            reap_it = partial(reap, pid) if self._login else reap
            return DockerProcess(command, stdio, signal_one, signal_all, reap_it, lambda: self._lost)

        with contextlib.ExitStack() as undo:
            launching = asyncio.create_task(launch_it(undo))
            try:
                result = await asyncio.shield(launching)
            except BaseException:
                await run_uncancelled(self._abandon(launching, reap))
                raise
            if isinstance(result, DockerProcess):
                undo.pop_all()
                return result
        ending = await run_uncancelled(reap())
        raise await self._launch_failure(ending, result.decode(errors="replace"))

    def _admit(self, user: User, start: int, trees: Sequence[Tree]) -> tuple[Path, str] | None:
        self._hatch.admit(user, trees)
        return self._hatch.make_fifos(user, start) if self._has_fifos else None

    def _log_in(self, user: User, home: str | None) -> tuple[str, dict[str, str]]:
        own = users.own_directory()
        return own, self._accounts.log_in(user, home or f"{own}/home", own)

    async def _abandon(self, launching: asyncio.Task[Any], reap: Callable[[], Awaitable[object]]) -> None:
        """A command that the engine is still starting would escape the kill, so let the launch finish first."""
        await asyncio.wait([launching], timeout=_CHORE_TIMEOUT_SEC / 2)
        if launching.cancel():
            self._retired = True
        await asyncio.gather(launching, return_exceptions=True)
        await reap()

    async def usage(self) -> Usage | None:
        try:
            stats: Any = await self._engine.call(lambda api: api.stats(self._name, stream=False, one_shot=True))
            memory = stats["memory_stats"]
            cache = memory["stats"].get("total_inactive_file", memory["stats"].get("inactive_file", 0))
            return Usage(stats["cpu_stats"]["cpu_usage"]["total_usage"] / 1e9, memory["usage"] - cache)
        except (BoxdError, KeyError):
            return None

    async def close(self) -> None:
        self._retired = True
        try:
            await self._engine.remove(self._name)
        finally:
            if self._entrance:
                await self._entrance.close()
            if self._lifeline:
                self._lifeline.close()
            if self._main:
                await asyncio.wait([self._main])
            await in_thread(files.remove, self._directory)

    async def _exec(
        self,
        user: User,
        script: str,
        args: Sequence[str] = (),
        env: dict[str, str] | None = None,
        *,
        stdin: bool = False,
    ) -> Exec:
        try:
            return await Exec.start(self._engine, self._name, user, [*self._shell(script), *args], env, stdin=stdin)
        except EngineRefusedError as error:
            raise await self._failure("The container has stopped.", error.explanation) from None

    async def _chore(self, user: User, script: str, *args: object) -> str:
        """Run one of boxd's own scripts, noting any counters that it prints. Gives as much output as came in time."""
        output = b""
        with contextlib.suppress(BoxdError, TimeoutError):
            async with asyncio.timeout(_CHORE_TIMEOUT_SEC):
                command = await Exec.start(self._engine, self._name, user, [*self._shell(script), *map(str, args)])
                with contextlib.closing(command.output):
                    async for chunk in command.output:
                        output = (output + chunk)[:4096]
        text = output.decode(errors="replace")
        for limit, count in re.findall(r"^(memory|pids)=(\d{1,18})$", text, re.MULTILINE):
            self._limit_hits[limit] = max(self._limit_hits[limit], int(count))
        return text

    async def _signal(self, user: User, pid: int, number: int) -> str:
        return await self._chore(user, scripts.SIGNAL, number, pid)

    async def _reap(self, user: User, start: int, before: dict[str, int], command: int | None = None) -> Exit:
        """Kill a process and all that it started, or a shell's `command`. Tells the limits hit since `before`."""
        async with self._siblings[user.uid].leave() as is_last:
            if command is not None:
                await self._kill(user, scripts.KILL_ONE, command)
            elif self._plan.private:
                await self._kill(user, scripts.KILL)
            else:
                await self._kill(user, (scripts.KILL if is_last else scripts.KILL_GROUP) + scripts.CLEAN)
        await in_thread(self._hatch.dismiss, user, start)
        return self._exit(None, before)

    async def _kill(self, user: User, script: str, *args: object) -> None:
        for _ in range(_KILL_ATTEMPTS):
            if scripts.KILLED in await self._chore(user, script, *args):
                return
        assert self._main
        self._lost = bool((await asyncio.wait([self._main], timeout=1))[0])
        # The script runs as the process's own user, so a hostile one can kill it first. It must not outlive that.
        if self.accepting:
            logger.warning("A process in %s could not be killed, so its whole session is closed", self._name)
        self._retired = True
        await self._engine.discard(self._name)

    def _exit(self, status: int | None, before: dict[str, int]) -> Exit:
        return Exit(status, self._limit_hits["memory"] > before["memory"], self._limit_hits["pids"] > before["pids"])

    async def _launch_failure(self, ending: Exit, output: str) -> BoxdError:
        if ending.hit_pids_limit or re.search("(?i)(can.?t|cannot) fork|temporarily unavailable", output):
            self._retired = True
            return ProcessExitedError(
                f"The process could not start: its session is at pids_limit ({self._plan.limits.pids_limit}).",
                "Connect again for a new session.",
                fixes=[
                    RaiseLimit(BoxKey.PIDS_LIMIT, self._plan.limits.pids_limit),
                    SetOption(BoxKey.SESSION, "private", purpose="To give it a session of its own instead"),
                ],
                phase="start",
                log=output,
            )
        return await self._failure("The process could not be launched.", output)

    async def _failure(self, message: str, output: str) -> SessionFailedError:
        assert self._main
        await asyncio.wait([self._main], timeout=1)
        return SessionFailedError(
            message,
            f"Check that the image {self._image.name} has `sh` and the usual utilities, and that `cwd` exists.",
            log="\n".join(filter(None, (self._main.result() if self._main.done() else "", output.strip()))),
        )
