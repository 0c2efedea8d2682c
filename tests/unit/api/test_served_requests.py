"""Which requests are let in, and how one is ended in the middle of its response."""

import asyncio
import contextlib

import httpx2
import pytest

from boxd.api.served_requests import ServedRequest, ServedRequests, current_request
from boxd.errors import CapacityError
from boxd.tenants import Tenant
from tests.support.web import web_server

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(60)]

TENANT = Tenant("agent", "a")


@pytest.fixture
async def admit():
    """Lets a request in under these limits, and serves it until it is ended."""
    served = ServedRequests()
    tasks = []

    async def wait(*_):
        await asyncio.Event().wait()

    async def discard(_):
        pass

    async def admitted(limit, own_limit, **options):
        request = ServedRequest(None, TENANT, **options)
        served.make_room(request, limit, own_limit, is_admin=False)
        tasks.append(asyncio.create_task(served.serve(request, wait, {"type": "http"}, None, discard)))
        await asyncio.sleep(0)
        return request

    yield admitted
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def test_listening_does_not_count_against_an_agents_own_limit(admit):
    listeners = [await admit(10, 1, only_listens=True)]
    await admit(10, 1)
    listeners.append(await admit(10, 1, only_listens=True))
    with pytest.raises(CapacityError, match="It has 1, and"):
        await admit(10, 1)
    assert [listener.ended_with for listener in listeners] == [None, None]


async def test_at_the_daemons_limit_a_tenants_oldest_listener_gives_way_to_its_call(admit):
    oldest = await admit(2, None, only_listens=True, began_at=1)
    newer = await admit(2, None, only_listens=True, began_at=2)
    with pytest.raises(CapacityError):
        await admit(2, None, only_listens=True)
    await admit(2, None)
    assert (oldest.ended_with.code, newer.ended_with) == ("capacity", None)


async def test_only_a_few_requests_are_let_in_past_a_limit():
    served = ServedRequests()
    refusal = CapacityError("There is no room.", "Wait.")
    released = asyncio.Event()

    async def overdraw():
        request = ServedRequest(None, TENANT)
        served.overdraw(request, refusal)
        await served.serve(request, lambda *_: released.wait(), {"type": "http"}, None, None)

    admitted = [asyncio.create_task(overdraw()) for _ in range(8)]
    await asyncio.sleep(0)
    with pytest.raises(CapacityError):
        await overdraw()
    released.set()
    await asyncio.gather(*admitted)
    await overdraw()


@pytest.mark.parametrize(
    ("content_type", "is_told"),
    [("application/json", False), ("application/x-ndjson", True), ("text/event-stream; charset=utf-8", True)],
)
async def test_an_error_is_added_only_to_a_body_that_has_room_for_it(content_type, is_told):
    async def respond(scope, receive, send):
        headers = [(b"content-type", content_type.encode())]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": b"begun\n", "more_body": True})
        current_request().end(CapacityError("It gave way.", "Try again."))
        await asyncio.Event().wait()

    async def app(scope, receive, send):
        await ServedRequests().serve(ServedRequest(None), respond, scope, receive, send)

    body = b""
    async with web_server(app) as (_, (host, port)), httpx2.AsyncClient(trust_env=False) as http:
        with contextlib.nullcontext() if is_told else pytest.raises(httpx2.RemoteProtocolError):
            async with http.stream("GET", f"http://{host}:{port}") as response:
                async for piece in response.aiter_raw():
                    body += piece
    assert (body.startswith(b"begun\n"), b"It gave way." in body) == (True, is_told)
