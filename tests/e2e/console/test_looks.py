"""Themes, languages, narrow screens and the keyboard."""

import json

import pytest
from playwright.sync_api import expect

from tests.support.browser import console, go, link
from tests.support.harness import eventually
from tests.support.stage import STAGE, add_stage, run, tool


def is_dark(page):
    return page.evaluate("+getComputedStyle(document.body).backgroundColor.match(/\\d+/) < 128")


def test_the_theme_follows_the_system_unless_one_is_chosen(page):
    assert not is_dark(page)
    page.emulate_media(color_scheme="dark")
    assert is_dark(page)
    page.get_by_label("Theme").select_option("light")
    page.reload()
    expect(page.get_by_label("Theme")).to_have_value("light")
    assert not is_dark(page)


@pytest.mark.parametrize(("locale", "title"), [("ja-JP", "サーバー"), ("zh-CN", "服务器"), ("de-DE", "Servers")])
def test_each_view_fits_a_narrow_screen_in_the_browsers_language(browser, start_daemon, locale, title):
    daemon, name, long = start_daemon(), "検索" + "x" * 62, "y" * 200
    lists = {"tools": [tool(long, description="搜索内部文档。" + long)]}
    add_stage(daemon, name=name, project=daemon.project({"lists.json": json.dumps(lists)}))
    daemon.request("PUT", f"/v1/agents/{name}", {"servers": {name: {}}})
    run(daemon, daemon.request("GET", "/v1/tools")["tools"][0]["name"])
    with console(browser, link(daemon), locale=locale, viewport={"width": 320, "height": 600}) as page:
        expect(page.locator("h1")).to_have_text(title)
        for address, ready in {
            "servers": "tbody tr",
            f"servers/{name}": "text=搜索内部文档。",
            f"servers/{name}/try/{long}": "form",
            f"servers/{name}/edit": ".choice",
            "add/paste": "textarea.tall",
            "agents": ".copyable",
            "calls": "tbody tr",
        }.items():
            go(page, address)
            expect(page.locator(ready).first).to_be_visible()
            assert page.evaluate("document.documentElement.scrollWidth") == 320, address
        page.locator(".preferences select").last.select_option("en")
        expect(page.locator("h1")).to_have_text("Calls")


def test_the_keyboard_alone_adds_a_server_switches_a_tool_and_removes_it(page, daemon):
    def tab_to(control):
        expect(control).to_be_visible()
        for _ in range(60):
            if control.evaluate("(each) => each === document.activeElement"):
                return
            page.keyboard.press("Tab")
        pytest.fail(f"{control} is not reached")

    def use(role, name, key="Enter", scope=page):
        tab_to(scope.get_by_role(role, name=name, exact=True))
        page.keyboard.press(key)

    project = daemon.project({"stage.py": STAGE.read_bytes()})
    use("link", "Add a server")
    expect(page.get_by_role("heading", name="Add a server")).to_be_focused()
    tab_to(page.get_by_label("Name", exact=True))
    page.keyboard.type("keys")
    page.keyboard.press("Tab")
    page.keyboard.type(f"python3 {project}/stage.py legacy\n")
    use("switch", "Use who", "Space")
    eventually(lambda: daemon.request("GET", "/v1/servers/keys").get("disabled_tools") == ["who"])
    expect(page.get_by_role("link", name="Try who")).to_be_hidden()
    expect(page.get_by_role("switch", name="Use who")).to_be_focused()
    use("button", "Remove")
    expect(page.get_by_role("button", name="Cancel")).to_be_focused()
    page.keyboard.press("Escape")
    expect(page.get_by_role("button", name="Remove")).to_be_focused()
    page.keyboard.press("Enter")
    use("button", "Remove", scope=page.get_by_role("dialog"))
    expect(page.get_by_text("No servers yet")).to_be_visible()
