"""Reads where runtimes are downloaded from. Only the operator and the daemon's user have a say, never a spec."""

import contextlib
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from boxd.commandline.command import Ecosystem
from boxd.model.config import InstallConfig
from boxd.provision.install.sources import read_text

_NODE_VARIABLES = ("NODEJS_ORG_MIRROR", "NVM_NODEJS_ORG_MIRROR", "FNM_NODE_DIST_MIRROR", "N_NODE_MIRROR")
# The values of uv's `python-downloads` that forbid it to download a Python unasked.
_NO_DOWNLOADS = ("never", "manual", "false", "0")


@dataclass(frozen=True)
class Mirrors:
    """The addresses that stand in for the makers'. Each is None if it is not set, and may hold a login."""

    python: str | None = field(repr=False)
    # A list of Python's builds with their checksums, in the form that uv reads.
    python_list: str | None = field(repr=False)
    node: str | None = field(repr=False)
    forbids_python_downloads: bool

    def has_one_for(self, language: Ecosystem) -> bool:
        return bool(self.node if language == "node" else self.python or self.python_list)


def read_mirrors(config: InstallConfig, host_env: Mapping[str, str]) -> Mirrors:
    """Take each setting from boxd.toml, or else from the variables and uv.toml of the daemon's user. This blocks."""
    uv_settings = _read_uv_settings(host_env)

    def first_set(*variables: str, uv_key: str = "") -> str | None:
        values = [env.get(name) for env in (config.env, host_env) for name in variables]
        return next((str(value) for value in (*values, uv_settings.get(uv_key)) if value), None)

    has_own_python_source = bool(config.python_mirror or config.python_downloads)
    downloads = first_set("UV_PYTHON_DOWNLOADS", uv_key="python-downloads") or ""
    usual_list = first_set("UV_PYTHON_DOWNLOADS_JSON_URL", uv_key="python-downloads-json-url")
    return Mirrors(
        python=config.python_mirror or first_set("UV_PYTHON_INSTALL_MIRROR", uv_key="python-install-mirror"),
        python_list=config.python_downloads or usual_list,
        node=config.node_mirror or first_set(*_NODE_VARIABLES),
        forbids_python_downloads=downloads.lower() in _NO_DOWNLOADS and not has_own_python_source,
    )


def _read_uv_settings(host_env: Mapping[str, str]) -> dict[str, object]:
    config_home = host_env.get("XDG_CONFIG_HOME") or f"{host_env.get('HOME') or Path.home()}/.config"
    paths = ["/etc/uv/uv.toml", f"{config_home}/uv/uv.toml"]
    if host_env.get("UV_CONFIG_FILE"):
        paths = [host_env["UV_CONFIG_FILE"]]

    settings: dict[str, object] = {}
    for path in paths:
        # An install reports a file that cannot be parsed.
        with contextlib.suppress(ValueError):
            settings |= tomllib.loads(read_text(path) or "")
    return settings
