"""The phases before a process starts: image, stage, install and session."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, replace
from pathlib import Path

from boxd.backends import Backend, Image, Launch, Report, Session
from boxd.diagnostics import Step
from boxd.errors import ImageUnavailableError
from boxd.gate import Refusal
from boxd.model.config import Config
from boxd.policy.plan import Plan
from boxd.provision.cache import Cache
from boxd.provision.dependencies import Dependencies
from boxd.provision.environments import Environments
from boxd.provision.homes import KeptHomes
from boxd.provision.jobs import Jobs
from boxd.provision.launch import make_launch
from boxd.provision.request import ProvisionRequest
from boxd.provision.staging import Stages
from boxd.store import Bindings
from boxd.supervisor.sessions import Sessions
from boxd.tasks import Tasks
from boxd.telemetry.monitor import Monitor
from boxd.telemetry.progress import ProgressReporter


@dataclass(frozen=True)
class Prepared:
    session_id: str
    session: Session
    launch: Launch
    image: Image
    installed: bool
    # For a trial of freshly resolved dependencies: makes them the server's.
    adopt: Callable[[], Awaitable[None]] | None


@dataclass(frozen=True)
class Collected:
    """What `boxd gc` removed, and how many HOMEs it left because it cannot tell whether they are still wanted."""

    sessions: int
    environments: int
    homes: int
    # Whose each of those HOMEs was.
    homes_of: list[str]
    unsaved_homes_kept: int


class Preparer:
    def __init__(
        self, state: Path, bindings: Bindings, backend: Backend, config: Callable[[], Config], monitor: Monitor
    ) -> None:
        self.backend = backend
        self._config = config
        self._tasks = Tasks()
        self._images: Jobs[Image] = Jobs(self._tasks)
        self._stages = Stages(state / "stages")
        self.homes = KeptHomes(state / "homes", backend)
        environments = Environments(state, backend)
        self.dependencies = Dependencies(environments, bindings, config, self._tasks, monitor)
        self._cache = Cache(environments, self._stages, self.dependencies, bindings, config)
        self.sessions = Sessions(backend, config)

    @property
    def busy(self) -> bool:
        return bool(self._tasks)

    @contextlib.asynccontextmanager
    async def prepared(
        self, request: ProvisionRequest, on_refusal: Callable[[Refusal], None]
    ) -> AsyncIterator[Prepared]:
        """Room in a session that has the server's files, kept until the block ends."""
        plan = request.plan
        progress = request.progress
        progress.set_ceilings(plan.ceilings)
        for warning in plan.warnings:
            progress.warn(warning)
        image = await self.image(plan, progress)
        request.deadline.start(plan.startup_timeout_sec)
        async with contextlib.AsyncExitStack() as kept:
            with self.dependencies.hold(), self._cache.in_use():
                async with request.deadline.enforced():
                    stage = None
                    if plan.project and not plan.project.live:
                        progress.enter_phase("stage")
                        progress.report_step(Step.STAGING, f"Staging {plan.project.source.written}")
                        stage = self._stages.of(plan.project.source)
                        await stage.refresh(plan.project.source, self._config().limits.max_project_mb)

                    progress.enter_phase("install")
                    if request.renews_dependencies:
                        environment, adopt = await self.dependencies.renew(request, image)
                    else:
                        environment, adopt = await self.dependencies.choose(request, image), None

                    progress.enter_phase("session")
                    launch = make_launch(plan, image, environment, stage)
                    launch = replace(launch, trees=(*launch.trees, *request.extra_trees))
                    session_plan = plan.session
                    if plan.persist and request.home:
                        home = await kept.enter_async_context(self.homes.lend(request.home, session_plan))
                        launch = home.given_to(launch, plan.data_in_home)
                        session_plan = home.session
                    session_trees = list(launch.trees)
                    if not session_plan.private:
                        session_trees.append(self.homes.tree_for_shared_sessions(session_plan.agent))
                    lease = self.sessions.lease(session_plan, image, session_trees, on_refusal)
                    session_id, session = await kept.enter_async_context(lease)
                    async with stage.lock if stage else contextlib.nullcontext():
                        await session.place(launch.trees)
                    kind = "private" if session_plan.private else "shared"
                    progress.report_step(Step.SESSION_READY, f"Session {session_id} ({kind})")
            yield Prepared(session_id, session, launch, image, environment is not None, adopt)

    async def build_image(self, base: str | None, progress: ProgressReporter, *, fresh: bool) -> Image:
        progress.enter_phase("image")
        key = ("build", base, fresh) if base or fresh else None
        return await self._fetch(key, lambda report: self.backend.build_image(base, report, fresh=fresh), progress)

    async def collect(self, unsaved_days: int | None) -> Collected:
        environments = await self.dependencies.collect()
        for stage in self._stages.all():
            if not self.dependencies.held:
                await stage.empty()
        await self.backend.collect()
        sessions = await self.sessions.close_idle()
        removed_homes = await self.homes.collect(unsaved_days)
        self.homes.remove_empty_folders(mounted_for={slot.plan.agent for slot in self.sessions.slots})
        return Collected(sessions, environments, len(removed_homes), removed_homes, self.homes.count_of_unsaved())

    async def close(self) -> None:
        await self._tasks.close()
        await self.sessions.close()
        await self._cache.close()

    async def image(self, plan: Plan, progress: ProgressReporter) -> Image:
        progress.enter_phase("image")
        name, image = plan.session.image, await self.backend.find_image(plan)
        image = image or await self._fetch(name, lambda report: self.backend.fetch_image(name, report), progress)
        progress.enter_phase("image")
        progress.report_step(Step.IMAGE_READY, f"Using {image.name}")
        return image

    async def _fetch(
        self, key: object, work: Callable[[Report], Awaitable[Image]], progress: ProgressReporter
    ) -> Image:
        seconds = self._config().limits.image_timeout_sec
        try:
            return await self._images.join(key, work, progress.report_job_line, seconds)
        except TimeoutError:
            raise ImageUnavailableError(
                f"Getting the image took longer than limits.image_timeout_sec ({seconds:g} s).",
                "Try again, or raise that limit in boxd.toml.",
            ) from None
