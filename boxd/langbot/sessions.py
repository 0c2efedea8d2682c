"""One of LangBot's sessions. Its commands share one of boxd's, and each server and each install has another."""

import asyncio
import contextlib
import shlex
import time
from collections.abc import Callable, Iterator
from typing import Any

from boxd.errors import MountNotAllowedError, OutOfMemoryError
from boxd.langbot import specs, workspace
from boxd.langbot.failures import NoProcessError, NoSessionError, SessionConflictError
from boxd.langbot.processes import Managed, moment
from boxd.langbot.services import LangBotServices
from boxd.langbot.shells import Shells
from boxd.langbot.wire import SKILLS, Context, ProcessSpec, SessionSpec, label_for
from boxd.model.server import parse_spec
from boxd.policy.paths import resolve
from boxd.tasks import Tasks, in_thread

MAX_EXITED = 256
_EXITED_KEPT_SEC = 300
# LangBot waits 60 s for a session and 30 s for a process. What is still being fetched by then goes on.
_IMAGE_WAIT_SEC = 45
_START_WAIT_SEC = 20


class LangBotSession:
    def __init__(
        self,
        services: LangBotServices,
        shells: Shells,
        context: Context,
        spec: SessionSpec,
        on_idle: Callable[["LangBotSession"], object],
    ) -> None:
        self.context = context
        self.spec = spec
        self.id = spec.session_id
        # Whether a request for it has ever passed the policy.
        self.is_admitted = False
        self._services = services
        self._shell = shells.open(label_for(self.id), SKILLS)
        self._on_idle = on_idle
        self._processes: dict[str, Managed] = {}
        self._tasks = Tasks()
        self._created_at = self._used_at = time.time()
        self._uses = 0
        self._idle_timer: asyncio.TimerHandle | None = None
        self._is_closed = False

    @property
    def running(self) -> int:
        return sum(not managed.exited_at for managed in self._processes.values())

    @property
    def idle_since(self) -> float | None:
        """None if it is not one to end for being idle."""
        return None if self._uses or self.spec.persistent else self._used_at

    def info(self) -> dict[str, Any]:
        return self.spec.settings | {
            "session_id": self.id,
            "backend_name": self._services.backend.name,
            "backend_session_id": self.context.prefix + self.id,
            "created_at": moment(self._created_at),
            "last_used_at": moment(self._used_at),
            "status": "running" if self._shell.running else "idle",
        }

    def processes(self) -> dict[str, Managed]:
        exited = sorted((each.exited_at, name) for name, each in self._processes.items() if each.exited_at)
        for index, (exited_at, name) in enumerate(reversed(exited)):
            if index >= MAX_EXITED or time.time() - exited_at > _EXITED_KEPT_SEC:
                del self._processes[name]
        return self._processes

    def process(self, name: str) -> Managed:
        if (managed := self.processes().get(name)) is None:
            raise NoProcessError(f"The session {self.id} has no process {name!r}.", "Start it first.")
        return managed

    async def create(self, spec: SessionSpec) -> None:
        """No sandbox opens until there is something to run."""
        with self._in_use():
            await self._take(spec)
            checked = parse_spec(specs.command_spec(self._services, spec))
            fetching = self._tasks.spawn(self._services.upkeep.fetch_image(label_for(self.id), checked))
            await asyncio.wait([fetching], timeout=_IMAGE_WAIT_SEC)
            self._check_open()
            if fetching.done():
                fetching.result()
            self.spec, self.is_admitted = spec, True

    async def execute(self, spec: SessionSpec) -> dict[str, Any]:
        with self._in_use():
            await (self._take(spec) if self.is_admitted else self.create(spec))
            # An install gets the variables of one server, and is logged with it.
            server = specs.installed_server(spec)
            command, apart = specs.command_spec(self._services, spec), server and label_for(server)
            outcome = await self._shell.run(command, spec.cmd.encode(), spec.timeout_sec, apart=apart)
        has_cause = outcome.status is None or isinstance(outcome.ending, OutOfMemoryError)
        return {
            "session_id": self.id,
            "backend_name": self._services.backend.name,
            "status": "timed_out" if outcome.status is None else "completed",
            "exit_code": outcome.status,
            "stdout": outcome.stdout.strip(),
            "stderr": (outcome.stderr.strip() + f"\nboxd: {outcome.ending.message}" * has_cause).strip(),
            "duration_ms": round(outcome.seconds * 1000),
        }

    async def start(self, spec: ProcessSpec) -> Managed:
        services, name = self._services, spec.process_id
        with self._in_use():
            equipped, settings = await self._shell.equip(specs.server_spec(services, self.spec, spec))
            server = (await services.servers.define_inline(equipped, label_for(name))).server
            while (old := self.processes().get(name)) and not old.process.has_ended:
                await old.stop("LangBot has replaced it.")
            self._check_open()
            managed = self._processes[name] = Managed(services, server, self.id, spec, settings)
            self._tasks.spawn(self._keep(managed))
            with contextlib.suppress(TimeoutError):
                if not await asyncio.wait_for(managed.process.started(), _START_WAIT_SEC):
                    raise await managed.process.ended()
            return managed

    async def stop(self, name: str) -> None:
        await (managed := self.process(name)).stop("LangBot has stopped it.")
        if self._processes.get(name) is managed:
            del self._processes[name]

    def close(self, owner: Tasks) -> asyncio.Task[None]:
        """It takes nothing more from now on. All that it ran is gone when the task ends."""
        self._is_closed = True
        if self._idle_timer:
            self._idle_timer.cancel()
        return owner.spawn_cleanup(self._close())

    async def _close(self) -> None:
        stops = [managed.stop("Its session was deleted.") for managed in self._processes.values()]
        await asyncio.gather(*stops, self._shell.close())
        await self._tasks.close()

    async def _keep(self, managed: Managed) -> None:
        with self._in_use():
            await managed.run()

    async def _take(self, spec: SessionSpec) -> None:
        """Check that a request is for this session as it is, and provide the files that it names."""
        for key in (*spec.settings, "other_mounts"):
            if (value := getattr(spec, key)) != (had := getattr(self.spec, key)):
                raise SessionConflictError(
                    f"The session {self.id} has {key} = {had!r}, and this request has {value!r}.",
                    "Delete the session, or use another.",
                )
        if path := spec.workspace:
            writable, paths = spec.host_path_mode == "rw", self._services.servers.paths
            if nearest := await in_thread(lambda: workspace.make(paths(), path, writable=writable)):
                await self._make_as_its_owner(nearest, resolve(path))
        for index, mount in enumerate(spec.extra_mounts):
            if mount.skill:
                await self._shell.copy_in(mount.skill, mount.host_path, f"extra_mounts.{index}")

    async def _make_as_its_owner(self, nearest: str, path: str) -> None:
        """A command runs as the owner of its mount."""
        settings = {"host_path": nearest, "host_path_mode": "rw", "workdir": None, "network": "off"}
        maker = self.spec.model_copy(update=settings | {"env": {}, "extra_mounts": []})
        script = f"mkdir -p -- {shlex.quote('.' + path.removeprefix(nearest))}".encode()
        command = specs.command_spec(self._services, maker)
        if (outcome := await self._shell.run(command, script, 30, apart=label_for(self.id))).status != 0:
            raise MountNotAllowedError(
                f"host_path: cannot make {path}.", "Make it as LangBot's user.", log=outcome.stderr
            )

    def _check_open(self) -> None:
        if self._is_closed:
            raise NoSessionError(f"The session {self.id} was deleted.", "Create it again.")

    @contextlib.contextmanager
    def _in_use(self) -> Iterator[None]:
        if self._idle_timer:
            self._idle_timer.cancel()
        self._uses += 1
        self._used_at = time.time()
        try:
            yield
        finally:
            self._uses -= 1
            self._used_at = time.time()
            if not (self._uses or self._is_closed):
                self._rest()

    def _rest(self) -> None:
        if not self.is_admitted:
            self._on_idle(self)
        elif not self.spec.persistent:
            idle_sec = self._services.config().limits.session_idle_sec
            self._idle_timer = asyncio.get_running_loop().call_later(idle_sec, self._on_idle, self)
