"""Measures what the sessions and their processes are using of the CPU and of memory."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from boxd.backends import Session, Usage
from boxd.supervisor.process import ServerProcess
from boxd.supervisor.process_table import ProcessTable
from boxd.supervisor.sessions import Sessions, Slot

# A backend gives the CPU time used so far, so the present use is the difference between two readings this far apart.
_SAMPLE_SEC = 0.25
# Each reading needs a thread, and dozens of busy threads would keep the event loop from running.
_READINGS_AT_ONCE = 2

_ReadUsage = Callable[[], Awaitable[Usage | None]]


@dataclass(frozen=True)
class Load:
    """What a session or a process is using now."""

    # 100 is one whole core.
    cpu_percent: float
    memory_bytes: int


@dataclass(frozen=True)
class ProcessLoad:
    """A process and its load, which is None if the backend could not measure it."""

    process: ServerProcess
    load: Load | None


@dataclass(frozen=True)
class SessionLoad:
    """A session and its load, which is None if the backend could not measure it, and the processes in it."""

    slot: Slot
    load: Load | None
    processes: list[ProcessLoad]


async def measure_sessions(sessions: Sessions, processes: ProcessTable) -> list[SessionLoad]:
    """Measure every open session and each process in it, over about the same time."""
    for slot in list(sessions.slots):
        sessions.close_if_lost(slot)
        await asyncio.sleep(0)
    by_session: defaultdict[str | None, list[ServerProcess]] = defaultdict(list)
    for process in processes:
        if process.prepared:
            by_session[process.prepared.session_id].append(process)

    meter = _LoadMeter()
    slots = [(slot, slot.session) for slot in sessions.slots if slot.session]
    return await asyncio.gather(*(meter.measure_session(slot, session, by_session[slot.id]) for slot, session in slots))


class _LoadMeter:
    """Takes the readings for one list of sessions."""

    def __init__(self) -> None:
        self._reading = asyncio.Semaphore(_READINGS_AT_ONCE)

    async def measure_session(self, slot: Slot, session: Session, inside: list[ServerProcess]) -> SessionLoad:
        readers = [session.usage, *(process.usage for process in inside)]
        load, *loads = await asyncio.gather(*map(self._measure, readers))
        return SessionLoad(slot, load, list(map(ProcessLoad, inside, loads)))

    async def _measure(self, read_usage: _ReadUsage) -> Load | None:
        before = await self._read(read_usage)
        began_at = time.monotonic()
        await asyncio.sleep(_SAMPLE_SEC)
        after = await self._read(read_usage)
        if before is None or after is None:
            return None

        cpu_seconds = max(after.cpu_seconds - before.cpu_seconds, 0)
        busy_share = cpu_seconds / (time.monotonic() - began_at)
        return Load(100 * busy_share, after.memory_bytes)

    async def _read(self, read_usage: _ReadUsage) -> Usage | None:
        async with self._reading:
            return await read_usage()
