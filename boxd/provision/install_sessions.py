"""Opens the sandboxes of installs, builds and setups, and keeps what they write within its bound."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from functools import partial

from boxd.backends import Backend, Egress, Image, Session, SessionFiles
from boxd.errors import BoxdError, DiskFullError, InstallFailedError
from boxd.model.config import MEGABYTE
from boxd.policy.plan import SessionPlan
from boxd.provision.disk_watch import Area, Bound, Breach, DiskWatch
from boxd.tasks import run_uncancelled


class InstallSessions:
    """The sandboxes of one install. The workspaces of each may hold `disk_mb` together."""

    def __init__(self, backend: Backend, watch: DiskWatch, disk_mb: int) -> None:
        self._backend = backend
        self._watch = watch
        self._disk_mb = disk_mb

    @contextlib.asynccontextmanager
    async def open(
        self, plan: SessionPlan, image: Image, files: SessionFiles, egress: Egress | None
    ) -> AsyncIterator[Session]:
        """Keep a session open while the block runs. If it writes too much, the block is cancelled and this raises."""
        places = {workspace.target: workspace.content for workspace in files.workspaces}
        area = Area(partial(self._backend.storage.measure, places))
        breaches: list[Breach] = []
        interruption = asyncio.timeout(None)

        async def interrupt(breach: Breach) -> None:
            if not breaches:
                interruption.reschedule(0)
            breaches.append(breach)

        bound = Bound(self._disk_mb * MEGABYTE, interrupt, may_use_the_reserve=True)
        session = await self._backend.open(plan, image, files, egress)
        try:
            async with interruption:
                with self._watch.bounding(area, bound):
                    yield session
        except TimeoutError:
            if not breaches:
                raise
        finally:
            await run_uncancelled(session.aclose())
        if breaches:
            raise self._error(breaches[0])

    def _error(self, breach: Breach) -> BoxdError:
        if breach is Breach.INTO_THE_RESERVE:
            return DiskFullError("install")
        return InstallFailedError(
            f"The install wrote more than the {self._disk_mb} MB that it may, so it was stopped.",
            "If it needs that much, raise disk_mb under [install] in boxd.toml.",
        )
