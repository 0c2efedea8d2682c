"""The sessions and their processes, with what they are using now."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import asdict
from typing import Any

from boxd.backends import Session, Usage
from boxd.supervisor.process import ServerProcess
from boxd.supervisor.process_table import ProcessTable
from boxd.supervisor.sessions import Sessions, Slot

# The use of the CPU is the difference between two readings that are this far apart.
_SAMPLE_SEC = 0.25


async def list_sessions(sessions: Sessions, processes: ProcessTable) -> list[dict[str, Any]]:
    """Every open session, as the API gives it."""
    sessions.close_lost()
    descriptions = [_describe_session(slot, slot.session, processes) for slot in sessions.slots if slot.session]
    return await asyncio.gather(*descriptions)


async def _describe_session(slot: Slot, session: Session, processes: ProcessTable) -> dict[str, Any]:
    inside = [process for process in processes if process.prepared and process.prepared.session_id == slot.id]
    usage, *described = await asyncio.gather(_measure(session.usage), *map(_describe_process, inside))
    return {
        "id": slot.id,
        "image": slot.image.name,
        "network": slot.plan.network_setting,
        "private": slot.plan.private,
        "session_group": slot.plan.group,
        "agent": slot.plan.agent,
        "shell": slot.plan.kept_for and slot.plan.kept_for.partition("/")[0],
        "limits": asdict(slot.plan.limits),
        "created_at": slot.created_at,
        **usage,
        "processes": described,
    }


async def _describe_process(process: ServerProcess) -> dict[str, Any]:
    usage = await _measure(process.usage)
    return {
        "id": process.id,
        "server": process.server.label,
        "state": "warm" if process.is_warm and process.state == "starting" else process.state,
        "created_at": process.created_at,
        **usage,
    }


async def _measure(read_usage: Callable[[], Awaitable[Usage | None]]) -> dict[str, Any]:
    before = await read_usage()
    began_at = time.monotonic()
    await asyncio.sleep(_SAMPLE_SEC)
    after = await read_usage()
    if before is None or after is None:
        return {"cpu_percent": None, "memory_bytes": None}

    cpu_seconds = max(after.cpu_seconds - before.cpu_seconds, 0)
    busy_share = cpu_seconds / (time.monotonic() - began_at)
    return {"cpu_percent": round(100 * busy_share, 1), "memory_bytes": after.memory_bytes}
