"""The async tests here run on the fake backend and in virtual time, so their seconds are exact and cost nothing."""

import asyncio

import pytest

from tests.support import fake_server
from tests.support.rig import open_rig
from tests.support.virtual_time import VirtualTimeLoop


@pytest.fixture
def anyio_backend():
    return "asyncio", {"loop_factory": VirtualTimeLoop}


@pytest.fixture
async def rig(tmp_path, monkeypatch):
    """A daemon's parts. A server with START_SEC in its `env` takes that long before it answers anything."""
    serve = fake_server.serve

    async def serve_after_a_delay(process):
        await asyncio.sleep(float(process.env.get("START_SEC", 0)))
        return await serve(process)

    monkeypatch.setattr(fake_server, "serve", serve_after_a_delay)
    async with open_rig(tmp_path, {}) as rig:
        yield rig


@pytest.fixture
def set_tools(monkeypatch):
    """Sets the tools that every fake server lists from then on, as `name=description`."""

    def set_them(**descriptions):
        tools = [{"name": name, "description": text} for name, text in descriptions.items()]
        monkeypatch.setattr(fake_server, "TOOLS", tools)

    return set_them
