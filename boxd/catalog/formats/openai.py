"""OpenAI's Chat Completions and Responses. Neither has a flag for an error, so the text says it."""

from boxd.catalog.catalog import Entry
from boxd.catalog.formats.base import Format, ToolCall
from boxd.catalog.formats.content import IMAGES, PDF, Media, parts_of, text_of
from boxd.relay.messages import Message, table

_AUDIO = ("audio/wav", "audio/mpeg")


class ChatCompletions(Format):
    example = '{"id": "call_1", "type": "function", "function": {"name": "mcp__time__now", "arguments": "{}"}}'
    most_tools = 128

    def tool(self, entry: Entry) -> Message:
        return {"type": "function", "function": self._about(entry) | {"parameters": self._schema(entry)}}

    def call(self, body: Message) -> ToolCall:
        function = table(body, "function")
        return self._checked(function.get("name"), function.get("arguments"), body.get("id"))

    def result(self, call: ToolCall, result: Message) -> Message:
        text = text_of(parts_of(result, lambda kind: False))
        return {"role": "tool", "tool_call_id": call.id, "content": "Error: " * result["isError"] + text}


class Responses(Format):
    example = '{"type": "function_call", "call_id": "call_1", "name": "mcp__time__now", "arguments": "{}"}'

    def tool(self, entry: Entry) -> Message:
        # Strict mode would make every argument required.
        return {"type": "function", **self._about(entry), "parameters": self._schema(entry), "strict": False}

    def call(self, body: Message) -> ToolCall:
        return self._checked(body.get("name"), body.get("arguments"), body.get("call_id"))

    def result(self, call: ToolCall, result: Message) -> Message:
        parts = parts_of(result, lambda kind: kind in (*IMAGES, PDF, *_AUDIO))
        output: object = "Error: " * result["isError"] + text_of(parts)
        if any(isinstance(part, Media) for part in parts):
            output = list(map(_item, ["Error:"] * result["isError"] + parts))
        return {"type": "function_call_output", "call_id": call.id, "output": output}


def _item(part: str | Media) -> Message:
    if isinstance(part, str):
        return {"type": "input_text", "text": part}
    if part.mime_type in _AUDIO:
        return {"type": "input_audio", "audio_url": part.url}
    if part.mime_type == PDF:
        return {"type": "input_file", "filename": "result.pdf", "file_data": part.url}
    return {"type": "input_image", "image_url": part.url}
