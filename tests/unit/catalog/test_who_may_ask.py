"""Which legacy processes are told that they may ask the user questions."""

import asyncio
import json

import httpx2
import pytest
from starlette.requests import Request

from boxd.api.streamable.single_request import SingleRequest
from boxd.catalog.server_request import Answerer, Audience
from boxd.protocol.versions import ENVELOPE, MODERN
from boxd.registry.agents import Caller
from tests.support import fake_server
from tests.unit.catalog.asking import call, everything_of, tool_names

pytestmark = pytest.mark.anyio


@pytest.fixture(autouse=True)
def told(monkeypatch):
    """Whether each process was told so, by its number. Only those that were have the tool `ask`."""
    answer = fake_server._answer
    usual = fake_server.TOOLS
    by_number = {}

    async def answer_by_capability(process, request, status):
        if request["method"] == "initialize":
            by_number[process.number] = "elicitation" in request["params"]["capabilities"]
        tools = [*usual, {"name": "ask"}] if by_number.get(process.number) else usual
        monkeypatch.setattr(fake_server, "TOOLS", tools)
        await answer(process, request, status)

    monkeypatch.setattr(fake_server, "_answer", answer_by_capability)
    return by_number


async def call_with_a_user(rig, name):
    audience = Audience(answerer=Answerer("conversation", {}, is_modern=True, ask=None))
    answer = await rig.services.calls.call_tool(everything_of(), name, lambda _: {}, audience)
    return answer.reply["result"]


async def call_in_the_catalog(rig):
    return await call(rig, "mcp__a__echo")


async def post_to_the_servers_endpoint(rig):
    async def app(scope, receive, send):
        request = Request(scope, receive)
        body = await request.body()
        await SingleRequest(rig.services.connector, rig.listings, "a", Caller(), request, body)(scope, receive, send)

    headers = {"MCP-Protocol-Version": MODERN, "Mcp-Method": "tools/call", "Mcp-Name": "echo"}
    message = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "echo", "_meta": ENVELOPE}}
    async with httpx2.AsyncClient(transport=httpx2.ASGITransport(app), headers=headers) as http:
        return (await http.post("http://boxd/", json=message)).json()["result"]


@pytest.mark.parametrize("route", [call_in_the_catalog, post_to_the_servers_endpoint])
async def test_a_call_that_nobody_could_answer_for_does_not_go_to_the_process_that_was_being_listed(rig, told, route):
    await rig.save("a", env={"START_SEC": "1"})
    listing = asyncio.create_task(tool_names(rig))
    await asyncio.sleep(0.5)
    result = await route(rig)
    await listing
    assert told[result["process"]] is False
    assert list(told.values()) == [True, False]


async def test_a_caller_that_can_answer_gets_a_process_that_may_ask_and_running_calls_finish(rig, told):
    await rig.save("a")
    await tool_names(rig)
    sleeping = asyncio.create_task(call(rig, "mcp__a__sleep", seconds=20))
    await asyncio.sleep(10)

    asking = await call_with_a_user(rig, "mcp__a__ask")
    assert told[asking["process"]] is True
    assert told[(await sleeping)["process"]] is False
    assert (await call(rig, "mcp__a__echo"))["process"] == asking["process"]


async def test_one_agents_call_takes_no_tool_from_the_list_that_agents_share(rig):
    await rig.save("a", box={"persist": False})
    await rig.save_agent("one", a={})
    await rig.save_agent("other", a={})
    assert "mcp__a__ask" in await tool_names(rig, "other")

    await call(rig, "mcp__a__echo", "one")
    assert "mcp__a__ask" not in await tool_names(rig, "one")
    assert "mcp__a__ask" in await tool_names(rig, "other")


async def test_a_server_that_knows_both_versions_is_spoken_to_in_the_older_if_its_spec_says_so(rig, told, monkeypatch):
    answer = fake_server._answer

    async def answer_both_versions(process, request, status):
        if request["method"] != "server/discover":
            await answer(process, request, status)
            return
        result = {"supportedVersions": [MODERN], "capabilities": {"tools": {}}}
        process.write_line(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}))

    monkeypatch.setattr(fake_server, "_answer", answer_both_versions)
    await rig.save("a")
    assert (await call_with_a_user(rig, "mcp__a__echo"))["process"] not in told

    await rig.save("a", legacy_protocol=True)
    assert told[(await call_with_a_user(rig, "mcp__a__ask"))["process"]] is True


async def test_a_client_that_stays_keeps_the_process_that_it_joins_and_the_next_one_may_ask(rig, told):
    await rig.save("a", sharing="shared", idle_timeout_sec=60)
    first = (await call(rig, "mcp__a__echo"))["process"]
    client = await rig.open("a")
    assert (await client.call())["process"] == (await call(rig, "mcp__a__echo"))["process"] == first
    assert told[first] is False

    await asyncio.sleep(100)
    assert told[(await client.call())["process"]] is True
