"""The inline servers that clients can ask for by name, and how long those names last."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Iterator

from boxd.errors import CapacityError
from boxd.model.server import ServerSpec
from boxd.registry.changes import Changes, ServerForgotten
from boxd.registry.references import InlineServer, Server

MAX_UNSAVED = 1000
# How long an unsaved server waits for its first client.
FIRST_CLIENT_WAIT_SEC = 300


class UnsavedServers:
    """The servers that were posted to `/v1/servers`, as `boxd run` does for its command.

    Each has a generated name, which lasts until its last client has left. It may have a label too. The label lasts
    longer, and stands for the last spec that was posted with it.
    """

    def __init__(self, changes: Changes) -> None:
        self._changes = changes
        self._by_name: dict[str, InlineServer] = {}
        # The oldest comes first.
        self._by_label: dict[str, InlineServer] = {}
        self._holds: Counter[str] = Counter()

    def __bool__(self) -> bool:
        """Whether any is waiting for a client, or has one."""
        return bool(self._by_name)

    def add(self, server: InlineServer) -> None:
        if len(self._by_name) >= MAX_UNSAVED:
            raise CapacityError(f"There are {MAX_UNSAVED} unsaved servers.", "Connect to those, or save the server.")
        self._by_name[server.name] = server
        self._expire_later(server.name)

        if server.label != server.name:
            self._by_label.pop(server.label, None)
            self._by_label[server.label] = server
            if len(self._by_label) > MAX_UNSAVED:
                del self._by_label[next(iter(self._by_label))]

    def by_name(self, name: str) -> InlineServer | None:
        return self._by_name.get(name)

    def by_label(self, label: str) -> InlineServer | None:
        return self._by_label.get(label)

    def specs(self) -> list[ServerSpec]:
        return [server.spec for server in (*self._by_name.values(), *self._by_label.values())]

    def remove(self, name_or_label: str) -> None:
        self._by_name.pop(name_or_label, None)
        self._by_label.pop(name_or_label, None)

    @contextlib.contextmanager
    def holding(self, server: Server, *, expects_a_client: bool = False) -> Iterator[None]:
        """Keep an inline server's name and log during the block. They are forgotten when the last such block ends.

        With `expects_a_client` they are kept for a while longer. For any other server this does nothing.
        """
        if not server.is_inline:
            yield
            return
        self._holds[server.name] += 1
        try:
            yield
        finally:
            self._holds[server.name] -= 1
            if not self._holds[server.name]:
                del self._holds[server.name]
                if expects_a_client:
                    self._expire_later(server.name)
                else:
                    self._forget(server.name)

    def _expire_later(self, name: str) -> None:
        asyncio.get_running_loop().call_later(FIRST_CLIENT_WAIT_SEC, self._expire, name)

    def _expire(self, name: str) -> None:
        if name in self._by_name and name not in self._holds:
            self._forget(name)

    def _forget(self, name: str) -> None:
        self._by_name.pop(name, None)
        self._changes.publish(ServerForgotten(name))
