"""One tenant misbehaves in many ways in turn, while others keep calling. They get no error, and nothing is left."""

import asyncio
from functools import partial

import psutil
import pytest

from tests.support.harness import PATIENCE_SEC, eventually
from tests.support.tenants import misbehaviour
from tests.support.tenants.clients import Login
from tests.support.tenants.quiet import QuietTenant

pytestmark = pytest.mark.integration

QUIET_AGENTS = ("quiet1", "quiet2")
# With small limits, the tenant reaches them sooner. The benchmark has the default ones.
LIMITS = {
    "max_connections": 96,
    "max_http_sessions": 64,
    "max_processes": 24,
    "max_sessions": 24,
    "max_message_mb": 16,
    "max_buffer_mb": 64,
    "session_idle_sec": 1,
}
BOX = {"memory_mb": 128, "pids_limit": 64, "disk_mb": 32}
MISBEHAVIOUR = (
    partial(misbehaviour.open_idle_websockets, count=120),
    partial(misbehaviour.abandon_http_sessions, count=80),
    partial(misbehaviour.start_many_processes, count=30),
    partial(misbehaviour.take_memory, allowed=70, too_much=200),
    partial(misbehaviour.leak_threads, limit=64),
    partial(misbehaviour.fork, limit=64),
    partial(misbehaviour.fill_scratch_space, too_much=200),
    misbehaviour.fill_a_home,
    misbehaviour.return_many_values,
    partial(misbehaviour.loop_on_roots, seconds=2),
    partial(misbehaviour.stall, seconds=2, megabytes=20),
    partial(misbehaviour.flood_stderr, megabytes=20),
    partial(misbehaviour.flood_calls, count=5000),
)


def save_quiet_tenants(daemon):
    project = daemon.project({"unruly.py": misbehaviour.SERVER_SCRIPT.read_bytes()})
    daemon.add({"command": "python3", "args": [f"{project}/unruly.py"]}, "calm")

    tenants = []
    for agent in QUIET_AGENTS:
        daemon.request("PUT", f"/v1/agents/{agent}", {"servers": {"calm": {}}})
        token = daemon.request("POST", "/v1/tokens", {"name": agent, "agent": agent})["token"]
        tenants.append(QuietTenant(Login(daemon.tcp, token), agent, "calm"))
    return tenants


async def misbehave_beside(quiet_tenants, unruly):
    async with asyncio.TaskGroup() as group:
        calling = [group.create_task(tenant.run()) for tenant in quiet_tenants]
        for misbehave in MISBEHAVIOUR:
            await misbehave(unruly)
            assert [tenant.errors for tenant in quiet_tenants] == [[], []], misbehave
        for task in calling:
            task.cancel()


@pytest.mark.timeout(1500)
def test_quiet_tenants_get_no_error_and_nothing_is_left(start_daemon):
    daemon = start_daemon({"listen": "127.0.0.1:0", "limits": LIMITS})
    quiet_tenants = save_quiet_tenants(daemon)
    unruly = misbehaviour.save_unruly_tenant(daemon, **BOX)

    asyncio.run(misbehave_beside(quiet_tenants, unruly))

    assert all(tenant.call_count > len(MISBEHAVIOUR) for tenant in quiet_tenants)
    for agent in (*QUIET_AGENTS, misbehaviour.AGENT):
        daemon.request("DELETE", f"/v1/agents/{agent}")
    eventually(lambda: not daemon.sandboxes() and not daemon.metrics()["boxd_sessions"], PATIENCE_SEC)
    assert daemon.metrics()["boxd_processes"] == 0
    assert psutil.Process(daemon.process.pid).children(recursive=True) == []
    assert daemon.request("GET", "/readyz")["status"] == "ok"
