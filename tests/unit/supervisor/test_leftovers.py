"""The daemon freezes old objects, so a cycle would keep an ended process for a long time."""

import asyncio

import pytest

from boxd.relay.shared_router import SharedRouter
from boxd.supervisor.process import ServerProcess
from tests.support.cycles import garbage_types

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("sharing", ["per_client", "shared"])
async def test_an_ended_process_is_freed_without_a_garbage_collection(rig, sharing):
    await rig.save("server", sharing=sharing)
    with garbage_types() as types:
        client = await rig.open("server")
        await client.call()
        await client.leave()
        await asyncio.sleep(7200)
        assert not rig.backend.running
    assert types.isdisjoint({ServerProcess, SharedRouter})
