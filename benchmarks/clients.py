"""Blocking MCP clients that do as little as they can, so that the time measured is that of the other side."""

import base64
import http.client
import json
import os
import select
import socket
import struct
import subprocess
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from websockets.frames import apply_mask

_PROTOCOL_VERSION = "2025-11-25"
_INITIALIZE_PARAMS = {
    "protocolVersion": _PROTOCOL_VERSION,
    "capabilities": {},
    "clientInfo": {"name": "benchmark", "version": "1"},
}
_INITIALIZE = json.dumps({"jsonrpc": "2.0", "id": 0, "method": "initialize", "params": _INITIALIZE_PARAMS}).encode()
_INITIALIZED = b'{"jsonrpc": "2.0", "method": "notifications/initialized"}'
_TIMEOUT_SEC = 600

# The first byte of a WebSocket frame has a flag for the last frame of a message, and an opcode.
_FINAL = 0x80
_OPCODE_BITS = 0x0F
_TEXT = 1
_CLOSE = 8
_PING = 9
_PONG = 10
# The second byte has a flag for a masked payload, and a length. Two lengths mean that the real one follows.
_MASKED = 0x80
_LENGTH_IN_2_BYTES = 126
_LENGTH_IN_8_BYTES = 127
_LARGE_FRAME_BYTES = 2**16


def echo_request(request_id: int, text: str) -> bytes:
    """Return a call of the `echo` tool."""
    params = {"name": "echo", "arguments": {"text": text}}
    return json.dumps({"jsonrpc": "2.0", "id": request_id, "method": "tools/call", "params": params}).encode()


def check_echo_reply(reply: bytes, request_id: int, text: str) -> None:
    """Assert that a reply is the right answer to `echo_request(request_id, text)`."""
    message = json.loads(reply)
    assert message["id"] == request_id, str(message)[:500]
    assert message.get("result", {}).get("content") == [{"type": "text", "text": text}], str(message)[:500]


class Client(ABC):
    """A connection to an MCP server that has an `echo` tool."""

    @abstractmethod
    def send(self, messages: Sequence[bytes]) -> None:
        """Send messages, in one write if the transport allows that."""

    @abstractmethod
    def receive(self) -> list[bytes]:
        """Wait for a message, and return it with any others that can be had at no extra cost."""

    @abstractmethod
    def close(self) -> None:
        """End the connection."""

    def request(self, message: bytes) -> bytes:
        """Send a message and return its reply."""
        self.send([message])
        (reply,) = self.receive()
        return reply

    def get_first_result(self) -> None:
        """Do the MCP handshake, and call the tool once."""
        reply = self.request(_INITIALIZE)
        assert "result" in json.loads(reply), reply
        self.send([_INITIALIZED])

        reply = self.request(echo_request(1, "first"))
        check_echo_reply(reply, 1, "first")


class StdioClient(Client):
    """A client that starts a program, and talks to it over its stdin and stdout."""

    def __init__(self, *argv: str | Path, **popen_options: Any) -> None:
        self._process = subprocess.Popen(
            argv,
            bufsize=2**20,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            **popen_options,
        )

    def send(self, messages: Sequence[bytes]) -> None:
        for message in messages:
            self._process.stdin.write(message)
            self._process.stdin.write(b"\n")
        self._process.stdin.flush()

    def receive(self) -> list[bytes]:
        line = self._process.stdout.readline()
        assert line, f"{self._process.args} has ended"
        return [line]

    def close(self) -> None:
        self._process.communicate(timeout=60)


class WebSocketClient(Client):
    """A minimal WebSocket client.

    Each frame is one message, unless `frames_are_stdout` is set. Then frames are arbitrary pieces of a server's stdout.
    """

    def __init__(self, url: str, headers: dict[str, str], *, frames_are_stdout: bool = False) -> None:
        self._frames_are_stdout = frames_are_stdout
        self._unfinished_line = b""
        self._fragments = []
        self._mask = os.urandom(4)

        parts = urlsplit(url)
        self._socket = socket.create_connection((parts.hostname, parts.port))
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", _TIMEOUT_SEC, 0))
        self._reader = self._socket.makefile("rb", 2**16)
        self._upgrade(parts.netloc, parts.path, headers)

    def send(self, messages: Sequence[bytes], opcode: int = _TEXT) -> None:
        pieces = []
        for message in messages:
            pieces.append(_frame_header(opcode, len(message)) + self._mask)
            pieces.append(apply_mask(message, self._mask))

        # Joining the pieces saves system calls, but it would copy a large message.
        if len(messages[-1]) < _LARGE_FRAME_BYTES:
            pieces = [b"".join(pieces)]
        for piece in pieces:
            self._socket.sendall(piece)

    def receive(self) -> list[bytes]:
        messages = []
        while not messages:
            buffered_bytes = len(self._reader.peek())
            assert buffered_bytes, "the connection has ended"
            while buffered_bytes > 0:
                payload, frame_bytes = self._read_frame()
                buffered_bytes -= frame_bytes
                if self._frames_are_stdout:
                    *lines, self._unfinished_line = (self._unfinished_line + payload).split(b"\n")
                    messages += lines
                elif payload:
                    messages.append(payload)
        return messages

    def answer_pings(self) -> None:
        """Answer the pings that have arrived, so that the other side keeps an idle connection open."""
        poller = select.poll()
        poller.register(self._socket, select.POLLIN)
        while poller.poll(0):
            payload, _ = self._read_frame()
            assert not payload, payload

    def close(self) -> None:
        self._reader.close()
        self._socket.close()

    def _upgrade(self, host: str, path: str, extra_headers: dict[str, str]) -> None:
        headers = {
            "Host": host,
            "Connection": "Upgrade",
            "Upgrade": "websocket",
            "Sec-WebSocket-Key": base64.b64encode(os.urandom(16)).decode(),
            "Sec-WebSocket-Version": "13",
            "Sec-WebSocket-Protocol": "mcp",
            **extra_headers,
        }
        header_lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        self._socket.sendall(f"GET {path} HTTP/1.1\r\n{header_lines}\r\n".encode())

        status_line = self._reader.readline()
        assert b" 101 " in status_line, status_line
        http.client.parse_headers(self._reader)

    def _read_frame(self) -> tuple[bytes, int]:
        """Read a frame, and return its payload and its whole size. A ping is answered, and gives no payload.

        A message in several frames is given whole, with the last of them.
        """
        first_byte, length = self._reader.read(2)
        header_bytes = 2
        if length == _LENGTH_IN_2_BYTES:
            length = int.from_bytes(self._reader.read(2))
            header_bytes += 2
        elif length == _LENGTH_IN_8_BYTES:
            length = int.from_bytes(self._reader.read(8))
            header_bytes += 8

        payload = self._reader.read(length)
        frame_bytes = header_bytes + len(payload)

        opcode = first_byte & _OPCODE_BITS
        assert opcode != _CLOSE, payload
        if opcode == _PING:
            self.send([payload], _PONG)
            return b"", frame_bytes
        self._fragments.append(payload)
        if not first_byte & _FINAL:
            return b"", frame_bytes
        message = b"".join(self._fragments)
        self._fragments.clear()
        return message, frame_bytes


def _frame_header(opcode: int, length: int) -> bytes:
    if length < _LENGTH_IN_2_BYTES:
        return struct.pack("!BB", _FINAL | opcode, _MASKED | length)
    if length < _LARGE_FRAME_BYTES:
        return struct.pack("!BBH", _FINAL | opcode, _MASKED | _LENGTH_IN_2_BYTES, length)
    return struct.pack("!BBQ", _FINAL | opcode, _MASKED | _LENGTH_IN_8_BYTES, length)


class StreamableHttpClient(Client):
    """A client of MCP's Streamable HTTP transport, which uses one connection for all its requests."""

    def __init__(self, url: str, headers: dict[str, str]) -> None:
        parts = urlsplit(url)
        self._connection = http.client.HTTPConnection(parts.netloc, timeout=_TIMEOUT_SEC)
        self._path = parts.path
        self._headers = headers | {"Content-Type": "application/json", "Accept": "application/json, text/event-stream"}
        self._replies = deque()

    def send(self, messages: Sequence[bytes]) -> None:
        for message in messages:
            self._connection.request("POST", self._path, message, self._headers)
            response = self._connection.getresponse()
            body = response.read()
            assert response.status in (200, 202), body

            session_id = response.getheader("Mcp-Session-Id")
            if session_id:
                self._headers |= {"Mcp-Session-Id": session_id, "MCP-Protocol-Version": _PROTOCOL_VERSION}
            if body:
                # The body is either the reply itself, or a stream of events whose last one is the reply.
                _, _, reply = body.rpartition(b"data: ")
                self._replies.append(reply)

    def receive(self) -> list[bytes]:
        return [self._replies.popleft()]

    def close(self) -> None:
        self._connection.request("DELETE", self._path, headers=self._headers)
        self._connection.getresponse().read()
        self._connection.close()
