"""After signing out, no token that the browser was given is valid. If one is, the page says so."""

from playwright.sync_api import expect

from tests.support.browser import console, link, press
from tests.support.harness import eventually
from tests.support.stage import over_tcp


def sign_in(tab, url):
    """Gives the token that the tab got."""
    with tab.expect_response("**/console/sign-in") as reply:
        tab.goto(url)
    token = reply.value.json()["token"]
    expect(tab.get_by_role("button", name="Sign out")).to_be_visible()
    return token


def are_valid(daemon, *tokens):
    statuses = []
    for token in tokens:
        with over_tcp(daemon, token) as client:
            statuses.append(client.get("/v1/tokens").status_code)
    assert set(statuses) <= {200, 401}
    return [status == 200 for status in statuses]


def token_in_use(page):
    with page.expect_request("**/v1/servers?*") as sent:
        page.reload()
    return sent.value.headers["authorization"].removeprefix("Bearer ")


def test_signing_out_ends_each_sign_in_of_this_browser_and_no_other_browsers(browser, page, daemon):
    tab = page.context.new_page()
    tokens = [token_in_use(page), sign_in(page, link(daemon)), sign_in(tab, link(daemon))]
    assert len(set(tokens)) == 3
    with console(browser, link(daemon)) as other_browser:
        others = token_in_use(other_browser)
        press(page, "Sign out")
        for each in (page, tab):
            expect(each.get_by_text("You are not signed in")).to_be_visible()
        assert are_valid(daemon, *tokens, others) == [False, False, False, True]
    assert not any(token in page.evaluate("JSON.stringify(localStorage)") for token in tokens)


def test_two_tabs_that_sign_in_at_once_are_both_signed_out(browser, daemon):
    with console(browser, f"http://{daemon.tcp}/console/") as page:
        waiting = []
        page.route("**/console/sign-in", lambda route: waiting.append(route))
        with page.expect_request("**/console/sign-in"):
            page.goto(link(daemon))
        tab = page.context.new_page()
        first = sign_in(tab, link(daemon))
        reply = waiting[0].fetch()
        second = reply.json()["token"]
        waiting[0].fulfill(response=reply)
        eventually(lambda: token_in_use(tab) == second)
        press(tab, "Sign out")
        expect(page.get_by_text("You are not signed in")).to_be_visible()
        assert are_valid(daemon, first, second) == [False, False]


def test_signing_out_while_offline_says_that_it_failed_and_can_be_tried_again(page, daemon):
    tokens = [token_in_use(page), sign_in(page, link(daemon))]
    page.context.set_offline(True)
    press(page, "Sign out")
    failure = page.get_by_role("alert").filter(has_text="still signed in")
    expect(failure).to_be_visible()
    expect(page.get_by_text("You are not signed in")).to_be_hidden()
    assert are_valid(daemon, *tokens) == [True, True]

    page.context.set_offline(False)
    press(page, "Sign out")
    expect(page.get_by_text("You are not signed in")).to_be_visible()
    expect(failure).to_be_hidden()
    assert are_valid(daemon, *tokens) == [False, False]


def test_the_page_does_not_look_signed_out_while_an_earlier_sign_in_is_valid(page, daemon):
    earlier = token_in_use(page)
    with over_tcp(daemon, sign_in(page, link(daemon))) as later:
        assert later.post("/v1/console/sign-out").status_code == 204
    page.reload()
    expect(page.get_by_text("No servers yet")).to_be_visible()
    press(page, "Sign out")
    expect(page.get_by_text("You are not signed in")).to_be_visible()
    assert are_valid(daemon, earlier) == [False]
