import asyncio

import pytest

from boxd.errors import TOOL_DISABLED
from boxd.protocol.versions import LISTEN, SUBSCRIPTION_KEY
from tests.unit.edits.peers import error_of

pytestmark = pytest.mark.anyio


async def test_a_call_and_its_process_outlast_the_edit(rig, connect, edit, sharing):
    await rig.save("a", "--one-thread", sharing=sharing)
    client = await connect()
    call = client.call(seconds=100)
    await asyncio.sleep(1)
    await edit(tool_timeout_sec=1, idle_timeout_sec=900, box={"startup_timeout_sec": 5})
    await edit(disabled_tools=["other"], trusted=True)
    assert (await call)["result"]["process"] == 0
    assert await client.process() == 0


@pytest.mark.parametrize("trusted", [False, True])
async def test_only_the_clients_whose_tools_change_are_told(rig, connect, edit, sharing, trusted):
    await rig.save("a", sharing=sharing, trusted=trusted)
    await rig.save_agent("narrow", a={"enabled_tools": ["work"]})
    wide = await connect()
    narrow = await connect("narrow")
    assert await wide.tools() == ["work", "other", "freeze"]
    assert await narrow.tools() == ["work"]

    await edit(disabled_tools=["unknown"], tool_timeout_sec=7)
    assert not wide.changes
    await edit(disabled_tools=["other"])
    assert len(wide.changes) == 1
    assert await wide.tools() == ["work", "freeze"]
    assert error_of(await wide.call("other")) == TOOL_DISABLED

    await edit(disabled_tools=None)
    assert len(wide.changes) == 2
    assert "result" in await wide.call("other")
    assert not narrow.changes


async def test_a_binding_narrows_the_tools_of_its_agent_alone(rig, connect, sharing):
    await rig.save("a", sharing=sharing, disabled_tools=["freeze"])
    await rig.save_agent("one", a={})
    await rig.save_agent("two", a={})
    one = await connect("one")
    two = await connect("two")
    call = one.call(seconds=10)
    await asyncio.sleep(1)

    binding = {"enabled_tools": ["work", "other", "freeze"], "disabled_tools": ["other"]}
    await rig.services.agents.save("one", {"servers": {"a": binding}, "limits": {"max_processes": 5}})
    assert (await call)["result"]["process"] == 0
    assert await one.tools() == ["work"]
    for tool in ("other", "freeze"):
        assert error_of(await one.call(tool)) == TOOL_DISABLED
    assert await two.tools() == ["work", "other"]
    assert (len(one.changes), len(two.changes)) == (1, 0)


@pytest.mark.parametrize("server", [(), ("--modern",)])
async def test_a_modern_client_is_told_on_its_subscription_only(rig, connect, edit, sharing, server):
    await rig.save("a", *server, sharing=sharing)
    listening = await connect(is_modern=True)
    other = await connect(is_modern=True)
    listening.request(LISTEN, notifications={"toolsListChanged": True})
    await listening.tools()
    await other.tools()
    await edit(disabled_tools=["other"])
    assert [change["params"]["_meta"] for change in listening.changes] == [{SUBSCRIPTION_KEY: 1}]
    assert not other.changes


async def test_a_client_of_a_stopped_shared_process_is_told_too(rig, connect, edit):
    await rig.save("a", sharing="shared")
    client = await connect()
    await asyncio.sleep(1000)
    await edit(disabled_tools=["other"])
    assert len(client.changes) == 1
    assert not rig.backend.running


async def test_trust_releases_a_held_tool_and_its_end_holds_the_next(rig, connect, edit, sharing):
    await rig.save("a", sharing=sharing)
    client = await connect()
    await client.tools()
    tools = rig.backend.running[0].tools
    tools.append({"name": "second"})
    assert "second" not in await client.tools()

    await edit(trusted=True)
    assert len(client.changes) == 1
    assert "second" in await client.tools()
    assert "result" in await client.call("second")

    await edit(trusted=False)
    assert "second" in await client.tools()
    tools.append({"name": "third"})
    assert "third" not in await client.tools()
    assert error_of(await client.call("third"))["code"] == "tool_held"
    assert len(rig.backend.processes) == 1


async def test_pins_that_begin_while_a_process_runs_hold_for_the_next_process(rig, connect, edit):
    await rig.save("a", trusted=True)
    first = await connect()
    await edit(trusted=False)
    await first.tools()
    second = await connect()
    rig.backend.running[1].tools.append({"name": "second"})
    assert await second.tools() == ["work", "other", "freeze"]


async def test_warm_processes_stay_and_get_the_new_switches(rig, connect, edit):
    await rig.save("a", warm=3)
    await asyncio.sleep(2)
    await edit(warm=1, disabled_tools=["other"])
    await asyncio.sleep(2)
    assert [process.number for process in rig.backend.running] == [0]
    client = await connect()
    assert await client.tools() == ["work", "freeze"]

    await edit(warm=2)
    await asyncio.sleep(2)
    assert await client.process() == 0
    assert len(rig.backend.running) == 3


async def test_a_shorter_idle_timeout_holds_for_the_process_that_runs(rig, connect, edit):
    await rig.save("a", sharing="shared")
    await connect()
    await edit(idle_timeout_sec=5)
    await asyncio.sleep(6)
    assert not rig.backend.running


async def test_the_pins_of_a_long_list_are_saved_while_its_process_still_runs(rig, connect):
    await rig.save("a")
    client = await connect()
    rig.backend.running[0].tools[:] = [{"name": str(number)} for number in range(2500)]
    assert len(await client.tools()) == 2500
    await asyncio.sleep(1)
    assert len(rig.store.catalog.pins("a")) == 2500
