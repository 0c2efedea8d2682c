"""Follows the tool calls in one process's traffic, for the call history."""

from boxd.relay.messages import Message, RequestId, table
from boxd.runtime.history import Call
from boxd.runtime.process import Process

# The reason that the catalog gives a server for ending a call.
TIMED_OUT = "tool_timeout"


class Calls:
    def __init__(self, process: Process) -> None:
        self._history = process.watch.history
        self._journal = process.journal
        self._open: dict[RequestId, Call] = {}

    def asked(self, request: Message) -> None:
        if request["method"] == "tools/call":
            params = table(request, "params")
            self._open[request["id"]] = self._history.begin(params.get("name"), params.get("arguments"))

    def cancelled(self, params: Message) -> None:
        self.end(params["requestId"], TIMED_OUT if params.get("reason") == TIMED_OUT else "cancelled")

    def refused(self, messages: list[Message]) -> None:
        for params in (table(message, "params") for message in messages):
            self._record(self._history.begin(params.get("name"), params.get("arguments")), "disabled", None)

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

    def _record(self, call: Call, outcome: str, result: object) -> None:
        self._history.end(self._journal.server, self._journal.agent, self._journal.clean, call, outcome, result)


def _outcome(reply: Message) -> str:
    result = table(reply, "result")
    if "error" in reply or result.get("isError"):
        return "error"
    return "input_required" if result.get("resultType") == "input_required" else "ok"
