"""Looks at the parts of a tool's result that were too large to parse, each of which is a `Bulk`."""

import codecs

from boxd.catalog.pacing import Pace
from boxd.protocol.long_text import Bulk
from boxd.protocol.messages import Message, without_keys
from boxd.protocol.text_reader import MAX_WHOLE_VALUES, without_bulk


def begins_with(value: object, bracket: bytes) -> bool:
    """Whether a value is a `Bulk` whose JSON begins with that bracket, and so is an array or an object."""
    if not isinstance(value, Bulk):
        return False
    return next(filter(None, map(bytes.lstrip, value.pieces)), b"").startswith(bracket)


async def mentions(bulk: Bulk, word: bytes) -> bool:
    pace = Pace()
    end_of_the_last = b""
    for piece in bulk.pieces:
        await pace.step()
        text = end_of_the_last + piece
        if word in text:
            return True
        end_of_the_last = text[-len(word) :]
    return False


async def for_a_provider(result: Message) -> Message:
    """Parse all of a result. Structured content with too many values becomes the text that a model would get of it."""
    structured = result.get("structuredContent")
    if not isinstance(structured, Bulk) or structured.values <= MAX_WHOLE_VALUES // 2:
        return await without_bulk(result)

    pace = Pace()
    parts = []
    for part in codecs.iterdecode(structured.pieces, "utf-8", "replace"):
        await pace.step()
        parts.append(part)
    parsed = await without_bulk(without_keys(result, "structuredContent"))
    return parsed | {"content": [*parsed["content"], {"type": "text", "text": "".join(parts)}]}
