"""A long message is read in pieces, and means what it would if it were parsed at once."""

import json
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from boxd.errors import MessageTooLargeError
from boxd.protocol import envelopes, pieces, text_reader
from boxd.protocol.long_text import Bulk
from boxd.protocol.mending import mend
from boxd.protocol.messages import pieces_of, request, result_reply, write
from boxd.protocol.text_reader import LongReader, bulks_in, without_bulk
from boxd.relay.exchange import Exchange
from boxd.telemetry.redactor import Redactor

MANY = b"[" + b"[]," * 40_000 + b"[]]"
PADDING = b'"pad":"' + b"x" * 70_000 + b'"'

awkward_texts = st.text('ab"\\,:[]{}u é天😀\n\ud800\udc00', max_size=60)
values = st.recursive(
    st.none() | st.integers() | st.floats() | awkward_texts,
    lambda inner: st.lists(inner, max_size=5) | st.dictionaries(awkward_texts, inner, max_size=4),
    max_leaves=12,
)


def read(data, *, for_a_client=True, **options):
    reader = LongReader(for_a_client=for_a_client, **options)
    reader.feed(data)
    return reader


def read_in_tiny_pieces(data, size, **options):
    with (
        mock.patch.object(text_reader, "PIECE_BYTES", size),
        mock.patch.object(pieces, "_MIN_CUT_STRING_BYTES", 20),
        mock.patch.object(envelopes, "_MAX_PARSED_VALUES", 5),
    ):
        return read(data, **options).finish()


def value_of(text):
    return json.loads(b"".join(pieces_of(text)))


def ask(exchange, message):
    return exchange.from_client(read(message, for_a_client=False).finish())


def reply_with(result, request_id=1):
    return b'{"result":%b,"jsonrpc":"2.0","id":%d}\n' % (result, request_id)


def open_exchange(method="tools/call", **rules):
    exchange = Exchange(2**26, **rules)
    exchange.from_client(json.dumps(request(1, method, {"name": "on"})))
    return exchange


@settings(max_examples=60, deadline=None)
@given(values, values, st.integers(1, 60), st.booleans(), st.sampled_from([None, 1]))
def test_any_message_cut_anywhere_is_passed_on_and_written_anew_with_the_same_value(one, other, size, escapes, indent):
    message = result_reply(1, {"a": one, "tools": [other, one], "_meta": {"b": other}})
    data = json.dumps(message, ensure_ascii=escapes, indent=indent).encode(errors="backslashreplace")
    expected = json.loads(mend(data.decode()))

    text = read_in_tiny_pieces(data, size)
    assert value_of(text) == expected
    assert value_of(write(text.messages[0])) == expected
    assert not any(b"\n" in piece for piece in text.pieces)


@settings(max_examples=60, deadline=None)
@given(values, st.integers(1, 40), st.integers(0), st.sampled_from([b"", *(bytes([each]) for each in b'",:[]{}\\0')]))
def test_a_damaged_text_is_json_only_if_it_is_to_a_plain_parser(value, size, place, replacement):
    data = json.dumps(result_reply(1, {"a": value})).encode()
    place %= len(data)
    data = data[:place] + replacement + data[place + 1 :]
    try:
        json.loads(data)
    except ValueError:
        assert read_in_tiny_pieces(data, size).messages is None
    else:
        assert read_in_tiny_pieces(data, size).messages is not None


def test_a_result_of_many_tiny_values_is_passed_on_unparsed():
    line = reply_with(b'{"structuredContent":%b,"isError":false}' % MANY)
    exchange = open_exchange()
    (frame,) = exchange.from_server(line).to_client
    assert b"".join(frame.text.pieces) == line.rstrip()
    assert isinstance(frame.messages[0]["result"]["structuredContent"], Bulk)
    assert frame.messages[0]["result"]["isError"] is False
    assert not exchange.waiting
    assert exchange.held_bytes == 0


@pytest.mark.parametrize(
    "odd", [b"NaN", b'"\\ud800"', b"1" * 5000, b"[" * 50_000 + b"]" * 50_000, b'"\xff"'], ids=lambda odd: str(odd[:8])
)
def test_a_long_reply_is_mended_as_a_short_one_is(odd):
    line = reply_with(b'{"odd":%b,%b}' % (odd, PADDING))
    (frame,) = open_exchange().from_server(line).to_client
    assert value_of(frame.text) == json.loads(mend(line.decode(errors="replace")))


def test_what_a_client_sends_is_not_mended():
    data = b'{"jsonrpc":"2.0","id":1,"method":"a","params":{"a":NaN,"b":"\\ud800",%b}}' % PADDING
    (line,) = ask(Exchange(2**26), data).to_server
    assert b"".join(line.pieces) == data


@pytest.mark.parametrize(
    "members",
    [
        b'"method":"tools/call","params":{"name":"on",%b,"name":"off"}',
        b'"method":"tools/call","params":{"name":"on",%b,"Name":"off"}',
        b'"method":"ping",%b,"method":"TOOLS/call ","params":{"name":"off"}',
        b'"method":"tools/call","params":{"name":"on"},"params":{%b,"na\\u006de":"off"}',
        b'"method":"tools/call' + b" " * 2**21 + b'","params":{%b,"name":"off"}',
    ],
    ids=range(5),
)
def test_a_disabled_tool_cannot_be_hidden_in_a_long_call(members):
    routed = ask(Exchange(2**26, "on".__eq__), b'{"jsonrpc":"2.0","id":1,%b}' % (members % PADDING))
    assert not routed.to_server
    assert "error" in routed.to_client[0].messages[0]


def test_an_allowed_long_call_loses_its_repeated_keys():
    data = b'{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"off","arguments":{"a":%b},"name":"on"}}'
    (line,) = ask(Exchange(2**26, "on".__eq__), data % MANY).to_server
    assert b"off" not in b"".join(line.pieces)
    assert value_of(line) == json.loads(data % MANY)


def test_a_long_list_of_tools_is_filtered():
    tools = [{"name": name, "description": "x" * 50_000} for name in ("off", "on", "off")]
    exchange = open_exchange("tools/list", is_enabled="on".__eq__)
    (frame,) = exchange.from_server(reply_with(json.dumps({"tools": tools}).encode())).to_client
    assert value_of(frame.text)["result"] == {"tools": [tools[1]]}


@pytest.mark.parametrize("size", [70_000, 2**21])
def test_no_secret_leaves_in_a_long_error(size):
    result = {"content": [{"type": "text", "text": "x" * size + "hunter22"}], "isError": True}
    exchange = open_exchange(mask=Redactor(secrets=["hunter22"]).mask)
    (frame,) = exchange.from_server(reply_with(json.dumps(result).encode())).to_client
    assert b"hunter22" not in b"".join(pieces_of(frame.text))
    assert value_of(frame.text)["result"]["content"][0]["type"] == "text"


@pytest.mark.parametrize(
    "line",
    [
        reply_with(b"{%b}" % b",".join(b'"%d":0' % number for number in range(11_000))),
        reply_with(b'{"%b":0}' % (b"k" * 200_000)),
        b"[%b]\n" % b",".join([b'{"jsonrpc":"2.0","method":"a"}'] * 3000 + [reply_with(b"{}").rstrip()]),
        reply_with(b'{"tools":[%b0]}' % (b'{"name":"a"},' * envelopes.MAX_LIST_TOOLS)),
    ],
    ids=["keys", "key", "batch", "tools"],
)
def test_a_reply_with_too_much_in_its_envelope_fails_its_request(line):
    exchange = open_exchange()
    (frame,) = exchange.from_server(line).to_client
    assert (frame.messages[0]["id"], frame.messages[0]["error"]["data"]["code"]) == (1, "message_too_large")
    assert not exchange.waiting


def test_the_ends_of_a_long_line_that_is_no_message_go_to_the_log():
    exchange = open_exchange()
    for line in (b"first" + b"x" * 2**20 + b"last\n", b'["first",' + b"1," * 2**16 + b'"last"]\n'):
        routed = exchange.from_server(line)
        assert not routed.to_client
        assert "first" in routed.to_log[0][:10]
        assert "last" in routed.to_log[0][-10:]
    assert exchange.waiting


@pytest.mark.anyio
async def test_bulk_is_parsed_on_demand_up_to_a_number_of_values():
    expected = result_reply(1, {"many": json.loads(MANY), "content": [{"text": "é" * 2**20}]})
    (message,) = read(json.dumps(expected).encode()).finish().messages
    assert len(bulks_in(message)) == 2
    assert await without_bulk(message) == expected
    with pytest.raises(MessageTooLargeError):
        await without_bulk(message, 30_000)


@pytest.mark.parametrize(
    ("text", "repeats"),
    [(b'{"a":{"b":1,%b,"c":2}}', False), (b'{"a":{"b":1,%b,"b":2}}', True), (b'{%b,"a":[{"b":1,"b":2}]}', True)],
)
def test_repeated_keys_are_found_within_and_across_pieces(text, repeats):
    reader = read(text % PADDING, builder_for=envelopes.whole_builder, finds_repeated_keys=True)
    assert reader.finish_value() == json.loads(text % PADDING)
    assert reader.tally.has_repeated_keys is repeats
