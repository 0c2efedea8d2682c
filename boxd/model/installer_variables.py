"""Picks out the environment variables that steer uv, pip and npm, and carries them from `boxd run` to the daemon.

`boxd run` uses this module, so it must not import pydantic.
"""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from urllib.parse import parse_qsl, urlencode

# Each says where packages come from, or restricts which may be installed.
_PYTHON_SETTING = re.compile(
    r"UV_(DEFAULT_INDEX|INDEX|INDEX_URL|EXTRA_INDEX_URL|FIND_LINKS|INDEX_STRATEGY|INSECURE_HOST|CONFIG_FILE)"
    r"|UV_INDEX_\w+_(USERNAME|PASSWORD)"
    r"|UV_(EXCLUDE_NEWER|NO_(BUILD|BINARY)(_PACKAGE)?|REQUIRE_HASHES|CONSTRAINT)"
    r"|PIP_(INDEX_URL|EXTRA_INDEX_URL|FIND_LINKS|NO_INDEX|TRUSTED_HOST|CONFIG_FILE)"
    r"|PIP_(UPLOADED_PRIOR_TO|ONLY_BINARY|NO_BINARY|REQUIRE_HASHES|CONSTRAINT)"
)
_NPM_SETTING = re.compile(
    r"npm_config_((@[\w.-]+:)?registry|(//\S+:)?_auth(Token)?|userconfig|globalconfig"
    r"|ignore_scripts|before|min_release_age|allow_(git|remote|file|directory)|strict_allow_scripts|engine_strict)",
    re.IGNORECASE,
)
# boxd installs for `pnpm dlx`, `yarn dlx` and `bunx` with npm, so their registry is npm's.
_OTHER_REGISTRIES = ("PNPM_CONFIG_REGISTRY", "YARN_NPM_REGISTRY_SERVER", "YARN_REGISTRY", "BUN_CONFIG_REGISTRY")
# Each of these may add a directory to the indexes.
_MAY_NAME_A_DIRECTORY = ("UV_FIND_LINKS", "PIP_FIND_LINKS", "PIP_EXTRA_INDEX_URL")
# The value of each of these is the path of one file.
NAMES_A_FILE = ("UV_CONFIG_FILE", "PIP_CONFIG_FILE", "NETRC", "NPM_CONFIG_USERCONFIG", "NPM_CONFIG_GLOBALCONFIG")
# The value of each of these is a list of paths, with spaces between them.
NAMES_FILES = ("UV_CONSTRAINT", "PIP_CONSTRAINT")


@dataclass(frozen=True)
class CallersEnv:
    """The installers' variables of whoever ran `boxd run`. The server does not get them."""

    variables: Mapping[str, str] = field(default_factory=dict, repr=False)
    # Whether the caller is the user that the daemon runs as. Any other caller's variables are treated like the server's
    # own, so they give no access to the files and logins of the daemon's user.
    is_the_daemons_user: bool = False

    def without_paths(self) -> dict[str, str]:
        """Return the variables that name no file or directory.

        Another user's daemon must not read the caller's files, and it may be on another machine.
        """
        kept = {}
        for name, value in self.variables.items():
            names_a_directory = name in _MAY_NAME_A_DIRECTORY and not re.search("https?://", value)
            names_files = name.upper() in NAMES_A_FILE + NAMES_FILES
            if not names_a_directory and not names_files:
                kept[name] = value
        return kept


def python_installer_variables(env: Mapping[str, str]) -> dict[str, str]:
    """Return the variables of `env` that steer uv and pip."""
    picked = {name: value for name, value in env.items() if value and _PYTHON_SETTING.fullmatch(name)}
    # Without an index beside it, a NETRC is meant for the server itself.
    if env.get("NETRC") and any("INDEX" in name or "CONFIG" in name for name in picked):
        picked["NETRC"] = env["NETRC"]
    return picked


def npm_installer_variables(env: Mapping[str, str]) -> dict[str, str]:
    """Return the variables of `env` that steer npm. If they name no registry, that of pnpm, Yarn or Bun is used."""
    picked = {name: value for name, value in env.items() if value and _NPM_SETTING.fullmatch(name)}
    has_registry = any(name.lower() == "npm_config_registry" for name in picked)
    other_registries = [value for name, value in env.items() if value and name.upper() in _OTHER_REGISTRIES]
    if other_registries and not has_registry:
        picked["npm_config_registry"] = other_registries[0]
    return picked


def as_headers(env: Mapping[str, str]) -> dict[str, str]:
    """Return the HTTP header that carries the installers' variables of `env` to the daemon.

    They travel beside the spec and not in it, since a spec may come from a stranger's file.
    """
    variables = python_installer_variables(env) | npm_installer_variables(env)
    for name, value in list(variables.items()):
        if _is_npx_default(name, value):
            del variables[name]
        elif name.upper() in NAMES_A_FILE:
            variables[name] = _absolute_if_exists(value)
        elif name in NAMES_FILES:
            variables[name] = " ".join(map(_absolute_if_exists, value.split()))
    return {"Boxd-Installer-Env": urlencode(variables, errors="replace")}


def _is_npx_default(name: str, value: str) -> bool:
    """Tell whether this is a default that npx sets for everything that it starts.

    Such a variable is left out, since any difference in the variables would cause another install.
    """
    if name == "npm_config_userconfig":
        return value == os.path.expanduser("~/.npmrc")
    return name == "npm_config_globalconfig" and not os.path.exists(value)


def _absolute_if_exists(path: str) -> str:
    """Make a path absolute, since the daemon has another working directory."""
    return os.path.abspath(path) if os.path.exists(path) else path


def from_header(text: str) -> dict[str, str]:
    """Read the variables from the value of the header that `as_headers` makes."""
    return {name: value for name, value in parse_qsl(text) if "\0" not in value}
