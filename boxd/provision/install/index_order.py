"""Puts the Python indexes of one install in order, since uv takes a package from the first that has its name.

The extra indexes come first: the command's, those in the server's `env`, those in the user's variables, the project's,
and those in the user's files. Then comes one default index: the command's, or else the server's, the project's or the
user's. These functions block.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from string import Template

from boxd.errors import InstallFailedError
from boxd.provision.install import default_indexes
from boxd.provision.install.project_indexes import ProjectIndex, place_of
from boxd.provision.install.python_settings import Index, PythonSettings, index_table, login_prefix
from boxd.provision.install.sources import SettingsSource

# The options of a command that name an index.
INDEX_OPTIONS = ("--index", "--extra-index-url", "--default-index", "--index-url")


def with_all_named(
    usual: PythonSettings, options: Sequence[str], project: Sequence[ProjectIndex], env: Mapping[str, str]
) -> PythonSettings:
    """The user's and the server's settings, with the command's indexes and the project's default one."""
    settings = _with_the_commands(usual, options)
    settings = _with_the_projects_default(settings, project, env)
    _check_partial_sources(settings, project)
    return _without_borrowed_logins(settings, usual, project)


def in_order_for_uv(
    settings: PythonSettings, project: Sequence[ProjectIndex], env: Mapping[str, str]
) -> PythonSettings:
    """Add the project's extra indexes, but for its [[index]] tables, which uv reads and puts before those."""
    projects = [
        replace(_as_an_index(index, env), ranks_below_the_project=True)
        for index in project
        if not (index.is_default or index.is_partial or index.form == "table")
    ]
    extras = [index for index in settings.extras if not index.ranks_below_the_project]
    extras += projects
    extras += [index for index in settings.extras if index.ranks_below_the_project]

    # pip ranks no index, so people write the public one as an extra beside their own, and mean it as a fallback.
    fallbacks = [index for index in extras if index.is_pips and _is_public(index.url)]
    if not fallbacks:
        return replace(settings, extras=extras)
    extras = [index for index in extras if index not in fallbacks]
    if settings.default:
        extras.append(replace(settings.default, ranks_below_the_project=True))
    return replace(settings, default=fallbacks[0], extras=extras)


def _with_the_commands(settings: PythonSettings, options: Sequence[str]) -> PythonSettings:
    """Left as options, uv would rank some of these below the user's settings, and let others replace those."""
    named: dict[str, list[Index]] = {option: [] for option in INDEX_OPTIONS}
    for word in options:
        option, _, value = word.partition("=")
        for entry in map(index_table, value.split() if option in named else ()):
            is_pips = option == "--extra-index-url"
            named[option].append(Index(entry["url"], entry.get("name"), "the command", SettingsSource({}, {}), is_pips))
    defaults = named["--default-index"] or named["--index-url"]
    extras = [*named["--index"], *named["--extra-index-url"], *settings.extras]
    return replace(settings, default=defaults[-1] if defaults else settings.default, extras=extras)


def _with_the_projects_default(
    settings: PythonSettings, project: Sequence[ProjectIndex], env: Mapping[str, str]
) -> PythonSettings:
    """It wins over the user's, which may mirror public packages of the same names.

    Tools write the public index into a project unasked, so naming that one does not get around the user's.
    """
    usual = settings.default
    if usual and usual.source.is_a_servers:
        return settings
    for index in project:
        is_the_usual = usual is not None and place_of(index.url) == place_of(usual.url)
        if index.is_default and not index.is_partial and not is_the_usual and not _is_public(index.url):
            return replace(settings, default=_as_an_index(index, env))
    return settings


def _without_borrowed_logins(
    settings: PythonSettings, usual: PythonSettings, project: Sequence[ProjectIndex]
) -> PythonSettings:
    """uv finds a login by an index's name, so a project or a command could get one by taking that name."""
    origin_by_name = {login_prefix(index.name): _origin_of(index.url) for index in usual.indexes if index.name}
    borrowed = []
    named: list[Index | ProjectIndex] = [*settings.indexes, *project]
    for index in named:
        prefix = login_prefix(index.name or "")
        if prefix in origin_by_name and origin_by_name[prefix] != _origin_of(index.url):
            borrowed.append(prefix)
    variables = {name: value for name, value in settings.variables.items() if not name.startswith(tuple(borrowed))}
    return replace(settings, variables=variables)


def _check_partial_sources(settings: PythonSettings, project: Sequence[ProjectIndex]) -> None:
    """Such a source can neither be left out nor be asked for everything, unless it is one that is in use anyway."""
    in_use = {place_of(index.url) for index in settings.indexes}
    in_use |= {place_of(index.url) for index in project if not index.is_partial}
    for index in project:
        if index.is_partial and place_of(index.url) not in in_use:
            raise InstallFailedError(
                f"{index.path} takes only some packages from the source {index.name}, in a form that uv does not read.",
                "Export the project's lock file to requirements.txt. Or give the server that source's address as "
                "UV_INDEX, which is then asked first for every package.",
            )


def _as_an_index(index: ProjectIndex, env: Mapping[str, str]) -> Index:
    # An installer fills in the variables in a requirements file, but not those in its own variables.
    url = Template(index.url).safe_substitute(env) if "${" in index.url else index.url
    options = {"format": "flat"} if index.is_flat else {}
    return Index(url, index.name, index.path, SettingsSource({}), is_pips=index.form != "table", options=options)


def _origin_of(url: str) -> str:
    """Its scheme, host and port."""
    return "/".join(place_of(url).split("/")[:3])


def _is_public(url: str) -> bool:
    return any(url.startswith(f"{origin}/") for origin in default_indexes.python_index())
