import json

import pytest

from boxd.catalog.long_arguments import read_long_arguments
from boxd.errors import InvalidArgumentsError
from boxd.protocol.long_text import Bulk
from boxd.protocol.text_reader import without_bulk

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("as_given", [dict, json.dumps], ids=["object", "text"])
async def test_large_values_are_left_unparsed_and_arrive_the_same(as_given):
    arguments = {"path": 'a"\n😀', "file": {"parts": ["é\\" * 400_000, None, 1.5, True, {}, []]}}
    read = await read_long_arguments(as_given(arguments))
    assert isinstance(read["file"], Bulk)
    assert await without_bulk(read) == arguments


@pytest.mark.parametrize("text", ["[1]", '{"a": NaN}', '{"a": 1', '{}, "name": "other"', " "])
async def test_a_text_that_is_no_json_object_is_refused(text):
    with pytest.raises(InvalidArgumentsError):
        await read_long_arguments(text)
