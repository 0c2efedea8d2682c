import asyncio

import pytest

from boxd import clock
from boxd.supervisor.request import StartRequest
from tests.support.harness import RefusedError

pytestmark = pytest.mark.anyio


async def test_each_client_gets_its_own_process_which_ends_when_it_leaves(rig):
    await rig.save("a")
    first = await rig.open("a")
    second = await rig.open("a")
    assert (await first.call())["process"] != (await second.call())["process"]
    await first.leave()
    await asyncio.sleep(1)
    assert [process.number for process in rig.backend.running] == [(await second.call())["process"]]


async def test_starts_that_come_together_share_the_session_that_is_being_opened(rig):
    rig.backend.opening_sec = 5
    await rig.save("a")
    await rig.save("b")
    await asyncio.gather(rig.open("a"), rig.open("b"), rig.open("a"))
    assert len(rig.backend.sessions) == 1


async def test_an_idle_session_is_reused_until_session_idle_sec_and_then_closed(rig):
    await rig.save("a")
    await (await rig.open("a")).leave()
    await asyncio.sleep(290)
    await (await rig.open("a")).leave()
    await asyncio.sleep(290)
    assert len(rig.backend.sessions) == len(rig.backend.open_sessions) == 1
    await asyncio.sleep(20)
    assert not rig.backend.open_sessions


async def test_the_startup_timeout_covers_the_session_and_the_first_answer_together(rig):
    rig.backend.opening_sec = 20
    await rig.save("a", "--silent", box={"startup_timeout_sec": 30})
    began = clock.now()
    with pytest.raises(RefusedError) as error:
        await rig.open("a")
    assert (error.value.code, error.value.phase) == ("startup_timeout", "start")
    assert clock.now() - began == pytest.approx(30, abs=0.1)
    assert not rig.backend.running


async def test_a_session_that_takes_too_long_is_named_as_the_phase(rig):
    rig.backend.opening_sec = 60
    await rig.save("a", box={"startup_timeout_sec": 30})
    with pytest.raises(RefusedError) as error:
        await rig.open("a")
    assert (error.value.code, error.value.phase) == ("startup_timeout", "session")


async def test_a_client_that_has_asked_nothing_does_not_use_up_the_startup_time(rig):
    await rig.save("a", box={"startup_timeout_sec": 30})
    client = rig.connect("a")
    await asyncio.sleep(3600)
    assert (await client.request("initialize"))["serverInfo"] == {"name": "fake"}


async def test_a_slow_call_after_the_first_answer_is_no_startup_timeout(rig):
    await rig.save("a", box={"startup_timeout_sec": 30})
    client = await rig.open("a")
    assert (await client.call("sleep", seconds=3600))["process"] == 0


async def test_a_client_that_leaves_during_the_start_leaves_no_process(rig):
    rig.backend.opening_sec = 5
    await rig.save("a")
    client = rig.connect("a")
    await asyncio.sleep(1)
    await client.leave()
    await asyncio.sleep(10)
    assert not rig.backend.processes


async def test_a_shared_session_that_goes_just_as_it_is_chosen_is_replaced(rig):
    await rig.save("a")
    rig.backend.loses_the_next_session = True
    await rig.open("a")
    assert [session.is_lost for session in rig.backend.sessions] == [True, False]


async def test_a_server_that_stays_after_its_input_ends_is_killed_after_a_grace(rig):
    await rig.save("a", "--stubborn")
    await (await rig.open("a")).leave()
    await asyncio.sleep(1)
    assert rig.backend.running
    await asyncio.sleep(2)
    assert not rig.backend.running


async def test_a_shared_process_serves_all_and_stops_after_its_idle_timeout(rig):
    await rig.save("a", sharing="shared", idle_timeout_sec=100)
    first = await rig.open("a")
    second = await rig.open("a")
    await first.call("sleep", seconds=500)
    await asyncio.sleep(99)
    assert len(rig.backend.processes) == len(rig.backend.running) == 1
    await asyncio.sleep(2)
    assert not rig.backend.running
    assert (await second.call())["process"] == 1


async def test_a_process_that_is_given_up_before_its_task_has_run_starts_nothing(rig):
    await rig.save("a")
    lease = rig.services.supervisor.start(StartRequest(rig.services.servers.require_enabled("a")))
    lease.release()
    assert (await lease.process.ended()).code == "stopped"
    assert not rig.backend.sessions
    assert not list(rig.services.processes)


@pytest.mark.parametrize(("deaf_sec", "is_stopped"), [(29, False), (31, True)])
async def test_a_server_that_stops_reading_its_input_is_stopped(rig, deaf_sec, is_stopped):
    await rig.reload(limits={"client_timeout_sec": 30})
    await rig.save("a", box={"startup_timeout_sec": 5})
    client = await rig.open("a")
    (process,) = rig.backend.running
    process.stdin.has_backlog = lambda: True
    process.stdin.drain = lambda: asyncio.sleep(deaf_sec)
    await client.call()
    await asyncio.sleep(60)
    assert process.is_running != is_stopped
    if is_stopped:
        assert "stopped reading" in (await client.ending()).message
