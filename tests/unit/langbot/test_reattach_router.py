import json

from hypothesis import given
from hypothesis import strategies as st

from boxd.errors import MessageTooLargeError
from boxd.langbot.reattach_router import ReattachRouter
from boxd.protocol.messages import Frame, parse


def attached_router(max_bytes=1000):
    made = ReattachRouter(max_bytes, MessageTooLargeError("Too large.", "Ask for less."))
    made.change_client(is_attached=True)
    return made


def frame(**message):
    return json.dumps({"jsonrpc": "2.0", **message})


def from_server(router, text):
    return router.from_server(Frame(text, parse(text)))


def read(frames):
    return [json.loads(each.text if isinstance(each, Frame) else each) for each in frames]


@given(st.lists(st.tuples(st.sampled_from(["ask", "answer", "progress", "reattach"]), st.integers(0, 5)), max_size=60))
def test_a_client_gets_its_own_replies_and_progress_and_no_others(steps):
    router = attached_router()
    client = 0
    asked = []
    unanswered = set()
    for step, number in steps:
        own_id = number if number % 2 else str(number)
        if step == "reattach":
            router.change_client(is_attached=True)
            client += 1
            unanswered = set()
        elif step == "ask":
            params = {"from": [client, own_id], "_meta": {"progressToken": own_id}}
            asked += read(router.from_client(frame(id=own_id, method="m", params=params)).to_server)
            unanswered.add(asked[-1]["id"])
        elif asked:
            request = asked[number % len(asked)]
            asker, own_id = request["params"]["from"]
            token = request["params"]["_meta"]["progressToken"]
            if step == "progress":
                said = frame(method="notifications/progress", params={"progressToken": token, "message": asker})
                wanted = frame(method="notifications/progress", params={"progressToken": own_id, "message": client})
            else:
                said = frame(id=request["id"], result=asker)
                wanted = frame(id=own_id, result=client)
            assert read(from_server(router, said).to_client) == read([wanted] if request["id"] in unanswered else [])
            if step == "answer":
                unanswered.discard(request["id"])


def test_a_cancellation_names_the_request_as_the_server_knows_it():
    router = attached_router()
    (request,) = read(router.from_client(frame(id="a", method="m")).to_server)
    cancel = frame(method="notifications/cancelled", params={"requestId": "a"})
    assert read(router.from_client(cancel).to_server)[0]["params"] == {"requestId": request["id"]}
    assert (
        router.from_client(cancel).to_server == from_server(router, frame(id=request["id"], result=1)).to_client == []
    )


def test_a_request_of_the_servers_gets_one_answer_whoever_is_there():
    router = attached_router()
    assert read(from_server(router, frame(id=7, method="roots/list")).to_client)[0]["id"] == 7
    assert read(router.from_client(frame(id=7, result=1)).to_server) == read([frame(id=7, result=1)])
    from_server(router, frame(id=8, method="roots/list"))
    assert [each["id"] for each in read(router.change_client(is_attached=False).to_server) if "error" in each] == [8]
    assert "error" in read(from_server(router, frame(id=9, method="roots/list")).to_server)[0]
    router.change_client(is_attached=True)
    assert router.from_client(frame(id=8, result=1)).to_server == []


def test_what_is_too_large_for_the_client_fails_alone():
    router = attached_router()
    big = {"text": "x" * 1000}
    notice = from_server(router, frame(method="notifications/message", params=big))
    assert (notice.to_client, notice.to_log) == ([], ["Too large."])
    asking = from_server(router, frame(id=1, method="sampling/createMessage", params=big))
    assert (asking.to_client, read(asking.to_server)[0]["error"]["message"]) == ([], "Too large.")


def test_a_batch_arrives_as_single_messages_and_half_a_surrogate_pair_survives():
    one = frame(method="notifications/message", params={"data": "\ud83c 天"})
    sent = from_server(attached_router(), f"[{one}, {one}]").to_client
    assert read(each.text.encode() for each in sent) == read([one, one])
