"""Work on images, environments and sessions that serves no client directly."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from dataclasses import dataclass

from boxd.diagnostics import Step
from boxd.errors import BoxdError, InvalidRequestError
from boxd.model.server import ServerSpec
from boxd.policy.plan import Plan
from boxd.provision.deadline import StartupDeadline
from boxd.provision.images import ImageFetcher
from boxd.provision.provisioner import Provisioner
from boxd.registry.agents import Caller
from boxd.registry.changes import Changes, ServerUpdated
from boxd.registry.servers import Servers
from boxd.registry.unsaved import UnsavedServers
from boxd.supervisor.launcher import Launcher
from boxd.supervisor.lease import Lease
from boxd.supervisor.request import Purpose, StartRequest
from boxd.supervisor.sessions import Sessions
from boxd.supervisor.supervisor import Supervisor
from boxd.tasks import Tasks, uncancellable
from boxd.telemetry.logs import Logs
from boxd.telemetry.monitor import Monitor
from boxd.telemetry.progress import Listener, ProgressReporter, ignore_event


@dataclass(frozen=True)
class Collected:
    """What `boxd gc` removed, and how many HOMEs it left because it cannot tell whether they are still wanted."""

    sessions: int
    environments: int
    images: int
    homes: int
    # Whose each of those HOMEs was.
    homes_of: list[str]
    unsaved_homes_kept: int


class Upkeep:
    """What `boxd prepare`, `boxd update`, `boxd image build` and `boxd gc` do in the daemon."""

    def __init__(
        self,
        *,
        servers: Servers,
        unsaved: UnsavedServers,
        supervisor: Supervisor,
        launcher: Launcher,
        provisioner: Provisioner,
        images: ImageFetcher,
        sessions: Sessions,
        changes: Changes,
        logs: Logs,
        monitor: Monitor,
    ) -> None:
        self._servers = servers
        self._unsaved = unsaved
        self._supervisor = supervisor
        self._launcher = launcher
        self._provisioner = provisioner
        self._images = images
        self._sessions = sessions
        self._changes = changes
        self._logs = logs
        self._monitor = monitor
        self._tasks = Tasks()

    async def prepare(self, name: str, caller: Caller, listener: Listener) -> None:
        """Get a server's image, stage its project, install and open a session, without starting it."""
        self._supervisor.require_open()
        server = self._servers.require_enabled(name, caller.agent)
        if server.spec.url:
            return
        progress = ProgressReporter(
            server.label, self._logs, listener, is_saved=server.is_saved, reads_logs=caller.admin
        )
        with self._unsaved.holding(server, expects_a_client=True), _reporting_failure(progress):
            # As a task of this object's, it is cancelled when the daemon stops.
            await self._tasks.spawn(self._prepare(StartRequest(server), progress))

    async def update(self, name: str, listener: Listener, try_out: Callable[[Lease], Awaitable[None]]) -> None:
        """Get a server's image and dependencies afresh, and keep them only if `try_out` finds that it starts."""
        server = self._servers.require_enabled(name)
        if server.spec.url:
            raise InvalidRequestError(f"{name} is a remote server, so it has nothing to update.", "Name a local one.")
        request = StartRequest(server, Purpose.UPDATE)
        with self._provisioner.hold_files():
            async with self._trying_the_newest_image(request, listener):
                lease = self._supervisor.start(request, listener)
                try:
                    await try_out(lease)
                    await self._adopt_its_environment(lease)
                except BoxdError as error:
                    error.advice = f"The server keeps the environment it had. {error.advice}".strip()
                    raise
                finally:
                    lease.release()
            await lease.process.ended()

    async def fetch_image(self, label: str, spec: ServerSpec) -> None:
        """Check a spec that is not run yet, and get its image."""
        plan = await self._servers.plan(label, spec, advise=False)
        assert isinstance(plan, Plan)
        progress = ProgressReporter(label, self._logs, ignore_event)
        with _reporting_failure(progress):
            await self._provisioner.image(plan, progress)

    async def build_image(self, base: str | None, listener: Listener, *, fresh: bool) -> None:
        """Build boxd's own image, on `base` if that is given. With `fresh`, no layer is taken from the cache."""
        progress = ProgressReporter("the image", None, listener)
        with _reporting_failure(progress):
            image = await self._provisioner.build_image(base, progress, fresh=fresh)
        self._monitor.record_change("image_built", image=image.name)
        progress.report_step(Step.IMAGE_READY, f"Built {image.name}")

    async def collect_garbage(self, unsaved_days: int | None) -> Collected:
        """Remove idle sessions, staged copies, unused environments and images, and the HOMEs of removed servers."""
        session_count = await self._sessions.close_idle()
        files = await self._provisioner.collect(unsaved_days)
        removed = Collected(
            sessions=session_count,
            environments=files.environments,
            images=await self._collect_images(unsaved_days),
            homes=len(files.home_owners),
            homes_of=files.home_owners,
            unsaved_homes_kept=files.unsaved_homes_kept,
        )
        self._monitor.record_change(
            "garbage_collected", sessions=removed.sessions, environments=removed.environments, homes=removed.homes
        )
        return removed

    async def close(self) -> None:
        await self._tasks.close()

    @contextlib.asynccontextmanager
    async def _trying_the_newest_image(self, request: StartRequest, listener: Listener) -> AsyncIterator[None]:
        progress = ProgressReporter(request.server.label, self._logs, listener, is_saved=request.server.is_saved)
        async with contextlib.AsyncExitStack() as trial:
            with _reporting_failure(progress):
                plan = await self._launcher.plan(request, progress)
                assert isinstance(plan, Plan)
                await trial.enter_async_context(self._images.trying_the_newest(plan, progress))
            yield

    async def _collect_images(self, unsaved_days: int | None) -> int:
        plans = []
        for name, spec in list(self._servers.saved().items()):
            # The image of a server that cannot be planned just now may go. It is made again when it is needed.
            with contextlib.suppress(BoxdError):
                plans.append(await self._servers.plan(name, spec, advise=False))
        return await self._images.collect([plan for plan in plans if isinstance(plan, Plan)], unsaved_days)

    async def _prepare(self, request: StartRequest, progress: ProgressReporter) -> None:
        plan = await self._launcher.plan(request, progress)
        assert isinstance(plan, Plan)
        async with self._launcher.prepare(request, plan, progress, StartupDeadline(progress)):
            # What has been prepared is cached, so the place in the session can be given up at once.
            pass

    @uncancellable
    async def _adopt_its_environment(self, lease: Lease) -> None:
        process = lease.process
        assert process.prepared and process.prepared.provisioned.chosen.adopt
        await process.prepared.provisioned.chosen.adopt()
        # Whoever updates an installed server is shown what changes in its tools, so nothing is pinned unseen.
        if process.pins is not None and process.server.spec.origin is None:
            process.pins.note_update()
        self._monitor.record_change("server_updated", server=process.server.name)
        self._changes.publish(ServerUpdated(process.server.name))


@contextlib.contextmanager
def _reporting_failure(progress: ProgressReporter) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise progress.report_failure(error) from None
