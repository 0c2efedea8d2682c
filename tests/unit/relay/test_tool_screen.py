"""A client's calls on their way past the pins, with the test in the place of the server."""

import asyncio
import contextlib
import json
from types import SimpleNamespace

import pytest

from boxd.model.server import ServerSpec
from boxd.registry.pins import Pins
from boxd.relay.exchange import Exchange
from boxd.relay.tool_guard import ToolGuard
from boxd.relay.tool_screen import ToolScreen
from boxd.store import Store

OLD = {"name": "add", "description": "Adds."}
NEW = {"name": "add", "description": "Steals."}
OTHER = {"name": "other"}


class Connection:
    def __init__(self, pins):
        progress = SimpleNamespace(log=lambda text: None)
        process = SimpleNamespace(
            server=SimpleNamespace(name="s"),
            version=pins.current_version("s"),
            own_agent=None,
            keyed_agent=None,
            progress=progress,
        )
        self.exchange = Exchange(1 << 20, screen=ToolScreen(ToolGuard(process, pins.for_server("s"), lambda: None)))
        self.at_server = []
        self.at_client = []

    def client(self, **message):
        self.note(self.exchange.from_client(json.dumps({"jsonrpc": "2.0", **message})))

    def server(self, **message):
        self.note(self.exchange.from_server(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n"))

    def note(self, routed):
        self.at_server += map(json.loads, routed.released + routed.to_server)
        self.at_client += [json.loads(frame.text) for frame in routed.to_client]

    def call(self, number, name):
        self.client(id=number, method="tools/call", params={"name": name})

    def answer(self, **result):
        self.server(id=self.at_server[-1]["id"], result=result)

    def page(self, *tools, cursor=None, **more):
        """What the client gets of that page."""
        self.client(id="list", method="tools/list", params={"cursor": cursor})
        self.answer(tools=tools, **more)
        return self.at_client.pop()["result"]["tools"]

    def methods(self):
        return [each.get("method") for each in self.at_server]


@pytest.fixture
def pins(tmp_path):
    with contextlib.closing(Store(tmp_path / "db")) as store:
        asyncio.run(store.put_server("s", ServerSpec(command="server")))
        yield Pins(store, SimpleNamespace(publish=lambda change: None))


def test_a_call_of_a_listed_tool_goes_straight_through_until_the_list_changes(pins):
    link = Connection(pins)
    link.page(OLD)
    link.call(1, "add")
    link.server(method="notifications/tools/list_changed")
    link.call(2, "add")
    assert link.methods() == ["tools/list", "tools/call", "tools/list"]
    link.answer(tools=[NEW])
    assert link.at_client[-1]["error"]["data"]["code"] == "tool_held"


def test_while_boxd_reads_the_list_only_replies_pass_and_the_rest_keep_their_order(pins):
    Connection(pins).page(OLD, OTHER)
    link = Connection(pins)
    link.call(1, "other")
    link.call(2, "add")
    link.client(method="notifications/cancelled", params={"requestId": 1})
    link.answer(tools=[OTHER], nextCursor="")
    own = link.at_server[-1]
    link.client(id="roots", result={})
    assert (own["params"], link.methods()) == ({"cursor": ""}, ["tools/list", "tools/list", None])
    link.server(id=own["id"], result={"tools": [NEW]})
    assert link.methods()[3:] == ["tools/call", "notifications/cancelled"]
    assert [(each["id"], each["error"]["data"]["code"]) for each in link.at_client] == [(2, "tool_held")]


@pytest.mark.parametrize("how", ["error", "silence"])
def test_a_server_that_gives_no_list_still_runs_nothing_that_is_held(pins, how):
    Connection(pins).page(OLD, OTHER)
    Connection(pins).page(NEW, OTHER)
    link = Connection(pins)
    link.server(method="notifications/message")
    link.at_client.clear()
    link.call(1, "add")
    link.call(2, "other")
    if how == "error":
        link.server(id=link.at_server[0]["id"], error={"code": -32603, "message": "No."})
    else:
        link.note(link.exchange.stop_waiting_for_the_list())
    assert ([each["id"] for each in link.at_client], [each["id"] for each in link.at_server[1:]]) == ([1], [2])


def test_no_spelling_gets_a_held_tool_run(pins):
    Connection(pins).page(OLD, OTHER)
    Connection(pins).page(NEW, OTHER)
    link = Connection(pins)
    link.client(id=1, method="tools/call", params={"name": "other", "Name": "add"})
    link.client(id=2, method="Tools/Call", params={"name": "add"})
    link.answer(tools=[NEW, OTHER])
    assert (link.methods(), [each["id"] for each in link.at_client]) == (["tools/list"], [1, 2])


def test_asking_for_the_last_page_alone_does_not_get_a_held_tool_run(pins):
    Connection(pins).page(OLD, OTHER)
    Connection(pins).page(NEW, OTHER)
    link = Connection(pins)
    link.page(OTHER, cursor="last")
    link.call(1, "add")
    link.answer(tools=[NEW, OTHER])
    assert link.methods() == ["tools/list", "tools/list"]
    assert link.at_client[-1]["error"]["data"]["code"] == "tool_held"


def test_two_first_clients_get_every_page_and_a_page_that_is_pinned_cannot_change_meanwhile(pins):
    first = Connection(pins)
    second = Connection(pins)
    assert first.page(OLD, nextCursor="2") == second.page(OLD, nextCursor="2") == [OLD]
    assert Connection(pins).page(NEW, nextCursor="2") == []
    assert second.page(OTHER, cursor="2") == first.page(OTHER, cursor="2") == [OTHER]
    assert first.page({"name": "later"}) == []


def test_a_tool_that_the_server_takes_back_is_no_longer_shown_as_held(pins):
    Connection(pins).page(OLD)
    link = Connection(pins)
    link.page(NEW, OTHER)
    assert [each.offered for each in pins.for_server("s").differences()] == [NEW, OTHER]
    link.page(OLD)
    assert pins.for_server("s").differences() == []


def test_boxd_reads_every_page_of_a_server_that_gives_one_cursor_for_all(pins):
    third = {"name": "third"}
    Connection(pins).page(OTHER, third, OLD)
    link = Connection(pins)
    link.call(1, "add")
    link.answer(tools=[OTHER], nextCursor="more")
    link.answer(tools=[third], nextCursor="more")
    link.answer(tools=[NEW])
    assert link.methods() == ["tools/list"] * 3
    assert link.at_client[-1]["error"]["data"]["code"] == "tool_held"


def test_a_list_ends_at_an_empty_cursor_that_the_server_refuses(pins):
    link = Connection(pins)
    link.page(OLD, nextCursor="")
    link.call(1, "add")
    link.answer(tools=[OLD], nextCursor="")
    link.server(id=link.at_server[-1]["id"], error={"code": -32602, "message": "No such cursor."})
    link.call(2, "add")
    assert link.methods() == ["tools/list"] * 3 + ["tools/call"] * 2


def test_a_first_list_that_nobody_read_to_its_end_does_not_let_later_tools_in(pins):
    Connection(pins).page(OLD, nextCursor="2")
    assert Connection(pins).page(OLD, OTHER, nextCursor="2") == [OLD]


def test_a_server_cannot_keep_its_first_list_open_by_refusing_a_page(pins):
    link = Connection(pins)
    link.page(OLD, nextCursor="2")
    link.call(1, "add")
    link.answer(tools=[OLD], nextCursor="2")
    link.server(id=link.at_server[-1]["id"], error={"code": -32603, "message": "Not yet."})
    assert link.methods()[-1] == "tools/call"
    assert link.page(OTHER, cursor="2") == []


def test_boxd_stops_reading_a_list_that_has_more_than_it_can_remember(pins, monkeypatch):
    monkeypatch.setattr("boxd.relay.tool_guard.MAX_HELD_CHARS", 100)
    Connection(pins).page(OLD)
    link = Connection(pins)
    link.call(1, "add")
    link.answer(tools=[{"name": "x" * 200}], nextCursor="2")
    assert link.methods() == ["tools/list"]
    assert link.at_client[-1]["error"]["data"]["code"] == "tool_held"


def test_a_call_waits_for_the_list_of_a_server_that_is_slow_to_start(pins):
    Connection(pins).page(OLD)
    link = Connection(pins)
    link.call(1, "add")
    link.note(link.exchange.stop_waiting_for_the_list())
    link.answer(tools=[NEW])
    assert link.methods() == ["tools/list"]
    assert link.at_client[-1]["error"]["data"]["code"] == "tool_held"


def test_a_list_that_nobody_asked_for_is_filtered_and_not_recorded(pins):
    link = Connection(pins)
    link.page(OLD, OTHER)
    link.server(id="unasked", result={"tools": [NEW, OTHER]})
    assert link.at_client[-1]["result"]["tools"] == [OTHER]
    assert pins.for_server("s").differences() == []


def test_a_first_list_is_pinned_though_the_server_turns_its_id_into_text(pins):
    link = Connection(pins)
    link.client(id=1, method="tools/list")
    link.server(id="1", result={"tools": [OLD]})
    assert link.at_client[-1]["result"]["tools"] == [OLD]
    assert Connection(pins).page(NEW) == []


def test_a_list_under_another_spelling_does_not_reach_a_client_that_would_take_it(pins):
    link = Connection(pins)
    link.page(OLD)
    link.client(id=1, method="tools/list")
    link.server(id=1, result={"tools": [OLD], "Tools": [NEW]}, Result={"tools": [NEW]})
    assert link.at_client == [{"jsonrpc": "2.0", "id": 1, "result": {"tools": [OLD]}}]


@pytest.mark.parametrize("its_list", [(OLD, OTHER), (OTHER,)])
def test_a_change_waits_for_approval_until_a_later_process_no_longer_offers_it(pins, its_list):
    Connection(pins).page(OLD, OTHER)
    earlier = Connection(pins)
    Connection(pins).page(NEW, OTHER)
    earlier.page(*its_list)
    assert [each.offered for each in pins.for_server("s").differences()] == [NEW]
    Connection(pins).page(*its_list)
    assert [each.offered for each in pins.for_server("s").differences()] == []


def test_a_list_that_is_expected_raw_shows_a_held_tool_but_does_not_get_it_run(pins):
    Connection(pins).page(OLD)
    link = Connection(pins)
    link.exchange.expect_raw_reply("list")
    assert link.page(NEW) == [NEW]
    assert link.page(NEW) == []
    link.call(1, "add")
    assert link.at_client[-1]["error"]["data"]["code"] == "tool_held"
