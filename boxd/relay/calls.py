"""Follows the tool calls in one process's traffic, for the call history."""

import asyncio
import contextlib
import time
from collections.abc import Iterator

from boxd.errors import BoxdError
from boxd.protocol.messages import Message, RequestId, get_object, has_id
from boxd.supervisor.process import ServerProcess
from boxd.telemetry.history import Call, History
from boxd.telemetry.redactor import Redactor

# The reason that the catalog gives a server for ending a call.
TIMED_OUT = "tool_timeout"


class Attempt:
    """A call on its way to a shared process, which may have to start first.

    Once the call is sent, the relay to that process records it. Until then this does.
    """

    def __init__(self, history: History, server: str | None, agent: str | None, tool: object) -> None:
        self.server = server
        self.tool = tool
        self.began = time.monotonic()
        self.is_sent = False
        self._history = history
        self._agent = agent

    def end(self, outcome: str) -> None:
        """Its arguments are not kept, since only a process knows the secrets to mask in them."""
        if not self.is_sent:
            self.is_sent = True
            call = self._history.begin(self.tool, None, self.began)
            self._history.end(self.server, self._agent, Redactor(), call, outcome, None)

    @contextlib.contextmanager
    def recorded(self) -> Iterator[None]:
        """Records it if the block fails or is cancelled before the call is sent."""
        try:
            yield
        except BoxdError as error:
            self.end(error.code)
            raise
        except asyncio.CancelledError:
            self.end("cancelled")
            raise


class Calls:
    """The calls that one process has been sent and has not answered."""

    def __init__(self, process: ServerProcess) -> None:
        self._history = process.watch.history
        self._server = process.server
        self._progress = process.progress
        self._open: dict[RequestId, Call] = {}
        self._began: dict[RequestId, float] = {}

    def expect(self, number: RequestId, attempt: Attempt) -> None:
        """The request with that id is about to come, and its caller has been waiting since the attempt began."""
        attempt.is_sent = True
        self._began[number] = attempt.began

    def asked(self, request: Message) -> None:
        if request["method"] == "tools/call":
            self._open[request["id"]] = self._begin(request)

    def cancelled(self, params: Message) -> None:
        self.end(params["requestId"], TIMED_OUT if params.get("reason") == TIMED_OUT else "cancelled")

    def refused(self, messages: list[Message]) -> None:
        for message in messages:
            self._record(self._begin(message), "disabled", None)

    def turned_away(self, messages: list[Message], outcome: str) -> None:
        for message in messages:
            if message.get("method") == "tools/call":
                self._record(self._begin(message), outcome, None)

    def answered(self, reply: Message, failure: str | None) -> None:
        """`failure` is the code of the error that the client gets in its place."""
        if call := self._open.pop(reply["id"], None):
            self._record(call, failure or _outcome(reply), None if failure else reply.get("result", reply.get("error")))

    def end(self, number: RequestId, outcome: str) -> None:
        if call := self._open.pop(number, None):
            self._record(call, outcome, None)

    def end_all(self, outcome: str) -> None:
        for number in list(self._open):
            self.end(number, outcome)

    def _begin(self, request: Message) -> Call:
        params = get_object(request, "params")
        began = self._began.pop(request["id"], None) if self._began and has_id(request) else None
        return self._history.begin(params.get("name"), params.get("arguments"), began)

    def _record(self, call: Call, outcome: str, result: object) -> None:
        self._history.end(self._server.label, self._server.agent, self._progress.redactor, call, outcome, result)


def _outcome(reply: Message) -> str:
    result = get_object(reply, "result")
    if "error" in reply or result.get("isError"):
        return "error"
    return "input_required" if result.get("resultType") == "input_required" else "ok"
