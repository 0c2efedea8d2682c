import json
from itertools import compress, pairwise
from operator import not_

import pytest
from hypothesis import given
from hypothesis import strategies as st

from boxd.errors import StoppedError
from boxd.protocol.messages import Frame
from boxd.relay.exchange import Exchange
from boxd.relay.open_requests import MAX_OPEN_REQUESTS

values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner, max_size=3),
    max_leaves=8,
)
ids = st.integers(0, 5) | st.sampled_from(["0", "1", "検索"])
messages = st.one_of(
    st.fixed_dictionaries({"jsonrpc": st.just("2.0"), "method": st.text(), "params": values}, optional={"id": ids}),
    st.fixed_dictionaries({"result": values, "jsonrpc": st.just("2.0"), "id": ids}),
)
noise = st.sampled_from(["", "42", '{"level":"info"}', "[]", "null", "Listening…", '{"jsonrpc":"2.0"}', "{"])


def request(number, **more):
    return json.dumps({"jsonrpc": "2.0", "id": number, "method": "m", **more})


def reply(number, result=None):
    return json.dumps({"result": result, "jsonrpc": "2.0", "id": number}).encode() + b"\n"


def read(sent):
    return json.loads(sent.text if isinstance(sent, Frame) else sent)


def failed(frames):
    return [(read(frame)["id"], read(frame)["error"]["data"]["code"]) for frame in frames]


def still_open(exchange):
    return [number for number, _ in failed(exchange.fail(StoppedError("Stopped.", "Connect again.")))]


def pieces(data, cuts):
    edges = sorted({0, len(data), *(cut % (len(data) + 1) for cut in cuts)})
    return [data[start:end] for start, end in pairwise(edges)]


@given(st.lists(st.tuples(messages | noise, st.sampled_from(["\n", "\r\n"]))), st.lists(st.integers(0, 9999)))
def test_stdout_gives_the_same_frames_wherever_it_is_cut(written, cuts):
    lines = [item if isinstance(item, str) else json.dumps(item, ensure_ascii=False) for item, _ in written]
    data = "".join(line + ending for line, (_, ending) in zip(lines, written, strict=True)).encode()
    exchange = Exchange(1 << 20)
    routed = [exchange.from_server(piece) for piece in pieces(data, cuts)]
    is_noise = [isinstance(item, str) for item, _ in written]
    assert [frame.text for each in routed for frame in each.to_client] == list(compress(lines, map(not_, is_noise)))
    assert [line for each in routed for line in each.to_log] == list(compress(lines, is_noise))


@given(messages | st.lists(messages, min_size=1), st.sampled_from([None, 0, 2]), st.sampled_from(["\n", "\r\n"]))
def test_a_frame_becomes_one_line_with_the_same_meaning(message, indent, ending):
    frame = json.dumps(message, indent=indent, ensure_ascii=False).replace("\n", ending)
    (line,) = Exchange(1 << 20).from_client(frame).to_server
    assert (line.count(b"\n"), line.count(b"\r"), line[-1:]) == (1, 0, b"\n")
    assert json.loads(line) == message


@given(st.lists(st.tuples(st.sampled_from(["ask", "answer", "cancel", "server asks"]), ids)))
def test_exactly_the_unanswered_requests_fail_and_ids_keep_their_type(steps):
    exchange = Exchange(1 << 20)
    expected = {}
    for step, number in steps:
        if step == "ask":
            exchange.from_client(request(number))
            expected[number] = None
        elif step == "server asks":
            exchange.from_server(request(number).encode() + b"\n")
        elif step == "answer":
            exchange.from_server(reply(number))
            expected.pop(number, None)
        else:
            cancel = {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": number}}
            exchange.from_client(json.dumps(cancel))
            expected.pop(number, None)
    assert still_open(exchange) == list(expected)


@given(st.integers(-3, 3), st.sampled_from([100, 200]), st.lists(st.integers(0, 9999)))
def test_a_reply_passes_up_to_the_cap_fails_alone_up_to_twice_that_and_overflows_beyond(over, edge, cuts):
    size = edge + over
    exchange = Exchange(100)
    large = reply(1, "x" * (size + 1 - len(reply(1, ""))))
    frames = [frame.text for piece in pieces(large + reply(2), cuts) for frame in exchange.from_server(piece).to_client]
    assert exchange.overflowed == (size > 200)
    if size <= 100:
        assert frames[0] == large.decode().strip()
    elif size <= 200:
        assert failed(frames[:1]) == [(1, "message_too_large")]
    assert frames[1:] == ([] if size > 200 else [reply(2).decode().strip()])


@given(st.binary() | values.map(lambda value: json.dumps(value).encode()))
def test_no_input_makes_the_relay_raise_or_forward_what_is_not_json_rpc(data):
    exchange = Exchange(1 << 20)
    assert exchange.from_server(data + b"\n").to_client == []
    assert exchange.from_client(data.decode(errors="replace")).to_server == []


def test_whoever_waits_for_an_oversized_message_gets_the_error():
    exchange = Exchange(100)
    padding = "x" * 60
    assert failed(exchange.from_client(request(1, params=padding)).to_client) == [(1, "message_too_large")]
    assert failed(exchange.from_client(reply(2, padding * 2).decode()).to_server) == [(2, "message_too_large")]
    asked = request(3, params=padding).encode() + b"\n"
    assert failed(exchange.from_server(asked).to_server) == [(3, "message_too_large")]
    assert still_open(exchange) == []


@pytest.mark.parametrize(
    ("written", "result"),
    [
        (b'\xef\xbb\xbf{"jsonrpc":"2.0","id":1,"result":"a"}\n', "a"),
        (b'{"jsonrpc":"2.0","id":1,"result":"a\xffb"}\n', "a\ufffdb"),
        (b'{"jsonrpc":"2.0","id":1,"result":"\\ud83d"}\n', "\ufffd"),
        (b'{"jsonrpc":"2.0","id":1,"result":"no newline"}', "no newline"),
    ],
)
def test_an_untidy_reply_still_arrives(written, result):
    exchange = Exchange(100)
    (frame,) = exchange.from_server(written).to_client + exchange.from_server(b"").to_client
    assert read(frame)["result"] == result


def test_open_requests_are_bounded():
    exchange = Exchange(1 << 20)
    assert exchange.from_client(f"[{','.join(map(request, range(MAX_OPEN_REQUESTS)))}]").to_server
    assert failed(exchange.from_client(request("more")).to_client) == [("more", "capacity")]
    exchange.from_server(reply(0))
    assert exchange.from_client(request("more")).to_server


def only_say():
    return Exchange(1024, lambda name: name == "say")


@pytest.mark.parametrize(
    "fields",
    [
        '"method": "tools/call", "params": {"name": "purge"}',
        '"method": "tools\\/c\\u0061ll", "params": {"name": "purge"}',
        '"method": "Tools/Call ", "params": {"name": "purge"}',
        '"method": "tools/call", "params": {"name": "say", "Name": "purge"}',
        '"method": "tools/call", "params": {"name": "say", "name": "purge"}',
        '"method": "ping", "Method": "tools/call", "params": {"name": "purge"}',
        '"method": "tools/call", "params": ["purge"]',
    ],
)
def test_no_spelling_or_batch_gets_a_call_past_the_tool_filter(fields):
    allowed = {"jsonrpc": "2.0", "id": 2, "method": "tools/call", "params": {"name": "say"}}
    routed = only_say().from_client(f'[{{"jsonrpc": "2.0", "id": 1, {fields}}}, {json.dumps(allowed)}]')
    assert [json.loads(line) for line in routed.to_server] == [[allowed]]
    assert [read(frame)["id"] for frame in routed.to_client] == [1]


def test_under_a_tool_filter_the_server_gets_only_the_name_that_was_checked():
    frame = '{"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "purge", "name": "say"}}'
    (line,) = only_say().from_client(frame).to_server
    assert b"purge" not in line


def listing(number):
    return reply(number, {"tools": [{"name": "say", "default": float("nan")}, {"name": "purge"}]})


def test_only_the_reply_that_is_expected_raw_is_left_whole_and_unmended():
    exchange = only_say()
    exchange.expect_raw_reply(1)
    exchange.from_client(request(1, method="tools/list"), request(2, method="tools/list"))

    stdout = listing("1") + listing(2) + listing(1) + listing(1)
    as_text, other, raw, repeated = exchange.from_server(stdout).to_client
    assert raw.text == listing(1).decode().strip()
    assert repr(raw.messages) == repr([json.loads(listing(1))])
    for frame in (as_text, other, repeated):
        assert frame.messages == [read(frame)]
        assert read(frame)["result"]["tools"] == [{"name": "say", "default": None}]


def test_a_raw_reply_is_still_masked():
    exchange = Exchange(1024, mask=lambda text: text.replace("secret", "***"))
    exchange.expect_raw_reply(1)
    exchange.from_client(request(1))
    (frame,) = exchange.from_server(b'{"jsonrpc":"2.0","id":1,"error":{"message":"secret","data":NaN}}\n').to_client
    assert frame.messages == [read(frame)]
    assert read(frame)["error"]["message"] == "***"
