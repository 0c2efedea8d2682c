"""Many clients and many calls, while processes, sandboxes and clients are killed at random."""

import asyncio
import collections
import contextlib
import json
import random

import docker.errors
import psutil
import pytest
from websockets.asyncio.client import unix_connect
from websockets.exceptions import ConnectionClosed

from tests.support import mocks
from tests.support.harness import PATIENCE_SEC, engine, eventually, marker, running

pytestmark = pytest.mark.integration

CLIENTS, CALLS, IN_FLIGHT, CALLS_TO_A_KILL = 50, 100_000, 10, 1000
# What the allocator may keep of the memory that it was given back. A leak of 100 bytes a call is above it.
MEMORY_SLACK = 8 << 20


class Soak:
    def __init__(self, daemon, servers, marked):
        self.daemon, self.servers, self.marked = daemon, servers, marked
        self.random = random.Random(4)
        self.outcomes, self.kills = collections.Counter(), collections.Counter()
        self.connections = set()
        self.killed = set()
        self.left = 0
        self.due = asyncio.Queue()

    async def run(self, calls):
        self.left, self.due = calls, asyncio.Queue()
        async with asyncio.TaskGroup() as group:
            killer = group.create_task(self.kill_at_random())
            await asyncio.gather(*(group.create_task(self.client(number)) for number in range(CLIENTS)))
            killer.cancel()

    async def client(self, number):
        address = f"ws://localhost/v1/servers/{self.servers[number % len(self.servers)]}/ws"
        while self.left:
            options = {"ping_interval": None, "open_timeout": PATIENCE_SEC, "close_timeout": 1}
            async with unix_connect(str(self.daemon.socket), address, **options) as connection:
                self.connections.add(connection)
                while self.left and await self.batch(connection, number):
                    pass
                self.connections.discard(connection)

    async def batch(self, connection, client):
        """Every client uses the same ids. Tells whether the connection is still good."""
        waiting = {}
        for request in range(min(IN_FLIGHT, self.left)):
            self.left -= 1
            waiting[request] = {"client": client, "call": self.left, "text": "検索" * self.random.randrange(500)}
            if self.left % CALLS_TO_A_KILL == 0:
                self.due.put_nowait(None)
        is_good, last = True, -1
        try:
            for request, params in list(waiting.items()):
                await connection.send(json.dumps({"jsonrpc": "2.0", "id": request, "method": "echo", "params": params}))
            while waiting:
                reply = json.loads(await asyncio.wait_for(connection.recv(), PATIENCE_SEC))
                asked, last = waiting.pop(reply["id"]), max(last, reply["id"])
                if "error" in reply:
                    assert reply["error"]["data"]["code"] in ("process_exited", "session_failed"), reply
                    self.outcomes["error"] += 1
                    is_good = False
                else:
                    assert reply["result"] == asked
                    self.outcomes["reply"] += 1
        except ConnectionClosed:
            await connection.wait_closed()
            if connection not in self.killed:
                # Only the last calls can have crossed the daemon's close on the way, and that has their error.
                assert connection.close_reason.startswith(("process_exited", "session_failed"))
                assert min(waiting) > last
            self.outcomes["client killed" if connection in self.killed else "crossed the close"] += len(waiting)
            return False
        return is_good

    async def kill_at_random(self):
        while True:
            await self.due.get()
            kind = self.random.choice(["client", "client", "process", "process", "sandbox"])
            if kind == "client":
                self.killed.add(victim := self.random.choice(list(self.connections)))
                victim.transport.abort()
                self.kills[kind] += 1
            else:
                self.kills[kind] += await asyncio.to_thread(self.kill, kind)

    def kill(self, kind):
        with contextlib.suppress(IndexError, psutil.NoSuchProcess, docker.errors.APIError):
            if kind == "sandbox" and self.daemon.backend == "docker":
                with contextlib.closing(engine()) as client:
                    client.api.remove_container(self.random.choice(self.daemon.sandboxes())["Id"], force=True)
            else:
                program = "python3" if kind == "process" else "bwrap"
                self.random.choice(
                    [each for each in running(self.marked) if each.info["cmdline"][0].endswith(program)]
                ).kill()
            return 1
        return 0


@pytest.mark.timeout(1500)
def test_every_call_gets_its_own_reply_or_an_error_and_nothing_is_left(start_daemon):
    # The kills are no crash loop to wait out. Small sessions make more containers to kill.
    limits = {"healthy_after_sec": 0.001, "session_idle_sec": 1}
    daemon = start_daemon({"limits": limits, "profiles": {"default": {"processes_per_session": 4}}})
    process, marked, state = psutil.Process(daemon.process.pid), marker(), daemon.home / "state/sessions"

    def at_rest():
        eventually(lambda: not daemon.sandboxes() and not daemon.metrics()["boxd_sessions"], PATIENCE_SEC)
        daemon.request("POST", "/v1/daemon/gc")
        figures = daemon.metrics()
        return {
            "processes": (figures["boxd_processes"], running(marked), process.children(recursive=True)),
            "connections": figures["boxd_connections"],
            "descriptors": process.num_fds(),
            "files": sorted(path.name for path in state.iterdir() if path.name != "helper"),
        }

    with mocks.echo() as service:
        kinds = [{}, {}, {}, {"session": "private"}, {"network": [f"localhost:{service.port}"]}]
        soak = Soak(daemon, [daemon.add_probe(args=[marked], **box) for box in kinds], marked)
        # The first use starts threads and fills pools, which then stay. Ended processes also wait for Python's garbage
        # collector, and it takes a whole run for their number to level off.
        asyncio.run(soak.run(CALLS))
        soak.outcomes.clear()
        soak.kills.clear()
        before, memory = at_rest(), process.memory_info().rss
        asyncio.run(soak.run(CALLS))

    assert soak.outcomes["reply"] > CALLS * 0.9
    assert min(soak.outcomes["error"], *(soak.kills[kind] for kind in ("client", "process", "sandbox"))) > 0
    after, grown = at_rest(), process.memory_info().rss - memory
    print(f"{dict(soak.outcomes)}, kills {dict(soak.kills)}, {before} -> {after}, {memory >> 10} kB + {grown >> 10} kB")
    assert after == before
    assert (after["processes"], after["files"]) == ((0, [], []), [])
    assert grown < MEMORY_SLACK
