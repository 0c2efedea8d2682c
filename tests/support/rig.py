"""A daemon's parts in this process, on the fake backend, with clients that need no socket."""

import asyncio
import contextlib
import itertools
import json
import tempfile
from functools import cache
from pathlib import Path

from boxd.backends.registry import Choice
from boxd.daemon.wiring import wire
from boxd.errors import BoxdError
from boxd.model.config import Config
from boxd.model.home import Home
from boxd.registry.agents import Caller
from boxd.registry.changes import ConfigReloaded
from boxd.relay.connection import Client
from boxd.store import Store
from tests.support.fake_backend import FakeBackend
from tests.support.harness import NO_REGISTRY, RefusedError


class MemoryClient(Client):
    """Both ends of one connection: the relay uses `receive` and `send`, and a test the rest."""

    def __init__(self):
        # It gives the error with which the daemon ended the connection.
        self.relaying = None
        self._requests = asyncio.Queue()
        self._replies = {}
        self._ids = itertools.count(1)

    async def receive(self):
        return await self._requests.get()

    async def send(self, frame):
        (message,) = frame.messages
        if "id" in message:
            self._replies.pop(message["id"]).set_result(message)

    async def request(self, method, params=None):
        number = next(self._ids)
        answered = self._replies[number] = asyncio.get_running_loop().create_future()
        self._requests.put_nowait(json.dumps({"jsonrpc": "2.0", "id": number, "method": method, "params": params}))
        await asyncio.wait([answered, self.relaying], return_when=asyncio.FIRST_COMPLETED)
        if not answered.done():
            raise RefusedError(self.relaying.result().as_json())
        reply = answered.result()
        if "error" in reply:
            raise RefusedError(reply["error"].get("data") or reply["error"])
        return reply["result"]

    async def call(self, tool="echo", **arguments):
        return await self.request("tools/call", {"name": tool, "arguments": arguments})

    async def ending(self):
        return await self.relaying

    async def leave(self):
        self._requests.put_nowait(None)
        await self.relaying


@cache
def _empty_database():
    """The migrations take longer than most tests do."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "boxd.db")
        Store(path).close()
        return path.read_bytes()


class Rig:
    def __init__(self, folder, config):
        self.backend = FakeBackend()
        self.config = Config.model_validate(NO_REGISTRY | config)
        home = Home(folder / "boxd.toml", folder / "boxd.sock", folder / "state")
        home.state.mkdir()
        (home.state / "boxd.db").write_bytes(_empty_database())
        self.store = Store(home.state / "boxd.db")
        self._parts = wire(home, self.store, Choice(self.backend, []), lambda: self.config)
        self._parts.start()
        self.services = self._parts.services
        self.listings = self._parts.listings
        self._clients = []

    async def save(self, name, *args, box=None, **spec):
        await self.services.servers.save(name, {"command": "fake", "args": list(args), "box": box or {}, **spec})

    async def remove(self, name):
        await self.services.servers.remove(name)

    async def restart(self, name):
        return await self.services.servers.restart(name)

    async def save_agent(self, name, **servers):
        await self.services.agents.save(name, {"servers": servers})

    async def set_secret(self, name, value):
        return await self.services.secrets.put(name, value)

    async def reload(self, **config):
        old = self.config
        self.config = Config.model_validate(NO_REGISTRY | config)
        await self.publish(ConfigReloaded(old, self.config))

    async def publish(self, change):
        await self._parts.changes.publish(change).wait()

    async def drain(self):
        await self._parts.drain()

    def connect(self, name, agent=None, token=None):
        client = MemoryClient()
        client.relaying = asyncio.create_task(self._relay(client, name, Caller(agent=agent, token=token)))
        self._clients.append(client)
        return client

    async def open(self, name, agent=None, token=None):
        """A client whose server has answered."""
        client = self.connect(name, agent, token)
        await client.request("initialize", {"protocolVersion": "2025-11-25"})
        return client

    async def close(self):
        await self._parts.close()
        for client in self._clients:
            await client.leave()
        self.store.close()

    async def _relay(self, client, name, caller):
        try:
            async with self.services.connector.connect(name, caller) as connection:
                return await connection.run(client)
        except BoxdError as error:
            return error


@contextlib.asynccontextmanager
async def open_rig(folder, config):
    rig = Rig(folder, config)
    try:
        yield rig
    finally:
        await rig.close()
    assert not rig.backend.running
    assert not rig.backend.orphans
    assert not rig.backend.open_sessions
