"""An operator's work, done in the page and checked through the API."""

import json

from playwright.sync_api import expect

from tests.e2e.console.conftest import studio
from tests.support import mocks
from tests.support.browser import console, fill, go, link, press
from tests.support.harness import PROBE, eventually, write
from tests.support.ports import free_port
from tests.support.stage import add_stage, catalog, over_tcp, run, serving, tool


def names(daemon, **query):
    return sorted(each["name"] for each in catalog(daemon, wait=120, **query)["tools"])


def spec_of(daemon, name):
    return daemon.request("GET", f"/v1/servers/{name}")


def test_a_real_server_is_added_tested_called_bound_narrowed_and_removed(browser, home):
    """On a personal daemon, which `boxd console` itself starts."""
    with console(browser, home.cli("console", "--no-browser").stdout.strip()) as page:
        expect(page.get_by_text("No servers yet")).to_be_visible()
        press(page, "Add a server", "link")
        fill(page, "Name", "time")
        fill(page, "Command", "uvx mcp-server-time")
        press(page, "Test")
        trial = page.get_by_role("region", name="Test")
        expect(trial.get_by_role("log", name="Install")).to_contain_text("mcp-server-time")
        expect(trial.get_by_role("status")).to_contain_text("get_current_time")
        expect(trial.get_by_role("img", name="Done")).to_have_count(7)
        assert home.request("GET", "/v1/servers") == {"servers": []}
        press(page, "Save")

        press(page, "Try get_current_time", "link")
        page.get_by_label("timezone").fill("Asia/Tokyo")
        press(page, "Call")
        card = page.get_by_role("article", name="Call")
        expect(card.get_by_role("group", name="Arguments")).to_contain_text('"timezone": "Asia/Tokyo"')
        expect(card.get_by_role("group", name="Result")).to_contain_text("+09:00")
        expect(page.get_by_role("table", name="Recent calls")).to_contain_text("get_current_time")

        press(page, "Agents", "link")
        fill(page, "New agent's name", "support")
        press(page, "Create")
        expect(page.get_by_text("Bound servers: 0")).to_be_visible()
        expect(page.get_by_text("The daemon has no TCP address")).to_be_visible()
        assert names(home, agent="support") == []
        press(page, "Bind time")
        expect(page.get_by_role("switch", name="Use time")).to_be_checked()
        assert names(home, agent="support") == ["mcp__time__convert_time", "mcp__time__get_current_time"]

        press(page, "time", "link")
        press(page, "Use convert_time", "switch")
        expect(page.get_by_role("link", name="Try convert_time")).to_be_hidden()
        assert names(home, agent="support") == ["mcp__time__get_current_time"]

        press(page, "Remove")
        press(page.get_by_role("dialog"), "Remove")
        expect(page.get_by_text("No servers yet")).to_be_visible()
        assert home.request("GET", "/v1/servers") == {"servers": []}


def test_a_card_tells_how_its_server_stands_and_sessions_show_who_shares_them(page, daemon):
    project, data = daemon.project(), daemon.root / "データ"
    data.mkdir()
    add_stage(daemon, name="one", project=project)
    add_stage(daemon, name="two", trusted=True)
    port = free_port()
    box = {"network": ["a.example.test"], "ports": [port], "mounts": [f"{data}:rw"], "memory_mb": 256}
    add_stage(daemon, name="wide", box=box)
    daemon.add({"command": "python3", "args": ["-c", "raise SystemExit(3)"]}, "broken")
    one, two, wide, broken = (page.get_by_role("article", name=name) for name in ("one", "two", "wide", "broken"))
    expect(one.locator("dd")).to_have_text(["8", "–", "–"])  # noqa: RUF001
    for card, texts in {
        one: ("Stopped", "Untrusted", "No network", f"Can read a copy of {project}"),
        two: ("Trusted",),
        wide: ("Can reach only a.example.test", f"Listens on port {port}", f"Can read and change {data}", "256 MB"),
        broken: ("Failed", "exited with status 3", "Sees none of your files"),
    }.items():
        for text in texts:
            expect(card).to_contain_text(text)

    for name in ("one", "two"):
        daemon.connect(name).request("initialize", {"protocolVersion": "2025-06-18"})
    expect(one).to_contain_text("Running")
    expect(one.locator("dd")).to_contain_text(["8", "%", "MB"])
    shared = page.get_by_role("row").filter(has=page.get_by_role("link", name="one"))
    expect(shared.get_by_role("link")).to_have_text(["one", "two"])

    press(one, "Use one", "switch")
    expect(one).to_contain_text("Off")
    assert not spec_of(daemon, "one")["enabled"]
    eventually(lambda: daemon.processes("one") == 0)
    fill(page, "Search servers", "ＷＩＤＥ")  # noqa: RUF001
    expect(page.get_by_role("article")).to_have_count(1)


def test_a_failed_test_shows_its_phase_its_cause_and_the_fix(page, daemon):
    go(page, "add/local")
    project = daemon.project({"requirements.txt": "mcp==0.0.0.0.1", "quits.py": ""})
    for command, phase, cause, fix in (
        (f"python3 {daemon.home.parent}/elsewhere/server.py", "Policy", "elsewhere", "Fix:"),
        (f"python3 {project}/quits.py", "Install", "mcp==0.0.0.0.1", "Fix:"),
        ("python3 -m no_such_module", "Start", "No module named no_such_module", "Fix:"),
    ):
        fill(page, "Command", command)
        press(page, "Test")
        trial = page.get_by_role("region", name="Test")
        expect(trial.get_by_role("alert")).to_contain_text(f"Failed in this phase: {phase}")
        expect(trial.get_by_role("alert")).to_contain_text(fix)
        expect(trial).to_contain_text(cause)
        expect(trial.locator("li", has=page.get_by_role("img", name="Failed"))).to_contain_text(phase)


def test_a_test_shows_its_phases_while_it_runs_and_cancelling_stops_the_server(page, daemon):
    go(page, "add/local")
    fill(page, "Command", "sleep 600")
    press(page, "Test")
    expect(page.locator("li", has=page.get_by_role("img", name="Running"))).to_contain_text("Start")
    eventually(lambda: daemon.metrics()["boxd_processes"] == 1)
    press(page, "Cancel")
    eventually(lambda: daemon.metrics()["boxd_processes"] == 0)


def test_a_remote_server_is_added_and_an_edit_keeps_what_the_form_does_not_show(page, daemon):
    with serving(PROBE.with_name("far.py"), "streamable") as url:
        go(page, "add/remote")
        fill(page, "Name", "遠隔")
        fill(page, "URL", url)
        press(page, "Add a header")
        fill(page, "Key", "Authorization")
        fill(page, "Value", "Bearer good-key")
        press(page, "Save")
        expect(page.get_by_role("link", name="Try sent")).to_be_visible()
        expect(page.get_by_text("outside any sandbox")).to_be_visible()
        press(page, "Use large", "switch")
        expect(page.get_by_role("link", name="Try large")).to_be_hidden()
        press(page, "Edit", "link")
        expect(page.get_by_label("Value")).to_have_attribute("placeholder", "Stored. Type to replace")
        press(page, "Test")
        expect(page.get_by_text("It works")).to_be_visible()
        page.get_by_text("More options").click()
        page.get_by_label("Trusted").check()
        expect(page.get_by_text("It works")).to_be_hidden()
        press(page, "Save")
        eventually(lambda: spec_of(daemon, "遠隔")["trusted"])
        assert [each["tool"] for each in catalog(daemon, wait=120)["origins"].values()] == ["sent"]


def test_saving_an_untouched_form_changes_nothing_and_a_taken_name_replaces_nothing(page, daemon):
    box = {"mounts": [{"source": str(daemon.root), "target": "/data"}], "cpus": 0.5, "network": "off", "persist": False}
    spec = {
        "command": "x",
        "args": ["a\nb", "", " c "],
        "env": {"KEY": "two\nlines"},
        "tool_timeout_sec": 5,
        "box": box,
    }
    before, changes = spec_of(daemon, daemon.add(spec, "odd")), len(daemon.audit("change"))
    go(page, "servers/odd/edit")
    press(page, "Save")
    expect(page.get_by_role("link", name="Edit")).to_be_visible()
    go(page, "add/local")
    fill(page, "Name", "odd")
    fill(page, "Command", "other")
    press(page, "Save")
    expect(page.get_by_role("alert")).to_contain_text("already a server named")
    assert (spec_of(daemon, "odd") | {"status": 0}, len(daemon.audit("change"))) == (before | {"status": 0}, changes)


def test_saving_a_form_undoes_nothing_that_was_changed_while_it_was_open(page, daemon):
    daemon.add({"command": "x", "env": {"OLD": "1"}, "box": {"memory_mb": 64}}, "busy")
    go(page, "servers/busy/edit")
    press(page, "Remove")
    press(page, "Add an argument")
    fill(page, "Argument 1", "new")
    daemon.request(
        "PATCH", "/v1/servers/busy", {"disabled_tools": ["a"], "env": {"NEW": "2"}, "box": {"memory_mb": 99}}
    )
    press(page, "Save")
    expect(page.get_by_role("link", name="Edit")).to_be_visible()
    saved = spec_of(daemon, "busy")
    assert [saved[key] for key in ("args", "disabled_tools", "env", "box")] == [
        ["new"],
        ["a"],
        {"NEW": "<hidden>"},
        {"memory_mb": 99},
    ]


def test_the_form_shows_whether_home_is_kept_and_the_card_marks_one_that_is_not(browser, start_daemon):
    profiles = {"keeps": {"defaults": {"persist": True}}, "forgets": {"defaults": {"persist": False}}}
    daemon = start_daemon({"profiles": profiles})
    daemon.add({"command": "x", "enabled": False}, "plain")
    (plain,) = daemon.request("GET", "/v1/servers?details=true")["servers"]
    with console(browser, link(daemon)) as page:
        keeps = page.get_by_label("Keep its home folder")
        mark = page.get_by_text("Loses its home folder")
        go(page, "servers/plain/edit")
        page.get_by_text("More options").click()
        expect(keeps).to_be_checked(checked=plain["status"]["sandbox"]["persist"])
        page.get_by_label("Profile", exact=True).select_option("forgets")
        expect(keeps).not_to_be_checked()
        page.get_by_label("Profile", exact=True).select_option("keeps")
        expect(keeps).to_be_checked()
        press(page, "Save")
        expect(page.get_by_text("What it is allowed")).to_be_visible()
        expect(mark).to_be_hidden()
        assert spec_of(daemon, "plain")["box"] == {"profile": "keeps"}

        press(page, "Edit", "link")
        page.get_by_text("More options").click()
        keeps.uncheck()
        press(page, "Save")
        expect(mark).to_be_visible()
        assert spec_of(daemon, "plain")["box"] == {"profile": "keeps", "persist": False}
        press(page, "Remove")
        told = page.get_by_role("dialog").get_by_text("set aside: no later server gets it, and boxd gc deletes it")
        assert told.evaluate("(text) => text.scrollHeight === text.clientHeight")


def test_a_pasted_config_is_previewed_and_the_chosen_servers_are_imported(page, daemon):
    daemon.add({"command": "old"}, "taken")
    servers = {
        "My Weather": {"command": "weather", "args": ["https://api.example.test", "${input:key}"]},
        "sly": {"command": "x", "env": {"KEY": "${secret:prod}"}},
        "far": {"url": "https://far.example.test/mcp", "disabled": True},
        "taken": {"command": "new"},
        "empty": {"args": []},
    }
    go(page, "add/paste")
    fill(page, "Config", "{oops")
    press(page, "Read")
    expect(page.get_by_role("alert")).to_contain_text("not valid JSON")
    fill(page, "Config", f"// From an editor\n{json.dumps({'servers': servers})}")
    press(page, "Read")
    expect(page.get_by_role("article", name="empty")).to_contain_text("It has no command")
    expect(page.get_by_role("article", name="taken")).to_contain_text("Replaces a saved server")
    fill(page, "key", "the-value")
    weather = page.get_by_role("article", name="My-Weather")
    expect(weather).to_contain_text("No network")
    weather.get_by_label("Let it reach api.example.test").check()
    expect(weather).to_contain_text("Can reach only api.example.test")
    expect(page.get_by_role("article", name="sly").get_by_role("button", name="Test")).to_be_disabled()
    fill(page, "key", "the-last-value")
    press(page, "Import 2")
    expect(page.get_by_text("Imported", exact=True)).to_have_count(2)
    saved = {each["name"]: each for each in daemon.request("GET", "/v1/servers")["servers"]}
    assert saved.keys() == {"My-Weather", "far", "taken"}
    assert (saved["taken"]["command"], saved["far"]["enabled"]) == ("old", False)
    assert (saved["My-Weather"]["box"], saved["My-Weather"]["args"][1]) == (
        {"network": ["api.example.test"]},
        "the-last-value",
    )


def test_a_form_is_built_on_the_schema_and_each_kind_of_result_is_shown(page, daemon):
    daemon.prepare(daemon.add(studio(daemon), "studio"))
    go(page, "servers/studio/resources")
    expect(page.get_by_role("list", name="Resources")).to_contain_text("studio://palette")
    go(page, "servers/studio/prompts")
    expect(page.get_by_role("list", name="Prompts")).to_contain_text("Ask for a review of a piece.")

    go(page, "servers/studio/try/order")
    typed = {"title": "夕焼け\n2", "copies": "9007199254740993", "tags": "a\nb", "width": "3", "extra": "{oops"}
    for label, text in typed.items():
        page.get_by_label(label).fill(text)
    page.get_by_label("paper").select_option(label="glossy")
    page.get_by_label("framed").select_option(label="false")
    press(page, "Call")
    expect(page.get_by_role("alert")).to_contain_text("extra is not valid JSON")
    page.get_by_label("extra").fill('{"n": [1.5]}')
    page.keyboard.press("Control+Enter")
    given = {"title": "夕焼け\n2", "copies": 2**53 + 1, "paper": "glossy", "framed": False, "tags": ["a", "b"]}
    given |= {"size": {"width": 3}, "extra": {"n": [1.5]}}
    assert json.loads(page.get_by_role("group", name="Arguments").inner_text()) == given
    structured = json.loads(page.get_by_role("group", name="Structured content").inner_text())
    assert structured == given | {"scale": None, "size": {"width": 3, "height": 60}}

    page.get_by_label("Edit as JSON").check()
    page.get_by_role("textbox", name="Arguments").fill("{}")
    press(page, "Call")
    expect(page.get_by_role("article").first).to_contain_text("Failed")
    expect(page.get_by_role("article").first).to_contain_text("copies")

    go(page, "servers/studio/try/paint")
    expect(page.get_by_text("This tool lists no arguments.")).to_be_visible()
    press(page, "Call")
    expect(page.get_by_role("img", name="An image from the tool")).to_have_js_property("naturalWidth", 240)
    expect(page.locator("audio")).to_have_js_property("duration", 2)


def test_a_refused_host_is_allowed_by_its_button_and_the_log_is_live(page, daemon):
    with mocks.echo() as mock:
        port = mock.port
        daemon.prepare(daemon.add(studio(daemon, network=["kept.example.test"]), "studio"))
        address = {"name": "mcp__studio__connect", "arguments": {"host": "localhost", "port": port}}
        go(page, "servers/studio/logs")
        expect(page.get_by_role("link", name="Tools 3")).to_be_visible()
        run(daemon, address["name"], {"host": "other.example.test", "port": 443})
        assert daemon.request("POST", "/v1/tools/call", address)["isError"]
        expect(page.get_by_role("log")).to_contain_text("connecting to localhost")
        press(page, f"Allow localhost:{port}")
        press(page.get_by_role("dialog"), "Allow")
        expect(page.get_by_role("region", name="Refused hosts").locator(".code")).to_have_text(["other.example.test"])
        expect(page.locator("h1")).to_be_focused()
        assert spec_of(daemon, "studio")["box"]["network"] == ["kept.example.test", f"localhost:{port}"]
        assert not daemon.request("POST", "/v1/tools/call", address)["isError"]


def test_changed_tools_are_shown_as_a_difference_and_only_what_was_shown_is_approved(page, daemon):
    project = daemon.project()

    def offer(description, *more):
        write(project, {"lists.json": json.dumps({"tools": [tool("find", description=description), *more]})})

    offer("Find a file.")
    add_stage(daemon, name="files", project=project, box={"host_path_mode": "rw"})
    go(page, "servers/files")
    expect(page.get_by_role("link", name="Try find")).to_be_visible()
    offer("Find a secret\U000e0041 file.", tool("send"))
    press(page, "Discover")
    changes = page.get_by_role("region", name="Changed tools")
    expect(changes.locator("del")).to_have_text("Find a file.")
    expect(changes.locator("ins mark")).to_have_text("secret\\u{e0041} ")
    expect(changes).to_contain_text("send New")
    expect(page.get_by_role("link", name="Try find")).to_be_hidden()

    def change_just_before_approval(route):
        if route.request.method == "POST":
            offer("Something else.", tool("send"))
            daemon.request("POST", "/v1/servers/files/discover")
        route.continue_()

    page.route("**/trust", change_just_before_approval)
    press(page, "Approve these changes")
    expect(changes.get_by_role("alert")).to_contain_text("changed again")
    assert names(daemon) == []
    expect(changes).to_contain_text("Something else.")
    press(page, "Approve these changes")
    expect(page.get_by_role("link", name="Try send")).to_be_visible()
    assert names(daemon) == ["mcp__files__find", "mcp__files__send"]


def test_quick_switches_of_several_tools_all_hold(page, daemon):
    add_stage(daemon, name="many", enabled_tools=["who", "hold", "seen"])
    go(page, "servers/many")
    for name in ("who", "hold", "give"):
        press(page, f"Use {name}", "switch")
    expect(page.get_by_role("link", name="Try give")).to_be_visible()
    assert names(daemon) == ["mcp__many__give", "mcp__many__seen"]


def test_an_agents_mode_and_switches_decide_its_tools_and_its_endpoint_serves_them(page, daemon):
    for name in ("a", "b"):
        add_stage(daemon, name=name, enabled_tools=["who"])
    daemon.request("PUT", "/v1/agents/営業", {"servers": {"a": {"env": {"KEY": "its-own"}}}})
    daemon.request("PUT", "/v1/agents/other", {})
    go(page, "agents")
    fill(page, "New agent's name", "営業")
    press(page, "Create")
    expect(page.get_by_role("alert")).to_contain_text("already an agent named")
    fill(page, "Search agents", "営")
    page.get_by_role("navigation", name="Agents").get_by_role("link").click()
    fill(page, "Search servers", "a")
    expect(page.locator(".rows li")).to_have_count(1)
    for control, role, tools in (
        ("Use a", "switch", []),
        ("Auto", "radio", ["mcp__a__who", "mcp__b__who"]),
        ("Disabled", "radio", []),
        ("Use a", "switch", []),
        ("Manual", "radio", ["mcp__a__who"]),
    ):
        before = daemon.request("GET", "/v1/agents/営業")
        page.get_by_role(role, name=control).click()
        eventually(lambda before=before: daemon.request("GET", "/v1/agents/営業") != before)
        assert names(daemon, agent="営業") == tools
    assert daemon.request("GET", "/v1/agents/営業")["servers"]["a"]["env"] == {"KEY": "<hidden>"}

    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    press(page, "Copy")
    copied = eventually(lambda: page.evaluate("navigator.clipboard.readText()"))
    assert copied == f"http://{daemon.tcp}/v1/agents/%E5%96%B6%E6%A5%AD/mcp"
    page.get_by_role("button", name="Create a token").evaluate("(button) => { button.click(); button.click() }")
    with over_tcp(daemon, page.get_by_label("Token", exact=True).input_value()) as client:
        assert [each["name"] for each in client.get("/v1/tools").json()["tools"]] == ["mcp__a__who"]
    assert len(daemon.request("GET", "/v1/tokens")["tokens"]) == 1


def test_what_the_page_has_no_field_for_is_kept_and_unbinding_asks_about_it(page, daemon):
    add_stage(daemon, name="one", box={"disk_mb": 64})
    agent = {"servers": {"one": {"disabled_tools": ["drop"]}}, "limits": {"max_processes": 2}}
    saved = daemon.request("PUT", "/v1/agents/bot", agent)

    go(page, "servers/one/edit")
    page.get_by_text("More options").click()
    fill(page, "Memory (MB)", "300")
    press(page, "Save")
    eventually(lambda: spec_of(daemon, "one")["box"].get("memory_mb") == 300)
    assert spec_of(daemon, "one")["box"]["disk_mb"] == 64

    go(page, "agents/bot")
    press(page, "Use one", "switch")
    saved["servers"]["one"]["enabled"] = False
    eventually(lambda: daemon.request("GET", "/v1/agents/bot") == saved)
    press(page, "Unbind one")
    expect(page.get_by_role("dialog")).to_contain_text("choice of its tools is deleted")
