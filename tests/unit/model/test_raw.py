"""Reading JSON and checking names, before a spec is validated."""

import pytest

from boxd.errors import InvalidSpecError
from boxd.model.raw import check_name, read_json


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_is_read_in_any_encoding_that_editors_save(encoding):
    assert read_json('{"a": "検索"}\r\n'.encode(encoding)) == {"a": "検索"}


def test_a_key_given_twice_is_refused():
    with pytest.raises(InvalidSpecError, match="'network' appears twice"):
        read_json(b'{"box": {"network": "off", "network": "on"}}')


def test_a_name_may_be_in_any_script_and_is_composed():
    assert [check_name(name) for name in ("a-b_c.1", "検索", "हिन्दी", "e\u0301")] == ["a-b_c.1", "検索", "हिन्दी", "é"]


@pytest.mark.parametrize("name", ["", ".hidden", "a b", "a/b", "x" * 65, "a\n", "a\x1b"])
def test_an_invalid_name_is_refused(name):
    with pytest.raises(InvalidSpecError):
        check_name(name)
