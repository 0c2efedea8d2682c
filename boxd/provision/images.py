"""Gets images from the backend, with each pull or build done once for all who need it."""

from collections.abc import Awaitable, Callable, Hashable
from functools import partial

from boxd.backends import Image, Images, Report
from boxd.diagnostics import Step
from boxd.errors import ImageUnavailableError
from boxd.model.config import Config
from boxd.policy.plan import Plan
from boxd.provision.jobs import Jobs
from boxd.telemetry.progress import ProgressReporter


class ImageFetcher:
    """Finds, pulls and builds images, within limits.image_timeout_sec. A pull goes on when its client leaves."""

    def __init__(self, images: Images, config: Callable[[], Config]) -> None:
        self._images = images
        self._config = config
        self._jobs = Jobs[Image]()

    @property
    def is_busy(self) -> bool:
        """Whether a pull or a build is running."""
        return self._jobs.is_busy

    async def ensure(self, plan: Plan, progress: ProgressReporter) -> Image:
        """Return the image of a plan, and fetch it first if the backend lacks it."""
        progress.enter_phase("image")
        image = await self._images.find(plan)
        if image is None:
            name = plan.session.image
            image = await self._join(name, partial(self._images.fetch, name), progress)

        progress.enter_phase("image")
        progress.report_step(Step.IMAGE_READY, f"Using {image.name}")
        return image

    async def build(self, base: str | None, progress: ProgressReporter, *, fresh: bool) -> Image:
        """Build boxd's own image, on `base` if that is given. With `fresh`, no cached step is used."""
        progress.enter_phase("image")
        # A plain build is the same job as fetching boxd's own image, whose name in a plan is None.
        key = ("build", base, fresh) if base or fresh else None
        return await self._join(key, partial(self._images.build, base, fresh=fresh), progress)

    async def close(self) -> None:
        """Cancel the pulls and builds that are running."""
        await self._jobs.close()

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
