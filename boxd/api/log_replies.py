"""The reply with the entries of a log, which can be tens of megabytes."""

import asyncio

from starlette.types import Receive, Scope, Send

from boxd.api.replies import RenderedJsonReply, Shape

_PIECE_BYTES = 128 * 1024


class EntriesReply(RenderedJsonReply[Shape]):
    """A JSON object with one list. Its entries are JSON already, and are sent in pieces so that nobody else waits."""

    def __init__(self, key: str, entries: list[bytes]) -> None:
        self._opening = b'{"%s":[' % key.encode()
        self._entries = entries
        commas = max(len(entries) - 1, 0)
        length = len(self._opening) + sum(map(len, entries)) + commas + len(b"]}")
        super().__init__(headers={"Content-Length": str(length)})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        piece = bytearray(self._opening)
        for number, entry in enumerate(self._entries):
            if number:
                piece += b","
            piece += entry
            if len(piece) >= _PIECE_BYTES:
                await send({"type": "http.response.body", "body": bytes(piece), "more_body": True})
                piece.clear()
                # A send to a quick client never waits.
                await asyncio.sleep(0)
        await send({"type": "http.response.body", "body": bytes(piece + b"]}")})
