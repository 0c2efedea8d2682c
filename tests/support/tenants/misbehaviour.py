"""The ways in which one tenant misbehaves, for the soak and the benchmark.

Each checks that it really ran into the limit that it was aimed at, so that a run in which nothing happened fails. Their
default sizes are for a daemon with default settings, and their docstrings are the rows of the benchmark's table.
"""

import asyncio
import contextlib
import json
import re
import resource
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus

from tests.support.harness import PATIENCE_SEC, RefusedError
from tests.support.tenants.clients import Login, text_of

AGENT = "unruly"
SERVER_SCRIPT = Path(__file__).parents[1] / "servers/unruly.py"
SLOW_SERVER_COUNT = 40
MEGABYTE = 2**20
# These are at the daemon's default limits, or a little above.
CONNECTIONS = 1100
MEGABYTES = 2200
PIDS_LIMIT = 1024
# What a client gets when the daemon refuses it, or ends its connection.
TURNED_AWAY = (RefusedError, ConnectionClosed, InvalidStatus)


@dataclass(frozen=True)
class UnrulyTenant:
    """The agent that misbehaves, and the admin who edits its servers."""

    login: Login
    admin: Login
    # The daemon's state directory.
    state: Path


def save_unruly_tenant(daemon, **box):
    """Save the agent, with its servers `own`, `shared` and `home`. All have these `box` options."""
    project = daemon.project()
    shutil.copy(SERVER_SCRIPT, project)
    spec = {"command": "python3", "args": [f"{project}/unruly.py"], "box": box}
    servers = {"own": spec, "shared": spec | {"sharing": "shared"}, "home": spec}
    for name, each in servers.items():
        daemon.add(each, name)
    daemon.request("PUT", f"/v1/agents/{AGENT}", {"servers": {name: {} for name in servers}})

    token = daemon.request("POST", "/v1/tokens", {"name": AGENT, "agent": AGENT})["token"]
    admin_token = daemon.request("POST", "/v1/tokens", {"name": "unruly-admin", "admin": True})["token"]
    return UnrulyTenant(Login(daemon.tcp, token), Login(daemon.tcp, admin_token), daemon.home / "state")


def allow_many_descriptors():
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


async def open_idle_websockets(tenant, count=CONNECTIONS):
    """Opens 1,100 idle WebSockets to a shared server"""
    with contextlib.ExitStack() as stack:
        clients = []
        for _ in range(count):
            with contextlib.suppress(*TURNED_AWAY):
                clients.append(stack.enter_context(await tenant.login.open_socket("shared")))
        await asyncio.sleep(3)
        open_count = sum(client.socket.close_code is None for client in clients)
        assert 0 < open_count < count, open_count


async def start_many_processes(tenant, count=300):
    """Opens 300 WebSockets at once, each for a process of its own"""
    outcomes = await asyncio.gather(*(tenant.login.connect("own") for _ in range(count)), return_exceptions=True)
    clients = [outcome for outcome in outcomes if not isinstance(outcome, BaseException)]
    await asyncio.sleep(3)
    open_count = sum(client.socket.close_code is None for client in clients)
    for client in clients:
        client.abort()
    assert 0 < open_count < len(outcomes), open_count


async def abandon_http_sessions(tenant, count=CONNECTIONS):
    """Opens 1,100 MCP sessions over HTTP, and leaves them open"""
    async with tenant.login.http() as http:
        sessions = []
        for _ in range(count):
            with contextlib.suppress(RefusedError):
                sessions.append(await http.open_session(f"/v1/agents/{AGENT}/mcp"))
        if len(sessions) == count:
            with pytest.raises(RefusedError):
                await sessions[0].request("ping", {})

        # This is only so that the tenant has room for whatever it does next.
        await asyncio.sleep(1)
        for session in sessions:
            await http.delete(session.path, headers=session.headers)


async def list_slow_servers(tenant):
    """Asks for its first listing of 40 servers that each take 4 s to start, while another asks for one"""
    names = [f"slow{number}" for number in range(SLOW_SERVER_COUNT)]
    async with tenant.admin.http() as admin, tenant.login.http() as http:
        script = (await admin.ask("GET", "/v1/servers/own")).json()["args"][0]
        for name in names:
            await admin.ask("PUT", f"/v1/servers/{name}", {"command": "python3", "args": [script, "slow"]})
        await admin.ask("PATCH", f"/v1/agents/{AGENT}", {"servers": {name: {} for name in names}})

        await admin.ask("PUT", "/v1/servers/quick", {"command": "python3", "args": [script]})

        listing_all = asyncio.create_task(http.ask("GET", "/v1/tools?wait=600"))
        await asyncio.sleep(1)
        one = (await admin.ask("GET", "/v1/tools?servers=quick&wait=2")).json()
        assert one["origins"], one["warnings"]

        listing = (await listing_all).json()
        assert {origin["server"] for origin in listing["origins"].values()} >= set(names), listing["warnings"]
        for name in [*names, "quick"]:
            await admin.ask("DELETE", f"/v1/servers/{name}")


@contextlib.asynccontextmanager
async def _beside_a_neighbour(tenant, neighbours_megabytes=0):
    """Give a process. The other process in its session must still work afterwards, and so must a new one."""
    with await tenant.login.connect("own") as neighbour, await tenant.login.connect("own") as culprit:
        await neighbour.call("take_memory", megabytes=neighbours_megabytes)
        yield culprit
        assert await neighbour.call("use_the_sandbox") == "worked"
        with await tenant.login.connect("own") as newcomer:
            assert await newcomer.call("use_the_sandbox") == "worked"


async def take_memory(tenant, allowed=1100, too_much=MEGABYTES):
    """Has a server take 1 GB, and then 3 GB, beside one with 1.1 GB"""
    async with _beside_a_neighbour(tenant, allowed) as culprit:
        await culprit.call("take_memory", megabytes=allowed * 10 // 11)
        with pytest.raises(RefusedError) as refused:
            await culprit.call("take_memory", megabytes=too_much)
        assert refused.value.code == "out_of_memory"


async def burn_cpu(tenant, count=32, seconds=10):
    """Has 32 servers take all the CPU that they can get"""
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(await tenant.login.connect("own")) for _ in range(count)]
        assert await asyncio.gather(*(client.call("spin", seconds=seconds) for client in clients)) == ["spun"] * count


async def leak_threads(tenant, limit=PIDS_LIMIT):
    """Has a server leak threads"""
    async with _beside_a_neighbour(tenant) as culprit:
        assert 0 < int(await culprit.call("leak_threads")) <= limit


async def fork(tenant, limit=PIDS_LIMIT):
    """Has a server start programs until it cannot"""
    async with _beside_a_neighbour(tenant) as culprit:
        assert 0 < int(await culprit.call("fork")) <= limit


async def fill_scratch_space(tenant, too_much=MEGABYTES):
    """Has a server fill `/tmp`"""
    async with _beside_a_neighbour(tenant) as culprit:
        with pytest.raises(RefusedError, match=r"No space left|out_of_memory"):
            await culprit.call("fill", directory="/tmp", megabytes=too_much)


async def fill_a_home(tenant):
    """Has a server write 8 GB to its kept HOME"""
    with await tenant.login.connect("home") as culprit, pytest.raises(RefusedError, match="disk_limit"):
        await culprit.call("fill", directory="~", megabytes=8192)


async def return_many_values(tenant):
    """Gets 8 MB of `[],[],...` in a result, on four routes"""
    call = {"name": "empty_lists", "arguments": {"megabytes": 8}}
    catalog_call = call | {"name": "mcp__shared__empty_lists"}
    for server in ("own", "shared"):
        with await tenant.login.connect(server) as client:
            await client.send("tools/call", call)
            assert len(await client.socket.recv()) > 8_000_000

    async with tenant.login.http() as http:
        assert len((await http.ask("POST", "/v1/tools/call", catalog_call)).content) > 8_000_000
        session = await http.open_session(f"/v1/agents/{AGENT}/mcp")
        assert len(await session.request_raw("tools/call", catalog_call)) > 8_000_000


async def _restart(tenant, server):
    async with tenant.admin.http() as admin:
        await admin.ask("POST", f"/v1/servers/{server}/restart")


async def loop_on_roots(tenant, seconds=10):
    """Has a shared server ask for `roots/list` in a loop"""
    with await tenant.login.connect("shared") as client:
        await client.send("tools/call", {"name": "ask_for_roots", "arguments": {"count": 10**9}})
        with contextlib.suppress(TimeoutError, ConnectionClosed):
            async with asyncio.timeout(seconds):
                async for _ in client.socket:
                    pass
    async with tenant.admin.http() as admin, asyncio.timeout(PATIENCE_SEC):
        while "It has had 1000 answers." not in (await admin.ask("GET", "/v1/servers/shared/logs")).text:
            await asyncio.sleep(0.5)
    await _restart(tenant, "shared")


async def stall(tenant, seconds=10, megabytes=100):
    """Has 16 clients stop reading, while a shared server and eight others send 100 MB to each"""
    flood = {"name": "notify", "arguments": {"count": megabytes, "size": MEGABYTE}}
    large_reply = {"name": "repeat", "arguments": {"times": MEGABYTE}}
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(await tenant.login.connect(name)) for name in ["own"] * 8 + ["shared"] * 8]
        for client in clients:
            client.socket.transport.pause_reading()
        for client in clients[:8]:
            await client.send("tools/call", flood)
        for client in clients[8:] * megabytes:
            await client.send("tools/call", large_reply)

        async with tenant.admin.http() as admin, asyncio.timeout(PATIENCE_SEC):
            while await _buffered_bytes(admin) < 16 * MEGABYTE:
                await asyncio.sleep(0.1)
        await asyncio.sleep(seconds)
    await _restart(tenant, "shared")


async def _buffered_bytes(admin):
    metrics = (await admin.ask("GET", "/metrics")).text
    return float(re.search(r"(?m)^boxd_buffer_bytes (.*)$", metrics)[1])


async def flood_stderr(tenant, megabytes=300):
    """Has a server write 300 MB to stderr"""
    with await tenant.login.connect("own") as client:
        assert await client.call("flood_stderr", megabytes=megabytes) == "written"


async def flood_calls(tenant, count=100_000):
    """Sends 100,000 calls without waiting for a reply"""
    with await tenant.login.connect("own") as client:

        async def send_all():
            for _ in range(count):
                await client.send("tools/call", {"name": "echo", "arguments": {"text": "x"}})
                await asyncio.sleep(0)

        sending = asyncio.create_task(send_all())
        replies = [json.loads(await client.socket.recv()) for _ in range(count)]
        await sending
    assert {reply["error"]["data"]["code"] for reply in replies if "error" in reply} <= {"capacity"}
    assert sum("result" in reply for reply in replies) >= 1000


async def freeze_a_server(tenant):
    """Has a shared server freeze, and calls it until it is replaced"""
    async with tenant.admin.http() as admin, tenant.login.http() as http:
        await admin.ask("PATCH", "/v1/servers/shared", {"tool_timeout_sec": 2})
        with pytest.raises(RefusedError):
            text_of(await http.call("shared", "freeze"))

        async with asyncio.timeout(300):
            while True:
                with contextlib.suppress(RefusedError):
                    text_of(await http.call("shared", "echo", text="back"))
                    break
        assert "server_frozen" in (await admin.ask("GET", "/v1/audit?kind=process&tail=200")).text
        await admin.ask("PATCH", "/v1/servers/shared", {"tool_timeout_sec": None})
