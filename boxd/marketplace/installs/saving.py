"""Saves an installed server together with its new secrets, so that either all of it is stored or none."""

import shlex
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from boxd.errors import ConflictError
from boxd.model.server import ServerSpec
from boxd.policy.plan import Plan, RemotePlan
from boxd.registry.changes import Changes, Effects, ServerSaved
from boxd.registry.secrets import Secrets
from boxd.registry.servers import Servers
from boxd.registry.unsaved import UnsavedServers
from boxd.store import Batch, Store
from boxd.store.snapshot import StoredSecret
from boxd.tasks import uncancellable
from boxd.telemetry.monitor import Monitor

_TRY_AGAIN = "Nothing was changed. Try again."


@dataclass(frozen=True, kw_only=True)
class InstallSaver:
    """Writes what an install or an upgrade has made. It never replaces a secret, nor a server that it has not seen."""

    store: Store
    servers: Servers
    unsaved: UnsavedServers
    secrets: Secrets
    changes: Changes
    monitor: Monitor

    def is_taken(self, name: str) -> bool:
        return self.servers.is_saved(name) or self.servers.is_damaged(name) or bool(self.unsaved.by_name(name))

    async def save(
        self,
        name: str,
        spec: ServerSpec,
        new_secrets: Mapping[str, str],
        *,
        previous: ServerSpec | None = None,
        when_stored: Callable[[], None] = lambda: None,
    ) -> Plan | RemotePlan:
        """Save a new server, or one in the place of `previous`. `when_stored` runs before any process can start."""
        async with self.servers.editing:
            if previous is None and self.is_taken(name):
                source = "" if spec.origin and spec.origin.source == "registry" else " --from FILE"
                raise ConflictError(
                    f"There is already a server named {name!r}.",
                    f"Choose another name, or take a newer version with `boxd update {shlex.quote(name)}{source}`.",
                )
            if self.servers.saved_spec(name) != previous:
                raise ConflictError(f"The server {name!r} was edited or removed meanwhile.", _TRY_AGAIN)
            plan = await self.servers.plan(name, spec)

            async with self.changes.edit_lock:
                for secret in new_secrets:
                    if self.secrets.exists(secret):
                        raise ConflictError(f"A secret named {secret} was stored meanwhile.", _TRY_AGAIN)
                effects = await self._commit(ServerSaved(name, previous, spec, plan), new_secrets, when_stored)
        await effects.wait()
        if previous:
            await self.store.catalog.flush_pins()
        return plan

    @uncancellable
    async def _commit(
        self, change: ServerSaved, new_secrets: Mapping[str, str], when_stored: Callable[[], None]
    ) -> Effects:
        stored = {name: StoredSecret(value, time.time()) for name, value in new_secrets.items()}
        await self.store.put_batch(Batch(servers={change.name: change.spec}, new_secrets=stored))
        when_stored()

        for name in new_secrets:
            self.monitor.record_change("secret_set", secret=name)
        self.monitor.record_save(change.name, change.previous, change.spec, change.plan)
        origin = change.spec.origin
        assert origin
        event = "server_upgraded" if change.previous else "server_installed"
        self.monitor.record_change(
            event, server=change.name, source=origin.source, entry=origin.name, version=origin.version
        )
        return self.changes.publish(change)
