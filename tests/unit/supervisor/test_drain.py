import asyncio

import pytest

from boxd import clock
from boxd.supervisor.process import GRACE_SEC
from tests.support.harness import RefusedError

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("sharing", ["per_client", "shared"])
async def test_a_drain_finishes_the_running_call_and_takes_no_other(rig, sharing):
    await rig.save("a", sharing=sharing)
    client = await rig.open("a")
    began = clock.now()
    calling = asyncio.create_task(client.call("sleep", seconds=20))
    await asyncio.sleep(1)
    draining = asyncio.create_task(rig.drain())
    await asyncio.sleep(1)
    for attempt in (client.call, lambda: rig.open("a")):
        with pytest.raises(RefusedError) as error:
            await attempt()
        assert error.value.code == "stopped"
    await draining
    assert clock.now() - began == pytest.approx(20, abs=0.1)
    assert (await calling)["process"] == 0


async def test_a_drain_does_not_wait_for_idle_warm_or_unprepared_processes(rig):
    await rig.save("warm", warm=1)
    await rig.save("a")
    await rig.save("slow", box={"session": "private"})
    idle = await rig.open("a")
    await asyncio.sleep(2)
    rig.backend.opening_sec = 60
    unprepared = rig.connect("slow")
    await asyncio.sleep(1)
    began = clock.now()
    await rig.drain()
    assert clock.now() - began < 0.1
    assert [(await client.ending()).code for client in (idle, unprepared)] == ["stopped", "stopped"]
    await asyncio.sleep(10)
    assert not rig.backend.running


@pytest.mark.parametrize("sharing", ["per_client", "shared"])
async def test_a_drain_does_not_wait_for_a_server_to_answer_its_handshake(rig, sharing):
    await rig.save("silent", "600", command="sleep", sharing=sharing)
    opening = asyncio.create_task(rig.open("silent"))
    await asyncio.sleep(10)
    began = clock.now()
    await rig.drain()
    # This program does not exit at the end of its input, so stopping it takes the grace time.
    assert clock.now() - began == pytest.approx(GRACE_SEC, abs=0.1)
    with pytest.raises(RefusedError) as error:
        await opening
    assert error.value.code == "stopped"
