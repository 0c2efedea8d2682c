"""A daemon's parts in real time, since they talk to a protected server and its authorization server on loopback."""

import asyncio
import json

import pytest

from boxd.catalog.catalog import Selection
from boxd.catalog.kinds import TOOLS
from boxd.registry.agents import Caller
from tests.support.protected import approve, protected_server
from tests.support.rig import open_rig

REDIRECT_URI = "http://127.0.0.1:1/{issuer_hash}/callback"


@pytest.fixture(autouse=True)
def no_certificates(monkeypatch, tmp_path):
    """Reading the machine's own for each connection would take most of these tests' time."""
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    monkeypatch.setenv("SSL_CERT_DIR", str(tmp_path))


@pytest.fixture
def far():
    with protected_server() as server:
        yield server


@pytest.fixture
async def rig(tmp_path, far):
    async with open_rig(tmp_path, {}) as rig:
        await save(rig, far.url)
        for agent in ("ann", "bob"):
            await rig.save_agent(agent, far={})
        yield rig


async def save(rig, url, name="far", **spec):
    await rig.services.servers.save(name, {"url": url, **spec})


async def log_in(rig, user="alice", agent=None, name="far", redirect_uri=REDIRECT_URI):
    login = await rig.services.logins.start(name, agent, redirect_uri)
    return await rig.services.logins.finish(login, await asyncio.to_thread(approve, login.url, user))


async def call(rig, tool="whoami", agent=None):
    """Call a tool through the catalog, and give what the server says of the token."""
    selection = Selection(Caller(agent=agent))
    _, reply = await rig.services.calls.call_tool(selection, f"mcp__far__{tool}", lambda entry: {"arguments": {}})
    return told(reply["result"])


def told(result):
    return json.loads(result["content"][0]["text"])


async def offer(rig, agent=None):
    return (await rig.services.catalog.offers(Selection(Caller(agent=agent)), TOOLS))["far"]


def state(rig, agent=None):
    return rig.services.logins.status("far", agent).state
