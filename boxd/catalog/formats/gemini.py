"""The formats of Gemini's generateContent API."""

import math

from boxd.catalog.formats.base import Format, ToolCall
from boxd.catalog.formats.content import is_json_of, join_text, replace_lone_surrogates, result_parts
from boxd.catalog.formats.media import JPEG, PDF, PNG, WEBP, Media, ResultLimits
from boxd.catalog.formats.openapi import allowed_properties, to_openapi
from boxd.catalog.formats.schemas import ArgumentNameRule
from boxd.catalog.offers import CatalogEntry
from boxd.protocol.messages import Message, get_object

# Gemini accepts audio in a prompt, but not in a function's response. A request with inline data has at most 20 MB.
_LIMITS = ResultLimits(mime_types=(PNG, JPEG, WEBP, PDF), result_bytes=18_000_000, files=3000, pages=1000)
# A response is a protobuf Struct, whose numbers are doubles.
_MAX_EXACT_INTEGER = 2**53
# Protobuf's parsers allow 100 levels of nesting, and each level of a Struct uses three of them.
_MAX_DEPTH = 24


class GeminiFormat(Format):
    """Gemini's current format, which declares a function's arguments in JSON Schema."""

    example_call = '{"functionCall": {"name": "mcp__time__now", "args": {}}}'
    max_tools = 512
    list_brackets = ('[{"functionDeclarations":[', "]}]")

    def tool_definition(self, entry: CatalogEntry) -> Message:
        return self._name_and_description(entry) | {"parametersJsonSchema": self._input_schema(entry)}

    def parse_call(self, body: Message) -> ToolCall:
        # The body is either a part that holds the call, in one of two spellings, or the call itself.
        call = get_object(body, "functionCall") or get_object(body, "function_call") or body

        # These keys belong to other formats. If such a call were accepted here, it would run with no arguments.
        if "arguments" in call or "input" in call:
            raise self._invalid_call_error()
        return self._build_call(call.get("name"), call.get("args"), call.get("id"), needs_id=False)

    def convert_result(self, call: ToolCall, result: Message) -> Message:
        parts = result_parts(result, _LIMITS)
        output = _choose_output(join_text(parts), result.get("structuredContent"))
        output_key = "error" if result["isError"] else "output"
        media = [_inline_data(part) for part in parts if isinstance(part, Media)]

        response: Message = {}
        if call.id:
            response["id"] = call.id
        response["name"] = call.name
        response["response"] = {output_key: output}
        if media:
            response["parts"] = media
        return {"functionResponse": response}


class GeminiParametersFormat(GeminiFormat):
    """Gemini's older format, which declares a function's arguments in a subset of OpenAPI."""

    argument_name_rule = ArgumentNameRule(first_char="A-Za-z_", other_chars="A-Za-z0-9_")

    def tool_definition(self, entry: CatalogEntry) -> Message:
        declaration = self._name_and_description(entry)
        schema = self._input_schema(entry)
        if allowed_properties(schema):
            declaration["parameters"] = to_openapi(schema)
        return declaration


def _inline_data(media: Media) -> Message:
    return {"inlineData": {"mimeType": media.mime_type, "data": media.base64_data}}


def _choose_output(text: str, structured: object) -> object:
    """Return the structured content if the text only repeats it and Gemini can hold it, and otherwise the text."""
    if structured is not None and is_json_of(text, structured) and _fits_in_struct(structured, depth=0):
        return structured
    return text


def _fits_in_struct(value: object, depth: int) -> bool:
    """Return whether Gemini would accept a JSON value and read it unchanged."""
    if depth > _MAX_DEPTH:
        return False

    if isinstance(value, dict):
        # Gemini reads `$ref` as the name of one of the response's media, and refuses the request if there is none.
        if "$ref" in value:
            return False
        keys_and_values = [*value.keys(), *value.values()]
        return all(_fits_in_struct(item, depth + 1) for item in keys_and_values)
    if isinstance(value, list):
        return all(_fits_in_struct(item, depth + 1) for item in value)
    if isinstance(value, str):
        return replace_lone_surrogates(value) == value
    if isinstance(value, float):
        return math.isfinite(value)
    if isinstance(value, int):
        return abs(value) <= _MAX_EXACT_INTEGER
    return True
