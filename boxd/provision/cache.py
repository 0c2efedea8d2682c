"""The upkeep of environments and staged copies: getting them onto the disk, and keeping them within their bound."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Iterator

from boxd.model.config import MEGABYTE, Config
from boxd.provision.dependencies import Dependencies
from boxd.provision.environments import Environments
from boxd.provision.staging import Stages
from boxd.store import Bindings
from boxd.tasks import Tasks, in_thread

logger = logging.getLogger("boxd")

# So that the start which made the files has the disk to itself.
_DELAY_SEC = 5


class Cache:
    def __init__(
        self,
        environments: Environments,
        stages: Stages,
        dependencies: Dependencies,
        bindings: Bindings,
        config: Callable[[], Config],
    ) -> None:
        self._environments = environments
        self._stages = stages
        self._dependencies = dependencies
        self._bindings = bindings
        self._config = config
        self._sizes: dict[str, int] = {}
        self._warned = False
        self._used = asyncio.Event()
        self._tasks = Tasks()
        self._tasks.spawn(self._keep())

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Around whatever may add to it."""
        try:
            yield
        finally:
            self._used.set()

    async def close(self) -> None:
        await self._tasks.close()
        await self._flush()

    async def _keep(self) -> None:
        while await self._used.wait():
            await asyncio.sleep(_DELAY_SEC)
            self._used.clear()
            await self._flush()
            try:
                await self._trim()
            except OSError as error:
                logger.warning("Cannot trim the cache: %s", error.strerror)

    async def _flush(self) -> None:
        try:
            await in_thread(self._environments.flush)
        except OSError as error:
            logger.warning("Cannot write an environment to the disk: %s", error.strerror)

    async def _trim(self) -> None:
        """What is cheapest to lose goes first. A saved server's environment holds its versions, and never goes."""
        for new in self._environments.ids() - self._sizes.keys():
            self._sizes[new] = await in_thread(self._environments.size, new)
        while True:
            await self._dependencies.until_not_held()
            present, uses = self._environments.ids(), self._bindings.environment_uses()
            self._sizes = {each: size for each, size in self._sizes.items() if each in present}
            stages = sorted((stage for stage in self._stages.all() if stage.size), key=lambda stage: stage.used_at)
            limit = self._config().limits.max_cache_mb
            if sum(self._sizes.values()) + sum(stage.size for stage in stages) <= limit * MEGABYTE:
                self._warned = False
                return
            spare = sorted((uses.get(each, 0), each) for each in self._sizes if uses.get(each, 0) is not None)
            if spare and (spare[0][1] not in uses or not stages):
                await self._environments.remove(spare[0][1])
            elif stages:
                await stages[0].empty()
            else:
                if not self._warned:
                    logger.warning("The saved servers' environments alone are above limits.max_cache_mb (%d)", limit)
                self._warned = True
                return
