"""The server's end of a WebSocket, on the core of the websockets library, which does no I/O of its own."""

import asyncio
import logging
import secrets
from collections import deque
from collections.abc import Iterable
from http import HTTPStatus
from typing import cast

from websockets.frames import CloseCode, Frame, Opcode
from websockets.http11 import Request, Response
from websockets.protocol import SEND_EOF, State
from websockets.server import ServerProtocol

from boxd.api.frames import ShortTextReader, text_frames
from boxd.tasks import is_done_within

# How long a client has to answer a close frame with its own.
_CLOSE_REPLY_SEC = 10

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
        self._ping_interval_sec = client_timeout_sec / 3
        self._pong_timeout_sec = client_timeout_sec * 2 / 3
        self._protocol = ServerProtocol(max_size=max_message_bytes, logger=_library_logger)
        self._short_texts = ShortTextReader()
        self._request: asyncio.Future[Request | None] = asyncio.get_running_loop().create_future()
        self._acceptance: Response | None = None
        self._accepted = asyncio.Event()
        self._closed = asyncio.Event()
        # The messages that have arrived and are not taken yet, and an event for a change to them or to the state.
        self._inbox: deque[str | bytes] = deque()
        self._changed = asyncio.Event()
        self._wants_messages = True
        self._is_reading_paused = False
        # The message that is arriving in fragments.
        self._fragments = bytearray()
        self._is_text = False
        # It is clear while the transport's buffer is full.
        self._writable = asyncio.Event()
        self._writable.set()
        self._ping_payload = b""
        self._pong = asyncio.Event()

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
        while not self._inbox:
            if not self.is_open:
                return None
            self._changed.clear()
            await self._changed.wait()
        message = self._inbox.popleft()
        self._resume_reading()
        return message

    def take_texts(self) -> list[str]:
        """The text messages that are next and have arrived already."""
        texts = []
        while self._inbox and isinstance(self._inbox[0], str):
            texts.append(cast(str, self._inbox.popleft()))
        self._resume_reading()
        return texts

    async def send_texts(self, texts: list[str]) -> None:
        """Send these in one write, once there is room. Does nothing if the WebSocket has closed."""
        await self._writable.wait()
        if self.is_open:
            self.transport.write(text_frames(texts))

    async def send_binary(self, data: bytes) -> None:
        """Send this once there is room. Does nothing if the WebSocket has closed."""
        await self._writable.wait()
        if self.is_open:
            self._protocol.send_binary(data)
            self._flush()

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
        self._resume_reading()
        self._changed.set()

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
        self._changed.set()
        self._writable.set()

    def pause_writing(self) -> None:
        self._writable.clear()

    def resume_writing(self) -> None:
        self._writable.set()

    def data_received(self, data: bytes) -> None:
        if not self._request.done():
            self._read_request(data)
            return
        # Pausing at each message would cost two system calls for it, so reading stops only once the reader is behind.
        is_behind = bool(self._inbox)
        for piece in self._short_texts.feed(data):
            if isinstance(piece, bytes):
                self._read_frames(piece)
                if self.transport.is_closing():
                    break
            elif self._wants_messages:
                self._inbox.append(piece)
        if is_behind:
            self._pause_reading()
        self._changed.set()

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
        except UnicodeDecodeError:
            self._protocol.fail(CloseCode.INVALID_DATA, "a text message is not UTF-8")
        self._flush()

    def _take_frame(self, frame: Frame) -> None:
        if frame.opcode is Opcode.PONG and frame.data == self._ping_payload:
            self._pong.set()
        if frame.opcode is Opcode.CLOSE:
            self.close_code = int.from_bytes(frame.data[:2]) or CloseCode.NO_STATUS_RCVD
        if frame.opcode not in (Opcode.TEXT, Opcode.BINARY, Opcode.CONT):
            return
        if frame.opcode is not Opcode.CONT:
            self._is_text = frame.opcode is Opcode.TEXT
        payload = frame.data
        if self._fragments or not frame.fin:
            self._fragments += payload
            if not frame.fin:
                return
            payload = self._fragments
            self._fragments = bytearray()
        if self._wants_messages:
            self._inbox.append(str(payload, "utf-8") if self._is_text else bytes(payload))

    def _flush(self) -> None:
        for data in self._protocol.data_to_send():
            if self.transport.is_closing():
                return
            if data == SEND_EOF:
                self.transport.close()
            else:
                self.transport.write(data)

    def _pause_reading(self) -> None:
        if not self._is_reading_paused and not self.transport.is_closing():
            self._is_reading_paused = True
            self.transport.pause_reading()

    def _resume_reading(self) -> None:
        if self._is_reading_paused and not self._inbox and not self.transport.is_closing():
            self._is_reading_paused = False
            self.transport.resume_reading()


async def _is_set_within(event: asyncio.Event, seconds: float) -> bool:
    await is_done_within(seconds, event.wait())
    return event.is_set()
