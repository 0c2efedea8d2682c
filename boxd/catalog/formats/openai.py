"""OpenAI's Chat Completions and Responses. Neither has a flag for an error, so the text says it."""

from boxd.catalog.catalog import CatalogEntry
from boxd.catalog.formats.base import Format, ToolCall
from boxd.catalog.formats.content import parts_of, text_of
from boxd.catalog.formats.media import GIF, JPEG, PDF, PNG, WEBP, Limits, Media
from boxd.protocol.messages import Message, get_object

_AUDIO = ("audio/wav", "audio/mpeg", "audio/mp4", "audio/ogg")
_CHAT_LIMITS = Limits(types=(), result_bytes=45_000_000, text_chars=1_048_576)
_RESPONSES_LIMITS = Limits(
    types=(PNG, JPEG, GIF, WEBP, PDF, *_AUDIO),
    result_bytes=45_000_000,
    text_chars=10_485_760,
    # The limit is on the whole data URL.
    image_bytes=20_971_520 - len("data:image/jpeg;base64,"),
    takes_animation=False,
    files=500,
    pages=100,
    audio_sec=20 * 60,
)


class ChatCompletions(Format):
    example = '{"id": "call_1", "type": "function", "function": {"name": "mcp__time__now", "arguments": "{}"}}'
    most_tools = 128

    def tool(self, entry: CatalogEntry) -> Message:
        return {"type": "function", "function": self._about(entry) | {"parameters": self._schema(entry)}}

    def call(self, body: Message) -> ToolCall:
        function = get_object(body, "function")
        return self._checked(function.get("name"), function.get("arguments"), body.get("id"))

    def result(self, call: ToolCall, result: Message) -> Message:
        text = _marked_text(parts_of(result, _CHAT_LIMITS), result)
        return {"role": "tool", "tool_call_id": call.id, "content": text}


class Responses(Format):
    example = '{"type": "function_call", "call_id": "call_1", "name": "mcp__time__now", "arguments": "{}"}'

    def tool(self, entry: CatalogEntry) -> Message:
        # Strict mode would make every argument required.
        return {"type": "function", **self._about(entry), "parameters": self._schema(entry), "strict": False}

    def call(self, body: Message) -> ToolCall:
        return self._checked(body.get("name"), body.get("arguments"), body.get("call_id"))

    def result(self, call: ToolCall, result: Message) -> Message:
        parts = parts_of(result, _RESPONSES_LIMITS)
        output: object
        if any(isinstance(part, Media) for part in parts):
            output = [_item(part) for part in (["Error:", *parts] if result["isError"] else parts)]
        else:
            output = _marked_text(parts, result)
        return {"type": "function_call_output", "call_id": call.id, "output": output}


def _marked_text(parts: list[str | Media], result: Message) -> str:
    return f"Error: {text_of(parts)}" if result["isError"] else text_of(parts)


def _item(part: str | Media) -> Message:
    if isinstance(part, str):
        return {"type": "input_text", "text": part}
    if part.mime_type in _AUDIO:
        return {"type": "input_audio", "audio_url": part.url}
    if part.mime_type == PDF:
        return {"type": "input_file", "filename": "result.pdf", "file_data": part.url}
    return {"type": "input_image", "image_url": part.url}
