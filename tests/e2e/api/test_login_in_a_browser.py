"""`boxd login` in a real Chromium, and then the server's tools on every route."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest
from mcp import Client
from playwright.sync_api import expect

from boxd.client import box_client
from tests.support.browser import chromium, fill, press
from tests.support.harness import RefusedError, eventually
from tests.support.protected import protected_server
from tests.support.protected.command import logging_in
from tests.support.routes import every_route
from tests.support.stage import run, said


class Desktop:
    """A person's browser. The program in BROWSER hands it each address, as a running browser's launcher does."""

    def __init__(self, browser, folder):
        self._browser = browser
        self._opened = folder / "opened"
        self._launcher = folder / "browser"
        self._launcher.write_text(
            f'#!/bin/sh\necho noise; printf %s "$1" > {folder}/new; mv {folder}/new {folder}/opened'
        )
        self._launcher.chmod(0o700)
        # What the commands have printed, and the pages that boxd has served.
        self.shown = []

    def log_in(self, daemon, user, *args):
        """Gives the heading of the last page."""
        with logging_in(daemon, *args, env={"BROWSER": str(self._launcher)}) as login:
            eventually(self._opened.exists)
            heading = self.consent(self._opened.read_text(), user)
            self._opened.unlink()
            assert (login.status(), login.stdout) == (0, "")
            assert login.stderr.endswith("It has 2 tools.\n")
            self.shown.append(login.stderr)
        return heading

    def consent(self, address, user):
        with contextlib.closing(self._browser.new_page()) as page:
            page.goto(address)
            fill(page, "User", user)
            press(page, "Allow")
            expect(page.locator("h1")).to_contain_text("logged in")
            self.shown.append(page.content())
            return page.locator("h1").inner_text()


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


@pytest.fixture
def desktop(browser, tmp_path):
    return Desktop(browser, tmp_path)


@pytest.fixture
def far():
    with protected_server() as server:
        yield server


def whoami(daemon, **query):
    return said(run(daemon, "mcp__notes__whoami", **query))


def users_on_every_route(daemon):
    async def through_the_python_client():
        async with Client(box_client("notes", url=daemon.url)) as client:
            return json.loads((await client.call_tool("whoami", {})).content[0].text)

    def in_another_thread():
        # Playwright has an event loop in this one.
        with ThreadPoolExecutor() as pool:
            return pool.submit(anyio.run, through_the_python_client).result()

    users = {}
    for label, route in every_route(daemon, "notes"):
        reply = route.call("whoami")
        assert "result" in reply, (label, reply)
        users[label] = said(reply["result"])["user"]
    others = {
        "box_client": in_another_thread,
        "boxd call": lambda: json.loads(daemon.cli("call", "notes", "whoami").stdout),
        "/v1/tools/call": lambda: whoami(daemon),
    }
    for label, call in others.items():
        users[label] = call()["user"]
    return users


def everything_shown(daemon):
    paths = ["servers?details=true", "servers/notes", "servers/notes/login", "servers/notes/logs?tail=9999"]
    paths += ["drafts/from/notes", "export", "calls", "audit?tail=9999", "sessions", "secrets", "agents", "tools"]
    replies = [daemon.request("GET", f"/v1/{path}") for path in paths]
    printed = [daemon.cli(*words).stdout for words in (["ls"], ["export", "--all"])]
    return json.dumps([replies, printed, daemon.http.get("/metrics").text, daemon.output.read_text()])


def test_one_login_works_on_every_route_after_expiry_and_after_a_restart(start_daemon, desktop, far):
    daemon = start_daemon({"history": {"contents": True}})
    assert desktop.log_in(daemon, "alice", "notes", "--url", far.url) == "boxd is now logged in to notes"
    assert whoami(daemon)["user"] == "alice"
    assert far.issuer.grants == ["authorization_code"]

    # This token ends early, so boxd hears of it only from the server.
    far.issuer.expire_access_tokens()
    users = users_on_every_route(daemon)
    assert list(users.values()) == ["alice"] * 10
    assert far.issuer.grants == ["authorization_code", "refresh_token"]
    shown = everything_shown(daemon)

    # The next one runs out by the clock, while the daemon is down.
    far.issuer.lifetime_sec = 2
    far.issuer.expire_access_tokens()
    whoami(daemon)
    daemon.stop()
    eventually(lambda: not any(map(far.issuer.consent_for, far.issuer.issued)))
    far.issuer.lifetime_sec = 3600
    daemon.start()
    assert users_on_every_route(daemon) == users
    assert (far.issuer.grants.count("authorization_code"), far.issuer.reuses) == (1, 0)

    shown += everything_shown(daemon) + "".join(desktop.shown)
    assert "alice" in shown, "the history has the results of calls"
    assert [secret for secret in far.issuer.issued if secret in shown] == []
    sent_to_the_server = "".join(map(str, far.seen))
    assert {secret.partition("-")[0] for secret in far.issuer.issued if secret in sent_to_the_server} == {"access"}


@pytest.mark.integration
def test_each_agent_is_its_own_user_through_a_step_up_and_racing_refreshes(start_daemon, desktop, far):
    daemon = start_daemon()
    daemon.add({"url": far.url}, "notes")
    for agent in ("ann", "ben"):
        daemon.request("PUT", f"/v1/agents/{agent}", {"servers": {"notes": {}}})
    assert desktop.log_in(daemon, "Ann", "notes", "--agent", "ann") == "The agent ann is now logged in to notes"
    for query, command in (({}, "`boxd login notes`"), ({"agent": "ben"}, "`boxd login notes --agent ben`")):
        with pytest.raises(RefusedError) as refusal:
            whoami(daemon, **query)
        assert (refusal.value.code, command in refusal.value.hint) == ("login_required", True)

    # This one is started as a platform would, and ends on the daemon's own page.
    link = daemon.request("POST", "/v1/servers/notes/login?agent=ben")["url"]
    assert desktop.consent(link, "Ben") == "The agent ben is now logged in to notes"

    refused = daemon.cli("call", "notes", "write", "--agent", "ann", check=False)
    assert "more scopes" in refused.stderr
    assert "`boxd login notes --agent ann`" in refused.stderr
    desktop.log_in(daemon, "Ann", "notes", "--agent", "ann")
    assert said(run(daemon, "mcp__notes__write", agent="ann"))["scopes"] == ["read", "write"]
    assert whoami(daemon, agent="ben")["scopes"] == ["read"]

    # No refresh is answered until every call has come with its old token.
    far.issuer.expire_access_tokens()
    far.seen.clear()

    def hold_refreshes(request):
        eventually(lambda: sum("tools/call" in each.body for each in far.seen) >= 16)

    far.issuer.intercept = hold_refreshes
    with ThreadPoolExecutor(16) as pool:
        users = list(pool.map(lambda agent: whoami(daemon, agent=agent)["user"], ["ann", "ben"] * 8))
    assert users == ["Ann", "Ben"] * 8
    assert (far.issuer.grants.count("refresh_token"), far.issuer.reuses) == (2, 0)

    daemon.cli("logout", "notes", "--agent", "ann")
    with pytest.raises(RefusedError, match="login_required"):
        whoami(daemon, agent="ann")
    assert whoami(daemon, agent="ben")["user"] == "Ben"
