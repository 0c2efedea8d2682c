import asyncio

import pytest

from boxd.tasks import Wakeup, first_of, in_background, is_done_within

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


async def test_background_work_is_over_when_its_block_has_ended():
    cleaned_up = []
    async with in_background(wait_for_ever(cleaned_up)):
        await asyncio.sleep(0)
        assert not cleaned_up
    assert cleaned_up == [True]


async def test_only_its_own_time_running_out_makes_work_late():
    async def time_out():
        raise TimeoutError

    cleaned_up = []
    assert await is_done_within(None, asyncio.sleep(0))
    assert not await is_done_within(0.001, wait_for_ever(cleaned_up))
    assert cleaned_up == [True]
    with pytest.raises(TimeoutError):
        await is_done_within(30, time_out())


async def test_a_wakeup_lets_each_waiter_go_only_once_its_condition_holds():
    wakeup = Wakeup()
    items = []
    for_one = asyncio.create_task(wakeup.wait_until(lambda: items))
    for_two = asyncio.create_task(wakeup.wait_until(lambda: len(items) == 2))
    await asyncio.sleep(0)
    items.append(1)
    wakeup.notify()
    await for_one
    assert not for_two.done()
    items.append(2)
    wakeup.notify()
    await for_two
