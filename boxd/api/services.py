"""The daemon's parts, as the routes see them."""

import importlib
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING

from boxd.api.callers import Callers
from boxd.api.sign_ins import SignIns
from boxd.catalog.catalog import Catalog
from boxd.errors import DiskFullError
from boxd.relay.shared_processes import SharedProcesses
from boxd.store import Store
from boxd.supervisor.runtime import Runtime
from boxd.tasks import in_thread

if TYPE_CHECKING:
    from boxd.api.streamable import Streamable


class Services:
    def __init__(
        self,
        runtime: Runtime,
        store: Store,
        config_file: Path,
        reload: Callable[[], Awaitable[list[str]]],
        shut_down: Callable[[], None],
    ) -> None:
        self.runtime = runtime
        self.store = store
        self.config_file = config_file
        self.reload = reload
        self.shut_down = shut_down
        self.hubs = SharedProcesses(runtime)
        self.callers = Callers()
        self.sign_ins = SignIns(self.dismiss)
        # Of the `listen` address, once that is open.
        self.url: str | None = None
        # Each hears the name of a token that is revoked.
        self.revocations: list[Callable[[str], None]] = [self.hubs.dismiss, self.sign_ins.end]
        self.catalog = Catalog(self.hubs, store.catalog)
        self._streamable: Streamable | None = None

    async def streamable(self) -> "Streamable":
        if self._streamable is None:
            module = await in_thread(importlib.import_module, "boxd.api.streamable")
            self._streamable = self._streamable or module.Streamable(self.catalog)
        return self._streamable

    def revoke(self, token: str) -> None:
        try:
            self.store.remove_token(token)
        except DiskFullError as error:
            error.advice = f"The token is refused, but only until the daemon restarts. {error.advice}"
            raise
        finally:
            closed = self.dismiss(token)
        self.runtime.monitor.changed("token_revoked", token=token, connections=closed)

    def dismiss(self, token: str) -> int:
        """End all that a token has open. Tells how many connections that was."""
        closed = self.callers.dismiss(token)
        for dismiss in self.revocations:
            dismiss(token)
        if self._streamable:
            self._streamable.sessions.dismiss(token)
        return closed

    async def close(self) -> None:
        """The processes go first, so that their clients still hear why."""
        await self.runtime.close()
        await self.hubs.close()
        await self.catalog.listings.close()
        if self._streamable:
            await self._streamable.close()
        self.runtime.monitor.history.flush()
