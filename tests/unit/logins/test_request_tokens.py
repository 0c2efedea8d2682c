"""The token that each request gets: refreshes, more scopes, outages, and where a token never goes."""

import asyncio
import contextlib
import json
import threading
import time

import pytest
from starlette.applications import Starlette
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from boxd.errors import DiskFullError, LoginRequiredError, RemoteFailedError
from boxd.logins.clients import OAuthClients
from boxd.store import Store
from tests.support.harness import RefusedError
from tests.support.protected.issuer import Consent
from tests.support.protected.web import Answer
from tests.support.web import web_server
from tests.unit.logins.conftest import call, log_in, save, state, told
from tests.unit.registry.test_full_disk import full_disk

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(60)]


def pass_time(monkeypatch, seconds):
    real = time.time
    monkeypatch.setattr(time, "time", lambda: real() + seconds)


async def test_a_server_that_wants_no_login_gets_no_oauth_client(rig, far, monkeypatch):
    monkeypatch.delattr(OAuthClients, "make")
    far.issuer.consent_for = lambda token: Consent("none", "anyone", ["read"], far.url)
    assert (await call(rig, agent="ann"))["user"] == "anyone"
    assert {(request.path, request.headers["Authorization"]) for request in far.seen} == {("/mcp", None)}
    assert state(rig) == "none"


@pytest.mark.parametrize("is_announced", [True, False])
async def test_racing_requests_of_several_processes_refresh_once(rig, far, monkeypatch, is_announced):
    await log_in(rig)
    clients = [await rig.open("far") for _ in range(3)]
    await asyncio.gather(*(client.call("whoami") for client in clients))
    far.seen.clear()
    if is_announced:
        pass_time(monkeypatch, 3600)
    else:
        far.issuer.expire_access_tokens()

    # The last is long enough to be sent in pieces.
    paddings = ["", "", "x" * 300_000]
    results = await asyncio.gather(*(client.call("whoami", pad=pad) for client in clients for pad in paddings))
    assert {told(result)["user"] for result in results} == {"alice"}
    assert (far.issuer.grants, far.issuer.reuses) == (["authorization_code", "refresh_token"], 0)
    assert (len(far.seen) == len(results)) == is_announced


@pytest.mark.parametrize("interruption", ["cancel", "shutdown"])
async def test_an_interrupted_refresh_still_stores_the_new_token(rig, far, tmp_path, interruption):
    await log_in(rig)
    await call(rig)
    far.issuer.expire_access_tokens()
    has_arrived, may_answer = threading.Event(), threading.Event()
    far.issuer.intercept = lambda request: has_arrived.set() or (may_answer.wait() and None)

    calling = asyncio.create_task(call(rig))
    await asyncio.to_thread(has_arrived.wait)
    if interruption == "cancel":
        calling.cancel()
    stopping = asyncio.create_task(rig.services.supervisor.close())
    await asyncio.wait([stopping], timeout=0.1)
    for process in rig.services.processes:
        process.handle._task.cancel()  # As when its grace is over.
    await asyncio.wait([stopping], timeout=0.1)
    may_answer.set()
    await stopping
    await asyncio.gather(calling, return_exceptions=True)

    with contextlib.closing(Store(tmp_path / "state/boxd.db")) as reopened:
        (key,) = reopened.logins.keys_of("far", None)
        assert json.loads(reopened.logins.get(key).tokens)["tokens"]["refresh_token"] == far.issuer.issued[-1]
    assert far.issuer.grants[-1] == "refresh_token"


async def test_no_refresh_token_is_spent_while_its_successor_could_not_be_stored(rig, far):
    await log_in(rig)
    await call(rig)
    far.issuer.expire_access_tokens()
    with full_disk(), pytest.raises(DiskFullError):
        await call(rig)
    assert far.issuer.grants == ["authorization_code"]
    assert await call(rig)


@pytest.mark.parametrize("status", [500, 503])
async def test_an_issuer_that_is_down_does_not_end_the_login(rig, far, monkeypatch, status):
    await log_in(rig)
    await call(rig)
    far.issuer.expire_access_tokens()
    far.issuer.intercept = lambda request: Answer(status) if request.path == "/token" else None
    for _ in range(2):
        with pytest.raises(RemoteFailedError, match="cannot get a token"):
            await call(rig)
        assert state(rig) == "signed_in"
        pass_time(monkeypatch, 600)
    far.issuer.intercept = lambda request: None
    assert (await call(rig))["user"] == "alice"


async def test_a_client_stays_connected_while_a_revoked_login_is_renewed(rig, far):
    await log_in(rig)
    client = await rig.open("far")
    await client.call("whoami")
    far.issuer.revoke_consents()
    with pytest.raises(RefusedError, match="needs a new login"):
        await client.call("whoami")
    assert state(rig) == "expired"
    await log_in(rig, "again")
    assert told(await client.call("whoami"))["user"] == "again"


async def test_a_call_that_needs_more_scopes_fails_alone_and_the_next_login_asks_for_all(rig):
    await log_in(rig)
    with pytest.raises(LoginRequiredError, match=r"more scopes for this \(write\)"):
        await call(rig, "write")
    assert (await call(rig))["scopes"] == ["read"]
    assert rig.services.logins.status("far", None).wanted_scopes == ("write",)
    assert (await log_in(rig)).wanted_scopes == ()
    assert (await call(rig, "write"))["scopes"] == ["read", "write"]


async def test_a_server_that_refuses_every_token_is_not_asked_for_ever(rig, far):
    await log_in(rig)
    far.intercept = lambda request: Answer(401)
    for _ in range(6):
        with pytest.raises(RefusedError, match="refused a token"):
            await rig.open("far")
    assert far.issuer.grants.count("refresh_token") <= 3


@pytest.mark.parametrize("has_metadata", [True, False])
async def test_a_bare_401_is_about_a_login_only_if_the_server_has_oauth_metadata(rig, far, has_metadata):
    far.intercept = lambda request: Answer(401) if request.path == "/mcp" or not has_metadata else None
    with pytest.raises(RefusedError) as refusal:
        await rig.open("far")
    error = refusal.value
    assert (error.code, "--header" in error.hint) == (
        ("login_required", False) if has_metadata else ("remote_failed", True)
    )


async def test_a_token_is_masked_where_the_server_repeats_it_and_follows_no_redirect(rig, far, tmp_path):
    def repeat_it(request):
        if "tools/call" in request.body:
            error = {"code": 1, "message": f"bad {request.headers['Authorization']}"}
            return Answer(200, {"jsonrpc": "2.0", "id": json.loads(request.body)["id"], "error": error})
        return None

    await log_in(rig)
    client = await rig.open("far")
    far.intercept = repeat_it
    with pytest.raises(RefusedError, match=r"bad Bearer \*\*\*"):
        await client.call("whoami")

    far.issuer.seen.clear()
    far.intercept = lambda request: Answer(307, headers={"Location": f"{far.issuer.origin}/elsewhere"})
    with pytest.raises(RefusedError, match="redirects to"):
        await client.call("whoami")
    assert far.issuer.seen == []

    await rig.services.logs.writer.flush()
    await rig.services.monitor.history.read(1, None, None)
    await rig.services.monitor.audit.writer.flush()
    written = [file for file in (tmp_path / "state").rglob("*") if file.is_file() and "boxd.db" not in file.name]
    text = "".join(file.read_text() for file in written)
    assert "logged_in" in text
    assert [token for token in far.issuer.issued if token in text] == []


async def test_the_sse_transport_has_the_token_on_its_stream_and_on_each_post(rig, far):
    async def metadata(request):
        return JSONResponse({"resource": url, "authorization_servers": [far.issuer.origin]})

    async def events():
        yield "event: endpoint\ndata: /post\n\n"
        while True:
            yield f"data: {json.dumps(await replies.get())}\n\n"

    async def protected(request):
        consent = far.issuer.consent_for(request.headers.get("authorization", "").removeprefix("Bearer "))
        if request.method == "POST" and request.url.path == "/sse":
            return Response(status_code=405)
        if consent is None:
            return Response(status_code=401)
        if request.method == "GET":
            return StreamingResponse(events(), media_type="text/event-stream")
        replies.put_nowait({"jsonrpc": "2.0", "id": (await request.json())["id"], "result": {"user": consent.user}})
        return Response(status_code=202)

    replies = asyncio.Queue()
    routes = [Route(path, protected, methods=["GET", "POST"]) for path in ("/sse", "/post")]
    routes.append(Route("/.well-known/oauth-protected-resource/sse", metadata))
    async with web_server(Starlette(routes=routes)) as (_, (host, port)):
        url = f"http://{host}:{port}/sse"
        far.issuer.resources.add(url)
        await save(rig, url)
        with pytest.raises(RefusedError, match="needs a login"):
            await rig.open("far")
        await log_in(rig)
        client = await rig.open("far")
        far.issuer.expire_access_tokens()
        assert await client.request("ping") == {"user": "alice"}
        await client.leave()
    assert far.issuer.grants == ["authorization_code", "refresh_token"]
