"""Writes lines to a process, and counts all that the relay holds for that process."""

from collections.abc import Sequence

from boxd.protocol.long_text import LongText
from boxd.relay.exchange import Exchange
from boxd.supervisor.buffers import STEP_BYTES, Holding
from boxd.supervisor.lease import Lease


class ServerInput:
    """The stdin of a leased process. If the process is cut off for holding too much, it is stopped.

    Its owner calls `recount` whenever the exchange has taken something in, and `close` in the end.
    """

    def __init__(self, lease: Lease, exchange: Exchange) -> None:
        # The size of the lines that the owner keeps back for now. It sets this itself.
        self.kept_back_bytes = 0
        self._lease = lease
        self._exchange = exchange
        self._holding = Holding(lease.process.stop, lease.tenant)
        # What has been written since the process was last seen to have read all.
        self._unread_bytes = 0

    async def write(self, lines: Sequence[bytes | LongText], patience_sec: float | None) -> None:
        """Queue lines for the process. With `patience_sec`, also wait that long for it to have room for more."""
        short_lines: list[bytes] = []
        for line in lines:
            if isinstance(line, bytes):
                short_lines.append(line)
                continue
            for piece in [*short_lines, *line.pieces]:
                await self._lease.write(piece, None)
            short_lines = [b"\n"]
        await self._lease.write(b"".join(short_lines), None)
        if not self._has_backlog():
            return

        self._unread_bytes += sum(map(len, lines))
        self.recount()
        if patience_sec:
            await self._lease.write(b"", patience_sec)
            self._unread_bytes = 0
            self.recount()

    def recount(self) -> None:
        if self._unread_bytes and not self._has_backlog():
            self._unread_bytes = 0
        size = self.kept_back_bytes + self._unread_bytes + self._exchange.held_bytes
        # Every message comes through here, and mostly there is nothing to tell.
        if size >= STEP_BYTES or self._holding.size:
            self._holding.set(size if size >= STEP_BYTES else 0)

    def close(self) -> None:
        self._holding.close()

    def _has_backlog(self) -> bool:
        handle = self._lease.process.handle
        return handle is not None and handle.stdin.has_backlog()
