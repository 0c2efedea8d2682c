"""An agent's WebSocket, whose calls count against the agent's `calls_per_minute`."""

import asyncio

from fastapi import WebSocket

from boxd.api.call_rates import may_be_a_call
from boxd.api.services import services_of
from boxd.api.socket_client import SocketClient
from boxd.errors import RateLimitedError
from boxd.protocol.messages import Frame, Message, Text, boxd_error_reply, has_id, parse
from boxd.protocol.tool_filters import called_tool


class MeteredClient(SocketClient):
    """A client that answers the calls past its agent's limit itself, so that the relay never sees them.

    The limit is looked up for each frame, since it may be set or changed while the client is connected.
    """

    def __init__(self, socket: WebSocket, agent: str, server: str) -> None:
        super().__init__(socket)
        services = services_of(socket)
        self._rates = services.call_rates
        self._monitor = services.monitor
        self._agent = agent
        self._server = server

    async def receive(self) -> Text | None:
        while True:
            text = await super().receive()
            if text is None or not self._rates.is_limited(self._agent):
                return text
            allowed = await self._without_refused_calls(text)
            if allowed is not None:
                return allowed

    def receive_buffered(self) -> list[Text]:
        return [] if self._rates.is_limited(self._agent) else super().receive_buffered()

    async def _without_refused_calls(self, text: Text) -> Text | None:
        """Return what is left of a frame, if anything is. Each call in a batch counts."""
        messages = parse(text) or []
        allowed = []
        for message in messages:
            try:
                if may_be_a_call(message):
                    self._rates.count(self._agent, self._server, called_tool(message))
                allowed.append(message)
            except RateLimitedError as error:
                await self._refuse(message, error)

        if len(allowed) == len(messages) and all(map(may_be_a_call, messages)):
            return text
        return Frame(text, messages).with_messages(allowed).text if allowed else None

    async def _refuse(self, call: Message, error: RateLimitedError) -> None:
        self._monitor.record_refusal(error.code, error.message, server=self._server)
        if has_id(call):
            await self.send(Frame.from_message(boxd_error_reply(call["id"], error)))
        # Neither receiving nor sending need ever wait, so a flood of calls would hold up every other client.
        await asyncio.sleep(0)
