"""Gemini's generateContent."""

import contextlib
import json

from boxd.catalog.catalog import Entry
from boxd.catalog.formats.base import Format, ToolCall
from boxd.catalog.formats.content import PDF, Media, parts_of, text_of
from boxd.catalog.formats.openapi import as_openapi
from boxd.catalog.formats.schemas import Keys
from boxd.relay.messages import Message, table

_MEDIA = ("image/png", "image/jpeg", "image/webp", PDF, "audio/wav", "audio/mpeg", "audio/ogg", "audio/flac")


class Gemini(Format):
    example = '{"functionCall": {"name": "mcp__time__now", "args": {}}}'
    most_tools = 512

    def tool(self, entry: Entry) -> Message:
        return self._about(entry) | {"parametersJsonSchema": self._schema(entry)}

    def tools(self, joined: str) -> str:
        return f'[{{"functionDeclarations":[{joined}]}}]' if joined else "[]"

    def call(self, body: Message) -> ToolCall:
        call = table(body, "functionCall") or table(body, "function_call") or body
        name = None if call.keys() & {"arguments", "input"} else call.get("name")
        return self._checked(name, call.get("args"), call.get("id"), needs_id=False)

    def result(self, call: ToolCall, result: Message) -> Message:
        parts = parts_of(result, _MEDIA.__contains__)
        output: object = text_of(parts)
        with contextlib.suppress(ValueError, RecursionError):
            if "structuredContent" in result and json.loads(text_of(parts)) == result["structuredContent"]:
                output = result["structuredContent"]
        media = [{"inlineData": {"mimeType": p.mime_type, "data": p.data}} for p in parts if isinstance(p, Media)]
        response = {"name": call.name, "response": {"error" if result["isError"] else "output": output}}
        return {
            "functionResponse": ({"id": call.id} if call.id else {}) | response | ({"parts": media} if media else {})
        }


class GeminiParameters(Gemini):
    """The older form of a declaration."""

    keys = Keys("A-Za-z_", "A-Za-z0-9_")

    def tool(self, entry: Entry) -> Message:
        schema = self._schema(entry)
        return self._about(entry) | ({"parameters": as_openapi(schema)} if schema["properties"] else {})
