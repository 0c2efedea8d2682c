"""The phases before a process starts: image, stage, install and session."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from boxd.backends import Backend, Image, Launch, Report, Session, Tree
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
from boxd.provision.journal import Journal
from boxd.provision.launch import make_launch
from boxd.provision.staging import Stages
from boxd.store import Store
from boxd.supervisor.sessions import Sessions
from boxd.tasks import Tasks
from boxd.telemetry.monitor import Monitor


@dataclass(frozen=True)
class Prepared:
    session_id: str
    session: Session
    launch: Launch
    image: Image
    installed: bool
    # For a trial of freshly resolved dependencies: makes them the server's.
    adopt: Callable[[], None] | None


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
        self, state: Path, store: Store, backend: Backend, config: Callable[[], Config], monitor: Monitor
    ) -> None:
        self.backend = backend
        self._config = config
        self._tasks = Tasks()
        self._images: Jobs[Image] = Jobs(self._tasks)
        self._stages = Stages(state / "stages")
        self.homes = KeptHomes(state / "homes", backend)
        environments = Environments(state, backend)
        self.dependencies = Dependencies(environments, store, config, self._tasks, monitor)
        self._cache = Cache(environments, self._stages, self.dependencies, store, config)
        self.sessions = Sessions(backend, config)

    @property
    def busy(self) -> bool:
        return bool(self._tasks)

    @contextlib.asynccontextmanager
    async def prepared(
        self, plan: Plan, journal: Journal, on_refusal: Callable[[Refusal], None], trees: Sequence[Tree], *, trial: bool
    ) -> AsyncIterator[Prepared]:
        """Room in a session that has the server's files, kept until the block ends."""
        journal.ceilings = plan.ceilings
        for warning in plan.warnings:
            journal.warn(warning)
        image = await self.image(plan, journal)
        journal.start_clock(plan.startup_timeout_sec)
        async with contextlib.AsyncExitStack() as kept:
            with self.dependencies.hold(), self._cache.in_use():
                async with journal.in_time():
                    stage = None
                    if plan.project and not plan.project.live:
                        journal.enter("stage", Step.STAGING, f"Staging {plan.project.source.written}")
                        stage = self._stages.of(plan.project.source)
                        await stage.refresh(plan.project.source, self._config().limits.max_project_mb)

                    journal.enter("install")
                    if trial:
                        environment, adopt = await self.dependencies.renew(plan, image, journal)
                    else:
                        environment, adopt = await self.dependencies.choose(plan, image, journal), None

                    journal.enter("session")
                    launch = make_launch(plan, image, environment, stage)
                    launch = replace(launch, trees=(*launch.trees, *trees))
                    session_plan = plan.session
                    if plan.persist and journal.home:
                        home = await kept.enter_async_context(self.homes.lend(journal.home, session_plan))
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
                    journal.enter("session", Step.SESSION_READY, f"Session {session_id} ({kind})")
            yield Prepared(session_id, session, launch, image, environment is not None, adopt)

    async def build_image(self, base: str | None, journal: Journal, *, fresh: bool) -> Image:
        journal.enter("image")
        key = ("build", base, fresh) if base or fresh else None
        return await self._fetch(key, lambda report: self.backend.build_image(base, report, fresh=fresh), journal)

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

    async def image(self, plan: Plan, journal: Journal) -> Image:
        journal.enter("image")
        name, image = plan.session.image, await self.backend.find_image(plan)
        image = image or await self._fetch(name, lambda report: self.backend.fetch_image(name, report), journal)
        journal.enter("image", Step.IMAGE_READY, f"Using {image.name}")
        return image

    async def _fetch(self, key: object, work: Callable[[Report], Awaitable[Image]], journal: Journal) -> Image:
        seconds = self._config().limits.image_timeout_sec
        try:
            return await self._images.join(key, work, journal.progress, seconds)
        except TimeoutError:
            raise ImageUnavailableError(
                f"Getting the image took longer than limits.image_timeout_sec ({seconds:g} s).",
                "Try again, or raise that limit in boxd.toml.",
            ) from None
