"""A shell runs the commands of one of LangBot's sessions, so that each finds what the earlier ones have left."""

import asyncio
import secrets
from collections.abc import Callable

from boxd.backends import Backend
from boxd.errors import InvalidSpecError
from boxd.langbot.commands import CommandResult, CommandRun, session_closed_error
from boxd.langbot.shell_files import ShellFiles
from boxd.langbot.specs import RawSpec
from boxd.model.config import Config
from boxd.registry.references import InlineServer
from boxd.registry.servers import Servers
from boxd.supervisor.process import ServerProcess
from boxd.supervisor.request import Purpose, StartRequest
from boxd.supervisor.sessions import Sessions
from boxd.supervisor.supervisor import Supervisor
from boxd.tasks import Tasks, in_thread


class Shell:
    """A series of commands that share one of boxd's sessions. Its owner must call `close`.

    On a backend that has no shared sessions, the commands have only their mounts and their skills in common.
    """

    def __init__(
        self,
        label: str,
        *,
        config: Callable[[], Config],
        backend: Backend,
        servers: Servers,
        supervisor: Supervisor,
        sessions: Sessions,
    ) -> None:
        """`label` names its commands in `boxd ps`."""
        self._label = label
        self._backend = backend
        self._servers = servers
        self._supervisor = supervisor
        self._sessions = sessions
        # The supervisor keeps the commands' session under this key. Two shells can have the same label.
        self._session_key = f"{label}/{secrets.token_hex(6)}"
        self._files = ShellFiles(backend.storage.artifacts, config)
        self._writing_files = asyncio.Lock()
        self._running: set[ServerProcess] = set()
        self._readers = Tasks()
        self._is_closed = False

    @property
    def is_running_a_command(self) -> bool:
        return bool(self._running)

    async def add_skill(self, name: str, path: str, field: str) -> None:
        """Show the commands a copy of the host directory at `path`. `field` names it in an error.

        A skill never changes, so a copy is as good as a mount. Unlike a mount, it can be added to a session that runs.
        """
        source = await in_thread(lambda: self._servers.paths().check(path, field))
        if not source.is_directory:
            raise InvalidSpecError(f"{field}: {path} is a file.", "Name the directory that holds it.")

        async with self._writing_files:
            self._require_open()
            await self._files.add_skill(name, source, path=path, field=field)

    async def define_server(self, spec: RawSpec, label: str) -> InlineServer:
        """Add the host's install settings to a spec, and check it against the policy."""
        # Behind a gate, it is the gate that goes through the host's proxies.
        connects_directly = spec["box"].get("network") == "on"
        async with self._writing_files:
            self._require_open()
            env = await self._files.write_settings(spec["env"], with_proxies=connects_directly)

        definition = await self._servers.define_inline(spec | {"env": env}, label)
        return definition.server

    def server_request(self, server: InlineServer) -> StartRequest:
        """Return the request that starts a server from `define_server`, with the files that its settings refer to."""
        return StartRequest(self._servers.require_enabled(server), extra_trees=(self._files.settings_tree(),))

    async def run(self, spec: RawSpec, script: str, timeout_sec: float) -> CommandResult:
        """Run a command in the session that this shell's commands share. Its output is not logged."""
        server = await self.define_server(spec, self._label)
        session_key = self._session_key if self._backend.capabilities.shared_sessions else None
        return await self._run(self._command_request(server, session_key), script, timeout_sec, logs_output=False)

    async def run_in_own_session(self, spec: RawSpec, script: str, timeout_sec: float, label: str) -> CommandResult:
        """Run a command in a session that ends with it. Its output goes to the log of `label` too."""
        server = await self.define_server(spec, label)
        return await self._run(self._command_request(server, None), script, timeout_sec, logs_output=True)

    async def close(self) -> None:
        """Stop the commands that are running, close their session, and delete the shell's files."""
        self._is_closed = True
        running = list(self._running)
        for process in running:
            process.stop(session_closed_error())
        for process in running:
            await process.ended()

        await self._sessions.close_idle(lambda slot: slot.plan.kept_for == self._session_key)
        await self._readers.close()
        async with self._writing_files:
            await self._files.remove()

    def _command_request(self, server: InlineServer, session_key: str | None) -> StartRequest:
        trees = (self._files.settings_tree(), self._files.skills_tree())
        return StartRequest(self._servers.require_enabled(server), Purpose.COMMAND, trees, shell=session_key)

    async def _run(self, request: StartRequest, script: str, timeout_sec: float, *, logs_output: bool) -> CommandResult:
        self._require_open()
        lease = self._supervisor.start(request)
        command = CommandRun(lease, self._readers, logs_output=logs_output)
        self._running.add(lease.process)
        try:
            return await command.run(script.encode(), timeout_sec)
        finally:
            self._running.remove(lease.process)

    def _require_open(self) -> None:
        if self._is_closed:
            raise session_closed_error()
