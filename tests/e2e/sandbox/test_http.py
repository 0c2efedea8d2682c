"""Streamable HTTP, for one server and for many as one, with the SDK's own client."""

import contextlib
import json

import anyio
import httpx2
import pytest
from mcp import Client, MCPError, types
from mcp.client.streamable_http import streamable_http_client

from boxd.protocol.versions import ENVELOPE, MODERN
from tests.support.harness import PATIENCE_SEC, PROBE, bubblewrap_only, eventually
from tests.support.stage import HELLO, add_stage, over_tcp, run, said, tool

pytestmark = [bubblewrap_only, pytest.mark.anyio, pytest.mark.backend_independent]

MODES = ["legacy", MODERN]
OPENING = {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": HELLO}


@pytest.fixture(scope="module")
def token(module_daemon):
    return module_daemon.cli("token", "create", "http").stdout.strip()


@pytest.fixture
def connect(daemon, token):
    @contextlib.asynccontextmanager
    async def connected(path, mode, **options):
        async with (
            over_tcp(daemon, token, httpx2.AsyncClient) as http,
            Client(
                streamable_http_client(f"http://{daemon.tcp}{path}", http_client=http), mode=mode, **options
            ) as client,
        ):
            yield client

    return connected


async def value(client, name, **arguments):
    return json.loads((await client.call_tool(name, arguments)).content[0].text)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("era", "sharing"), [("legacy", "per_client"), ("dual", "per_client"), ("modern", "shared")])
async def test_a_client_of_either_era_gets_progress_and_can_cancel(daemon, connect, era, sharing, mode):
    name = add_stage(daemon, era, sharing=sharing, disabled_tools=["exit"])
    async with connect(f"/v1/servers/{name}/mcp", mode) as client:
        assert [each.name for each in (await client.list_tools()).tools] == ["who", "hold"]
        with anyio.fail_after(PATIENCE_SEC), anyio.CancelScope() as waiting:

            async def on_progress(progress, total, message):
                assert message == "working"
                waiting.cancel()

            await client.call_tool("hold", {"message": "working"}, progress_callback=on_progress)
        with anyio.fail_after(PATIENCE_SEC):
            while "notifications/cancelled" not in [each.get("method") for each in await value(client, "seen")]:
                await anyio.sleep(0.05)
        with pytest.raises(MCPError, match="not enabled"):
            await client.call_tool("exit", {})


async def test_a_legacy_session_has_its_own_process_which_can_ask_the_client_and_ends_with_it(daemon, connect):
    project = daemon.project({"server.py": PROBE.with_name("asking.py").read_text(), "requirements.txt": "mcp<2"})
    name = daemon.add({"command": "python", "args": ["server.py"], "cwd": str(project)})

    async def roots(context):
        return types.ListRootsResult(roots=[types.Root(uri="file:///a")])

    async def sample(context, params):
        return types.CreateMessageResult(role="assistant", model="m", content=types.TextContent(type="text", text="Hi"))

    async def elicit(context, params):
        return types.ElicitResult(action="accept", content={"name": "Ada"})

    callbacks = {"list_roots_callback": roots, "sampling_callback": sample, "elicitation_callback": elicit}
    path = f"/v1/servers/{name}/mcp"
    async with connect(path, "legacy", **callbacks) as client, connect(path, "legacy"):
        assert (await client.call_tool("ask", {})).content[0].text == "file:///a Hi Ada"
        assert daemon.processes(name) == 2
    eventually(lambda: daemon.processes(name) == 0)


def test_a_session_is_its_openers_alone_and_ends_when_idle_revoked_or_crashed(daemon, token):
    name, other = add_stage(daemon), add_stage(daemon, idle_timeout_sec=2)
    doomed = daemon.cli("token", "create", "doomed").stdout.strip()

    def post(secret, server, body, session=None):
        headers = {"Mcp-Session-Id": session} if session else {}
        url = f"http://{daemon.tcp}/v1/servers/{server}/mcp?token={secret}"
        return httpx2.post(url, json=body, headers=headers, trust_env=False, timeout=PATIENCE_SEC)

    def call(tool_name):
        return {"jsonrpc": "2.0", "id": 2, "method": "tools/call", "params": {"name": tool_name}}

    assert (post(token, name, call("who")).status_code, post("wrong", name, OPENING).status_code) == (400, 401)
    first, second, idle = (
        post(*each, OPENING).headers["Mcp-Session-Id"] for each in ((token, name), (doomed, name), (token, other))
    )
    tried = ((token, name), (doomed, name), (token, other))
    assert [post(*each, call("who"), first).status_code for each in tried] == [200, 404, 404]
    assert post(doomed, name, call("who"), second).status_code == 200
    daemon.cli("token", "rm", "doomed")
    eventually(lambda: (daemon.processes(name), daemon.processes(other)) == (1, 0))
    assert post(token, other, call("who"), idle).status_code == 404
    crashed = post(token, name, call("exit"), first).text
    assert ("process_exited" in crashed, "private words" in crashed) == (True, False)
    eventually(lambda: post(token, name, call("who"), first).status_code == 404)
    assert doomed not in daemon.output.read_text() + json.dumps(daemon.audit())


def test_a_modern_requests_headers_must_agree_with_it_and_each_token_has_its_own_process(daemon, token):
    schema = {"type": "object", "properties": {"region": {"type": "string", "x-mcp-header": "Region"}}}
    name = add_stage(daemon, "dual", env={"LISTS": json.dumps({"tools": [tool("who", inputSchema=schema)]})})
    params = {"name": "who", "arguments": {"region": "eu"}, "_meta": ENVELOPE}
    right = {"MCP-Protocol-Version": MODERN, "Mcp-Method": "tools/call", "Mcp-Name": "who", "Mcp-Param-Region": "eu"}

    def post(secret=token, **changed):
        with over_tcp(daemon, secret) as http:
            body = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
            return http.post(f"/v1/servers/{name}/mcp", json=body, headers=right | changed)

    for header in ("Mcp-Method", "Mcp-Name", "Mcp-Param-Region"):
        refused = post(**{header: "other"})
        assert (refused.status_code, refused.json()["error"]["code"]) == (400, -32020)
    assert post(Origin="https://example.test").status_code == 403
    another = daemon.cli("token", "create", "another").stdout.strip()
    one, again, apart = (said(post(each).json()["result"])["process"] for each in (token, token, another))
    assert one == again != apart


def test_http_sessions_and_bodies_have_limits(start_daemon):
    daemon = start_daemon({"limits": {"max_http_sessions": 1, "max_message_mb": 1}})
    session = daemon.http.post("/v1/mcp", json=OPENING).headers["Mcp-Session-Id"]
    assert "max_http_sessions" in daemon.http.post("/v1/mcp", json=OPENING).text
    assert daemon.http.post("/v1/mcp", content=b" " * (2**20 + 1)).status_code == 413
    assert daemon.http.delete("/v1/mcp", headers={"Mcp-Session-Id": session}).status_code == 200
    eventually(lambda: daemon.http.post("/v1/mcp", json=OPENING).status_code == 200)


def test_neither_failed_handshakes_nor_one_caller_can_use_up_the_http_sessions(start_daemon):
    daemon = start_daemon({"limits": {"max_http_sessions": 2}})
    broken = daemon.add({"command": "false", "sharing": "shared"})
    for _ in range(3):
        eventually(lambda: "process_exited" in daemon.http.post(f"/v1/servers/{broken}/mcp", json=OPENING).text)
    for _ in range(2):
        eventually(lambda: daemon.http.post("/v1/mcp", json=OPENING).status_code == 200)
    daemon.cli("agent", "set", "late")
    assert [daemon.http.post("/v1/agents/late/mcp", json=OPENING).status_code for _ in range(2)] == [200, 503]


@pytest.mark.parametrize("mode", MODES)
async def test_an_agents_servers_are_one_server_with_tools_resources_and_prompts(daemon, connect, mode):
    def add(era, own):
        lists = {
            "tools": [tool("who"), tool("give"), tool("hold"), tool("odd", annotations="not an object")],
            "resources": [{"uri": "x://both", "name": "r"}, {"uri": f"x://{own}", "name": "r"}],
            "resourceTemplates": [{"uriTemplate": f"{own}://{{id}}", "name": "t"}],
            "prompts": [{"name": "greet"}],
        }
        return add_stage(daemon, era, env={"LISTS": json.dumps(lists), "KEY": own}, tool_timeout_sec=3)

    old, new, unbound = add("legacy", "old"), add("modern", "new"), add("legacy", "unbound")
    daemon.cli("agent", "set", agent := f"merged{old}", "--server", old, "--server", new)
    async with connect(f"/v1/agents/{agent}/mcp", mode) as client:
        listed = {each.name for each in (await client.list_tools()).tools}
        assert listed == {f"mcp__{server}__{own}" for server in (old, new) for own in ("who", "give", "hold")}
        assert [(await value(client, f"mcp__{server}__who"))["key"] for server in (old, new)] == ["old", "new"]
        assert (await client.get_prompt(f"mcp__{new}__greet")).messages[0].content.text == "greet"
        assert len((await client.list_prompts()).prompts) == 2

        async def read(uri):
            return (await client.read_resource(uri)).contents[0].text

        uris = [each.uri for each in (await client.list_resources()).resources]
        both = {f"boxd:{old}:x://both": "old", f"boxd:{new}:x://both": "new"}
        assert {uri: await read(uri) for uri in uris} == both | {"x://old": "old", "x://new": "new"}
        assert (len((await client.list_resource_templates()).resource_templates), await read("new://7")) == (2, "new")
        link = {"type": "resource_link", "uri": "made://up", "name": "link"}
        assert await read((await client.call_tool(f"mcp__{old}__give", {"content": [link]})).content[0].uri) == "old"

        for refused in (
            read("x://both"),
            read("x://unbound"),
            read(f"boxd:{unbound}:x://unbound"),
            client.call_tool(f"mcp__{unbound}__who", {}),
            client.get_prompt(f"mcp__{unbound}__greet"),
        ):
            with pytest.raises(MCPError):
                await refused
        heard = []

        async def on_progress(progress, total, message):
            heard.append(message)

        late = await client.call_tool(f"mcp__{new}__hold", {"message": "working"}, progress_callback=on_progress)
        assert (late.is_error, late.meta["boxd/error"]["code"], heard) == (True, "tool_timeout", ["working"])
    assert daemon.processes(unbound) == 0
    async with connect(f"/v1/mcp?servers={unbound}", mode) as client:
        assert (await value(client, f"mcp__{unbound}__who"))["key"] == "unbound"


async def test_a_client_of_the_merged_server_hears_when_its_tools_change(daemon, connect):
    name = add_stage(daemon, trusted=True)
    run(daemon, f"mcp__{name}__who")
    told = anyio.Event()

    async def on_message(message):
        if isinstance(message, types.ToolListChangedNotification):
            told.set()

    path = f"/v1/mcp?servers={name}"
    async with connect(path, "legacy", message_handler=on_message) as old, connect(path, MODERN) as new:
        await old.list_tools()
        with anyio.fail_after(PATIENCE_SEC):
            async with new.listen(tools_list_changed=True) as events:
                await new.call_tool(f"mcp__{name}__set_tools", {"add": [tool("later")]})
                await anext(aiter(events))
            await told.wait()
        assert f"mcp__{name}__later" in [each.name for each in (await old.list_tools()).tools]
