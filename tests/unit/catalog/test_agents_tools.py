import json

import pytest

from boxd.catalog import entry_texts
from boxd.catalog.rendering import render
from boxd.errors import NotFoundError
from boxd.registry.agents import Caller
from boxd.store.catalog import KeptList
from tests.support import fake_server
from tests.support.formats import schema_for
from tests.unit.catalog.asking import call, offers, tool_names

pytestmark = pytest.mark.anyio


async def listed(rig, agent=None, format_name="mcp"):
    pieces = render(rig.services.catalog.texts, await offers(rig, agent), (), format_name)
    return json.loads(b"".join([piece async for piece in pieces]))


async def test_a_binding_narrows_the_list_and_the_calls_of_its_agent_alone(rig):
    await rig.save("a", disabled_tools=["exit"])
    await rig.save_agent("narrow", a={"enabled_tools": ["sleep", "exit"]})
    await rig.save_agent("wide", a={})
    assert list((await listed(rig, "wide"))["origins"]) == ["mcp__a__echo", "mcp__a__sleep"]
    assert [tool["name"] for tool in (await listed(rig, "narrow"))["tools"]] == ["mcp__a__sleep"]

    with pytest.raises(NotFoundError):
        await call(rig, "mcp__a__echo", "narrow")
    assert len(rig.backend.processes) == 1
    await call(rig, "mcp__a__echo", "wide")


async def test_the_written_texts_stay_within_their_bound_and_the_reply_is_whole(rig, monkeypatch):
    await rig.save("a")
    await rig.save("b")
    whole = await listed(rig, format_name="gemini")

    monkeypatch.setattr(entry_texts, "_MAX_KEPT_BYTES", 500)
    await listed(rig)
    assert await listed(rig, format_name="gemini") == whole
    assert sum(len(text) for each in rig.services.catalog.texts._kept.values() for text in each.by_name.values()) < 500


@pytest.mark.parametrize("text", ['[{"name":"echo"', '[{"nbme":"echo"}]', "{}"])
async def test_a_damaged_list_is_read_again(rig, text):
    await rig.save("a")
    rig.store.catalog.put_listing("a", None, "tools", KeptList(text, None))
    assert "mcp__a__sleep" in await tool_names(rig)


async def test_a_tool_with_too_many_values_is_left_out_and_a_large_one_is_not(rig, monkeypatch):
    tools = [
        {"name": name, "inputSchema": {"examples": [[]] * count}} for name, count in (("huge", 31_000), ("big", 5000))
    ]
    monkeypatch.setattr(fake_server, "TOOLS", tools)
    await rig.save("a")
    assert list((await listed(rig, format_name="openai"))["origins"]) == ["mcp__a__big"]


def test_references_to_parts_inside_each_other_do_not_multiply_a_schema():
    nested = {"description": "x" * 100_000}
    for _ in range(25):
        nested = {"not": nested}
    references = {f"p{depth}": {"$ref": "#/components" + "/not" * depth} for depth in range(25)}
    schema = {"components": nested, "properties": references, "allOf": [{}]}
    assert len(json.dumps(schema_for("openai", schema))) < 1_000_000


async def test_an_admin_is_warned_of_switches_that_match_no_tool(rig):
    await rig.save("a", disabled_tools=["mcp__a__exit", "slep"])
    await rig.save_agent("chat", a={"enabled_tools": ["echo", "mcp__a__sleep"], "disabled_tools": ["exit"]})
    found = await offers(rig, "chat")

    notices = await rig.services.catalog.mistaken_switches(Caller(agent="chat"), found)
    assert [notice.message.partition(", but")[0] for notice in notices] == [
        "a: its disabled_tools names 'slep'",
        "a: the agent's enabled_tools names 'mcp__a__sleep'",
    ]
    assert await rig.services.catalog.mistaken_switches(Caller(admin=False, agent="chat"), found) == []
