"""The two ends that a route deals with: its client, and that client's connection to a server."""

from typing import Protocol

from boxd.errors import BoxdError
from boxd.protocol.messages import Frame, Text
from boxd.telemetry.progress import Listener

# How long a client whose input has ended still gets the replies that it is owed.
LAST_REPLIES_WAIT_SEC = 300


class Client(Protocol):
    """An MCP client, on whatever transport. A frame is one JSON-RPC message, or one batch."""

    async def receive(self) -> Text | None:
        """Wait for the text of the client's next frame. Gives None once the client has gone."""

    def receive_buffered(self) -> list[Text]:
        """Take the frames that have come after the one just received, without waiting. A transport may give none."""
        return []

    async def send(self, frame: Frame) -> None:
        """Send the client a frame, waiting while it is too far behind. Does nothing once the client has gone."""

    async def send_all(self, frames: list[Frame]) -> None:
        """Send several frames, in one write if the transport can."""
        for frame in frames:
            await self.send(frame)


class Connection(Protocol):
    """One client's way to a server, whether or not others share the process. `Connector.connect` gives one."""

    @property
    def idle_since(self) -> float | None:
        """When the client last sent anything, or None while it is owed a reply."""

    async def wait_until_ready(self) -> None:
        """Wait until the server takes requests, or raise why it never will. Calling this is optional."""

    async def run(self, client: Client, *, lingers: bool = False) -> BoxdError | None:
        """Carry messages until the client leaves, which gives None, or until the connection ends, which gives why.

        With `lingers`, a connection whose start has failed stays for a moment, so that a first request can be told why.
        Call it once.
        """

    def end_input(self) -> None:
        """Say that the client will send nothing more. The connection ends once the client has had its replies."""

    async def signal(self, number: int) -> None:
        """Pass on a signal that the client has got. It never reaches a process that others use too."""

    def follow_output(self, listener: Listener) -> None:
        """Have the process's stderr given to `listener`, if the process is this client's alone."""

    def exit_status(self, ending: BoxdError) -> int | None:
        """The status with which `boxd run` should exit, given what `run` gave. None if the process had none."""
