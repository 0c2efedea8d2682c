"""Gemini's generateContent."""

import contextlib
import json
import math

from boxd.catalog.catalog import CatalogEntry
from boxd.catalog.formats.base import Format, ToolCall
from boxd.catalog.formats.content import parts_of, text_of, whole_characters
from boxd.catalog.formats.media import JPEG, PDF, PNG, WEBP, Limits, Media
from boxd.catalog.formats.openapi import allowed_properties, as_openapi
from boxd.catalog.formats.schemas import Keys
from boxd.protocol.messages import Message, get_object

# A function's response takes no audio, though a prompt does. A request with inline data has at most 20 MB.
_LIMITS = Limits(types=(PNG, JPEG, WEBP, PDF), result_bytes=18_000_000, files=3000, pages=1000)
# A response is a protobuf Struct. Its numbers are doubles, and each level uses three of the 100 that parsers allow.
_MAX_EXACT_INTEGER = 2**53
_MAX_DEPTH = 24


class Gemini(Format):
    example = '{"functionCall": {"name": "mcp__time__now", "args": {}}}'
    most_tools = 512

    def tool(self, entry: CatalogEntry) -> Message:
        return self._about(entry) | {"parametersJsonSchema": self._schema(entry)}

    def tools(self, joined: str) -> str:
        return f'[{{"functionDeclarations":[{joined}]}}]' if joined else "[]"

    def call(self, body: Message) -> ToolCall:
        call = get_object(body, "functionCall") or get_object(body, "function_call") or body
        name = None if call.keys() & {"arguments", "input"} else call.get("name")
        return self._checked(name, call.get("args"), call.get("id"), needs_id=False)

    def result(self, call: ToolCall, result: Message) -> Message:
        parts = parts_of(result, _LIMITS)
        output = _output(text_of(parts), result.get("structuredContent"))
        media = [{"inlineData": {"mimeType": p.mime_type, "data": p.data}} for p in parts if isinstance(p, Media)]
        response = {"name": call.name, "response": {"error" if result["isError"] else "output": output}}
        return {
            "functionResponse": ({"id": call.id} if call.id else {}) | response | ({"parts": media} if media else {})
        }


class GeminiParameters(Gemini):
    """The older form of a declaration."""

    keys = Keys("A-Za-z_", "A-Za-z0-9_")

    def tool(self, entry: CatalogEntry) -> Message:
        schema = self._schema(entry)
        return self._about(entry) | ({"parameters": as_openapi(schema)} if allowed_properties(schema) else {})


def _output(text: str, structured: object) -> object:
    """The structured content, if the text is just that and Gemini would read it unchanged. Otherwise the text."""
    with contextlib.suppress(ValueError, RecursionError):
        if structured is not None and json.loads(text) == structured and _is_plain(structured, 0):
            return structured
    return text


def _is_plain(value: object, depth: int) -> bool:
    if depth > _MAX_DEPTH:
        return False
    if isinstance(value, dict):
        # Gemini takes `$ref` for the name of one of the response's media, and refuses the request if there is none.
        return "$ref" not in value and all(_is_plain(each, depth + 1) for each in (*value, *value.values()))
    if isinstance(value, list):
        return all(_is_plain(each, depth + 1) for each in value)
    if isinstance(value, str):
        return whole_characters(value) == value
    if isinstance(value, float):
        return math.isfinite(value)
    return not isinstance(value, int) or abs(value) <= _MAX_EXACT_INTEGER
