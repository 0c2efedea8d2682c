"""Runs installs, each once for all who need it, with the user's settings and behind a gate of its own."""

import contextlib
import os
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable
from dataclasses import dataclass, replace
from functools import partial

from boxd.backends import Backend, Image, Report
from boxd.diagnostics import BoxKey, InstallOnHost, SetOption, Step
from boxd.errors import InstallFailedError
from boxd.gate import Gate, Refusal, first_of_each
from boxd.model.config import Config
from boxd.policy.plan import Plan
from boxd.provision.build import BuildRequest, EnvironmentBuild
from boxd.provision.compiler import COMPILER, BuildNeeds, CompilerNeededError, with_nodes_headers
from boxd.provision.disk_watch import DiskWatch
from boxd.provision.environments import Environment, Environments
from boxd.provision.images import ImageFetcher
from boxd.provision.install.node import manager_for_settings
from boxd.provision.install.reach import install_reach
from boxd.provision.install.recipe import Recipe, check_settings, check_that_no_index_was_skipped, unset_npmrc_variables
from boxd.provision.install.settings import InstallSettings, index_settings, install_settings
from boxd.provision.install_sessions import InstallSessions
from boxd.provision.jobs import Jobs
from boxd.provision.packages import is_operators_image
from boxd.provision.records import make_binding
from boxd.provision.request import ProvisionRequest
from boxd.provision.threads import in_turn
from boxd.store import UNCLAIMED, Bindings
from boxd.telemetry.monitor import Monitor
from boxd.telemetry.redactor import Redactor
from boxd.turns import Turns

# These all name the default index for Python.
_DEFAULT_INDEX_VARIABLES = {"UV_DEFAULT_INDEX", "UV_INDEX_URL", "PIP_INDEX_URL"}

# One tenant gets three quarters of these. The rest are for tenants that have no install running.
_INSTALLS_AT_ONCE = 12

# An install, or a step like one, which is given the image to run in.
_Work = Callable[[Image, Report], Awaitable[Environment]]


class Installer:
    """Makes new environments. An install goes on when its client leaves, so that a later start finds it done."""

    def __init__(
        self,
        backend: Backend,
        images: ImageFetcher,
        environments: Environments,
        bindings: Bindings,
        config: Callable[[], Config],
        monitor: Monitor,
        disk: DiskWatch,
    ) -> None:
        self._backend = backend
        self._images = images
        self._environments = environments
        self._bindings = bindings
        self._config = config
        self._monitor = monitor
        self._disk = disk
        self._jobs = Jobs[Environment](Turns(_INSTALLS_AT_ONCE))

    @property
    def is_busy(self) -> bool:
        """Whether an install is running."""
        return self._jobs.is_busy

    async def install(self, request: ProvisionRequest, recipe: Recipe, image: Image) -> Environment | None:
        """Install a recipe, or wait for the same install if it runs already. A recipe with no parts gives None."""
        if not recipe.parts:
            return None
        plan = request.plan
        request.progress.enter_phase("install")
        request.progress.report_step(Step.INSTALLING, "Installing the dependencies")

        network = (plan.install_network, plan.install_hosts, plan.install_indexes)
        manager = manager_for_settings(plan, recipe.parts)
        key = (recipe.digest, image.id, plan.python_release, network, manager, request.renews_dependencies)
        return await self._join(key, request, image, partial(self._install, request, recipe))

    async def run_step(
        self,
        key: Hashable,
        request: ProvisionRequest,
        recipe: Recipe,
        image: Image,
        work: Callable[[BuildRequest], Awaitable[Environment]],
    ) -> Environment:
        """Do other work with an install's settings and gate, once for all who ask with the same key."""

        async def job(image: Image, report: Report) -> Environment:
            async with self._prepare(request, recipe, image, report) as prepared:
                return await work(prepared.build)

        return await self._join(key, request, image, job)

    async def users_indexes(self, plan: Plan, recipe: Recipe) -> set[str]:
        """Return a digest of each index that the user's settings would give an install of this recipe now."""
        if not recipe.parts:
            return set()
        manager = manager_for_settings(plan, recipe.parts)
        settings = await in_turn(index_settings, self._config().install, _host_env(plan), plan.installer_env, manager)
        return settings.users_indexes(recipe.ecosystems)

    async def users_settings(self, plan: Plan) -> InstallSettings:
        """Return the indexes, logins and restrictions that an install for this plan would get now."""
        return await in_turn(index_settings, self._config().install, _host_env(plan), plan.installer_env)

    async def close(self) -> None:
        """Cancel the installs that are running."""
        await self._jobs.close()

    async def _join(self, key: Hashable, request: ProvisionRequest, image: Image, work: _Work) -> Environment:
        """Do the work in an image, or follow it. If it fails for want of a compiler, do it once more with one."""

        async def attempt(image: Image) -> Environment:
            report = request.progress.report_job_line
            seconds = request.deadline.seconds_left()
            return await self._jobs.join(
                (key, image.base_id), partial(work, image), report, seconds, while_queued=request.deadline.paused
            )

        try:
            return await attempt(image)
        except CompilerNeededError as error:
            with_compiler = await self._add_compiler(request, image, error)
        return await attempt(with_compiler)

    async def _add_compiler(self, request: ProvisionRequest, image: Image, failure: InstallFailedError) -> Image:
        """Return an image that has a compiler, and that still has the id to which the environment will be bound."""
        plan = request.plan
        if not self._backend.capabilities.images:
            advice = "A dependency must be compiled, and the host lacks a compiler or Python's headers."
            raise InstallFailedError(failure.message, advice, fixes=[InstallOnHost(" ".join(COMPILER.names))])
        # Adding a package runs the image's own programs as root.
        if not (plan.may_add_packages or is_operators_image(plan, self._config())):
            advice = "A dependency must be compiled, and the profile lets boxd add no compiler to this image."
            fix = SetOption(BoxKey.IMAGE, purpose="To use an image that has one")
            raise InstallFailedError(failure.message, advice, fixes=[fix])

        request.progress.report_step(Step.INSTALLING, "A dependency must be compiled, so the install gets a compiler")
        # Getting an image has a time limit of its own.
        with request.deadline.paused():
            with_compiler = await self._images.with_packages(image, COMPILER, plan, request.progress)
        return replace(image, base_id=with_compiler.id)

    async def _install(self, request: ProvisionRequest, recipe: Recipe, image: Image, report: Report) -> Environment:
        async with self._prepare(request, recipe, image, report) as prepared:
            settings = prepared.build.settings
            check_settings(recipe, settings)
            try:
                environment = await EnvironmentBuild(self._backend, self._environments, prepared.build).run()
            except InstallFailedError as error:
                _add_advice(error, recipe, settings, prepared.log.gate_failure)
                raise

        check_that_no_index_was_skipped(recipe, prepared.log.refused_hosts)
        # The result of an update is on trial, and no other server may find it yet.
        if not request.renews_dependencies:
            await self._bindings.put(make_binding(UNCLAIMED, request.plan, recipe, image, environment))
        return environment

    @contextlib.asynccontextmanager
    async def _prepare(
        self, request: ProvisionRequest, recipe: Recipe, image: Image, report: Report
    ) -> AsyncIterator["_PreparedInstall"]:
        """Read an install's settings, and keep its gate open until the block ends."""
        plan = request.plan
        config = self._config()
        manager = manager_for_settings(plan, recipe.parts)
        settings = await in_turn(install_settings, config.install, _host_env(plan), plan.installer_env, manager)
        log = _InstallLog(request, Redactor(settings.secrets), report, self._monitor)

        with contextlib.ExitStack() as opened:
            gate = None
            if plan.install_hosts is not None:
                reach = await in_turn(install_reach, plan, recipe, settings)
                if not reach.installer_uses_proxy:
                    settings.drop_proxies()
                gate = Gate(reach.rules, config.gate, reach.proxies, first_of_each(log.note_refusal))
                opened.callback(gate.close)

            if "node" in recipe.ecosystems:
                image = with_nodes_headers(image)
            sessions = InstallSessions(self._backend, self._disk, config.install.disk_mb)
            build = BuildRequest(plan, recipe, image, config, settings, gate, log.report_line, sessions)
            try:
                yield _PreparedInstall(build, log)
            except InstallFailedError as error:
                log.needs.explain(error)
                if log.needs.lacks_compiler:
                    raise CompilerNeededError(error.message, error.advice, fixes=error.fixes) from None
                raise


@dataclass(frozen=True)
class _PreparedInstall:
    """What an install is built from, and the log that it reports to."""

    build: BuildRequest
    log: "_InstallLog"


class _InstallLog:
    """Passes on what one install prints and what its gate refuses, without the logins, and remembers the refusals."""

    def __init__(self, request: ProvisionRequest, redactor: Redactor, report: Report, monitor: Monitor) -> None:
        self.refused_hosts: set[str] = set()
        # Why the gate could not start, if it could not.
        self.gate_failure: str | None = None
        self.needs = BuildNeeds()
        self._request = request
        self._redactor = redactor
        self._report = report
        self._monitor = monitor

    def report_line(self, line: str) -> None:
        line = self._redactor.redact_without_cutting(line)
        self.needs.read_line(line)
        self._report(line)

    def note_refusal(self, refusal: Refusal) -> None:
        if refusal.is_total and self.gate_failure is None:
            self.gate_failure = refusal.message
        if refusal.entry:
            self.refused_hosts.add(re.split("[:=]", refusal.entry)[0])

        plan = self._request.plan
        notice = refusal.explained(
            plan.network_ceilings["install_network"], plan.name if self._request.is_saved else None
        )
        self._report(self._redactor.redact(notice.text))
        message = self._request.progress.redactor.redact(self._redactor.redact(refusal.message))
        self._monitor.record_refusal(refusal.code, message, server=plan.name)


def _add_advice(error: InstallFailedError, recipe: Recipe, settings: InstallSettings, gate_failure: str | None) -> None:
    """Tell of the causes that the installer cannot know."""
    for name in unset_npmrc_variables(recipe, settings):
        error.advice += f" The project's .npmrc needs {name}: set it in `env` under [install] in boxd.toml."
    if gate_failure:
        error.advice = gate_failure
        error.fixes = (SetOption(BoxKey.INSTALL_NETWORK, "on", purpose="To install without the gate"),)


def _host_env(plan: Plan) -> dict[str, str]:
    """Return the daemon's variables, as if it had been started where `boxd run` was."""
    env = dict(os.environ)
    # The daemon's default index must not win over the user's by being under the name that ranks higher.
    if plan.users_variables.keys() & _DEFAULT_INDEX_VARIABLES:
        env = {name: value for name, value in env.items() if name not in _DEFAULT_INDEX_VARIABLES}
    return env | dict(plan.users_variables)
