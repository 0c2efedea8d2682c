"""Puts long JSON into the merged server's replies on their way out.

The SDK validates and writes a reply in one step, which for thousands of tools would hold the event loop for seconds. So
a handler gives the SDK a small stand-in, and leaves the real text as an `Insertion` with its HTTP request.
"""

import re
import secrets
from collections.abc import AsyncIterable, AsyncIterator
from dataclasses import dataclass

from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from boxd.api.buffered_http import request_holding
from boxd.catalog.long_results import begins_with
from boxd.catalog.pacing import in_chunks
from boxd.protocol.long_text import Bulk


@dataclass(frozen=True)
class Insertion:
    """JSON in pieces, and the stand-in in the SDK's text whose place it takes."""

    stand_in: re.Pattern[bytes]
    pieces: AsyncIterable[bytes]
    # How much of it is in memory already, only for this response.
    size: int = 0


def insert(request: Request, insertion: Insertion) -> None:
    """Have an insertion made in the response to that request, which must be served through `with_insertions`."""
    if request.state.insertions is not None:
        request.state.insertions.append(insertion)


def stand_in_for(request: Request, key: str, bulk: Bulk) -> object:
    """Return a small value that is valid under that key of a result. The response will have the bulk in its place."""
    mark = secrets.token_hex()
    stand_in: object = mark
    pattern = f'"{mark}"'
    if begins_with(bulk, b"{"):
        stand_in = {mark: 0}
        pattern = rf'\{{"{mark}":0\}}'
    elif begins_with(bulk, b"["):
        text = {"type": "text", "text": mark}
        items = {"contents": {"uri": "boxd:", "text": mark}, "messages": {"role": "user", "content": text}}
        stand_in = [items.get(key, text)]
        pattern = rf"\[\{{[^\[\]]*{mark}[^\[\]]*\}}\]"

    async def pieces() -> AsyncIterator[bytes]:
        for piece in bulk.pieces:
            yield piece

    insert(request, Insertion(re.compile(pattern.encode()), pieces(), bulk.size))
    return stand_in


def with_insertions(app: ASGIApp, request: Request) -> ASGIApp:
    """Wrap the app that answers a request to the merged server."""
    insertions: list[Insertion] = []
    request.state.insertions = insertions

    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_insertions(message: Message) -> None:
            if not insertions:
                await send(message)
            elif message["type"] == "http.response.start":
                headers = [header for header in message["headers"] if header[0].lower() != b"content-length"]
                await send({**message, "headers": headers})
            else:
                await send({**message, "body": await _send_up_to_the_rest(message.get("body", b""), insertions, send)})

        try:
            await app(scope, receive, send_with_insertions)
        finally:
            # The client may have left before its reply, and the SDK keeps a session's last request.
            request.state.insertions = None

    return serve


async def _send_up_to_the_rest(body: bytes, insertions: list[Insertion], send: Send) -> bytes:
    """Send a body with its insertions, up to the end of the last, and give what is left."""
    found = {match: each for each in insertions if (match := each.stand_in.search(body))}
    request_holding().add(sum(each.size for each in found.values()))
    sent = 0
    for match in sorted(found, key=lambda match: match.start()):
        insertions.remove(found[match])
        await send({"type": "http.response.body", "body": body[sent : match.start()], "more_body": True})
        async for chunk in in_chunks(found[match].pieces):
            await send({"type": "http.response.body", "body": chunk, "more_body": True})
        sent = match.end()
    return body[sent:]
