"""Finds where one daemon keeps its config, its socket and its state."""

import hashlib
import os
from dataclasses import dataclass, field
from pathlib import Path

import platformdirs

from boxd.model.bundle import BUNDLES
from boxd.model.config import Config, read_config

_SYSTEM_SOCKET = Path("/run/boxd/boxd.sock")


def _credentials_directory() -> Path | None:
    directory = os.environ.get("CREDENTIALS_DIRECTORY", "")
    return Path(directory) if os.path.isdir(directory) else None


@dataclass(frozen=True)
class Home:
    """The paths of one daemon's files. This is not the HOME directory that a server gets."""

    config: Path
    socket: Path
    state: Path
    # Whether a missing config file is an error, as it is when someone named the file.
    config_required: bool = False
    # Where systemd has put the unit's credentials.
    credentials: Path | None = field(default_factory=_credentials_directory)

    @classmethod
    def find(cls, config: Path | None = None) -> "Home":
        """Return the paths of the current user's daemon: under $BOXD_HOME if that is set, or else the usual ones."""
        boxd_home = os.environ.get("BOXD_HOME")
        if boxd_home:
            base = Path(boxd_home).absolute()
            config_folder = base
        else:
            base = platformdirs.user_state_path("boxd")
            config_folder = platformdirs.user_config_path("boxd")

        return cls(
            config=config.absolute() if config else config_folder / "boxd.toml",
            socket=base / "boxd.sock",
            state=base.resolve() / "state",
            config_required=config is not None,
        )

    @classmethod
    def system(cls, config: Path | None = None) -> "Home":
        """Return the paths of the daemon that runs as a system service."""
        return cls(
            config=config.absolute() if config else Path("/etc/boxd/boxd.toml"),
            socket=_SYSTEM_SOCKET,
            state=Path("/var/lib/boxd").resolve() / "state",
            config_required=True,
        )

    @property
    def id(self) -> str:
        """A stable id of this daemon. It labels the daemon's containers, so that it never touches another's."""
        return hashlib.sha256(os.fsencode(self.state)).hexdigest()[:16]

    @property
    def variables(self) -> Path:
        """The environment file of a systemd unit."""
        return self.config.with_name("environment")

    @property
    def bundles(self) -> Path:
        """The directory of the stored bundles."""
        return self.state / BUNDLES

    @property
    def own_files(self) -> list[Path]:
        """The daemon's own files and directories, which no server may be given."""
        files = [self.config, self.variables, self.socket, self.state]
        if self.credentials:
            files.append(self.credentials)
        return files

    def serves_one_user(self, config: Config) -> bool:
        """Tell whether the person who uses the daemon is surely the user that it runs as. Nobody browses as root."""
        is_open_to_others = bool(config.socket_group or config.listen) or self.socket == _SYSTEM_SOCKET
        return os.geteuid() != 0 and not is_open_to_others

    def load_config(self) -> Config:
        return read_config(self.config, required=self.config_required)
