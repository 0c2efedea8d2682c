"""How long a request for several servers' lists waits for those that are being fetched, and what it gets then."""

import math
from collections.abc import Collection
from dataclasses import dataclass

from boxd import clock
from boxd.catalog.list_cache import Listing
from boxd.catalog.list_fetcher import Fetch
from boxd.errors import BoxdError, StillListingError, StoppedError, as_boxd_error
from boxd.tasks import Wakeup, is_done_within

# The wait for a list where there is an older one to give, or where the last try was slow to fail.
_SHORT_WAIT_SEC = 1


@dataclass(slots=True)
class ListResult:
    """What a request gets of one server. It has both members if there is an older list, and a new one has failed."""

    listing: Listing | None = None
    error: BoxdError | None = None


@dataclass(slots=True)
class ListLookup:
    """What there was of one server's list when it was asked for."""

    cached: Listing | None = None
    # Set if the cache had no list, or one that is too old.
    fetch: Fetch | None = None
    # Set, with neither of the others, if the caller may not use the server.
    refusal: BoxdError | None = None

    def result(self) -> ListResult:
        """The best that can be given now, without waiting."""
        if self.fetch is None:
            return ListResult(self.cached, self.refusal)

        task = self.fetch.task
        if not task.done():
            return ListResult(self.cached) if self.cached else ListResult(error=StillListingError())
        if task.cancelled():
            return ListResult(error=StoppedError("The server was changed while it was being listed.", "Ask again."))
        error = task.exception()
        if error:
            return ListResult(self.cached, as_boxd_error(error))
        return ListResult(task.result())


async def wait_for_fetches(lookups: Collection[ListLookup], *, fixed_sec: float | None, patience_sec: float) -> None:
    """Return when the lookups' fetches have ended, or are not worth waiting for any longer. They are not cancelled.

    With `fixed_sec`, that is the longest wait. Otherwise it waits for as long as servers keep answering: it gives up
    `patience_sec` after the last answer, but never while there is nothing at all to give.
    """
    tasks = [lookup.fetch.task for lookup in lookups if lookup.fetch and lookup.fetch.is_running]
    if not tasks:
        return

    asked_at = clock.now()
    fetch_ended = Wakeup()

    def wake(task: object) -> None:
        fetch_ended.notify()

    for task in tasks:
        task.add_done_callback(wake)
    try:
        while not all(task.done() for task in tasks):
            deadline = _patient_deadline(lookups, patience_sec) if fixed_sec is None else asked_at + fixed_sec
            if not await _is_woken_before(deadline, fetch_ended):
                return
    finally:
        for task in tasks:
            task.remove_done_callback(wake)


def _patient_deadline(lookups: Collection[ListLookup], patience_sec: float) -> float:
    """When to stop waiting if no other server answers. That is when the last running fetch has had its time."""
    answered_at = _last_answer_at(lookups)
    deadlines = []
    for lookup in lookups:
        fetch = lookup.fetch
        if fetch is None or not fetch.is_running:
            continue
        if lookup.cached or fetch.follows_a_slow_failure:
            deadlines.append(fetch.began_at + _SHORT_WAIT_SEC)
        elif answered_at is None:
            deadlines.append(math.inf)
        else:
            deadlines.append(max(fetch.began_at, answered_at) + patience_sec)
    return max(deadlines)


def _last_answer_at(lookups: Collection[ListLookup]) -> float | None:
    """When a server last gave a list or failed, or None if none has. A cached list is an answer of long ago."""
    ends = [lookup.fetch.ended_at for lookup in lookups if lookup.fetch and not lookup.fetch.is_running]
    if ends:
        return max(ends)
    if any(lookup.cached for lookup in lookups):
        return -math.inf
    return None


async def _is_woken_before(deadline: float, wakeup: Wakeup) -> bool:
    seconds = deadline - clock.now()
    if seconds <= 0:
        return False
    return await is_done_within(None if seconds == math.inf else seconds, wakeup.wait())
