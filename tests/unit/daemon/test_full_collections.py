import asyncio
import gc
import sys
import weakref

import pytest

from boxd.daemon.full_collections import collect_when_quiet
from boxd.tasks import in_background
from tests.support.virtual_time import VirtualTimeLoop

pytestmark = [pytest.mark.anyio, pytest.mark.skipif(sys.version_info >= (3, 14), reason="its collector differs")]


@pytest.fixture
def anyio_backend():
    return "asyncio", {"loop_factory": VirtualTimeLoop}


class Cycle:
    def __init__(self):
        self.itself = self


async def test_old_garbage_is_collected_at_a_quiet_moment_and_not_before():
    thresholds = gc.get_threshold()
    async with in_background(collect_when_quiet()):
        await asyncio.sleep(0)
        cycle = Cycle()
        garbage = weakref.ref(cycle)
        gc.collect(1)
        del cycle
        burst = [[] for _ in range(400_000)]
        assert garbage() is not None
        del burst
        await asyncio.sleep(10)
        assert garbage() is None
    assert gc.get_threshold() == thresholds
