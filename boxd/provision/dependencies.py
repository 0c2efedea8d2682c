"""Decides which environment a server gets: the one it had, one that is cached, or a new one.

A binding is the stored record of the environment that a server last started with, and of the digests that it had then.
"""

import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from functools import partial

from boxd.backends import Image
from boxd.diagnostics import Notice, NoticeCode, Step, UpdateServer
from boxd.errors import BoxdError, InstallFailedError
from boxd.policy.paths import is_within, normalize
from boxd.policy.plan import Plan
from boxd.provision.drift import Fallback, held_back_notice, make_held_back_recipe, pinned_to_its_release
from boxd.provision.environments import Environment, Environments
from boxd.provision.install.recipe import Recipe, make_recipe, request_digest
from boxd.provision.installer import Installer
from boxd.provision.records import make_binding
from boxd.provision.releases import find_freely_resolved_package
from boxd.provision.request import ProvisionRequest
from boxd.provision.threads import in_turn
from boxd.store import UNSAVED, Binding, Bindings
from boxd.telemetry.logs import given_name

# A binding's time of use is written no more often than this, so that most starts write nothing.
_NOTE_USE_EVERY_SEC = 86400
_NEW_INDEX_MESSAGE = "Your settings name a package index that this server was not installed with."
_INSTALL_DUE_MESSAGE = "An install is due. The server can write its project, so boxd does not start one unasked."


@dataclass(frozen=True)
class ChosenEnvironment:
    """The environment for one start."""

    # None if there is nothing to install.
    environment: Environment | None
    # This is set if the environment is on trial, for an update or after drift. It makes the environment the server's.
    adopt: Callable[[], Awaitable[None]] | None = None
    # This is set if older dependencies may be tried, should the server die before its first message.
    fallback: Fallback | None = None

    @property
    def held_back_to(self) -> str | None:
        """The day of the package's release, if the dependencies are those of that day."""
        return self.environment.layout.held_back_to if self.environment else None


@dataclass(frozen=True)
class _EarlierStart:
    """What a server started with last time."""

    # The name under which its next binding is to be stored.
    bound_as: str
    binding: Binding | None
    environment: Environment | None
    # Whether it could start with that again: it asks for the same, and the environment is there and fits.
    is_usable: bool


class Dependencies:
    """Chooses each start's environment, and records the choice."""

    def __init__(self, environments: Environments, installer: Installer, bindings: Bindings) -> None:
        self._environments = environments
        self._installer = installer
        self._bindings = bindings

    async def choose(self, request: ProvisionRequest, image: Image) -> ChosenEnvironment:
        """Return the environment that a start gets, and install it if need be."""
        if request.plan.as_of_release:
            return await self._hold_back(request, image)
        if request.renews_dependencies:
            return await self._renew(request, image)
        return await self._reuse_or_install(request, image)

    async def _reuse_or_install(self, request: ProvisionRequest, image: Image) -> ChosenEnvironment:
        plan = request.plan
        earlier = await self._find_earlier_start(request, image)
        try:
            recipe = await in_turn(make_recipe, plan)
        except BoxdError:
            # A server that has spoilt its own manifests keeps the environment that it had.
            if not (earlier.is_usable and _server_can_write(plan, [])):
                raise
            request.progress.warn(_install_is_due(plan))
            return ChosenEnvironment(earlier.environment)

        was_just_installed = False
        if await self._is_current(earlier, request, recipe):
            assert earlier.binding
            environment = earlier.environment
            binding = replace(earlier.binding, image=image.id, used_at=time.time())
            is_dated = binding.used_at - earlier.binding.used_at > _NOTE_USE_EVERY_SEC
            needs_a_record = is_dated or earlier.binding.image != image.id
        elif earlier.binding and _may_be_tampered_with(plan, recipe, earlier.binding):
            # An install would let a server with no network have code of its choice run where there is one.
            if not earlier.is_usable:
                raise InstallFailedError(_INSTALL_DUE_MESSAGE, fixes=[_update_fix(plan)])
            request.progress.warn(_install_is_due(plan))
            return ChosenEnvironment(earlier.environment)
        else:
            environment = await self._find_cached(plan, recipe, image)
            was_just_installed = environment is None
            environment = environment or await self._installer.install(request, recipe, image)
            binding = make_binding(earlier.bound_as, plan, recipe, image, environment)
            needs_a_record = True

        # With nothing to install, the record still tells which downloaded Python or Node the server uses.
        if needs_a_record and (environment or plan.project or image.base_id or earlier.binding):
            await self._bindings.put(binding)
        outcome = "The dependencies are installed" if environment else "There is nothing to install"
        request.progress.enter_phase("install")
        request.progress.report_step(Step.DEPENDENCIES_READY, outcome)
        if binding.held_back_to:
            request.progress.warn(held_back_notice(binding.held_back_to, plan.name))

        fallback = None if binding.has_answered else self._find_fallback(plan, recipe, environment)
        if fallback:
            fallback = replace(fallback, binding=binding, was_just_installed=was_just_installed)
        return ChosenEnvironment(environment, fallback=fallback)

    async def _renew(self, request: ProvisionRequest, image: Image) -> ChosenEnvironment:
        """Resolve the dependencies afresh. No server gets the result until it is adopted."""
        recipe = await in_turn(make_recipe, request.plan)
        environment = await self._installer.install(request, recipe, image)

        fallback = self._find_fallback(request.plan, recipe, environment)
        earlier = await self._find_earlier_start(request, image)
        has_worked = earlier.binding and earlier.binding.has_answered and not earlier.binding.held_back_to
        if fallback and earlier.is_usable and has_worked:
            fallback = replace(fallback, working_environment=earlier.environment)
        return ChosenEnvironment(environment, partial(self._adopt, request, recipe, image, environment), fallback)

    async def _hold_back(self, request: ProvisionRequest, image: Image) -> ChosenEnvironment:
        """Find or install the plan's release with the dependencies of its day. It must be adopted to be kept."""
        # An update would resolve the same again, so it too takes what another start has installed.
        pinned = replace(request, plan=pinned_to_its_release(request.plan), renews_dependencies=False)
        pinned_recipe = await in_turn(make_held_back_recipe, pinned.plan)
        environment = await self._find_cached(pinned.plan, pinned_recipe, image)
        environment = environment or await self._installer.install(pinned, pinned_recipe, image)
        if not (environment and environment.layout.held_back_to):
            raise InstallFailedError(f"Only uv can tell when a package was released, and {image.name} cannot run it.")

        # The binding has the digests of the spec itself, so that the next start finds it current.
        earlier = await self._find_earlier_start(request, image)
        recipe = await in_turn(make_recipe, request.plan)
        binding = make_binding(earlier.bound_as, request.plan, recipe, image, environment)
        binding = replace(binding, has_answered=True, held_back_to=environment.layout.held_back_to)
        return ChosenEnvironment(environment, adopt=partial(self._bindings.put, binding))

    def _find_fallback(self, plan: Plan, recipe: Recipe, environment: Environment | None) -> Fallback | None:
        package = find_freely_resolved_package(plan, recipe)
        # A server decides when it exits, so it must not also be able to write what the second install would read.
        if package is None or environment is None or _server_can_write(plan, list(recipe.files)):
            return None
        return Fallback(
            environments=self._environments,
            installer=self._installer,
            bindings=self._bindings,
            plan=plan,
            package=package,
            environment=environment,
        )

    async def _adopt(
        self, request: ProvisionRequest, recipe: Recipe, image: Image, environment: Environment | None
    ) -> None:
        plan = request.plan
        binding = make_binding(UNSAVED, plan, recipe, image, environment)
        if request.is_saved:
            await self._bindings.put(replace(binding, server=plan.name, has_answered=True))
        # An unsaved server may have no name to update it by, so it follows a saved one with the same request.
        if not request.is_saved or self._bindings.for_unsaved_request(request_digest(plan)):
            await self._bindings.put(binding)

    async def _find_earlier_start(self, request: ProvisionRequest, image: Image) -> _EarlierStart:
        plan = request.plan
        digest = request_digest(plan)
        if request.is_saved:
            bound_as = plan.name
            binding = self._bindings.for_saved_server(plan.name)
        else:
            bound_as = UNSAVED
            binding = self._bindings.for_unsaved_request(digest)

        if plan.session.agent and plan.installer_env and not (binding and binding.request == digest):
            # The index may be this agent's own. Its environment is kept apart, and the saved server's stays as it is.
            bound_as = UNSAVED
            binding = self._bindings.for_unsaved_request(digest) or binding

        if binding is None:
            return _EarlierStart(bound_as, None, None, is_usable=False)
        if binding.environment is None:
            return _EarlierStart(bound_as, binding, None, is_usable=binding.request == digest)
        environment = await self._environments.find(binding.environment)
        fits = environment is not None and binding.image == image.id and environment.suits(plan.python_release)
        return _EarlierStart(bound_as, binding, environment, is_usable=fits and binding.request == digest)

    async def _is_current(self, earlier: _EarlierStart, request: ProvisionRequest, recipe: Recipe) -> bool:
        """Tell whether a server should start with what it had. It is warned if that lacks one of the user's indexes."""
        plan = request.plan
        if not (earlier.binding and earlier.is_usable):
            return False
        if earlier.binding.recipe != recipe.digest and not await _was_installed_with_npm(earlier, plan):
            return False
        if not (earlier.environment and await self._lacks_a_new_index(earlier.environment, plan, recipe)):
            return True

        # A saved server keeps its versions until it is told otherwise. An unsaved one may have no name to be told by.
        if request.is_saved:
            update = UpdateServer(plan.name, purpose="To use it")
            request.progress.warn(Notice(NoticeCode.NEW_INDEX, _NEW_INDEX_MESSAGE, (update,)))
        return request.is_saved

    async def _lacks_a_new_index(self, environment: Environment, plan: Plan, recipe: Recipe) -> bool:
        if environment.layout.users_indexes is None:
            return False
        try:
            return not environment.was_installed_with(await self._installer.users_indexes(plan, recipe))
        except BoxdError:
            # Settings that cannot be read are no reason to stop a server that is installed.
            return False

    async def _find_cached(self, plan: Plan, recipe: Recipe, image: Image) -> Environment | None:
        """Return an environment that was installed for the same recipe and image, and with the user's indexes.

        One from before the user named an index may hold a public package in place of a private one.
        """
        indexes = await self._installer.users_indexes(plan, recipe)
        for environment_id in self._bindings.environments_for(recipe.digest, image.id):
            environment = await self._environments.find(environment_id)
            if environment and environment.suits(plan.python_release) and environment.was_installed_with(indexes):
                return environment
        return None


async def _was_installed_with_npm(earlier: _EarlierStart, plan: Plan) -> bool:
    """Tell whether a release that knew only npm installed the project, whose manifests are the same since."""
    if not (earlier.binding and earlier.environment) or earlier.environment.layout.follows_manager:
        return False
    recipe = await in_turn(make_recipe, plan, only_npm=True)
    return recipe.digest == earlier.binding.recipe


def _install_is_due(plan: Plan) -> Notice:
    return Notice(NoticeCode.INSTALL_DUE, _INSTALL_DUE_MESSAGE, (_update_fix(plan),))


def _update_fix(plan: Plan) -> UpdateServer:
    return UpdateServer(given_name(plan.name), purpose="Once you have reviewed the project's changes")


def _may_be_tampered_with(plan: Plan, recipe: Recipe, last: Binding) -> bool:
    """Tell whether an install would read files that the server could have changed since the last one."""
    recipe_reads_project = bool(recipe.parts and (recipe.files or recipe.sees_project))
    # If the spec asks for the same as before, only the project can be why an install is due.
    reads_project = recipe_reads_project or last.request == request_digest(plan)
    # The digest covers only the manifests, so it proves nothing about an install that sees the whole project.
    inputs_are_unchanged = last.recipe == recipe.digest and not recipe.sees_project
    return reads_project and not inputs_are_unchanged and _server_can_write(plan, list(recipe.files))


def _server_can_write(plan: Plan, manifests: list[str]) -> bool:
    """Tell whether a writable mount holds one of these manifests, or the directory where the search for them starts."""
    if plan.project is None:
        return False
    paths = [
        normalize(f"{plan.project.source.resolved}/{path}") for path in (plan.project.manifest_directory, *manifests)
    ]
    writable = [mount.source.resolved for mount in plan.session.mounts if mount.writable]
    return any(is_within(path, directory) for path in paths for directory in writable)
