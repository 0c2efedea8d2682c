"""The one way in which a client is attached to a server."""

import contextlib
from collections.abc import AsyncIterator, Callable, Iterator
from functools import partial

from boxd.errors import StoppedError
from boxd.model.config import Config
from boxd.registry.agents import Caller
from boxd.registry.references import Server, ServerReference
from boxd.registry.servers import Servers
from boxd.registry.unsaved import UnsavedServers
from boxd.relay.connection import Connection
from boxd.relay.exclusive_connection import ExclusiveConnection
from boxd.relay.own_connection import OwnConnection
from boxd.relay.shared_client import SharedClient
from boxd.relay.shared_connection import SharedConnection
from boxd.relay.shared_processes import SharedProcesses
from boxd.supervisor.lease import Lease
from boxd.supervisor.request import StartRequest
from boxd.supervisor.supervisor import Supervisor
from boxd.supervisor.warm import WarmPool
from boxd.telemetry.progress import Listener, ignore_event


class Connector:
    """Attaches clients to servers, for the WebSocket, Streamable HTTP, the catalog and LangBot alike."""

    def __init__(
        self,
        *,
        config: Callable[[], Config],
        servers: Servers,
        unsaved: UnsavedServers,
        supervisor: Supervisor,
        warm: WarmPool,
        shared: SharedProcesses,
    ) -> None:
        self._config = config
        self._servers = servers
        self._unsaved = unsaved
        self._supervisor = supervisor
        self._warm = warm
        self._shared = shared

    def admit(self, reference: ServerReference, caller: Caller) -> Server:
        """The server as the caller would get it now. Raises whatever a connection to it would be refused with."""
        self._supervisor.require_open()
        return self._servers.require_enabled(reference, caller.agent)

    @contextlib.asynccontextmanager
    async def connect(self, name: str, caller: Caller, listener: Listener = ignore_event) -> AsyncIterator[Connection]:
        """A connection for a client that stays, as the server's `sharing` says. `listener` hears how the start goes."""
        if self.admit(name, caller).spec.sharing == "shared":
            with self.share(name, caller, holds=False) as client:
                yield SharedConnection(client, listener)
            return

        lease = await self._warm.acquire(name, caller, listener)
        limits = self._config().limits
        connection: OwnConnection | ExclusiveConnection
        if lease.process.server.is_saved:
            connection = OwnConnection(lease, limits, partial(self._acquire_again, name, caller, listener))
        else:
            connection = ExclusiveConnection(lease, limits)
        with contextlib.closing(connection):
            yield connection

    @contextlib.contextmanager
    def share(
        self, reference: ServerReference, caller: Caller, *, holds: bool = True, lists_only: bool = False
    ) -> Iterator[SharedClient]:
        """Join the process that the caller's single requests go to. It is started when the client first needs it.

        A client that `holds` the process keeps it from being stopped as idle. One that comes for `lists_only` is the
        catalog's: it sees the lists as the server gives them, and the process does not stay for its sake.
        """
        server = self.admit(reference, caller)
        with (
            self._unsaved.holding(server),
            self._shared.join(reference, server, caller, holds=holds, lists_only=lists_only) as client,
        ):
            yield client

    def start_new(self, request: StartRequest, listener: Listener) -> ExclusiveConnection:
        """A connection to a process that is started just as `request` says. Its `run` must be called.

        The process outlasts a drain, and ends only when the daemon itself stops.
        """
        lease = self._supervisor.start(request, listener)
        return ExclusiveConnection(lease, self._config().limits, outlasts_a_drain=True)

    async def _acquire_again(self, name: str, caller: Caller, listener: Listener) -> Lease:
        """Get a client the process that takes the place of one that an edit has outdated."""
        server = self.admit(name, caller)
        if server.spec.sharing == "shared" or not server.is_saved:
            raise StoppedError("The server was edited, and gives a client no process of its own.", "Connect again.")
        return await self._warm.acquire(name, caller, listener)
