import asyncio

import pytest

from boxd import clock
from tests.unit.catalog.asking import error_codes

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize(
    ("start_secs", "wait", "waited_sec", "codes"),
    [
        pytest.param([25], None, 25, [None], id="for the first in any case"),
        pytest.param([1, 9, 17], None, 17, [None, None, None], id="while servers keep answering"),
        pytest.param([3, 25], None, 13, [None, "starting"], id="ten seconds after the last answer"),
        pytest.param([1, 9], 2, 2, [None, "starting"], id="a fixed time"),
        pytest.param([1], 0, 0, ["starting"], id="not at all"),
    ],
)
async def test_how_long_a_listing_waits(rig, start_secs, wait, waited_sec, codes):
    for number, seconds in enumerate(start_secs):
        await rig.save(f"s{number}", env={"START_SEC": str(seconds)})

    began_at = clock.now()
    assert list((await error_codes(rig, wait=wait)).values()) == codes
    assert clock.now() - began_at == pytest.approx(waited_sec, abs=0.1)


async def test_a_fetch_goes_on_when_nobody_waits_for_it(rig):
    await rig.save("a", env={"START_SEC": "3"})
    assert await error_codes(rig, wait=1) == {"a": "starting"}
    await asyncio.sleep(5)
    assert await error_codes(rig, wait=0) == {"a": None}
    assert len(rig.backend.processes) == 1
