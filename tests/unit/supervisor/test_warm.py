import asyncio
import itertools

import pytest

from boxd import clock
from tests.support.harness import RefusedError

pytestmark = pytest.mark.anyio


async def test_a_warm_process_is_handed_out_once_and_replaced(rig):
    await rig.save("a", warm=2)
    await asyncio.sleep(2)
    assert [process.received for process in rig.backend.running] == [[], []]
    clients = [await rig.open("a") for _ in range(2)]
    assert [(await client.call())["process"] for client in clients] == [0, 1]
    await asyncio.sleep(2)
    assert len(rig.backend.running) == 4


async def test_an_agent_never_gets_a_warm_process(rig):
    await rig.save("a", warm=1)
    await rig.save_agent("bot", a={})
    await asyncio.sleep(2)
    assert (await (await rig.open("a", "bot")).call())["process"] == 1


async def test_a_warm_process_has_the_whole_startup_time_once_it_is_taken(rig):
    rig.backend.opening_sec = 20
    await rig.save("a", "--silent", warm=1, box={"startup_timeout_sec": 30})
    await asyncio.sleep(100)
    began = clock.now()
    with pytest.raises(RefusedError) as error:
        await rig.open("a")
    assert error.value.code == "startup_timeout"
    assert clock.now() - began == pytest.approx(30, abs=0.1)


@pytest.mark.parametrize("change", ["edit", "secret"])
async def test_a_warm_process_is_replaced_when_what_it_was_started_from_changes(rig, change):
    await rig.set_secret("key", "old")
    await rig.save("a", warm=1, env={"KEY": "${secret:key}"})
    await asyncio.sleep(2)
    if change == "edit":
        await rig.save("a", warm=1, env={"KEY": "new"})
    else:
        await rig.set_secret("key", "new")
    await asyncio.sleep(2)
    assert [process.env["KEY"] for process in rig.backend.running] == ["new"]


async def test_a_warm_process_that_has_died_is_not_handed_out(rig):
    await rig.save("a", warm=1)
    await asyncio.sleep(2)
    rig.backend.processes[0].kill()
    assert (await (await rig.open("a")).call())["process"] == 1


async def test_a_warm_server_that_keeps_dying_is_started_ever_less_often(rig):
    await rig.save("a", "--crash", warm=1)
    await asyncio.sleep(1500)
    starts = [process.started_at for process in rig.backend.processes]
    pauses = [int(later - earlier) for earlier, later in itertools.pairwise(starts)]
    assert pauses[:12] == [0, 0, 2, 4, 8, 16, 32, 64, 128, 256, 300, 300]


@pytest.mark.parametrize("edit", [{"warm": 0}, {"warm": 1, "enabled": False}])
async def test_none_is_kept_once_none_is_wanted(rig, edit):
    await rig.save("a", warm=1)
    await asyncio.sleep(2)
    await rig.save("a", **edit)
    await asyncio.sleep(60)
    assert len(rig.backend.processes) == 1
    assert not rig.backend.running
