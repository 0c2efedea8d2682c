"""Takes the writing of logs off the event loop."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TypeVar

from boxd.model.config import MEGABYTE

logger = logging.getLogger("boxd")

T = TypeVar("T")

# Waking the thread for each line would slow the relay. So lines wait this long, or until there are this many bytes.
_BATCH_SEC = 0.05
_BATCH_BYTES = 256 * 1024
# When the disk falls behind by the first amount, only owners who have little waiting may add more, up to the second.
_CROWDED_BYTES = 4 * MEGABYTE
_MAX_BYTES = 6 * MEGABYTE
_LITTLE_BYTES = 16 * 1024


@dataclass
class _BatchOfLines:
    """Lines that go to the thread together."""

    lines_by_log: defaultdict[str, list[bytes]] = field(default_factory=lambda: defaultdict(list))
    bytes_by_owner: defaultdict[Hashable, int] = field(default_factory=lambda: defaultdict(int))
    size: int = 0


class LogWriter:
    """A bounded queue of lines, and the thread that writes them in their order.

    `append` is called in that thread, with the name of a log and its new lines. `what` names the logs in a warning.
    """

    def __init__(self, what: str, append: Callable[[str, bytes], object]) -> None:
        self._what = what
        self._append = append
        self._thread: ThreadPoolExecutor | None = ThreadPoolExecutor(1, "boxd-logs")
        self._batch = _BatchOfLines()
        self._timer: asyncio.Handle | None = None
        # These two count the batch, and all that the thread has not written yet.
        self._waiting_bytes = 0
        self._waiting_by_owner: dict[Hashable, int] = {}
        self._is_failing = False
        # How many lines found no room in the queue, and how many the disk refused. Each has one thread that adds to it.
        self._dropped = 0
        self._refused = 0

    @property
    def lost_lines(self) -> int:
        return self._dropped + self._refused

    def has_room(self, size: int, owner: Hashable) -> bool:
        has_little = self._waiting_by_owner.get(owner, 0) + size <= _LITTLE_BYTES
        return self._waiting_bytes <= (_MAX_BYTES if has_little else _CROWDED_BYTES)

    def add(self, log: str, lines: bytes, owner: Hashable) -> bool:
        """Queue whole lines, and tell whether there was room for them."""
        if self._thread is None:
            self._write(log, lines)
            return True

        size = len(lines)
        if not self.has_room(size, owner):
            self._dropped += lines.count(b"\n")
            return False

        self._waiting_bytes += size
        self._waiting_by_owner[owner] = self._waiting_by_owner.get(owner, 0) + size
        self._batch.lines_by_log[log].append(lines)
        self._batch.bytes_by_owner[owner] += size
        self._batch.size += size
        if self._batch.size >= _BATCH_BYTES:
            self.send()
        elif self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_BATCH_SEC, self.send)
        return True

    def send(self) -> None:
        """Give the thread the lines that are waiting."""
        if self._timer:
            self._timer.cancel()
            self._timer = None
        batch = self._batch
        if batch.size:
            self._batch = _BatchOfLines()
            writing = asyncio.get_running_loop().run_in_executor(self._thread, self._write_batch, batch)
            writing.add_done_callback(lambda _: self._note_written(batch))

    def send_soon(self) -> None:
        """Send the lines that are waiting at the event loop's next turn."""
        if self._timer:
            self._timer.cancel()
            self._timer = asyncio.get_running_loop().call_soon(self.send)

    def afterwards(self, work: Callable[[], T]) -> asyncio.Future[T]:
        """Have the thread do some work after it has written all lines so far, and before it writes any later one."""
        self.send()
        return asyncio.get_running_loop().run_in_executor(self._thread, work)

    async def flush(self) -> None:
        """Return once all lines so far are written, or lost."""
        await self.afterwards(lambda: None)

    async def close(self) -> None:
        """Write what is waiting, and end the thread. The daemon's last few lines are then written as they come."""
        await self.flush()
        self.send()
        if self._thread:
            self._thread.shutdown()
            self._thread = None

    def _note_written(self, batch: _BatchOfLines) -> None:
        self._waiting_bytes -= batch.size
        for owner, size in batch.bytes_by_owner.items():
            self._waiting_by_owner[owner] -= size
            if not self._waiting_by_owner[owner]:
                del self._waiting_by_owner[owner]

    def _write_batch(self, batch: _BatchOfLines) -> None:
        for log, pieces in batch.lines_by_log.items():
            self._write(log, b"".join(pieces))

    def _write(self, log: str, lines: bytes) -> None:
        try:
            self._append(log, lines)
        except OSError as error:
            self._refused += lines.count(b"\n")
            # The daemon goes on serving on a full disk, so this is only reported, and only once.
            if not self._is_failing:
                logger.warning("Cannot write %s: %s", self._what, error.strerror)
            self._is_failing = True
        else:
            self._is_failing = False
