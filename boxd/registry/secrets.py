"""The secrets that a spec can name: the stored ones, and the credentials that systemd gives the daemon."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from boxd.diagnostics import SetSecret
from boxd.errors import ConflictError, InvalidRequestError, NotFoundError, SecretUnavailableError
from boxd.model.base import MAX_TEXT_BYTES
from boxd.model.config import Config
from boxd.model.raw import SECRET_NAME, secret_from_file
from boxd.model.server import ServerSpec
from boxd.registry.changes import Changes, Effects, SecretChanged
from boxd.store import Store
from boxd.tasks import uncancellable
from boxd.telemetry.monitor import Monitor

# A file may have a byte order mark and a line end beside its value. Reading more than both shows one that is too long.
_EXTRA_FILE_BYTES = 8


@dataclass(frozen=True)
class SecretSummary:
    """All that may be shown of a secret."""

    name: str
    source: Literal["stored", "systemd"]
    updated_at: float
    # The saved servers that name it.
    servers: list[str]


class Secrets:
    """The values of `${secret:NAME}`. A credential in the directory `credentials` hides a stored secret of its name."""

    def __init__(
        self, store: Store, credentials: Path | None, config: Callable[[], Config], changes: Changes, monitor: Monitor
    ) -> None:
        self._store = store
        self._directory = credentials
        self._config = config
        self._changes = changes
        self._monitor = monitor
        # The secrets of the trials that are running, which are stored only if those succeed.
        self._lent: list[Mapping[str, str]] = []
        # The servers that name each secret, and the saved servers that this was worked out from.
        self._users = defaultdict[str, list[str]](list)
        self._indexed_servers: Mapping[str, ServerSpec] = {}

    def summaries(self) -> list[SecretSummary]:
        """Every secret, in the order of their names."""
        users = self._servers_by_secret()
        found = {}
        for name, secret in self._store.snapshot.secrets.items():
            found[name] = SecretSummary(name, "stored", secret.updated_at, users[name])
        for name, file in self._credentials().items():
            found[name] = SecretSummary(name, "systemd", file.stat().st_mtime, users[name])
        return [found[name] for name in sorted(found)]

    def missing(self, spec: ServerSpec) -> list[str]:
        """The secrets that a spec names, and that do not exist."""
        not_stored = {name for name in spec.secret_names() if name not in self._store.snapshot.secrets}
        if not not_stored:
            return []
        return sorted(not_stored - self._credentials().keys())

    def values_for(self, spec: ServerSpec) -> dict[str, str]:
        """The value of each secret that a spec names. Raises if one is missing."""
        return {name: self._value(name) for name in sorted(spec.secret_names())}

    def value_of(self, name: str) -> str:
        """The value of a secret that boxd.toml or a user names. Raises if it is missing."""
        return self._value(name)

    def exists(self, name: str) -> bool:
        """Whether there is a secret of that name, even a damaged one."""
        snapshot = self._store.snapshot
        return name in snapshot.secrets or snapshot.is_damaged("secret", name) or name in self._credentials()

    def is_unused(self, name: str) -> bool:
        """Whether a secret is stored, and neither a saved server nor the registry's client names it."""
        is_used = self._servers_by_secret()[name] or name == self._config().registry.token_secret
        return name in self._store.snapshot.secrets and not is_used

    def is_free_for(self, server: str, name: str, value: str) -> bool:
        """Whether a server can have a value under that name, with no secret replaced and no other user affected."""
        if set(self._servers_by_secret()[name]) - {server} or name == self._config().registry.token_secret:
            return False
        stored = self._store.snapshot.secrets.get(name)
        if stored and name not in self._credentials():
            return stored.value == value
        return not self.exists(name)

    @contextlib.contextmanager
    def lending(self, values: Mapping[str, str]) -> Iterator[None]:
        """Let specs name these secrets during the block, though they are not stored."""
        if any(values.keys() & lent.keys() for lent in self._lent):
            raise ConflictError("The same server is being tried already.", "Wait until that has ended.")
        self._lent.append(values)
        try:
            yield
        finally:
            self._lent.remove(values)

    async def put(self, name: str, value: str) -> int:
        """Store a secret. Tells how many processes were stopped, since none may run on with the old value."""
        if not re.fullmatch(SECRET_NAME, name):
            raise InvalidRequestError(
                f"name: {name[:80]!r} is not a secret's name.",
                "Use 1 to 64 ASCII letters, digits, '.', '_' or '-', and start with a letter, a digit or '_'.",
            )
        self._refuse_a_credential(name)
        async with self._changes.edit_lock:
            effects = await self._commit_value(name, value)
        await effects.wait()
        return effects.count

    async def remove(self, name: str) -> None:
        """Remove a stored secret. The processes that have its value are gone on return."""
        async with self._changes.edit_lock:
            snapshot = self._store.snapshot
            if name not in snapshot.secrets and not snapshot.is_damaged("secret", name):
                self._refuse_a_credential(name)
                raise NotFoundError(f"There is no secret named {name!r}.", "`boxd secret ls` lists them.")
            effects = await self._commit_removal(name)
        await effects.wait()

    @uncancellable
    async def _commit_value(self, name: str, value: str) -> Effects:
        previous = self._store.snapshot.secrets.get(name)
        await self._store.put_secret(name, value)
        if previous and previous.value == value:
            return Effects()
        return self._publish("secret_set", name)

    @uncancellable
    async def _commit_removal(self, name: str) -> Effects:
        await self._store.remove_secret(name)
        return self._publish("secret_removed", name)

    def _publish(self, audit_event: str, name: str) -> Effects:
        self._monitor.record_change(audit_event, secret=name)
        return self._changes.publish(SecretChanged(name, frozenset(self._servers_by_secret()[name])))

    def _servers_by_secret(self) -> defaultdict[str, list[str]]:
        servers = self._store.snapshot.servers
        if servers is not self._indexed_servers:
            self._indexed_servers = servers
            self._users = defaultdict(list)
            for server, spec in servers.items():
                for name in spec.secret_names():
                    self._users[name].append(server)
        return self._users

    def _value(self, name: str) -> str:
        file = self._credentials().get(name)
        if file:
            try:
                with file.open("rb") as content:
                    return secret_from_file(content.read(MAX_TEXT_BYTES + _EXTRA_FILE_BYTES), MAX_TEXT_BYTES)
            except InvalidRequestError as error:
                raise SecretUnavailableError(f"The credential {name}: {error.message}", error.hint) from None
        stored = self._store.snapshot.secrets.get(name)
        if stored is None:
            for lent in self._lent:
                if name in lent:
                    return lent[name]
            self._store.snapshot.refuse_damaged("secret", name)
            raise SecretUnavailableError(f"There is no secret named {name}.", fixes=[SetSecret(name)])
        return stored.value

    def _credentials(self) -> dict[str, Path]:
        """The files of systemd's credentials, by name. The daemon's own TLS key is often one, and is no server's."""
        if self._directory is None:
            return {}
        tls = self._config().tls
        own_key = Path(tls.key_file).resolve() if tls else None
        return {file.name: file for file in self._directory.iterdir() if file.resolve() != own_key}

    def _refuse_a_credential(self, name: str) -> None:
        if name in self._credentials():
            raise ConflictError(
                f"The secret {name} is a credential of the systemd unit.", "Change it there, and restart the service."
            )
