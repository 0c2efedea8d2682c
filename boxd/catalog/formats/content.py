"""A tool's result as text and media, of which each provider takes some."""

import contextlib
import json
from dataclasses import dataclass

from boxd.catalog.formats.media import Allowance, Limits, Media, UnfitError
from boxd.protocol.messages import Message, get_object

TOO_DEEP = "[The tool gave data that is nested too deeply to be shown here.]"
# The JSON that a provider's format puts around one part is shorter than this.
_WRAPPING_BYTES = 100
# Room for the note that ends a text which was cut, and for a format's mark of an error.
_RESERVED_CHARS = 200
_MAX_LABEL_CHARS = 100


@dataclass(frozen=True)
class _Attachment:
    """Bytes in base64, and the type that the server claims for them."""

    label: str
    data: str


def parts_of(result: Message, limits: Limits) -> list[str | Media]:
    """What does not fit the limits becomes a note. No text is blank, and there is always a part."""
    given = [_part(block) for block in result["content"] if isinstance(block, dict)]
    given += _untold(result.get("structuredContent"), result["content"])
    # Text comes first, and media get the room that it leaves.
    text_bytes = sum(_bytes_of(part) if isinstance(part, str) else _WRAPPING_BYTES for part in given)
    allowance = Allowance(limits, limits.result_bytes - text_bytes)
    parts = [_admitted(part, allowance) if isinstance(part, _Attachment) else part for part in given]
    parts = [whole_characters(part) if isinstance(part, str) else part for part in parts]
    kept = [part for part in _with_text_cut(parts, limits) if isinstance(part, Media) or part.strip()]
    return kept or ["The tool failed, and gave no reason." if result["isError"] else "The tool gave no output."]


def has_files(result: Message) -> bool:
    """Whether `parts_of` has anything to examine, which can take seconds."""
    sources = (_source_of(block) for block in result["content"] if isinstance(block, dict))
    return any("data" in source or "blob" in source for source in sources)


def text_of(parts: list[str | Media]) -> str:
    return "\n".join(part for part in parts if isinstance(part, str))


def whole_characters(text: str) -> str:
    """Half of a surrogate pair cannot be sent as UTF-8, so it becomes a question mark."""
    return text.encode(errors="replace").decode()


def _source_of(block: Message) -> Message:
    return get_object(block, "resource") if block.get("type") == "resource" else block


def _part(block: Message) -> str | _Attachment:
    source = _source_of(block)
    text = source.get("text")
    if isinstance(text, str):
        uri = source.get("uri")
        return f"{uri}:\n{text}" if source is not block and isinstance(uri, str) else text
    data = source.get("data", source.get("blob"))
    if isinstance(data, str):
        label = source.get("mimeType")
        return _Attachment(label[:_MAX_LABEL_CHARS] if isinstance(label, str) else "unknown", "".join(data.split()))
    try:
        return json.dumps({key: value for key, value in block.items() if key != "_meta"}, ensure_ascii=False)
    except RecursionError:
        return TOO_DEEP


def _admitted(attachment: _Attachment, allowance: Allowance) -> str | Media:
    try:
        return allowance.admit(attachment.data)
    except UnfitError as reason:
        size = len(attachment.data.rstrip("=")) * 3 // 4
        return f"[The tool gave {size} bytes of {attachment.label}, which cannot be shown here: {reason}.]"


def _with_text_cut(parts: list[str | Media], limits: Limits) -> list[str | Media]:
    """The text ends where either limit is reached, and a note says how much more there was."""
    media_bytes = sum(len(part.data) + _WRAPPING_BYTES for part in parts if isinstance(part, Media))
    bytes_left = limits.result_bytes - media_bytes
    chars_left = limits.text_chars - _RESERVED_CHARS
    kept: list[str | Media] = []
    left_out = 0
    for part in parts:
        if isinstance(part, Media):
            kept.append(part)
        elif left_out:
            left_out += len(part)
        else:
            start = _start_of(part, chars_left, bytes_left)
            kept.append(start)
            left_out = len(part) - len(start)
            chars_left -= len(start) + len("\n")
            bytes_left -= _bytes_of(start)
    if left_out:
        kept.append(f"[The tool gave {left_out} more characters, which cannot be shown here: the result is too long.]")
    return kept


def _start_of(text: str, most_chars: int, most_bytes: int) -> str:
    start = text[: max(0, min(most_chars, most_bytes))]
    while start and _bytes_of(start) > most_bytes:
        # It shrinks by a tenth at least, so that this ends soon whatever the mix of characters.
        start = start[: int(len(start) * min(0.9, most_bytes / _bytes_of(start)))]
    return start


def _bytes_of(text: str) -> int:
    """What it adds to a request, if the sender escapes all that is not ASCII."""
    return len(json.dumps(text)) + _WRAPPING_BYTES


def _untold(structured: object, content: list[object]) -> list[str]:
    try:
        if structured is None or _is_told(structured, content):
            return []
        return [json.dumps(structured, ensure_ascii=False)]
    except RecursionError:
        return [TOO_DEEP]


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
