"""The burdens that an admin, or a token for all servers, can put on a daemon."""

import asyncio
import json

from mcp import Client, types
from mcp.client.streamable_http import streamable_http_client

from benchmarks.catalog import FORMATS
from benchmarks.tenants.population import SWITCHED_AGENT
from tests.support.tenants.clients import text_of
from tests.support.tenants.misbehaviour import AGENT, UnrulyTenant


async def do_nothing(tenant: UnrulyTenant) -> None:
    """Nothing, for 10 s"""
    await asyncio.sleep(10)


async def switch_an_agent(tenant: UnrulyTenant) -> None:
    """An agent with 20 HTTP sessions is switched to `auto` and back, five times"""
    async with tenant.admin.http() as admin:
        for mode in ["auto", "manual"] * 5:
            await admin.ask("PATCH", f"/v1/agents/{SWITCHED_AGENT}", {"mode": mode})
            await asyncio.sleep(0.5)


async def list_everything(tenant: UnrulyTenant) -> None:
    """All tools are listed in each format for the first time, and ten times on `/v1/mcp`"""
    async with tenant.admin.http() as admin:
        for name in FORMATS:
            await admin.ask("GET", f"/v1/tools?format={name}")
        session = await admin.open_session("/v1/mcp")
        for _ in range(10):
            assert b'"tools"' in await session.request_raw("tools/list", {})


async def read_the_logs(tenant: UnrulyTenant) -> None:
    """The whole audit log and call history are read, and searched"""
    async with tenant.admin.http() as admin:
        for path in ["/v1/audit?tail=100000", "/v1/calls?tail=100000", "/v1/calls?server=server7"] * 3:
            await admin.ask("GET", path)


async def send_bad_specs(tenant: UnrulyTenant) -> None:
    """A path of 60,000 components is saved, and a patch that is nested 600 deep"""
    deep_path = json.dumps({"command": "python3", "args": ["/a" * 60_000 + ".py"]})
    deep_patch = '{"box":' * 600 + "1" + "}" * 600
    async with tenant.admin.http() as admin:
        for _ in range(10):
            assert (await admin.put("/v1/servers/deep", content=deep_path)).status_code == 400
            assert (await admin.patch("/v1/servers/own", content=deep_patch)).status_code == 400
            await asyncio.sleep(0.3)


async def edit_during_a_call(tenant: UnrulyTenant) -> None:
    """A timeout, a tool's switch and a limit are changed during a call, which must finish"""
    edits = ({"tool_timeout_sec": 90}, {"disabled_tools": ["fork"]}, {"box": {"cpus": 3}})
    async with tenant.admin.http() as admin:
        with await tenant.login.connect("shared") as client:
            call = asyncio.create_task(client.call("wait", seconds=5))
            for edit in edits:
                await asyncio.sleep(0.5)
                await admin.ask("PATCH", "/v1/servers/shared", edit)
            assert await call == "waited"
        await admin.ask("PATCH", "/v1/servers/shared", {"tool_timeout_sec": None, "disabled_tools": None, "box": None})


async def apply_everything(tenant: UnrulyTenant) -> None:
    """All servers and agents are exported, and applied with a change to each agent, twice"""
    async with tenant.admin.http() as admin:
        listed = (await admin.ask("GET", "/v1/export")).json()
        # The other admin keeps changing these two, and the list would undo that.
        del listed["servers"]["server0"]
        del listed["agents"]["agent3"]
        for agent in listed["agents"].values():
            agent["limits"] = {"max_processes": 1000}

        first = (await admin.ask("POST", "/v1/apply", listed)).json()
        second = (await admin.ask("POST", "/v1/apply", listed)).json()
        assert (len(first["changes"]), second["changes"]) == (len(listed["agents"]), [])


async def report_progress(tenant: UnrulyTenant) -> None:
    """A call that reports progress runs for three times its `tool_timeout_sec`"""
    async with tenant.admin.http() as admin, tenant.login.http() as http:
        await admin.ask("PATCH", "/v1/servers/shared", {"tool_timeout_sec": 2})
        assert text_of(await http.call("shared", "wait", seconds=6)) == "waited"
        await admin.ask("PATCH", "/v1/servers/shared", {"tool_timeout_sec": None})


async def ask_the_user(tenant: UnrulyTenant) -> None:
    """A server gives instructions and asks 100 questions on an agent's endpoint"""

    async def accept(*_: object) -> types.ElicitResult:
        return types.ElicitResult(action="accept", content={})

    async with tenant.login.http() as http:
        await http.ask("GET", "/v1/tools?wait=60")
        transport = streamable_http_client(f"{http.base_url}/v1/agents/{AGENT}/mcp", http_client=http)
        async with Client(transport, elicitation_callback=accept) as client:
            assert "Mind the neighbours." in client.instructions
            for _ in range(100):
                assert (await client.call_tool("mcp__shared__ask")).content[0].text == "accept"
