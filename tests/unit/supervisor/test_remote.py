"""The connection to a remote server, against servers that do what the SDK's own cannot be made to."""

import asyncio
import contextlib
import json
from ipaddress import ip_address

import pytest
from starlette.applications import Starlette
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from boxd.logins import TrustedCertificates
from boxd.logins.sdk import network
from boxd.policy.plan import RemotePlan
from boxd.protocol.messages import dump, notification, request, result_reply
from boxd.protocol.versions import ENVELOPE, INITIALIZE_PARAMS
from boxd.supervisor.remote import Remote
from tests.support.web import web_server

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(60)]

HANDSHAKE = request(0, "initialize", INITIALIZE_PARAMS)
CALL = request(1, "tools/call", {"name": "a"})
NOTE = notification("notifications/message", {"data": "a"})


def events(text):
    return Response(text, media_type="text/event-stream")


def with_a_session(answer):
    """A server that answers the handshake itself, and leaves every other HTTP request to `answer`."""

    async def endpoint(incoming):
        message = await incoming.json() if incoming.method == "POST" else {}
        if message.get("method") == "initialize":
            return JSONResponse(result_reply(0, {"protocolVersion": "2025-06-18"}), headers={"Mcp-Session-Id": "s"})
        return await answer(incoming, message)

    return endpoint


@contextlib.asynccontextmanager
async def connected(endpoint, *first_messages, public_name=None):
    app = Starlette(routes=[Route("/", endpoint, methods=["GET", "POST", "DELETE"])])
    async with web_server(app) as (_, (host, port)):
        url = f"http://{public_name or host}:{port}/"
        plan = RemotePlan("a", host, url, {}, 30, (), is_public_only=bool(public_name))
        async with Remote(plan, 1000, {}, TrustedCertificates()).opened() as remote:
            with contextlib.closing(remote):
                send(remote, *first_messages)
                yield remote


def send(remote, *messages):
    remote.stdin.write("".join(dump(message) + "\n" for message in messages).encode())


async def receive(remote):
    return json.loads(await remote.stdout.readline())


async def test_a_session_is_named_on_each_request_listened_to_and_ended():
    async def answer(incoming, message):
        seen.add((incoming.method, incoming.headers["mcp-session-id"], incoming.headers["mcp-protocol-version"]))
        return events(f"data: {dump(NOTE)}\n\n") if incoming.method == "GET" else Response(status_code=202)

    seen = set()
    async with connected(with_a_session(answer), HANDSHAKE, notification("notifications/initialized")) as remote:
        assert (await receive(remote))["id"] == 0
        assert await receive(remote) == NOTE
        await remote.stop(30)
    assert seen == {(method, "s", "2025-06-18") for method in ("POST", "GET", "DELETE")}


async def test_a_stream_that_ends_early_is_taken_up_after_its_last_event():
    async def answer(incoming, message):
        if incoming.method == "POST":
            return events(f"id: 7\nretry: 1\ndata: {dump(NOTE)}\n\n")
        return events(f"data: {dump(result_reply(1, {'after': incoming.headers['last-event-id']}))}\n\n")

    async with connected(with_a_session(answer), HANDSHAKE, CALL) as remote:
        await receive(remote)
        assert [await receive(remote), await receive(remote)] == [NOTE, result_reply(1, {"after": "7"})]


@pytest.mark.parametrize("brings_news", [False, True])
async def test_a_stream_that_keeps_breaking_is_given_up_unless_it_brings_new_events(brings_news):
    resumptions = []

    async def broken_stream(event_id):
        yield f"id: {event_id}\nretry: 1\ndata:\n\n"
        raise ConnectionError

    async def answer(incoming, message):
        if incoming.method == "GET" and "last-event-id" not in incoming.headers:
            return Response(status_code=405)
        if incoming.method == "GET":
            resumptions.append(incoming.headers["last-event-id"])
        if len(resumptions) == 10:
            return events(f"data: {dump(result_reply(1, {}))}\n\n")
        event_id = len(resumptions) if brings_news else 0
        return StreamingResponse(broken_stream(event_id), media_type="text/event-stream")

    async with connected(with_a_session(answer), HANDSHAKE, CALL) as remote:
        await receive(remote)
        reply = await receive(remote)
    assert ("result" in reply) == brings_news


@pytest.mark.parametrize(
    ("response", "said"),
    [
        (events(": nothing\n\n"), "without a reply"),
        (events("id: 1\nretry: 1\ndata:\n\n"), "without a reply"),
        (events("data: <html>\n\n"), "no JSON-RPC message"),
        (events(f"data: {'x' * 3000}\n\n"), "max_message_mb"),
        (JSONResponse(result_reply(1, {"text": "x" * 3000})), "max_message_mb"),
        (Response(status_code=202), "no JSON-RPC reply"),
        (Response("Busy", 503), "HTTP 503"),
    ],
)
async def test_a_request_that_gets_no_reply_fails_alone(response, said):
    async def answer(incoming, message):
        if incoming.method == "GET":
            return Response(status_code=405)
        return response if message["id"] == 1 else JSONResponse(result_reply(2, {}))

    async with connected(with_a_session(answer), HANDSHAKE, CALL) as remote:
        await receive(remote)
        error = (await receive(remote))["error"]
        assert (error["data"]["code"], said in error["message"]) == ("remote_failed", True)
        send(remote, CALL | {"id": 2})
        assert await receive(remote) == result_reply(2, {})


@pytest.mark.parametrize(
    ("response", "said"),
    [
        (Response(status_code=404), "has ended the session"),
        (Response("No valid session ID", 400), "has ended the session"),
        (Response(status_code=401), "refused the credentials"),
        (Response(headers={"Content-Encoding": "gzip"}), "compressed its reply"),
        (Response(status_code=307, headers={"Location": "/"}), "redirects in a loop"),
    ],
)
async def test_a_refusal_that_every_request_would_get_ends_the_connection(response, said):
    async def answer(incoming, message):
        return response

    async with connected(with_a_session(answer), HANDSHAKE, CALL) as remote:
        await remote.wait()
        assert said in remote.ending("start").message


async def test_a_request_of_2026_07_28_is_cancelled_by_hanging_up():
    async def endpoint(incoming):
        async def stream():
            try:
                yield f"data: {dump(NOTE)}\n\n"
                await asyncio.Event().wait()
            finally:
                hung_up.set()

        methods.append((await incoming.json())["method"])
        return StreamingResponse(stream(), media_type="text/event-stream")

    methods = []
    hung_up = asyncio.Event()
    async with connected(endpoint, request(1, "tools/call", {"name": "a", "_meta": ENVELOPE})) as remote:
        assert await receive(remote) == NOTE
        send(remote, notification("notifications/cancelled", {"requestId": 1}))
        await hung_up.wait()
    assert methods == ["tools/call"]


async def test_an_sse_server_cannot_have_messages_posted_to_another_origin():
    async def endpoint(incoming):
        if incoming.method == "POST":
            posts.append(incoming.url.hostname)
            return Response(status_code=405)
        return events(f"event: endpoint\ndata: http://localhost:{incoming.url.port}/\n\n")

    posts = []
    async with connected(endpoint, HANDSHAKE) as remote:
        await remote.wait()
        assert "no endpoint at its own address" in remote.ending("start").message
    assert posts == ["127.0.0.1"]


async def test_a_server_that_must_be_public_is_reached_only_while_its_address_is(monkeypatch):
    async def answer(incoming, message):
        return JSONResponse(result_reply(1, {"host": incoming.url.hostname}))

    async def resolve(host):
        return [ip_address("127.0.0.1")]

    monkeypatch.setattr(network, "resolve", resolve)
    monkeypatch.setattr(network, "address_kind", lambda *_: "public")
    monkeypatch.setenv("no_proxy", "*")
    async with connected(with_a_session(answer), HANDSHAKE, CALL, public_name="mcp.example.com") as remote:
        assert (await receive(remote))["id"] == 0
        assert (await receive(remote))["result"] == {"host": "mcp.example.com"}
        monkeypatch.setattr(network, "address_kind", lambda *_: "private")
        send(remote, CALL)
        await remote.wait()
        assert remote.ending("run").code == "profile_violation"
