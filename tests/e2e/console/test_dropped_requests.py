"""Chromium drops requests when a container's network interface comes or goes."""

from playwright.sync_api import expect

from tests.support.browser import console, go, link, press
from tests.support.harness import eventually
from tests.support.stage import add_stage


def drop_first(page, *patterns):
    """Gives the patterns of which a request has been dropped."""
    dropped = []
    for pattern in patterns:
        page.route(pattern, lambda route, _, pattern=pattern: (dropped.append(pattern), route.abort()), times=1)
    return dropped


def test_the_page_loads_and_signs_in_though_each_kind_of_request_is_dropped(browser, daemon):
    patterns = ["**/base.css", "**/views/try.js", "**/words/ja.json", "**/console/sign-in", "**/v1/daemon"]
    with console(browser, f"http://{daemon.tcp}/console/", locale="ja") as page:
        page.goto("about:blank")
        dropped = drop_first(page, *patterns)
        page.goto(link(daemon), wait_until="commit")
        expect(page.locator("h1")).to_have_text("サーバー")
        assert sorted(dropped) == sorted(patterns)
        assert page.evaluate("[...document.styleSheets].map((sheet) => sheet.cssRules.length > 0)") == [True, True]


def test_a_file_that_never_loads_ends_in_a_message(page):
    page.route("**/parts.js", lambda route: route.abort())
    page.reload(wait_until="commit")
    expect(page.locator("html")).to_have_text("The console's files did not load. Check any proxy, and reload.")


def test_a_dropped_edit_is_sent_again_and_a_dropped_call_is_not(page, daemon):
    add_stage(daemon, name="stage")
    go(page, "servers/stage/try/who")
    drop_first(page, "**/tools/call?*")
    press(page, "Call")
    expect(page.get_by_role("article")).to_contain_text("The daemon does not answer")
    assert daemon.request("GET", "/v1/calls?server=stage")["calls"] == []

    go(page, "servers")
    dropped = drop_first(page, "**/v1/servers/stage")
    page.get_by_role("article", name="stage").get_by_role("switch").click()
    expect(page.get_by_role("article", name="stage")).to_contain_text("Off")
    eventually(lambda: not daemon.request("GET", "/v1/servers/stage")["enabled"])
    assert len(dropped) == 1
