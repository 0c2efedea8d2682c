"""Decides which Python and which Node one start gets, and adds them to its image.

What the spec, the command and the project ask for is known beforehand. What a package asks for shows only when it is
installed, so the install may have to be done again on another version. Such a need is a *learned* one. The id of the
image in the server's binding records the runtime that met it, and so later starts go straight to that runtime.
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from datetime import UTC, datetime

from packaging.version import Version

from boxd.backends import Image, Layer
from boxd.commandline.command import Ecosystem
from boxd.diagnostics import BoxKey, Notice, NoticeCode, SetOption, Step, UpdateServer
from boxd.errors import ImageUnavailableError, InstallFailedError
from boxd.provision.dependencies import ChosenEnvironment
from boxd.provision.environments import Environment, Environments
from boxd.provision.install.recipe import request_digest
from boxd.provision.request import ProvisionRequest
from boxd.provision.runtimes.inventory import Inventories
from boxd.provision.runtimes.needs import LANGUAGES, RuntimeNeed, RuntimeNeeds, read_needs
from boxd.provision.runtimes.notes import RuntimeNotes
from boxd.provision.runtimes.published import published_need
from boxd.provision.runtimes.runtime import Inventory, Runtime, added_runtimes, preference, with_runtime
from boxd.provision.runtimes.store import MakersOutOfReachError, RuntimeStore
from boxd.provision.runtimes.versions import npm_range, python_range
from boxd.provision.threads import in_turn
from boxd.store import Bindings
from boxd.telemetry.logs import given_name

# An install may fail for a package's Python, then for a dependency's, and so on. Each try is on a version that is new.
_MAX_FAILED_INSTALLS = 3


@dataclass(frozen=True)
class Fitted:
    """An image with the runtimes that a server asks for, and the dependencies that were installed for it."""

    image: Image
    dependencies: ChosenEnvironment


@dataclass(frozen=True)
class _Addition:
    """A runtime that one start gets instead of the image's usual one."""

    runtime: Runtime
    # None if the image needs no change, because the command names the runtime and the image has it by that name.
    files: Layer | None
    is_learned: bool


class Runtimes:
    """Gives each start the runtimes that it asks for."""

    def __init__(
        self,
        environments: Environments,
        inventories: Inventories,
        store: RuntimeStore,
        notes: RuntimeNotes,
        bindings: Bindings,
    ) -> None:
        self.store = store
        self._environments = environments
        self._inventories = inventories
        self._notes = notes
        self._bindings = bindings
        # What each package asks for, by the id of its environment and by its name in the command.
        self._published: dict[tuple[str, str], RuntimeNeed | None] = {}

    async def provide(
        self, request: ProvisionRequest, image: Image, install: Callable[[Image], Awaitable[ChosenEnvironment]]
    ) -> Fitted:
        """Add the runtimes to the image, and have `install` get the dependencies for the result.

        `install` is called again, with another image, if a package turns out to need another version.
        """
        choice = _RuntimeChoice(request, image, self._inventories, self.store)
        await choice.meet_stated_needs(self._earlier_runtimes(request))

        failure_count = 0
        while True:
            request.progress.enter_phase("install")
            try:
                dependencies = await install(choice.image)
            except InstallFailedError as error:
                failure_count += 1
                if failure_count > _MAX_FAILED_INSTALLS or not await _learn_from_failure(choice, error):
                    raise
                continue
            if not await self._learn_from_package(request, choice, dependencies.environment):
                return Fitted(choice.image, dependencies)

    async def close(self) -> None:
        """Cancel the downloads and the trials that are running."""
        await self.store.close()
        await self._inventories.close()

    def _earlier_runtimes(self, request: ProvisionRequest) -> dict[str, bool]:
        """Return the names of the runtimes that the server had last time, and which of them it has learned to need."""
        digest = request_digest(request.plan)
        own = self._bindings.for_saved_server(request.plan.name) if request.is_saved else None
        for binding in (own, self._bindings.for_unsaved_request(digest)):
            if binding and binding.request == digest:
                return added_runtimes(binding.image)
        return {}

    async def _learn_from_package(
        self, request: ProvisionRequest, choice: "_RuntimeChoice", environment: Environment | None
    ) -> bool:
        """Change to the runtime that the installed package asks for, and tell whether that was another one."""
        plan = request.plan
        if not (environment and environment.is_held_to_its_runtime and plan.command and plan.command.tool):
            return False
        key = (environment.id, plan.command.tool)
        if key not in self._published:
            self._published[key] = await published_need(self._environments, environment, plan.command)
        need = self._published[key]
        if need is None or await choice.meets(need):
            return False

        # npx and uvx would run this package as it is. So where there is no way to the makers, as on a network that has
        # only a package index, it runs with a warning. The note spares the day's other starts the wait for that host.
        note = ("out of reach", environment.id, plan.install_network, plan.install_indexes, plan.install_hosts)
        today = [datetime.now(UTC).date().isoformat()]
        asks_the_makers = self._notes.read(*note) != today
        try:
            return await choice.learn(need, asks_the_makers=asks_the_makers)
        except MakersOutOfReachError as error:
            if asks_the_makers:
                request.progress.report_job_line(f"{error.message} {error.hint}")
                self._notes.write(today, *note)

        version = await choice.version(need.language)
        message = f"Although {need}, it runs on {version}, since no other could be downloaded and no mirror is set."
        fixes = (
            UpdateServer(given_name(plan.name), purpose="To try again now"),
            SetOption(BoxKey(need.language), purpose="To settle on a version"),
        )
        request.progress.warn(Notice(NoticeCode.RUNTIME_VERSION, message, fixes))
        return False


async def _learn_from_failure(choice: "_RuntimeChoice", failure: InstallFailedError) -> bool:
    """Change to the runtime that a failed installer has asked for, and tell whether there was such a one."""
    for language in LANGUAGES:
        text = failure.unmet_runtimes.get(language)
        if text is None:
            continue
        try:
            need = RuntimeNeed(language, python_range(text) if language == "python" else npm_range(text), "a package")
        except ValueError:
            continue

        try:
            if not await choice.meets(need) and await choice.learn(need):
                return True
        except ImageUnavailableError as error:
            # Python's installers stop for this very reason. npm only warns, so its failure may have another cause.
            if language == "python":
                raise
            advice = f"{error.message} {error.hint} {failure.advice}"
            raise InstallFailedError(failure.message, advice, fixes=failure.fixes, log=failure.log) from None
    return False


class _RuntimeChoice:
    """The runtimes of one start, while they are being chosen. `base` is the image as the backend gave it."""

    def __init__(self, request: ProvisionRequest, base: Image, inventories: Inventories, store: RuntimeStore) -> None:
        self._request = request
        self._base = base
        self._inventories = inventories
        self._store = store
        self._needs: dict[Ecosystem, RuntimeNeeds] = {}
        # None stands for the image's usual runtime.
        self._additions: dict[Ecosystem, _Addition | None] = {}

    @property
    def image(self) -> Image:
        """The image with the runtimes that have been chosen so far."""
        image = self._base
        for language in LANGUAGES:
            addition = self._additions.get(language)
            if addition and addition.files:
                image = with_runtime(image, addition.runtime, addition.files, is_learned=addition.is_learned)
        return image

    async def meet_stated_needs(self, earlier: dict[str, bool]) -> None:
        """Choose by the spec, the command and the project. An `earlier` runtime is kept as long as it meets them."""
        plan = self._request.plan
        for language in LANGUAGES:
            needs = await in_turn(read_needs, plan, language) if plan.project else read_needs(plan, language)
            self._needs[language] = needs
            if needs.needs and plan.command is None:
                message = f"Although {needs}, the image's entry point runs on what the image has."
                needs.warnings.append(Notice(NoticeCode.OPTION_IGNORED, message))
                needs.needs.clear()
            for warning in needs.warnings:
                self._request.progress.warn(warning)

        for language, needs in self._needs.items():
            own = {name: is_learned for name, is_learned in earlier.items() if name.startswith(f"{language}-")}
            if needs.needs or any(own.values()):
                self._additions[language] = await self._choose(needs, own)

    async def version(self, language: Ecosystem) -> Version | None:
        """Return the version of the runtime that is chosen now, if that is known."""
        addition = self._additions.get(language)
        if addition:
            return addition.runtime.version
        return (await self._inventory(language)).usual.get(language)

    async def meets(self, need: RuntimeNeed) -> bool:
        """Tell whether the runtime that is chosen now meets a need. One whose version is not known is left alone."""
        version = await self.version(need.language)
        return version is None or version in need.versions

    async def learn(self, need: RuntimeNeed, *, asks_the_makers: bool = True) -> bool:
        """Change to a runtime that meets one more need. If an earlier need rules that out, warn and return False.

        If this raises, the runtime that was chosen before stays.
        """
        needs = self._needs[need.language]
        if not needs.add(need):
            self._request.progress.warn(needs.overruled(need))
            return False
        self._additions[need.language] = await self._choose(needs, {}, is_learned=True, asks_the_makers=asks_the_makers)
        return True

    async def _choose(
        self, needs: RuntimeNeeds, earlier: dict[str, bool], *, is_learned: bool = False, asks_the_makers: bool = True
    ) -> _Addition | None:
        """Return the runtime that meets the needs, or None if the image's usual one does."""
        language = needs.language
        inventory = await self._inventory(language)
        usual = inventory.usual.get(language)
        usual_fits = not needs.needs or (usual is not None and needs.are_met_by(usual))
        if usual_fits and not any(earlier.values()):
            return None

        candidates = await self._candidates(needs, inventory)
        kept = [runtime for runtime in candidates if runtime.name in earlier]
        if usual_fits and not kept:
            return None

        self._request.progress.enter_phase("image")
        trouble = None
        for runtime in kept or candidates:
            try:
                return await self._try_out(runtime, is_learned=is_learned or earlier.get(runtime.name, False))
            except ImageUnavailableError as error:
                # One of the host's may need libraries that a sandbox lacks, and then the next one may do.
                if runtime.executable is None:
                    raise
                trouble = error
        if trouble:
            self._request.progress.report_job_line(trouble.message)
        if usual_fits:
            return None

        if not (asks_the_makers or await self._store.has_a_mirror(language)):
            raise MakersOutOfReachError("Its makers could not be reached earlier today.")
        try:
            downloaded = await self._store.download(self._request, self._base, inventory, needs)
        except ImageUnavailableError as error:
            error.fixes += _fixes_to_stay(needs, usual)
            raise
        return await self._try_out(downloaded, is_learned=is_learned)

    async def _candidates(self, needs: RuntimeNeeds, inventory: Inventory) -> list[Runtime]:
        """Return the runtimes at hand that meet the needs, the best first."""
        language = needs.language
        installed = await self._inventories.others(self._request, self._base, language)
        downloaded = await self._store.find(language, inventory.platform)

        def rank(runtime: Runtime) -> tuple[object, ...]:
            by_version = preference(language, runtime.version, inventory.usual.get(language))
            return not self._needs_no_change(runtime), runtime.executable is None, by_version

        return sorted((runtime for runtime in installed + downloaded if needs.are_met_by(runtime.version)), key=rank)

    async def _try_out(self, runtime: Runtime, *, is_learned: bool) -> _Addition:
        files = None
        if not self._needs_no_change(runtime):
            files = await self._store.files_of(runtime)
            await self._inventories.check(self._request, with_runtime(self._base, runtime, files), runtime)
        origin = f" from {runtime.executable}" if runtime.executable else ""
        self._request.progress.report_step(Step.IMAGE_READY, f"Using {runtime}{origin}")
        return _Addition(runtime, files, is_learned)

    def _needs_no_change(self, runtime: Runtime) -> bool:
        """Tell whether installs and servers find this Python anyway, by the release that the command names."""
        plan = self._request.plan
        release = f"{runtime.version.major}.{runtime.version.minor}"
        return runtime.is_on_path and plan.python is None and plan.python_release == release

    async def _inventory(self, language: Ecosystem) -> Inventory:
        return await self._inventories.inventory(self._request, self._base, language)


def _fixes_to_stay(needs: RuntimeNeeds, usual: Version | None) -> tuple[SetOption, ...]:
    """Return the fix that runs a server on the image's usual version, if the option could overrule its needs."""
    if usual is None or not all(need.yields_to_the_option or usual in need.versions for need in needs.needs):
        return ()
    release = f"{usual.major}.{usual.minor}" if needs.language == "python" else str(usual.major)
    return (SetOption(BoxKey(needs.language), release, purpose="To run it on the sandbox's own version anyway"),)
