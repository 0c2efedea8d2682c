import asyncio

import pytest

from boxd.catalog.catalog import Selection
from boxd.catalog.server_request import Audience
from boxd.errors import NotFoundError
from boxd.registry.agents import Caller

pytestmark = pytest.mark.anyio


async def call(rig, tool="work", **arguments):
    """The number of the process that has run the tool."""
    name = f"mcp__a__{tool}"
    called = await rig.services.calls.call_tool(
        Selection(Caller()), name, lambda _: {"arguments": arguments}, Audience()
    )
    return called.reply["result"]["process"]


async def test_a_call_finishes_through_a_switch_and_a_new_spec(rig, edit):
    await rig.save("a")
    running = asyncio.create_task(call(rig, seconds=100))
    await asyncio.sleep(1)
    await edit(disabled_tools=["other"], tool_timeout_sec=200)
    assert await call(rig) == 0
    with pytest.raises(NotFoundError):
        await call(rig, "other")

    await edit(args=["--new"])
    assert await call(rig) == 1
    assert await running == 0


async def test_a_call_outlasts_an_edit_at_any_step_of_its_way(rig):
    await rig.save("a")
    for steps in range(0, 60, 2):
        running = asyncio.create_task(call(rig))
        for _ in range(steps):
            await asyncio.sleep(0)
        await rig.save("a", f"--new-{steps}")
        await running


async def test_a_switch_does_not_have_a_stopped_server_started_for_its_list(rig, edit):
    await rig.save("a")
    await call(rig)
    await asyncio.sleep(1000)
    await edit(disabled_tools=["other"])
    with pytest.raises(NotFoundError):
        await call(rig, "other")
    assert len(rig.backend.processes) == 1
