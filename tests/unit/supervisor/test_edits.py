import asyncio

import pytest

from tests.support.harness import RefusedError

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("sharing", ["per_client", "shared"])
async def test_a_changed_key_stops_that_server_alone_before_it_returns(rig, sharing):
    await rig.save("a", sharing=sharing, env={"NEW": "0"})
    await rig.save("b", sharing=sharing)
    edited = await rig.open("a")
    await rig.open("b")
    await rig.save("a", sharing=sharing, env={"NEW": "1"})
    assert [process.number for process in rig.backend.running] == [1]
    assert (await edited.ending()).code == "stopped"
    assert (await (await rig.open("a")).call())["env"]["NEW"] == "1"


async def test_saving_the_same_spec_stops_nothing(rig):
    await rig.save("a")
    client = await rig.open("a")
    await rig.save("a")
    assert (await client.call())["process"] == 0


async def test_an_edit_also_stops_a_process_that_is_still_being_prepared(rig):
    rig.backend.opening_sec = 10
    await rig.save("a", env={"KEY": "old"})
    client = rig.connect("a")
    await asyncio.sleep(1)
    await rig.save("a", env={"KEY": "new"})
    assert (await client.ending()).code == "stopped"
    await asyncio.sleep(20)
    assert not rig.backend.processes


async def test_a_removed_server_is_stopped_and_cannot_be_started(rig):
    await rig.save("a")
    await rig.open("a")
    await rig.remove("a")
    assert not rig.backend.running
    with pytest.raises(RefusedError) as error:
        await rig.open("a")
    assert error.value.code == "not_found"


async def test_a_restart_keeps_the_clients_of_a_shared_process_connected(rig):
    await rig.save("a", sharing="shared")
    client = await rig.open("a")
    assert await rig.restart("a") == 1
    assert (await client.call())["process"] == 1


async def test_an_agents_edit_stops_only_its_processes_whose_binding_changed(rig):
    await rig.save("a")
    await rig.save("b")
    await rig.save_agent("bot", a={"env": {"KEY": "old"}}, b={})
    await rig.save_agent("other", a={})
    for name, agent in [("a", "bot"), ("b", "bot"), ("a", "other"), ("a", None)]:
        await rig.open(name, agent)
    await rig.save_agent("bot", a={"env": {"KEY": "new"}}, b={})
    assert [process.number for process in rig.backend.running] == [1, 2, 3]
    assert (await (await rig.open("a", "bot")).call())["env"]["KEY"] == "new"


async def test_a_changed_secret_stops_only_the_processes_that_have_it(rig):
    await rig.set_secret("key", "old")
    await rig.save("a", env={"KEY": "${secret:key}"})
    await rig.save("b")
    await rig.open("a")
    await rig.open("b")
    assert await rig.set_secret("key", "old") == 0
    assert await rig.set_secret("key", "new") == 1
    assert [process.number for process in rig.backend.running] == [1]


@pytest.mark.parametrize(("memory_mb", "stays"), [(256, False), (1024, True)])
async def test_a_new_policy_stops_a_process_only_if_it_gives_less(rig, memory_mb, stays):
    await rig.reload(profiles={"default": {"defaults": {"memory_mb": 512}}})
    await rig.save("a")
    await rig.open("a")
    await rig.reload(profiles={"default": {"defaults": {"memory_mb": memory_mb}}})
    await asyncio.sleep(5)
    assert bool(rig.backend.running) == stays


@pytest.mark.parametrize("sharing", ["per_client", "shared"])
async def test_the_client_of_a_removed_agent_is_told_that_it_was_removed(rig, sharing):
    await rig.save("a", sharing=sharing)
    await rig.save_agent("bot", a={})
    client = await rig.open("a", "bot")
    await rig.services.agents.remove("bot")
    assert (await client.ending()).message == "The agent bot was removed."
