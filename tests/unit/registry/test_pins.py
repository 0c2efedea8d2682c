"""The states of one server's pins, with the test in the place of the relay."""

import contextlib
import json

import pytest

from boxd.model.server import ServerSpec
from boxd.registry.pins import Definition, ServerPins, ServerVersion
from boxd.store import Store

FIRST = ServerVersion("first spec", order=1)
EDITED = ServerVersion("edited spec", order=2)


@pytest.fixture
def tables(tmp_path):
    with contextlib.closing(Store(tmp_path / "db")) as store:
        yield store.catalog


def load(tables):
    return ServerPins("s", ServerSpec(command="server"), tables, lambda server, definitions: None)


def see(pins, version, *names, agent=None, is_first_page=True):
    page = [Definition({"name": name}, agent) for name in names]
    pins.take_in_page(page, version, agent, is_first_page=is_first_page)


def list_all(pins, version, *names, agent=None):
    see(pins, version, *names, agent=agent)
    pins.end_list(version, agent)


def held(pins):
    return sorted(difference.tool for difference in pins.differences())


def test_an_unfinished_list_pins_its_later_pages_but_no_second_first_page(tables):
    pins = load(tables)
    see(pins, FIRST, "a")
    see(pins, FIRST, "a", "gained")
    see(pins, FIRST, "later", is_first_page=False)
    assert held(pins) == ["gained"]


def test_a_new_agents_keys_open_no_window(tables):
    pins = load(tables)
    list_all(pins, FIRST, "a")
    list_all(pins, FIRST, "a", "private", agent="bot")
    assert held(pins) == ["private"]


def test_a_process_from_before_an_edit_opens_no_window_and_withdraws_nothing_of_a_later_one(tables):
    pins = load(tables)
    list_all(pins, FIRST, "a")
    list_all(pins, EDITED, "a", "from the edit")
    list_all(pins, EDITED, "a", "from the new process")

    list_all(pins, FIRST, "a", "from the old process")
    pins.withdraw_all_but({"a", "from the old process"}, FIRST, None, None)
    assert held(pins) == ["from the new process", "from the old process"]


def test_the_stored_form_keeps_an_open_window_and_what_is_held(tables):
    pins = load(tables)
    see(pins, FIRST, "a")
    see(pins, FIRST, "gained")
    pins.save()

    for_anyone = {"agent": None, "client": None, "after_use": False}
    assert tables.pins("s") == [{"tool": {"name": "a"}, **for_anyone}]
    assert tables.pin_state("s") == {
        "spec": "first spec",
        "source": None,
        "updates": 0,
        "openings": [[None, ["a"]]],
        "is_canonical": True,
        "held": [{"tool": {"name": "gained"}, **for_anyone}],
    }
    reloaded = load(tables)
    assert reloaded.is_pinning(FIRST, None)
    assert held(reloaded) == ["gained"]


@pytest.mark.parametrize("odd", ['é"\n', float("nan"), "\ud800", 1e22], ids=range(4))
def test_any_definition_is_the_same_after_a_restart(tables, odd):
    pinned = Definition({"name": "é", "b": odd, "a": {"name": 1}}, None, "a client")
    changed = Definition({"name": "é", "b": [odd]}, "bot", None, after_use=True)
    pins = load(tables)
    for definition in (pinned, changed):
        pins.take_in_page([definition], FIRST, None, is_first_page=True)
        pins.end_list(FIRST, None)

    reloaded = load(tables)
    assert reloaded.accepted == {pinned.text}
    assert reloaded.held() == [changed]


def test_pins_that_an_earlier_release_wrote_as_the_server_gave_them_still_hold(tables):
    tool = {"name": "a", "description": "é", "execution": {}}
    row = {"tool": tool, "agent": None, "client": None, "after_use": False}
    tables.put_pins("s", json.dumps([row]), json.dumps({"spec": FIRST.spec, "held": []}))
    assert load(tables).accepts(tool)


def test_only_so_many_held_tools_are_remembered(tables, monkeypatch):
    monkeypatch.setattr("boxd.registry.pins.held.MAX_HELD_TOOLS", 2)
    pins = load(tables)
    list_all(pins, FIRST, "a")
    list_all(pins, FIRST, "b", "c", "d")
    assert held(pins) == ["b", "c"]
    assert not pins.accepts({"name": "d"})
