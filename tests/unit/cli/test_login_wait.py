import asyncio

import pytest

from boxd import clock
from boxd.cli.login_wait import LoginWait
from boxd.client import BoxError
from boxd.telemetry.login_addresses import LOGIN_WAIT_SEC
from tests.support.virtual_time import VirtualTimeLoop

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio", {"loop_factory": VirtualTimeLoop}


async def ask_for_logins_without_end(wait):
    async with wait.timeout(10):
        while True:
            wait.begin()
            await asyncio.sleep(7)


async def test_a_login_makes_a_timeout_longer_only_once():
    wait = LoginWait("notes")
    began = clock.now()
    with pytest.raises(BoxError) as error:
        await ask_for_logins_without_end(wait)
    assert (error.value.code, clock.now() - began) == ("login_required", pytest.approx(LOGIN_WAIT_SEC))

    with pytest.raises(TimeoutError):
        await ask_for_logins_without_end(wait)
    assert clock.now() - began == pytest.approx(LOGIN_WAIT_SEC + 10)
