"""Runs each burden on a populated daemon, and notes what the daemon and the bystanders made of it."""

import asyncio
import math
import multiprocessing
import os
import re
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from benchmarks.tenants import chores, damage
from benchmarks.tenants.bystanders import Operators
from benchmarks.tenants.population import QUIET_AGENT, Population
from tests.support.tenants import misbehaviour
from tests.support.tenants.misbehaviour import UnrulyTenant
from tests.support.tenants.quiet import QuietTenant

# A function whose docstring says what it does to the daemon. It raises if that did not end as it should.
Burden = Callable[[UnrulyTenant], Coroutine[None, None, None]]

BURDENS: Sequence[Burden] = (
    chores.do_nothing,
    chores.switch_an_agent,
    chores.list_everything,
    chores.send_bad_specs,
    chores.edit_during_a_call,
    chores.apply_everything,
    chores.report_progress,
    chores.ask_the_user,
    misbehaviour.open_idle_websockets,
    misbehaviour.abandon_http_sessions,
    misbehaviour.start_many_processes,
    misbehaviour.list_slow_servers,
    misbehaviour.take_memory,
    misbehaviour.burn_cpu,
    misbehaviour.leak_threads,
    misbehaviour.fork,
    misbehaviour.fill_scratch_space,
    misbehaviour.fill_a_home,
    misbehaviour.return_many_values,
    misbehaviour.loop_on_roots,
    misbehaviour.stall,
    misbehaviour.flood_stderr,
    misbehaviour.flood_calls,
    misbehaviour.freeze_a_server,
    # The logs are full by now.
    chores.read_the_logs,
)
# These come after `damage.flip_bytes`.
BURDENS_OF_DAMAGE: Sequence[Burden] = (damage.use_damaged_records, damage.delete_the_cache, damage.delete_all_state)
MAX_HOLD_SEC = 0.05
MAX_CALL_SEC = 1
MAX_START_SEC = 5
MAX_MEMORY_MB = 1024
_TIME_CAP_SEC = 600
_SETTLING_SEC = 3
_LOWEST_PRIORITY = 19


@dataclass(frozen=True)
class Trial:
    """What came of one burden."""

    burden: Burden
    # Why the burden itself did not end as it should, if it did not.
    failure: str | None
    # Those of the quiet tenant, the admin and the console.
    errors: list[str]
    slowest_call_sec: float
    slowest_start_sec: float
    # The longest hold of the event loop was at most this long.
    hold_sec: float
    # The same, counting only the time in which the loop had a CPU.
    cpu_hold_sec: float
    peak_memory_mb: float

    @property
    def holds(self) -> bool:
        is_within_bounds = self.hold_sec <= MAX_HOLD_SEC and self.peak_memory_mb <= MAX_MEMORY_MB
        is_served = self.slowest_call_sec <= MAX_CALL_SEC and self.slowest_start_sec <= MAX_START_SEC
        return is_within_bounds and is_served and not self.errors and not self.failure


async def run_trials(population: Population, burdens: Sequence[Burden]) -> AsyncIterator[Trial]:
    # The unruly client stands for another machine. In a process of its own, and with the lowest priority, it cannot
    # slow the quiet one down.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), os.nice, [_LOWEST_PRIORITY]) as pool:
        for burden in burdens:
            yield await _run_trial(population, burden, pool)


async def _run_trial(population: Population, burden: Burden, pool: ProcessPoolExecutor) -> Trial:
    daemon = population.daemon
    quiet = QuietTenant(population.quiet, QUIET_AGENT, "server0")
    operators = Operators(population.admin)
    before = await asyncio.to_thread(daemon.metrics)
    _forget_peak_memory(daemon.process.pid)

    async with asyncio.TaskGroup() as group:
        bystanders = [group.create_task(quiet.run()), group.create_task(operators.run())]
        await asyncio.sleep(1)
        failure = await asyncio.get_running_loop().run_in_executor(pool, _burden_the_daemon, burden, population.unruly)
        # Clearing up after a tenant could hold the loop too.
        await _until_processes_stop_ending(population)
        for bystander in bystanders:
            bystander.cancel()

    assert quiet.call_count, quiet.errors
    after = await asyncio.to_thread(daemon.metrics)
    return Trial(
        burden=burden,
        failure=failure,
        errors=quiet.errors + operators.errors,
        slowest_call_sec=quiet.calls.longest_sec,
        slowest_start_sec=quiet.starts.longest_sec,
        hold_sec=_longest_hold("boxd_loop_hold_seconds", before, after),
        cpu_hold_sec=_longest_hold("boxd_loop_hold_cpu_seconds", before, after),
        peak_memory_mb=_peak_memory_mb(daemon.process.pid),
    )


async def _until_processes_stop_ending(population: Population) -> None:
    earlier_count = math.inf
    while (count := (await asyncio.to_thread(population.daemon.metrics))["boxd_processes"]) < earlier_count:
        earlier_count = count
        await asyncio.sleep(_SETTLING_SEC)


def _burden_the_daemon(burden: Burden, tenant: UnrulyTenant) -> str | None:
    """Run a burden under a cap on its time, and return why it failed, if it did."""
    misbehaviour.allow_many_descriptors()
    try:
        asyncio.run(asyncio.wait_for(burden(tenant), _TIME_CAP_SEC))
    except BaseException as error:  # This includes pytest's own failures.
        return repr(error)
    return None


def _longest_hold(histogram: str, before: dict[str, float], after: dict[str, float]) -> float:
    """Return the lowest bucket of a histogram that has all the holds between two readings of the metrics."""
    prefix = f"{histogram}_bucket "
    buckets = [name for name in after if name.startswith(prefix)]
    new_holds = {float(name.removeprefix(prefix)): after[name] - before[name] for name in buckets}
    total = max(new_holds.values())
    assert total, "The daemon has not measured its loop."
    return min(seconds for seconds, count in new_holds.items() if count == total)


def _forget_peak_memory(pid: int) -> None:
    Path(f"/proc/{pid}/clear_refs").write_text("5")


def _peak_memory_mb(pid: int) -> float:
    peak = re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    return int(peak[1]) / 1024
