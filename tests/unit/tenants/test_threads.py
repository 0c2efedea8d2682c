import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from boxd.tasks import MAX_THREADS, in_thread
from boxd.tenants import Tenant, current_tenant

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(60)]


async def test_one_tenants_blocking_calls_leave_threads_for_another():
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(MAX_THREADS))
    released = threading.Event()

    async def run_as(agent, function):
        current_tenant.set(Tenant("agent", agent))
        return await in_thread(function)

    blocked = [run_as("hog", lambda: released.wait(10)) for _ in range(2 * MAX_THREADS)]
    *were_released, _ = await asyncio.gather(*blocked, run_as("quiet", released.set))
    assert all(were_released)
