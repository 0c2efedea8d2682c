"""Measures what the sessions and their processes are using of the CPU and of memory."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from boxd.backends import Session, Usage
from boxd.supervisor.process import ServerProcess
from boxd.supervisor.process_table import ProcessTable
from boxd.supervisor.sessions import Sessions, Slot

# A backend gives the CPU time used so far, so the present use is the difference between two readings this far apart.
_SAMPLE_SEC = 0.25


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
    """Measure every open session and each process in it, all at the same time."""
    for slot in list(sessions.slots):
        sessions.close_if_lost(slot)
        await asyncio.sleep(0)
    measurements = [_measure_session(slot, slot.session, processes) for slot in sessions.slots if slot.session]
    return await asyncio.gather(*measurements)


async def _measure_session(slot: Slot, session: Session, processes: ProcessTable) -> SessionLoad:
    inside = [process for process in processes if process.prepared and process.prepared.session_id == slot.id]
    measuring_processes = asyncio.gather(*(_measure_process(process) for process in inside))
    load, process_loads = await asyncio.gather(_measure(session.usage), measuring_processes)
    return SessionLoad(slot, load, process_loads)


async def _measure_process(process: ServerProcess) -> ProcessLoad:
    return ProcessLoad(process, await _measure(process.usage))


async def _measure(read_usage: Callable[[], Awaitable[Usage | None]]) -> Load | None:
    before = await read_usage()
    began_at = time.monotonic()
    await asyncio.sleep(_SAMPLE_SEC)
    after = await read_usage()
    if before is None or after is None:
        return None

    cpu_seconds = max(after.cpu_seconds - before.cpu_seconds, 0)
    busy_share = cpu_seconds / (time.monotonic() - began_at)
    return Load(100 * busy_share, after.memory_bytes)
