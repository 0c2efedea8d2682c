"""Reads what one source of settings says to uv and to pip, in its variables and in its files."""

import configparser
import re
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from boxd.errors import BoxdError
from boxd.provision.install.manifests import as_strings, as_tables, get_table
from boxd.provision.install.python_settings import ALL_PACKAGES, Index
from boxd.provision.install.sources import SettingsSource, SettingsSources, is_true

T = TypeVar("T")

_NAMED_INDEX = re.compile(r"(?P<name>[\w.-]+)=(?P<url>.+)")


@dataclass
class PythonConfig:
    """What one set of variables, one file or one whole source says.

    The fields mean the same as in `PythonSettings`. A field that is None is left to the config that ranks next.
    """

    default: Index | None = None
    extras: list[Index] = field(default_factory=list)
    links: list[Index] = field(default_factory=list)
    insecure_hosts: list[str] = field(default_factory=list)
    no_index: bool | None = None
    require_hashes: bool | None = None
    # The text "false" lifts the cutoff of a config that ranks lower.
    cutoff: str | None = None
    package_cutoffs: list[str] | None = None
    # An empty list lifts the restriction of a config that ranks lower.
    only_binary: list[str] | None = None
    no_binary: list[str] | None = None
    constraints: list[str] = field(default_factory=list)
    problem: BoxdError | None = None


def read_config(source: SettingsSource, uv_files: Sequence[Path] = (), pip_files: Sequence[Path] = ()) -> PythonConfig:
    """Read a source's variables, the files that they name, and the given files.

    The order of precedence is: uv's variables, pip's variables, uv's files, pip's files.
    """
    pip_variables = _variables_as_keys(source.env, "PIP_")
    from_uv_variables = _parse_uv(_uv_variables_as_toml(source.env), "a UV_ variable", source)
    from_pip_variables = _parse_pip(pip_variables, "a PIP_ variable", source)
    from_uv_files = _read_uv_files(source, uv_files)

    # A variable of pip's replaces the list in its file, whereas one of uv's adds to it.
    in_pip_files = _read_pip_files(source, pip_files)
    not_replaced = {key: value for key, value in in_pip_files.items() if key not in pip_variables}
    from_pip_files = _parse_pip(not_replaced, "pip.conf", source)

    lower_configs = [from_pip_variables, *from_uv_files, from_pip_files]
    # Of the user's extra indexes, only those in uv's own variables come before the project's. A server's all do.
    if not source.is_from_spec:
        for config in lower_configs:
            config.extras = [replace(index, ranks_below_the_project=True) for index in config.extras]

    return merge_configs([from_uv_variables, *lower_configs])


def read_host_config(sources: SettingsSources) -> PythonConfig:
    """Read the host's variables, and the files in the places where uv and pip look for them."""
    return read_config(sources.host, _host_uv_files(sources), _host_pip_files(sources))


def read_host_pip_options(sources: SettingsSources) -> dict[str, str]:
    """Return every option that the host sets for pip, under the name that pip.conf gives it."""
    in_files = _read_pip_files(sources.host, _host_pip_files(sources))
    return in_files | _variables_as_keys(sources.host.env, "PIP_")


def merge_configs(configs: Sequence[PythonConfig]) -> PythonConfig:
    """Combine configs, of which the first ranks highest.

    The first that has a setting wins. The lists of indexes, hosts, packages and constraints are joined.
    """
    merged = PythonConfig(
        default=_first_set(config.default for config in configs),
        no_index=_first_set(config.no_index for config in configs),
        require_hashes=_first_set(config.require_hashes for config in configs),
        cutoff=_first_set(config.cutoff for config in configs),
        package_cutoffs=_first_set(config.package_cutoffs for config in configs),
        only_binary=_join_packages(config.only_binary for config in configs),
        no_binary=_join_packages(config.no_binary for config in configs),
        problem=_first_set(config.problem for config in configs),
    )
    for config in configs:
        merged.extras += config.extras
        merged.links += config.links
        merged.insecure_hosts += config.insecure_hosts
        merged.constraints += config.constraints
    return merged


def parse_index_entry(entry: str) -> dict[str, Any]:
    """Turn an address, or NAME=ADDRESS, into the table that a uv.toml would have for it."""
    named = _NAMED_INDEX.fullmatch(entry)
    if named:
        return {"name": named["name"], "url": named["url"]}
    return {"url": entry}


def _first_set(values: Iterable[T | None]) -> T | None:
    for value in values:
        if value is not None:
            return value
    return None


def _join_packages(package_lists: Iterable[list[str] | None]) -> list[str] | None:
    """Join the lists of one restriction, from the highest rank down. Return None if no config has the restriction."""
    stated_lists = [packages for packages in package_lists if packages is not None]
    if not stated_lists:
        return None

    joined = []
    for packages in stated_lists:
        # An empty list is a restriction that was switched off, so it lifts those that rank below it.
        if not packages:
            break
        joined += packages
    return joined


def _variables_as_keys(env: Mapping[str, str], prefix: str) -> dict[str, str]:
    """Return the variables of one installer under the names that its files use: PIP_INDEX_URL becomes index-url."""
    settings = {}
    for name, value in env.items():
        if name.startswith(prefix):
            key = name.removeprefix(prefix).lower().replace("_", "-")
            settings[key] = value
    return settings


def _plain_indexes(urls: Iterable[str], named_by: str, source: SettingsSource, *, is_pip_style: bool) -> list[Index]:
    """Make an index with no name and no options for each address."""
    return [Index(url, name=None, named_by=named_by, source=source, is_pip_style=is_pip_style) for url in urls]


def _parse_switch(settings: Mapping[str, Any], key: str) -> bool | None:
    return is_true(settings[key]) if key in settings else None


def _add_constraints(config: PythonConfig, settings: Mapping[str, Any], named_by: str, source: SettingsSource) -> None:
    """Read the constraints files that the settings name, since the installer's sandbox will not have them."""
    paths = " ".join(as_strings(settings.get("constraint"))).split()
    for path in paths:
        # The installer fetches an address itself.
        text = f"-c {path}" if "://" in path else source.read(path)
        if text is None:
            message = f"The constraints file {path}, which {named_by} names, cannot be read."
            config.problem = source.error(message, "Give its full path, or remove the setting.")
        else:
            config.constraints.append(text)


# uv's settings


def _host_uv_files(sources: SettingsSources) -> list[Path]:
    """Return the places where uv looks for its file. The one that wins comes first."""
    directories = [sources.config_home, *sources.system_config_directories, Path("/etc")]
    return [directory / "uv/uv.toml" for directory in directories]


def _read_uv_files(source: SettingsSource, usual_paths: Sequence[Path]) -> list[PythonConfig]:
    """Read the file that UV_CONFIG_FILE names, or else the usual ones. The config that wins comes first."""
    named_path = source.env.get("UV_CONFIG_FILE")
    if named_path and source.read(named_path) is None:
        message = f"UV_CONFIG_FILE: {named_path} cannot be read, so the index to use is unknown."
        return [PythonConfig(problem=source.error(message, "Give the full path of a uv.toml."))]

    paths: Sequence[str | Path] = [named_path] if named_path else usual_paths
    configs = []
    for path in paths:
        try:
            settings = tomllib.loads(source.read(path) or "")
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            raise source.parse_error(path, error) from None
        configs.append(_parse_uv(get_table(settings, "pip"), str(path), source))
        configs.append(_parse_uv(settings, str(path), source))
    return configs


def _uv_variables_as_toml(env: Mapping[str, str]) -> dict[str, Any]:
    """Return uv's variables in the shape of a uv.toml, so that one parser serves both."""
    variables = _variables_as_keys(env, "UV_")
    settings: dict[str, Any] = dict(variables)

    settings["index"] = [parse_index_entry(entry) for entry in variables.get("index", "").split()]
    if "default-index" in variables:
        default = parse_index_entry(variables["default-index"].strip())
        settings["index"].append(default | {"default": True})

    for key in ("extra-index-url", "no-build-package", "no-binary-package"):
        if key in variables:
            settings[key] = variables[key].split()
    settings["find-links"] = variables.get("find-links", "").replace(",", " ").split()
    settings["allow-insecure-host"] = variables.get("insecure-host", "").split()
    return settings


def _parse_uv(settings: Mapping[str, Any], named_by: str, source: SettingsSource) -> PythonConfig:
    """Parse the top level of a uv.toml, or its [pip] section."""

    def indexes_at(key: str) -> list[Index]:
        return _plain_indexes(as_strings(settings.get(key)), named_by, source, is_pip_style=False)

    defaults = []
    extras = []
    for entry in as_tables(settings.get("index")):
        if entry.get("default"):
            defaults.append(_parse_uv_index(entry, named_by, source))
        elif not entry.get("explicit"):
            extras.append(_parse_uv_index(entry, named_by, source))

    config = PythonConfig(
        default=_first_set(defaults + indexes_at("index-url")),
        extras=extras + indexes_at("extra-index-url"),
        links=indexes_at("find-links"),
        insecure_hosts=as_strings(settings.get("allow-insecure-host")),
        no_index=_parse_switch(settings, "no-index"),
        require_hashes=_parse_switch(settings, "require-hashes"),
        only_binary=_parse_uv_packages(settings, switch_key="no-build", list_keys=("no-build-package", "only-binary")),
        no_binary=_parse_uv_packages(settings, switch_key="no-binary", list_keys=("no-binary-package", "no-binary")),
    )

    if "exclude-newer" in settings:
        config.cutoff = _cutoff_as_text(settings["exclude-newer"])
    cutoff_by_package = settings.get("exclude-newer-package")
    if isinstance(cutoff_by_package, dict):
        config.package_cutoffs = [f"{name}={_cutoff_as_text(cutoff)}" for name, cutoff in cutoff_by_package.items()]

    _add_constraints(config, settings, named_by, source)
    return config


def _parse_uv_index(entry: Mapping[str, Any], named_by: str, source: SettingsSource) -> Index:
    """Parse one [[index]] table."""
    options = {}
    if "format" in entry:
        options["format"] = entry["format"]
    # An index's own cutoff replaces the general one, so with it a server could lift the user's.
    if "exclude-newer" in entry and not source.is_from_spec:
        options["exclude-newer"] = entry["exclude-newer"]

    return Index(str(entry.get("url")), entry.get("name"), named_by, source, is_pip_style=False, options=options)


def _parse_uv_packages(settings: Mapping[str, Any], switch_key: str, list_keys: Sequence[str]) -> list[str] | None:
    """Parse a restriction that uv has both as a switch for all packages and as lists of some."""
    if not any(key in settings for key in (switch_key, *list_keys)):
        return None
    if is_true(settings.get(switch_key)):
        return [ALL_PACKAGES]

    names = []
    for key in list_keys:
        # `no-binary` is a switch at the top level of a uv.toml, and a list under [pip].
        if isinstance(settings.get(key), list):
            names += as_strings(settings[key])
    return _parse_pip_packages(",".join(names)) or []


def _cutoff_as_text(value: object) -> str:
    """Write a cutoff from a TOML file, which may be a text, a date or `false`, as an option takes it."""
    return str(value).lower() if isinstance(value, bool) else str(value)


# pip's settings


def _host_pip_files(sources: SettingsSources) -> list[Path]:
    """Return the places where pip looks for its file. The one that wins comes last."""
    system_files = [directory / "pip/pip.conf" for directory in sources.system_config_directories]
    return [*system_files, Path("/etc/pip.conf"), sources.home / ".pip/pip.conf", sources.config_home / "pip/pip.conf"]


def _read_pip_files(source: SettingsSource, usual_paths: Sequence[Path]) -> dict[str, str]:
    """Read the usual files and then the one that PIP_CONFIG_FILE names.

    A later file wins, and [install] wins over [global] of any file.
    """
    parser = configparser.RawConfigParser(strict=False)
    for path in (*usual_paths, source.env.get("PIP_CONFIG_FILE")):
        try:
            parser.read_string(source.read(path) or "")
        except configparser.Error as error:
            raise source.parse_error(path, error) from None

    settings = {}
    for section in ("global", "install"):
        if not parser.has_section(section):
            continue
        for written_key, value in parser.items(section):
            key = written_key.replace("_", "-").lstrip("-")
            settings[key] = value
    return settings


def _parse_pip(settings: Mapping[str, str], named_by: str, source: SettingsSource) -> PythonConfig:
    """Parse pip's options, which are given under the names that pip.conf uses."""

    def indexes_at(key: str) -> list[Index]:
        return _plain_indexes(settings.get(key, "").split(), named_by, source, is_pip_style=True)

    config = PythonConfig(
        default=_first_set(indexes_at("index-url")),
        extras=indexes_at("extra-index-url"),
        links=indexes_at("find-links"),
        insecure_hosts=settings.get("trusted-host", "").split(),
        no_index=_parse_switch(settings, "no-index"),
        require_hashes=_parse_switch(settings, "require-hashes"),
        cutoff=settings.get("uploaded-prior-to") or None,
        only_binary=_parse_pip_packages(settings.get("only-binary")),
        no_binary=_parse_pip_packages(settings.get("no-binary")),
    )
    _add_constraints(config, settings, named_by, source)
    return config


def _parse_pip_packages(text: str | None) -> list[str] | None:
    """Parse a list like "a,b", in which the word :none: cancels all that comes before it."""
    if not text:
        return None
    after_last_none = text.rpartition(":none:")[2]
    return after_last_none.replace(",", " ").split()
