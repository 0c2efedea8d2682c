"""The three places that an installer's settings come from: the daemon's user, boxd.toml and the server's `env`."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from boxd.errors import BoxdError, InvalidConfigError, InvalidSpecError


@dataclass(frozen=True)
class SettingsSource:
    """Variables, and the files that they may name."""

    env: Mapping[str, str] = field(repr=False)
    # For a server, the files that policy has read for it. A server's variable can name no other file.
    files: Mapping[str, str] | None = field(default=None, repr=False)

    @property
    def is_a_servers(self) -> bool:
        return self.files is not None

    def read(self, path: str | Path | None) -> str | None:
        """None if there is no such file."""
        if not path:
            return None
        if self.files is not None:
            return self.files.get(str(path))
        return read_text(path)

    def error(self, message: str, hint: str) -> BoxdError:
        kind = InvalidSpecError if self.is_a_servers else InvalidConfigError
        return kind(message, hint, phase="install")

    def unreadable(self, path: object, error: Exception) -> BoxdError:
        # The parser's message would quote the line, which may hold a password.
        message = f"{path} cannot be parsed ({type(error).__name__}), so the index to use is unknown."
        return self.error(message, "Correct that file.")


@dataclass(frozen=True)
class SettingsSources:
    """All sources of one installer's settings. The operator's win over the host's, and the server's over both."""

    host: SettingsSource
    operator: SettingsSource
    server: SettingsSource

    @property
    def home(self) -> Path:
        return Path(self.host.env.get("HOME") or Path.home())

    @property
    def config_home(self) -> Path:
        return Path(self.host.env.get("XDG_CONFIG_HOME") or self.home / ".config")


def read_text(path: str | Path) -> str | None:
    try:
        return Path(os.path.expanduser(path)).read_text("utf-8-sig", "replace")
    except OSError:
        return None


def is_true(value: object) -> bool:
    return str(value).lower() in ("1", "true", "t", "yes", "y", "on")
