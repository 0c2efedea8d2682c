import asyncio
import json
from types import SimpleNamespace

import pytest

from boxd.catalog.kinds import KINDS
from boxd.registry.changes import PinsChanged
from tests.unit.catalog.asking import call, error_codes, offers, tool_names

pytestmark = pytest.mark.anyio


async def test_one_start_gets_every_list_for_all_who_ask_and_they_are_kept_while_it_is_stopped(rig):
    await rig.save("a")
    await asyncio.gather(offers(rig), offers(rig))
    await asyncio.sleep(3600)
    assert not rig.backend.running

    for kind in KINDS:
        await offers(rig, kind=kind)
    assert "mcp__a__echo" in await tool_names(rig)
    assert len(rig.backend.processes) == 1


async def test_a_running_process_is_asked_again_once_its_list_is_old(rig, set_tools):
    set_tools(echo="")
    await rig.save("a", trusted=True, idle_timeout_sec=1000)
    await call(rig, "mcp__a__echo")
    set_tools(echo="", new="")

    await asyncio.sleep(299)
    assert await tool_names(rig) == ["mcp__a__echo"]
    await asyncio.sleep(2)
    assert await tool_names(rig) == ["mcp__a__echo", "mcp__a__new"]
    assert len(rig.backend.processes) == 1


async def test_a_change_notification_drops_the_list_at_once(rig, set_tools):
    set_tools(echo="")
    await rig.save("a", trusted=True)
    await call(rig, "mcp__a__echo")

    set_tools(new="")
    rig.backend.running[0].write_line(json.dumps({"jsonrpc": "2.0", "method": "notifications/tools/list_changed"}))
    await asyncio.sleep(0.1)
    assert await tool_names(rig) == ["mcp__a__new"]


async def test_an_edit_drops_the_lists_of_that_server_alone(rig, set_tools):
    set_tools(old="")
    await rig.save("a")
    await rig.save("b")
    await offers(rig)

    set_tools(new="")
    await rig.save("a", env={"EDITED": "1"})
    assert await tool_names(rig) == ["mcp__a__new", "mcp__b__old"]


async def test_only_an_agent_with_keys_of_its_own_has_lists_of_its_own(rig, set_tools):
    set_tools(common="")
    await rig.save("a", trusted=True)
    await rig.save_agent("plain", a={})
    await rig.save_agent("keyed", a={"env": {"KEY": "own"}})
    await offers(rig)

    set_tools(private="")
    assert await tool_names(rig, "keyed") == ["mcp__a__private"]
    assert await tool_names(rig, "plain") == ["mcp__a__common"]
    assert await tool_names(rig) == ["mcp__a__common"]
    assert len(rig.backend.processes) == 2


async def test_a_failure_is_reported_for_ten_seconds_before_the_next_try(rig):
    await rig.save("a", "--crash")
    assert await error_codes(rig) == {"a": "process_exited"}
    starts = len(rig.backend.processes)

    await asyncio.sleep(9)
    assert await error_codes(rig) == {"a": "process_exited"}
    assert len(rig.backend.processes) == starts
    await asyncio.sleep(2)
    await offers(rig)
    assert len(rig.backend.processes) > starts


async def test_whoever_waits_for_a_list_hears_of_an_edit(rig):
    await rig.save("a", env={"START_SEC": "20"})
    waiting = asyncio.create_task(error_codes(rig))
    await asyncio.sleep(1)
    await rig.save("a")
    assert await waiting == {"a": "stopped"}


async def test_a_list_too_long_to_compare_is_dropped_by_a_tool_of_its_own_agent_alone(rig, set_tools):
    set_tools(**{f"tool{number}": "" for number in range(501)})
    await rig.save("a", trusted=True)
    for agent in ("one", "other"):
        await rig.save_agent(agent, a={"env": {"KEY": agent}})
        await offers(rig, agent)
    await asyncio.sleep(1)

    set_tools(new="")
    await rig.publish(PinsChanged("a", (SimpleNamespace(text='{"name":"new"}', agent="one"),)))
    assert await tool_names(rig, "one") == ["mcp__a__new"]
    assert len(await tool_names(rig, "other")) == 501
