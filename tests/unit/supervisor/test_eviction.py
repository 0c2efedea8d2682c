import asyncio

import pytest

from tests.support.harness import RefusedError

pytestmark = pytest.mark.anyio

PRIVATE = {"session": "private"}


def running(rig):
    return [process.argv[-1] for process in rig.backend.running]


@pytest.fixture(params=["max_processes", "max_sessions"])
async def room_for_two(rig, request):
    await rig.reload(limits={request.param: 2})


@pytest.mark.usefixtures("room_for_two")
async def test_processes_in_use_never_give_way(rig):
    await rig.save("a", box=PRIVATE)
    first = await rig.open("a")
    await rig.open("a")
    with pytest.raises(RefusedError) as error:
        await rig.open("a")
    assert error.value.code == "capacity"
    await first.leave()
    await rig.open("a")


@pytest.mark.usefixtures("room_for_two")
async def test_the_shared_process_that_was_used_longest_ago_gives_way(rig):
    for name in "abc":
        await rig.save(name, name, sharing="shared", box=PRIVATE)
    first = await rig.open("a")
    await rig.open("b")
    await asyncio.sleep(1)
    await first.call()
    await rig.open("c")
    assert running(rig) == ["a", "c"]


@pytest.mark.usefixtures("room_for_two")
async def test_a_shared_process_with_an_open_call_does_not_give_way(rig):
    for name in "abc":
        await rig.save(name, name, sharing="shared", box=PRIVATE)
    calling = asyncio.create_task((await rig.open("a")).call("sleep", seconds=60))
    await asyncio.sleep(1)
    await rig.open("b")
    await rig.open("c")
    assert running(rig) == ["a", "c"]
    assert (await calling)["process"] == 0


@pytest.mark.usefixtures("room_for_two")
async def test_a_warm_process_gives_way_before_one_that_has_state_and_displaces_none(rig):
    await rig.save("used", "used", sharing="shared", box=PRIVATE)
    await rig.open("used")
    await rig.save("warm", "warm", warm=1, box=PRIVATE)
    await rig.save("new", "new", box=PRIVATE)
    await asyncio.sleep(1)
    assert running(rig) == ["used", "warm"]
    client = await rig.open("new")
    await asyncio.sleep(60)
    assert running(rig) == ["used", "new"]
    await client.leave()
    await asyncio.sleep(10)
    assert running(rig) == ["used", "warm"]
