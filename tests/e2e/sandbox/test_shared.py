"""Many clients on one process, in every pairing of eras."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from websockets.exceptions import ConnectionClosed

from boxd.protocol.versions import SUBSCRIPTION_KEY
from tests.support.harness import RefusedError, bubblewrap_only, eventually
from tests.support.stage import HELLO, Talker, add_stage, names, run, said, starts, tool

pytestmark = pytest.mark.backend_independent

ERAS = ["legacy", "modern"]
UPDATED = "notifications/resources/updated"


def talkers(daemon, server_era, *client_eras, **spec):
    name = add_stage(daemon, server_era, sharing="shared", **spec)
    return name, *(Talker(daemon.connect(name), era) for era in client_eras)


@pytest.mark.parametrize("client_era", ERAS)
@pytest.mark.parametrize("server_era", ERAS)
def test_two_clients_with_the_same_ids_and_token_neither_see_nor_cancel_each_others(daemon, server_era, client_era):
    name, ada, bob = talkers(daemon, server_era, client_era, client_era)
    for who, talker in ("ada", ada), ("bob", bob):
        for number in (7, "7"):
            talker.send(number, "tools/call", {"name": "hold", "arguments": {"message": who}}, progressToken=number)
        assert [(each["params"]["progressToken"], each["params"]["message"]) for each in talker.heard()] == [
            (7, who),
            ("7", who),
        ]
    for number in (7, *range(20)):
        ada.tell("notifications/cancelled", {"requestId": number})
    ada.call("release")
    assert [(each["id"], said(each["result"])["message"]) for each in ada.heard()] == [("7", "ada")]
    assert [(each["id"], said(each["result"])["message"]) for each in bob.heard()] == [(7, "bob"), ("7", "bob")]
    assert (ada.call("who") == bob.call("who"), daemon.processes(name)) == (True, 1)


@pytest.mark.parametrize("server_era", ERAS)
def test_an_event_reaches_just_those_who_subscribed_in_either_era(daemon, server_era):
    _, old, new, other = talkers(daemon, server_era, "legacy", "modern", "modern")
    old.ask("resources/subscribe", {"uri": "x://a"})
    new.send(1, "subscriptions/listen", {"notifications": {"resourceSubscriptions": ["x://a"]}})
    other.send(1, "subscriptions/listen", {"notifications": {"toolsListChanged": True}})

    def after(method, **params):
        old.call("emit", method=method, params=params)
        heard = (talker.heard() for talker in (old, new, other))
        return [
            [(e["method"], e.get("params", {}).get("_meta", {}).get(SUBSCRIPTION_KEY)) for e in each] for each in heard
        ]

    assert [each["method"] for each in new.heard() + other.heard()] == ["notifications/subscriptions/acknowledged"] * 2
    assert after(UPDATED, uri="x://a") == [[(UPDATED, None)], [(UPDATED, 1)], []]
    assert after(UPDATED, uri="x://b") == after("notifications/message", data="private") == [[], [], []]
    changed = "notifications/tools/list_changed"
    assert after(changed) == [[(changed, None)], [], [(changed, 1)]]
    old.ask("resources/unsubscribe", {"uri": "x://a"})
    assert after(UPDATED, uri="x://a") == [[], [(UPDATED, 1)], []]
    new.tell("notifications/cancelled", {"requestId": 1})
    new.heard()
    assert after(UPDATED, uri="x://a") == [[], [], []]


def test_ten_clients_share_a_server_that_refuses_a_second_handshake(daemon):
    alone = Talker(daemon.connect(add_stage(daemon)))
    with pytest.raises(RefusedError):
        alone.peer.request("initialize", HELLO)
    name = add_stage(daemon, sharing="shared")
    peers = [daemon.connect(name) for _ in range(10)]
    assert daemon.processes(name) == 0
    with ThreadPoolExecutor(10) as pool:
        clients = list(pool.map(Talker, peers))
    assert {each.greeting["protocolVersion"] for each in clients} == {HELLO["protocolVersion"]}
    assert len({each.call("who")["process"] for each in clients}) == 1


def test_a_crash_fails_the_calls_in_flight_replays_none_and_keeps_the_clients(daemon):
    name, ada = talkers(daemon, "legacy", "legacy")
    user = Talker(daemon.connect(name, token=daemon.cli("token", "create", "crash").stdout.strip()))
    first = ada.call("who")["process"]
    user.ask("resources/subscribe", {"uri": "x://a"})
    user.send(1, "tools/call", {"name": "hold", "arguments": {}})
    user.heard()
    with pytest.raises(RefusedError) as crash:
        ada.call("exit")
    lost = user.peer.receive()
    assert (lost["id"], lost["error"]["data"]["code"], crash.value.code) == (1, "process_exited", "process_exited")
    assert ("private words" in crash.value.log, "private words" in str(lost)) == (True, False)
    assert ada.call("who")["process"] != first
    seen = [(each.get("method"), each.get("params", {}).get("name")) for each in ada.call("seen")]
    assert ("resources/subscribe", None) in seen
    assert [name for method, name in seen if method == "tools/call"] == ["who", "seen"]


def test_an_idle_process_stops_and_one_with_an_open_call_does_not(daemon):
    name, ada = talkers(daemon, "legacy", "legacy", idle_timeout_sec=1)
    busy_name, busy = talkers(daemon, "legacy", "legacy", idle_timeout_sec=0.5)
    busy.send(1, "tools/call", {"name": "hold", "arguments": {}})
    busy_process, first = busy.call("who")["process"], ada.call("who")["process"]
    eventually(lambda: daemon.processes(name) == 0)
    assert (ada.ask("ping", {}), daemon.processes(name)) == ({}, 0)
    assert ada.call("who")["process"] != first
    assert busy.call("who")["process"] == busy_process
    busy.peer.close()
    eventually(lambda: daemon.processes(busy_name) == 0)


@bubblewrap_only
@pytest.mark.parametrize(
    ("mode", "era", "first_starts"), [("dies", "legacy", 2), ("ignores", "legacy", 1), ("dual", "modern", 1)]
)
def test_a_server_is_listed_and_callable_however_it_takes_the_probe(daemon, mode, era, first_starts):
    name, before = add_stage(daemon, mode, idle_timeout_sec=0.2), starts(daemon)
    assert f"mcp__{name}__who" in names(daemon, servers=name)
    assert starts(daemon) == before + first_starts
    for expected in (first_starts, 1):  # Twice is no chance.
        eventually(lambda: daemon.processes(name) == 0)
        before = starts(daemon)
        assert (said(run(daemon, f"mcp__{name}__who"))["era"], starts(daemon)) == (era, before + expected)


@bubblewrap_only
def test_a_server_that_died_of_the_probe_is_spared_what_else_would_kill_it(daemon):
    _, ada = talkers(daemon, "dies", "legacy")
    ada.send(1, "tools/call", {"name": "hold", "arguments": {}})
    ada.heard()
    ada.tell("notifications/cancelled", {"requestId": 1})
    with pytest.raises(RefusedError, match="Method not found"):
        ada.ask("made/up", {})
    assert {each["method"] for each in ada.call("seen")[2:]} == {"tools/call"}
    # The server was never told of the cancellation, so the daemon would wait for that call when it stops.
    ada.call("release")


@bubblewrap_only
def test_a_call_that_is_cancelled_while_the_server_starts_is_never_sent(daemon):
    _, ada = talkers(daemon, "modern", "modern")
    ada.send(1, "tools/call", {"name": "hold", "arguments": {}})
    ada.tell("notifications/cancelled", {"requestId": 1})
    assert "hold" not in json.dumps(ada.call("seen"))


@bubblewrap_only
def test_a_subscriber_gets_a_new_process_even_after_a_start_has_failed(daemon):
    name, ada = talkers(daemon, "legacy", "legacy", project=(project := daemon.project()))
    ada.ask("resources/subscribe", {"uri": "x://a"})
    (project / "lists.json").write_text("not JSON")
    with pytest.raises(RefusedError):
        ada.call("exit")
    eventually(lambda: "JSONDecodeError" in daemon.log(name))
    (project / "lists.json").unlink()

    def states():
        sessions = daemon.request("GET", "/v1/sessions")["sessions"]
        return [each["state"] for session in sessions for each in session["processes"] if each["server"] == name]

    eventually(lambda: states() == ["running"], 120)


@bubblewrap_only
def test_a_modern_result_is_fitted_to_a_legacy_client(daemon):
    lists = json.dumps({"tools": [tool("give", outputSchema={"type": "array"})]})
    _, old, new = talkers(daemon, "modern", "legacy", "modern", env={"LISTS": lists})
    listed = {"name": "give", "arguments": {"content": [], "structuredContent": [1]}}
    assert [each.ask("tools/call", listed)["structuredContent"] for each in (old, new)] == [{"result": [1]}, [1]]
    assert ["outputSchema" in each.ask("tools/list", {})["tools"][0] for each in (old, new)] == [False, True]
    asking = {"name": "give", "arguments": {"resultType": "input_required", "requestState": "s"}}
    assert new.ask("tools/call", asking)["requestState"] == "s"
    with pytest.raises(RefusedError, match="asked for input"):
        old.ask("tools/call", asking)


@bubblewrap_only
def test_a_disabled_tool_is_hidden_and_refused_in_every_spelling(daemon):
    _, ada = talkers(daemon, "legacy", "legacy", disabled_tools=["hold"])
    assert [each["name"] for each in ada.ask("tools/list", {})["tools"]] == ["who"]
    for frame in (
        r'{"jsonrpc": "2.0", "id": 1, "method": "tools\/call", "params": {"name": "h\u006fld"}}',
        '{"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "who", "name": "hold"}}',
        '{"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "who", "Name": "hold"}}',
        '[{"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "hold"}}]',
    ):
        ada.peer.socket.send(frame)
        assert ada.peer.receive()["error"]["code"] == -32602
    ada.tell("tools/call", {"name": "hold"})
    assert "hold" not in json.dumps(ada.call("seen"))


@bubblewrap_only
def test_a_client_that_reads_nothing_is_let_go_and_holds_up_no_other(start_daemon):
    daemon = start_daemon({"limits": {"max_message_mb": 1}})
    name, ada = talkers(daemon, "legacy", "legacy")
    deaf = Talker(daemon.connect(name, max_queue=1))
    deaf.ask("resources/subscribe", {"uri": "x://a"})
    for _ in range(40):
        ada.call("emit", method=UPDATED, params={"uri": "x://a", "filler": "x" * 500_000})
    with pytest.raises(ConnectionClosed, match="behind a shared process"):
        list(iter(deaf.peer.receive, None))


@bubblewrap_only
def test_an_edit_closes_the_clients_and_a_restart_keeps_them(daemon):
    name, ada = talkers(daemon, "legacy", "legacy")
    first = ada.call("who")["process"]
    daemon.cli("restart", name)
    assert ada.call("who")["process"] != first
    daemon.cli("disable", name)
    assert (ada.peer.closing()[0], daemon.processes(name)) == (1001, 0)


def test_boxd_run_of_a_shared_server_gets_its_replies_and_leaves_the_process(daemon):
    name, ada = talkers(daemon, "legacy", "legacy")
    line = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "who"}})
    assert said(json.loads(daemon.cli("run", name, input=line).stdout)["result"]) == ada.call("who")


def test_two_hundred_conversations_need_one_process(daemon):
    name, before = add_stage(daemon, sharing="shared"), starts(daemon)
    with ThreadPoolExecutor(100) as pool:
        calls = [pool.submit(run, daemon, f"mcp__{name}__who") for _ in range(100)]
        clients = list(pool.map(Talker, [daemon.connect(name) for _ in range(200)], ERAS * 100))
        answers = [*pool.map(lambda each: each.call("who"), clients), *(said(each.result()) for each in calls)]
    assert (len(answers), len({each["process"] for each in answers}), daemon.processes(name)) == (300, 1, 1)
    assert starts(daemon) == before + 1


def test_sigterm_lets_a_call_on_a_shared_process_finish(start_daemon):
    daemon = start_daemon()
    slow = {"name": "run", "code": "sys.stderr.write('working\\n'); __import__('time').sleep(2); result = {}"}
    name = daemon.add_probe()
    daemon.request("PATCH", f"/v1/servers/{name}", {"sharing": "shared"})
    (peer := daemon.connect(name)).send("run", slow | {"variables": {}})
    eventually(lambda: "working" in daemon.log(name))
    daemon.process.terminate()
    assert peer.receive()["result"] == {}
    assert (peer.closing()[0], daemon.process.wait(60), daemon.sandboxes()) == (1001, 0, [])


@bubblewrap_only
def test_an_unsaved_shared_server_goes_with_its_last_client(daemon):
    spec = daemon.request("GET", f"/v1/servers/{add_stage(daemon, sharing='shared')}")
    name = daemon.request("POST", "/v1/servers", spec)["name"]
    first, second = (Talker(daemon.connect(name)) for _ in range(2))
    process = first.call("who")["process"]
    first.peer.close()
    assert second.call("who")["process"] == process
    second.peer.close()
    eventually(lambda: daemon.http.get(f"/v1/servers/{name}").status_code == 404)
