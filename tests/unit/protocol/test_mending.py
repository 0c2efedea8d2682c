import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from boxd.protocol.mending import mend, parse_strictly

texts = st.text(st.sampled_from(['"', "\\", "u", "d", "8", "[", "N", "\ud83d", "\ude00", "é"])) | st.just("NaN")
values = st.recursive(
    st.none() | st.integers() | st.floats() | texts,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
)


def expected(value):
    if isinstance(value, str):
        return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    if isinstance(value, list):
        return list(map(expected, value))
    if isinstance(value, dict):
        return {key: expected(each) for key, each in value.items()}
    return None if repr(value) in ("nan", "inf", "-inf") else value


@given(values)
def test_only_what_a_strict_parser_refuses_is_changed(value):
    assert parse_strictly(mend(json.dumps(value))) == expected(value)


def test_a_fault_is_found_after_any_number_of_sound_values():
    for count in range(495, 1005):
        value = ["\U0001f600" * count + "\udc00", *[-1.5] * count, float("-inf")]
        assert parse_strictly(mend(json.dumps(value))) == expected(value)


def test_a_huge_number_becomes_text_and_brackets_in_text_are_no_nesting():
    deep = "[" * 300 + '"]"' + "]" * 300
    number, brackets, cut, last = parse_strictly(mend(f'[-{"9" * 5000}, "{"[" * 300}", {deep}, 1]'))
    assert (number, brackets, last) == ("-" + "9" * 5000, "[" * 300, 1)
    assert json.dumps(cut) == "[" * 99 + '"[nested too deeply]"' + "]" * 99


@pytest.mark.parametrize("text", ['{"a": "' + '\\"' * 100_000, "[" * 100_000, '{"a": \\ud8', "]]NaN[["])
def test_what_is_no_json_is_not_made_into_some(text):
    with pytest.raises(ValueError, match="line 1"):
        parse_strictly(mend(text))
