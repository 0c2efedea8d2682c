"""Cuts a process's stdout into lines, in bounded memory."""


class StdoutLines:
    """Takes stdout in pieces that may be cut anywhere, and returns whole lines."""

    def __init__(self, max_line_bytes: int) -> None:
        # Set once a line has been too long. Neither that line nor any later one is returned.
        self.overflowed = False
        self._max_line_bytes = max_line_bytes
        self._unfinished = bytearray()

    @property
    def held_bytes(self) -> int:
        return len(self._unfinished)

    def feed(self, data: bytes) -> list[bytes]:
        """Return the lines that this piece completes, without their line feeds. An empty piece ends the stream."""
        if self.overflowed:
            return []
        if not data and self._unfinished:
            data = b"\n"

        lines = data.split(b"\n")
        rest = lines.pop()
        if lines and self._unfinished:
            lines[0] = b"".join((self._unfinished, lines[0]))
            self._unfinished.clear()

        for index, line in enumerate(lines):
            if len(line) > self._max_line_bytes:
                self.overflowed = True
                return lines[:index]

        if len(self._unfinished) + len(rest) > self._max_line_bytes:
            self.overflowed = True
        else:
            self._unfinished += rest
        return lines
