"""Decides which environment a server gets: the one it had, one that is cached, or a new one."""

import asyncio
import os
import shlex
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from boxd.errors import BoxdError, InstallFailedError
from boxd.install.environments import Environment, Environments
from boxd.install.recipe import Recipe, make_recipe, request_digest
from boxd.install.settings import install_settings
from boxd.policy.paths import normal, within
from boxd.policy.plan import Plan
from boxd.runtime.jobs import Jobs
from boxd.runtime.journal import Journal
from boxd.runtime.logs import Cleaner
from boxd.sandbox import Image, Report
from boxd.spec.config import Config
from boxd.store import UNCLAIMED, UNSAVED, Binding, Store
from boxd.tasks import Tasks, in_thread

_DAY_SEC = 86400
# How long `gc` spares an environment that only unsaved servers use.
UNSAVED_KEPT_DAYS = 30


class Dependencies:
    def __init__(self, environments: Environments, store: Store, config: Callable[[], Config], tasks: Tasks) -> None:
        self._environments = environments
        self._store = store
        self._config = config
        self._jobs: Jobs[Environment] = Jobs(tasks)
        self._holds = 0

    @property
    def held(self) -> bool:
        return self._holds > 0

    @contextmanager
    def hold(self) -> Iterator[None]:
        """Keeps `collect` waiting, from choosing an environment until a session has its own links to it."""
        self._holds += 1
        try:
            yield
        finally:
            self._holds -= 1

    async def choose(self, plan: Plan, image: Image, journal: Journal, *, saved: bool) -> Environment | None:
        last = self._store.binding(plan.name if saved else UNSAVED, request_digest(plan))
        had = self._environments.find(last.environment) if last and last.environment else None
        usable = last is not None and (not last.environment or (had is not None and last.image == image.id))
        try:
            recipe = await in_thread(make_recipe, plan)
        except BoxdError:
            if last is None or not _server_can_write(plan, []):
                raise
            recipe = None
        if recipe is None or (last and last.recipe != recipe.digest and _server_can_write(plan, list(recipe.files))):
            # Otherwise a server with no network could have code of its choice run where there is one.
            message = (
                "The project's manifests have changed. The server can write them, so they are not installed unasked."
            )
            hint = f"Review them, then run `boxd update {shlex.quote(plan.name)}`."
            if not saved:
                hint = "Review them, then save the server with `boxd add`, which installs them."
            if not usable:
                raise InstallFailedError(message, hint)
            journal.warn(f"{message} {hint}")
            return had

        if last and usable and last.recipe == recipe.digest:
            if time.time() - last.used_at > _DAY_SEC:
                self._store.bind(replace(last, used_at=time.time()))
            environment = had
        else:
            cached = map(self._environments.find, self._store.environments_for(recipe.digest, image.id))
            environment = next(filter(None, cached), None) or await self._install(plan, recipe, image, journal)
            if environment or plan.project:
                self._store.bind(_binding(plan.name if saved else UNSAVED, plan, recipe, image, environment))
        journal.enter("install", "The dependencies are installed" if environment else "There is nothing to install")
        return environment

    async def renew(self, plan: Plan, image: Image, journal: Journal) -> tuple[Environment | None, Callable[[], None]]:
        """Resolve afresh. No server gets the result until the function given with it is called."""
        recipe = await in_thread(make_recipe, plan)
        environment = await self._install(plan, recipe, image, journal, on_trial=True)
        return environment, lambda: self._store.bind(_binding(plan.name, plan, recipe, image, environment))

    async def collect(self) -> int:
        """Remove the environments that no server uses."""
        removed = 0
        for environment_id in self._environments.ids():
            while self.held:
                await asyncio.sleep(0.1)
            in_use = self._store.environments_in_use(unsaved_since=time.time() - UNSAVED_KEPT_DAYS * _DAY_SEC)
            if environment_id in self._environments.ids() - in_use:
                await self._environments.remove(environment_id)
                removed += 1
        return removed

    async def _install(
        self, plan: Plan, recipe: Recipe, image: Image, journal: Journal, *, on_trial: bool = False
    ) -> Environment | None:
        if not recipe.parts:
            return None

        async def work(report: Report) -> Environment:
            config = self._config()
            settings = await in_thread(install_settings, config.install, os.environ)
            clean = Cleaner(settings.secrets)
            built = await self._environments.build(
                plan, recipe, image, config, settings, lambda line: report(clean(line))
            )
            if not on_trial:
                self._store.bind(_binding(UNCLAIMED, plan, recipe, image, built))
            return built

        journal.enter("install", "Installing the dependencies")
        key = recipe.digest, image.id, plan.install_network, on_trial
        return await self._jobs.join(key, work, journal.progress, journal.deadline - time.monotonic())


def _binding(server: str, plan: Plan, recipe: Recipe, image: Image, environment: Environment | None) -> Binding:
    environment_id = environment.id if environment else None
    return Binding(server, request_digest(plan), recipe.digest, image.id, environment_id, time.time())


def _server_can_write(plan: Plan, manifests: list[str]) -> bool:
    if plan.project is None:
        return False
    paths = [normal(f"{plan.project.source.resolved}/{path}") for path in (plan.project.anchor, *manifests)]
    return any(within(path, mount.source.resolved) for mount in plan.session.mounts if mount.writable for path in paths)
