import asyncio

import pytest

from boxd import clock
from tests.support.harness import RefusedError

pytestmark = pytest.mark.anyio


async def seconds_to_fail(rig, name, agent=None):
    began = clock.now()
    with pytest.raises(RefusedError) as error:
        await rig.open(name, agent)
    assert error.value.code == "process_exited"
    took = clock.now() - began
    await asyncio.sleep(0.01)
    return round(took)


async def test_a_crash_at_the_start_is_reported_with_what_the_server_printed(rig):
    await rig.save("a", "--crash")
    with pytest.raises(RefusedError) as error:
        await rig.open("a")
    assert (error.value.code, error.value.phase, error.value.log) == ("process_exited", "start", "it crashed")


async def test_a_crash_fails_every_open_call_and_spares_the_neighbour(rig):
    await rig.save("a")
    client = await rig.open("a")
    neighbour = await rig.open("a")
    errors = await asyncio.gather(
        client.call("sleep", seconds=9), client.call("exit", status=3), return_exceptions=True
    )
    assert [(error.code, error.phase) for error in errors] == [("process_exited", "run")] * 2
    assert "status 3" in errors[0].message
    assert (await neighbour.call())["process"] == 1


async def test_a_shared_process_is_replaced_for_clients_that_stay_connected(rig):
    await rig.save("a", sharing="shared")
    client = await rig.open("a")
    with pytest.raises(RefusedError):
        await client.call("exit", status=3)
    assert (await client.call())["process"] == 1


async def test_starts_of_a_server_that_keeps_failing_wait_ever_longer_up_to_a_bound(rig):
    await rig.save("a", "--crash")
    assert [await seconds_to_fail(rig, "a") for _ in range(11)] == [0, 0, 0, 0, 1, 2, 4, 8, 16, 30, 30]


async def test_processes_that_fail_together_count_once(rig):
    rig.backend.opening_sec = 0.1
    await rig.save("a", "--crash")
    await asyncio.gather(*(seconds_to_fail(rig, "a") for _ in range(10)))
    assert await seconds_to_fail(rig, "a") == 0


@pytest.mark.parametrize("relief", ["none", "restart", "edit", "time", "another agent"])
async def test_what_ends_the_back_off(rig, relief):
    await rig.save("a", "--crash")
    await rig.save_agent("bot", a={})
    for _ in range(6):
        await seconds_to_fail(rig, "a")
    if relief == "restart":
        await rig.restart("a")
    elif relief == "edit":
        await rig.save("a", "--crash", "--again")
    elif relief == "time":
        await asyncio.sleep(70)
        await seconds_to_fail(rig, "a")
    waited = await seconds_to_fail(rig, "a", "bot" if relief == "another agent" else None)
    assert waited == (4 if relief == "none" else 0)


async def test_a_client_is_told_why_the_backend_lost_its_session(rig):
    await rig.save("a")
    client = await rig.open("a")
    rig.backend.sessions[-1].lose("Its machine was drained.")
    assert (await client.ending()).message == "The server's session went away. Its machine was drained."


async def test_a_session_that_goes_away_is_not_held_against_the_server(rig):
    await rig.save("a")
    began = clock.now()
    for _ in range(8):
        client = await rig.open("a")
        rig.backend.sessions[-1].lose()
        assert (await client.ending()).code == "process_exited"
        await asyncio.sleep(0.01)
    assert clock.now() - began < 1
