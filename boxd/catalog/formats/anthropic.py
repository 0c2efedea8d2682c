"""Anthropic's Messages."""

from boxd.catalog.catalog import Entry
from boxd.catalog.formats.base import Format, ToolCall
from boxd.catalog.formats.content import IMAGES, PDF, Media, parts_of
from boxd.catalog.formats.schemas import Keys
from boxd.relay.messages import Message


class Anthropic(Format):
    example = '{"type": "tool_use", "id": "toolu_1", "name": "mcp__time__now", "input": {}}'
    keys = Keys("A-Za-z0-9_.-", "A-Za-z0-9_.-")

    def tool(self, entry: Entry) -> Message:
        return self._about(entry) | {"input_schema": self._schema(entry)}

    def call(self, body: Message) -> ToolCall:
        return self._checked(body.get("name") if "input" in body else None, body.get("input"), body.get("id"))

    def result(self, call: ToolCall, result: Message) -> Message:
        content = list(map(_block, parts_of(result, lambda kind: kind in (*IMAGES, PDF))))
        return {"type": "tool_result", "tool_use_id": call.id, "content": content, "is_error": result["isError"]}


def _block(part: str | Media) -> Message:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    source = {"type": "base64", "media_type": part.mime_type, "data": part.data}
    return {"type": "document" if part.mime_type == PDF else "image", "source": source}
