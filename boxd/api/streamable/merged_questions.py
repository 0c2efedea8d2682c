"""Puts a server's questions to a client of the merged server.

A legacy client is sent each as a request, on the stream of the call that it is part of. A modern client takes no
requests. It is given the result `input_required`, while the call goes on at the server, and repeats the call with the
answers. A modern server's own `input_required` reaches a modern client as it is, and needs nothing of this.
"""

import asyncio
import secrets
from collections import Counter
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

from mcp import MCPError, types
from mcp.shared.message import ServerMessageMetadata
from mcp_types.methods import serialize_server_result

from boxd.api.streamable.replies import Context, make_forwarder
from boxd.api.streamable.transport import SESSION_ID_HEADER
from boxd.catalog.calling import ToolReply
from boxd.catalog.catalog import Selection
from boxd.catalog.server_request import ANSWER_WAIT_SEC, Answerer, Audience
from boxd.errors import InvalidRequestError, ProtocolError
from boxd.protocol import versions
from boxd.protocol.messages import Message, get_object, weight_of, write
from boxd.protocol.request_ids import progress_token_in
from boxd.relay.questions import ELICIT
from boxd.supervisor.buffers import Holding
from boxd.tasks import Tasks, Wakeup
from boxd.tenants import Tenant

T = TypeVar("T", bound=ToolReply | Message)

_STATE_PREFIX = "boxd-waiting-"
_MAX_WAITING_FOR_A_TENANT = 200
_MAX_QUOTED_CHARS = 500


class InputRequiredError(Exception):
    """A request has no result yet. Its client is to be sent `result`, which has the server's questions."""

    def __init__(self, result: Message) -> None:
        super().__init__("The server has questions for the user.")
        self.result = result


class _RequestIdentity(NamedTuple):
    """What must be the same when a request is repeated with its answers."""

    selection: Selection
    method: str
    name_or_uri: object


@dataclass(frozen=True)
class _OpenQuestion:
    """A question that a modern client is yet to answer."""

    params: Message
    answer: asyncio.Future[Message]


class _ModernRequest(Generic[T]):
    """A modern client's request, which runs at the server for as long as several of the client's HTTP requests."""

    task: asyncio.Task[T]

    def __init__(self, identity: _RequestIdentity, size: int) -> None:
        self.identity = identity
        # Between two HTTP requests, none of those counts its arguments against `limits.max_buffer_mb`.
        self.size = size
        self.holding: Holding | None = None
        # That of the HTTP request which waits for it now, if any does.
        self.context: Context | None = None
        self.questions: dict[str, _OpenQuestion] = {}
        self.changed = Wakeup()
        self.expiry: asyncio.TimerHandle | None = None

    async def ask(self, params: Message) -> Message:
        key = secrets.token_hex(4)
        try:
            serialize_server_result("tools/call", versions.MODERN, _input_required({key: params}, ""))
        except ValueError:
            raise _invalid_question_error() from None

        self.questions[key] = _OpenQuestion(params, asyncio.get_running_loop().create_future())
        self.changed.notify()
        try:
            return await self.questions[key].answer
        finally:
            self.questions.pop(key, None)

    def take_answers(self, answers: Message) -> None:
        for key in self.questions.keys() & answers.keys():
            answer = self.questions.pop(key).answer
            if not answer.done():
                answer.set_result(get_object(answers, key))

    def note_end(self) -> None:
        """The server may give up waiting for an answer. Its result is then kept for when the client comes back."""
        self.changed.notify()
        if self.holding and not self.task.cancelled() and not self.task.exception():
            result = self.task.result()
            self.holding.set(weight_of(write(result.reply if isinstance(result, ToolReply) else result)))

    async def pass_on_progress(self, event: Message) -> None:
        """Each repeat of the request has a token of its own."""
        token = progress_token_in(dict(self.context.params or {})) if self.context else None
        if self.context and token is not None:
            params = get_object(event, "params") | {"progressToken": token}
            await make_forwarder(self.context)(event | {"params": params})


class MergedQuestions:
    """Runs the merged server's requests so that their questions reach the client, if it can answer any."""

    def __init__(self, tasks: Tasks) -> None:
        self._tasks = tasks
        # The requests whose clients have been given questions, by the `requestState` that came with those.
        self._waiting: dict[str, _ModernRequest[Any]] = {}
        self._waiting_counts: Counter[Tenant] = Counter()

    async def run(
        self, context: Context, selection: Selection, work: Callable[[Audience], Coroutine[Any, Any, T]]
    ) -> T:
        """Give the result of `work`, or of the request that this one repeats. May raise InputRequiredError."""
        assert context.request
        params = dict(context.params or {})
        identity = _RequestIdentity(selection, context.method, params.get("name") or params.get("uri"))
        state = params.get("requestState")
        if isinstance(state, str) and state.startswith(_STATE_PREFIX):
            repeated: _ModernRequest[T] = self._resume(state, identity)
            repeated.take_answers(get_object(params, "inputResponses"))
            return await self._follow(repeated, context)

        declared = context.session.client_capabilities
        if declared is None or declared.elicitation is None:
            return await work(Audience(make_forwarder(context)))

        capability = declared.elicitation.model_dump(by_alias=True, mode="json", exclude_none=True)
        if context.protocol_version != versions.MODERN:
            session_id = context.request.headers[SESSION_ID_HEADER]
            answerer = Answerer(session_id, capability, is_modern=False, ask=partial(_ask_a_legacy_client, context))
            return await work(Audience(make_forwarder(context), answerer))

        request = _ModernRequest[T](identity, context.request.state.body_size)
        answerer = Answerer(request, capability, is_modern=True, ask=partial(self._ask_a_modern_client, request))
        request.task = self._tasks.spawn(work(Audience(request.pass_on_progress, answerer)))
        request.task.add_done_callback(lambda _: request.note_end())
        return await self._follow(request, context)

    async def _ask_a_modern_client(self, request: _ModernRequest[Any], params: Message) -> Message:
        if self._waiting_counts[request.identity.selection.caller.tenant] >= _MAX_WAITING_FOR_A_TENANT:
            message = f"The caller has {_MAX_WAITING_FOR_A_TENANT} requests that wait for its answers."
            raise ProtocolError(message, "Answer them.")
        return await request.ask(params)

    async def _follow(self, request: _ModernRequest[T], context: Context) -> T:
        request.context = context
        try:
            await request.changed.wait_until(lambda: request.task.done() or request.questions)
        except asyncio.CancelledError:
            # The client has hung up, which is how it cancels.
            request.task.cancel()
            raise
        finally:
            request.context = None
        if request.task.done():
            return request.task.result()

        state = _STATE_PREFIX + secrets.token_urlsafe()
        self._waiting[state] = request
        self._waiting_counts[request.identity.selection.caller.tenant] += 1
        request.expiry = asyncio.get_running_loop().call_later(ANSWER_WAIT_SEC, self._abandon, state)
        request.holding = Holding(lambda _: self._abandon(state), request.identity.selection.caller.tenant)
        request.holding.set(request.size)
        raise InputRequiredError(_input_required({key: each.params for key, each in request.questions.items()}, state))

    def _resume(self, state: str, identity: _RequestIdentity) -> _ModernRequest[Any]:
        request = self._waiting.get(state)
        if request is None or request.identity != identity:
            raise InvalidRequestError(
                "No request waits for these answers. They have come too late, or it has had them already.",
                f"Answer within {ANSWER_WAIT_SEC} s. To begin again, leave out `requestState`.",
            )
        self._forget(state)
        return request

    def _abandon(self, state: str) -> None:
        if state in self._waiting:
            self._waiting[state].task.cancel()
            self._forget(state)

    def _forget(self, state: str) -> None:
        request = self._waiting.pop(state)
        if request.expiry:
            request.expiry.cancel()
        if request.holding:
            request.holding.close()
            request.holding = None
        tenant = request.identity.selection.caller.tenant
        self._waiting_counts[tenant] -= 1
        if not self._waiting_counts[tenant]:
            del self._waiting_counts[tenant]


async def _ask_a_legacy_client(context: Context, params: Message) -> Message:
    try:
        question = types.ElicitRequest.model_validate({"method": ELICIT, "params": params}, by_name=False)
    except ValueError:
        raise _invalid_question_error() from None

    on_its_stream = ServerMessageMetadata(related_request_id=context.request_id)
    try:
        answer = await context.session.send_request(question, types.ElicitResult, metadata=on_its_stream)
    except (MCPError, ValueError) as error:
        reason = str(error)[:_MAX_QUOTED_CHARS]
        raise ProtocolError(f"The client did not answer the server's question: {reason}", "Call it again.") from None
    return answer.model_dump(by_alias=True, mode="json", exclude_none=True)


def _input_required(questions: dict[str, Message], state: str) -> Message:
    requests = {key: {"method": ELICIT, "params": params} for key, params in questions.items()}
    return {"resultType": "input_required", "inputRequests": requests, "requestState": state}


def _invalid_question_error() -> ProtocolError:
    return ProtocolError("The server's question is not a valid elicitation.", "Look at its log.")
