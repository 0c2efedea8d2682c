"""The three places that an installer's settings come from: the daemon's user, boxd.toml and the server's `env`."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from boxd.errors import BoxdError, InvalidConfigError, InvalidSpecError


@dataclass(frozen=True)
class SettingsSource:
    """One source of settings: a set of variables, and the files that they may name."""

    env: Mapping[str, str] = field(repr=False)
    # For a server, the text of each file that policy has read for it, by path. A server's variable can name no other
    # file. None for the host and the operator, who may name any file on the disk.
    files: Mapping[str, str] | None = field(default=None, repr=False)

    @property
    def is_from_spec(self) -> bool:
        """Whether the server's spec is the source, which is trusted less than the host and the operator."""
        return self.files is not None

    def read(self, path: str | Path | None) -> str | None:
        """Return the text of a file that this source names, or None if there is no such file."""
        if not path:
            return None
        if self.files is not None:
            return self.files.get(str(path))
        return read_text(path)

    def error(self, message: str, advice: str) -> BoxdError:
        """Make the error for a wrong setting. Its code tells whether the spec or the configuration is at fault."""
        error_class = InvalidSpecError if self.is_from_spec else InvalidConfigError
        return error_class(message, advice, phase="install")

    def parse_error(self, path: str | Path | None, cause: Exception) -> BoxdError:
        """Make the error for a file of settings that cannot be parsed."""
        # The parser's message would quote the line, which may hold a password.
        message = f"{path} cannot be parsed ({type(cause).__name__}), so the index to use is unknown."
        return self.error(message, "Correct that file.")


@dataclass(frozen=True)
class SettingsSources:
    """All sources of one installer's settings. The operator's win over the host's, and the server's over both."""

    # The variables and the files of the daemon's user.
    host: SettingsSource
    # `env` under [install] in boxd.toml.
    operator: SettingsSource
    # The part of the server's `env` that is meant for this installer.
    server: SettingsSource

    @property
    def trusted_env(self) -> dict[str, str]:
        """The variables of the host, with the operator's over them."""
        return {**self.host.env, **self.operator.env}

    @property
    def home(self) -> Path:
        """The home directory of the daemon's user."""
        return Path(self.host.env.get("HOME") or Path.home())

    @property
    def config_home(self) -> Path:
        """The directory of that user's configuration, usually ~/.config."""
        return Path(self.host.env.get("XDG_CONFIG_HOME") or self.home / ".config")

    @property
    def system_config_directories(self) -> list[Path]:
        """The directories of the configuration that all users share, usually /etc/xdg."""
        directories = self.host.env.get("XDG_CONFIG_DIRS", "/etc/xdg")
        return [Path(directory) for directory in directories.split(":")]


def read_text(path: str | Path) -> str | None:
    """Return the text of a file on the host, or None if it cannot be read."""
    try:
        return Path(os.path.expanduser(path)).read_text(encoding="utf-8-sig", errors="replace")
    except OSError:
        return None


def is_true(value: object) -> bool:
    """Tell whether a setting is switched on, in any of the spellings that the installers accept."""
    return str(value).lower() in ("1", "true", "t", "yes", "y", "on")
