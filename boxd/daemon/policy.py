"""The config in force, and reading it again."""

import logging
from dataclasses import replace
from operator import attrgetter

from boxd.api.tls import Certificate
from boxd.model.config import Config
from boxd.model.home import Home

logger = logging.getLogger("boxd")

_FIXED = ("backend", "listen", "socket_group")
_FIXED_LIMITS = ("max_message_mb", "client_timeout_sec")


class Policy:
    def __init__(self, home: Home) -> None:
        self._home = home
        self._config = self._load()
        self.certificate = Certificate(self._config.tls) if self._config.tls else None

    def __call__(self) -> Config:
        return self._config

    def reload(self) -> list[str]:
        """Gives the keys whose change waits for a restart. If it raises, nothing has changed."""
        old, new = self._config, self._load()
        if self.certificate and new.tls:
            self.certificate.renew(new.tls)
        fixed = [*_FIXED, *["tls"] * (bool(old.tls) != bool(new.tls))]
        keys = (*fixed, *(f"limits.{key}" for key in _FIXED_LIMITS))
        waiting = [key for key in keys if attrgetter(key)(old) != attrgetter(key)(new)]
        limits = new.limits.model_copy(update={key: getattr(old.limits, key) for key in _FIXED_LIMITS})
        self._config = new.model_copy(update={key: getattr(old, key) for key in fixed} | {"limits": limits})
        for key in waiting:
            logger.warning("%s changes only when the daemon is restarted", key)
        return waiting

    def _load(self) -> Config:
        """A file that has gone must not leave the defaults in force in its place."""
        if self._home.config.exists():
            self._home = replace(self._home, config_required=True)
        return self._home.load_config()
