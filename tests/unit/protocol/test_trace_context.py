import json

import pytest

from boxd.protocol.trace_context import read_context, with_context, with_contexts

PARENT = f"00-{'a' * 32}-{'b' * 16}-01"
OTHER_PARENT = f"00-{'c' * 32}-{'d' * 16}-00"
WHOLE = {"traceparent": PARENT, "tracestate": "a=1, b@c=x y", "baggage": "user=J%C3%BC;p=1, k = v"}


def request(params, request_id=1):
    return json.dumps({"jsonrpc": "2.0", "id": request_id, "method": "m", "params": params}).encode()


def test_a_good_context_is_kept_as_it_is():
    assert read_context(WHOLE | {"other": "x"}) == WHOLE
    assert read_context({"traceparent": f"01{PARENT[2:]}-more"})


@pytest.mark.parametrize(
    "parent",
    [7, None, "", PARENT.upper(), f"{PARENT}\n", f"{PARENT}-x", f"ff{PARENT[2:]}", PARENT.replace("a", "0")],
)
def test_a_malformed_parent_is_dropped_with_its_state(parent):
    assert read_context(WHOLE | {"traceparent": parent}) == {"baggage": WHOLE["baggage"]}


@pytest.mark.parametrize("key", ["tracestate", "baggage"])
@pytest.mark.parametrize("value", [[], "nothing", "a=1\r\nHost: x", "a=\u00fc", "a=1," * 200, "a=" + "x" * 9000])
def test_a_malformed_list_is_dropped_alone(key, value):
    assert read_context(WHOLE | {key: value}).keys() == WHOLE.keys() - {key}


def test_only_the_context_is_changed():
    before = b'{"id":1,"method":"m","params":{"arguments":{"n": 1.10e400},"_meta":{"traceparent":"x","k":1.0}}}'
    assert with_context(before, {}) == before.replace(b'"traceparent":"x",', b"")


def test_a_messages_own_parent_comes_before_that_of_the_headers():
    combined = with_context(request({"_meta": {"traceparent": OTHER_PARENT}}), WHOLE, keeps_own=True)
    assert json.loads(combined)["params"]["_meta"] == {"traceparent": OTHER_PARENT, "baggage": WHOLE["baggage"]}
    assert json.loads(with_context(request(None), WHOLE, keeps_own=True))["params"] == {"_meta": WHOLE}


@pytest.mark.parametrize("text", [b"", b"{", b"[]", b'{"\xff":1}', b'{"id":1,"result":{}}', request([1])])
def test_what_has_no_place_for_a_context_stays_as_it_is(text):
    assert with_context(text, WHOLE) == text


def test_each_request_of_a_batch_gets_its_own():
    batch = json.loads(with_contexts(b"[%s, %s]" % (request({}, 1), request({}, "1")), {"1": WHOLE}))
    assert [each["params"] for each in batch] == [{}, {"_meta": WHOLE}]
