"""Fair shares of processes and sessions, and an agent's own limit on processes."""

import asyncio

import pytest

from boxd import clock
from boxd.registry.changes import TokenEnded
from tests.support.harness import RefusedError

pytestmark = pytest.mark.anyio

LIMIT = 8


@pytest.fixture(params=["max_processes", "max_sessions"])
async def limit(rig, request):
    await rig.reload(limits={request.param: LIMIT})
    await rig.save("own", box={"session": "private"})
    await rig.save("shared", sharing="shared", box={"session": "private"})
    return request.param


async def add_agents(rig, *names, **limits):
    for name in names:
        await rig.services.agents.save(name, {"mode": "auto", "limits": limits})


async def keep_busy(client, seconds=1000):
    call = asyncio.create_task(client.call("sleep", seconds=seconds))
    call.add_done_callback(lambda _: call.cancelled() or call.exception())
    await asyncio.sleep(0.01)
    return call


async def take_all(rig, agent, *, busy):
    """Open clients until one is refused. Gives the clients, and the refusal."""
    clients = []
    while True:
        try:
            clients.append(await rig.open("own", agent))
        except RefusedError as error:
            return clients, error
        assert len(clients) <= LIMIT
        if busy:
            await keep_busy(clients[-1])


def still_open(clients):
    return [client for client in clients if not client.relaying.done()]


@pytest.mark.parametrize("busy", [False, True])
async def test_hogs_get_what_is_free_and_only_they_are_refused(rig, limit, busy):
    await add_agents(rig, "early", "hog", "second", "late")
    early = await rig.open("own", "early")
    await asyncio.sleep(600)
    hogs, refusal = await take_all(rig, "hog", busy=busy)
    assert (refusal.code, refusal.message.endswith("the agent 'hog' has 7.")) == ("capacity", True)
    assert limit in refusal.hint

    seconds, _ = await take_all(rig, "second", busy=busy)
    late = await rig.open("shared", "late")
    await asyncio.sleep(1)
    assert (len(still_open(hogs)), len(still_open(seconds))) == (3, 3)
    # A hog that tries again takes neither the idle client's process nor the idle shared one.
    before = await late.call()
    assert (await take_all(rig, "hog", busy=busy))[0] == []
    assert await late.call() == before
    assert await early.call()
    assert len(rig.backend.running) == LIMIT


async def test_a_hogs_idle_client_gives_way_before_its_running_calls_and_is_told_why(rig, limit):
    await add_agents(rig, "hog", "quiet")
    clients, _ = await take_all(rig, "hog", busy=False)
    idle = clients.pop(3)
    calls = [await keep_busy(client, 5) for client in clients]
    await rig.open("own", "quiet")
    reason = await idle.ending()
    assert (reason.code, "quiet" in reason.message + reason.hint) == ("capacity", False)
    assert all(await asyncio.gather(*calls))


async def test_with_more_tenants_than_places_the_longest_idle_gives_way_and_no_call_does(rig, limit):
    names = [f"t{number}" for number in range(LIMIT + 2)]
    await add_agents(rig, *names)
    clients = []
    for name in names[:LIMIT]:
        clients.append(await rig.open("own", name))
        await asyncio.sleep(1)
    await clients[0].call()
    clients.append(await rig.open("own", names[LIMIT]))
    await clients.pop(1).ending()

    calls = [await keep_busy(client, 100) for client in clients]
    with pytest.raises(RefusedError, match=limit):
        await rig.open("own", names[-1])
    assert all(await asyncio.gather(*calls))


async def test_a_burst_of_tenants_takes_turns_at_the_sessions(rig):
    await rig.reload(limits={"max_sessions": 2})
    await rig.save("shared", sharing="shared")
    names = [f"t{number}" for number in range(12)]
    await add_agents(rig, *names)

    async def call(agent):
        return await rig.connect("shared", agent).call("sleep", seconds=1)

    assert len({result["process"] for result in await asyncio.gather(*map(call, names))}) == len(names)
    assert len(rig.backend.open_sessions) == 2


async def test_a_client_that_connects_and_leaves_in_a_loop_stays_within_the_limit(rig, limit):
    await rig.save("stubborn", "--stubborn", box={"session": "private"})
    for _ in range(5 * LIMIT):
        client = rig.connect("stubborn")
        await asyncio.sleep(0.01)
        await client.leave()
        assert len(rig.backend.running) <= LIMIT
    assert await rig.open("own")


async def test_a_burst_of_slow_starts_does_not_delay_another_tenants(rig, monkeypatch):
    await rig.save("own", box={"session": "private"})
    await add_agents(rig, "hog", "quiet")
    engine = asyncio.Semaphore(16)
    open_session = rig.backend.open

    async def open_slowly(*arguments):
        async with engine:
            await asyncio.sleep(0.5)
        return await open_session(*arguments)

    monkeypatch.setattr(rig.backend, "open", open_slowly)
    for _ in range(48):
        rig.connect("own", "hog")
    await asyncio.sleep(0.1)
    began = clock.now()
    await rig.open("own", "quiet")
    assert clock.now() - began == pytest.approx(0.5)


async def test_an_agents_own_limit_on_processes_applies_live_and_its_idle_ones_give_way(rig):
    await rig.save("own")
    await rig.save("shared", sharing="shared")
    await add_agents(rig, "bot", "other", max_processes=2)
    await rig.open("shared", "other")
    await rig.open("shared", "bot")
    clients, refusal = await take_all(rig, "bot", busy=False)
    assert refusal.message.endswith("no more processes. It has 2, and its limits.max_processes is 2.")
    assert "`boxd agent set bot --max-processes N`" in refusal.hint
    assert len(rig.backend.running) == 3

    await add_agents(rig, "bot", max_processes=3)
    more, _ = await take_all(rig, "bot", busy=False)
    assert len(still_open(clients + more)) == 3


async def test_clients_that_leave_together_have_their_processes_stopped_in_turns_unless_that_is_urgent(rig):
    await rig.save("stubborn", "--stubborn")
    clients = [await rig.open("stubborn") for _ in range(40)]
    for client in clients:
        await client.leave()
    await asyncio.sleep(0.5)
    assert 0 < sum(process.stdin.is_closed() for process in rig.backend.running) <= 12

    restarting = asyncio.create_task(rig.restart("stubborn"))
    await asyncio.sleep(0.1)
    assert [process.stdin.is_closed() for process in rig.backend.running] == [True] * 40
    await restarting


async def test_the_processes_of_a_token_that_has_ended_do_not_wait_for_their_turn_to_stop(rig):
    await rig.save("stubborn", "--stubborn")
    await rig.open("stubborn", token="another")
    (spared,) = rig.backend.running
    clients = [await rig.open("stubborn", token="ended") for _ in range(40)]

    await rig.publish(TokenEnded("ended"))
    for client in clients:
        await client.leave()
    await asyncio.sleep(0.1)
    assert [process for process in rig.backend.running if not process.stdin.is_closed()] == [spared]


async def test_an_edit_does_not_wait_for_processes_that_only_await_their_turn_to_stop(rig):
    await rig.save("stubborn", "--stubborn")
    for client in [await rig.open("stubborn") for _ in range(40)]:
        await client.leave()

    await rig.save("stubborn", "--stubborn", tool_timeout_sec=5)
    assert len(rig.backend.running) == 40


async def test_a_newcomer_takes_the_first_place_that_comes_free(rig):
    await rig.reload(limits={"max_processes": 2})
    await rig.save("stubborn", "--stubborn")
    await rig.save("own")
    await add_agents(rig, "hog", "quiet")
    await rig.open("stubborn", "hog")
    (slow_to_end,) = rig.backend.running
    await asyncio.sleep(10)
    leaving = await rig.open("own", "hog")

    opening = asyncio.create_task(rig.open("own", "quiet"))
    await asyncio.sleep(0.1)
    assert (slow_to_end.stdin.is_closed(), opening.done()) == (True, False)
    await leaving.leave()
    await opening
    assert slow_to_end.is_running


async def test_a_hog_gives_way_before_the_idle_shared_process_of_a_tenant_at_work(rig, limit):
    await add_agents(rig, "hog", "quiet")
    quiet = await rig.open("shared", "quiet")
    before = await quiet.call()
    hogs, _ = await take_all(rig, "hog", busy=False)

    await rig.open("own", "quiet")
    await asyncio.sleep(1)
    assert await quiet.call() == before
    assert len(still_open(hogs)) == len(hogs) - 1
