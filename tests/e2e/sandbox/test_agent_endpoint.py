"""What reaches an agent's endpoint of its servers' instructions, questions and tools, with the SDK's own client."""

import asyncio
import contextlib
import json

import anyio
import httpx2
import pytest
from mcp import Client, MCPError, types
from mcp.client.streamable_http import streamable_http_client

from boxd.protocol.versions import CAPABILITIES_KEY, ENVELOPE, MODERN
from tests.support.harness import PATIENCE_SEC, PROBE, RefusedError, bubblewrap_only, eventually
from tests.support.stage import over_tcp, said
from tests.support.tenants.clients import Login

pytestmark = [bubblewrap_only, pytest.mark.anyio, pytest.mark.backend_independent]

MODES = ["legacy", MODERN]
ADA = {"action": "accept", "content": {"name": "Ada"}}


@pytest.fixture(scope="module")
def token(module_daemon):
    return module_daemon.request("POST", "/v1/tokens", {"name": "platform", "scope": "use"})["token"]


@pytest.fixture
def add(daemon):
    """Adds a server, and an agent of the same name that has only that server."""

    def added(era, **binding):
        project = daemon.project({"server.py": PROBE.with_name("inquiring.py").read_text()})
        name = daemon.add({"command": "python3", "args": ["server.py", era], "box": {"host_path": str(project)}})
        daemon.request("PUT", f"/v1/agents/{name}", {"servers": {name: binding}})
        return name

    return added


@pytest.fixture
def connect(daemon, token):
    @contextlib.asynccontextmanager
    async def connected(agent, mode, asked=None):
        """With a list as `asked`, the client answers questions, and adds each to the list."""

        async def answer(context, params):
            asked.append(params.message)
            return types.ElicitResult(**ADA)

        async with over_tcp(daemon, token, httpx2.AsyncClient) as http:
            transport = streamable_http_client(f"http://{daemon.tcp}/v1/agents/{agent}/mcp", http_client=http)
            options = {} if asked is None else {"elicitation_callback": answer}
            async with Client(transport, mode="auto" if mode == MODERN else mode, **options) as client:
                assert (client.protocol_version == MODERN) == (mode == MODERN)
                yield client

    return connected


def named(server, tool):
    return f"mcp__{server.replace('-', '_')}__{tool}"


async def value(client, server, tool, **arguments):
    return json.loads((await client.call_tool(named(server, tool), arguments)).content[0].text)


async def call_as_a_modern_client(daemon, token, agent, params):
    """Post one request, as a client that can answer questions."""
    meta = ENVELOPE | {CAPABILITIES_KEY: {"elicitation": {}}}
    body = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params | {"_meta": meta}}
    headers = {"Mcp-Protocol-Version": MODERN, "Mcp-Method": "tools/call", "Mcp-Name": params["name"]}
    async with Login(daemon.tcp, token).http() as http:
        return (await http.ask("POST", f"/v1/agents/{agent}/mcp", body, headers)).json()["result"]


def answers_to(asking):
    return {"requestState": asking["requestState"], "inputResponses": dict.fromkeys(asking["inputRequests"], ADA)}


@pytest.mark.parametrize("era", ["legacy", "modern"])
async def test_a_client_of_either_era_gets_instructions_questions_and_only_its_agents_tools(daemon, add, connect, era):
    add(era)
    name = add(era, enabled_tools=["ask", "hold"], disabled_tools=["hold"])
    for mode in MODES:
        asked = []
        async with connect(name, mode, asked) as client:
            assert f'server="{name}"' in client.instructions
            assert client.instructions.count(f"Ask the {era} way.") == 1
            assert [tool.name for tool in (await client.list_tools()).tools] == [named(name, "ask")]
            assert await value(client, name, "ask", question="Who?") == ADA
            assert asked == ["Who?"]
            with pytest.raises(MCPError, match="no tool named"):
                await value(client, name, "holding")

    origins = daemon.request("GET", f"/v1/tools?agent={name}&format=openai")["origins"]
    assert [origin["annotations"] for origin in origins.values()] == [{"destructiveHint": True}]
    call = {"name": named(name, "ask"), "arguments": {"question": "Who?"}}
    assert "cannot" in said(daemon.request("POST", f"/v1/tools/call?agent={name}", call))


async def test_a_question_that_could_be_meant_for_two_conversations_reaches_neither(add, connect):
    name = add("legacy")
    asked = []
    async with (
        connect(name, "legacy", asked) as first,
        connect(name, MODERN, asked) as second,
        anyio.create_task_group() as holding,
    ):
        holding.start_soon(value, first, name, "hold")
        with anyio.fail_after(PATIENCE_SEC):
            while not await value(second, name, "holding"):
                await anyio.sleep(0.02)

        assert "several callers" in await value(second, name, "ask", question="Whose?")
        assert await value(first, name, "ask", question="Mine?") == ADA
        await value(second, name, "holding", release=True)
    assert asked == ["Mine?"]


async def test_only_the_caller_that_was_asked_can_answer_and_only_once(daemon, token, add):
    name = add("legacy")
    daemon.request("PUT", "/v1/agents/stranger", {"servers": {name: {}}})
    tool = named(name, "ask")

    async def call(agent, **params):
        meta = ENVELOPE | {CAPABILITIES_KEY: {"elicitation": {}}}
        params |= {"name": tool, "arguments": {"question": "Who?"}, "_meta": meta}
        headers = {"Mcp-Protocol-Version": MODERN, "Mcp-Method": "tools/call", "Mcp-Name": tool}
        async with over_tcp(daemon, token, httpx2.AsyncClient) as http:
            body = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
            return (await http.post(f"http://{daemon.tcp}/v1/agents/{agent}/mcp", json=body, headers=headers)).json()

    asking = (await call(name))["result"]
    answers = {"requestState": asking["requestState"], "inputResponses": dict.fromkeys(asking["inputRequests"], ADA)}
    assert "No request waits" in (await call("stranger", **answers))["error"]["message"]
    assert said((await call(name, **answers))["result"]) == ADA
    assert "No request waits" in (await call(name, **answers))["error"]["message"]


async def test_a_call_whose_client_has_hung_up_runs_on_and_keeps_its_place(daemon, token, add, connect):
    name = add("legacy")
    async with connect(name, "legacy") as observer, Login(daemon.tcp, token).http() as http:
        session = await http.open_session(f"/v1/agents/{name}/mcp")
        hold = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": named(name, "hold")}}
        async with http.stream("POST", session.path, json=hold, headers=session.headers), asyncio.timeout(PATIENCE_SEC):
            while not await value(observer, name, "holding"):
                await anyio.sleep(0.02)
        assert await value(observer, name, "holding")

        daemon.request("PATCH", f"/v1/agents/{name}", {"limits": {"max_connections": 1}})
        with pytest.raises(RefusedError, match="can have no more connections"):
            await session.request("ping", {})
        cancellation = {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": 1}}
        await http.ask("POST", session.path, cancellation, session.headers)
        for _ in range(100):
            assert await session.request("ping", {}) == {}
        daemon.request("PATCH", f"/v1/agents/{name}", {"limits": None})
        await value(observer, name, "holding", release=True)


@pytest.mark.parametrize("mode", MODES)
async def test_one_connection_is_enough_for_a_client_that_is_asked_questions(daemon, add, connect, mode):
    name = add("legacy")
    daemon.request("PATCH", f"/v1/agents/{name}", {"limits": {"max_connections": 1}})
    async with connect(name, mode, []) as client:
        for _ in range(20):
            assert await value(client, name, "ask", question="Who?") == ADA


async def test_a_modern_client_that_answers_too_late_still_gets_the_result(daemon, token, add):
    name = add("legacy")
    params = {"name": named(name, "ask"), "arguments": {"question": "Who?", "gives_up": True}}
    asking = await call_as_a_modern_client(daemon, token, name, params)
    eventually(lambda: daemon.request("GET", f"/v1/calls?server={name}")["calls"])
    assert said(await call_as_a_modern_client(daemon, token, name, params | answers_to(asking))) == "gave up"


async def test_the_arguments_of_a_call_that_waits_for_an_answer_count_as_buffered(daemon, token, add):
    name = add("legacy")
    params = {"name": named(name, "ask"), "arguments": {"question": "Who?", "padding": "x" * 2**21}}
    asking = await call_as_a_modern_client(daemon, token, name, params)
    assert daemon.metrics()["boxd_buffer_bytes"] >= 2**21
    assert said(await call_as_a_modern_client(daemon, token, name, params | answers_to(asking))) == ADA
    eventually(lambda: daemon.metrics()["boxd_buffer_bytes"] == 0)


async def test_a_result_that_is_too_large_to_parse_is_passed_on_whole(daemon, add, connect):
    name = add("legacy")
    count = 1_100_000
    for mode in MODES:
        async with connect(name, mode) as client:
            result = await client.call_tool(named(name, "rows"), {"count": count})
        assert (len(result.content[0].text), len(result.structured_content["rows"])) == (count, 150_000)

    async with connect(name, MODERN) as client:
        assert len((await client.get_prompt(named(name, "long"))).messages) == 25_000
        assert len((await client.read_resource("test:long")).contents) == 25_000

    call = {"name": named(name, "rows"), "arguments": {"count": count}}
    assert len(daemon.request("POST", "/v1/tools/call", call)["structuredContent"]["rows"]) == 150_000
    message = daemon.request(
        "POST",
        "/v1/tools/call?format=anthropic",
        {"id": "1", "type": "tool_use", "name": call["name"], "input": {"count": count, "unused": "x" * count}},
    )
    assert len(json.loads(message["content"][1]["text"])["rows"]) == 150_000


@pytest.mark.integration
def test_progress_extends_the_time_limit_of_boxd_call(daemon, add):
    name = add("legacy")
    daemon.request("PATCH", f"/v1/servers/{name}", {"tool_timeout_sec": 2})
    assert "done" in daemon.cli("call", name, "work", '{"seconds": 3}').stdout


@pytest.mark.integration
def test_boxd_call_points_to_the_agents_own_switch(daemon, add):
    name = add("legacy", disabled_tools=["holding"])
    refused = daemon.cli("call", name, "holding", "--agent", name, check=False)
    assert f"boxd agent set {name} --all-tools {name}" in refused.stderr
