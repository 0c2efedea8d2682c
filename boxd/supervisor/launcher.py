"""The steps between a request and a program that can be started."""

import asyncio
import contextlib
import importlib
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from boxd import clock
from boxd.diagnostics import Notice, NoticeCode
from boxd.logins import Logins
from boxd.model.config import MEGABYTE, Config
from boxd.model.raw import unescape
from boxd.model.server import ServerSpec
from boxd.policy.paths import is_within
from boxd.policy.plan import Plan, RemotePlan
from boxd.provision.deadline import StartupDeadline
from boxd.provision.request import ProvisionRequest
from boxd.registry.references import Server
from boxd.registry.secrets import Secrets
from boxd.registry.servers import Servers
from boxd.registry.source_digests import SourceDigests
from boxd.store.catalog import CatalogTables
from boxd.supervisor.crash_loops import CrashLoops, FailureKey
from boxd.supervisor.disk_bounds import DiskBounds
from boxd.supervisor.ports import HostPorts
from boxd.supervisor.preparer import Prepared, Preparer
from boxd.supervisor.refusals import Refusals
from boxd.supervisor.request import Purpose, StartRequest
from boxd.tasks import in_thread
from boxd.telemetry.progress import ProgressReporter

if TYPE_CHECKING:
    from boxd.supervisor.remote import Remote
    from boxd.supervisor.remote.headers import MirroredArguments


class Launcher:
    """Plans a start, and gets it a session with its files, or a connection to its remote server.

    Each method gives its result to the process that asked. None changes that process.
    """

    def __init__(
        self,
        *,
        config: Callable[[], Config],
        servers: Servers,
        secrets: Secrets,
        logins: Logins,
        sources: SourceDigests,
        catalog_tables: CatalogTables,
        preparer: Preparer,
        refusals: Refusals,
        crash_loops: CrashLoops,
        disk_bounds: DiskBounds,
        host_ports: HostPorts,
    ) -> None:
        self._config = config
        self._servers = servers
        self._secrets = secrets
        self._logins = logins
        self._sources = sources
        self._catalog_tables = catalog_tables
        self._preparer = preparer
        self._refusals = refusals
        self._crash_loops = crash_loops
        self._disk_bounds = disk_bounds
        self.host_ports = host_ports
        self._mirrored_arguments: MirroredArguments = {}

    async def plan(self, request: StartRequest, progress: ProgressReporter) -> Plan | RemotePlan:
        """Plan a start under the policy in force. If the server keeps failing, wait before that."""
        server = request.server
        if request.purpose not in (Purpose.UPDATE, Purpose.COMMAND):
            await self._wait_out_a_crash_loop(server, progress)

        secrets = self._secrets.values_for(server.spec)
        progress.set_keys(_values_to_mask(server.spec, secrets), secrets.values())
        # The advice is about what an MCP server needs, and would mislead about a command.
        advise = request.purpose is not Purpose.COMMAND
        plan = await self._servers.plan(server.label, server.spec, secrets, advise=advise)
        if isinstance(plan, RemotePlan):
            return plan
        if plan.command and plan.command.env_files:
            # The values in those files are keys too.
            progress.set_keys([*_values_to_mask(server.spec, secrets), *plan.env.values()], secrets.values())

        # Sessions are shared by equal plans, so naming the agent in it keeps tenants apart.
        session = replace(plan.session, agent=server.agent)
        if request.shell:
            session = replace(session, kept_for=request.shell, max_processes=self._config().limits.max_processes)
        return replace(plan, session=session)

    async def record_start(self, server: Server, plan: Plan) -> str | None:
        """Note what a saved server's process starts from, before its project is staged. Gives its source's digest."""
        if not server.is_saved:
            return None
        if server.agent and plan.persist:
            await self._catalog_tables.add_home(server.name, server.agent)
        return await self._sources.digest_for_start(server.name, plan)

    @contextlib.asynccontextmanager
    async def prepare(
        self,
        request: StartRequest,
        plan: Plan,
        progress: ProgressReporter,
        deadline: StartupDeadline,
    ) -> AsyncIterator[Prepared]:
        """Hold a place in a session that has the server's files, until the block ends."""
        server = request.server
        provisioning = ProvisionRequest(
            plan=plan,
            is_saved=server.is_saved,
            home=server.home,
            progress=progress,
            deadline=deadline,
            renews_dependencies=request.purpose is Purpose.UPDATE,
            extra_trees=request.extra_trees,
        )
        on_refusal = self._refusals.listener(server, plan, progress)
        async with (
            self._preparer.prepare(provisioning, on_refusal) as prepared,
            self._disk_bounds.enforced(request, plan, prepared, progress),
        ):
            yield prepared

    @contextlib.asynccontextmanager
    async def connect(self, server: Server, plan: RemotePlan, progress: ProgressReporter) -> AsyncIterator["Remote"]:
        """Hold a connection to a remote server, until the block ends."""
        # It needs MCP's SDK, which takes a second to load. In a thread that does not stall the other servers.
        await in_thread(importlib.import_module, "boxd.supervisor.remote")
        from boxd.supervisor.remote import Remote

        max_message_bytes = self._config().limits.max_message_mb * MEGABYTE
        tokens = self._logins.tokens_for(server, plan, progress.mask_token)
        remote = Remote(plan, max_message_bytes, self._mirrored_arguments, self._logins.certificates, tokens)
        async with remote.opened():
            yield remote

    async def _wait_out_a_crash_loop(self, server: Server, progress: ProgressReporter) -> None:
        loop = self._crash_loops.find(FailureKey.for_server(server))
        if loop is None:
            return
        seconds = loop.not_before - clock.now()
        if seconds > 0:
            message = f"The server has failed {loop.failures} times in a row, so this start waits {seconds:.1f} s."
            progress.warn(Notice(NoticeCode.CRASH_LOOP, message))
            await asyncio.sleep(seconds)


def _values_to_mask(spec: ServerSpec, secrets: Mapping[str, str]) -> list[str]:
    """Every value in a spec that may be a key."""
    values = [unescape(value, secrets) for value in (*spec.env.values(), *spec.written_keys())]
    values += spec.box.written_keys()
    values += [unescape(value, secrets) for value in spec.oauth_keys().values()]
    # The mounts are shown to whoever may read a log, and a hint about one must be able to name it.
    values = [value for value in values if not _leads_to_a_mount(value, spec)]
    for written in (spec.headers or {}).values():
        header = unescape(written, secrets)
        # A server may print the token without the "Bearer" before it.
        values += [header, header.rpartition(" ")[2]]
    return values


def _leads_to_a_mount(value: str, spec: ServerSpec) -> bool:
    """Tell whether a value is the path of one of the spec's mounts, or of a directory above one."""
    directory = value.rstrip("/")
    return directory.startswith("/") and any(is_within(mount.source, directory) for mount in spec.box.mounts or ())
