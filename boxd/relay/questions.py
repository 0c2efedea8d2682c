"""Carries a legacy server's questions for the user to a client of its shared process. It does no I/O.

On stdio a question does not say which request it is part of. So it is passed on only if all the requests that the
server may be working on belong to one conversation. Otherwise it is refused, since it could reach the wrong person.
"""

import itertools
import time
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

from boxd.protocol.messages import (
    CANCELLED,
    METHOD_NOT_FOUND,
    Message,
    RequestId,
    error_reply,
    get_object,
    has_id,
    notification,
    request,
    result_reply,
)
from boxd.protocol.subscriptions import Addressed

ELICIT = "elicitation/create"

_INTERNAL_ERROR = -32603
_MAX_OPEN_FOR_A_CLIENT = 16
# A server need not say when it has stopped working on a cancelled request, so it is taken to go on for this long.
_CANCELLED_WORK_SEC = 120
# One that was waiting for an answer is told that the user has cancelled, and has nothing left to do.
_CANCELLED_WAIT_SEC = 1
_MAX_CANCELLED = 1000

_NOBODY_CAN_ANSWER = "The caller cannot pass a question on to a user."
_SEVERAL_COULD_BE_MEANT = "The question could be meant for several callers of this process, so none was asked."
_TOO_MANY = f"The caller has {_MAX_OPEN_FOR_A_CLIENT} questions open already."


@dataclass(slots=True)
class QuestionRouting:
    """The messages that have to be sent as a result of something that `Questions` was told."""

    to_clients: list[Addressed] = field(default_factory=list)
    to_server: list[Message] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class _CancelledRequest:
    """A request that the server may still be working on, though nobody waits for it."""

    conversation: Hashable
    forgotten_at: float


class Questions:
    """The open questions of one shared process, and the clients that can answer them."""

    def __init__(self) -> None:
        # The conversation of each client that can answer. Any other client is a conversation of its own.
        self._conversations: dict[int, Hashable] = {}
        # For each client, the server's id of each open question, by the id that the client was given.
        self._open: dict[int, dict[RequestId, RequestId]] = {}
        self._numbers = itertools.count(1)
        # By the ids that the server knows them by, the oldest first.
        self._cancelled: dict[RequestId, _CancelledRequest] = {}

    def any_open(self) -> bool:
        """Tell whether the server waits for a user's answer."""
        return any(self._open.values())

    def admit(self, client: int, conversation: Hashable) -> None:
        """Note that a client can answer questions. Clients with an equal `conversation` speak for the same user."""
        self._conversations[client] = conversation

    def take_over_from(self, earlier: "Questions") -> None:
        """Go on from the questions of a process that is finishing its calls. No id is given to one of each."""
        self._conversations = dict(earlier._conversations)
        self._numbers = earlier._numbers

    def ask(self, question: Message, open_requests: Mapping[int, list[str]]) -> QuestionRouting:
        """Route a question. `open_requests` has the methods of each client's open requests."""
        clients = [client for client, methods in open_requests.items() if any(map(_may_ask, methods))]
        conversations = {self._conversation_of(client) for client in clients}
        conversations.update(each.conversation for each in self._recent_cancellations().values())
        if len(conversations) > 1:
            return _refusal(question, _INTERNAL_ERROR, _SEVERAL_COULD_BE_MEANT)
        if not clients or clients[-1] not in self._conversations:
            return _refusal(question, METHOD_NOT_FOUND, _NOBODY_CAN_ANSWER)

        # Of one conversation's parallel calls, the latest is the least likely to end while the user is being asked.
        client = clients[-1]
        open_questions = self._open.setdefault(client, {})
        if len(open_questions) >= _MAX_OPEN_FOR_A_CLIENT:
            return _refusal(question, _INTERNAL_ERROR, _TOO_MANY)

        question_id = f"boxd-question-{next(self._numbers)}"
        open_questions[question_id] = question["id"]
        passed_on = request(question_id, ELICIT, get_object(question, "params"))
        return QuestionRouting(to_clients=[Addressed(client, passed_on)])

    def answer(self, client: int, reply: Message) -> list[Message]:
        """Take a client's reply, and give what the server is sent. A client can answer only what it was asked."""
        server_id = self._open.get(client, {}).pop(reply["id"], None) if has_id(reply) else None
        if server_id is None:
            return []
        if "error" in reply:
            reason = str(get_object(reply, "error").get("message"))
            return [error_reply(server_id, _INTERNAL_ERROR, reason)]
        return [result_reply(server_id, get_object(reply, "result"))]

    def take_back(self, server_id: object) -> list[Addressed]:
        """Drop a question that the server has cancelled, and give what tells the client that was asked."""
        for client, open_questions in self._open.items():
            for question_id, asked_as in open_questions.items():
                if asked_as == server_id:
                    del open_questions[question_id]
                    return [Addressed(client, notification(CANCELLED, {"requestId": question_id}))]
        return []

    def note_cancellation(self, client: int, server_id: int, method: str) -> None:
        """Note that a client's request has been cancelled, since a question may still come of it."""
        if not _may_ask(method):
            return
        seconds = _CANCELLED_WAIT_SEC if self._open.get(client) else _CANCELLED_WORK_SEC
        cancelled = _CancelledRequest(self._conversation_of(client), time.monotonic() + seconds)
        if len(self._cancelled) >= _MAX_CANCELLED:
            self._cancelled = self._recent_cancellations()
        if len(self._cancelled) >= _MAX_CANCELLED:
            # What is forgotten early could be anyone's, so the new record is of no conversation that there is.
            del self._cancelled[next(iter(self._cancelled))]
            cancelled = _CancelledRequest(object(), time.monotonic() + _CANCELLED_WORK_SEC)
        self._cancelled[server_id] = cancelled

    def note_late_reply(self, reply: Message) -> None:
        """Note a reply that no client waits for. If its request was cancelled, the server is done with that."""
        if has_id(reply):
            self._cancelled.pop(reply["id"], None)

    def withdraw_from(self, client: int) -> list[Message]:
        """Give the replies to the open questions of a client that waits for nothing any more."""
        return [result_reply(server_id, {"action": "cancel"}) for server_id in self._open.pop(client, {}).values()]

    def leave(self, client: int) -> list[Message]:
        """Like `withdraw_from`, for a client that has gone."""
        self._conversations.pop(client, None)
        return self.withdraw_from(client)

    def forget_process(self) -> None:
        """Forget all that was about a process that has ended."""
        self._open.clear()
        self._cancelled.clear()

    def _recent_cancellations(self) -> dict[RequestId, _CancelledRequest]:
        now = time.monotonic()
        return {server_id: each for server_id, each in self._cancelled.items() if now < each.forgotten_at}

    def _conversation_of(self, client: int) -> Hashable:
        return self._conversations.get(client, client)


def _may_ask(method: str) -> bool:
    """Whether a request could lead to a question. So could one with a method that boxd does not know."""
    return not method.endswith(("/list", "/subscribe", "/listen", "/complete"))


def _refusal(question: Message, code: int, reason: str) -> QuestionRouting:
    return QuestionRouting(to_server=[error_reply(question["id"], code, reason)])
