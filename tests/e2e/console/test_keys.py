"""What is typed or pasted into a form is what is saved, and what is left alone stays."""

import contextlib
import json
import sqlite3

import pytest
from playwright.sync_api import expect

from tests.support.browser import fill, go, paste, press

PEM = "-----BEGIN PRIVATE KEY-----\nMIIEvQ+/\n  second line=\n-----END PRIVATE KEY-----\n"


def stored(daemon, name):
    """The spec with its keys, which no route gives."""
    with contextlib.closing(sqlite3.connect(daemon.home / "state/boxd.db")) as db:
        (spec,) = db.execute("SELECT spec FROM servers WHERE name = ?", (name,)).fetchone()
    return json.loads(spec)


def save(page):
    press(page, "Save")
    expect(page.get_by_role("link", name="Edit")).to_be_visible()


def shows_no_stand_in(page):
    texts = page.locator("form :is(input, textarea)").evaluate_all("(fields) => fields.map((each) => each.value)")
    assert texts
    assert not any("<hidden>" in text for text in texts)


def test_a_key_pasted_into_a_stored_one_replaces_it_exactly_and_the_others_stay(page, daemon):
    env = {"REPLACED": "old", "PEM": "old", "ALONE": PEM, "UNDONE": "old", "EMPTY": ""}
    daemon.add({"command": "x", "env": env, "enabled": False}, "keys")
    go(page, "servers/keys/edit")
    values = page.get_by_label("Value", exact=True)
    paste(values.nth(0), "NEW")
    paste(values.nth(1), PEM)
    paste(values.nth(3), "x")
    page.keyboard.press("Backspace")
    press(page, "Add a variable")
    page.get_by_label("Key", exact=True).last.fill("ADDED")
    paste(values.nth(5), PEM.replace("\n", "\r\n"))
    shows_no_stand_in(page)
    save(page)
    assert stored(daemon, "keys")["env"] == env | {"REPLACED": "NEW", "PEM": PEM, "ADDED": PEM}


def test_a_header_is_replaced_exactly_and_one_of_several_lines_is_refused(page, daemon):
    headers = {"Authorization": "Bearer old", "X-Alone": "kept"}
    daemon.add({"url": "https://far.example.test/mcp", "headers": headers, "enabled": False}, "far")
    go(page, "servers/far/edit")
    value = page.get_by_label("Value", exact=True).first
    paste(value, PEM)
    press(page, "Save")
    expect(page.get_by_role("alert")).to_contain_text("one line")
    assert stored(daemon, "far")["headers"] == headers
    value.clear()
    paste(value, "Bearer new")
    page.keyboard.press("Enter")
    expect(page.get_by_role("link", name="Edit")).to_be_visible()
    assert stored(daemon, "far")["headers"] == headers | {"Authorization": "Bearer new"}


def test_a_stored_value_is_not_lost_or_swapped_by_renaming_its_key(page, daemon):
    env = {"FIRST": "one", "SECOND": "two"}
    daemon.add({"command": "x", "env": env, "enabled": False}, "keys")
    go(page, "servers/keys/edit")
    page.get_by_role("button", name="Remove").last.click()
    fill(page, "Key", "SECOND")
    press(page, "Save")
    expect(page.get_by_role("alert")).to_contain_text("cannot move")
    assert stored(daemon, "keys")["env"] == env
    fill(page, "Value", "three")
    save(page)
    assert stored(daemon, "keys")["env"] == {"SECOND": "three"}


def test_odd_arguments_survive_an_edit_of_another_and_a_pasted_one_stays_whole(page, daemon):
    odd = ["a\nb", "", " c ", "d\r\ne"]
    daemon.add({"command": "x", "args": [*odd, "old"], "enabled": False}, "odd")
    go(page, "servers/odd/edit")
    fill(page, "Argument 5", "new")
    press(page, "Add an argument")
    paste(page.get_by_label("Argument 6"), PEM)
    press(page, "Add an argument")
    page.get_by_label("Argument 4").press("Enter")
    page.keyboard.type("put between")
    save(page)
    assert stored(daemon, "odd")["args"] == [*odd, "put between", "new", PEM]


def edit_as_shown(page, daemon, spec, shown):
    """Opens the form on a reply that has these fields, so that the test decides which words hide a key."""
    daemon.add(spec | {"enabled": False}, "words")
    reply = daemon.request("GET", "/v1/servers/words") | shown
    page.route("**/v1/servers/words", lambda route: route.fulfill(json=reply))
    go(page, "servers/words/edit")
    expect(page.get_by_role("button", name="Save")).to_be_visible()
    page.unroute("**/v1/servers/words")
    shows_no_stand_in(page)


def sent_patch(page):
    with page.expect_request(lambda request: request.method == "PATCH") as sent:
        press(page, "Save")
    return sent.value.post_data_json


def test_a_key_in_an_argument_has_a_field_of_its_own(page, daemon):
    args = ["--api-key={}", "--token", "{}", "postgres://me:{}@db/app", "--password={}"]
    real = {"command": "x", "args": [each.format("old") for each in args]}
    edit_as_shown(page, daemon, real, {"args": [each.format("<hidden>") for each in args]})
    paste(page.get_by_label("Key in Argument 1"), "NEW")
    paste(page.get_by_label("Key in Argument 3"), PEM)
    paste(page.get_by_label("Key in Argument 4"), "NEW")
    assert sent_patch(page) == {
        "args": ["--api-key=NEW", "--token", PEM, "postgres://me:NEW@db/app", "--password=<hidden>"]
    }


@pytest.mark.parametrize("action", ["leave", "replace", "remove"])
def test_a_key_in_a_url_is_left_alone_replaced_or_removed(page, daemon, action):
    address = "https://far.example.test/mcp"
    edit_as_shown(page, daemon, {"url": f"{address}?key=old"}, {"url": f"{address}?key=<hidden>"})
    if action == "leave":
        assert sent_patch(page) == {}
    elif action == "replace":
        paste(page.get_by_label("Key in URL"), "NEW")
        save(page)
        assert stored(daemon, "words")["url"] == f"{address}?key=NEW"
    else:
        press(page, "Remove the stored key")
        fill(page, "URL", address)
        save(page)
        assert stored(daemon, "words")["url"] == address


def test_a_pasted_config_gets_exact_values_and_is_imported_again_once_corrected(page, daemon):
    def config(token):
        entry = {"command": "x", "env": {"PEM": "${input:pem}", "TOKEN": token}, "disabled": True}
        # The entry that cannot be imported keeps the page open.
        return json.dumps({"servers": {"mine": entry, "same": {"command": "y", "disabled": True}, "bad": {"args": []}}})

    def import_again():
        expect(imported).to_be_hidden()
        expect(page.get_by_role("article", name="mine")).to_contain_text("Replaces a saved server")
        press(page, "Import 1")
        expect(imported).to_be_visible()
        return stored(daemon, "mine")["env"]

    imported = page.get_by_role("article", name="mine").get_by_text("Imported", exact=True)
    go(page, "add/paste")
    fill(page, "Config", config("typo"))
    press(page, "Read")
    paste(page.get_by_label("pem", exact=True), PEM)
    press(page, "Import 2")
    expect(page.get_by_text("Imported", exact=True)).to_have_count(2)
    assert stored(daemon, "mine")["env"] == {"PEM": PEM, "TOKEN": "typo"}

    fill(page, "Config", config("right"))
    assert import_again() == {"PEM": PEM, "TOKEN": "right"}
    fill(page, "pem", "other")
    assert import_again() == {"PEM": "other", "TOKEN": "right"}
    fill(page, "pem", PEM)
    assert import_again() == {"PEM": PEM, "TOKEN": "right"}
