"""One of LangBot's sessions: a name for a set of settings, under which it runs commands and managed processes."""

import asyncio
import contextlib
import shlex
import time
from collections.abc import Callable, Iterator

from boxd.errors import MountNotAllowedError, OutOfMemoryError
from boxd.langbot.commands import CommandResult
from boxd.langbot.failures import NoProcessError, NoSessionError, SessionConflictError
from boxd.langbot.processes import ManagedProcess, start_managed_process
from boxd.langbot.shells import Shell
from boxd.langbot.specs import SpecTranslator, process_being_installed
from boxd.langbot.wire import Payload, ProcessSpec, SessionSpec, WorkspaceContext, format_time, label_for
from boxd.langbot.workspace import make_workspace
from boxd.model.config import Config
from boxd.model.server import parse_spec
from boxd.policy.paths import PathPolicy, resolve
from boxd.relay.connector import Connector
from boxd.supervisor.upkeep import Upkeep
from boxd.tasks import Tasks, in_thread

# LangBot may ask why a process has exited, so a session remembers this many of them, for this long.
MAX_EXITED_PROCESSES = 256
_EXITED_KEPT_SEC = 300
# LangBot waits 60 s for a session and 30 s for a process, so it is answered sooner. What is being fetched then goes on.
_IMAGE_WAIT_SEC = 45
_START_WAIT_SEC = 20
_MKDIR_TIMEOUT_SEC = 30


class LangBotSession:
    """What LangBot takes to be one sandbox.

    In boxd it is several sessions. The commands share one, and each managed process and each install has its own.
    """

    def __init__(
        self,
        context: WorkspaceContext,
        spec: SessionSpec,
        on_unused: Callable[["LangBotSession"], object],
        *,
        shell: Shell,
        backend_name: str,
        config: Callable[[], Config],
        paths: Callable[[], PathPolicy],
        translator: SpecTranslator,
        upkeep: Upkeep,
        connector: Connector,
    ) -> None:
        """`on_unused` is called when the session should be deleted: it was refused, or has been idle for too long."""
        self.id = spec.session_id
        self.full_id = context.full_session_id(spec.session_id)
        self.context = context
        self.spec = spec
        # Whether a request for it has ever passed the policy. Until then, no other action can see it.
        self.is_admitted = False

        self._on_unused = on_unused
        self._shell = shell
        self._backend_name = backend_name
        self._config = config
        self._paths = paths
        self._translator = translator
        self._upkeep = upkeep
        self._connector = connector

        self._processes: dict[str, ManagedProcess] = {}
        self._tasks = Tasks()
        self._created_at = time.time()
        self._last_used_at = self._created_at
        # The number of actions and managed processes that are using it now.
        self._use_count = 0
        self._idle_timer: asyncio.TimerHandle | None = None
        self._is_closed = False

    @property
    def running_process_count(self) -> int:
        return sum(1 for process in self._processes.values() if not process.exited_at)

    @property
    def idle_since(self) -> float | None:
        """When it was last used. None if it must not be deleted for being idle, as it is in use or persistent."""
        if self._use_count or self.spec.persistent:
            return None
        return self._last_used_at

    def describe(self) -> Payload:
        """Return its settings and its state for a reply."""
        return self.spec.fixed_settings | {
            "session_id": self.id,
            "backend_name": self._backend_name,
            "backend_session_id": self.full_id,
            "created_at": format_time(self._created_at),
            "last_used_at": format_time(self._last_used_at),
            "status": "running" if self._shell.is_running_a_command else "idle",
        }

    def processes(self) -> dict[str, ManagedProcess]:
        """Return the managed processes that run or have lately exited, by their ids."""
        self._forget_old_processes()
        return self._processes

    def get_process(self, process_id: str) -> ManagedProcess:
        """Return one of `processes`, or raise `NoProcessError`."""
        process = self.processes().get(process_id)
        if process is None:
            raise NoProcessError(f"The session {self.id} has no process {process_id!r}.", "Start it first.")
        return process

    async def create(self, spec: SessionSpec) -> None:
        """Check a request against the policy, and fetch its image. No sandbox opens until there is something to run."""
        with self._in_use():
            await self._prepare_for(spec)

            server_spec = parse_spec(self._translator.command_spec(spec))
            fetching = self._tasks.spawn(self._upkeep.fetch_image(label_for(self.id), server_spec))
            await asyncio.wait([fetching], timeout=_IMAGE_WAIT_SEC)
            self._require_open()
            if fetching.done():
                fetching.result()  # This raises if the policy has refused it, or the image cannot be had.

            self.spec = spec
            self.is_admitted = True

    async def execute(self, spec: SessionSpec) -> Payload:
        """Run the request's command, and return the reply. The first command also creates the session."""
        with self._in_use():
            if self.is_admitted:
                await self._prepare_for(spec)
            else:
                await self.create(spec)

            command = self._translator.command_spec(spec)
            process_id = process_being_installed(spec)
            if process_id:
                # An install gets the variables of one server, so it is kept from the others, and logged with that one.
                label = label_for(process_id)
                result = await self._shell.run_in_own_session(command, spec.cmd, spec.timeout_sec, label)
            else:
                result = await self._shell.run(command, spec.cmd, spec.timeout_sec)
        return self._describe_result(result)

    async def start_process(self, spec: ProcessSpec) -> ManagedProcess:
        """Start a managed process. One that has the same id is stopped first."""
        with self._in_use():
            server_spec = self._translator.server_spec(self.spec, spec)
            server = await self._shell.define_server(server_spec, label_for(spec.process_id))
            await self._stop_predecessors(spec.process_id)
            self._require_open()

            process = start_managed_process(self._connector, self._shell.server_request(server), self.id, spec)
            self._processes[spec.process_id] = process
            self._tasks.spawn(self._run_process(process))
            await process.wait_for_start(_START_WAIT_SEC)
            return process

    async def stop_process(self, process_id: str) -> None:
        """Stop a managed process, and forget it."""
        process = self.get_process(process_id)
        await process.stop("LangBot has stopped it.")
        # Another process may have been started under this id meanwhile.
        if self._processes.get(process_id) is process:
            del self._processes[process_id]

    def close(self, owner: Tasks) -> asyncio.Task[None]:
        """Refuse all further work at once, and return a task of `owner` that ends when all that ran here is gone."""
        self._is_closed = True
        self._cancel_idle_timer()
        return owner.spawn_cleanup(self._stop_everything())

    async def _stop_everything(self) -> None:
        stops = [process.stop("Its session was deleted.") for process in self._processes.values()]
        await asyncio.gather(*stops, self._shell.close())
        await self._tasks.close()

    def _require_open(self) -> None:
        if self._is_closed:
            raise NoSessionError(f"The session {self.id} was deleted.", "Create it again.")

    # Commands and their files.

    async def _prepare_for(self, spec: SessionSpec) -> None:
        """Check that a request has this session's settings, and provide the workspace and the skills that it names."""
        _require_same_settings(self.spec, spec)
        if spec.workspace:
            await self._make_workspace(spec.workspace, writable=spec.host_path_mode == "rw")
        for index, mount in enumerate(spec.extra_mounts):
            if mount.skill_name:
                await self._shell.add_skill(mount.skill_name, mount.host_path, f"extra_mounts.{index}")

    async def _make_workspace(self, workspace: str, *, writable: bool) -> None:
        foreign_ancestor = await in_thread(lambda: make_workspace(self._paths(), workspace, writable=writable))
        if foreign_ancestor:
            await self._make_directory_in_sandbox(resolve(workspace), foreign_ancestor)

    async def _make_directory_in_sandbox(self, path: str, ancestor: str) -> None:
        """Make a directory below one of another user's. A command can, since it runs as the owner of its mount."""
        changes: Payload = {
            "host_path": ancestor,
            "host_path_mode": "rw",
            "workdir": None,
            "network": "off",
            "env": {},
            "extra_mounts": [],
        }
        command = self._translator.command_spec(self.spec.model_copy(update=changes))
        relative_path = "." + path.removeprefix(ancestor)
        script = f"mkdir -p -- {shlex.quote(relative_path)}"

        result = await self._shell.run_in_own_session(command, script, _MKDIR_TIMEOUT_SEC, label_for(self.id))
        if result.exit_status != 0:
            raise MountNotAllowedError(
                f"host_path: cannot make {path}.", "Make it as LangBot's user.", log=result.stderr
            )

    def _describe_result(self, result: CommandResult) -> Payload:
        stderr = result.stderr.strip()
        # A command that was killed cannot say why.
        if result.has_timed_out or isinstance(result.end_reason, OutOfMemoryError):
            stderr += f"\nboxd: {result.end_reason.message}"

        return {
            "session_id": self.id,
            "backend_name": self._backend_name,
            "status": "timed_out" if result.has_timed_out else "completed",
            "exit_code": result.exit_status,
            "stdout": result.stdout.strip(),
            "stderr": stderr.strip(),
            "duration_ms": round(result.duration_sec * 1000),
        }

    # Managed processes.

    async def _run_process(self, process: ManagedProcess) -> None:
        with self._in_use():
            await process.run(self._config().limits.session_idle_sec)

    async def _stop_predecessors(self, process_id: str) -> None:
        """Return when no process runs under this id. While one is being stopped, another request may start the next."""
        while True:
            predecessor = self.processes().get(process_id)
            if predecessor is None or predecessor.has_ended:
                return
            await predecessor.stop("LangBot has replaced it.")

    def _forget_old_processes(self) -> None:
        exit_times = {key: process.exited_at for key, process in self._processes.items() if process.exited_at}
        newest_first = sorted(exit_times, key=lambda process_id: exit_times[process_id], reverse=True)
        for index, process_id in enumerate(newest_first):
            age_sec = time.time() - exit_times[process_id]
            if index >= MAX_EXITED_PROCESSES or age_sec > _EXITED_KEPT_SEC:
                del self._processes[process_id]

    # Ending when unused.

    @contextlib.contextmanager
    def _in_use(self) -> Iterator[None]:
        """Keep the session from being deleted as unused while the block runs."""
        self._cancel_idle_timer()
        self._use_count += 1
        self._last_used_at = time.time()
        try:
            yield
        finally:
            self._use_count -= 1
            self._last_used_at = time.time()
            if self._use_count == 0 and not self._is_closed:
                self._schedule_deletion()

    def _schedule_deletion(self) -> None:
        if not self.is_admitted:
            self._on_unused(self)
        elif not self.spec.persistent:
            idle_sec = self._config().limits.session_idle_sec
            self._idle_timer = asyncio.get_running_loop().call_later(idle_sec, self._on_unused, self)

    def _cancel_idle_timer(self) -> None:
        if self._idle_timer:
            self._idle_timer.cancel()


def _require_same_settings(existing: SessionSpec, requested: SessionSpec) -> None:
    existing_settings = _settings_to_compare(existing)
    for key, value in _settings_to_compare(requested).items():
        if value != existing_settings[key]:
            raise SessionConflictError(
                f"The session {existing.session_id} has {key} = {existing_settings[key]!r}, "
                f"and this request has {value!r}.",
                "Delete the session, or use another.",
            )


def _settings_to_compare(spec: SessionSpec) -> Payload:
    # The error shows these values, so a mount is reduced to the three that matter.
    mounts = [(mount.host_path, mount.mount_path, mount.mode) for mount in spec.ordinary_mounts]
    return spec.fixed_settings | {"other_mounts": mounts}
