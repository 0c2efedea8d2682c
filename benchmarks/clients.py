"""Blocking clients that do as little as they can, so that what is timed is the other side."""

import base64
import http.client
import json
import os
import select
import socket
import struct
import subprocess
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol, Self
from urllib.parse import urlsplit

from websockets.frames import apply_mask

_HELLO = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "benchmark", "version": "1"}}
INITIALIZE = json.dumps({"jsonrpc": "2.0", "id": 0, "method": "initialize", "params": _HELLO}).encode()
INITIALIZED = b'{"jsonrpc": "2.0", "method": "notifications/initialized"}'
_TEXT, _CLOSE, _PING, _PONG = 1, 8, 9, 10


def call(number: int, text: str) -> bytes:
    params = {"name": "echo", "arguments": {"text": text}}
    return json.dumps({"jsonrpc": "2.0", "id": number, "method": "tools/call", "params": params}).encode()


def check(reply: bytes, number: int, text: str) -> None:
    found = json.loads(reply)
    assert found["id"] == number, str(found)[:500]
    assert found.get("result", {}).get("content") == [{"type": "text", "text": text}], str(found)[:500]


class Client(Protocol):
    def send(self, messages: Sequence[bytes]) -> None: ...

    def receive(self) -> list[bytes]: ...

    def close(self) -> None: ...

    def ask(self, message: bytes) -> bytes:
        self.send([message])
        (reply,) = self.receive()
        return reply

    def first_result(self) -> Self:
        reply = self.ask(INITIALIZE)
        assert "result" in json.loads(reply), reply
        self.send([INITIALIZED])
        check(self.ask(call(1, "first")), 1, "first")
        return self


class Pipes(Client):
    def __init__(self, *argv: str | Path, **options: Any) -> None:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        self._process = subprocess.Popen(argv, bufsize=2**20, **pipes, **options)

    def send(self, messages: Sequence[bytes]) -> None:
        self._process.stdin.writelines(piece for message in messages for piece in (message, b"\n"))
        self._process.stdin.flush()

    def receive(self) -> list[bytes]:
        line = self._process.stdout.readline()
        assert line, f"{self._process.args} has ended"
        return [line]

    def close(self) -> None:
        self._process.communicate(timeout=60)


class WebSocket(Client):
    def __init__(self, url: str, headers: dict[str, str], *, is_a_stream: bool = False) -> None:
        """With `is_a_stream`, frames are pieces of stdout rather than messages."""
        parts, self._is_a_stream, self._partial = urlsplit(url), is_a_stream, b""
        self._socket = socket.create_connection((parts.hostname, parts.port))
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", 600, 0))
        self._file = self._socket.makefile("rb", 2**16)
        fields = {
            "Host": parts.netloc,
            "Connection": "Upgrade",
            "Upgrade": "websocket",
            "Sec-WebSocket-Key": base64.b64encode(os.urandom(16)).decode(),
            "Sec-WebSocket-Version": "13",
            "Sec-WebSocket-Protocol": "mcp",
        }
        lines = "".join(f"{name}: {value}\r\n" for name, value in (fields | headers).items())
        self._socket.sendall(f"GET {parts.path} HTTP/1.1\r\n{lines}\r\n".encode())
        status = self._file.readline()
        assert b" 101 " in status, status
        http.client.parse_headers(self._file)
        self._mask = os.urandom(4)

    def send(self, messages: Sequence[bytes], kind: int = _TEXT) -> None:
        pieces = []
        for message in messages:
            if (size := len(message)) < 126:
                head = struct.pack("!BB", 128 | kind, 128 | size)
            else:
                head = struct.pack(*(("!BBH", 128 | kind, 254) if size < 2**16 else ("!BBQ", 128 | kind, 255)), size)
            pieces += head + self._mask, apply_mask(message, self._mask)
        for piece in pieces if size >= 2**16 else [b"".join(pieces)]:
            self._socket.sendall(piece)

    def receive(self) -> list[bytes]:
        """All the messages that have arrived whole, and at least one."""
        found = []
        while not found:
            waiting = len(self._file.peek())
            assert waiting, "the connection has ended"
            while waiting > 0:
                data, size = self._read_frame()
                waiting -= size
                if self._is_a_stream:
                    *lines, self._partial = (self._partial + data).split(b"\n")
                    found += lines
                elif data:
                    found.append(data)
        return found

    def answer_pings(self) -> None:
        waiting = select.poll()
        waiting.register(self._socket, select.POLLIN)
        while waiting.poll(0):
            data, _ = self._read_frame()
            assert not data, data

    def close(self) -> None:
        self._file.close()
        self._socket.close()

    def _read_frame(self) -> tuple[bytes, int]:
        """Its data, unless it is a ping, and how many bytes it took."""
        kind, size = self._file.read(2)
        more = {126: 2, 127: 8}.get(size, 0)
        data = self._file.read(int.from_bytes(self._file.read(more)) if more else size)
        assert kind & 15 != _CLOSE, data
        if kind & 15 == _PING:
            self.send([data], _PONG)
        return b"" if kind & 15 == _PING else data, 2 + more + len(data)


class Http(Client):
    def __init__(self, url: str, headers: dict[str, str]) -> None:
        parts, self._replies = urlsplit(url), deque()
        self._connection, self._path = http.client.HTTPConnection(parts.netloc, timeout=600), parts.path
        self._headers = headers | {"Content-Type": "application/json", "Accept": "application/json, text/event-stream"}

    def send(self, messages: Sequence[bytes]) -> None:
        for message in messages:
            self._connection.request("POST", self._path, message, self._headers)
            response = self._connection.getresponse()
            body = response.read()
            assert response.status in (200, 202), body
            if session := response.getheader("Mcp-Session-Id"):
                self._headers |= {"Mcp-Session-Id": session, "MCP-Protocol-Version": _HELLO["protocolVersion"]}
            if body:
                self._replies.append(body.rpartition(b"data: ")[2])

    def receive(self) -> list[bytes]:
        return [self._replies.popleft()]

    def close(self) -> None:
        self._connection.request("DELETE", self._path, headers=self._headers)
        self._connection.getresponse().read()
        self._connection.close()
