"""Turns a tool's MCP result into a list of texts and media files that is within a provider's limits."""

import json
from dataclasses import dataclass

from boxd.catalog.formats.media import Media, MediaBudget, ResultLimits, UnacceptableFileError
from boxd.protocol.messages import Message, get_object

ResultPart = str | Media

TOO_DEEP_NOTE = "[The tool gave data that is nested too deeply to be shown here.]"
# The JSON that a provider's format puts around one part is shorter than this.
_WRAPPING_BYTES = 100
# This leaves room for the note that ends a truncated text, and for a format's mark of an error.
_RESERVED_CHARS = 200
_MAX_MIME_TYPE_CHARS = 100
_MAX_PARSED_VALUES = 200_000
# A text that is too long shrinks at least this much in each step, so that few steps are needed whatever its characters.
_SHRINK_FACTOR = 0.9


@dataclass(frozen=True)
class _Attachment:
    """A file in a result, before it has been examined."""

    claimed_type: str
    base64_data: str


def result_parts(result: Message, limits: ResultLimits) -> list[ResultPart]:
    """Return the texts and files of a result. Whatever exceeds the limits is replaced by a note for the model.

    No text is blank, and there is always at least one part.
    """
    contents = [_read_block(block) for block in result["content"] if isinstance(block, dict)]
    structured_text = _structured_content_as_text(result)
    if structured_text is not None:
        contents.append(structured_text)

    parts = _examine_attachments(contents, limits)
    parts = _truncate_text(parts, limits)
    parts = [part for part in parts if isinstance(part, Media) or part.strip()]

    if parts:
        return parts
    if result["isError"]:
        return ["The tool failed, and gave no reason."]
    return ["The tool gave no output."]


def has_files(result: Message) -> bool:
    """Return whether a result has files. If so, `result_parts` can take seconds to examine them."""
    payloads = (_payload(block) for block in result["content"] if isinstance(block, dict))
    return any("data" in payload or "blob" in payload for payload in payloads)


def join_text(parts: list[ResultPart]) -> str:
    """Join the texts among `parts` with line breaks, and leave out the media."""
    return "\n".join(part for part in parts if isinstance(part, str))


def replace_lone_surrogates(text: str) -> str:
    """Replace each half of a surrogate pair with a question mark, since it cannot be sent as UTF-8."""
    return text.encode(errors="replace").decode()


def _payload(block: Message) -> Message:
    """Return the object that holds a content block's text or bytes."""
    if block.get("type") == "resource":
        return get_object(block, "resource")
    return block


def _read_block(block: Message) -> str | _Attachment:
    """Return the text or the file of a content block. A block that has neither, such as a link, is given as JSON."""
    payload = _payload(block)

    text = payload.get("text")
    if isinstance(text, str):
        uri = payload.get("uri")
        if block.get("type") == "resource" and isinstance(uri, str):
            return f"{uri}:\n{text}"
        return text

    data = payload.get("data", payload.get("blob"))
    if isinstance(data, str):
        claimed_type = payload.get("mimeType")
        if not isinstance(claimed_type, str):
            claimed_type = "unknown"
        without_whitespace = "".join(data.split())
        return _Attachment(claimed_type[:_MAX_MIME_TYPE_CHARS], without_whitespace)

    without_meta = {key: value for key, value in block.items() if key != "_meta"}
    try:
        return json.dumps(without_meta, ensure_ascii=False)
    except RecursionError:
        return TOO_DEEP_NOTE


def _examine_attachments(contents: list[str | _Attachment], limits: ResultLimits) -> list[ResultPart]:
    """Turn each attachment into media or a note, and make each text valid UTF-8."""
    # Text has priority, and the files share the bytes that it leaves.
    available_bytes = limits.result_bytes
    for item in contents:
        available_bytes -= _request_bytes(item) if isinstance(item, str) else _WRAPPING_BYTES
    budget = MediaBudget(limits, available_bytes)

    parts = []
    for item in contents:
        part = _media_or_note(item, budget) if isinstance(item, _Attachment) else item
        if isinstance(part, str):
            part = replace_lone_surrogates(part)
        parts.append(part)
    return parts


def _media_or_note(attachment: _Attachment, budget: MediaBudget) -> ResultPart:
    try:
        return budget.admit(attachment.base64_data)
    except UnacceptableFileError as reason:
        size = len(attachment.base64_data.rstrip("=")) * 3 // 4
        return f"[The tool gave {size} bytes of {attachment.claimed_type}, which cannot be shown here: {reason}.]"


def _truncate_text(parts: list[ResultPart], limits: ResultLimits) -> list[ResultPart]:
    """End the text where it reaches the limit on characters or on bytes, and add a note of how much was left out."""
    media_bytes = sum(len(part.base64_data) + _WRAPPING_BYTES for part in parts if isinstance(part, Media))
    bytes_left = limits.result_bytes - media_bytes
    chars_left = limits.text_chars - _RESERVED_CHARS

    kept: list[ResultPart] = []
    left_out = 0
    for part in parts:
        if isinstance(part, Media):
            kept.append(part)
        elif left_out:
            left_out += len(part)
        else:
            prefix = _prefix_within(part, chars_left, bytes_left)
            kept.append(prefix)
            left_out = len(part) - len(prefix)
            chars_left -= len(prefix) + len("\n")
            bytes_left -= _request_bytes(prefix)

    if left_out:
        kept.append(f"[The tool gave {left_out} more characters, which cannot be shown here: the result is too long.]")
    return kept


def _prefix_within(text: str, max_chars: int, max_bytes: int) -> str:
    """Return as much of the start of a text as is within both limits, or a little less."""
    length = max(0, min(max_chars, max_bytes))
    prefix = text[:length]
    while prefix:
        size = _request_bytes(prefix)
        if size <= max_bytes:
            break
        factor = min(_SHRINK_FACTOR, max_bytes / size)
        prefix = prefix[: int(len(prefix) * factor)]
    return prefix


def _request_bytes(text: str) -> int:
    """Return how many bytes a text adds to a request, if the sender escapes everything that is not ASCII."""
    return len(json.dumps(text)) + _WRAPPING_BYTES


def _structured_content_as_text(result: Message) -> str | None:
    """Return the JSON text of a result's structured content, or None if it would tell the model nothing new.

    Most servers repeat their structured content as text, and a model should not pay for it twice.
    """
    structured = result.get("structuredContent")
    try:
        if structured is None or _is_repeated_in_content(structured, result["content"]):
            return None
        return json.dumps(structured, ensure_ascii=False)
    except RecursionError:
        return TOO_DEEP_NOTE


def _is_repeated_in_content(structured: object, content: list[object]) -> bool:
    texts = [block["text"] for block in content if isinstance(block, dict) and isinstance(block.get("text"), str)]
    if any(_represents(text, structured) for text in texts):
        return True

    # When a tool returns something other than an object, the SDKs wrap it in an object with one key.
    if not isinstance(structured, dict) or list(structured) not in (["result"], ["content"]):
        return False
    (wrapped,) = structured.values()

    # When it returns a list, they give each item as a text of its own.
    has_text_for_each_item = isinstance(wrapped, list) and 0 < len(wrapped) == len(texts)
    if has_text_for_each_item and all(map(_represents, texts, wrapped)):
        return True
    if any(_represents(text, wrapped) for text in texts):
        return True
    return bool(content) and wrapped == content


def is_json_of(text: str, value: object) -> bool:
    """Return whether a text is the value written as JSON. One with too many values to parse quickly is not."""
    if text.count(",") + text.count("[") + text.count("{") > _MAX_PARSED_VALUES:
        return False
    try:
        return bool(json.loads(text) == value)
    except (ValueError, RecursionError):
        return False


def _represents(text: str, value: object) -> bool:
    """Return whether a text is the value itself, or the value written as JSON."""
    return text == value or is_json_of(text, value)
