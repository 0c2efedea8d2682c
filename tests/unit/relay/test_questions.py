from types import SimpleNamespace

import pytest

from boxd.protocol.messages import CANCELLED, notification, request, result_reply
from boxd.protocol.versions import Greeting
from boxd.relay import questions
from boxd.relay.questions import ELICIT
from boxd.relay.shared_router import SharedRouter

ACCEPTED = {"action": "accept", "content": {}}


@pytest.fixture
def time(monkeypatch):
    now = {"sec": 0}
    monkeypatch.setattr(questions, "time", SimpleNamespace(monotonic=lambda: now["sec"]))
    return now


@pytest.fixture
def router(time):
    """Its clients 1 and 2 can answer questions, and 3 cannot."""
    router = SharedRouter()
    router.connected(Greeting("2025-11-25", {}))
    for client in (1, 2):
        router.from_client(client, request(0, "initialize", {"capabilities": {"elicitation": {}}}))
    return router


def call(router, client, method="tools/call"):
    return router.from_client(client, request("call", method, {})).forwarded_id


def who_is_asked(router):
    out = router.from_server(request("q", ELICIT, {"message": "Who?"}))
    assert len(out.to_clients) + len(out.to_server) == 1
    return out.to_clients[0][0] if out.to_clients else None


def test_only_the_client_that_was_asked_can_answer(router):
    call(router, 1)
    call(router, 2, "tools/list")
    ((client, question),) = router.from_server(request("q", ELICIT, {})).to_clients
    assert client == 1

    answer = result_reply(question["id"], ACCEPTED)
    assert router.from_client(2, answer).to_server == []
    assert router.from_client(1, answer).to_server == [result_reply("q", ACCEPTED)]
    assert router.from_client(1, answer).to_server == []


@pytest.mark.parametrize("callers", [[], [3], [1, 2], [1, 3]])
def test_a_question_is_refused_unless_just_one_caller_can_be_meant_and_can_answer(router, callers):
    for client in callers:
        call(router, client)
    assert who_is_asked(router) is None


@pytest.mark.parametrize("ending", ["reply", "time"])
def test_a_cancelled_call_could_be_meant_until_it_is_over(router, time, ending):
    cancelled = call(router, 1)
    router.leave(1)
    call(router, 2)
    assert who_is_asked(router) is None

    if ending == "reply":
        router.from_server(result_reply(cancelled, {}))
    else:
        time["sec"] += 121
    assert who_is_asked(router) == 2


def test_the_server_hears_that_a_question_will_get_no_answer(router):
    call(router, 1)
    assert who_is_asked(router) == 1
    out = router.from_client(1, notification(CANCELLED, {"requestId": "call"}))
    assert result_reply("q", {"action": "cancel"}) in out.to_server


def test_a_question_that_the_server_takes_back_is_closed_at_its_client(router):
    call(router, 1)
    ((_, question),) = router.from_server(request("q", ELICIT, {})).to_clients
    out = router.from_server(notification(CANCELLED, {"requestId": "q"}))
    assert out.to_clients == [(1, notification(CANCELLED, {"requestId": question["id"]}))]
    assert not router.questions.any_open()


def test_no_question_stays_open_once_its_call_is_answered(router):
    forwarded = call(router, 1)
    assert who_is_asked(router) == 1
    assert router.from_server(result_reply(forwarded, {})).to_server == [result_reply("q", {"action": "cancel"})]
    assert not router.questions.any_open()


def test_calls_that_were_cancelled_long_ago_keep_no_question_from_its_caller(router, time):
    for _ in range(1100):
        time["sec"] += 1
        call(router, 1)
        router.from_client(1, notification(CANCELLED, {"requestId": "call"}))
    call(router, 1)
    assert who_is_asked(router) == 1
