"""Reads the arguments of a long call in a provider's format, so that no single step takes long."""

import json
from collections.abc import Iterator

from boxd.catalog.pacing import Pace
from boxd.errors import InvalidArgumentsError
from boxd.protocol.envelopes import call_builder
from boxd.protocol.long_text import is_an_object
from boxd.protocol.text_reader import LongReader, without_bulk

_CHARS_IN_A_STEP = 8192


async def read_long_arguments(arguments: object) -> object:
    """Take an object or the JSON text of one, and give an object in which each large value is a `Bulk`.

    Raises InvalidArgumentsError for a text that is no JSON object. Any other value is given back as it is.
    """
    if not arguments or not isinstance(arguments, str | dict):
        return arguments

    pace = Pace()
    reader = LongReader(for_a_client=False, builder_for=call_builder)
    reader.feed(b'{"arguments":')
    for text in _slices_of(arguments) if isinstance(arguments, str) else _json_of(arguments):
        await pace.step()
        reader.feed(text.encode(errors="backslashreplace"))
    reader.feed(b"}")

    params = reader.finish_value()
    if params is None or reader.had_odd_numbers or reader.tally.excess or params.keys() != {"arguments"}:
        raise InvalidArgumentsError("The arguments are not valid JSON.")
    if not is_an_object(params["arguments"]):
        raise InvalidArgumentsError("The arguments are not a JSON object.")
    if not isinstance(params["arguments"], dict):
        # They have too many keys to be told apart, and a format goes through those.
        params = await without_bulk(params)
    return params["arguments"]


def _slices_of(text: str) -> Iterator[str]:
    for start in range(0, len(text), _CHARS_IN_A_STEP):
        yield text[start : start + _CHARS_IN_A_STEP]


def _json_of(value: object) -> Iterator[str]:
    """Yield a value's JSON in short texts. Python's own encoder writes each string in one step."""
    if isinstance(value, str):
        yield '"'
        yield from (json.dumps(text, ensure_ascii=False)[1:-1] for text in _slices_of(value))
        yield '"'
    elif isinstance(value, dict):
        yield "{"
        for index, (key, member) in enumerate(value.items()):
            yield f"{',' if index else ''}{json.dumps(key)}:"
            yield from _json_of(member)
        yield "}"
    elif isinstance(value, list):
        yield "["
        for index, item in enumerate(value):
            yield "," if index else ""
            yield from _json_of(item)
        yield "]"
    else:
        yield json.dumps(value)
