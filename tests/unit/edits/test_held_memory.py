import asyncio
import gc
import weakref

import pytest

from boxd.registry.agents import Caller
from boxd.supervisor.buffers import STEP_BYTES, budget
from boxd.tenants import Tenant, current_tenant

pytestmark = pytest.mark.anyio


async def test_a_connection_that_has_ended_is_freed_without_a_garbage_collection(rig, connect):
    await rig.set_secret("s", "hunter22")
    await rig.save("a", env={"A": "${secret:s}"})
    client = await connect()
    await client.process()
    relay = weakref.ref(client.connection)
    gc.disable()
    try:
        await client.leave()
        del client.connection
        await asyncio.sleep(5)
        assert relay() is None
    finally:
        gc.enable()


async def test_a_process_that_was_only_listed_is_freed_without_a_garbage_collection(rig):
    await rig.save("a")
    gc.disable()
    try:
        with rig.services.connector.share("a", Caller(), lists_only=True) as client:
            await client.wait_until_ready()
            shared = weakref.ref(client.shared)
        del client
        await asyncio.sleep(5)
        assert shared() is None
    finally:
        gc.enable()


async def test_what_a_warm_process_holds_counts_for_its_client(rig, connect):
    await rig.save("a", warm=1)
    await asyncio.sleep(2)
    current_tenant.set(Tenant("token", "platform"))
    client = await connect()
    assert await client.process() == 0

    errors = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(type(budget), "limit_mb", 0)
        patch.setattr(budget, "on_cut_off", errors.append)
        for _ in range(50):
            client.call(seconds=10)
        await asyncio.sleep(1)
    assert "platform" in errors[0].message


async def test_a_call_that_waits_for_the_list_of_tools_counts_in_the_buffers(rig, connect):
    await rig.save("a", "--one-thread")
    await (await connect()).tools()
    client = await connect()
    before = budget.total_bytes
    client.request("slow")
    calls = [client.call(text="x" * (STEP_BYTES // 2)) for _ in range(20)]
    await asyncio.sleep(1)
    assert budget.total_bytes - before == 10 * STEP_BYTES
    assert all("result" in reply for reply in await asyncio.gather(*calls))
    assert budget.total_bytes == before
