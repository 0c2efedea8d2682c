"""Requests to the daemon, one to a connection.

This drives h11 directly: mcp 1.x and 2.x bring different HTTP clients, and either takes longer to import
than a sandbox takes to start a process.
"""

import contextlib
import json
import os
from collections.abc import AsyncGenerator, Callable, Mapping
from typing import Any
from urllib.parse import urlsplit

import h11

from ._address import Address
from ._errors import from_json, from_reply, unavailable

Progress = Callable[[dict[str, Any]], None]

_CUT_OFF = "The connection to the daemon ended early."


async def request(
    address: Address, method: str, path: str, body: object = None, headers: Mapping[str, str] | None = None
) -> Any:
    reply = b"".join([chunk async for chunk in _exchange(address, method, path, body, headers or {})])
    try:
        return json.loads(reply) if reply else None
    except ValueError:
        raise from_reply(200, b"") from None


async def json_lines(address: Address, method: str, path: str, body: object = None) -> AsyncGenerator[dict[str, Any]]:
    partial = b""
    async with contextlib.aclosing(_exchange(address, method, path, body, {})) as chunks:
        async for chunk in chunks:
            *lines, partial = (partial + chunk).split(b"\n")
            for line in lines:
                if (value := json.loads(line)).keys() == {"error"}:  # The stream was cut off, as for a revoked token.
                    raise from_json(value["error"])
                yield value


async def follow(address: Address, path: str, on_progress: Progress | None, body: object = None) -> None:
    """POST to a route that streams its progress, and wait for the outcome."""
    async with contextlib.aclosing(json_lines(address, "POST", path, body)) as events:
        async for event in events:
            if is_done(event, on_progress):
                return
    raise unavailable(_CUT_OFF)


def is_done(event: dict[str, Any], on_progress: Progress | None) -> bool:
    if event["event"] == "error":
        raise from_json(event["error"])
    if event["event"] != "done" and on_progress:
        on_progress(event)
    return bool(event["event"] == "done")


async def _exchange(
    address: Address, method: str, path: str, body: object, headers: Mapping[str, str]
) -> AsyncGenerator[bytes]:
    base, connection = urlsplit(address.base), h11.Connection(h11.CLIENT)
    payload = b"" if body is None else json.dumps(body, default=os.fspath).encode()
    fields = {"Host": base.netloc, "Content-Type": "application/json", "Content-Length": str(len(payload))}
    head = h11.Request(
        method=method, target=base.path + path, headers=[*{**fields, **address.headers, **headers}.items()]
    )
    status, refusal = 0, b""
    reader, writer = await address.open()
    try:
        writer.write(connection.send(head) + connection.send(h11.Data(payload)) + connection.send(h11.EndOfMessage()))
        while not isinstance(event := connection.next_event(), h11.EndOfMessage):
            if event is h11.NEED_DATA:
                connection.receive_data(await reader.read(65536))
            elif isinstance(event, h11.Response):
                status = event.status_code
            elif isinstance(event, h11.Data) and status < 300:
                yield bytes(event.data)
            elif isinstance(event, h11.Data):
                refusal += event.data
    except (OSError, h11.RemoteProtocolError):
        if not status and base.scheme == "http" and not address.socket:
            raise unavailable(
                _CUT_OFF, "If the daemon has [tls] in its boxd.toml, write https:// in its address."
            ) from None
        raise unavailable(_CUT_OFF) from None
    finally:
        writer.close()
    if status >= 300:
        raise from_reply(status, refusal)
