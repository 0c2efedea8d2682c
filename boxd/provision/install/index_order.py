"""Puts the Python indexes of one install in order, since uv takes a package from the first index that has its name.

The extra indexes come first, in this order:

1. those of the command;
2. those in the server's `env`;
3. those in the user's variables;
4. those of the project;
5. those in the user's files.

Then comes one default index: the command's, or else the server's, the project's or the user's.

The public functions may run uv to learn the address of the public index, so call them in a thread.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from string import Template

from boxd.errors import InstallFailedError
from boxd.provision.install import default_indexes
from boxd.provision.install.project_indexes import ProjectIndex, comparable_url, is_index_name
from boxd.provision.install.python_config import parse_index_entry
from boxd.provision.install.python_logins import login_prefix
from boxd.provision.install.python_settings import Index, PythonSettings
from boxd.provision.install.sources import SettingsSource

# The options of a command that name an index.
INDEX_OPTIONS = ("--index", "--extra-index-url", "--default-index", "--index-url")

# The command is part of the spec, so its indexes count as the server's. Those in a project's files do not.
_COMMAND_SOURCE = SettingsSource(env={}, files={})
_PROJECT_SOURCE = SettingsSource(env={})


def add_command_and_project_indexes(
    configured: PythonSettings, options: Sequence[str], project: Sequence[ProjectIndex], env: Mapping[str, str]
) -> PythonSettings:
    """Return the configured settings, with the command's indexes and the project's default index added.

    `options` are the command's options for the installer, each like "--index=URL". `env` has the installer's
    variables, which an address in the project may refer to.
    """
    settings = _add_command_indexes(configured, options)
    settings = _add_project_default(settings, project, env)
    return _drop_borrowed_logins(settings, configured, project)


def order_for_uv(settings: PythonSettings, project: Sequence[ProjectIndex], env: Mapping[str, str]) -> PythonSettings:
    """Add the project's extra indexes to the result of `add_command_and_project_indexes`, and put all in order."""
    project_extras = []
    for index in project:
        # uv reads the project's [[index]] tables itself, and puts them before the indexes that are added here.
        if index.is_default or index.is_partial or index.form == "table":
            continue
        project_extras.append(replace(_to_index(index, env), ranks_below_the_project=True))

    above = [index for index in settings.extras if not index.ranks_below_the_project]
    below = [index for index in settings.extras if index.ranks_below_the_project]
    ordered = replace(settings, extras=above + project_extras + below)
    return _move_public_index_last(ordered)


def index_for_locked(
    url: str, name: str | None, settings: PythonSettings, project: Sequence[ProjectIndex], env: Mapping[str, str]
) -> Index | None:
    """Return the index that a lock file names: one of those in use, with its login, or else a new one.

    None stands for the public index, in whose place the user's default one is asked.
    """
    if _is_public(f"{url}/"):
        return None
    in_the_lock = _to_index(ProjectIndex(url, "the lock file", form="source", is_default=False), env)
    for index in (*settings.indexes, *(_to_index(each, env) for each in project)):
        if comparable_url(index.url) == comparable_url(in_the_lock.url):
            return index

    # uv finds a login by an index's name, so a lock file could get one by taking the name of an index in use.
    if not is_index_name(name):
        return in_the_lock
    namesakes = [index for index in settings.indexes if login_prefix(index.name or "") == login_prefix(name)]
    if any(_origin(index.url) != _origin(in_the_lock.url) for index in namesakes):
        return in_the_lock
    return replace(in_the_lock, name=name)


def _move_public_index_last(settings: PythonSettings) -> PythonSettings:
    """Make the public index the default one, if a pip-style setting names it as an extra one.

    pip ranks no index, so people write the public one as an extra beside their own, and mean it as a fallback.
    """
    fallbacks = [index for index in settings.extras if index.is_pip_style and _is_public(index.url)]
    if not fallbacks:
        return settings

    extras = [index for index in settings.extras if index not in fallbacks]
    if settings.default:
        extras.append(replace(settings.default, ranks_below_the_project=True))
    return replace(settings, default=fallbacks[0], extras=extras)


def _add_command_indexes(settings: PythonSettings, options: Sequence[str]) -> PythonSettings:
    """Move the command's indexes into the settings.

    If they stayed options, uv would rank some of them below the user's settings, and let others replace those.
    """
    defaults = _indexes_of_option("--default-index", options) or _indexes_of_option("--index-url", options)
    extras = _indexes_of_option("--index", options) + _indexes_of_option("--extra-index-url", options)

    default = defaults[-1] if defaults else settings.default
    return replace(settings, default=default, extras=extras + settings.extras)


def _indexes_of_option(option: str, options: Sequence[str]) -> list[Index]:
    """Return the indexes that the command names with this option, which may be repeated and may hold several."""
    is_pip_style = option == "--extra-index-url"
    indexes = []
    for word in options:
        name, _, value = word.partition("=")
        if name != option:
            continue
        for written in value.split():
            entry = parse_index_entry(written)
            indexes.append(Index(entry["url"], entry.get("name"), "the command", _COMMAND_SOURCE, is_pip_style))
    return indexes


def _add_project_default(
    settings: PythonSettings, project: Sequence[ProjectIndex], env: Mapping[str, str]
) -> PythonSettings:
    """Let the project's default index replace the user's, which may mirror public packages of the same names."""
    current = settings.default
    if current and current.source.is_from_spec:
        return settings

    for index in project:
        if not index.is_default or index.is_partial:
            continue
        if current and comparable_url(index.url) == comparable_url(current.url):
            continue
        # Tools write the public index into a project unasked, so naming that one does not get around the user's.
        if _is_public(index.url):
            continue
        return replace(settings, default=_to_index(index, env))
    return settings


def _drop_borrowed_logins(
    settings: PythonSettings, configured: PythonSettings, project: Sequence[ProjectIndex]
) -> PythonSettings:
    """Withhold the login of a configured index if an index at another origin has the same name.

    uv finds a login by an index's name, so a project or a command could get one by taking that name.
    """
    origin_by_prefix = {login_prefix(index.name): _origin(index.url) for index in configured.indexes if index.name}

    all_indexes: list[Index | ProjectIndex] = [*settings.indexes, *project]
    borrowed_prefixes = []
    for index in all_indexes:
        prefix = login_prefix(index.name or "")
        if prefix in origin_by_prefix and origin_by_prefix[prefix] != _origin(index.url):
            borrowed_prefixes.append(prefix)

    withheld = tuple(borrowed_prefixes)
    variables = {name: value for name, value in settings.variables.items() if not name.startswith(withheld)}
    return replace(settings, variables=variables)


def check_partial_sources(settings: PythonSettings, project: Sequence[ProjectIndex]) -> None:
    """Refuse a source of Poetry or PDM that serves only some packages, unless its index is in use anyway.

    uv does not read which packages those are, so the source can neither be left out nor be asked for everything.
    """
    in_use = {comparable_url(index.url) for index in settings.indexes}
    in_use |= {comparable_url(index.url) for index in project if not index.is_partial}

    for index in project:
        if index.is_partial and comparable_url(index.url) not in in_use:
            raise InstallFailedError(
                f"{index.path} takes only some packages from the source {index.name}, in a form that uv does not read.",
                "With Poetry, make a poetry.lock and start the server with `poetry run`. Or give the server that "
                "source's address as UV_INDEX, which is then asked first for every package.",
            )


def _to_index(index: ProjectIndex, env: Mapping[str, str]) -> Index:
    """Convert an index from a project's file into one that the settings can hold."""
    url = index.url
    # An installer fills in a ${NAME} in a requirements file, but not one in the variables that boxd gives it.
    if "${" in url:
        url = Template(url).safe_substitute(env)

    options = {"format": "flat"} if index.is_flat else {}
    return Index(url, index.name, index.path, _PROJECT_SOURCE, is_pip_style=index.form != "table", options=options)


def _origin(url: str) -> str:
    """Return the scheme, the host and the port of an address."""
    segments = comparable_url(url).split("/")
    return "/".join(segments[:3])


def _is_public(url: str) -> bool:
    return any(url.startswith(f"{origin}/") for origin in default_indexes.python_index())
