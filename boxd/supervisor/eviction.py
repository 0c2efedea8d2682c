"""At a limit, chooses the process that gives way to one that is wanted. The rules are those of `boxd.shares`."""

from collections import defaultdict
from dataclasses import dataclass

from boxd import clock, shares
from boxd.errors import BoxdError, StoppedError
from boxd.shares import Stake, Use
from boxd.supervisor.process import ServerProcess
from boxd.supervisor.process_table import ProcessTable
from boxd.tenants import Tenant

# A process needs about five open files, and connections must get their part too.
_FILES_FOR_A_PROCESS = 12


@dataclass(frozen=True)
class ProcessAsOccupant:
    """A process, as the `Occupant` of a session."""

    process: ServerProcess

    @property
    def tenant(self) -> Tenant:
        return _tenant_of(self.process)

    @property
    def use(self) -> Use:
        return _use_of(self.process)

    def give_way(self, reason: BoxdError | None) -> None:
        _give_way(self.process, reason)

    async def ended(self) -> object:
        return await self.process.ended()


def find_a_place(processes: ProcessTable, tenant: Tenant, limit: int, own_limit: int | None) -> ServerProcess | None:
    """Find a place for one more process of a tenant. If none is free, stop a process that gives way, and give that one.

    The new process must wait for its end. `own_limit` is the agent's `max_processes`.
    """
    places = shares.within_open_files(limit, _FILES_FOR_A_PROCESS)
    if len(processes) < min(places, own_limit or places):
        return None

    holdings: defaultdict[Tenant, list[ServerProcess]] = defaultdict(list)
    for process in processes.holding_a_place():
        holdings[_tenant_of(process)].append(process)
    own = holdings.get(tenant, [])
    if own_limit and len(own) >= own_limit:
        return _stop_own_unused(own, tenant, own_limit)
    if sum(map(len, holdings.values())) < places:
        return None

    chosen = shares.choose_unused(holdings, tenant, _use_of) or shares.choose_in_use(holdings, tenant, _use_of)
    if chosen is None:
        raise shares.full_error("processes", "max_processes", places, tenant, len(own), limit)
    loser = _tenant_of(chosen)
    _give_way(chosen, shares.gave_way_error("processes", "max_processes", loser, len(holdings[loser])))
    return chosen


def _stop_own_unused(own: list[ServerProcess], tenant: Tenant, own_limit: int) -> ServerProcess:
    """Bring an agent below its own limit, which may have been lowered, and give the last process stopped for that."""
    surplus = len(own) - own_limit + 1
    unused = sorted((process for process in own if _use_of(process).stake <= Stake.STATE), key=_use_of)
    if len(unused) < surplus:
        raise shares.own_limit_error("processes", "max_processes", own_limit, tenant.name, len(own))
    for process in unused[:surplus]:
        process.stop(_was_idle())
    return unused[surplus - 1]


def _tenant_of(process: ServerProcess) -> Tenant:
    return process.lease.tenant if process.lease else process.request.tenant


def _use_of(process: ServerProcess) -> Use:
    lease = process.lease
    if process.state == "stopping":
        return Use(Stake.NOTHING, clock.now())
    if lease is None:
        return Use(Stake.HEAD_START, 0)
    if lease.idle_since is not None:
        return Use(Stake.STATE, lease.idle_since)
    if len(lease.shared_by) > 1:
        return Use(Stake.OTHERS_CALLS, lease.used_at)
    # A shared process says for itself when it is idle, since it also knows of the clients that are about to call.
    is_busy = bool(lease.shared_by) or lease.has_calls()
    return Use(Stake.CALL if is_busy else Stake.CLIENT, lease.used_at)


def _give_way(process: ServerProcess, reason: BoxdError | None) -> None:
    process.stop(reason if reason and _use_of(process).stake >= Stake.CLIENT else _was_idle())


def _was_idle() -> StoppedError:
    return StoppedError("It was idle, and gave way to another process.", "Use it again for a new one.")
