import asyncio

import pytest

from boxd import clock
from tests.unit.catalog.asking import error_codes, offers, tool_names

pytestmark = pytest.mark.anyio


async def save_many(rig, count, *args, **spec):
    names = [f"s{number:02}" for number in range(count)]
    for name in names:
        await rig.save(name, *args, **spec)
    return names


async def test_an_agent_does_not_wait_behind_anothers_first_listing_even_for_a_server_that_both_have(rig):
    names = await save_many(rig, 20, env={"START_SEC": "2"})
    await rig.save_agent("large", **{name: {} for name in names})
    await rig.save_agent("small", **{names[-1]: {}})
    large = asyncio.create_task(offers(rig, "large"))
    await asyncio.sleep(0.5)

    began = clock.now()
    assert await tool_names(rig, "small")
    assert clock.now() - began == pytest.approx(2)
    await large
    assert len(rig.backend.processes) == len(names)


async def test_servers_that_are_slow_to_start_and_to_stop_are_all_listed_within_the_limits(rig):
    await rig.reload(limits={"max_sessions": 4, "max_processes": 4})
    await save_many(rig, 10, "--stubborn", env={"START_SEC": "20"}, box={"session": "private"})
    assert set((await error_codes(rig, wait=3600)).values()) == {None}


async def test_a_listing_stays_within_its_agents_own_limit(rig):
    names = await save_many(rig, 4, env={"START_SEC": "1"})
    bindings = {name: {"env": {"KEY": "own"}} for name in names}
    await rig.services.agents.save("bot", {"servers": bindings, "limits": {"max_processes": 1}})
    assert [offer.error for offer in (await offers(rig, "bot")).values()] == [None] * 4
