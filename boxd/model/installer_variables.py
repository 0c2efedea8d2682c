"""The variables that steer an installer, and how those of whoever runs `boxd run` reach the daemon.

`boxd run` uses this, so it must not import pydantic.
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
_SUPPLEMENTS = ("UV_FIND_LINKS", "PIP_FIND_LINKS", "PIP_EXTRA_INDEX_URL")
NAMES_A_FILE = ("UV_CONFIG_FILE", "PIP_CONFIG_FILE", "NETRC", "NPM_CONFIG_USERCONFIG", "NPM_CONFIG_GLOBALCONFIG")
NAMES_FILES = ("UV_CONSTRAINT", "PIP_CONSTRAINT")


@dataclass(frozen=True)
class CallersEnv:
    """The installers' variables of whoever ran `boxd run`. The server does not get them."""

    variables: Mapping[str, str] = field(default_factory=dict, repr=False)
    # Any other caller's count as the server's own, so they open none of the files and logins of the daemon's user.
    is_the_daemons_user: bool = False

    def without_paths(self) -> dict[str, str]:
        """Another user's daemon has no business in the caller's files, and may be on another machine."""
        kept = {}
        for name, value in self.variables.items():
            is_a_directory = name in _SUPPLEMENTS and not re.search("https?://", value)
            if not is_a_directory and name.upper() not in (*NAMES_A_FILE, *NAMES_FILES):
                kept[name] = value
        return kept


def for_python(env: Mapping[str, str]) -> dict[str, str]:
    picked = {name: value for name, value in env.items() if value and _PYTHON_SETTING.fullmatch(name)}
    # Without an index beside it, a NETRC is meant for the server itself.
    if env.get("NETRC") and any("INDEX" in name or "CONFIG" in name for name in picked):
        picked["NETRC"] = env["NETRC"]
    return picked


def for_npm(env: Mapping[str, str]) -> dict[str, str]:
    picked = {name: value for name, value in env.items() if value and _NPM_SETTING.fullmatch(name)}
    for name, value in env.items():
        if value and name.upper() in _OTHER_REGISTRIES and "npm_config_registry" not in map(str.lower, picked):
            picked["npm_config_registry"] = value
    return picked


def as_headers(env: Mapping[str, str]) -> dict[str, str]:
    """They travel beside the spec and not in it, since a spec may come from a stranger's file."""
    variables = for_python(env) | for_npm(env)
    for name, value in list(variables.items()):
        if _says_nothing_new(name, value):
            del variables[name]
        elif name.upper() in NAMES_A_FILE:
            variables[name] = _in_full(value)
        elif name in NAMES_FILES:
            variables[name] = " ".join(map(_in_full, value.split()))
    return {"Boxd-Installer-Env": urlencode(variables, errors="replace")}


def _says_nothing_new(name: str, value: str) -> bool:
    """npx sets these two for all that it starts, and a difference in the variables would mean another install."""
    if name == "npm_config_userconfig":
        return value == os.path.expanduser("~/.npmrc")
    return name == "npm_config_globalconfig" and not os.path.exists(value)


def _in_full(path: str) -> str:
    """The daemon has another working directory."""
    return os.path.abspath(path) if os.path.exists(path) else path


def from_header(text: str) -> dict[str, str]:
    return {name: value for name, value in parse_qsl(text) if "\0" not in value}
