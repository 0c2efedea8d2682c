"""The formats of OpenAI's two APIs, Chat Completions and Responses.

Neither has a flag for a failed call, so the text of such a result starts with "Error:".
"""

from boxd.catalog.formats.base import Format, ToolCall
from boxd.catalog.formats.content import ResultPart, join_text, result_parts
from boxd.catalog.formats.media import GIF, JPEG, PDF, PNG, WEBP, Media, ResultLimits
from boxd.catalog.offers import CatalogEntry
from boxd.protocol.messages import Message, get_object

_ERROR_MARK = "Error:"
_AUDIO_TYPES = ("audio/wav", "audio/mpeg", "audio/mp4", "audio/ogg")
_CHAT_LIMITS = ResultLimits(mime_types=(), result_bytes=45_000_000, text_chars=1_048_576)
_RESPONSES_LIMITS = ResultLimits(
    mime_types=(PNG, JPEG, GIF, WEBP, PDF, *_AUDIO_TYPES),
    result_bytes=45_000_000,
    text_chars=10_485_760,
    # OpenAI's limit is on the whole data URL, so its prefix counts too.
    image_bytes=20_971_520 - len("data:image/jpeg;base64,"),
    accepts_animation=False,
    files=500,
    pages=100,
    audio_sec=20 * 60,
)


class ChatCompletionsFormat(Format):
    """The format of Chat Completions, in which a result is a message that holds only text."""

    example_call = '{"id": "call_1", "type": "function", "function": {"name": "mcp__time__now", "arguments": "{}"}}'
    max_tools = 128

    def tool_definition(self, entry: CatalogEntry) -> Message:
        function = self._name_and_description(entry) | {"parameters": self._input_schema(entry)}
        return {"type": "function", "function": function}

    def parse_call(self, body: Message) -> ToolCall:
        function = get_object(body, "function")
        return self._build_call(function.get("name"), function.get("arguments"), body.get("id"))

    def convert_result(self, call: ToolCall, result: Message) -> Message:
        parts = result_parts(result, _CHAT_LIMITS)
        text = _text_output(parts, is_error=result["isError"])
        return {"role": "tool", "tool_call_id": call.id, "content": text}


class ResponsesFormat(Format):
    """The format of Responses, in which a result can also hold images, PDFs and audio."""

    example_call = '{"type": "function_call", "call_id": "call_1", "name": "mcp__time__now", "arguments": "{}"}'

    def tool_definition(self, entry: CatalogEntry) -> Message:
        return {
            "type": "function",
            **self._name_and_description(entry),
            "parameters": self._input_schema(entry),
            # Strict mode would make every argument required.
            "strict": False,
        }

    def parse_call(self, body: Message) -> ToolCall:
        return self._build_call(body.get("name"), body.get("arguments"), body.get("call_id"))

    def convert_result(self, call: ToolCall, result: Message) -> Message:
        parts = result_parts(result, _RESPONSES_LIMITS)

        output: str | list[Message]
        if any(isinstance(part, Media) for part in parts):
            output = _list_output(parts, is_error=result["isError"])
        else:
            output = _text_output(parts, is_error=result["isError"])
        return {"type": "function_call_output", "call_id": call.id, "output": output}


def _text_output(parts: list[ResultPart], *, is_error: bool) -> str:
    text = join_text(parts)
    return f"{_ERROR_MARK} {text}" if is_error else text


def _list_output(parts: list[ResultPart], *, is_error: bool) -> list[Message]:
    if is_error:
        parts = [_ERROR_MARK, *parts]
    return [_input_item(part) for part in parts]


def _input_item(part: ResultPart) -> Message:
    if isinstance(part, str):
        return {"type": "input_text", "text": part}
    if part.mime_type in _AUDIO_TYPES:
        return {"type": "input_audio", "audio_url": part.data_url}
    if part.mime_type == PDF:
        return {"type": "input_file", "filename": "result.pdf", "file_data": part.data_url}
    return {"type": "input_image", "image_url": part.data_url}
