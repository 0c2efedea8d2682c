"""Anthropic's Messages."""

from dataclasses import replace

from boxd.catalog.catalog import CatalogEntry
from boxd.catalog.formats.base import Format, ToolCall
from boxd.catalog.formats.content import parts_of
from boxd.catalog.formats.media import GIF, JPEG, PDF, PNG, WEBP, Limits, Media
from boxd.catalog.formats.schemas import Keys
from boxd.protocol.messages import Message

# Where the platforms that serve Claude differ, these are the lowest: Amazon Bedrock takes 20 MB in a request.
_LIMITS = Limits(
    types=(PNG, JPEG, GIF, WEBP, PDF),
    result_bytes=18_000_000,
    image_bytes=5 * 1024 * 1024,
    side_pixels=8000,
    files=100,
    many_files=20,
    side_pixels_among_many=2000,
    pages=100,
)
_ERROR_LIMITS = replace(_LIMITS, types=(), other_type="an error result can hold only text")


class Anthropic(Format):
    example = '{"type": "tool_use", "id": "toolu_1", "name": "mcp__time__now", "input": {}}'
    keys = Keys("A-Za-z0-9_.-", "A-Za-z0-9_.-")

    def tool(self, entry: CatalogEntry) -> Message:
        return self._about(entry) | {"input_schema": self._schema(entry)}

    def call(self, body: Message) -> ToolCall:
        return self._checked(body.get("name") if "input" in body else None, body.get("input"), body.get("id"))

    def result(self, call: ToolCall, result: Message) -> Message:
        parts = parts_of(result, _ERROR_LIMITS if result["isError"] else _LIMITS)
        content = [_block(part) for part in parts]
        return {"type": "tool_result", "tool_use_id": call.id, "content": content, "is_error": result["isError"]}


def _block(part: str | Media) -> Message:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    source = {"type": "base64", "media_type": part.mime_type, "data": part.data}
    return {"type": "document" if part.mime_type == PDF else "image", "source": source}
