"""What a hostile server, or another site, can do to the page."""

import json

import trustme
from playwright.sync_api import expect

from tests.support import mocks
from tests.support.browser import console, fill, go, link, press
from tests.support.harness import write
from tests.support.stage import add_stage, tool


def markup(place):
    return f"<img id=planted src=x onerror=alert(1)><b id=planted>{place}</b>[a](javascript:alert(1))"


def shows_as_text(page, *places):
    for place in places:
        expect(page.locator("main")).to_contain_text(markup(place))
    assert page.locator("#planted").count() == 0
    assert page.locator("a:not([href^='#/'])").count() == 0


def test_markup_stays_text_wherever_a_server_can_put_it(browser, start_daemon):
    daemon = start_daemon({"history": {"contents": True}})
    choice = {"enum": [markup("option")], "description": markup("about the field")}
    schema = {"type": "object", "properties": {markup("field"): choice, "d": {"default": markup("default")}}}
    lists = {
        "tools": [tool(markup("tool"), description=markup("description"), inputSchema=schema), tool("give")],
        "resources": [{"uri": markup("uri"), "name": markup("resource"), "description": markup("about it")}],
        "prompts": [{"name": markup("prompt"), "arguments": [{"name": markup("argument")}]}],
    }
    project = daemon.project({"lists.json": json.dumps(lists)})
    add_stage(daemon, name="hostile", project=project, box={"host_path_mode": "rw"})
    write(project, {"dying.py": f"raise SystemExit({markup('log')!r})"})
    daemon.add({"command": "python3", "args": [f"{project}/dying.py", markup("word")]}, "dying")
    uninstallable = daemon.project({"requirements.txt": f"broken {markup('install')}"})
    with console(browser, link(daemon)) as page:
        expect(page.get_by_role("article", name="dying")).to_contain_text("Failed")
        shows_as_text(page, "word")
        for address, places in {
            "dying": ["log"],
            "dying/logs": ["log"],
            "hostile/resources": ["uri", "resource", "about it"],
            "hostile/prompts": ["prompt", "argument"],
            "hostile/tools": ["tool", "description"],
        }.items():
            go(page, f"servers/{address}")
            shows_as_text(page, *places)
            if address.endswith("logs"):
                expect(page.get_by_role("log")).to_contain_text(markup("log"))
        press(page, f"Try {markup('tool')}", "link")
        shows_as_text(page, "field", "option", "about the field")
        expect(page.get_by_placeholder(markup("default"))).to_be_visible()
        press(page, "Call")
        expect(page.get_by_role("table")).to_contain_text(markup("tool"))

        go(page, "servers/hostile/try/give")
        svg = "PHN2ZyB4bWxucz0iaHR0cDovL3d3dy53My5vcmcvMjAwMC9zdmciIG9ubG9hZD0iYWxlcnQoMSkiLz4="  # It has an onload.
        content = [
            {"type": "text", "text": markup("text")},
            {"type": "resource_link", "uri": "javascript:alert(1)", "name": markup("link")},
            {"type": "resource", "resource": {"uri": "https://example.test/", "text": markup("embedded")}},
            {"type": "image", "mimeType": "image/svg+xml", "data": svg},
            {"type": "image", "mimeType": markup("type"), "data": "AAAA"},
            {"type": "audio", "mimeType": "audio/wav", "data": '"><b id=planted>'},
            {"type": "b", "props": {"id": "planted", "dangerouslySetInnerHTML": {"__html": markup("node")}}},
            None,
        ]
        page.get_by_label("Edit as JSON").check()
        result = {"content": content, "structuredContent": {"a": markup("structured")}, "isError": True}
        page.get_by_role("textbox", name="Arguments").fill(json.dumps(result))
        press(page, "Call")
        card = page.get_by_role("article")
        for place in ("text", "link", "embedded", "node"):
            expect(card.get_by_role("group", name="Result").filter(has_text=markup(place))).to_have_count(1)
        expect(card.get_by_role("group", name="Structured content")).to_contain_text(markup("structured"))
        expect(card.get_by_text("cannot be shown")).to_have_count(2)
        shows_as_text(page, "type")
        go(page, "calls")
        shows_as_text(page, "tool", "structured")

        lists["tools"][1][markup("key")] = markup("change")
        write(project, {"lists.json": json.dumps(lists)})
        daemon.request("POST", "/v1/servers/hostile/discover")
        go(page, "servers/hostile")
        shows_as_text(page, "key", "change")

        go(page, "add/local")
        for place, line in {
            "tool": f"{project}/stage.py legacy",
            "log": f"{project}/dying.py",
            "install": f"{uninstallable}/probe.py",
        }.items():
            fill(page, "Command", f"python3 {line}")
            press(page, "Test")
            shows_as_text(page, place)
        go(page, "add/paste")
        fill(page, "Config", json.dumps({"mcpServers": {"x": {"command": "x", markup("pasted"): 1}}}))
        press(page, "Read")
        shows_as_text(page, "pasted")


def test_definitions_of_the_wrong_shape_break_no_view(page, daemon):
    loop = {"$ref": "#/$defs/node"}
    schemas = [
        None,
        {"properties": [1], "required": 5},
        {"properties": {"a": None, "__proto__": {"type": "string"}, "b": {"enum": [{}], "description": {"x": 1}}}},
        {"properties": {"a": loop}, "$defs": {"node": {"type": "object", "properties": {"a": loop, "b": loop}}}},
        {"$ref": "#/$defs/node", "$defs": {"node": loop}},
    ]
    tools = [{"name": f"t{at}", "inputSchema": each, "description": [1, {}]} for at, each in enumerate(schemas)]
    lists = {"tools": [*tools, tool("../..?#%\u202e")], "prompts": [{"name": "p", "arguments": [None, 3]}]}
    add_stage(daemon, name="odd", project=daemon.project({"lists.json": json.dumps(lists)}))
    go(page, "servers/odd/prompts")
    expect(page.get_by_role("list", name="Prompts").get_by_role("listitem")).to_have_count(1)
    for name in [*(each["name"] for each in tools), "../..?#%\\u{202e}"]:
        go(page, "servers/odd")
        press(page, f"Try {name}", "link")
        press(page, "Call")
        expect(page.get_by_role("article")).to_contain_text("Done")


def test_the_policy_stops_markup_even_if_the_page_let_it_through(browser, daemon):
    attempt = """async (url) => {
        const tried = (work) => { try { work(); return true } catch { return false } };
        return {
            markup: tried(() => document.body.insertAdjacentHTML("beforeend", "<b>")),
            script: tried(() => document.createElement("script").text = "1"),
            fetch: await fetch(url, {mode: "no-cors"}).then(() => true, () => false),
        }
    }"""
    with mocks.web() as other:
        for is_bypassed in (False, True):
            with browser.new_context(bypass_csp=is_bypassed) as context:
                (page := context.new_page()).goto(link(daemon))
                found = page.evaluate(attempt, f"http://127.0.0.1:{other.port}/")
                assert found == dict.fromkeys(("markup", "script", "fetch"), is_bypassed)


def test_another_site_cannot_act_on_the_daemon_or_frame_the_page(page, daemon):
    attempt = """async ([url, token]) => {
        const body = JSON.stringify({name: "planted"});
        await fetch(url, {method: "POST", body, mode: "no-cors", credentials: "include"}).catch(() => {});
        await fetch(url, {method: "POST", body, headers: {Authorization: `Bearer ${token}`}}).catch(() => {});
    }"""
    given = [f"http://{daemon.tcp}/v1/tokens", page.evaluate("localStorage['boxd.token']")]
    with mocks.web() as other:
        (foreign := page.context.new_page()).goto(f"http://127.0.0.1:{other.port}/")
        foreign.evaluate(attempt, given)
        assert daemon.request("GET", "/v1/tokens")["tokens"] == []
        assert f"'http://127.0.0.1:{other.port}' may not use" in daemon.audit("refusal")[-1]["message"]
        foreign.set_content(f"<iframe src='http://{daemon.tcp}/console/'></iframe>")
        assert foreign.frames[1].url.startswith("chrome-error:")
    page.evaluate(attempt, given)
    daemon.request("DELETE", "/v1/tokens/planted")


def test_the_link_works_once_and_signing_out_ends_every_tab(browser, daemon):
    with console(browser, url := link(daemon)) as page:
        assert "code" not in page.url
        with console(browser, url) as stranger:
            expect(stranger.get_by_role("alert")).to_contain_text("has been used")
            expect(stranger.get_by_text("You are not signed in")).to_be_visible()
        (tab := page.context.new_page()).goto(url)
        expect(tab.get_by_role("heading", name="Servers", exact=True)).to_be_visible()
        press(page, "Sign out")
        for each in (page, tab):
            expect(each.get_by_text("You are not signed in")).to_be_visible()
        page.goto(link(daemon))
        expect(page.get_by_role("heading", name="Servers", exact=True)).to_be_visible()


def test_a_daemon_with_tls_is_managed_through_the_link_that_an_admins_token_gets(browser, start_daemon, tmp_path):
    authority, pem, ca = trustme.CA(), tmp_path / "both.pem", tmp_path / "ca.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    authority.cert_pem.write_to_path(ca)
    daemon = start_daemon({"listen": "127.0.0.1:0", "tls": {"cert_file": str(pem), "key_file": str(pem)}})
    token = daemon.cli("token", "create", "operator", "--admin").stdout.strip()
    env = {"BOXD_URL": f"https://{daemon.tcp}", "BOXD_TOKEN": token, "SSL_CERT_FILE": str(ca)}
    url = daemon.cli("console", "--no-browser", env=env).stdout.strip()
    assert url.startswith(f"https://{daemon.tcp}/console/")
    with console(browser, url, ignore_https_errors=True) as page:
        go(page, "agents")
        page.get_by_placeholder("New agent's name").fill("far")
        press(page, "Create")
        expect(page.locator(".copyable input")).to_have_value(f"https://{daemon.tcp}/v1/agents/far/mcp")
        daemon.cli("token", "rm", "operator")
        expect(page.locator(".signed-out")).to_be_visible()
