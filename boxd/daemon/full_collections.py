"""Moves Python's full garbage collections to moments at which nobody waits for the daemon.

A full collection holds the event loop while it visits every object, which takes long with a thousand connections.
Python makes one whenever the objects have grown by a quarter, so a burst of clients would cause several.
"""

import asyncio
import gc
import sys
import time

from boxd.tasks import is_done_within

_NEVER = 2**30
_LOOK_SEC = 2
# The loop is quiet if it has had the CPU for less than this between two looks.
_QUIET_CPU_SEC = 0.01
# A daemon that is never quiet collects after this long, or once it has this many more blocks, which is about 100 MB.
_LONGEST_WAIT_SEC = 600
_MAX_NEW_BLOCKS = 1_000_000


async def collect_when_quiet() -> None:
    """Take over the full collections until this is cancelled. Young objects are collected as usual."""
    loop = asyncio.get_running_loop()
    objects_have_aged = asyncio.Event()

    def note_collection(phase: str, info: dict[str, int]) -> None:
        if phase == "stop" and info["generation"] == 1 and not objects_have_aged.is_set():
            loop.call_soon_threadsafe(objects_have_aged.set)

    thresholds = gc.get_threshold()
    gc.set_threshold(thresholds[0], thresholds[1], _NEVER)
    gc.callbacks.append(note_collection)
    try:
        while True:
            blocks = sys.getallocatedblocks()
            await objects_have_aged.wait()
            await is_done_within(_LONGEST_WAIT_SEC, _until_quiet_or_grown(blocks))
            gc.collect()
            objects_have_aged.clear()
    finally:
        gc.callbacks.remove(note_collection)
        gc.set_threshold(*thresholds)


async def _until_quiet_or_grown(blocks: int) -> None:
    while sys.getallocatedblocks() < blocks + _MAX_NEW_BLOCKS:
        cpu_sec = time.thread_time()
        await asyncio.sleep(_LOOK_SEC)
        if time.thread_time() - cpu_sec < _QUIET_CPU_SEC:
            return
