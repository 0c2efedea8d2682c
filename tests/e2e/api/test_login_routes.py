"""Logins as a platform starts them, and who may do what."""

import asyncio
import json

import httpx2
import pytest

from boxd.client import Box, BoxError
from tests.support.harness import RefusedError
from tests.support.protected import approve, protected_server
from tests.support.stage import over_tcp, run, said

PLATFORM = "https://chat.example.com/oauth/{issuer_hash}"


@pytest.fixture
def far():
    with protected_server() as server:
        yield server


@pytest.fixture
def name(daemon, far):
    name = daemon.add({"url": far.url})
    for agent in ("ann", "ben"):
        daemon.request("PUT", f"/v1/agents/{agent}", {"mode": "manual", "servers": {name: {}}})
    return name


def token(daemon, name, **options):
    return daemon.request("POST", "/v1/tokens", {"name": name, **options})["token"]


def visit(address):
    return httpx2.get(address, trust_env=False)


@pytest.mark.anyio
async def test_a_platform_logs_an_agent_in_with_its_own_redirect_uri(daemon, name):
    box = Box(daemon.url)
    login = await box.start_login(name, agent="ann", redirect_uri=PLATFORM, scopes=["write"])
    waiting = asyncio.create_task(box.wait_for_login(login["id"]))
    callback = approve(login["url"], "ann")
    assert callback.startswith(f"{login['redirect_uri']}?")

    # The platform checks whose browser it is, so there must be no way round it.
    assert visit(f"http://{daemon.tcp}/v1/logins/callback/any?{callback.partition('?')[2]}").status_code == 404
    with pytest.raises(BoxError, match="not the answer"):
        await box.finish_login(login["id"], f"{login['redirect_uri']}?code=a&state=b")
    assert not waiting.done()

    assert (await box.finish_login(login["id"], callback))["scopes"] == ["read", "write"]
    await waiting
    states = [(await box.login_status(name, agent=agent))["state"] for agent in ("ann", "ben", None)]
    assert states == ["signed_in", "signed_out", "signed_out"]
    assert await box.logout(name, agent="ann") == {"was_signed_in": True, "was_revoked": True}
    events = [entry["event"] for entry in daemon.audit("change") if entry.get("server") == name]
    assert events[-3:] == ["login_started", "logged_in", "logged_out"]


def test_the_daemons_page_works_once_and_without_a_token(daemon, far, name):
    login = daemon.request("POST", f"/v1/servers/{name}/login?agent=ann")
    callback = approve(login["url"], "ann")
    assert callback.startswith(f"http://{daemon.tcp}/v1/logins/callback/")
    for wrong in (callback.replace("state=", "state=%ff"), callback.replace("?", "x?"), callback.partition("?")[0]):
        assert visit(wrong).status_code == 404
    assert not daemon.request("GET", f"/v1/logins/{login['id']}")["done"]

    page = visit(callback)
    assert f"The agent ann is now logged in to {name}" in page.text
    assert page.headers["content-security-policy"].startswith("default-src 'none';")
    assert (page.headers["referrer-policy"], page.headers["cache-control"]) == ("no-referrer", "no-store")
    assert said(run(daemon, f"mcp__{name}__whoami", agent="ann"))["user"] == "ann"

    assert visit(callback).status_code == 404
    assert visit(f"http://{daemon.tcp}/v1/logins/{login['id']}").status_code == 401
    kept = json.dumps([daemon.audit(), daemon.output.read_text(), daemon.log(name)])
    assert [each for each in (*far.issuer.issued, login["state"]) if each in kept] == []


def test_the_page_works_behind_a_proxy_and_shows_a_failure_as_text(daemon, name):
    public = "https://example.com/boxd"
    body = {"redirect_uri": public + "/v1/logins/callback/{issuer_hash}"}

    def callback_and_id(decision):
        login = daemon.request("POST", f"/v1/servers/{name}/login", body)
        return approve(login["url"], decision=decision).replace(public, f"http://{daemon.tcp}"), login["id"]

    assert visit(callback_and_id("allow")[0]).status_code == 200
    denied, login_id = callback_and_id("deny")
    page = visit(denied.replace("access_denied", "<b>no</b>") + "&error_description=<b>no</b>")
    assert (page.status_code, "<b>" in page.text) == (400, False)
    with pytest.raises(RefusedError) as failure:
        daemon.request("GET", f"/v1/logins/{login_id}?wait=5")
    assert failure.value.code == "login_failed"


def test_the_page_is_not_offered_at_an_address_that_would_show_the_code(daemon, name):
    with over_tcp(daemon, token(daemon, "platform", admin=True)) as http:
        assert http.post(f"/v1/servers/{name}/login").status_code == 201
        refused = http.post(f"/v1/servers/{name}/login", headers={"Host": "boxd"})
    assert "neither HTTPS nor loopback" in refused.json()["error"]["message"]


def test_a_token_changes_only_its_own_agents_login(daemon, far, name):
    path = f"/v1/servers/{name}/login"
    own = {"redirect_uri": PLATFORM}
    others = [daemon.request("POST", path + query, own)["id"] for query in ("", "?agent=ben")]
    lacked = daemon.add({"url": far.url})

    with over_tcp(daemon, token(daemon, "anns", agent="ann")) as ann, over_tcp(daemon, token(daemon, "use")) as user:
        refused = [
            ann.get(f"{path}?agent=ben"),
            ann.post(f"{path}?agent=ben", json=own),
            ann.delete(f"{path}?agent=ben"),
            ann.post(path, json=own | {"scopes": ["write"]}),
            ann.post(path),
            ann.post(path, json={"redirect_uri": f"http://{daemon.tcp}/v1/logins/callback/{{issuer_hash}}?a=b"}),
        ]
        for query in ("", "?agent=ann"):
            refused += [user.post(path + query, json=own), user.delete(path + query)]
        for http in (ann, user):
            for login_id in others:
                refused += [http.get(f"/v1/logins/{login_id}"), http.delete(f"/v1/logins/{login_id}")]
                refused.append(http.post(f"/v1/logins/{login_id}/finish", json={"callback_url": "x"}))
        assert {reply.status_code for reply in refused} == {403}

        for method in ("GET", "POST", "DELETE"):
            replies = [ann.request(method, f"/v1/servers/{other}/login", json=own) for other in (lacked, "unknown")]
            assert replies[0].status_code == replies[1].status_code >= 400

        login = ann.post(path, json=own).json()
        done = ann.post(f"/v1/logins/{login['id']}/finish", json={"callback_url": approve(login["url"])}).json()
        assert (done["agent"], done["state"]) == ("ann", "signed_in")
        assert user.get(path).json()["state"] == "signed_out"
        bens = daemon.request("POST", f"{path}?agent=ben", own)
        daemon.request("POST", f"/v1/logins/{bens['id']}/finish", {"callback_url": approve(bens["url"])})
        assert {each["agent"] for each in ann.get("/v1/logins").json()["logins"]} == {"ann"}
        heading, *rows = daemon.cli("agent", "ls").stdout.splitlines()
        assert {row.split()[0] for row in rows if name in row[heading.index("LOGGED IN TO") :]} == {"ann", "ben"}
        assert ann.delete(path).json()["was_signed_in"]


def test_an_agents_token_cannot_flood_the_provider_with_registrations(daemon, far, name):
    def start(number):
        return ben.post(f"/v1/servers/{name}/login", json={"redirect_uri": f"{PLATFORM}/{number}"})

    with over_tcp(daemon, token(daemon, "bens", agent="ben")) as ben:
        for number in range(10):
            assert ben.delete(f"/v1/logins/{start(number).json()['id']}").status_code == 204
        refused = start(10)
    assert (refused.status_code, refused.headers["retry-after"]) == (429, "60")
    assert len(far.issuer.clients) == 10
    for agent, options in (("ben", {"admin": True}), ("ann", {"agent": "ann"})):
        with over_tcp(daemon, token(daemon, f"for-{agent}", **options)) as other:
            reply = other.post(f"/v1/servers/{name}/login?agent={agent}", json={"redirect_uri": PLATFORM})
            assert reply.status_code == 201
