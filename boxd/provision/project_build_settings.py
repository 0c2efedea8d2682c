"""The installers' settings as a build or a setup gets them: with registries and restrictions, and with no login.

Either may run an installer of its own, which must not ask a public registry for a private package.
"""

import json
import posixpath
import re
from typing import Any

import yaml

from boxd.provision.install.addresses import without_credentials
from boxd.provision.install.context import Access
from boxd.provision.install.manifests import get_table
from boxd.provision.install.node import manager_among
from boxd.provision.install.node_berry_settings import berry_settings
from boxd.provision.install.node_managers import BERRY_SETTINGS
from boxd.provision.install.npm_config import expand_variables, parse_npmrc, variables_in
from boxd.provision.install.npm_settings import DEFAULT_REGISTRY, registries_in
from boxd.provision.install.recipe import Recipe
from boxd.provision.install.settings import InstallSettings

# Yarn's settings that may hold a login, or that name a file of variables, which a build does not have.
_NOT_FOR_A_BUILD = re.compile(r"npmAuth\w+|npmRegistries|https?Proxy|networkSettings|injectEnvironmentFiles")


def access_of_build(recipe: Recipe, settings: InstallSettings) -> Access:
    """Return the variables of a build or a setup, and its files of settings."""
    access = settings.for_npm(with_logins=False)
    env = {**access.env, **settings.without_logins()}
    files = dict(access.files)

    # The copy has no .npmrc, since that may hold a login, so its registries go into the user's file.
    for key, url in _registries_of_project(recipe, env).items():
        if key not in settings.npm.server_registry_keys:
            files[".npmrc"] += f"{key}={url}\n"
            if key == DEFAULT_REGISTRY:
                env["npm_config_registry"] = url

    manager = manager_among(recipe.parts)
    if manager and manager.is_berry:
        files[BERRY_SETTINGS] = json.dumps(berry_settings(settings.npm, env, with_logins=False))
    return Access(env, files)


def yarn_settings_of_build(recipe: Recipe) -> dict[str, bytes]:
    """Return the project's .yarnrc.yml without its logins, by its path. Yarn's scripts may need its plugins."""
    files = {}
    for path, content in recipe.files.items():
        if posixpath.basename(path) == BERRY_SETTINGS:
            settings = _without_logins(get_table(yaml.safe_load(content)))
            for scope, entry in get_table(settings, "npmScopes").items():
                settings["npmScopes"][scope] = _without_logins(get_table(entry))
            files[path] = yaml.safe_dump(settings, sort_keys=False).encode()
    return files


def _without_logins(table: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in table.items() if not _NOT_FOR_A_BUILD.fullmatch(str(key))}
    return {key: without_credentials(value) if isinstance(value, str) else value for key, value in kept.items()}


def _registries_of_project(recipe: Recipe, env: dict[str, str]) -> dict[str, str]:
    registries: dict[str, str] = {}
    for path, content in recipe.files.items():
        if posixpath.basename(path) == ".npmrc":
            registries |= registries_in(parse_npmrc(content.decode("utf-8-sig", "replace")))

    # Yarn refuses to run with a reference to a variable that is unset.
    stand_ins = dict.fromkeys(variables_in(" ".join(registries.values())), "unset")
    return {key: without_credentials(url) for key, url in expand_variables(registries, stand_ins | env).items()}
