"""Fills a daemon with servers, agents, cached tools and open HTTP sessions."""

import asyncio
import contextlib
import resource
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass

import psutil

from benchmarks.contenders import Boxd
from tests.support.harness import eventually
from tests.support.tenants.clients import Login
from tests.support.tenants.misbehaviour import UnrulyTenant, save_unruly_tenant

# The echo server has this many.
TOOLS_PER_SERVER = 20
AGENTS_PER_SERVER = 5
SERVERS_PER_HTTP_SESSION = 5
SERVERS_PER_AGENT = 3
# The admin switches this agent to `auto`. It has a tenth of the HTTP sessions.
SWITCHED_AGENT = "agent1"
QUIET_AGENT = "agent0"
# A fault under bad input ends the daemon, and not the machine.
_MEMORY_CAP_BYTES = 4 << 30
_IDLE_CPU_PERCENT = 10


@dataclass(frozen=True)
class Population:
    """A daemon that has been filled, and the ways into it."""

    daemon: Boxd
    server_count: int
    admin: Login
    # A `use` token for all agents, as a platform has.
    platform: Login
    quiet: Login
    unruly: UnrulyTenant


@contextlib.contextmanager
def populated(server_count: int) -> Iterator[Population]:
    """Start a daemon with default settings and this many servers. All else is in proportion to that."""
    with contextlib.ExitStack() as stack:
        daemon = Boxd(stack)
        # The tokens must lead to the same address after a restart.
        daemon.configure(**daemon.config | {"listen": daemon.address})
        _save_all(daemon, server_count)
        _list_all(daemon, server_count)

        admin = _log_in(daemon, "admin", admin=True)
        platform = _log_in(daemon, "platform")
        quiet = _log_in(daemon, "quiet", agent=QUIET_AGENT)
        yield Population(daemon, server_count, admin, platform, quiet, save_unruly_tenant(daemon))


def _save_all(daemon: Boxd, server_count: int) -> None:
    spec = {"command": "python3", "args": [f"{daemon.make_project('echo.py')}/server.py"]}
    servers = {f"server{number}": spec for number in range(server_count)}

    agents = {}
    for number in range(server_count * AGENTS_PER_SERVER):
        first = number * SERVERS_PER_AGENT
        names = [f"server{(first + offset) % server_count}" for offset in range(SERVERS_PER_AGENT)]
        agents[f"agent{number}"] = {"servers": {name: {"env": {"API_KEY": f"key-of-{number}"}} for name in names}}
    daemon.request("POST", "/v1/apply", {"servers": servers, "agents": agents})


def _list_all(daemon: Boxd, server_count: int) -> None:
    """Fill the cache of lists. That starts each server once."""
    listing = daemon.request("GET", "/v1/tools?wait=900")
    assert len(listing["origins"]) == server_count * TOOLS_PER_SERVER, listing["warnings"][:5]
    eventually(lambda: not daemon.metrics()["boxd_processes"], 300)


def _log_in(daemon: Boxd, name: str, **rights: object) -> Login:
    return Login(daemon.address, daemon.request("POST", "/v1/tokens", {"name": name, **rights})["token"])


@contextlib.asynccontextmanager
async def in_use(population: Population) -> AsyncIterator[None]:
    """Cap the daemon's memory, and hold MCP sessions open on agents' endpoints, each with its stream."""
    resource.prlimit(population.daemon.process.pid, resource.RLIMIT_DATA, (_MEMORY_CAP_BYTES, _MEMORY_CAP_BYTES))
    count = population.server_count // SERVERS_PER_HTTP_SESSION
    switched_count = count // 10
    agents = [SWITCHED_AGENT] * switched_count + [f"agent{2 + number}" for number in range(count - switched_count)]

    async with population.platform.http() as http:
        sessions = [await http.open_session(f"/v1/agents/{agent}/mcp") for agent in agents]
        streams = [asyncio.create_task(session.listen()) for session in sessions]
        try:
            await _until_idle(population.daemon)
            yield
            ended = [stream for stream in streams if stream.done()]
            assert not ended, f"{len(ended)} quiet HTTP sessions lost their streams"
        finally:
            for stream in streams:
                stream.cancel()
            await asyncio.gather(*streams, return_exceptions=True)


async def _until_idle(daemon: Boxd) -> None:
    """Wait until the daemon has taken the new sessions in, which would otherwise count against the first row."""
    process = psutil.Process(daemon.process.pid)
    while await asyncio.to_thread(process.cpu_percent, 1) > _IDLE_CPU_PERCENT:
        pass
