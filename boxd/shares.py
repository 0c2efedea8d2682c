"""Decides what gives way when a limit is reached. The same rules hold for connections, processes and sessions.

Below a limit nothing is reserved, so a lone tenant gets all. At the limit, a tenant's share is the limit divided by the
number of tenants that hold or want a part of it. What a tenant holds beyond that can be taken back.
"""

import resource
import shlex
from collections.abc import Callable, Collection, Iterable, Mapping
from enum import IntEnum, auto
from functools import partial
from typing import Generic, NamedTuple, TypeVar

from boxd import clock
from boxd.errors import CapacityError
from boxd.tenants import Tenant

T = TypeVar("T")

# What has been unused for this long is no longer part of its tenant's present work.
_LONG_IDLE_SEC = 60
# A tenant is large if it holds more than this part of all, and small if it is not large and holds fewer than `_FEW`.
_LARGE_PART = 1 / 8
_FEW = 4


class Stake(IntEnum):
    """What is lost if something gives way, from the least to the most."""

    # It is ending anyway.
    NOTHING = auto()
    # It is ready for a client that has not come.
    HEAD_START = auto()
    # No client notices, since the next request starts it again. Only what it kept in memory is gone.
    STATE = auto()
    # An idle client is disconnected.
    CLIENT = auto()
    # A running call fails.
    CALL = auto()
    # Calls of several tenants may fail, so it never gives way.
    OTHERS_CALLS = auto()


class Use(NamedTuple):
    """How something is being used, and when it was last given work."""

    stake: Stake
    since: float


class _Candidate(NamedTuple, Generic[T]):
    """Something that could give way, and how many its tenant holds."""

    item: T
    use: Use
    tenant_holds: int


def choose_unused(holdings: Mapping[Tenant, Collection[T]], asker: Tenant, use_of: Callable[[T], Use]) -> T | None:
    """Choose something that can give way to `asker` without any client getting an error."""
    own = len(holdings.get(asker, ()))
    large_from = _LARGE_PART * sum(map(len, holdings.values()))
    hog = _choose_beyond_a_share(holdings, asker, use_of)
    # This is the most that is held by the tenant that asks, or by one that could be made to give way.
    largest = max(own, hog.tenant_holds if hog else 0)
    unused = []
    for candidate in _candidates(holdings.values(), use_of):
        # A large tenant would otherwise cost a small one its process between every two of its calls.
        is_much_smaller = largest > max(large_from, candidate.tenant_holds + 1)
        is_spared = is_much_smaller and not is_long_idle(candidate.use)
        if candidate.use.stake < Stake.STATE or (candidate.use.stake is Stake.STATE and not is_spared):
            unused.append(candidate)
    return _least_missed(unused)


def choose_in_use(holdings: Mapping[Tenant, Collection[T]], asker: Tenant, use_of: Callable[[T], Use]) -> T | None:
    """Choose something that another tenant must give up for `asker`, though a client has it. None refuses `asker`."""
    own = len(holdings.get(asker, ()))
    total = sum(map(len, holdings.values()))
    chosen = _choose_beyond_a_share(holdings, asker, use_of)
    if chosen:
        return chosen.item

    # There are more tenants than places, so the idle ones give way to those that are active.
    if not is_small(own, total):
        return None
    others = _candidates((held for tenant, held in holdings.items() if tenant != asker), use_of)
    idle = [each for each in others if each.use.stake <= Stake.CLIENT and (own == 0 or is_long_idle(each.use))]
    return _least_missed(idle)


def is_long_idle(use: Use) -> bool:
    return clock.now() - use.since >= _LONG_IDLE_SEC


def is_small(held: int, total: int) -> bool:
    """Tell whether a tenant that holds so many of the total is one of those for which others make room."""
    return held < _FEW and held <= _LARGE_PART * total


def within_open_files(limit: int, files_for_each: int) -> int:
    """Lower a limit to what the daemon's limit on open files allows, or none could connect once those ran out."""
    open_files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return min(limit, open_files // files_for_each)


def full_error(things: str, setting: str, limit: int, tenant: Tenant, held: int, configured: int = 0) -> CapacityError:
    """The refusal at the daemon's limit. `configured` is the setting's value, if `within_open_files` may lower it."""
    fix = f"raise limits.{setting} in boxd.toml"
    if limit < configured:
        fix = f"raise the daemon's limit on open files (ulimit -Hn), which is too low for limits.{setting}"
    return CapacityError(f"All {limit} {things} are in use, and {tenant} has {held}.", f"Close a client, or {fix}.")


def own_limit_error(things: str, setting: str, limit: int, agent: str, held: int) -> CapacityError:
    """The refusal at an agent's own limit."""
    option = setting.replace("_", "-")
    return CapacityError(
        f"The agent {agent!r} can have no more {things}. It has {held}, and its limits.{setting} is {limit}.",
        f"Try again once one has ended, or have an admin run `boxd agent set {shlex.quote(agent)} --{option} N`.",
    )


def gave_way_error(things: str, setting: str, tenant: Tenant, held: int) -> CapacityError:
    """What the client of something that has given way is told."""
    return CapacityError(
        f"It gave way to another tenant. All {things} were in use, and {tenant} had {held}.",
        f"Connect again and keep fewer open, or raise limits.{setting} in boxd.toml.",
        phase="run",
    )


def _choose_beyond_a_share(
    holdings: Mapping[Tenant, Collection[T]], asker: Tenant, use_of: Callable[[T], Use]
) -> _Candidate[T] | None:
    """Choose among what the tenants hold that are over their share, and have clearly more than `asker`."""
    own = len(holdings.get(asker, ()))
    most = max(map(len, holdings.values()), default=0)
    share = sum(map(len, holdings.values())) / len(holdings.keys() | {asker})

    # Between tenants that differ by one, taking would only go back and forth.
    over_their_share = [held for held in holdings.values() if len(held) > max(share, own + 1)]
    largest = [held for held in over_their_share if len(held) > most / 2]
    for rivals in (largest, over_their_share):
        candidates = _candidates(rivals, use_of)
        idle = [each for each in candidates if each.use.stake <= Stake.CLIENT]
        if idle:
            return min(idle, key=partial(_worth, now=clock.now()))
        busy = [each for each in candidates if each.use.stake is Stake.CALL]
        if busy:
            # The newest call has the least work to lose.
            return max(busy, key=lambda each: (each.tenant_holds, each.use.since))
    return None


def _candidates(holdings: Iterable[Collection[T]], use_of: Callable[[T], Use]) -> list[_Candidate[T]]:
    return [_Candidate(item, use_of(item), len(held)) for held in holdings for item in held]


def _least_missed(idle: list[_Candidate[T]]) -> T | None:
    return min(idle, key=partial(_worth, now=clock.now())).item if idle else None


def _worth(candidate: _Candidate[T], now: float) -> tuple[int, float, int]:
    """Rank by what is at stake, and then by the time idle. That time counts for more, the more a tenant has."""
    return candidate.use.stake, (candidate.use.since - now) * candidate.tenant_holds, -candidate.tenant_holds
