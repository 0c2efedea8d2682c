"""Keeps Python's garbage collections short, however many objects the daemon has.

A collection holds the event loop while it visits objects, and it passes over the frozen ones. So the survivors are
frozen whenever they have become too many. A frozen object is still freed with its last reference. Only a cycle among
frozen objects stays, until all are thawed for a whole collection. That takes long, so it waits for a quiet moment.
"""

import asyncio
import gc
import sys
import time

# With these, Python collects all that is not frozen as early as after 8,000 new objects.
_THRESHOLDS = (700, 10, 0)
_OLDEST_GENERATION = 2
# The survivors of a collection that has taken longer than this are frozen.
_SHORT_SEC = 0.005

_LOOK_SEC = 10
# The loop is quiet if it has had the CPU for less than this between two looks.
_QUIET_CPU_SEC = 0.01
# A block of memory has about 100 bytes. With fewer new ones than this, a whole collection could free too little.
_FEW_NEW_BLOCKS = 100_000
# Clients that fill every default limit need fewer than this. Past it, a whole collection waits no longer.
_MAX_NEW_BLOCKS = 3_000_000


async def collect_when_quiet() -> None:
    """Take charge of the garbage collector until this is cancelled."""
    loop = asyncio.get_running_loop()
    has_frozen = asyncio.Event()
    began_at = 0.0

    def freeze_if_slow(phase: str, info: dict[str, int]) -> None:
        """Python calls this before and after each collection, in whichever thread makes it."""
        nonlocal began_at
        if info["generation"] != _OLDEST_GENERATION:
            return
        if phase == "start":
            began_at = time.thread_time()
        elif time.thread_time() - began_at > _SHORT_SEC:
            gc.freeze()
            loop.call_soon_threadsafe(has_frozen.set)

    usual_thresholds = gc.get_threshold()
    gc.set_threshold(*_THRESHOLDS)
    gc.callbacks.append(freeze_if_slow)
    try:
        await _collect_whole_when_due(has_frozen)
    finally:
        gc.callbacks.remove(freeze_if_slow)
        gc.set_threshold(*usual_thresholds)


async def _collect_whole_when_due(has_frozen: asyncio.Event) -> None:
    blocks = _freeze_all()
    while True:
        await has_frozen.wait()
        has_frozen.clear()
        if await _becomes_due(blocks):
            gc.unfreeze()
            gc.collect()
            blocks = _freeze_all()


def _freeze_all() -> int:
    """Freeze every object, and return how many blocks of memory are in use."""
    gc.freeze()
    # Python waits for a quarter as many new objects as survived the last collection, so that must be an empty one.
    gc.collect()
    return sys.getallocatedblocks()


async def _becomes_due(blocks: int) -> bool:
    """Wait until a whole collection is due. Return False as soon as memory is back near `blocks` without one."""
    is_quiet = False
    while (new_blocks := sys.getallocatedblocks() - blocks) > _FEW_NEW_BLOCKS:
        if is_quiet or new_blocks > _MAX_NEW_BLOCKS:
            return True
        cpu_sec = time.thread_time()
        await asyncio.sleep(_LOOK_SEC)
        is_quiet = time.thread_time() - cpu_sec < _QUIET_CPU_SEC
    return False
