"""The result of applying the relay's rules to some input."""

from dataclasses import dataclass, field
from typing import NamedTuple

from boxd.errors import BoxdError
from boxd.protocol.messages import Frame, Line


class NotedRefusal(NamedTuple):
    """Something that was refused, for the audit log."""

    code: str
    message: str


@dataclass(slots=True)
class Routed:
    """What has to be sent where. The code that decides this does no I/O, and leaves the sending to its caller."""

    to_client: list[Frame] = field(default_factory=list)
    to_server: list[Line] = field(default_factory=list)
    to_log: list[str] = field(default_factory=list)
    # Also for the server, but urgent: the client's frames that had waited for the server's list of tools, and boxd's
    # own requests for that list.
    released: list[Line] = field(default_factory=list)
    refusals: list[NotedRefusal] = field(default_factory=list)

    def note_refusal(self, error: BoxdError) -> None:
        self.refusals.append(NotedRefusal(error.code, error.message))
