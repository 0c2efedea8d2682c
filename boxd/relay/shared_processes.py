"""Finds the shared process that a caller's requests go to, and closes those that must not go on."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator

from boxd.errors import BoxdError, ShuttingDownError, StoppedError
from boxd.model.config import Config
from boxd.model.server import ServerSpec
from boxd.registry.agents import Caller
from boxd.registry.changes import Changes
from boxd.registry.references import Server, ServerReference
from boxd.relay.handshake import ProbeRecord
from boxd.relay.shared_client import SharedClient
from boxd.relay.shared_process import SharedKey, SharedProcess, SharingContext
from boxd.supervisor.supervisor import Supervisor
from boxd.supervisor.warm import WarmPool
from boxd.tasks import Tasks
from boxd.telemetry.history import History


class SharedProcesses:
    """The table of the daemon's shared processes.

    A server whose spec asks for sharing has one `SharedProcess` for each agent. Any other server has one for each of an
    agent's tokens, and only single requests go to that: the catalog's, and those of modern clients over HTTP.
    """

    def __init__(
        self,
        *,
        config: Callable[[], Config],
        supervisor: Supervisor,
        warm: WarmPool,
        changes: Changes,
        history: History,
    ) -> None:
        self._tasks = Tasks()
        self._probe_records: defaultdict[str, ProbeRecord] = defaultdict(ProbeRecord)
        self._processes: dict[SharedKey, SharedProcess] = {}
        self._context = SharingContext(
            config=config,
            supervisor=supervisor,
            warm=warm,
            changes=changes,
            history=history,
            tasks=self._tasks,
            probe_records=self._probe_records,
            on_closed=self._processes.pop,
        )

    def __iter__(self) -> Iterator[SharedProcess]:
        """Go over the shared processes as they are now. The table may change meanwhile."""
        return iter(list(self._processes.values()))

    def running(self, key: SharedKey) -> SharedProcess | None:
        """Return the shared process with that key, if it takes requests now."""
        shared = self._processes.get(key)
        return shared if shared and shared.is_running else None

    def running_for(self, server: str) -> list[SharedProcess]:
        """Return those of a server's shared processes that take requests now."""
        return [shared for key, shared in self._processes.items() if key.server == server and shared.is_running]

    @contextlib.contextmanager
    def join(
        self, reference: ServerReference, server: Server, caller: Caller, *, holds: bool, lists_only: bool
    ) -> Iterator[SharedClient]:
        """Be a client of the caller's shared process during the block. Routes do so through `Connector.share`."""
        key = key_for(server.name, server.spec, caller)
        if key not in self._processes:
            self._processes[key] = SharedProcess(key, reference, server, self._context)
        shared = self._processes[key]

        client = shared.add_client(caller, holds=holds, lists_only=lists_only)
        try:
            yield client
        finally:
            client.leave()
            if not holds and not shared.has_clients and not server.is_saved:
                shared.close(StoppedError("Its last client has left.", "Save the server to keep it."))

    def forget_failures(self, servers: Collection[str]) -> None:
        """Forget the failures of these servers' processes, and which protocol version each server speaks."""
        for server in servers:
            self._probe_records.pop(server, None)
        for shared in self._matching(servers):
            shared.forget_failure()

    def close_for(self, servers: Collection[str], reason: BoxdError) -> None:
        """Stop these servers' shared processes, and dismiss their clients."""
        for shared in self._matching(servers):
            shared.close(reason)

    def close_for_token(self, token: str) -> None:
        """End a token's own processes. A later token of the same name must not find what this one left in them."""
        for key, shared in list(self._processes.items()):
            if key.token == token:
                shared.close(StoppedError("The token was revoked.", "Ask the daemon's operator for another."))

    async def close(self) -> None:
        """Close every shared process, and wait until their tasks are over."""
        for shared in list(self._processes.values()):
            shared.close(ShuttingDownError())
        await self._tasks.close()

    def _matching(self, servers: Collection[str]) -> list[SharedProcess]:
        return [shared for key, shared in self._processes.items() if key.server in servers]


def key_for(name: str, spec: ServerSpec, caller: Caller) -> SharedKey:
    """Return the key of the shared process that a caller's requests to a server go to."""
    token = None if spec.sharing == "shared" else caller.token
    return SharedKey(name, caller.agent, token)
