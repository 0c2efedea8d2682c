"""These tests run on the fake backend and in virtual time, so their seconds are exact and cost nothing."""

import asyncio

import pytest

from tests.support import fake_server
from tests.support.rig import open_rig
from tests.support.virtual_time import VirtualTimeLoop
from tests.unit.edits.peers import RecordingClient, ScriptedServer


@pytest.fixture(autouse=True)
def anyio_backend():
    return "asyncio", {"loop_factory": VirtualTimeLoop}


@pytest.fixture
async def rig(tmp_path, monkeypatch):
    async with open_rig(tmp_path, {}) as rig:
        monkeypatch.setattr(fake_server, "serve", lambda process: ScriptedServer(process, rig.backend).serve())
        yield rig


@pytest.fixture(params=["per_client", "shared"])
def sharing(request):
    return request.param


@pytest.fixture
async def connect(rig):
    """Gives a client of the server `a`. A legacy one has made its handshake, unless `greets` is false."""
    clients = []

    async def connect(agent=None, *, is_modern=False, greets=True):
        client = RecordingClient(rig, "a", agent, is_modern=is_modern)
        clients.append(client)
        if greets and not is_modern:
            await client.request("initialize", protocolVersion="2025-11-25", capabilities={})
            client.write(method="notifications/initialized")
        return client

    yield connect
    for client in clients:
        await client.leave()


@pytest.fixture
def edit(rig):
    """Patches the server `a`, and lets all that follows at once happen."""

    async def edit(**patch):
        await rig.services.servers.save("a", patch, patch=True)
        await asyncio.sleep(0.01)

    return edit
