"""A session of Streamable HTTP, with the test in the place of the relay."""

import asyncio
import contextlib
import json

import httpx2
import pytest
from starlette.requests import Request

from boxd.api.streamable.posts import HttpRefusalError
from boxd.api.streamable.sessions import HttpSession
from boxd.protocol.messages import dump, notification, request, result_reply
from tests.support.web import web_server

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(60)]

CALL = request(1, "tools/call", {"name": "a"})
NOTE = notification("notifications/message", {"data": "a"})


@contextlib.asynccontextmanager
async def open_session(idle_sec=60):
    """Gives an HTTP client and the session's transport."""
    session = HttpSession(None, "target", idle_sec)

    async def app(scope, receive, send):
        incoming = Request(scope, receive)
        try:
            await session.handle(incoming, await incoming.body(), scope, receive, send)
        except HttpRefusalError as refusal:
            await refusal.response(scope, receive, send)

    async with (
        web_server(app) as (_, (host, port)),
        httpx2.AsyncClient(base_url=f"http://{host}:{port}", trust_env=False, timeout=None) as http,
    ):
        running = asyncio.create_task(session.run(lambda _: asyncio.Event().wait()))
        try:
            yield http, session.transport
        finally:
            session.transport.close()
            await running


async def post_and_receive(http, transport, message):
    """Gives a task for the response."""
    posting = asyncio.create_task(http.post("/", json=message))
    assert json.loads((await transport.receive()).text) == message
    return posting


def messages_in(response):
    if response.headers["content-type"] == "application/json":
        return [response.json()]
    return [event.json() for event in httpx2.EventSource(response)]


async def test_a_prompt_result_is_plain_json_and_one_with_something_before_it_is_a_stream():
    async with open_session() as (http, transport):
        posting = await post_and_receive(http, transport, CALL)
        transport.send_reply(1, dump(result_reply(1, {})), is_error=False)
        assert (await posting).json() == result_reply(1, {})

        posting = await post_and_receive(http, transport, CALL)
        await transport.send(json.dumps(NOTE, indent=1), 1)
        transport.send_reply(1, dump(result_reply(1, {})), is_error=False)
        assert messages_in(await posting) == [NOTE, result_reply(1, {})]


async def test_a_cancelled_request_and_one_that_outlasts_its_session_are_both_answered():
    async with open_session() as (http, transport):
        cancelled = await post_and_receive(http, transport, CALL)
        outlasting = await post_and_receive(http, transport, CALL | {"id": "other"})
        cancelling = await post_and_receive(http, transport, notification("notifications/cancelled", {"requestId": 1}))
        assert (await cancelling).status_code == 202
        assert messages_in(await cancelled)[0]["error"]["code"] == -32800
        assert (await http.delete("/")).status_code == 200
        (reply,) = messages_in(await outlasting)
        assert (reply["id"], reply["error"]["message"]) == ("other", "The session has ended.")
        assert (await http.post("/", json=CALL)).status_code == 404


async def test_one_get_carries_what_belongs_to_no_request_and_keeps_the_session_from_being_idle():
    async with open_session(idle_sec=1) as (http, transport):
        async with http.stream("GET", "/") as listening:
            assert (await http.get("/")).status_code == 409
            await asyncio.sleep(1.5)
            await transport.send(dump(NOTE), None)
            async with contextlib.aclosing(aiter(httpx2.EventSource(listening))) as events:
                assert (await anext(events)).json() == NOTE
        await transport.closed.wait()


async def test_a_client_that_has_hung_up_does_not_hold_up_the_server():
    async with open_session() as (http, transport):
        posting = await post_and_receive(http, transport, CALL)
        posting.cancel()
        for _ in range(100):
            await transport.send(dump(notification("notifications/message", {"data": "x" * 2**18})), 1)
        assert transport.open_requests() == []


async def test_work_that_only_its_request_bounds_outlasts_the_client_but_not_the_request():
    async with open_session() as (http, transport):
        transport.bounds_the_work = True
        posting = await post_and_receive(http, transport, CALL)
        posting.cancel()
        for _ in range(100):
            await transport.send(dump(notification("notifications/message", {"data": "x" * 2**18})), 1)
        assert [each.id for each in transport.open_requests()] == [1]

        same_id = asyncio.create_task(http.post("/", json=CALL))
        assert json.loads((await transport.receive()).text) == notification("notifications/cancelled", {"requestId": 1})
        assert json.loads((await transport.receive()).text) == CALL
        transport.send_reply(1, dump(result_reply(1, {})), is_error=False)
        assert messages_in(await same_id) == [result_reply(1, {})]


@pytest.mark.parametrize("no_id", [None, 1.5, True])
async def test_a_cancellation_that_stops_no_work_ends_no_request(no_id):
    async with open_session() as (http, transport):
        posting = await post_and_receive(http, transport, CALL | {"id": str(no_id)})
        await (await post_and_receive(http, transport, notification("notifications/cancelled", {"requestId": no_id})))
        transport.send_reply(str(no_id), dump(result_reply(str(no_id), {})), is_error=False)
        assert messages_in(await posting) == [result_reply(str(no_id), {})]


async def test_ids_that_the_sdk_takes_for_the_same_cannot_both_have_work_running():
    async with open_session() as (http, transport):
        transport.bounds_the_work = True
        first = await post_and_receive(http, transport, CALL)
        second = asyncio.create_task(http.post("/", json=CALL | {"id": "01"}))
        assert (await transport.receive()).message.method == "notifications/cancelled"
        assert messages_in(await first)[0]["error"]["code"] == -32800
        transport.close()
        await second


async def test_a_post_that_is_not_one_valid_message_is_refused():
    as_json = {"Content-Type": "application/json"}
    refused = [
        (b"{", as_json, 400, -32700),
        (b'"\xff"', as_json, 400, -32700),
        (dump([CALL]), as_json, 400, -32600),
        (dump(CALL | {"id": None}), as_json, 400, -32600),
        (dump(CALL | {"id": 1.5}), as_json, 400, -32600),
        (dump(CALL | {"params": []}), as_json, 400, -32600),
        (dump(CALL), {"Content-Type": "text/plain"}, 415, -32600),
        (dump(CALL), as_json | {"Accept": "application/json"}, 406, -32600),
    ]
    async with open_session() as (http, _):
        for body, headers, status, code in refused:
            response = await http.post("/", content=body, headers=headers)
            assert (body, response.status_code, response.json()["error"]["code"]) == (body, status, code)
