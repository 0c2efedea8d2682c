"""A tool's result as text and media, of which each provider takes some."""

import base64
import contextlib
import json
from collections.abc import Callable
from dataclasses import dataclass

from boxd.relay.messages import Message, table

IMAGES = ("image/png", "image/jpeg", "image/gif", "image/webp")
PDF = "application/pdf"


@dataclass(frozen=True)
class Media:
    mime_type: str
    # In base64.
    data: str

    @property
    def url(self) -> str:
        return f"data:{self.mime_type};base64,{self.data}"


def parts_of(result: Message, takes: Callable[[str], bool]) -> list[str | Media]:
    """Media of a type that the provider does not take become a note. No text is blank, and there is always some."""
    parts = [_part(block, takes) for block in result["content"] if isinstance(block, dict)]
    if (structured := result.get("structuredContent")) is not None and not _is_told(structured, result["content"]):
        parts.append(json.dumps(structured, ensure_ascii=False))
    # Half of a surrogate pair cannot be sent as UTF-8.
    kept = [part.encode(errors="replace").decode() if isinstance(part, str) else part for part in parts]
    kept = [part for part in kept if isinstance(part, Media) or part.strip()]
    return kept or ["The tool failed, and gave no reason." if result["isError"] else "The tool gave no output."]


def text_of(parts: list[str | Media]) -> str:
    return "\n".join(part for part in parts if isinstance(part, str))


def _part(block: Message, takes: Callable[[str], bool]) -> str | Media:
    source = table(block, "resource") if block.get("type") == "resource" else block
    if isinstance(text := source.get("text"), str):
        return text if source is block else f"{source.get('uri')}:\n{text}"
    if isinstance(data := source.get("data", source.get("blob")), str):
        kind = str(source.get("mimeType", "unknown")).partition(";")[0].strip().lower().replace("/jpg", "/jpeg")
        with contextlib.suppress(ValueError):  # One bad part would fail each later request of the conversation.
            if takes(kind) and base64.b64decode(data := "".join(data.split()), validate=True):
                return Media(kind, data)
        return f"[The tool gave {len(data.rstrip('=')) * 3 // 4} bytes of {kind}, which cannot be shown here.]"
    return json.dumps({key: value for key, value in block.items() if key != "_meta"}, ensure_ascii=False)


def _is_told(structured: object, content: list[object]) -> bool:
    """Most servers repeat their structured content as text, and a model should not pay for it twice."""
    texts = [block["text"] for block in content if isinstance(block, dict) and isinstance(block.get("text"), str)]
    if any(_says(text, structured) for text in texts):
        return True
    # The SDKs wrap any other value in an object with one key, and give each item of a list as a text of its own.
    if not (isinstance(structured, dict) and list(structured) in (["result"], ["content"])):
        return False
    (inner,) = structured.values()
    is_each_told = isinstance(inner, list) and 0 < len(inner) == len(texts) and all(map(_says, texts, inner))
    return is_each_told or any(_says(text, inner) for text in texts) or (bool(content) and inner == content)


def _says(text: str, value: object) -> bool:
    with contextlib.suppress(ValueError, RecursionError):
        return text == value or json.loads(text) == value
    return False
