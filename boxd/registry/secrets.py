"""The secrets that a spec can name: the stored ones, and the credentials that systemd gives the daemon."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from boxd.diagnostics import SetSecret
from boxd.errors import ConflictError, InvalidRequestError, SecretUnavailableError
from boxd.model.base import MAX_TEXT_BYTES
from boxd.model.config import Config
from boxd.model.raw import SECRET_NAME, secret_from_file
from boxd.model.server import ServerSpec
from boxd.store import Store


class Secrets:
    def __init__(self, store: Store, credentials: Path | None, config: Callable[[], Config]) -> None:
        self._store = store
        self._directory = credentials
        self._config = config

    def listed(self) -> list[dict[str, Any]]:
        stored = {name: ("stored", at) for name, at in self._store.secret_times().items()}
        given = {name: ("systemd", path.stat().st_mtime) for name, path in self._credentials().items()}
        specs = {server: spec.secret_names() for server, spec in self._store.servers().items()}
        return [
            {
                "name": name,
                "source": source,
                "updated_at": at,
                "servers": [each for each in specs if name in specs[each]],
            }
            for name, (source, at) in sorted((stored | given).items())
        ]

    def missing(self, spec: ServerSpec) -> list[str]:
        return sorted(spec.secret_names() - self._store.secret_times().keys() - self._credentials().keys())

    def values_for(self, spec: ServerSpec) -> dict[str, str]:
        return {name: self._value(name) for name in sorted(spec.secret_names())}

    def put(self, name: str, value: str) -> bool:
        """Tells whether that changed anything."""
        if not re.fullmatch(SECRET_NAME, name):
            raise InvalidRequestError(
                f"name: {name[:80]!r} is not a secret's name.",
                "Use 1 to 64 ASCII letters, digits, '.', '_' or '-', and start with a letter, a digit or '_'.",
            )
        self._refuse_a_credential(name)
        is_changed = self._store.secret(name) != value
        self._store.put_secret(name, value)
        return is_changed

    def remove(self, name: str) -> None:
        if self._store.secret(name) is None:
            self._refuse_a_credential(name)
        self._store.remove_secret(name)

    def _value(self, name: str) -> str:
        if file := self._credentials().get(name):
            try:
                with file.open("rb") as content:
                    return secret_from_file(content.read(MAX_TEXT_BYTES + 8), MAX_TEXT_BYTES)
            except InvalidRequestError as error:
                raise SecretUnavailableError(f"The credential {name}: {error.message}", error.hint) from None
        if (value := self._store.secret(name)) is None:
            raise SecretUnavailableError(f"There is no secret named {name}.", fixes=[SetSecret(name)])
        return value

    def _credentials(self) -> dict[str, Path]:
        """The daemon's own key is often one too, and is no server's."""
        files, tls = self._directory.iterdir() if self._directory else (), self._config().tls
        return {file.name: file for file in files if not (tls and file.resolve() == Path(tls.key_file).resolve())}

    def _refuse_a_credential(self, name: str) -> None:
        if name in self._credentials():
            raise ConflictError(
                f"The secret {name} is a credential of the systemd unit.", "Change it there, and restart the service."
            )
