"""Gets images from the backend, with each pull or build done once for all who need it."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Iterable
from dataclasses import replace
from functools import partial

from boxd.backends import Backend, Image, Report
from boxd.backends.packages import Packages
from boxd.diagnostics import Notice, NoticeCode, Step
from boxd.errors import ImageUnavailableError
from boxd.gate import Refusal
from boxd.model.config import Config
from boxd.policy.plan import Plan
from boxd.provision.browser import BrowserFiles
from boxd.provision.image_uses import ImageUses
from boxd.provision.jobs import Jobs
from boxd.provision.opener import OpenerFiles
from boxd.provision.packages import install_packages
from boxd.tasks import in_thread, run_uncancelled
from boxd.telemetry.monitor import Monitor
from boxd.telemetry.progress import ProgressReporter
from boxd.turns import Turns

# How long `gc` spares an image that only unsaved servers use, unless it is told otherwise.
_UNSAVED_KEPT_DAYS = 30
_FETCHES_AT_ONCE = 8
_SECONDS_A_DAY = 86400


class ImageFetcher:
    """Finds, pulls and builds images, within limits.image_timeout_sec. A pull goes on when its client leaves."""

    def __init__(self, backend: Backend, config: Callable[[], Config], uses: ImageUses, monitor: Monitor) -> None:
        self._images = backend.images
        self._package_images = backend.package_images
        self._browser_files = BrowserFiles(backend.storage.artifacts)
        self._opener_files = OpenerFiles(backend.storage.artifacts)
        self._config = config
        self._uses = uses
        self._monitor = monitor
        self._jobs = Jobs[Image](Turns(_FETCHES_AT_ONCE))

    @property
    def is_busy(self) -> bool:
        """Whether a pull or a build is running."""
        return self._jobs.is_busy

    async def ensure(self, plan: Plan, progress: ProgressReporter) -> Image:
        """Return the image of a plan with its packages and its browser, and fetch or make it first if need be."""
        progress.enter_phase("image")
        image = await self._ensure_base(plan, progress)
        packages = _packages_of(plan)
        if packages:
            image = await self.with_packages(image, packages, plan, progress)
            if not progress.is_saved:
                self._uses.note(image.id)
        if plan.session.browser:
            image = await self._browser_files.add_to(image, plan)
        if plan.session.ports:
            image = await self._opener_files.add_to(image)

        progress.enter_phase("image")
        progress.report_step(Step.IMAGE_READY, f"Using {image.name}")
        return image

    async def with_packages(self, base: Image, packages: Packages, plan: Plan, progress: ProgressReporter) -> Image:
        """Return an image that is `base` with these packages. If it must be made, the plan's network is used."""
        found = await self._package_images.find(base, packages)
        if found:
            return found

        def note_refusal(refusal: Refusal, report: Report) -> None:
            saved_name = plan.name if progress.is_saved else None
            report(refusal.explained(plan.network_ceilings["install_network"], saved_name).text)
            self._monitor.record_refusal(refusal.code, refusal.message, server=plan.name)

        progress.report_step(Step.INSTALLING, f"Adding {', '.join(packages.all_names)} to {base.name}, once")
        network = (plan.install_network, plan.install_hosts, plan.install_indexes)
        key = (base.base_id or base.id, packages, network)
        work = partial(install_packages, self._package_images, base, packages, plan, self._config(), note_refusal)
        made = await self._join(key, work, progress)
        # The job began with the base as its first follower had it, which may be with other trees and variables.
        return replace(base, id=made.id, base_id=None, name=made.name)

    @contextlib.asynccontextmanager
    async def trying_the_newest(self, plan: Plan, progress: ProgressReporter) -> AsyncIterator[None]:
        """Pull a plan's image again. If the block fails, the image's name leads to the earlier one once more."""
        earlier = await self._images.find(plan) if plan.session.image and plan.pull != "never" else None
        if earlier is None:
            yield
            return

        progress.enter_phase("image")
        try:
            # With "always", the start in the block pulls it.
            if plan.pull != "always":
                await self._pull_unless_local(plan, earlier, progress)
            yield
        except BaseException:
            await run_uncancelled(self._images.restore(earlier))
            raise

    async def build(self, base: str | None, progress: ProgressReporter, *, fresh: bool) -> Image:
        """Build boxd's own image, on `base` if that is given. With `fresh`, no cached step is used."""
        progress.enter_phase("image")
        # A plain build is the same job as fetching boxd's own image, whose name and platform in a plan are None.
        key = ("build", base, fresh) if base or fresh else (None, None)
        return await self._join(key, partial(self._images.build, base, fresh=fresh), progress)

    async def collect(self, saved_plans: Iterable[Plan], unsaved_days: int | None) -> int:
        """Remove the images with added packages that no server needs, and return how many they were."""
        days = _UNSAVED_KEPT_DAYS if unsaved_days is None else unsaved_days
        kept_ids = await in_thread(self._uses.keep_recent, days * _SECONDS_A_DAY)
        for plan in saved_plans:
            with contextlib.suppress(ImageUnavailableError):
                image = await self._find_with_packages(plan)
                if image:
                    kept_ids.add(image.id)
        return await self._package_images.collect(kept_ids)

    async def close(self) -> None:
        """Cancel the pulls and builds that are running."""
        await self._jobs.close()

    async def _ensure_base(self, plan: Plan, progress: ProgressReporter) -> Image:
        image = await self._images.find(plan)
        if image and plan.pull == "always":
            return await self._pull_again(plan, image, progress)
        if image:
            return image
        if plan.pull == "never":
            raise ImageUnavailableError(
                f"The engine does not have the image {plan.session.image}, and the command says `--pull never`.",
                "Pull or build it, or remove that option.",
            )
        return await self._fetch(plan, progress)

    async def _pull_unless_local(self, plan: Plan, present: Image, progress: ProgressReporter) -> None:
        """An image that was made here must not be replaced by a stranger's that has the same name in a registry."""
        if await self._images.comes_from_its_registry(plan):
            await self._pull_again(plan, present, progress)
            return
        message = f"The image {present.name} is not pulled again, since nothing shows that it came from a registry."
        progress.warn(Notice(NoticeCode.OPTION_IGNORED, message))

    async def _pull_again(self, plan: Plan, present: Image, progress: ProgressReporter) -> Image:
        """Pull an image that the backend has. If its registry is out of reach, `present` stays in use."""
        try:
            return await self._fetch(plan, progress)
        except ImageUnavailableError as error:
            message = f"{error.message.removesuffix('.')}. The one that the engine has is used."
            progress.warn(Notice(NoticeCode.OPTION_IGNORED, message))
            return present

    async def _fetch(self, plan: Plan, progress: ProgressReporter) -> Image:
        name = plan.session.image
        work = partial(self._images.fetch, name, platform=plan.platform)
        return await self._join((name, plan.platform), work, progress)

    async def _find_with_packages(self, plan: Plan) -> Image | None:
        packages = _packages_of(plan)
        if packages is None:
            return None
        base = await self._images.find(plan)
        return await self._package_images.find(base, packages) if base else None

    async def _join(
        self, key: Hashable, work: Callable[[Report], Awaitable[Image]], progress: ProgressReporter
    ) -> Image:
        seconds = self._config().limits.image_timeout_sec
        try:
            return await self._jobs.join(key, work, progress.report_job_line, seconds)
        except TimeoutError:
            raise ImageUnavailableError(
                f"Getting the image took longer than limits.image_timeout_sec ({seconds:g} s).",
                "Try again, or raise that limit in boxd.toml.",
            ) from None


def _packages_of(plan: Plan) -> Packages | None:
    if not (plan.session.packages or plan.session.browser):
        return None
    return Packages(plan.session.packages, plan.session.browser)
