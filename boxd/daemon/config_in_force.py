"""Holds the config that is in force, and reads it again on request."""

import logging
from collections.abc import Iterable
from dataclasses import replace

from boxd.api.tls import Certificate
from boxd.model.config import Config
from boxd.model.home import Home

logger = logging.getLogger("boxd")

# The backend and the listeners are made once, so a change of these keys takes effect only at a restart.
_RESTART_KEYS = ("backend", "listen", "socket_group")
_RESTART_LIMITS = ("max_message_mb", "client_timeout_sec")


class ConfigInForce:
    """The daemon's current config. Calling the object returns it, so it serves as a `Callable[[], Config]`."""

    def __init__(self, home: Home) -> None:
        self._home = home
        self._config = self._load()
        # The certificate of the `listen` address, if that uses TLS.
        self.certificate = Certificate(self._config.tls) if self._config.tls else None

    def __call__(self) -> Config:
        return self._config

    def reload(self) -> list[str]:
        """Put the config file in force, and return the keys whose change waits for a restart.

        Those keys keep their old values. If this raises, nothing has changed.
        """
        old = self._config
        new = self._load()
        if self.certificate and new.tls:
            self.certificate.renew(new.tls)

        restart_keys = list(_RESTART_KEYS)
        # A certificate can be renewed while the daemon runs, but TLS cannot be turned on or off.
        if bool(old.tls) != bool(new.tls):
            restart_keys.append("tls")
        kept_values = _values_that_differ(old, new, restart_keys)
        kept_limits = _values_that_differ(old.limits, new.limits, _RESTART_LIMITS)

        limits = new.limits.model_copy(update=kept_limits)
        self._config = new.model_copy(update=kept_values | {"limits": limits})

        waiting_keys = list(kept_values) + [f"limits.{key}" for key in kept_limits]
        for key in waiting_keys:
            logger.warning("%s changes only when the daemon is restarted", key)
        return waiting_keys

    def _load(self) -> Config:
        # If the file disappears later, the defaults must not silently take its place. So once seen, it is required.
        if self._home.config.exists():
            self._home = replace(self._home, config_required=True)
        return self._home.load_config()


def _values_that_differ(old: object, new: object, keys: Iterable[str]) -> dict[str, object]:
    """Return the old value of each of the keys that has another value in `new`."""
    return {key: getattr(old, key) for key in keys if getattr(old, key) != getattr(new, key)}
