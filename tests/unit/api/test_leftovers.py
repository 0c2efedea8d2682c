"""The daemon freezes old objects, so a cycle would keep an ended request or task for a long time."""

import asyncio

import pytest

from boxd.api.served_requests import ServedRequest, ServedRequests, report_idleness
from boxd.tasks import first_of, is_done_within
from tests.support.cycles import garbage_types

pytestmark = pytest.mark.anyio


async def test_an_ended_request_is_freed_without_a_garbage_collection():
    async def app(scope, receive, send):
        report_idleness(lambda: send and None)

    with garbage_types() as types:
        await asyncio.create_task(ServedRequests().serve(ServedRequest(None, "tenant"), app, {}, None, None))
        await asyncio.sleep(0)
    assert ServedRequest not in types


@pytest.mark.parametrize("wait", [first_of, lambda work: is_done_within(60, work)])
async def test_a_cancelled_task_is_freed_without_a_garbage_collection(wait):
    with garbage_types() as types:
        task = asyncio.create_task(wait(asyncio.sleep(60)))
        await asyncio.sleep(0.01)
        task.cancel()
        await asyncio.wait([task])
        del task
        await asyncio.sleep(0)
    assert asyncio.Task not in types
