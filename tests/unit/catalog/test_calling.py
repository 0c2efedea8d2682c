import asyncio

import pytest

from boxd.errors import NotFoundError, ToolTimeoutError
from tests.unit.catalog.asking import call, offers

pytestmark = pytest.mark.anyio


async def test_a_tool_that_was_never_listed_is_listed_and_run_by_one_process(rig):
    await rig.save("a")
    assert (await call(rig, "mcp__a__echo"))["process"] == 0
    assert len(rig.backend.processes) == 1


async def test_a_refusal_by_the_kept_list_starts_nothing(rig):
    await rig.save("a", disabled_tools=["echo"])
    await offers(rig)
    await asyncio.sleep(10)
    with pytest.raises(NotFoundError):
        await call(rig, "mcp__a__echo")
    assert len(rig.backend.processes) == 1


async def test_the_time_limit_begins_once_the_process_runs(rig):
    await rig.save("a", tool_timeout_sec=5, env={"START_SEC": "20"})
    assert (await call(rig, "mcp__a__sleep", seconds=4))["process"] == 0
    with pytest.raises(ToolTimeoutError) as error:
        await call(rig, "mcp__a__sleep", seconds=6)
    assert "`boxd edit a --tool-timeout 10`" in error.value.hint
