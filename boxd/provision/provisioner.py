"""Takes a plan through the steps that give a process its files: image, project copy, dependencies and HOME."""

import contextlib
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial

from boxd.backends import Image, Launch, Layer, SessionFiles
from boxd.diagnostics import Step
from boxd.model.config import Config
from boxd.policy.plan import Plan, SessionPlan
from boxd.provision.cache import Cache
from boxd.provision.dependencies import ChosenEnvironment, Dependencies
from boxd.provision.homes import KeptHomes
from boxd.provision.images import ImageFetcher
from boxd.provision.launch import make_launch, with_home_of_bundle, with_kept_home
from boxd.provision.project_builds import ProjectBuilds, project_layers
from boxd.provision.request import ProvisionRequest
from boxd.provision.runtimes.choosing import Runtimes
from boxd.provision.staging import Stages
from boxd.telemetry.progress import ProgressReporter
from boxd.tenants import current_tenant
from boxd.turns import Turns

# Each copy of a project takes a thread for as long as it lasts.
_COPIES_AT_ONCE = 8


@dataclass(frozen=True)
class Provisioned:
    """All that one process starts from."""

    image: Image
    launch: Launch
    # The plan of the session to run it in. A kept HOME may have changed the server's own.
    session_plan: SessionPlan
    chosen: ChosenEnvironment

    @property
    def session_files(self) -> SessionFiles:
        """The files to open a session with, if the process is to be its first."""
        return SessionFiles(trees=self.launch.trees, volume=self.launch.volume)


@dataclass(frozen=True)
class CollectedFiles:
    """What `boxd gc` removed, and how many HOMEs it left because it cannot tell whether they are still wanted."""

    environments: int
    # Whose each of the removed HOMEs was.
    home_owners: list[str]
    unsaved_homes_kept: int


class Provisioner:
    """Gets files ready for processes, and removes those that are no longer needed."""

    def __init__(
        self,
        *,
        config: Callable[[], Config],
        images: ImageFetcher,
        runtimes: Runtimes,
        stages: Stages,
        dependencies: Dependencies,
        builds: ProjectBuilds,
        homes: KeptHomes,
        cache: Cache,
    ) -> None:
        self._config = config
        self._images = images
        self._runtimes = runtimes
        self._stages = stages
        self._dependencies = dependencies
        self._builds = builds
        self._homes = homes
        self._cache = cache
        self._copying = Turns(_COPIES_AT_ONCE)

    async def image(self, plan: Plan, progress: ProgressReporter) -> Image:
        """Return the image of a plan. It has a time limit of its own, so it is a step apart from `provision`."""
        # This is the first step of every start.
        self._cache.mend()
        return await self._images.ensure(plan, progress)

    async def build_image(self, base: str | None, progress: ProgressReporter, *, fresh: bool) -> Image:
        """Build boxd's own image, on `base` if that is given. With `fresh`, no cached step is used."""
        return await self._images.build(base, progress, fresh=fresh)

    def hold_files(self) -> AbstractContextManager[None]:
        """Keep every environment and staged copy from being removed while the block runs."""
        return self._cache.hold()

    @contextlib.asynccontextmanager
    async def provision(self, request: ProvisionRequest, image: Image) -> AsyncIterator[Provisioned]:
        """Stage the project, get its dependencies and its build, and borrow the kept HOME until the block ends.

        Use `hold_files` from before this call until the launch's trees have been placed in a session.
        """
        plan = request.plan
        staged = await self._stage(plan, request.progress)

        fitted = await self._runtimes.provide(request, image, partial(self._dependencies.choose, request))
        image = fitted.image
        chosen = fitted.dependencies

        built = await self._builds.ensure(request, image, chosen.environment)
        if built:
            plan = replace(plan, session=replace(plan.session, project_build=built.id))
        staged = project_layers(staged, chosen.environment, built)

        request.progress.enter_phase("session")
        launch = make_launch(plan, image, chosen.environment, staged)
        launch = replace(launch, trees=(*launch.trees, *request.extra_trees))
        provisioned = Provisioned(image, launch, plan.session, chosen)

        if not (plan.persist and request.home):
            yield replace(provisioned, launch=with_home_of_bundle(launch, plan))
            return
        async with self._homes.lend(request.home, plan.session) as home:
            launch = with_kept_home(launch, home, plan.data_in_home)
            yield replace(provisioned, launch=with_home_of_bundle(launch, plan), session_plan=home.plan)

    async def collect(self, unsaved_days: int | None) -> CollectedFiles:
        """Remove the staged copies, the unused environments and the HOMEs of removed servers.

        With `unsaved_days`, also remove the HOMEs of servers that are not saved and have not run for that long.
        """
        with contextlib.suppress(OSError):
            self._cache.mend()
        homes = await self._homes.collect(unsaved_days)
        environment_count = await self._cache.collect()
        return CollectedFiles(environment_count, homes.owners, homes.unsaved_kept)

    async def _stage(self, plan: Plan, progress: ProgressReporter) -> tuple[Layer, ...]:
        if plan.project is None or plan.project.live:
            return ()
        progress.enter_phase("stage")
        progress.report_step(Step.STAGING, f"Staging {plan.project.source.written}")
        stage = self._stages.for_project(plan.project.source)
        async with self._copying.take(current_tenant.get()):
            return await stage.refresh(plan.project, plan.session.mounts, self._config().limits.max_project_mb)
