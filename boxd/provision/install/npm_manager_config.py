"""Translates the user's own settings of pnpm and Yarn into npm's keys, for a project that one of those installs.

A private registry may be named nowhere else, and a public one must never be asked in its place.
"""

import base64
import re
from pathlib import Path
from typing import Any

import yaml

from boxd.provision.install.manifests import as_strings, get_table
from boxd.provision.install.node_managers import BERRY_SETTINGS, PackageManager
from boxd.provision.install.npm_config import ManagerConfig, NpmConfig, expand_variables, parse_npmrc, variables_in
from boxd.provision.install.sources import SettingsSources, is_true

# A line of Yarn 1's, like `"@acme:registry" "https://example.com/"`. The quotes are optional.
_YARN_LINE = re.compile(r'(?m)^"?(?P<key>(?:@[\w.-]+:)?registry|ignore-scripts)"?:?[ \t]+"?(?P<value>[^"\s]+)')
# Yarn's reference to a variable that has a fallback: ${NAME-text} or ${NAME:-text}.
_WITH_FALLBACK = re.compile(r"\$\{(?P<name>\w+):?-(?P<fallback>[^}]*)\}")
# The names under which pnpm lists the registry that serves no particular scope.
_NO_SCOPE = ("default", "@")


def read_manager_config(sources: SettingsSources, manager: PackageManager | None) -> ManagerConfig:
    """Read the files that a manager keeps in the user's home. None stands for npm, which has none. This blocks."""
    if manager is None:
        return ManagerConfig()
    if manager.name == "pnpm":
        return _read_pnpm(sources)
    if manager.is_berry:
        return _read_berry(sources)
    text = sources.host.read(sources.home / ".yarnrc") or ""
    return ManagerConfig(under_npmrc={line["key"]: line["value"] for line in _YARN_LINE.finditer(text)})


def _read_pnpm(sources: SettingsSources) -> ManagerConfig:
    folder = Path(sources.host.env.get("PNPM_CONFIG_HOME") or sources.config_home / "pnpm")
    settings = _read_yaml(sources, folder / "config.yaml")
    config = {}
    if is_true(settings.get("ignoreScripts")):
        config["ignore-scripts"] = "true"

    for url, scopes in get_table(settings, "_auth").items():
        for scope, login in get_table(scopes).items():
            config[_registry_key(scope)] = str(url)
            config |= _setting(_login_key(url, "_authToken"), get_table(login).get("authToken"))

    config |= _setting("registry", settings.get("registry"))
    # An entry is either a scope with its address, or an address with a table that lists its scopes.
    for key, value in get_table(settings, "registries").items():
        config |= _setting(_registry_key(key), value)
        for scope in as_strings(get_table(value).get("scopes")):
            config[_registry_key(scope)] = str(key)

    config |= parse_npmrc(sources.host.read(folder / "auth.ini"))
    return ManagerConfig(under_npmrc=parse_npmrc(sources.host.read(folder / "rc")), over_npmrc=config)


def _read_berry(sources: SettingsSources) -> ManagerConfig:
    settings = _read_yaml(sources, sources.home / BERRY_SETTINGS)
    default_url = settings.get("npmRegistryServer")
    config = _setting("registry", default_url) | _berry_login(sources, default_url, settings)
    for url, entry in get_table(settings, "npmRegistries").items():
        config |= _berry_login(sources, url, get_table(entry))
    for scope in get_table(settings, "npmScopes"):
        entry = get_table(settings, "npmScopes", scope)
        scopes_url = entry.get("npmRegistryServer", default_url)
        config |= _setting(_registry_key(scope), scopes_url) | _berry_login(sources, scopes_url, entry)

    if "enableScripts" in settings and not is_true(settings["enableScripts"]):
        config["ignore-scripts"] = "true"
    config = {_with_fallbacks(sources, key): _with_fallbacks(sources, value) for key, value in config.items()}
    return ManagerConfig(over_npmrc=config, login_variables=_berry_login_variables(sources, settings))


def _berry_login_variables(sources: SettingsSources, settings: dict[str, Any]) -> frozenset[str]:
    entries = [settings, *get_table(settings, "npmRegistries").values(), *get_table(settings, "npmScopes").values()]
    names = []
    for entry in map(get_table, entries):
        for login in as_strings([entry.get("npmAuthIdent"), entry.get("npmAuthToken")]):
            names += variables_in(_with_fallbacks(sources, login))
    return frozenset(names)


def _berry_login(sources: SettingsSources, url: object, entry: dict[str, Any]) -> NpmConfig:
    if not isinstance(url, str):
        return {}
    url = _with_fallbacks(sources, url)
    ident = _with_fallbacks(sources, str(entry.get("npmAuthIdent") or ""))

    # Yarn takes "user:password" as it is, while npm wants it encoded.
    pair = expand_variables({"ident": ident}, sources.trusted_env)["ident"]
    if ":" in pair and not variables_in(pair):
        ident = base64.b64encode(pair.encode()).decode()
    token = entry.get("npmAuthToken")
    return _setting(_login_key(url, "_auth"), ident) | _setting(_login_key(url, "_authToken"), token)


def _with_fallbacks(sources: SettingsSources, text: str) -> str:
    """Turn each reference that has a fallback into one that npm knows, or into the fallback if it is unset."""

    def replacement(reference: re.Match[str]) -> str:
        name = reference["name"]
        return f"${{{name}}}" if name in sources.trusted_env else reference["fallback"]

    return _WITH_FALLBACK.sub(replacement, text)


def _read_yaml(sources: SettingsSources, path: Path) -> dict[str, Any]:
    try:
        return get_table(yaml.safe_load(sources.host.read(path) or ""))
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise sources.host.parse_error(path, error) from None


def _setting(key: str, value: object) -> NpmConfig:
    return {key: value} if isinstance(value, str) and value else {}


def _registry_key(scope: object) -> str:
    return "registry" if scope in _NO_SCOPE else f"@{str(scope).removeprefix('@')}:registry"


def _login_key(url: object, login_field: str) -> str:
    location = str(url).rpartition("//")[2].rstrip("/")
    return f"//{location}/:{login_field}"
