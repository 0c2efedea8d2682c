import asyncio
from collections import Counter

import pytest

from boxd.api.crowds import Crowd

pytestmark = pytest.mark.anyio


async def test_a_burst_is_spread_over_passes_and_a_quiet_tenant_goes_ahead_of_it():
    crowd = Crowd()
    passes = 0
    served = []

    async def arrive(tenant):
        if not crowd.lets_through():
            await crowd.wait(tenant)
        served.append((tenant, passes))

    arrivals = asyncio.gather(*map(arrive, ["hog"] * 200 + ["quiet"]))
    while not arrivals.done():
        await asyncio.sleep(0)
        passes += 1
    assert max(Counter(number for _, number in served).values()) <= 4
    assert [tenant for tenant, _ in served].index("quiet") < 16
    assert crowd.lets_through()
