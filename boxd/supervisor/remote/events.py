"""Reads a stream of server-sent events. Free of I/O.

httpx has a reader too, but it gives the data of an event only as one string, which takes too long for a large message.
"""

from dataclasses import dataclass

from boxd.protocol.long_text import MAX_SHORT_BYTES
from boxd.protocol.messages import Text
from boxd.protocol.text_reader import TextReader

_DATA = b"data:"
_BOM = "\ufeff".encode()
# A longer wait before reconnecting is not taken as a number.
_MAX_RETRY_DIGITS = 12


@dataclass
class StreamEvent:
    """One event. Its `id` is the last that the stream has given, in this event or in an earlier one."""

    event: str = "message"
    data: Text = ""
    id: str = ""
    retry: int | None = None


class EventReader:
    """Takes the stream in pieces that may be cut anywhere, and returns whole events."""

    def __init__(self) -> None:
        self._event: StreamEvent | None = None
        self._data: TextReader | None = None
        self._last_id = ""
        # The start of the unfinished line, unless that is known to be data.
        self._line = b""
        self._is_in_data = False
        self._follows_a_carriage_return = False

    @property
    def data_bytes(self) -> int:
        """How much data the unfinished event has."""
        return self._data.size if self._data else 0

    def feed(self, piece: bytes) -> list[StreamEvent]:
        if self._follows_a_carriage_return:
            piece = piece.removeprefix(b"\n")
        self._follows_a_carriage_return = piece.endswith(b"\r")

        events = []
        *ended, rest = piece.replace(b"\r\n", b"\n").replace(b"\r", b"\n").split(b"\n")
        for stretch in ended:
            self._extend_line(stretch)
            if self._line or self._is_in_data:
                self._end_line()
            elif self._event:
                events.append(self._end_event(self._event))
        self._extend_line(rest)
        return events

    def _extend_line(self, stretch: bytes) -> None:
        if self._is_in_data and self._data:
            self._data.feed(stretch)
            return
        line = (self._line + stretch).removeprefix(_BOM)
        if line.startswith(_DATA) and line != _DATA:
            self._begin_data(line.removeprefix(_DATA).removeprefix(b" "))
        else:
            self._line = line[:MAX_SHORT_BYTES]

    def _begin_data(self, start: bytes) -> None:
        self._line = b""
        self._is_in_data = True
        self._event = self._event or StreamEvent()
        if self._data:
            self._data.feed(b"\n" + start)
        else:
            self._data = TextReader(for_a_client=True)
            self._data.feed(start)

    def _end_line(self) -> None:
        name, _, value = self._line.decode(errors="replace").partition(":")
        value = value.removeprefix(" ")
        if name == "data":
            self._begin_data(b"")
        elif name in ("event", "id", "retry"):
            self._event = self._event or StreamEvent()
            if name == "event":
                self._event.event = value or "message"
            elif name == "id" and "\0" not in value:
                self._last_id = value
            elif name == "retry" and value.isdecimal() and len(value) <= _MAX_RETRY_DIGITS:
                self._event.retry = int(value)
        self._line = b""
        self._is_in_data = False

    def _end_event(self, event: StreamEvent) -> StreamEvent:
        event.id = self._last_id
        if self._data:
            event.data = self._data.finish("replace")
        self._event = None
        self._data = None
        return event
