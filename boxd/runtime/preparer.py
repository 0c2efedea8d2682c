"""The phases before a process starts: image, stage, install and session."""

import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from boxd.errors import ImageUnavailableError
from boxd.install.environments import Environments
from boxd.install.staging import Stages
from boxd.policy.plan import Plan
from boxd.runtime.cache import Cache
from boxd.runtime.dependencies import Dependencies
from boxd.runtime.jobs import Jobs
from boxd.runtime.journal import Journal
from boxd.runtime.launch import make_launch
from boxd.runtime.logs import file_name
from boxd.runtime.monitor import Monitor
from boxd.runtime.sessions import Sessions
from boxd.sandbox import Backend, Image, Launch, Report, Session, Tree, files
from boxd.sandbox.gate import Refusal
from boxd.spec.config import Config
from boxd.store import Store
from boxd.tasks import Tasks, in_thread


@dataclass(frozen=True)
class Prepared:
    session_id: str
    session: Session
    launch: Launch
    image: Image
    installed: bool
    # For a trial of freshly resolved dependencies: makes them the server's.
    adopt: Callable[[], None] | None


class Preparer:
    def __init__(
        self, state: Path, store: Store, backend: Backend, config: Callable[[], Config], monitor: Monitor
    ) -> None:
        self.backend = backend
        self._config = config
        self._tasks = Tasks()
        self._images: Jobs[Image] = Jobs(self._tasks)
        self._stages = Stages(state / "stages")
        self._homes = state / "homes"
        self._homes.mkdir(exist_ok=True)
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
        for warning in plan.warnings:
            journal.warn(warning)
        image = await self.image(plan, journal)
        journal.start_clock(plan.startup_timeout_sec)
        async with contextlib.AsyncExitStack() as kept:
            with self.dependencies.hold(), self._cache.in_use():
                async with journal.in_time():
                    stage = None
                    if plan.project and not plan.project.live:
                        journal.enter("stage", f"Staging {plan.project.source.written}")
                        stage = self._stages.of(plan.project.source)
                        await stage.refresh(plan.project.source, self._config().limits.max_project_mb)

                    journal.enter("install")
                    if trial:
                        environment, adopt = await self.dependencies.renew(plan, image, journal)
                    else:
                        environment, adopt = await self.dependencies.choose(plan, image, journal), None

                    journal.enter("session")
                    home = self.kept_home(plan, journal.agent, saved=journal.saved)
                    if home:
                        home.mkdir(mode=0o700, exist_ok=True)
                    launch = make_launch(plan, image, environment, stage, home)
                    launch = replace(launch, trees=(*launch.trees, *trees))
                    lease = self.sessions.lease(plan.session, image, launch.trees, on_refusal)
                    session_id, session = await kept.enter_async_context(lease)
                    async with stage.lock if stage else contextlib.nullcontext():
                        await session.place(launch.trees)
                    journal.enter(
                        "session", f"Session {session_id} ({'private' if plan.session.private else 'shared'})"
                    )
            yield Prepared(session_id, session, launch, image, environment is not None, adopt)

    async def build_image(self, base: str | None, journal: Journal, *, fresh: bool) -> Image:
        journal.enter("image")
        key = ("build", base, fresh) if base or fresh else None
        return await self._fetch(key, lambda report: self.backend.build_image(base, report, fresh=fresh), journal)

    def kept_home(self, plan: Plan, agent: str | None, *, saved: bool) -> Path | None:
        return self._home(plan.name, agent, saved=saved) if plan.persist else None

    def set_home_aside(self, name: str, *, saved: bool) -> None:
        """A later server of the same name must not inherit the data, and only `collect` deletes it."""
        self._set_aside(f"{self._home(name, None, saved=saved).name}*")

    def set_agents_homes_aside(self, agent: str) -> None:
        self._set_aside(f"{'?' * len(file_name(agent))}-{file_name(agent)}")

    def _set_aside(self, pattern: str) -> None:
        for home in list(self._homes.glob(pattern)):
            home.rename(self._homes / f"removed-{time.time_ns()}-{home.name}")

    async def collect(self) -> dict[str, int]:
        homes = list(self._homes.glob("removed-*"))
        for home in homes:
            await in_thread(files.remove, home)
        environments = await self.dependencies.collect()
        for stage in self._stages.all():
            if not self.dependencies.held:
                await stage.empty()
        await self.backend.collect()
        return {"sessions": await self.sessions.close_idle(), "environments": environments, "homes": len(homes)}

    async def close(self) -> None:
        await self._tasks.close()
        await self.sessions.close()
        await self._cache.close()

    def _home(self, name: str, agent: str | None, *, saved: bool) -> Path:
        if agent:
            return self._homes / f"{file_name(name)}-{file_name(agent)}"
        # A label that happens to be a saved server's name must not open that server's data.
        return self._homes / (file_name(name) if saved else f"run-{file_name(name)}")

    async def image(self, plan: Plan, journal: Journal) -> Image:
        journal.enter("image")
        name, image = plan.session.image, await self.backend.find_image(plan)
        image = image or await self._fetch(name, lambda report: self.backend.fetch_image(name, report), journal)
        journal.enter("image", f"Using {image.name}")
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
