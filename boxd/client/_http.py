"""Sends HTTP requests to the daemon, each on a connection of its own.

This uses h11 directly. mcp 1.x and 2.x depend on different HTTP clients, and either of them takes longer to import
than a sandbox takes to start a process.
"""

import asyncio
import contextlib
import io
import json
import os
from collections.abc import AsyncGenerator, Callable, Mapping
from typing import Any
from urllib.parse import urlsplit

import h11

from ._address import Address
from ._errors import BoxError, error_from_json, from_reply, not_from_boxd, unavailable

ProgressCallback = Callable[[dict[str, Any]], None]

_ENDED_EARLY = "The connection to the daemon ended early."
_READ_BYTES = 65536
_UPLOAD_BYTES = 2**20
_STATUS_OK = 200
# The client follows no redirects, so they count as failures.
_FIRST_FAILURE_STATUS = 300


async def request(
    address: Address, method: str, path: str, body: object = None, headers: Mapping[str, str] | None = None
) -> Any:
    """Send a request and return the JSON of its reply, or None if the reply is empty. A failure raises BoxError."""
    chunks = [chunk async for chunk in stream_reply(address, method, path, body, headers or {})]
    reply = b"".join(chunks)
    if not reply:
        return None

    try:
        return json.loads(reply)
    except ValueError:
        raise not_from_boxd(_STATUS_OK) from None


async def json_lines(address: Address, method: str, path: str, body: object = None) -> AsyncGenerator[dict[str, Any]]:
    """Send a request whose reply has a JSON object on each line, and yield the objects as they arrive."""
    unfinished_line = b""
    async with contextlib.aclosing(stream_reply(address, method, path, body, {})) as chunks:
        async for chunk in chunks:
            *lines, unfinished_line = (unfinished_line + chunk).split(b"\n")
            for line in lines:
                value = json.loads(line)
                # When the daemon cuts a stream off, as it does for a revoked token, the last line gives the reason.
                if value.keys() == {"error"}:
                    raise error_from_json(value["error"])
                yield value


async def follow(
    address: Address, path: str, on_progress: ProgressCallback | None, body: object = None
) -> dict[str, Any]:
    """POST to a route that streams its progress, and return its last event. A failure raises BoxError."""
    async with contextlib.aclosing(json_lines(address, "POST", path, body)) as events:
        async for event in events:
            if event["event"] == "done":
                return event
            report_event(event, on_progress)
    raise unavailable(_ENDED_EARLY)


def report_event(event: dict[str, Any], on_progress: ProgressCallback | None) -> None:
    """Pass an event of a progress stream to the callback. An error event is raised as a BoxError instead."""
    if event["event"] == "error":
        raise error_from_json(event["error"])
    if on_progress:
        on_progress(event)


async def stream_reply(
    address: Address, method: str, path: str, body: object, headers: Mapping[str, str]
) -> AsyncGenerator[bytes]:
    """Send a request, and yield the body of a successful reply in chunks. `body` is JSON, or an open file."""
    connection = h11.Connection(h11.CLIENT)
    encoded_request = _encode_request(connection, address, method, path, body, headers)

    status = 0
    failure_body = b""
    reader, writer = await address.open_streams()
    try:
        writer.write(encoded_request)
        while True:
            event = await _next_event(connection, reader)
            if isinstance(event, h11.EndOfMessage):
                break
            if isinstance(event, h11.InformationalResponse) and isinstance(body, io.BufferedReader):
                await _send_file(connection, writer, body)
            elif isinstance(event, h11.Response):
                status = event.status_code
            elif isinstance(event, h11.Data) and status < _FIRST_FAILURE_STATUS:
                yield bytes(event.data)
            elif isinstance(event, h11.Data):
                failure_body += event.data
    except (OSError, h11.RemoteProtocolError):
        raise _ended_early_error(address, has_replied=status != 0) from None
    finally:
        writer.close()

    if status >= _FIRST_FAILURE_STATUS:
        raise from_reply(status, failure_body)


def _encode_request(
    connection: h11.Connection, address: Address, method: str, path: str, body: object, headers: Mapping[str, str]
) -> bytes:
    base_url = urlsplit(address.base_url)

    def encode_head(about_the_body: Mapping[str, str]) -> bytes:
        all_headers = {"Host": base_url.netloc, **about_the_body, **address.headers, **headers}
        head = h11.Request(method=method, target=base_url.path + path, headers=list(all_headers.items()))
        return connection.send(head)

    if isinstance(body, io.BufferedReader):
        # The file is sent once the daemon asks for it, so that a refusal does not wait for the upload.
        size = os.fstat(body.fileno()).st_size
        length = {"Content-Length": str(size)} if size else {"Transfer-Encoding": "chunked"}
        return encode_head({"Content-Type": "application/octet-stream", "Expect": "100-continue", **length})

    payload = b"" if body is None else json.dumps(body, default=os.fspath).encode()
    head = encode_head({"Content-Type": "application/json", "Content-Length": str(len(payload))})
    return head + connection.send(h11.Data(payload)) + connection.send(h11.EndOfMessage())


async def _send_file(connection: h11.Connection, writer: asyncio.StreamWriter, file: io.BufferedReader) -> None:
    try:
        while piece := await asyncio.to_thread(file.read, _UPLOAD_BYTES):
            writer.write(connection.send(h11.Data(piece)))
            await writer.drain()
        writer.write(connection.send(h11.EndOfMessage()))
    except h11.LocalProtocolError:
        raise BoxError("invalid_request", "policy", "The file changed while it was sent.", "Send it again.") from None


async def _next_event(connection: h11.Connection, reader: asyncio.StreamReader) -> object:
    """Return the next event of the reply, and read from the daemon until there is one."""
    event = connection.next_event()
    while event is h11.NEED_DATA:
        connection.receive_data(await reader.read(_READ_BYTES))
        event = connection.next_event()
    return event


def _ended_early_error(address: Address, *, has_replied: bool) -> BoxError:
    # A daemon that expects TLS closes the connection without a reply when it gets plain HTTP.
    is_plain_tcp = address.url is not None and address.url.startswith("http://")
    if is_plain_tcp and not has_replied:
        return unavailable(_ENDED_EARLY, "If the daemon has [tls] in its boxd.toml, write https:// in its address.")
    return unavailable(_ENDED_EARLY)
