import asyncio
from types import SimpleNamespace

import pytest

from boxd.errors import NotFoundError, RegistryUnavailableError
from boxd.marketplace.mcp_registry.cache import FRESH_SEC, MAX_CACHE_BYTES, STALE_SEC, RegistryCache
from boxd.marketplace.mcp_registry.records import RegistryAnswer, StaleAnswer
from tests.support.virtual_time import VirtualTimeLoop

pytestmark = pytest.mark.anyio

DOWN = RegistryUnavailableError("It is down.")


@pytest.fixture
def anyio_backend():
    return "asyncio", {"loop_factory": VirtualTimeLoop}


def answer_of(size):
    return RegistryAnswer(records=(SimpleNamespace(server_json="x" * size),))


async def ask(cache, outcome, question="question", refresh=False):
    """`outcome` is what the registry would answer, or how it would fail."""

    async def fetch():
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    return await cache.answer(question, fetch, refresh=refresh)


async def test_an_answer_is_reused_until_it_is_no_longer_fresh():
    cache = RegistryCache()
    await ask(cache, answer_of(1))
    await asyncio.sleep(FRESH_SEC - 1)
    assert await ask(cache, answer_of(2)) == answer_of(1)
    await asyncio.sleep(1)
    assert await ask(cache, answer_of(2)) == answer_of(2)


async def test_an_old_answer_stands_in_for_a_day_and_says_so():
    cache = RegistryCache()
    await ask(cache, answer_of(1))
    await asyncio.sleep(STALE_SEC - 1)
    assert (await ask(cache, DOWN)).stale == StaleAnswer(age_sec=STALE_SEC - 1, reason="It is down.")
    await asyncio.sleep(1)
    with pytest.raises(RegistryUnavailableError):
        await ask(cache, DOWN)


async def test_what_the_registry_no_longer_has_does_not_come_back_in_an_outage():
    cache = RegistryCache()
    await ask(cache, answer_of(1))
    with pytest.raises(NotFoundError):
        await ask(cache, NotFoundError("It is gone."), refresh=True)
    with pytest.raises(RegistryUnavailableError):
        await ask(cache, DOWN)


async def test_the_oldest_answer_gives_way_but_not_to_one_that_cannot_fit():
    cache = RegistryCache()
    for question in ("first", "second", "third"):
        await ask(cache, answer_of(MAX_CACHE_BYTES // 3), question)
    await ask(cache, answer_of(MAX_CACHE_BYTES), "huge")

    for question in ("second", "third"):
        assert (await ask(cache, DOWN, question)).stale is None
    for question in ("first", "huge"):
        with pytest.raises(RegistryUnavailableError):
            await ask(cache, DOWN, question)
