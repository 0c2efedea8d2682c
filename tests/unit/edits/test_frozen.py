import asyncio

import pytest

from boxd import clock
from boxd.catalog.server_request import Audience
from boxd.errors import BoxdError, ToolTimeoutError
from boxd.registry.agents import Caller
from tests.unit.edits.peers import error_of

pytestmark = pytest.mark.anyio


def give_up(client):
    client.write(method="notifications/cancelled", params={"requestId": client.last_id})


@pytest.mark.parametrize("server", [(), ("--modern",), ("--fragile",)])
async def test_a_frozen_server_is_reported_and_replaced(rig, connect, server):
    await rig.save("a", *server, sharing="shared", tool_timeout_sec=30)
    client = await connect()
    frozen = await client.process()
    began = clock.now()
    waiting = client.call("freeze")
    client.call()
    give_up(client)
    assert error_of(await waiting)["code"] == "server_frozen"
    assert clock.now() - began == pytest.approx(40, abs=1)

    assert rig.services.supervisor.last_failure("a").code == "server_frozen"
    assert await client.process() > frozen


async def test_a_server_is_replaced_though_its_catalog_calls_keep_timing_out(rig):
    await rig.save("a", tool_timeout_sec=3)
    with pytest.raises(ToolTimeoutError):
        await rig.services.calls.ask("a", Caller(), "tools/call", {"name": "freeze"}, Audience())
    outcomes = []
    while "ok" not in outcomes and len(outcomes) < 10:
        try:
            await rig.services.calls.ask("a", Caller(), "tools/call", {"name": "work"}, Audience())
            outcomes.append("ok")
        except BoxdError as error:
            outcomes.append(error.code)
    assert outcomes[-3:] == ["tool_timeout", "server_frozen", "ok"]


async def test_a_call_that_nobody_gives_up_gets_five_timeouts(rig, connect):
    await rig.save("a", "--one-thread", sharing="shared", tool_timeout_sec=30)
    client = await connect()
    assert "result" in await client.call(seconds=150)
    assert error_of(await client.call("freeze"))["code"] == "server_frozen"


async def test_one_thread_is_not_frozen_while_a_call_is_within_its_timeout(rig, connect):
    await rig.save("a", "--one-thread", sharing="shared", tool_timeout_sec=100, disabled_tools=["other"])
    client = await connect()
    # The server never hears of this call, so its silence seems to have begun long before the next.
    await client.call("other")
    await asyncio.sleep(99)
    call = client.call(seconds=99)
    client.call()
    give_up(client)
    assert (await call)["result"]["process"] == 0


@pytest.mark.parametrize("server", [(), ("--fragile",), ("--one-thread",)])
async def test_a_server_that_lives_keeps_a_call_far_past_its_timeout(rig, connect, server):
    await rig.save("a", *server, sharing="shared", tool_timeout_sec=10)
    client = await connect()
    every = 9 if "--one-thread" in server else None
    assert "result" in await client.call(seconds=1000, every=every)


async def test_an_idle_server_is_sent_nothing(rig, connect):
    await rig.save("a", sharing="shared", tool_timeout_sec=10, idle_timeout_sec=5000)
    client = await connect()
    await client.request("resources/subscribe", uri="file:///x")
    await client.call()
    received = list(rig.backend.running[0].received)
    await asyncio.sleep(4000)
    assert rig.backend.running[0].received == received


async def test_one_thread_is_not_frozen_while_it_waits_for_a_user(rig, connect):
    await rig.save("a", "--one-thread", sharing="shared", tool_timeout_sec=10)
    client = await connect(greets=False)
    await client.request("initialize", protocolVersion="2025-11-25", capabilities={"elicitation": {}})
    call = client.call(ask=True, seconds=9)
    await asyncio.sleep(1000)
    (question,) = client.unasked
    client.write(id=question["id"], result={"action": "accept"})
    assert "result" in await call


async def test_a_cancellation_that_came_too_late_does_not_count_against_a_later_call(rig, connect):
    await rig.save("a", "--one-thread", sharing="shared", tool_timeout_sec=30)
    client = await connect()
    process = await client.process()
    give_up(client)
    await asyncio.sleep(100)
    assert (await client.call(seconds=100))["result"]["process"] == process
