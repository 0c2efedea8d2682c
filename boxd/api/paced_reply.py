"""The response for JSON that can be too long to write in one step."""

from collections.abc import AsyncIterable, AsyncIterator, Iterable, Mapping
from typing import Generic, TypeVar

from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from boxd.catalog.pacing import Pace, in_chunks, json_array

Shape = TypeVar("Shape")


class PacedJsonReply(Response, Generic[Shape]):
    """A response whose JSON is written as the client takes it. A short one is sent whole, with its length."""

    media_type = "application/json"

    def __init__(self, pieces: AsyncIterable[bytes]) -> None:
        super().__init__()
        self._pieces = pieces

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        chunks = in_chunks(self._pieces)
        first = await anext(chunks, b"")
        second = await anext(chunks, None)
        if second is None:
            await Response(first, media_type=self.media_type)(scope, receive, send)
            return

        async def all_chunks() -> AsyncIterator[bytes]:
            yield first
            yield second
            async for chunk in chunks:
                yield chunk

        await StreamingResponse(all_chunks(), media_type=self.media_type)(scope, receive, send)


async def object_of_arrays(arrays: Mapping[str, Iterable[object]]) -> AsyncIterator[bytes]:
    """Yield a JSON object in pieces. It has at least one member, and all its members are arrays."""
    pace = Pace()
    separator = "{"
    for key, values in arrays.items():
        yield f'{separator}"{key}":'.encode()
        async for piece in json_array(values, pace):
            yield piece
        separator = ","
    yield b"}"
