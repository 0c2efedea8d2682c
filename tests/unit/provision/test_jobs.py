"""Tenants take turns at slow work, in virtual time."""

import asyncio

import pytest

from boxd import clock
from boxd.provision.jobs import Jobs
from boxd.tenants import Tenant, current_tenant
from boxd.turns import Turns
from tests.support.virtual_time import VirtualTimeLoop

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio", {"loop_factory": VirtualTimeLoop}


async def test_a_long_line_of_one_tenant_delays_no_other_and_each_job_runs_once_with_all_its_time():
    jobs = Jobs(Turns(4))
    began_at = clock.now()
    runs = []

    async def ask(agent, key):
        async def work(report):
            runs.append(key)
            await asyncio.sleep(10)

        current_tenant.set(Tenant("agent", agent))
        await jobs.join(key, work, print, seconds=15)
        return round(clock.now() - began_at)

    busy = asyncio.gather(*(ask("busy", key) for key in [*range(9), 7, 7]))
    await asyncio.sleep(1)
    assert await asyncio.create_task(ask("quiet", 8)) == 11
    assert max(await busy) == 30
    assert sorted(runs) == list(range(9))
