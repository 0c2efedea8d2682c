"""Sees one request through at a server: its progress, and the questions that the server has for the user.

A legacy server asks with a request of its own, which `relay.questions` routes. A modern one ends the request with the
result `input_required`, and expects it again with the answers. Either is asked of the caller through its `Answerer`.
"""

import asyncio
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass

from boxd.catalog.failures import raise_if_relay_failed
from boxd.catalog.time_limit import TimeLimit
from boxd.errors import ProtocolError
from boxd.protocol.long_text import Bulk
from boxd.protocol.messages import (
    CANCELLED,
    INVALID_REQUEST,
    PROGRESS,
    Message,
    RequestId,
    error_reply,
    get_object,
    notification,
    result_reply,
    without_keys,
)
from boxd.protocol.request_ids import progress_token_in
from boxd.protocol.text_reader import without_bulk
from boxd.protocol.versions import CAPABILITIES_KEY, ENVELOPE
from boxd.relay.calls import TIMED_OUT, CallAttempt
from boxd.relay.questions import ELICIT
from boxd.relay.shared_client import SharedClient
from boxd.tasks import Tasks

# It is given each notification that the server sends about a request before the reply, such as of its progress.
OnEvent = Callable[[Message], Awaitable[None]]

# How long a user has for one answer. After that the server is told that the user has cancelled.
ANSWER_WAIT_SEC = 300
_MAX_QUESTIONS = 20
_MAX_QUOTED_CHARS = 200
# A client of a shared process has its own ids and tokens, and this one has one request open at a time.
_REQUEST_ID = "catalog"
_PROGRESS_TOKEN = "catalog"
# The keys under which a tool, a resource or a prompt gives its content.
_CONTENT_KEYS = ("content", "structuredContent", "contents", "messages")


@dataclass(frozen=True)
class Answerer:
    """A caller that can put a server's questions to its user."""

    # Requests with an equal conversation are made for the same user.
    conversation: Hashable
    # What it has declared under `elicitation`.
    capability: Message
    # Whether it is a modern client, and so deals with a modern server's `input_required` itself.
    is_modern: bool
    # It is given the params of an `elicitation/create`, and gives the result or raises ProtocolError.
    ask: Callable[[Message], Awaitable[Message]]


@dataclass(frozen=True)
class Audience:
    """Who hears of a request while it runs."""

    on_event: OnEvent | None = None
    answerer: Answerer | None = None


class ServerRequest:
    """One request to a process that runs. Await `send` while its `TimeLimit` is enforced."""

    def __init__(self, client: SharedClient, limit: TimeLimit, audience: Audience, *, keeps_bulk: bool = False) -> None:
        """With `keeps_bulk`, each large part of a result's content is left as a `Bulk`."""
        self._client = client
        self._limit = limit
        self._on_event = audience.on_event
        self._answerer = audience.answerer
        self._keeps_bulk = keeps_bulk
        self._wants_progress = False
        self._question_count = 0
        self._answering = Tasks()
        # Those tasks, by the ids of their questions.
        self._answers: dict[RequestId, asyncio.Task[None]] = {}

    async def send(self, method: str, params: Message, attempt: CallAttempt | None = None) -> Message:
        """Give the server's last reply. An error of the server's is in it, and any other failure is raised."""
        self._wants_progress = progress_token_in(params) is not None
        params = params | {"_meta": self._meta_for(get_object(params, "_meta"))}

        reply = await self._ask(method, params, attempt)
        while self._answerer and not self._answerer.is_modern and _requires_input(reply):
            answers = await self._answers_to(get_object(reply, "result"))
            reply = await self._ask(method, without_keys(params, "inputResponses", "requestState") | answers, None)
        return reply

    def _meta_for(self, given: Message) -> Message:
        """Add boxd's own protocol version and capabilities, where the caller has given none, and ask for progress."""
        meta = dict(ENVELOPE)
        if self._answerer:
            meta[CAPABILITIES_KEY] = {"elicitation": self._answerer.capability}
        meta |= given
        if not self._wants_progress:
            meta["progressToken"] = _PROGRESS_TOKEN
        return meta

    async def _ask(self, method: str, params: Message, attempt: CallAttempt | None) -> Message:
        client = self._client
        await client.wait_until_ready()
        if self._answerer:
            client.shared.router.questions.admit(client.number, self._answerer.conversation)
        try:
            reply = await client.ask(
                method, params, None, self._take_event, _REQUEST_ID, attempt, keeps_bulk=self._keeps_bulk
            )
        except asyncio.CancelledError:
            if self._limit.has_run_out:
                cancellation = notification(CANCELLED, {"requestId": _REQUEST_ID, "reason": TIMED_OUT})
                client.shared.send_nowait(client, cancellation)
            raise
        finally:
            await self._answering.close()
        reply = await _with_bulk_only_in_content(reply)
        raise_if_relay_failed(reply)
        return reply

    async def _take_event(self, message: Message) -> None:
        message = await without_bulk(message)
        if message["method"] == ELICIT:
            # The server may report progress, or end the request, while the user thinks.
            self._answers[message["id"]] = self._answering.spawn(self._answer_a_legacy_server(message))
            return
        if message["method"] == CANCELLED:
            # The server has taken a question back, which the user may have answered meanwhile.
            answering = self._answers.pop(message["params"]["requestId"], None)
            if answering:
                answering.cancel()
            return
        if message["method"] == PROGRESS:
            self._limit.note_progress()
            if not self._wants_progress:
                return
        if self._on_event:
            await self._on_event(message)

    async def _answer_a_legacy_server(self, question: Message) -> None:
        try:
            reply = result_reply(question["id"], await self._ask_the_user(get_object(question, "params")))
        except ProtocolError as error:
            reply = error_reply(question["id"], INVALID_REQUEST, error.message)
        del self._answers[question["id"]]
        self._client.shared.send_nowait(self._client, reply)

    async def _answers_to(self, result: Message) -> Message:
        """The params to add to a request, so that a modern server can go on with it."""
        questions = get_object(result, "inputRequests")
        if not questions:
            # The server only wants to be asked again, which it could want for ever.
            self._count_question()

        answers = {}
        for key, question in questions.items():
            if not isinstance(question, dict) or question.get("method") != ELICIT:
                raise ProtocolError(
                    f"The server asked for {key[:_MAX_QUOTED_CHARS]!r}, which is not a question for the user.",
                    "Connect the client to the server itself.",
                )
            answers[key] = await self._ask_the_user(get_object(question, "params"))

        added: Message = {"inputResponses": answers} if answers else {}
        if "requestState" in result:
            added["requestState"] = result["requestState"]
        return added

    async def _ask_the_user(self, params: Message) -> Message:
        assert self._answerer
        self._count_question()
        meta = get_object(params, "_meta") | {"boxd/server": self._client.shared.key.server}
        try:
            with self._limit.paused():
                async with asyncio.timeout(ANSWER_WAIT_SEC):
                    return await self._answerer.ask(without_keys(params, "task") | {"_meta": meta})
        except TimeoutError:
            return {"action": "cancel"}

    def _count_question(self) -> None:
        self._question_count += 1
        if self._question_count > _MAX_QUESTIONS:
            message = f"The server asked for input more than {_MAX_QUESTIONS} times in one request."
            raise ProtocolError(message, "Look at its log.")


async def _with_bulk_only_in_content(reply: Message) -> Message:
    result = get_object(reply, "result")
    kept = {key: result[key] for key in _CONTENT_KEYS if isinstance(result.get(key), Bulk)}
    if not kept:
        return await without_bulk(reply)
    parsed = await without_bulk(reply | {"result": without_keys(result, *kept)})
    return parsed | {"result": parsed["result"] | kept}


def _requires_input(reply: Message) -> bool:
    return get_object(reply, "result").get("resultType") == "input_required"
