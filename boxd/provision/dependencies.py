"""Decides which environment a server gets: the one it had, one that is cached, or a new one."""

import asyncio
import os
import re
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import closing, contextmanager, nullcontext

from boxd.backends import Image, Report
from boxd.diagnostics import BoxKey, Notice, NoticeCode, SetOption, Step, UpdateServer
from boxd.errors import BoxdError, InstallFailedError
from boxd.gate import Gate, Refusal, first_of_each
from boxd.model.config import Config
from boxd.policy.paths import normal, within
from boxd.policy.plan import Plan
from boxd.provision.environments import Environment, Environments
from boxd.provision.install.reach import install_reach
from boxd.provision.install.recipe import (
    Recipe,
    check_settings,
    check_that_no_index_was_skipped,
    make_recipe,
    request_digest,
    unset_in_the_project,
)
from boxd.provision.install.settings import index_settings, install_settings
from boxd.provision.jobs import Jobs
from boxd.provision.request import ProvisionRequest
from boxd.store import UNCLAIMED, UNSAVED, Binding, Bindings
from boxd.tasks import Tasks, in_thread
from boxd.telemetry.logs import UNSAVED_PREFIX
from boxd.telemetry.monitor import Monitor
from boxd.telemetry.redactor import Redactor

_DAY_SEC = 86400
# How long `gc` spares an environment that only unsaved servers use.
UNSAVED_KEPT_DAYS = 30
_DEFAULT_INDEX = {"UV_DEFAULT_INDEX", "UV_INDEX_URL", "PIP_INDEX_URL"}
_NEW_INDEX = "Your settings name a package index that this server was not installed with."
_DUE = "An install is due. The server can write its project, so boxd does not start one unasked."


class Dependencies:
    def __init__(
        self,
        environments: Environments,
        bindings: Bindings,
        config: Callable[[], Config],
        tasks: Tasks,
        monitor: Monitor,
    ) -> None:
        self._monitor = monitor
        self._environments = environments
        self._bindings = bindings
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

    async def until_not_held(self) -> None:
        while self.held:
            await asyncio.sleep(0.1)

    async def choose(self, request: ProvisionRequest, image: Image) -> Environment | None:
        plan = request.plan
        progress = request.progress
        digest = request_digest(plan)
        server = plan.name if request.is_saved else UNSAVED
        last = (
            self._bindings.for_saved_server(server) if request.is_saved else self._bindings.for_unsaved_request(digest)
        )
        if plan.session.agent and plan.installer_env and not (last and last.request == digest):
            # The index may be this agent's own. Its environment is kept apart, and the saved server's stays as it is.
            server = UNSAVED
            last = self._bindings.for_unsaved_request(digest) or last
        had = self._environments.find(last.environment) if last and last.environment else None
        fits = bool(last and had and last.image == image.id and had.suits(plan.python_release))
        usable = bool(last and last.request == digest and (not last.environment or fits))
        try:
            recipe = await in_thread(make_recipe, plan)
        except BoxdError:
            if not (usable and _server_can_write(plan, [])):
                raise
            progress.warn(Notice(NoticeCode.INSTALL_DUE, _DUE, (_update(plan),)))
            return had

        is_current = bool(last and usable and last.recipe == recipe.digest)
        if is_current and had and await self._lacks_a_new_index(had, plan, recipe):
            if request.is_saved:  # It keeps its versions until it is told otherwise.
                progress.warn(Notice(NoticeCode.NEW_INDEX, _NEW_INDEX, (UpdateServer(plan.name, purpose="To use it"),)))
            else:  # It may have no name to be updated by.
                is_current = False

        if is_current:
            environment = had
        elif last and _may_be_tampered_with(plan, recipe, last):
            # Otherwise a server with no network could have code of its choice run where there is one.
            if not usable:
                raise InstallFailedError(_DUE, fixes=[_update(plan)])
            progress.warn(Notice(NoticeCode.INSTALL_DUE, _DUE, (_update(plan),)))
            return had
        else:
            environment = await self._cached(plan, recipe, image) or await self._install(request, recipe, image)
            last = None
        if (environment or plan.project) and (last is None or time.time() - last.used_at > _DAY_SEC):
            await self._bindings.put(_binding(server, plan, recipe, image, environment))
        outcome = "The dependencies are installed" if environment else "There is nothing to install"
        progress.enter_phase("install")
        progress.report_step(Step.DEPENDENCIES_READY, outcome)
        return environment

    async def renew(
        self, request: ProvisionRequest, image: Image
    ) -> tuple[Environment | None, Callable[[], Awaitable[None]]]:
        """Resolve afresh. No server gets the result until the function given with it is called."""
        plan = request.plan
        recipe = await in_thread(make_recipe, plan)
        environment = await self._install(request, recipe, image, on_trial=True)

        async def adopt() -> None:
            if request.is_saved:
                await self._bindings.put(_binding(plan.name, plan, recipe, image, environment))
            # An unsaved server may have no name to update it by, so it follows a saved one with the same request.
            if not request.is_saved or self._bindings.for_unsaved_request(request_digest(plan)):
                await self._bindings.put(_binding(UNSAVED, plan, recipe, image, environment))

        return environment, adopt

    async def collect(self) -> int:
        """Remove the environments that no server uses."""
        removed = 0
        for environment_id in self._environments.ids():
            await self.until_not_held()
            in_use = self._bindings.environments_in_use(unsaved_since=time.time() - UNSAVED_KEPT_DAYS * _DAY_SEC)
            if environment_id in self._environments.ids() - in_use:
                await self._environments.remove(environment_id)
                removed += 1
        return removed

    async def _cached(self, plan: Plan, recipe: Recipe, image: Image) -> Environment | None:
        """One from before the user named an index may hold a public package in place of a private one."""
        indexes = await self._users_indexes(plan, recipe)
        for environment in map(self._environments.find, self._bindings.environments_for(recipe.digest, image.id)):
            if environment and environment.suits(plan.python_release) and environment.was_installed_with(indexes):
                return environment
        return None

    async def _lacks_a_new_index(self, had: Environment, plan: Plan, recipe: Recipe) -> bool:
        if had.layout.users_indexes is None:
            return False
        try:
            return not had.was_installed_with(await self._users_indexes(plan, recipe))
        except BoxdError:  # Settings that cannot be read are no reason to stop a server that is installed.
            return False

    async def _users_indexes(self, plan: Plan, recipe: Recipe) -> set[str]:
        if not recipe.parts:
            return set()
        settings = await in_thread(index_settings, self._config().install, _host_env(plan), plan.installer_env)
        return settings.users_indexes(recipe.ecosystems)

    async def _install(
        self, request: ProvisionRequest, recipe: Recipe, image: Image, *, on_trial: bool = False
    ) -> Environment | None:
        if not recipe.parts:
            return None
        plan = request.plan
        progress = request.progress

        async def work(report: Report) -> Environment:
            config = self._config()
            settings = await in_thread(install_settings, config.install, _host_env(plan), plan.installer_env)
            check_settings(recipe, settings)
            redactor = Redactor(settings.secrets)
            gate_failures = []
            refused_hosts = set()

            def hear(refusal: Refusal) -> None:
                if refusal.is_total:
                    gate_failures.append(refusal.message)
                if refusal.entry:
                    refused_hosts.add(re.split("[:=]", refusal.entry)[0])
                notice = refusal.explained(plan.leeway["install_network"], plan.name if request.is_saved else None)
                report(redactor.redact(notice.text))
                self._monitor.refused(
                    refusal.code, progress.redactor.redact(redactor.redact(refusal.message)), server=plan.name
                )

            gate = None
            if plan.install_hosts is not None:
                reach = await in_thread(install_reach, plan, recipe, settings)
                if not reach.installer_uses_proxy:
                    settings.drop_proxies()
                gate = Gate(reach.rules, config.gate, reach.proxies, first_of_each(hear))
            try:
                with closing(gate) if gate else nullcontext():
                    built = await self._environments.build(
                        plan,
                        recipe,
                        image,
                        config,
                        settings,
                        gate,
                        lambda line: report(redactor.redact_without_cutting(line)),
                    )
            except InstallFailedError as error:
                for name in unset_in_the_project(recipe, settings):
                    error.advice += f" The project's .npmrc needs {name}: set it in `env` under [install] in boxd.toml."
                if gate_failures:
                    error.advice = gate_failures[0]
                    error.fixes = (SetOption(BoxKey.INSTALL_NETWORK, "on", purpose="To install without the gate"),)
                raise
            check_that_no_index_was_skipped(recipe, refused_hosts)
            if not on_trial:
                await self._bindings.put(_binding(UNCLAIMED, plan, recipe, image, built))
            return built

        progress.enter_phase("install")
        progress.report_step(Step.INSTALLING, "Installing the dependencies")
        network = plan.install_network, plan.install_hosts, plan.install_indexes
        key = recipe.digest, image.id, plan.python_release, network, on_trial
        return await self._jobs.join(key, work, progress.report_job_line, request.deadline.seconds_left())


def _host_env(plan: Plan) -> dict[str, str]:
    """The daemon's variables, as if it had been started where `boxd run` was."""
    env = dict(os.environ)
    # These name one setting, so the daemon's must not win by being the name that ranks higher.
    if plan.users_variables.keys() & _DEFAULT_INDEX:
        env = {name: value for name, value in env.items() if name not in _DEFAULT_INDEX}
    return env | dict(plan.users_variables)


def _binding(server: str, plan: Plan, recipe: Recipe, image: Image, environment: Environment | None) -> Binding:
    environment_id = environment.id if environment else None
    return Binding(server, request_digest(plan), recipe.digest, image.id, environment_id, time.time())


def _update(plan: Plan) -> UpdateServer:
    name = None if plan.name.startswith(UNSAVED_PREFIX) else plan.name
    return UpdateServer(name, purpose="Once you have reviewed the project's changes")


def _may_be_tampered_with(plan: Plan, recipe: Recipe, last: Binding) -> bool:
    """Whether an install would read files that the server could have changed since the last one."""
    reads_project = bool(recipe.parts and (recipe.files or recipe.sees_project)) or last.request == request_digest(plan)
    is_vouched_for = last.recipe == recipe.digest and not recipe.sees_project
    return reads_project and not is_vouched_for and _server_can_write(plan, list(recipe.files))


def _server_can_write(plan: Plan, manifests: list[str]) -> bool:
    if plan.project is None:
        return False
    paths = [normal(f"{plan.project.source.resolved}/{path}") for path in (plan.project.anchor, *manifests)]
    return any(within(path, mount.source.resolved) for mount in plan.session.mounts if mount.writable for path in paths)
