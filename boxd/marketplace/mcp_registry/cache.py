"""Keeps a registry's recent answers in memory."""

from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass, replace

from boxd import clock
from boxd.errors import NotFoundError, RegistryUnavailableError
from boxd.marketplace.mcp_registry.records import RegistryAnswer, StaleAnswer
from boxd.model.config import MEGABYTE

FRESH_SEC = 300
STALE_SEC = 24 * 3600
MAX_CACHE_BYTES = 16 * MEGABYTE
# About what an answer or a record takes beside its server.json.
_OVERHEAD_BYTES = 1000


@dataclass(frozen=True)
class _KeptAnswer:
    """An answer in the cache."""

    answer: RegistryAnswer
    fetched_at: float
    size: int


class RegistryCache:
    """Answers that are reused for FRESH_SEC, and stand in for a registry that fails until STALE_SEC."""

    def __init__(self) -> None:
        # The oldest comes first, and gives way first.
        self._kept: dict[Hashable, _KeptAnswer] = {}
        self._size = 0

    async def answer(
        self, question: Hashable, fetch: Callable[[], Awaitable[RegistryAnswer]], *, refresh: bool
    ) -> RegistryAnswer:
        """Return the answer to a question. With `refresh`, the registry is asked even if a fresh one is kept."""
        kept = self._kept.get(question)
        if kept and not refresh and clock.now() - kept.fetched_at < FRESH_SEC:
            return kept.answer

        try:
            answer = await fetch()
        except NotFoundError:
            # What the registry has taken away must not come back in its next outage.
            self._forget(question)
            raise
        except RegistryUnavailableError as error:
            kept = self._kept.get(question)
            if kept is None or clock.now() - kept.fetched_at >= STALE_SEC:
                raise
            stale = StaleAnswer(age_sec=int(clock.now() - kept.fetched_at), reason=error.message)
            return replace(kept.answer, stale=stale)

        self._keep(question, answer)
        return answer

    def _keep(self, question: Hashable, answer: RegistryAnswer) -> None:
        self._forget(question)
        size = _OVERHEAD_BYTES + sum(_OVERHEAD_BYTES + len(record.server_json) for record in answer.records)
        if size > MAX_CACHE_BYTES:
            return
        self._kept[question] = _KeptAnswer(answer, clock.now(), size)
        self._size += size
        while self._size > MAX_CACHE_BYTES:
            self._forget(next(iter(self._kept)))

    def _forget(self, question: Hashable) -> None:
        kept = self._kept.pop(question, None)
        if kept:
            self._size -= kept.size
