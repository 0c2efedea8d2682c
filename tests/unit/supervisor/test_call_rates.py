import asyncio

import pytest

from boxd.errors import RateLimitedError

pytestmark = pytest.mark.anyio


async def test_the_last_minute_counts_refusals_do_not_and_a_new_limit_applies_at_once(rig):
    async def set_limit(limit):
        await rig.services.agents.save("bot", {"limits": {"calls_per_minute": limit}})

    def wait_sec():
        try:
            rig.services.call_rates.count("bot", "server", "tool")
        except RateLimitedError as error:
            return error.retry_after_sec
        return 0

    await set_limit(2)
    assert wait_sec() == 0
    await asyncio.sleep(20)
    assert [wait_sec(), wait_sec(), wait_sec()] == [0, 40, 40]
    await asyncio.sleep(40)
    assert [wait_sec(), wait_sec()] == [0, 20]
    await set_limit(1)
    assert wait_sec() == 60
    await set_limit(None)
    assert wait_sec() == 0
