import json

from hypothesis import given
from hypothesis import strategies as st

from boxd.errors import MessageTooLargeError
from boxd.langbot.reattach_router import ReattachRouter


def turns(max_bytes=1000):
    made = ReattachRouter(max_bytes, MessageTooLargeError("Too large.", "Ask for less."))
    made.hand_over(is_taken=True)
    return made


def frame(**message):
    return json.dumps({"jsonrpc": "2.0", **message})


def read(frames):
    return [json.loads(each) for each in frames]


@given(st.lists(st.tuples(st.sampled_from(["ask", "answer", "progress", "hand over"]), st.integers(0, 5)), max_size=60))
def test_a_client_gets_its_own_replies_and_progress_and_no_others(steps):
    core, client, asked, unanswered = turns(), 0, [], set()
    for step, number in steps:
        own_id = number if number % 2 else str(number)
        if step == "hand over":
            core.hand_over(is_taken=True)
            client, unanswered = client + 1, set()
        elif step == "ask":
            params = {"from": [client, own_id], "_meta": {"progressToken": own_id}}
            asked += read(core.from_client(frame(id=own_id, method="m", params=params)).to_server)
            unanswered.add(asked[-1]["id"])
        elif asked:
            request = asked[number % len(asked)]
            (asker, own_id), token = request["params"]["from"], request["params"]["_meta"]["progressToken"]
            said, wanted = frame(id=request["id"], result=asker), frame(id=own_id, result=client)
            if step == "progress":
                said, wanted = (
                    frame(method="notifications/progress", params={"progressToken": each, "message": whose})
                    for each, whose in ((token, asker), (own_id, client))
                )
            assert read(core.from_server(said).to_client) == read([wanted] * (request["id"] in unanswered))
            unanswered -= {request["id"]} if step == "answer" else set()


def test_a_cancellation_names_the_request_as_the_server_knows_it():
    core = turns()
    (request,) = read(core.from_client(frame(id="a", method="m")).to_server)
    cancel = frame(method="notifications/cancelled", params={"requestId": "a"})
    assert read(core.from_client(cancel).to_server)[0]["params"] == {"requestId": request["id"]}
    assert core.from_client(cancel).to_server == core.from_server(frame(id=request["id"], result=1)).to_client == []


def test_a_request_of_the_servers_gets_one_answer_whoever_is_there():
    core = turns()
    assert read(core.from_server(frame(id=7, method="roots/list")).to_client)[0]["id"] == 7
    assert read(core.from_client(frame(id=7, result=1)).to_server) == read([frame(id=7, result=1)])
    core.from_server(frame(id=8, method="roots/list"))
    assert [each["id"] for each in read(core.hand_over(is_taken=False).to_server) if "error" in each] == [8]
    assert "error" in read(core.from_server(frame(id=9, method="roots/list")).to_server)[0]
    core.hand_over(is_taken=True)
    assert core.from_client(frame(id=8, result=1)).to_server == []


def test_what_is_too_large_for_the_client_fails_alone():
    core, big = turns(), {"text": "x" * 1000}
    notice = core.from_server(frame(method="notifications/message", params=big))
    assert (notice.to_client, notice.to_log) == ([], ["Too large."])
    asking = core.from_server(frame(id=1, method="sampling/createMessage", params=big))
    assert (asking.to_client, read(asking.to_server)[0]["error"]["message"]) == ([], "Too large.")


def test_a_batch_arrives_as_single_messages_and_half_a_surrogate_pair_survives():
    one = frame(method="notifications/message", params={"data": "\ud83c 天"})
    sent = turns().from_server(f"[{one}, {one}]").to_client
    assert read(each.encode() for each in sent) == read([one, one])
