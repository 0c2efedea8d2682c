"""Reads what one source of settings says to npm, in its variables and in its .npmrc files."""

import os
import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from boxd.nvm import nvm_default
from boxd.provision.install.sources import SettingsSource, SettingsSources

# npm's settings, under the keys that an .npmrc gives them. The items of a list are joined by spaces.
NpmConfig = dict[str, str]

_VARIABLE_PREFIX = "npm_config_"
# The keys that keep their underscore when a variable sets them, by their spelling in lower case.
_UNDERSCORE_KEYS = {"_auth": "_auth", "_authtoken": "_authToken"}
# Where Linux distributions put npm's global settings.
_DISTRIBUTION_NPMRC = "/etc/npmrc"

# A line "key = value", or a key alone.
_LINE = re.compile(r"^[ \t]*(?P<key>[^#;=\s]+)[ \t]*(?:=[ \t]*(?P<value>.*?))?[ \t\r]*$", re.MULTILINE)
_QUOTED = re.compile(r"""(?P<quote>["'])(?P<text>.*)(?P=quote)""")
_COMMENT_START = re.compile(r"\s[;#]")
# A reference to a variable: ${NAME}, or ${NAME?} if it may be unset.
_REFERENCE = re.compile(r"\$\{(?P<name>\w+)(?P<optional>\?)?\}")


@dataclass(frozen=True)
class ManagerConfig:
    """What the user has told pnpm or Yarn, in npm's keys, by whether that manager lets the user's .npmrc win."""

    under_npmrc: NpmConfig = field(default_factory=dict, repr=False)
    over_npmrc: NpmConfig = field(default_factory=dict, repr=False)
    # The variables that its logins refer to. Those settings need not show them, since a password is encoded there.
    login_variables: frozenset[str] = frozenset()


def read_host_config(sources: SettingsSources, managers_own: ManagerConfig) -> NpmConfig:
    """Read the host's settings as npm would: the global files, then the user's file, then the variables."""
    host = sources.host
    from_variables = _parse_variables(host.env)
    user_file = from_variables.get("userconfig") or sources.home / ".npmrc"
    from_files = managers_own.under_npmrc | parse_npmrc(host.read(user_file)) | managers_own.over_npmrc
    user_config = from_files | from_variables

    # The user's settings may say where the global file is.
    global_files = _global_files(host, expand_variables(user_config, sources.trusted_env))
    config: NpmConfig = {}
    for path in (_DISTRIBUTION_NPMRC, *global_files):
        config = _override(config, parse_npmrc(host.read(path)))
    return _override(config, user_config)


def read_config(source: SettingsSource) -> NpmConfig:
    """Read the operator's or a server's settings: the files that its variables name, then the variables."""
    from_variables = _parse_variables(source.env)
    config: NpmConfig = {}
    for key in ("globalconfig", "userconfig"):
        text = source.read(from_variables.get(key))
        config = _override(config, parse_npmrc(text))
    return _override(config, from_variables)


def expand_variables(config: NpmConfig, env: Mapping[str, str]) -> NpmConfig:
    """Replace each ${NAME} with its value. If the variable is unset, ${NAME} stays as it is and ${NAME?} is removed."""

    def value_of(reference: re.Match[str]) -> str:
        value = env.get(reference["name"])
        if value:
            return value
        return "" if reference["optional"] else reference.group()

    def expand(text: str) -> str:
        expanded = _REFERENCE.sub(value_of, text)
        # A token that was read from a file often ends in a line break, which would start another setting.
        return "".join(expanded.splitlines())

    return {expand(key): expand(value) for key, value in config.items()}


def variables_in(text: str) -> list[str]:
    """Return the names of the variables that a setting refers to. After `expand_variables`, those are unset."""
    return [reference["name"] for reference in _REFERENCE.finditer(text)]


def _global_files(host: SettingsSource, user_config: NpmConfig) -> list[str]:
    """Return the paths that npm's global file may have. The one that wins comes last."""
    if user_config.get("globalconfig"):
        return [user_config["globalconfig"]]

    prefix = user_config.get("prefix") or host.env.get("PREFIX")
    if prefix:
        return [f"{prefix}/etc/npmrc"]

    # An editor's PATH lacks the Node that nvm gives a shell, so that one counts too.
    paths = []
    for node in (nvm_default(), shutil.which("node", path=host.env.get("PATH"))):
        if node:
            node_prefix = Path(os.path.realpath(node)).parent.parent
            paths.append(f"{node_prefix}/etc/npmrc")
    return paths


def _override(lower: NpmConfig, higher: NpmConfig) -> NpmConfig:
    """Combine two configs. As in npm, a higher `min-release-age` also replaces a lower `before`."""
    kept = dict(lower)
    if "min-release-age" in higher:
        kept.pop("before", None)
    return kept | higher


def parse_npmrc(text: str | None) -> NpmConfig:
    """Return the settings in the text of an .npmrc."""
    config: NpmConfig = {}
    for line in _LINE.finditer(text or ""):
        key = line["key"]
        value = _parse_value(line["value"])
        # A line "key[] = item" adds to a list.
        if key.endswith("[]"):
            key = key.removesuffix("[]")
            value = f"{config.get(key, '')} {value}"
        config[key] = value
    return config


def _parse_value(written: str | None) -> str:
    """Remove the quotes around a value, or the comment after it. A key with no value is switched on."""
    if written is None:
        return "true"
    quoted = _QUOTED.match(written)
    if quoted:
        return quoted["text"]
    return _COMMENT_START.split(written)[0].strip()


def _parse_variables(env: Mapping[str, str]) -> NpmConfig:
    config = {}
    for name, value in env.items():
        if name.lower().startswith(_VARIABLE_PREFIX):
            config[_key_of_variable(name)] = value
    return config


def _key_of_variable(name: str) -> str:
    """Return the key that a variable sets: NPM_CONFIG_IGNORE_SCRIPTS gives ignore-scripts."""
    key = name[len(_VARIABLE_PREFIX) :]
    if key.lower() in _UNDERSCORE_KEYS:
        return _UNDERSCORE_KEYS[key.lower()]
    # The key of a registry's login holds its address, which must stay as it is.
    if key.startswith("//"):
        return key
    return key.lower().replace("_", "-")
