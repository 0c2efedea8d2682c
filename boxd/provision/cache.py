"""The upkeep of environments, runtimes and staged copies: getting them onto the disk, and keeping them in bounds."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Awaitable, Callable, Iterator

from boxd.backends import Storage
from boxd.model.config import MEGABYTE, Config
from boxd.provision.environments import Environments
from boxd.provision.runtimes.runtime import added_runtimes
from boxd.provision.runtimes.store import RuntimeStore
from boxd.provision.staging import Stages
from boxd.store import Bindings
from boxd.tasks import Wakeup

logger = logging.getLogger("boxd")

# The upkeep waits this long, so that the start which made the files has the disk to itself.
_DELAY_SEC = 5
# How long `gc` spares an environment that only unsaved servers use.
_UNSAVED_KEPT_SEC = 30 * 86400


class Cache:
    """Removes environments, runtimes and staged copies, but never while a start may be about to use one."""

    def __init__(
        self,
        storage: Storage,
        environments: Environments,
        runtimes: RuntimeStore,
        stages: Stages,
        bindings: Bindings,
        config: Callable[[], Config],
    ) -> None:
        self._storage = storage
        self._environments = environments
        self._runtimes = runtimes
        self._stages = stages
        self._bindings = bindings
        self._config = config
        self._hold_count = 0
        self._hold_ended = Wakeup()
        self._may_have_grown = asyncio.Event()
        self._environment_sizes: dict[str, int] = {}
        self._runtime_sizes: dict[str, int] = {}
        self._has_warned = False

    @contextlib.contextmanager
    def hold(self) -> Iterator[None]:
        """Keep anything from being removed while the block runs. Hold it until a session has a start's files."""
        self._hold_count += 1
        try:
            yield
        finally:
            self._hold_count -= 1
            self._hold_ended.notify()
            self._may_have_grown.set()

    def mend(self) -> None:
        """Make the storage's folders again if someone has deleted them. What they held is rebuilt when needed."""
        self._storage.mend()

    async def maintain(self) -> None:
        """Flush and trim the cache a moment after each use. This runs until it is cancelled."""
        while True:
            await self._may_have_grown.wait()
            await asyncio.sleep(_DELAY_SEC)
            self._may_have_grown.clear()

            await self.flush()
            try:
                await self._trim()
            except OSError as error:
                logger.warning("Cannot trim the cache: %s", error.strerror)

    async def flush(self) -> None:
        """Get the new environments onto the disk."""
        try:
            await self._environments.flush()
        except OSError as error:
            logger.warning("Cannot write an environment to the disk: %s", error.strerror)

    async def collect(self) -> int:
        """Remove the staged copies and what no server uses, and return how many environments and runtimes that was."""
        removed_count = 0
        for environment_id in await self._environments.ids():
            await self._wait_until_free()
            in_use = self._bindings.environments_in_use(unsaved_since=time.time() - _UNSAVED_KEPT_SEC)
            # The result of a build is named after the environment that it was built with, and is kept along with that.
            if environment_id.partition("-build-")[0] not in in_use:
                await self._environments.remove(environment_id)
                removed_count += 1

        for name in await self._runtimes.names():
            await self._wait_until_free()
            if name not in self._runtimes_in_use(unsaved_since=time.time() - _UNSAVED_KEPT_SEC):
                await self._runtimes.remove(name)
                removed_count += 1

        for stage in self._stages.all():
            if self._hold_count == 0:
                await stage.empty()
        await self._storage.collect()
        return removed_count

    def _runtimes_in_use(self, *, unsaved_since: float) -> set[str]:
        images = self._bindings.images_in_use(unsaved_since=unsaved_since)
        return {name for image_id in images for name in added_runtimes(image_id)}

    async def _wait_until_free(self) -> None:
        """Wait until nobody holds the cache. Whatever is then removed must be chosen before the next `await`."""
        await self._hold_ended.wait_until(lambda: self._hold_count == 0)

    async def _trim(self) -> None:
        """Remove one thing after another, until the cache is within limits.max_cache_mb."""
        while True:
            await self._wait_until_free()
            await _measure(self._environment_sizes, await self._environments.ids(), self._environments.size_bytes)
            await _measure(self._runtime_sizes, await self._runtimes.names(), self._runtimes.size_bytes)
            if self._hold_count:
                continue

            limit_mb = self._config().limits.max_cache_mb
            stage_bytes = sum(stage.size_bytes for stage in self._stages.all())
            kept_bytes = sum(self._environment_sizes.values()) + sum(self._runtime_sizes.values())
            if kept_bytes + stage_bytes <= limit_mb * MEGABYTE:
                self._has_warned = False
                return

            if not await self._remove_the_cheapest():
                if not self._has_warned:
                    logger.warning("The saved servers' environments alone are above limits.max_cache_mb (%d)", limit_mb)
                self._has_warned = True
                return

    async def _remove_the_cheapest(self) -> bool:
        """Remove what is cheapest to lose, and return False if nothing may go.

        A saved server's environment holds its versions, and so never goes. Nor does the runtime that it is for.
        """
        uses = self._bindings.environment_uses()
        unused = [environment_id for environment_id in self._environment_sizes if environment_id not in uses]
        stages = [stage for stage in self._stages.all() if stage.size_bytes]
        last_unsaved_uses = {
            environment_id: used_at
            for environment_id, used_at in uses.items()
            if used_at is not None and environment_id in self._environment_sizes
        }
        unused_runtimes = self._runtime_sizes.keys() - self._runtimes_in_use(unsaved_since=0)
        unsaved_runtimes = self._runtime_sizes.keys() - self._runtimes_in_use(unsaved_since=math.inf)

        if unused:
            await self._environments.remove(min(unused))
        elif unused_runtimes:
            await self._runtimes.remove(min(unused_runtimes))
        elif stages:
            await min(stages, key=lambda stage: stage.used_at).empty()
        elif last_unsaved_uses:
            await self._environments.remove(min(last_unsaved_uses, key=last_unsaved_uses.__getitem__))
        elif unsaved_runtimes:
            await self._runtimes.remove(min(unsaved_runtimes))
        else:
            return False
        return True


async def _measure(sizes: dict[str, int], present: set[str], size_bytes: Callable[[str], Awaitable[int]]) -> None:
    """Bring a table of sizes up to date. What it lists never changes, so each is measured once."""
    for gone in sizes.keys() - present:
        del sizes[gone]
    for new in present - sizes.keys():
        sizes[new] = await size_bytes(new)
