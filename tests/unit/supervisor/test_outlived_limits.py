import asyncio

import pytest

from boxd.backends import LimitsHit
from boxd.errors import ToolTimeoutError
from tests.support.harness import RefusedError
from tests.unit.catalog.asking import call

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("has_hit_it", [True, False])
async def test_a_start_that_times_out_names_a_limit_only_if_it_was_hit(rig, has_hit_it):
    await rig.save("a", "--silent", box={"pids_limit": 40})
    opening = asyncio.create_task(rig.open("a"))
    await asyncio.sleep(5)
    rig.backend.processes[0].limits_hit_so_far = LimitsHit(pids=has_hit_it)
    with pytest.raises(RefusedError) as error:
        await opening
    assert error.value.code == "startup_timeout"
    assert ("pids_limit (40)" in error.value.message) == has_hit_it


async def test_a_call_that_times_out_names_the_limit_and_how_to_raise_it(rig):
    await rig.save("a", tool_timeout_sec=5, box={"memory_mb": 100})
    calling = asyncio.create_task(call(rig, "mcp__a__sleep", seconds=9))
    await asyncio.sleep(2)
    rig.backend.processes[0].limits_hit_so_far = LimitsHit(memory=True)
    with pytest.raises(ToolTimeoutError) as error:
        await calling
    assert "memory_mb (100 MB)" in error.value.message
    assert "memory_mb" in error.value.hint


async def test_starts_that_meet_in_a_session_with_limits_for_one_each_get_their_own(rig):
    rig.backend.opening_sec = 0.1
    rig.backend.divides_sessions = False
    await rig.save("a")
    await asyncio.gather(*(rig.open("a") for _ in range(5)))
    assert len({process.session for process in rig.backend.running}) == 5
