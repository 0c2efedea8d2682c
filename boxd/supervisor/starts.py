"""The life of a process from its start: in a sandbox, or as a connection to a remote server."""

import asyncio
import contextlib
import importlib
import math
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from boxd import clock
from boxd.backends import Image
from boxd.diagnostics import Notice, NoticeCode, Step
from boxd.errors import BoxdError, CapacityError, SessionFailedError
from boxd.model.config import MEGABYTE, Config
from boxd.model.raw import unescape
from boxd.model.server import ServerSpec
from boxd.policy.plan import Plan, RemotePlan
from boxd.provision.fingerprint import fingerprint, home_fingerprint
from boxd.provision.journal import Journal
from boxd.registry.secrets import Secrets
from boxd.registry.servers import Servers
from boxd.supervisor.advice import explain_exit
from boxd.supervisor.backoff import Backoff, failure_key
from boxd.supervisor.eviction import make_room_for
from boxd.supervisor.preparer import Prepared, Preparer
from boxd.supervisor.process import ServerProcess
from boxd.supervisor.refusals import Refusals
from boxd.tasks import in_thread


@dataclass(frozen=True)
class StartInputs:
    """All that a process is started from. The plan has the spec, the secrets, the policy and the mounts' inodes."""

    plan: Plan
    image: Image | None
    files: int
    kept_home: Path | None
    # A process may write its HOME as it starts, so a difference here does not by itself outdate it.
    home_files: int | None = field(compare=False)


class Starts:
    def __init__(
        self,
        config: Callable[[], Config],
        servers: Servers,
        secrets: Secrets,
        preparer: Preparer,
        refusals: Refusals,
        processes: list[ServerProcess],
        on_planned: Callable[[ServerProcess, Plan], Awaitable[None]],
    ) -> None:
        self.backoff = Backoff()
        self._config = config
        self._servers = servers
        self._secrets = secrets
        self._preparer = preparer
        self._refusals = refusals
        self._processes = processes
        self._last_client_left_at: dict[str, float] = {}
        self._on_planned = on_planned
        self._mirrored: dict[tuple[str, str], dict[tuple[str, ...], str]] = {}

    async def run(self, process: ServerProcess, *, after: ServerProcess | None, trial: bool) -> BoxdError:
        """Tells why it ended. `after` is the process whose place it takes."""
        if after:
            await after.ended()
        if process.spec.url:
            return await self._connect(process)
        try:
            return await self._run_in_sandbox(process, trial=trial, may_retry=True)
        finally:
            if _serves_with_the_usual_home(process):
                self._last_client_left_at[process.server] = clock.now()

    async def prepare(self, spec: ServerSpec, journal: Journal) -> None:
        if not spec.url:
            async with self._prepared(spec, journal, None, trial=False):
                pass

    async def basis(self, name: str) -> StartInputs | None:
        """For a saved server, as things stand. None if it would be refused, or its files are being written."""
        with contextlib.suppress(BoxdError):
            spec = self._servers.get(name)
            if isinstance(plan := await self._servers.plan(name, spec, self._secrets.values_for(spec)), Plan):
                image = await self._preparer.backend.find_image(plan)
                home = self._preparer.homes.files_of_saved(name) if plan.persist else None
                files = await in_thread(fingerprint, plan)
                home_files = await in_thread(home_fingerprint, home)
                return None if files is None else StartInputs(plan, image, files, home, home_files)
        return None

    def has_had_a_client_since(self, name: str, moment: float) -> bool:
        """Whether a process that shares a HOME with the saved server's warm ones has served anyone since then."""
        serving = (each for each in self._processes if each.server == name and _serves_with_the_usual_home(each))
        return any(serving) or self._last_client_left_at.get(name, -math.inf) >= moment

    def has_room(self, basis: StartInputs | None) -> bool:
        """Whether a start would displace nothing."""
        has_a_place = len(self._processes) < self._config().limits.max_processes
        return has_a_place and self._preparer.sessions.has_room(*((basis.plan.session, basis.image) if basis else ()))

    async def _run_in_sandbox(self, process: ServerProcess, *, trial: bool, may_retry: bool) -> BoxdError:
        journal = process.journal
        async with self._prepared(process.spec, journal, process, trial=trial) as process.prepared:
            assert process.plan
            session = process.prepared.session
            journal.enter("start", Step.STARTING, "Starting the server")
            try:
                async with journal.in_time():
                    handle = await session.start(process.prepared.launch)
            except SessionFailedError:
                # A shared session can go away just as it is chosen. The server has not run, so nothing is repeated.
                if not may_retry or not process.plan.session.takes_many or session.accepting:
                    raise
            else:
                ending = await process.supervise(handle, process.prepared.session_id)
                who = "command" if process.errand else "server"
                return process.reason or explain_exit(who, ending, process.plan, process.prepared, journal)
        return await self._run_in_sandbox(process, trial=trial, may_retry=False)

    async def _connect(self, process: ServerProcess) -> BoxdError:
        journal = process.journal
        plan = await self._plan(process.spec, journal, waits=True)
        assert isinstance(plan, RemotePlan)
        journal.start_clock(plan.startup_timeout_sec)
        journal.enter("start", Step.CONNECTING, f"Connecting to {plan.host}")
        await in_thread(importlib.import_module, "boxd.supervisor.remote")  # The SDK takes a second to load.
        from boxd.supervisor.remote import Remote

        async with Remote(plan, self._config().limits.max_message_mb * MEGABYTE, self._mirrored).opened() as remote:
            await process.supervise(remote, None)
        return process.reason or remote.ending(journal.phase)

    async def _plan(self, spec: ServerSpec, journal: Journal, *, waits: bool) -> Plan | RemotePlan:
        seconds, failures = self.backoff.wait_for(failure_key(journal, spec), clock.now())
        if seconds and waits:
            message = f"The server has failed {failures} times in a row, so this start waits {seconds:.1f} s."
            journal.warn(Notice(NoticeCode.CRASH_LOOP, message))
            await asyncio.sleep(seconds)
        secrets = self._secrets.values_for(spec)
        values = [unescape(value, secrets) for value in (*spec.env.values(), *spec.written_keys())]
        for header in (unescape(value, secrets) for value in (spec.headers or {}).values()):
            values += header, header.rpartition(" ")[2]
        journal.mask(values, secrets.values())
        return await self._servers.plan(journal.server, spec, secrets)

    @contextlib.asynccontextmanager
    async def _prepared(
        self, spec: ServerSpec, journal: Journal, process: ServerProcess | None, *, trial: bool
    ) -> AsyncIterator[Prepared]:
        plan = await self._plan(spec, journal, waits=not trial)
        assert isinstance(plan, Plan)
        session, errand = replace(plan.session, agent=journal.agent), process.errand if process else None
        if errand and errand.kept_for:
            session = replace(session, kept_for=errand.kept_for, max_processes=self._config().limits.max_processes)
        plan = replace(plan, session=session, warnings=() if errand else plan.warnings)
        if process:
            process.plan = plan
            await self._on_planned(process, plan)
        on_refusal = self._refusals.listener(plan, spec, journal)
        async with contextlib.AsyncExitStack() as kept:
            while True:
                try:
                    prepared = await kept.enter_async_context(
                        self._preparer.prepared(
                            plan, journal, on_refusal, process.trees if process else (), trial=trial
                        )
                    )
                    break
                except CapacityError:
                    if (process and process.is_warm) or not await make_room_for(plan.session, self._processes):
                        raise
            yield prepared


def _serves_with_the_usual_home(process: ServerProcess) -> bool:
    return process.journal.saved and not process.journal.agent and not process.is_warm
