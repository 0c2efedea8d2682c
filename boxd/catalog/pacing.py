"""Lets long work on the event loop give way to everyone else, and writes long JSON in pieces."""

import asyncio
import time
from collections.abc import AsyncIterable, AsyncIterator, Iterable
from weakref import WeakValueDictionary

from boxd.protocol.messages import dump

_SLICE_SEC = 0.002
_TEXTS_IN_A_PIECE = 50
_CHUNK_BYTES = 128 * 1024

# By the id of each event loop. All who have used up a slice queue for it, so that the loop runs only one of them in
# each of its passes, however many there are.
_queues: WeakValueDictionary[int, asyncio.Lock] = WeakValueDictionary()


class Pace:
    """The pace of one piece of work, which awaits `step` between its small parts. Short work never waits."""

    def __init__(self) -> None:
        self._slice_ends_at = time.perf_counter() + _SLICE_SEC

    async def step(self) -> None:
        """Let the other tasks run, if this work has had the loop for a slice of time."""
        if time.perf_counter() < self._slice_ends_at:
            return
        async with _queues.setdefault(id(asyncio.get_running_loop()), asyncio.Lock()):
            await asyncio.sleep(0)
        self._slice_ends_at = time.perf_counter() + _SLICE_SEC


async def json_elements(parts: AsyncIterable[list[bytes]]) -> AsyncIterator[bytes]:
    """Join JSON texts with commas, and yield the result in pieces. Empty texts are passed over."""
    separator = b""
    async for part in parts:
        for start in range(0, len(part), _TEXTS_IN_A_PIECE):
            piece = b",".join(filter(None, part[start : start + _TEXTS_IN_A_PIECE]))
            if piece:
                yield separator + piece
                separator = b","


async def json_array(values: Iterable[object], pace: Pace) -> AsyncIterator[bytes]:
    """Yield a JSON array in pieces. Each value is taken and written only when its turn has come."""
    yield b"["
    for index, value in enumerate(values):
        yield (b"," if index else b"") + dump(value).encode()
        await pace.step()
    yield b"]"


async def in_chunks(pieces: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
    """Yield the same bytes in chunks of a size that is worth one write."""
    pace = Pace()
    gathered: list[bytes] = []
    size = 0
    async for piece in pieces:
        gathered.append(piece)
        size += len(piece)
        if size >= _CHUNK_BYTES:
            yield b"".join(gathered)
            gathered = []
            size = 0
            await pace.step()
    if gathered:
        yield b"".join(gathered)
