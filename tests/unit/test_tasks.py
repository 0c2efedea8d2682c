import asyncio

import pytest

from boxd.tasks import first_of

pytestmark = pytest.mark.anyio


async def wait_for_ever(cleaned_up):
    try:
        await asyncio.Event().wait()
    finally:
        await asyncio.sleep(0)
        cleaned_up.append(True)


async def test_the_first_result_is_given_once_the_others_are_over():
    cleaned_up = []
    assert await first_of(wait_for_ever(cleaned_up), asyncio.sleep(0, "first")) == "first"
    assert cleaned_up == [True]


async def test_an_error_is_raised_as_it_is_and_not_in_a_group():
    async def fail():
        raise KeyError("first")

    cleaned_up = []
    with pytest.raises(KeyError, match="first"):
        await first_of(wait_for_ever(cleaned_up), fail())
    assert cleaned_up == [True]


async def test_cancelling_it_cancels_them_all():
    cleaned_up = []
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(first_of(wait_for_ever(cleaned_up), wait_for_ever(cleaned_up)), 0.05)
    assert cleaned_up == [True, True]
