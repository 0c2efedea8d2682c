"""The hubs: one for a shared server and an agent, or for any other server one for each token of that agent."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator

from boxd.errors import ShuttingDownError, StoppedError
from boxd.registry.agents import Caller
from boxd.relay.handshake import Known
from boxd.relay.shared_process import SharedClient, SharedKey, SharedProcess
from boxd.supervisor.runtime import Change, Runtime
from boxd.tasks import Tasks


class SharedProcesses:
    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.tasks = Tasks()
        self.known: defaultdict[str, Known] = defaultdict(Known)
        # Each hears of a list that a process says has changed.
        self.watchers: list[Callable[[SharedProcess, str], None]] = []
        self._hubs: dict[SharedKey, SharedProcess] = {}
        runtime.watchers.append(self._follow)

    def key(self, server: str, caller: Caller) -> SharedKey:
        is_shared = self.runtime.servers.get(server).sharing == "shared"
        return SharedKey(server, caller.agent, None if is_shared else caller.token)

    def running(self, key: SharedKey) -> SharedProcess | None:
        return hub if (hub := self._hubs.get(key)) and hub.is_running else None

    def running_for(self, server: str) -> list[SharedProcess]:
        return [hub for key, hub in self._hubs.items() if key.server == server and hub.is_running]

    @contextlib.contextmanager
    def seat(
        self, server: str, caller: Caller, *, holds: bool = True, lists_only: bool = False
    ) -> Iterator[SharedClient]:
        self.runtime.usable(server, caller.agent)
        if (key := self.key(server, caller)) not in self._hubs:
            self._hubs[key] = SharedProcess(key, self)
        seat = self._hubs[key].seat(caller, holds=holds, lists_only=lists_only)
        try:
            yield seat
        finally:
            seat.leave()
            if not holds and not seat.hub.has_seats and not self.runtime.servers.is_saved(server):
                seat.hub.close(StoppedError("Its last client has left.", "Save the server to keep it."))

    def dismiss(self, token: str) -> None:
        """A later token of the same name must not find what this one left in a process."""
        for hub in [hub for key, hub in self._hubs.items() if key.token == token]:
            hub.close(StoppedError("The token was revoked.", "Ask the daemon's operator for another."))

    def forget(self, hub: SharedProcess) -> None:
        del self._hubs[hub.key]

    def tell_changed(self, hub: SharedProcess, kind: str) -> None:
        for watcher in self.watchers:
            watcher(hub, kind)

    async def close(self) -> None:
        for hub in list(self._hubs.values()):
            hub.close(ShuttingDownError())
        await self.tasks.close()

    def _follow(self, change: Change) -> None:
        if change.agent is None:
            self.known.pop(change.server, None)
        for key, hub in list(self._hubs.items()):
            if key.is_for(change.server, change.agent):
                hub.forget_failure()
                if change.redefined:
                    what = f"agent {change.agent}" if change.agent else "server"
                    hub.close(StoppedError(f"The {what} was edited or removed.", "Connect again."))
