import pytest

from boxd.catalog import list_fetcher
from tests.unit.catalog.asking import error_codes

pytestmark = pytest.mark.anyio


@pytest.fixture(autouse=True)
def one_start_at_once(monkeypatch):
    monkeypatch.setattr(list_fetcher, "_STARTS_AT_ONCE", 1)


async def test_a_slow_server_gives_up_its_turn_after_five_seconds(rig):
    await rig.save("first", env={"START_SEC": "25"})
    await rig.save("second")
    assert await error_codes(rig, wait=4) == {"first": "starting", "second": "starting"}
    assert await error_codes(rig, wait=2) == {"first": "starting", "second": None}
