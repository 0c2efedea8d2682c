"""Stands between a client and one of the processes that serve it in turn, so that it seems to have only one."""

import asyncio
import json
import operator
import secrets

from boxd.errors import StoppedError
from boxd.model.config import MEGABYTE
from boxd.protocol.messages import (
    CANCELLED,
    Frame,
    Message,
    RequestId,
    Text,
    get_object,
    has_id,
    is_reply,
    is_request,
    parse,
    write,
)
from boxd.protocol.versions import SUBSCRIPTION_KEY
from boxd.relay.connection import Client
from boxd.relay.conversation import ClientSetup
from boxd.relay.exclusive_connection import ExclusiveConnection

# How much of what a client has sent is kept, until its process first answers.
_MAX_UNANSWERED_CHARS = MEGABYTE
_COMMON_PREFIX = "boxd-process-"
_ACKNOWLEDGED = "notifications/subscriptions/acknowledged"


class ProcessSide(Client):
    """The client, as one of its processes has it. It is only written to, since the `OwnConnection` reads the client.

    Each process numbers its questions from the start. So those of any but the first get ids with a prefix of its own.
    """

    client: Client

    def __init__(self, connection: ExclusiveConnection, *, is_first: bool) -> None:
        self.connection = connection
        self.process = connection.process
        self.is_first = is_first
        self._prefix = f"{_COMMON_PREFIX}{secrets.token_hex(8)}-"
        # What the client has sent. None once the process has answered, or there is too much.
        self._unanswered: list[Text] | None = []
        self._unanswered_chars = 0
        self._is_muted = False
        self._own_replies: dict[RequestId, asyncio.Future[Message]] = {}
        # The client's subscriptions that an earlier process has acknowledged, and those that a later one has now.
        self._inherited_listens: set[RequestId] = set()
        self._moved_listens: set[RequestId] = set()

    async def take(self, *texts: Text) -> None:
        """Give the process the client's next frames."""
        self._unanswered_chars += sum(map(len, texts))
        if self.process.has_answered or self._unanswered_chars > _MAX_UNANSWERED_CHARS:
            self._unanswered = None
        if self._unanswered is not None:
            self._unanswered += texts
        await self.connection.take(*texts)

    def take_back(self) -> list[Text] | None:
        """Return the client's frames for another process, if this one can have done nothing about them yet."""
        has_had_no_call = self.process.state == "stopping" or not self.connection.has_running_calls
        if self._unanswered is None or self.process.has_answered or not has_had_no_call:
            return None
        messages = [message for text in self._unanswered for message in parse(text) or ()]
        texts = [write(message) for message in messages if self._is_still_wanted(message)]
        self.mute()
        self.connection.abandon_requests()
        return texts

    def mute(self) -> None:
        """Keep from the client all that the process sends from now on."""
        self._is_muted = True

    def hand_over(self) -> ClientSetup:
        """Return what the next process must be set up with. The client's subscriptions are that one's from now on."""
        setup = self.connection.conversation.setup()
        self._moved_listens = set(setup.listens)
        return setup

    def works_on(self, request_id: RequestId) -> bool:
        """Tell whether that request of the client's is this process's to answer."""
        return self.connection.is_open(request_id) and request_id not in self._moved_listens

    def as_own_reply(self, reply: Message) -> Message | None:
        """Return a client's reply under the id that this process has asked with, or None if it has not asked."""
        reply_id = reply["id"]
        if not (isinstance(reply_id, str) and reply_id.startswith(_COMMON_PREFIX)):
            return reply if self.is_first else None
        if not reply_id.startswith(self._prefix):
            return None
        try:
            return reply | {"id": json.loads(reply_id.removeprefix(self._prefix))}
        except (ValueError, RecursionError):
            return None

    async def set_up(self, setup: ClientSetup) -> None:
        """Tell a new process all that the client has told an earlier one. Raises if it cannot take that one's place."""
        await self.connection.wait_until_ready()
        if setup.opening:
            await self._repeat_handshake(setup.opening, setup.version)
        for text in setup.settings:
            # The replies are not waited for. A server that refuses a setting would have refused the client too.
            message = json.loads(text)
            await self.connection.take(self._as_own_request(message) if is_request(message) else text)

        self._inherited_listens = set(setup.listens)
        await self.connection.take(*setup.listens.values())
        self.connection.conversation.listed |= setup.listed

    async def receive(self) -> str | None:
        return None

    async def send(self, frame: Frame) -> None:
        passed = [each for each in map(self._for_the_client, frame.messages) if each is not None]
        is_unchanged = len(passed) == len(frame.messages) and all(map(operator.is_, passed, frame.messages))
        if passed:
            await self.client.send(frame if is_unchanged else frame.with_messages(passed))

    def _is_still_wanted(self, message: Message) -> bool:
        if is_request(message):
            return self.connection.is_open(message["id"])
        return message.get("method") != CANCELLED

    async def _repeat_handshake(self, opening: str, version: object) -> None:
        text = self._as_own_request(json.loads(opening))
        (answered,) = self._own_replies.values()
        await self.connection.take(text)
        reply = await answered
        if self.process.has_ended:
            raise self.process.outcome
        if "result" not in reply or version not in (None, get_object(reply, "result").get("protocolVersion")):
            raise StoppedError(
                "The server was edited, and no longer speaks the version of MCP that this client had agreed on.",
                "Connect again.",
            )

    def _as_own_request(self, request: Message) -> Text:
        """Return the text of a request under an id of boxd's own, whose reply the client is not sent."""
        request_id = f"{self._prefix}{secrets.token_hex(4)}"
        self._own_replies[request_id] = asyncio.get_running_loop().create_future()
        return write(request | {"id": request_id})

    def _for_the_client(self, message: Message) -> Message | None:
        """Return a message of the process's as the client is to get it, or None if it is to get nothing."""
        if is_reply(message) and message["id"] in self._own_replies:
            answered = self._own_replies.pop(message["id"])
            if not answered.done():
                answered.set_result(message)
            return None
        if self._is_muted:
            return None
        if is_reply(message):
            return None if message["id"] in self._moved_listens else message
        if is_request(message):
            return message if self.is_first else message | {"id": self._prefixed(message["id"])}
        return self._notification_for_the_client(message)

    def _notification_for_the_client(self, message: Message) -> Message | None:
        params = get_object(message, "params")
        meta = get_object(params, "_meta")
        if has_id(meta, SUBSCRIPTION_KEY):
            is_repeated = message.get("method") == _ACKNOWLEDGED and meta[SUBSCRIPTION_KEY] in self._inherited_listens
            return None if is_repeated or meta[SUBSCRIPTION_KEY] in self._moved_listens else message
        if message.get("method") != CANCELLED or not has_id(params, "requestId"):
            return message

        # A modern server ends a subscription this way, and a legacy one withdraws a question of its own.
        cancelled = params["requestId"]
        if cancelled in self._moved_listens:
            return None
        if self.is_first or cancelled in self.connection.conversation.listens:
            return message
        return message | {"params": params | {"requestId": self._prefixed(cancelled)}}

    def _prefixed(self, request_id: RequestId) -> str:
        return self._prefix + json.dumps(request_id)
