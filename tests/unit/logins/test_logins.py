"""Whose a login is, and what follows when it begins and ends."""

import asyncio
import contextlib
import json
import threading
from functools import partial
from unittest.mock import Mock

import httpx2
import pytest

from boxd.backup import swapping
from boxd.backup.database_copy import copy_database
from boxd.catalog.trials import Trial
from boxd.diagnostics import LogIn
from boxd.errors import (
    ConflictError,
    DiskFullError,
    InvalidRequestError,
    LoginFailedError,
    LoginRequiredError,
    NotFoundError,
    RateLimitedError,
    RemoteFailedError,
)
from boxd.logins import pending
from boxd.model.server import ServerSpec
from boxd.provision.home_names import Origin
from boxd.store import Store
from boxd.supervisor.process_table import wait_for_all
from boxd.telemetry.progress import ignore_event
from tests.support.harness import RefusedError
from tests.support.protected import approve
from tests.support.protected.web import Answer
from tests.unit.logins.conftest import REDIRECT_URI, call, log_in, offer, save, state, told
from tests.unit.registry.test_full_disk import full_disk

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(60)]


async def test_each_agent_has_its_own_login_and_its_own_lists(rig):
    assert state(rig) == "none"
    assert (await offer(rig, "ann")).error.fixes == (LogIn("far", "ann"),)
    assert (await offer(rig)).error.fixes == (LogIn("far"),)
    assert state(rig) == "signed_out"

    await log_in(rig, "operator")
    assert len((await offer(rig)).entries) == 2
    refused = await offer(rig, "ann")
    assert (refused.entries, refused.error.fixes) == ({}, (LogIn("far", "ann"),))
    assert rig.services.supervisor.last_failure("far") is None

    await log_in(rig, "ann", "ann")
    assert len((await offer(rig, "ann")).entries) == 2
    assert [(await call(rig, agent=agent))["user"] for agent in (None, "ann")] == ["operator", "ann"]
    assert not (await offer(rig, "bob")).entries
    with pytest.raises(LoginRequiredError):
        await call(rig, agent="bob")
    assert [state(rig, agent) for agent in (None, "ann", "bob")] == ["signed_in", "signed_in", "signed_out"]


async def test_a_tool_that_only_one_user_has_is_held_until_it_is_trusted(rig, far):
    def one_more_for_ann(request):
        consent = far.issuer.consent_for(request.headers.get("Authorization", "").removeprefix("Bearer "))
        if consent and consent.user == "ann" and "tools/list" in request.body:
            answer = far.answer(request)
            answer.body["result"]["tools"].append({"name": "secret", "inputSchema": {"type": "object"}})
            return answer
        return None

    far.intercept = one_more_for_ann
    for agent in ("bob", "ann"):
        await log_in(rig, agent, agent)
        assert len((await offer(rig, agent)).entries) == 2
    await rig.services.review.trust("far", None)
    assert [len((await offer(rig, agent)).entries) for agent in ("ann", "bob")] == [3, 2]


async def test_a_server_at_which_only_agents_are_logged_in_can_be_reviewed(rig):
    with pytest.raises(LoginRequiredError):
        await rig.services.review.differences("far")
    await log_in(rig, "ann", "ann")
    await offer(rig, "ann")
    await wait_for_all(list(rig.services.processes))
    assert await rig.services.review.trust("far", None) == []


async def test_a_logout_revokes_and_stops_only_that_login(rig, far):
    for agent in ("ann", "bob"):
        await log_in(rig, agent, agent)
        await offer(rig, agent)
    ann, bob = [await rig.open("far", agent) for agent in ("ann", "bob")]

    result = await rig.services.logins.logout("far", "ann")
    assert (result.was_signed_in, result.was_revoked) == (True, True)
    assert [consent.is_revoked for consent in far.issuer.consents] == [True, False]
    assert (await ann.ending()).code == "stopped"
    assert not (await offer(rig, "ann")).entries
    assert told(await bob.call("whoami"))["user"] == "bob"
    assert not (await rig.services.logins.logout("far", "ann")).was_signed_in


async def test_a_logout_works_without_the_issuer_and_on_a_full_disk(rig, far, tmp_path):
    await log_in(rig)
    far.issuer.intercept = lambda request: Answer(503)
    assert not (await rig.services.logins.logout("far", None)).was_revoked
    stored = b"".join(file.read_bytes() for file in (tmp_path / "state").glob("boxd.db*"))
    assert [token for token in far.issuer.issued if token.encode() in stored] == []

    far.issuer.intercept = lambda request: None
    await log_in(rig)
    with full_disk(), pytest.raises(DiskFullError):
        await rig.services.logins.logout("far", None)
    assert far.issuer.consents[-1].is_revoked
    assert state(rig) != "signed_in"


async def test_a_logout_that_waits_for_the_issuer_spares_a_later_login(rig, far):
    def be_slow_to_revoke(request):
        if request.path == "/revoke":
            has_arrived.set()
            may_answer.wait()

    await log_in(rig)
    has_arrived, may_answer = threading.Event(), threading.Event()
    far.issuer.intercept = be_slow_to_revoke
    logging_out = asyncio.create_task(rig.services.logins.logout("far", None))
    await asyncio.to_thread(has_arrived.wait)
    await log_in(rig, "again")
    may_answer.set()
    assert (await logging_out).was_revoked
    assert (await call(rig))["user"] == "again"


async def test_a_login_is_of_no_use_while_the_spec_names_another_issuer(rig, far):
    await log_in(rig)
    await save(rig, far.url, oauth={"issuer": far.origin})
    with pytest.raises(LoginRequiredError, match="since its oauth settings have changed"):
        await call(rig)
    assert state(rig) == "expired"
    await save(rig, far.url, oauth={"issuer": f"{far.issuer.origin}/"})
    assert (state(rig), (await call(rig))["user"]) == ("signed_in", "alice")


@pytest.mark.parametrize("change", ["url", "server", "agent"])
async def test_a_login_ends_with_its_url_its_server_and_its_agent(rig, far, change, tmp_path):
    await log_in(rig, "ann", "ann")
    await save(rig, far.url, tool_timeout_sec=5)
    assert state(rig, "ann") == "signed_in"
    unfinished = await rig.services.logins.start("far", "ann", REDIRECT_URI)

    if change == "url":
        await save(rig, far.url + "/other")
    elif change == "server":
        await rig.remove("far")
    else:
        await rig.services.agents.remove("ann")
    await save(rig, far.url)
    await rig.save_agent("ann", far={})

    with pytest.raises(LoginFailedError):
        await rig.services.logins.finish(unfinished, approve(unfinished.url))
    with pytest.raises(LoginRequiredError):
        await call(rig, agent="ann")
    with contextlib.closing(Store(tmp_path / "state/boxd.db")) as reopened:
        assert not reopened.logins.has_any("far")


async def test_tokens_that_come_after_their_agent_was_replaced_are_not_stored(rig, far):
    def replace_the_agent(request):
        if request.path == "/token":
            for edit in (rig.services.agents.remove("ann"), rig.save_agent("ann", far={})):
                asyncio.run_coroutine_threadsafe(edit, loop).result()

    loop = asyncio.get_running_loop()
    far.issuer.intercept = replace_the_agent
    login = await rig.services.logins.start("far", "ann", REDIRECT_URI)
    with pytest.raises(LoginFailedError):
        await rig.services.logins.finish(login, approve(login.url))
    await asyncio.wait([login.exchange])
    assert far.issuer.grants == ["authorization_code"]
    assert not rig.store.logins.has_any("far")


async def test_an_unsaved_server_has_a_login_under_its_label_and_its_url(rig, far):
    async def run(url, label="mine"):
        added = await rig.services.servers.add_unsaved({"url": url}, label, Origin("uid 0", None))
        return await rig.open(added.server.name)

    with pytest.raises(RefusedError, match="needs a login") as refusal:
        await run(far.url)
    assert refusal.value.fixes[0]["server"] == "mine"
    await log_in(rig, name="mine")
    assert told(await (await run(far.url)).call("whoami"))["user"] == "alice"
    for url, label in ((far.url + "?other", "mine"), (far.url, None)):
        with pytest.raises(RefusedError, match="needs a login"):
            await run(url, label)


async def test_a_draft_has_its_servers_login_only_at_the_same_url(rig, far):
    await log_in(rig)
    trial = Trial(rig.services.servers, rig.services.connector, rig.services.refusals)
    await trial.run(ServerSpec(url=far.url), ignore_event, "far")
    assert len(trial.found["tools"]) == 2
    for url, draft_of in ((far.url + "?other", "far"), (far.url, None)):
        with pytest.raises(LoginRequiredError):
            await trial.run(ServerSpec(url=url), ignore_event, draft_of)


async def test_only_the_right_answer_ends_a_login_and_only_once(rig, far):
    logins = rig.services.logins
    login, other = [await logins.start("far", agent, REDIRECT_URI) for agent in (None, "ann")]
    callback = approve(login.url)
    assert callback.startswith(login.redirect_uri)
    assert logins.find_by_callback(callback) is logins.find(login.id) is login
    for wrong in ("", "http://[", approve(other.url)):
        with pytest.raises(InvalidRequestError):
            await logins.finish(login, wrong)

    outcomes = await asyncio.gather(logins.wait(login), logins.finish(login, callback), logins.finish(login, callback))
    assert {outcome.state for outcome in outcomes} == {"signed_in"}
    assert far.issuer.grants == ["authorization_code"]
    with pytest.raises(LoginFailedError, match="Access was declined"):
        await logins.finish(other, approve(other.url, decision="deny"))


async def test_pending_logins_are_bounded_for_each_agent_and_expire(rig, monkeypatch):
    logins = rig.services.logins
    monkeypatch.setattr(pending, "MAX_PENDING_FOR_AN_AGENT", 1)
    bobs, first, second = [await logins.start("far", agent, REDIRECT_URI) for agent in ("bob", "ann", "ann")]
    assert [login.has_ended for login in (bobs, first, second)] == [False, True, False]

    monkeypatch.setattr(pending, "LIFETIME_SEC", 0)
    with pytest.raises(LoginFailedError, match="not finished within"):
        await logins.wait(await logins.start("far", "ann", REDIRECT_URI))
    with pytest.raises(NotFoundError):
        logins.find(first.id)


async def test_logins_and_connections_share_the_certificates_for_a_while(rig, monkeypatch):
    loading = Mock(wraps=httpx2.create_ssl_context)
    monkeypatch.setattr(httpx2, "create_ssl_context", loading)
    for agent in ("ann", "bob"):
        await log_in(rig, agent=agent)
        await call(rig, agent=agent)
    assert loading.call_count == 1
    monkeypatch.setattr("boxd.logins.certificates.KEPT_SEC", 0)
    await rig.services.logins.start("far", None, REDIRECT_URI)
    assert loading.call_count == 2


async def test_an_agent_may_start_logins_again_after_a_while(rig, monkeypatch):
    start = partial(rig.services.logins.start, "far", "ann", REDIRECT_URI, is_by_the_agent=True)
    monkeypatch.setattr(pending, "MAX_STARTS_A_MINUTE", 1)
    monkeypatch.setattr(pending, "_MINUTE_SEC", 0)
    await start()
    monkeypatch.setattr(pending, "_MINUTE_SEC", 60)
    await start()
    with pytest.raises(RateLimitedError):
        await start()


async def test_a_login_is_refused_where_it_cannot_work(rig, far):
    start = rig.services.logins.start
    for redirect_uri in (None, "javascript:alert(1)", "http://example.com/back", "https://example.com/{x}"):
        with pytest.raises(InvalidRequestError, match="redirect_uri"):
            await start("far", None, redirect_uri)

    await rig.save("local")
    await rig.save_agent("keyed", far={"headers": {"authorization": "Bearer own"}})
    for name, agent in (("local", None), ("far", "keyed")):
        with pytest.raises(ConflictError):
            await start(name, agent, REDIRECT_URI)
    with pytest.raises(RemoteFailedError, match="refused the credentials") as refusal:
        await call(rig, agent="keyed")
    assert refusal.value.hint.startswith("It was sent authorization. Check")


async def test_a_restore_brings_back_no_ended_login_and_no_spent_token(rig, far, tmp_path):
    home = tmp_path / "state"
    for agent in (None, "ann", "bob"):
        await log_in(rig, agent=agent)
    await offer(rig, "bob")
    await rig.store.logins.flush()
    with swapping.draft_directory(home) as draft:
        copy_database(home, draft / "boxd.db")
        swapping.decide(draft)

    far.issuer.expire_access_tokens()
    await call(rig)
    await rig.services.logins.logout("far", "ann")
    await log_in(rig, "someone else", "bob")
    (key,) = rig.store.logins.keys_of("far", None)
    swapping.finish_restore(home)

    with contextlib.closing(Store(home / "boxd.db")) as restored:
        assert json.loads(restored.logins.get(key).tokens) == json.loads(rig.store.logins.get(key).tokens)
        assert restored.logins.keys_of("far", "ann") == restored.logins.keys_of("far", "bob") == []
        assert restored.catalog.listed_agents("far") == set()


async def test_a_damaged_login_is_dropped_with_the_lists_that_it_read(rig, tmp_path):
    await log_in(rig)
    await offer(rig)
    await rig.store.logins.flush()
    copy = tmp_path / "boxd.db"
    copy_database(tmp_path / "state", copy)
    for is_damaged in (False, True):
        with contextlib.closing(Store(copy)) as store:
            assert store.logins.has_any("far") == bool(store.catalog.listed_agents("far")) != is_damaged
        copy.write_bytes(copy.read_bytes().replace(b'"access-', b'"excess-'))
