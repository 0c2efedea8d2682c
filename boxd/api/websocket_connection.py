"""The server's end of a WebSocket, on the core of the websockets library, which does no I/O of its own."""

import asyncio
import contextlib
import logging
import secrets
import time
from collections import deque
from collections.abc import Iterable, Iterator
from http import HTTPStatus
from typing import cast

from websockets.frames import CloseCode, Frame, Opcode
from websockets.http11 import Request, Response
from websockets.protocol import SEND_EOF, State
from websockets.server import ServerProtocol

from boxd.api.frames import ShortTextReader, text_fragment, text_frames
from boxd.api.replies import close_reason
from boxd.errors import BoxdError
from boxd.protocol.long_text import WRITE_BYTES, LongText, in_writes
from boxd.protocol.messages import Text, weight_of
from boxd.protocol.text_reader import TextReader
from boxd.supervisor.buffers import Holding
from boxd.tasks import is_done_within
from boxd.tenants import current_tenant

# How long a client has to answer a close frame with its own.
_CLOSE_REPLY_SEC = 10
# One read can bring 40,000 frames. It is worked through in steps, until a turn's time or its messages are used up.
_STEP_BYTES = 2048
_LONG_FRAME_STEP_BYTES = 32 * 1024
_TURN_SEC = 0.002
_MESSAGES_FOR_A_TURN = 256
_MAX_UNSENT_AT_A_CUT_OFF = 4 * WRITE_BYTES

# At its lower levels the library logs each connection and its address, which may hold a token.
_library_logger = logging.getLogger("boxd.websockets")
_library_logger.setLevel(logging.WARNING)


class WebSocketConnection(asyncio.Protocol):
    """One WebSocket, from the request that opens it until it has closed.

    Unlike ASGI, it can give all the messages of one read together, and send many with one write. The relay's speed
    depends on that. A client that stops answering pings is cut off within `client_timeout_sec`.
    """

    transport: asyncio.Transport

    def __init__(self, max_message_bytes: int, client_timeout_sec: float) -> None:
        # The code of the client's close frame, or 1006 for as long as it has sent none.
        self.close_code: int = CloseCode.ABNORMAL_CLOSURE
        # Whether a long message is read as JSON-RPC while it arrives. Only `receive_message` can give such a one.
        self.carries_json_rpc = False
        self._ping_interval_sec = client_timeout_sec / 3
        self._pong_timeout_sec = client_timeout_sec * 2 / 3
        self._protocol = ServerProtocol(max_size=max_message_bytes, logger=_library_logger)
        self._short_texts = ShortTextReader(max_message_bytes)
        self._request: asyncio.Future[Request | None] = asyncio.get_running_loop().create_future()
        self._acceptance: Response | None = None
        self._accepted = asyncio.Event()
        self._closed = asyncio.Event()
        # The messages that have arrived and are not taken yet, and an event for a change to them or to the state.
        self._inbox: deque[Text | bytes] = deque()
        self._changed = asyncio.Event()
        self._wants_messages = True
        self._is_reading_paused = False
        # What has been read from the socket and waits for its turn, and the call that goes on with it.
        self._unread = memoryview(b"")
        self._next_turn: asyncio.Handle | None = None
        # The message that is arriving in fragments.
        self._fragments = bytearray()
        self._json_fragments: TextReader | None = None
        self._is_text = False
        # It is clear while the transport's buffer is full.
        self._writable = asyncio.Event()
        self._writable.set()
        self._ping_payload = b""
        self._pong = asyncio.Event()
        # No other message may be sent between the fragments of a long one.
        self._long_sending = asyncio.Lock()
        self._is_message_broken_off = False

        self._holding = Holding(self._cut_off)
        # The sizes of the long messages that wait in the inbox, that the route has taken last, and that are being sent.
        self._inbox_bytes = 0
        self._taken_bytes = 0
        self._sending_bytes = 0

    @property
    def is_unanswered(self) -> bool:
        """Whether the client still waits for its request to be accepted or rejected."""
        return self._protocol.state is State.CONNECTING and not self.transport.is_closing()

    @property
    def is_open(self) -> bool:
        return self._protocol.state is State.OPEN and not self.transport.is_closing()

    @property
    def has_unsent_data(self) -> bool:
        return not self._closed.is_set() and self.transport.get_write_buffer_size() > 0

    # Opening

    async def request(self) -> Request | None:
        """The client's opening request. None if it was not a valid one, in which case it has been rejected."""
        return await self._request

    def accept(self, headers: Iterable[tuple[str, str]]) -> None:
        """Open the WebSocket, with these further headers in the response."""
        assert self._acceptance
        self._acceptance.headers.update(headers)
        self._protocol.send_response(self._acceptance)
        self._flush()
        self._accepted.set()
        self._holding = Holding(self._cut_off, current_tenant.get())
        self._resume_reading()

    def reject(self, response: Response) -> None:
        """Answer the opening request with an HTTP response, and hang up."""
        self._protocol.send_response(response)
        self._flush()

    def reject_with_status(self, status: HTTPStatus) -> None:
        self.reject(self._protocol.reject(status, f"{status.phrase}\n"))

    # Messages

    async def receive(self) -> str | bytes | None:
        """The next message. None once there will be no more."""
        message = await self.receive_message()
        assert not isinstance(message, LongText)
        return message

    async def receive_message(self) -> Text | bytes | None:
        """Like `receive`, for a connection that `carries_json_rpc`."""
        self._taken_bytes = 0
        while not self._inbox:
            if not self.is_open:
                return None
            self._changed.clear()
            await self._changed.wait()
        message = self._inbox.popleft()
        if self._inbox_bytes:
            self._taken_bytes = min(_size_of(message), self._inbox_bytes)
            self._inbox_bytes -= self._taken_bytes
            self._recount()
        if self._is_reading_paused:
            self._resume_reading()
        return message

    def take_texts(self) -> list[Text]:
        """The short text messages that are next and have arrived already."""
        texts: list[Text] = []
        while self._inbox and isinstance(self._inbox[0], str):
            texts.append(cast(str, self._inbox.popleft()))
        if self._inbox_bytes and not self._inbox:
            self._inbox_bytes = 0
            self._recount()
        if self._is_reading_paused:
            self._resume_reading()
        return texts

    async def send_texts(self, texts: list[str]) -> None:
        """Send these in one write, once there is room. Does nothing if the WebSocket has closed."""
        if self._sending_bytes or not self._writable.is_set():
            await self._wait_for_room(sum(map(len, texts)))
        if self.is_open and not self._is_message_broken_off:
            self.transport.write(text_frames(texts))

    async def send_binary(self, data: bytes) -> None:
        """Send this once there is room. Does nothing if the WebSocket has closed."""
        await self._wait_for_room(len(data))
        if self.is_open and not self._is_message_broken_off:
            self._protocol.send_binary(data)
            self._flush()

    async def send_long_text(self, text: LongText) -> None:
        """Send this in fragments, each once there is room. Does nothing if the WebSocket has closed."""
        with self._sending(weight_of(text)):
            async with self._long_sending:
                if self._is_message_broken_off:
                    return
                for index, write in enumerate(in_writes(text.pieces)):
                    if index:
                        await asyncio.sleep(0)
                    await self._until_writable()
                    if not self.is_open:
                        return
                    self.transport.write(text_fragment(write.data, is_first=not index, is_last=write.is_last))
                    # If this is cancelled now, only a close frame can follow.
                    self._is_message_broken_off = not write.is_last

    async def _wait_for_room(self, size: int) -> None:
        with self._sending(size):
            async with self._long_sending:
                await self._until_writable()

    async def _until_writable(self) -> None:
        if self.is_open:
            await self._writable.wait()

    # Counting what is held

    @contextlib.contextmanager
    def _sending(self, size: int) -> Iterator[None]:
        self._sending_bytes += size
        self._recount()
        try:
            yield
        finally:
            self._sending_bytes -= size
            self._recount()

    def _recount(self) -> None:
        size = self._inbox_bytes + self._sending_bytes + len(self._fragments)
        if self._json_fragments:
            size += self._json_fragments.held_bytes
        if not self._writable.is_set():
            # The route may still have the message that it has taken, since it cannot get rid of its answer.
            size += self._taken_bytes + self.transport.get_write_buffer_size()
        self._holding.set(size)

    def _cut_off(self, error: BoxdError) -> None:
        self.close_with(CloseCode.TRY_AGAIN_LATER, error)
        self._writable.set()
        # Otherwise the client is left some time to read up to the reason.
        if self.transport.get_write_buffer_size() > _MAX_UNSENT_AT_A_CUT_OFF:
            self.transport.abort()

    # Keeping alive, and closing

    async def keep_alive(self) -> None:
        """Ping the client until it fails to answer in time, and then cut the connection off."""
        await self._accepted.wait()
        while True:
            await asyncio.sleep(self._ping_interval_sec)
            if not await self._answers_a_ping():
                break
        if self.is_open:
            self._protocol.fail(CloseCode.INTERNAL_ERROR, "keepalive ping timeout")
            self._flush()
        # Closing would wait for unsent data to leave, which it never does once a client has vanished.
        self.transport.abort()

    def close(self, code: int, reason: str = "") -> None:
        """Start the closing handshake. Does nothing if the WebSocket is not open."""
        if not self.is_open:
            return
        self._protocol.send_close(code, reason)
        self._flush()
        # The client's answer may be behind messages that nobody will take.
        self._wants_messages = False
        self._inbox.clear()
        self._inbox_bytes = 0
        self._fragments = bytearray()
        self._json_fragments = None
        self._resume_reading()
        self._changed.set()

    def close_with(self, code: int, error: BoxdError) -> None:
        """Start the closing handshake, with the error as the reason."""
        self.close(code, close_reason(error))

    def shut_down(self) -> None:
        """Close without waiting for the client's answer, because the server stops."""
        self.close(CloseCode.SERVICE_RESTART)
        self.transport.close()

    async def finish(self) -> None:
        """Hang up, and return when the connection has ended. A client has some time to read what it was sent."""
        try:
            if self._protocol.close_expected():
                await _is_set_within(self._closed, _CLOSE_REPLY_SEC)
            self.transport.close()
            await _is_set_within(self._closed, self._pong_timeout_sec)
        finally:
            self.transport.abort()

    async def _answers_a_ping(self) -> bool:
        # The payload cannot be guessed, so only a client that reads can answer.
        self._ping_payload = secrets.token_bytes(4)
        self._pong.clear()
        if self.is_open:
            self._protocol.send_ping(self._ping_payload)
            self._flush()
        while not await _is_set_within(self._pong, self._pong_timeout_sec):
            # The relay stops reading while it waits, for a bounded time, on a busy server. The answer may then be
            # among what is unread, so the client is given longer, unless it has stopped reading too.
            if not (self._is_reading_paused and self._writable.is_set()):
                return False
        return True

    # The transport's events

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def connection_lost(self, exc: Exception | None) -> None:
        if not self._request.done():
            self._request.set_result(None)
        self._closed.set()
        self._holding.close()
        self._fragments = bytearray()
        self._json_fragments = None
        self._changed.set()
        self._writable.set()

    def pause_writing(self) -> None:
        self._writable.clear()
        self._recount()

    def resume_writing(self) -> None:
        self._writable.set()
        self._recount()

    def data_received(self, data: bytes) -> None:
        if not self._request.done():
            self._read_request(data)
            return
        # Pausing at each message would cost two system calls for it, so reading stops only once the reader is behind.
        is_behind = bool(self._inbox)
        if len(data) <= _STEP_BYTES and not self._unread:
            self._read(data)
            self._changed.set()
        else:
            self._unread = memoryview(bytes(self._unread) + data)
            self._read_for_a_turn()
        # After a large read the event loop would read again at once, before anything else has had its turn.
        if is_behind or self._unread or len(data) > _LONG_FRAME_STEP_BYTES:
            self._pause_reading()
            self._go_on_next_turn()

    def _go_on_next_turn(self) -> None:
        """Go on reading soon. If messages wait, taking the last of them sees to that instead."""
        if not self._inbox and self._next_turn is None:
            self._next_turn = asyncio.get_running_loop().call_soon(self._go_on)

    def _go_on(self) -> None:
        self._next_turn = None
        if self._unread:
            self._read_for_a_turn()
            self._go_on_next_turn()
        else:
            self._resume_reading()

    def _read_for_a_turn(self) -> None:
        ends_at = time.perf_counter() + _TURN_SEC
        while self._unread and len(self._inbox) < _MESSAGES_FOR_A_TURN and time.perf_counter() < ends_at:
            size = _LONG_FRAME_STEP_BYTES if self._short_texts.is_in_a_long_frame else _STEP_BYTES
            self._read(bytes(self._unread[:size]))
            has_more = len(self._unread) > size and not self.transport.is_closing()
            self._unread = self._unread[size:] if has_more else memoryview(b"")
        self._changed.set()

    def _read(self, data: bytes) -> None:
        for piece in self._short_texts.feed(data):
            if isinstance(piece, bytes):
                self._read_frames(piece)
                if self.transport.is_closing():
                    break
            elif self._wants_messages:
                self._inbox.append(piece)

    def _read_request(self, data: bytes) -> None:
        self._protocol.receive_data(data)
        events = self._protocol.events_received()
        if self._protocol.handshake_exc:
            self._refuse_unreadable_request()
            self._request.set_result(None)
        elif events:
            request = cast(Request, events[0])
            response = self._protocol.accept(request)
            if response.status_code == HTTPStatus.SWITCHING_PROTOCOLS:
                self._acceptance = response
                # Frames are left unread until the request is accepted, since the client may have no right to send any.
                self._pause_reading()
                self._request.set_result(request)
            else:
                self.reject(response)
                self._request.set_result(None)

    def _refuse_unreadable_request(self) -> None:
        """Answer a request that the library could not parse. For some of those it would hang up without a word."""
        answer = b"".join(self._protocol.data_to_send())
        if not answer:
            answer = self._protocol.reject(HTTPStatus.BAD_REQUEST, "This is no valid WebSocket request.\n").serialize()
        self.transport.write(answer)
        self.transport.close()

    def _read_frames(self, data: bytes) -> None:
        """Pass frames to the library, which itself answers a ping, a close frame or a frame that is not valid."""
        self._protocol.receive_data(data)
        try:
            for frame in self._protocol.events_received():
                self._take_frame(cast(Frame, frame))
        except UnicodeError:
            self._protocol.fail(CloseCode.INVALID_DATA, "a text message is not UTF-8")
        self._flush()

    def _take_frame(self, frame: Frame) -> None:
        if frame.opcode is Opcode.PONG and frame.data == self._ping_payload:
            self._pong.set()
        if frame.opcode is Opcode.CLOSE:
            self.close_code = int.from_bytes(frame.data[:2]) or CloseCode.NO_STATUS_RCVD
        if frame.opcode not in (Opcode.TEXT, Opcode.BINARY, Opcode.CONT) or not self._wants_messages:
            return
        if frame.opcode is not Opcode.CONT:
            self._is_text = frame.opcode is Opcode.TEXT
        if frame.opcode is not Opcode.CONT and frame.fin:
            self._inbox.append(str(frame.data, "utf-8") if self._is_text else bytes(frame.data))
            return

        message = self._take_json_fragment(frame) if self.carries_json_rpc else self._take_fragment(frame)
        if message is not None:
            self._inbox.append(message)
            self._inbox_bytes += _size_of(message)
        self._recount()

    def _take_fragment(self, frame: Frame) -> str | bytes | None:
        """Add a fragment to its message, and return the message if it is whole."""
        self._fragments += frame.data
        if not frame.fin:
            return None
        payload = self._fragments
        self._fragments = bytearray()
        return payload.decode() if self._is_text else bytes(payload)

    def _take_json_fragment(self, frame: Frame) -> Text | None:
        reader = self._json_fragments or TextReader(for_a_client=False)
        reader.feed(bytes(frame.data))
        self._json_fragments = None if frame.fin else reader
        return reader.finish("strict" if self._is_text else "replace") if frame.fin else None

    def _flush(self) -> None:
        for data in self._protocol.data_to_send():
            if self.transport.is_closing():
                return
            if data == SEND_EOF:
                self.transport.close()
            else:
                self.transport.write(data)
        if not self._writable.is_set():
            # The library answers each ping, whether or not the client reads.
            self._recount()

    def _pause_reading(self) -> None:
        if not self._is_reading_paused and not self.transport.is_closing():
            self._is_reading_paused = True
            self.transport.pause_reading()

    def _resume_reading(self) -> None:
        if not self._is_reading_paused or self._inbox or self._next_turn or self.transport.is_closing():
            return
        if self._unread:
            self._go_on_next_turn()
        else:
            self._is_reading_paused = False
            self.transport.resume_reading()


def _size_of(message: Text | bytes) -> int:
    return weight_of(message) if isinstance(message, LongText) else len(message)


async def _is_set_within(event: asyncio.Event, seconds: float) -> bool:
    await is_done_within(seconds, event.wait())
    return event.is_set()
