"""Where one daemon keeps its files."""

import hashlib
import os
from dataclasses import dataclass, field
from pathlib import Path

import platformdirs

from boxd.model.config import Config, read_config


def _credentials() -> Path | None:
    return Path(named) if os.path.isdir(named := os.environ.get("CREDENTIALS_DIRECTORY", "")) else None


@dataclass(frozen=True)
class Home:
    config: Path
    socket: Path
    state: Path
    config_required: bool = False
    # Where systemd has put the unit's credentials.
    credentials: Path | None = field(default_factory=_credentials)

    @classmethod
    def find(cls, config: Path | None = None) -> "Home":
        if named := os.environ.get("BOXD_HOME"):
            base = config_folder = Path(named).absolute()
        else:
            base, config_folder = platformdirs.user_state_path("boxd"), platformdirs.user_config_path("boxd")
        file = config.absolute() if config else config_folder / "boxd.toml"
        return cls(file, base / "boxd.sock", base.resolve() / "state", config_required=config is not None)

    @classmethod
    def system(cls, config: Path | None = None) -> "Home":
        """That of the system's service."""
        file = config.absolute() if config else Path("/etc/boxd/boxd.toml")
        return cls(file, Path("/run/boxd/boxd.sock"), Path("/var/lib/boxd").resolve() / "state", config_required=True)

    @property
    def id(self) -> str:
        """Labels this daemon's containers, so that it never touches another's."""
        return hashlib.sha256(os.fsencode(self.state)).hexdigest()[:16]

    @property
    def variables(self) -> Path:
        """The environment file of a systemd unit."""
        return self.config.with_name("environment")

    @property
    def own_files(self) -> list[Path]:
        """What no server may be given."""
        return [self.config, self.variables, self.socket, self.state, *filter(None, [self.credentials])]

    def load_config(self) -> Config:
        return read_config(self.config, required=self.config_required)
