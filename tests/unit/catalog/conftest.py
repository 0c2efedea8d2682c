"""These tests run on the fake backend and in virtual time, so their seconds are exact and cost nothing."""

import pytest

from tests.support.rig import open_rig
from tests.support.virtual_time import VirtualTimeLoop


@pytest.fixture(autouse=True)
def anyio_backend():
    return "asyncio", {"loop_factory": VirtualTimeLoop}


@pytest.fixture
async def rig(tmp_path):
    async with open_rig(tmp_path, {}) as rig:
        yield rig
