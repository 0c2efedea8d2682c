"""The routing core, against a model in which any client and the server may do anything at any time."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from boxd.protocol.messages import CANCELLED, error_reply, notification, request, result_reply
from boxd.protocol.versions import ENVELOPE, LISTEN, MODERN, SUBSCRIPTION_KEY, VERSION_KEY, Greeting
from boxd.relay.shared_router import MAX_OPEN_FOR_A_CLIENT, SharedRouter

UPDATED = "notifications/resources/updated"
CAPABILITIES = {"capabilities": {"tools": {}, "resources": {"subscribe": True}, "tasks": {}, "logging": {}}}
# Even clients are legacy, and odd ones modern. Their ids overlap each other's, and those that the server is given.
CLIENTS = st.integers(0, 3)
IDS = st.sampled_from([0, 1, 2, 3, "1", "", 1.5])
URIS = st.sampled_from(["x://a", "x://b"])
VERSIONS = st.sampled_from(["2025-06-18", MODERN])


def connected(version):
    router = SharedRouter()
    router.connected(Greeting(version, CAPABILITIES))
    return router


def asking(client, number, method, params, **meta):
    return request(number, method, params | {"_meta": meta | (ENVELOPE if client % 2 else {})})


def typed(value):
    return type(value), value


CALL_STEPS = st.one_of(
    st.tuples(st.just("call"), CLIENTS, IDS, st.none() | IDS),
    st.tuples(st.just("call"), CLIENTS, IDS, IDS),
    st.tuples(st.just("cancel"), CLIENTS, IDS),
    st.tuples(st.sampled_from(["reply", "progress", "server cancels"]), st.integers(0, 9)),
    st.tuples(st.just("leave"), CLIENTS),
    st.tuples(st.just("crash")),
)


@given(VERSIONS, st.lists(CALL_STEPS, min_size=10, max_size=60))
def test_each_call_is_sent_once_and_all_about_it_reaches_its_own_client_alone(version, steps):
    router = connected(version)
    sent = set()
    opened = {}

    def ended(out):
        assert all(message["method"] == CANCELLED for message in out.to_server)
        return out.to_clients, sorted(message["params"]["requestId"] for message in out.to_server)

    for step in steps:
        match step:
            case "call", client, own, token:
                meta = {} if token is None else {"progressToken": token}
                out = router.from_client(client, asking(client, own, "tools/call", {"name": "t"}, **meta))
                if any(each[:2] == (client, own) for each in opened.values()):
                    assert (out.to_server, [each for each, _ in out.to_clients]) == ([], [client])
                    continue
                (message,) = out.to_server
                seen = message["params"].get("_meta", {})
                assert (message["id"] in sent, VERSION_KEY in seen, out.to_clients) == (False, version == MODERN, [])
                assert seen.get("progressToken") == (None if token is None else message["id"])
                sent.add(message["id"])
                opened[message["id"]] = client, own, token
            case "cancel", client, own:
                mine = [number for number, each in opened.items() if each[:2] == (client, own)]
                assert ended(router.from_client(client, notification(CANCELLED, {"requestId": own}))) == ([], mine)
                opened = {number: each for number, each in opened.items() if number not in mine}
            case "leave", client:
                assert ended(router.leave(client)) == ([], [n for n, each in opened.items() if each[0] == client])
                opened = {number: each for number, each in opened.items() if each[0] != client}
            case "reply", number:
                out = router.from_server(result_reply(number, {"for": number}))
                wanted = [(*opened.pop(number)[:2], number)] if number in opened else []
                got = [(client, typed(each["id"]), each["result"]["for"]) for client, each in out.to_clients]
                assert got == [(client, typed(own), number) for client, own, number in wanted]
            case "progress", number:
                out = router.from_server(notification("notifications/progress", {"progressToken": number}))
                client, _, token = opened.get(number, (None, None, None))
                got = [(to, typed(each["params"]["progressToken"])) for to, each in out.to_clients]
                assert got == ([] if token is None else [(client, typed(token))])
            case "server cancels", number:
                assert router.from_server(notification(CANCELLED, {"requestId": number})).to_clients == []
            case _:
                out = router.disconnected(lambda client, own: error_reply(own, 1, "lost"))
                assert [(to, each["id"]) for to, each in out.to_clients] == [each[:2] for each in opened.values()]
                opened = {}
                assert router.connected(Greeting(version, CAPABILITIES)).to_server == []
        assert router.in_use == bool(opened)


SUBSCRIPTION_STEPS = st.one_of(
    st.tuples(st.sampled_from(["subscribe", "subscribe", "unsubscribe", "leave"]), CLIENTS, URIS),
    st.tuples(st.sampled_from(["update", "update", "update", "crash"]), st.none(), URIS),
)


@given(VERSIONS, st.lists(SUBSCRIPTION_STEPS, min_size=10, max_size=60))
def test_an_update_reaches_each_subscriber_once_and_the_server_has_no_subscription_that_nobody_wants(version, steps):
    router = connected(version)
    wanted = set()
    at_server = {}

    def serve(out):
        """The server's subscriptions are its listens by their ids, or for a legacy one its URIs."""
        for message in out.to_server:
            params = message["params"]
            if message["method"] == LISTEN:
                (at_server[message["id"]],) = params["notifications"]["resourceSubscriptions"]
            elif message["method"] == "resources/subscribe":
                at_server[params["uri"]] = params["uri"]
                router.from_server(result_reply(message["id"], {}))
            else:
                del at_server[params.get("requestId", params.get("uri"))]

    for action, client, uri in steps:
        if action == "subscribe" and (client, uri) not in wanted:
            if client % 2:
                subscribing = asking(client, uri, LISTEN, {"notifications": {"resourceSubscriptions": [uri]}})
            else:
                subscribing = asking(client, uri, "resources/subscribe", {"uri": uri})
            serve(router.from_client(client, subscribing))
            wanted.add((client, uri))
        elif action == "unsubscribe":
            ending = request(0, "resources/unsubscribe", {"uri": uri})
            serve(router.from_client(client, notification(CANCELLED, {"requestId": uri}) if client % 2 else ending))
            wanted.discard((client, uri))
        elif action == "leave":
            serve(router.leave(client))
            wanted = {each for each in wanted if each[0] != client}
        elif action == "crash":
            lost = router.disconnected(lambda client, own: error_reply(own, 1, "lost")).to_clients
            wanted -= {(client, message["id"]) for client, message in lost}
            at_server.clear()
            serve(router.connected(Greeting(version, CAPABILITIES)))
        elif action == "update":
            stamps = [
                {"_meta": {SUBSCRIPTION_KEY: key}} if version == MODERN else {}
                for key in at_server
                if at_server[key] == uri
            ]
            heard = [
                each
                for stamp in stamps
                for each in router.from_server(notification(UPDATED, {"uri": uri} | stamp)).to_clients
            ]
            got = sorted(
                (client, message["params"].get("_meta", {}).get(SUBSCRIPTION_KEY)) for client, message in heard
            )
            assert got == sorted((client, uri if client % 2 else None) for client, each in wanted if each == uri)
        assert set(at_server.values()) == {each for _, each in wanted}


@pytest.mark.parametrize(
    "message",
    [
        request(9, CANCELLED, {"requestId": 1}),
        request(9, "Notifications/Cancelled ", {"requestId": 1}),
        notification("x", {"requestId": 1}) | {"Method": CANCELLED},
        notification("notifications/progress", {"progressToken": 1}),
        request(9, "tools/call", {"_Meta": {"progressToken": 1}}),
        request(9, "tools/call", {"_meta": {"progresstoken": 1}}),
        request(9, "tasks/list", {}),
        request(9, "logging/setLevel", {"level": "debug"}),
        request(True, "tools/call", {}),
        result_reply(1, {}),
    ],
    ids=str,
)
def test_nothing_that_could_touch_another_clients_call_reaches_the_server(message):
    router = connected("2025-11-25")
    assert router.from_client(0, request(1, "tools/call", {"_meta": {"progressToken": 1}})).to_server[0]["id"] == 1
    out = router.from_client(2, message)
    assert (out.to_server, {client for client, _ in out.to_clients} - {2}) == ([], set())


def test_a_servers_request_is_answered_here_and_its_log_goes_to_no_client():
    router = connected("2025-11-25")
    (reply,) = router.from_client(0, request(1, "initialize", {"protocolVersion": "2024-11-05"})).to_clients
    greeting = reply.message["result"]
    assert (greeting["protocolVersion"], set(greeting["capabilities"])) == ("2024-11-05", {"tools", "resources"})
    ping, sampling = (router.from_server(request(5, method, {})) for method in ("ping", "sampling/createMessage"))
    assert (ping.to_server, sampling.to_server[0]["error"]["code"]) == ([result_reply(5, {})], -32601)
    log = router.from_server(notification("notifications/message", {"data": "private"}))
    assert (ping.to_clients + sampling.to_clients + log.to_clients, "private" in log.to_log[0]) == ([], True)


def test_one_client_cannot_use_up_the_requests_of_the_others():
    router = connected(MODERN)
    sent = [
        router.from_client(0, request(number, "tools/call", {})).to_server
        for number in range(MAX_OPEN_FOR_A_CLIENT + 1)
    ]
    assert (sum(map(len, sent)), len(router.from_client(2, request(0, "tools/call", {})).to_server)) == (1000, 1)


def test_a_subscription_that_the_server_ends_is_ended_under_the_clients_own_id():
    router = connected(MODERN)
    first, second = (
        router.from_client(1, asking(1, own, LISTEN, {"notifications": {}})).to_server[0]["id"] for own in "ab"
    )
    by_result = router.from_server(result_reply(first, {"_meta": {SUBSCRIPTION_KEY: first}})).to_clients
    assert by_result == [(1, result_reply("a", {"_meta": {SUBSCRIPTION_KEY: "a"}}))]
    by_cancelling = router.from_server(notification(CANCELLED, {"requestId": second})).to_clients
    assert (by_cancelling, router.in_use) == ([(1, notification(CANCELLED, {"requestId": "b"}))], False)


@pytest.mark.parametrize(
    "ending", [result_reply(1, {}), error_reply(1, -32000, "lost"), notification(CANCELLED, {"requestId": 1})], ids=str
)
def test_a_subscription_of_boxds_own_that_the_server_ends_is_asked_for_again(ending):
    router = connected(MODERN)
    (first,) = router.from_client(0, request("s", "resources/subscribe", {"uri": "x://a"})).to_server
    assert (first["id"], router.renew().to_server, router.from_server(ending).needs_renewal) == (1, [], True)
    assert [each["params"] for each in router.renew().to_server] == [first["params"]]


def test_a_wide_subscription_hears_what_lies_below_it_but_not_what_another_client_subscribed_to():
    router = connected("2025-11-25")
    for client, uri in (0, "x://ada/private"), (2, "x:"):
        router.from_client(client, request(1, "resources/subscribe", {"uri": uri}))
    heard = (
        router.from_server(notification(UPDATED, {"uri": uri})).to_clients for uri in ("x://ada/private", "x://open")
    )
    assert [[client for client, _ in each] for each in heard] == [[0], [2]]


@pytest.mark.parametrize(
    ("version", "wants_whole_lists", "is_shown"),
    [("2025-11-25", False, False), ("2025-11-25", True, True), (MODERN, False, True)],
)
def test_a_tool_that_requires_a_legacy_servers_tasks_is_shown_only_in_whole_lists(version, wants_whole_lists, is_shown):
    router = connected(version)
    tool = {"name": "slow", "execution": {"taskSupport": "required"}}
    (sent,) = router.from_client(0, request(1, "tools/list", {}), wants_whole_lists=wants_whole_lists).to_server
    (reply,) = router.from_server(result_reply(sent["id"], {"tools": [tool]})).to_clients
    assert reply.message["result"]["tools"] == ([tool] if is_shown else [])


@pytest.mark.parametrize("is_refused", [False, True])
def test_a_subscription_that_the_server_refuses_brings_no_updates(is_refused):
    router = connected("2025-06-18")
    (sent,) = router.from_client(0, request(7, "resources/subscribe", {"uri": "x://a"})).to_server
    reply = error_reply(sent["id"], -32602, "No such resource") if is_refused else result_reply(sent["id"], {})
    ((client, passed_on),) = router.from_server(reply).to_clients
    assert (client, passed_on["id"], "error" in passed_on) == (0, 7, is_refused)
    assert bool(router.from_server(notification(UPDATED, {"uri": "x://a"})).to_clients) != is_refused


def test_a_request_in_an_unknown_version_is_told_which_is_supported_and_goes_no_further():
    out = connected(MODERN).from_client(1, request(7, "tools/list", {"_meta": ENVELOPE | {VERSION_KEY: "2099-01-01"}}))
    ((_, reply),) = out.to_clients
    assert reply["error"]["data"] == {"supported": [MODERN], "requested": "2099-01-01"}
    assert out.to_server == []
