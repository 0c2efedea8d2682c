import asyncio
import gc
import itertools
import sys
import time
import weakref

import pytest

from boxd.daemon import full_collections
from boxd.daemon.full_collections import collect_when_quiet
from boxd.tasks import in_background
from tests.support.virtual_time import VirtualTimeLoop

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.skipif((3, 14) <= sys.version_info < (3, 14, 5), reason="its collector works in steps of its own"),
]


@pytest.fixture
def anyio_backend():
    return "asyncio", {"loop_factory": VirtualTimeLoop}


@pytest.fixture
async def cpu(monkeypatch):
    """The daemon's collector, under a CPU clock that passes `step` seconds between any two readings."""

    class Cpu:
        step = 1
        used = 0

    def thread_time():
        Cpu.used += Cpu.step
        return Cpu.used

    monkeypatch.setattr(time, "thread_time", thread_time)
    thresholds = gc.get_threshold()
    async with in_background(collect_when_quiet()):
        await asyncio.sleep(0)
        yield Cpu
    gc.freeze()
    assert gc.get_threshold() == thresholds


class Cycle:
    def __init__(self):
        self.itself = self


def grow():
    return list(map(list, itertools.repeat((), 150_000)))


def frozen_garbage():
    cycle = Cycle()
    gc.collect()
    return weakref.ref(cycle)


async def test_survivors_are_frozen_in_steps_so_that_no_collection_has_many_to_visit(cpu):
    kept = [[] for _ in range(150_000)]
    assert len(gc.get_objects()) < len(kept) / 10


async def test_while_collections_are_short_nothing_is_frozen_and_old_garbage_goes(cpu):
    cpu.step = 0
    garbage = frozen_garbage()
    kept = [[] for _ in range(50_000)]
    assert garbage() is None
    assert len(gc.get_objects()) > len(kept)


async def test_frozen_garbage_waits_for_a_quiet_moment_however_long_that_takes(cpu):
    garbage = frozen_garbage()
    _kept = grow()
    await asyncio.sleep(1000)
    assert garbage() is not None
    cpu.step = 0
    await asyncio.sleep(30)
    assert garbage() is None


async def test_frozen_garbage_goes_without_a_quiet_moment_once_memory_has_grown_much(cpu, monkeypatch):
    monkeypatch.setattr(full_collections, "_MAX_NEW_BLOCKS", 120_000)
    garbage = frozen_garbage()
    _kept = grow()
    await asyncio.sleep(1)
    assert garbage() is None
    _more = [[] for _ in range(30_000)]
    assert len(gc.get_objects()) < 15_000
