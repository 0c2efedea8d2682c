"""How long a request for several servers' lists waits for those that are being fetched, and what it gets then."""

import asyncio
import math
from collections.abc import Collection
from dataclasses import dataclass

from boxd import clock
from boxd.catalog.list_cache import Listing
from boxd.catalog.list_fetcher import Fetch, changed_while_listed_error
from boxd.errors import BoxdError, LoginRequiredError, StillListingError, as_boxd_error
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
    # The agent that asks. Until a server has a login, one fetch is made for all, and its error names no agent.
    agent: str | None = None

    def result(self) -> ListResult:
        """The best that can be given now, without waiting."""
        if self.fetch is None:
            return ListResult(self.cached, self.refusal)

        task = self.fetch.task
        if not task.done():
            return ListResult(self.cached) if self.cached else ListResult(error=StillListingError())
        if task.cancelled():
            return ListResult(error=changed_while_listed_error())
        error = task.exception()
        if isinstance(error, LoginRequiredError) and self.agent:
            return ListResult(self.cached, error.for_agent(self.agent))
        if error:
            return ListResult(self.cached, as_boxd_error(error))
        return ListResult(task.result())


async def wait_for_fetches(
    lookups: Collection[ListLookup], *, fixed_sec: float | None, patience_sec: float, longest_sec: float = math.inf
) -> None:
    """Return when the lookups' fetches have ended, or are not worth waiting for any longer. They are not cancelled.

    With `fixed_sec`, that is the longest wait. Otherwise it waits for as long as servers keep answering: it gives up
    `patience_sec` after the last answer, but never while there is nothing at all to give. Nor does it wait for a fetch
    that has run for `longest_sec`.
    """
    fetches = [lookup.fetch for lookup in lookups if lookup.fetch and lookup.fetch.is_running]
    if not fetches:
        return

    asked_at = clock.now()
    latest = max(fetch.began_at for fetch in fetches) + longest_sec
    running = {fetch.task for fetch in fetches}
    fetch_ended = Wakeup()
    wakes_below = len(running)

    def note_end(task: asyncio.Task[Listing]) -> None:
        # Working out the deadline goes through all the lookups, so it is not done for each of a thousand answers.
        nonlocal wakes_below
        running.discard(task)
        if len(running) < wakes_below:
            wakes_below = len(running) - len(running) // 8
            fetch_ended.notify()

    for task in running:
        task.add_done_callback(note_end)
    try:
        while not all(task.done() for task in running):
            deadline = _patient_deadline(lookups, patience_sec) if fixed_sec is None else asked_at + fixed_sec
            seconds = min(deadline, latest) - clock.now()
            if seconds <= 0:
                return
            await is_done_within(None if seconds == math.inf else seconds, fetch_ended.wait())
    finally:
        for task in running:
            task.remove_done_callback(note_end)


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
