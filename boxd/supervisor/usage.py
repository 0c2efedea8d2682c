"""The sessions and their processes, with what they are using now."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import asdict
from typing import Any

from boxd.backends import Session, Usage
from boxd.supervisor.process import ServerProcess
from boxd.supervisor.runtime import Runtime
from boxd.supervisor.sessions import Slot

_SAMPLE_SEC = 0.25


async def list_sessions(runtime: Runtime) -> list[dict[str, Any]]:
    runtime.preparer.sessions.close_lost()
    opened = [(slot, slot.session) for slot in runtime.preparer.sessions.slots if slot.session]
    return await asyncio.gather(*(_session(slot, session, runtime.processes) for slot, session in opened))


async def _session(slot: Slot, session: Session, processes: list[ServerProcess]) -> dict[str, Any]:
    inside = [process for process in processes if process.prepared and process.prepared.session_id == slot.id]
    own, *theirs = await asyncio.gather(_measure(session.usage), *(_measure(process.usage) for process in inside))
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
        **own,
        "processes": [
            {
                "id": process.id,
                "server": process.journal.server,
                "state": "warm" if process.is_warm and process.state == "starting" else process.state,
                "created_at": process.created_at,
            }
            | usage
            for process, usage in zip(inside, theirs, strict=True)
        ],
    }


async def _measure(usage: Callable[[], Awaitable[Usage | None]]) -> dict[str, Any]:
    before, began = await usage(), time.monotonic()
    await asyncio.sleep(_SAMPLE_SEC)
    after = await usage()
    if not (before and after):
        return {"cpu_percent": None, "memory_bytes": None}
    busy = max(after.cpu_seconds - before.cpu_seconds, 0) / (time.monotonic() - began)
    return {"cpu_percent": round(100 * busy, 1), "memory_bytes": after.memory_bytes}
