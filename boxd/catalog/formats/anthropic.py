"""The format of Anthropic's Messages API."""

from dataclasses import replace

from boxd.catalog.formats.base import Format, ToolCall
from boxd.catalog.formats.content import ResultPart, result_parts
from boxd.catalog.formats.media import GIF, JPEG, PDF, PNG, WEBP, ResultLimits
from boxd.catalog.formats.schemas import ArgumentNameRule
from boxd.catalog.offers import CatalogEntry
from boxd.protocol.messages import Message

# Several platforms serve Claude, and where their limits differ these are the lowest.
# For example, Amazon Bedrock accepts 20 MB in a request.
_LIMITS = ResultLimits(
    mime_types=(PNG, JPEG, GIF, WEBP, PDF),
    result_bytes=18_000_000,
    image_bytes=5 * 1024 * 1024,
    side_pixels=8000,
    files=100,
    many_files=20,
    side_pixels_among_many=2000,
    pages=100,
)
_ERROR_LIMITS = replace(_LIMITS, mime_types=(), wrong_type_reason="an error result can hold only text")


class AnthropicFormat(Format):
    """A format in which a call is a `tool_use` block, and its result a `tool_result` block."""

    example_call = '{"type": "tool_use", "id": "toolu_1", "name": "mcp__time__now", "input": {}}'
    argument_name_rule = ArgumentNameRule(first_char="A-Za-z0-9_.-", other_chars="A-Za-z0-9_.-")

    def tool_definition(self, entry: CatalogEntry) -> Message:
        return self._name_and_description(entry) | {"input_schema": self._input_schema(entry)}

    def parse_call(self, body: Message) -> ToolCall:
        if "input" not in body:
            raise self._invalid_call_error()
        return self._build_call(body.get("name"), body["input"], body.get("id"))

    def convert_result(self, call: ToolCall, result: Message) -> Message:
        limits = _ERROR_LIMITS if result["isError"] else _LIMITS
        content = [_content_block(part) for part in result_parts(result, limits)]
        return {"type": "tool_result", "tool_use_id": call.id, "content": content, "is_error": result["isError"]}


def _content_block(part: ResultPart) -> Message:
    if isinstance(part, str):
        return {"type": "text", "text": part}

    block_type = "document" if part.mime_type == PDF else "image"
    source = {"type": "base64", "media_type": part.mime_type, "data": part.base64_data}
    return {"type": block_type, "source": source}
