"""Reads the settings of uv and of pip: indexes, logins and restrictions. What is set for either holds for both."""

import configparser
import netrc
import os
import re
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import tomlkit

from boxd.errors import BoxdError
from boxd.provision.install.manifests import field as table
from boxd.provision.install.manifests import strings, tables
from boxd.provision.install.sources import SettingsSource, SettingsSources, is_true

_UV_PASSED = re.compile(r"UV_(INDEX_[A-Z0-9_]+_(USERNAME|PASSWORD)|INDEX_STRATEGY|HTTP_TIMEOUT|MALWARE_CHECK)")
ALL = ":all:"
_A_UV_VARIABLE = "a UV_ variable"


@dataclass(frozen=True)
class Index:
    """A place that packages come from."""

    url: str = field(repr=False)
    name: str | None
    # The variable or the file that names it.
    origin: str
    source: SettingsSource
    # Whether it is written as for pip. pip prefers no index to another, while uv takes the first that has a package.
    is_pips: bool
    # Those of its keys in a uv.toml that no variable can express.
    options: Mapping[str, object] = field(default_factory=dict)
    # For an extra index. uv puts a project's indexes after those in variables, and before those in the user's files.
    ranks_below_the_project: bool = False

    @property
    def for_uv(self) -> str:
        return f"{self.name}={self.url}" if self.name else self.url

    @property
    def must_win(self) -> bool:
        """Whether, as an extra index, its packages must come before the default index's."""
        return self.source.is_a_servers or not self.is_pips

    @property
    def is_remote(self) -> bool:
        return self.url.lower().startswith(("http://", "https://"))


@dataclass
class Choices:
    """What one variable set or one file says. None is a setting that it leaves to the next."""

    default: Index | None = None
    extras: list[Index] = field(default_factory=list)
    links: list[Index] = field(default_factory=list)
    insecure_hosts: list[str] = field(default_factory=list)
    no_index: bool | None = None
    require_hashes: bool | None = None
    # "false" turns it off.
    cutoff: str | None = None
    # Entries like NAME=DATE.
    package_cutoffs: list[str] | None = None
    # Names of packages, or ALL.
    only_binary: list[str] | None = None
    no_binary: list[str] | None = None
    # The text of constraints files.
    constraints: list[str] = field(default_factory=list)
    # Why the settings cannot be followed.
    problem: BoxdError | None = None


@dataclass
class PythonSettings:
    """The settings of one Python install, from all sources."""

    default: Index | None
    extras: list[Index]
    links: list[Index]
    insecure_hosts: list[str]
    no_index: bool
    require_hashes: bool
    cutoffs: list[str]
    package_cutoffs: list[str]
    only_binary: list[str]
    no_binary: list[str]
    constraints: list[str]
    # uv's own variables, with the logins of named indexes.
    variables: dict[str, str] = field(repr=False)
    netrc: str = field(default="", repr=False)
    secrets: set[str] = field(default_factory=set, repr=False)
    # For the install's log.
    notes: list[str] = field(default_factory=list)
    problems: list[BoxdError] = field(default_factory=list)

    @property
    def indexes(self) -> list[Index]:
        return [*filter(None, [self.default]), *self.extras, *self.links]

    def index_variables(self) -> dict[str, str]:
        env = {}
        if self.default and not self.default.options:
            env["UV_DEFAULT_INDEX"] = self.default.for_uv
        if self.default:
            env["PIP_INDEX_URL"] = self.default.url
        env["UV_INDEX"] = " ".join(index.for_uv for index in self.extras if not index.options)
        env["PIP_EXTRA_INDEX_URL"] = " ".join(index.url for index in self.extras)
        env["UV_FIND_LINKS"] = ",".join(index.url for index in self.links)
        env["PIP_FIND_LINKS"] = " ".join(index.url for index in self.links)
        env["UV_INSECURE_HOST"] = env["PIP_TRUSTED_HOST"] = " ".join(self.insecure_hosts)
        return {name: value for name, value in env.items() if value}

    def variables_beside_the_files(self) -> dict[str, str]:
        """For an installer that gets `files` too."""
        env = self.index_variables()
        env["UV_INDEX"] = " ".join(index.for_uv for index in self.extras if not self._is_given_in_a_file(index))
        return {name: value for name, value in env.items() if value}

    def files(self) -> dict[str, str]:
        """For the installer's HOME."""
        files = {".netrc": self.netrc} if self.netrc else {}
        tables = []
        for index in self.indexes:
            if self._is_given_in_a_file(index):
                named = {"name": index.name} if index.name else {}
                tables.append({**named, "url": index.url, "default": index is self.default, **index.options})
        if tables:
            files[".config/uv/uv.toml"] = tomlkit.dumps({"index": tables})
        return files

    def _is_given_in_a_file(self, index: Index) -> bool:
        return bool(index.options) or (index.ranks_below_the_project and index in self.extras)


def python_settings(sources: SettingsSources) -> PythonSettings:
    host = _choices(sources.host, _uv_files(sources), _pip_files(sources))
    operator = _choices(sources.operator, [], [])
    server = _choices(sources.server, [], [])
    # The operator can replace or lift a setting of the host's. A server adds to what results, and lifts nothing.
    usual = _merged([operator, host])
    usual.extras = operator.extras or host.extras
    usual_cutoffs = _cutoffs(usual)
    settings = PythonSettings(
        default=server.default or usual.default,
        extras=[*server.extras, *usual.extras],
        links=[*server.links, *usual.links],
        insecure_hosts=list(dict.fromkeys([*server.insecure_hosts, *usual.insecure_hosts])),
        no_index=bool(server.no_index or usual.no_index),
        require_hashes=bool(server.require_hashes or usual.require_hashes),
        cutoffs=[*_cutoffs(server), *usual_cutoffs],
        package_cutoffs=usual.package_cutoffs or ([] if usual_cutoffs else server.package_cutoffs or []),
        only_binary=[*(server.only_binary or ()), *(usual.only_binary or ())],
        # To forbid a package's wheels would be a way around a ban on building it.
        no_binary=[*(usual.no_binary or ()), *(() if usual.only_binary else server.no_binary or ())],
        constraints=[*server.constraints, *usual.constraints],
        variables={},
        problems=[problem for problem in (server.problem, usual.problem) if problem],
    )
    _set_local_indexes_apart(settings, sources)
    _add_logins(settings, sources)
    return settings


def pip_config(source: SettingsSource, paths: Sequence[str | Path]) -> dict[str, str]:
    """The settings in pip's files. A later file wins, and [install] wins over [global] of any file."""
    parser = configparser.RawConfigParser(strict=False)
    for path in (*paths, source.env.get("PIP_CONFIG_FILE")):
        try:
            parser.read_string(source.read(path) or "")
        except configparser.Error as error:
            raise source.unreadable(path, error) from None
    sections = filter(parser.has_section, ("global", "install"))
    return {key.replace("_", "-").lstrip("-"): value for section in sections for key, value in parser.items(section)}


def hosts_pip_config(sources: SettingsSources) -> dict[str, str]:
    return pip_config(sources.host, _pip_files(sources)) | _with_prefix(sources.host.env, "PIP_")


def _system_directories(sources: SettingsSources) -> list[Path]:
    return [Path(directory) for directory in sources.host.env.get("XDG_CONFIG_DIRS", "/etc/xdg").split(":")]


def _pip_files(sources: SettingsSources) -> list[Path]:
    system = [directory / "pip/pip.conf" for directory in _system_directories(sources)]
    return [*system, Path("/etc/pip.conf"), sources.home / ".pip/pip.conf", sources.config_home / "pip/pip.conf"]


def _uv_files(sources: SettingsSources) -> list[Path]:
    """The one that wins comes first."""
    directories = [sources.config_home, *_system_directories(sources), Path("/etc")]
    return [directory / "uv/uv.toml" for directory in directories]


def _with_prefix(env: Mapping[str, str], prefix: str) -> dict[str, str]:
    """The variables of one installer, under the names that its files use."""
    return {
        name.removeprefix(prefix).lower().replace("_", "-"): value
        for name, value in env.items()
        if name.startswith(prefix)
    }


def _choices(source: SettingsSource, uv_files: Sequence[str | Path], pip_files: Sequence[Path]) -> Choices:
    pip_variables = _with_prefix(source.env, "PIP_")
    found = [
        _from_uv(_uv_variables(source.env), _A_UV_VARIABLE, source),
        _from_pip(pip_variables, "a PIP_ variable", source),
    ]
    named = source.env.get("UV_CONFIG_FILE")
    if named and source.read(named) is None:
        message = f"UV_CONFIG_FILE: {named} cannot be read, so the index to use is unknown."
        found.append(Choices(problem=source.error(message, "Give the full path of a uv.toml.")))
    for path in [named] if named else uv_files:
        try:
            settings = tomllib.loads(source.read(path) or "")
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            raise source.unreadable(path, error) from None
        found.append(_from_uv(table(settings, "pip"), str(path), source))
        found.append(_from_uv(settings, str(path), source))
    # pip's variable replaces the list in its file, where uv's adds to it.
    in_files = {key: value for key, value in pip_config(source, pip_files).items() if key not in pip_variables}
    found.append(_from_pip(in_files, "pip.conf", source))
    choices = _merged(found)
    if not source.is_a_servers:
        choices.extras = [
            replace(index, ranks_below_the_project=index.origin != _A_UV_VARIABLE) for index in choices.extras
        ]
    return choices


def _merged(ranked: Sequence[Choices]) -> Choices:
    """The first that has a setting wins, but for the lists of indexes, packages and constraints, which are joined."""

    def first(name: str) -> Any:
        values = (getattr(choices, name) for choices in ranked)
        return next((value for value in values if value is not None), None)

    return Choices(
        default=first("default"),
        extras=[index for choices in ranked for index in choices.extras],
        links=[index for choices in ranked for index in choices.links],
        insecure_hosts=[host for choices in ranked for host in choices.insecure_hosts],
        no_index=first("no_index"),
        require_hashes=first("require_hashes"),
        cutoff=first("cutoff"),
        package_cutoffs=first("package_cutoffs"),
        only_binary=_joined([choices.only_binary for choices in ranked]),
        no_binary=_joined([choices.no_binary for choices in ranked]),
        constraints=[text for choices in ranked for text in choices.constraints],
        problem=first("problem"),
    )


def _joined(ranked: Sequence[list[str] | None]) -> list[str] | None:
    """An empty list is a restriction that was switched off, so it lifts those that rank below it."""
    stated = [packages for packages in ranked if packages is not None]
    if not stated:
        return None
    return [name for packages in takewhile(bool, stated) for name in packages]


def _uv_variables(env: Mapping[str, str]) -> dict[str, Any]:
    """uv's variables, in the shape of a uv.toml."""
    given = _with_prefix(env, "UV_")
    settings: dict[str, Any] = dict(given)
    settings["index"] = [index_table(word) for word in given.get("index", "").split()]
    if "default-index" in given:
        settings["index"].append(index_table(given["default-index"].strip()) | {"default": True})
    for key in given.keys() & {"extra-index-url", "no-build-package", "no-binary-package"}:
        settings[key] = given[key].split()
    settings["find-links"] = given.get("find-links", "").replace(",", " ").split()
    settings["allow-insecure-host"] = given.get("insecure-host", "").split()
    return settings


def index_table(entry: str) -> dict[str, Any]:
    """An address, or NAME=ADDRESS, in the shape that a uv.toml gives it."""
    named = re.fullmatch(r"([\w.-]+)=(.+)", entry)
    return {"name": named[1], "url": named[2]} if named else {"url": entry}


def _from_uv(settings: Mapping[str, Any], origin: str, source: SettingsSource) -> Choices:
    def plain(key: str) -> list[Index]:
        return [Index(url, None, origin, source, is_pips=False) for url in strings(settings.get(key))]

    choices = Choices(
        links=plain("find-links"),
        insecure_hosts=strings(settings.get("allow-insecure-host")),
        no_index=_switch(settings, "no-index"),
        require_hashes=_switch(settings, "require-hashes"),
        only_binary=_uv_packages(settings, "no-build", ("no-build-package", "only-binary")),
        no_binary=_uv_packages(settings, "no-binary", ("no-binary-package", "no-binary")),
    )
    defaults = []
    for entry in tables(settings.get("index")):
        options: dict[str, object] = {key: entry[key] for key in ("format", "exclude-newer") if key in entry}
        if source.is_a_servers:  # That could lift the user's cutoff.
            options.pop("exclude-newer", None)
        index = Index(str(entry.get("url")), entry.get("name"), origin, source, is_pips=False, options=options)
        if entry.get("default"):
            defaults.append(index)
        elif not entry.get("explicit"):
            choices.extras.append(index)
    choices.default = next(iter(defaults + plain("index-url")), None)
    choices.extras += plain("extra-index-url")
    if "exclude-newer" in settings:
        choices.cutoff = _as_text(settings["exclude-newer"])
    by_package = settings.get("exclude-newer-package")
    if isinstance(by_package, dict):
        choices.package_cutoffs = [f"{name}={_as_text(cutoff)}" for name, cutoff in by_package.items()]
    _read_constraints(choices, settings, origin, source)
    return choices


def _from_pip(settings: Mapping[str, str], origin: str, source: SettingsSource) -> Choices:
    def indexes(key: str) -> list[Index]:
        return [Index(url, None, origin, source, is_pips=True) for url in settings.get(key, "").split()]

    choices = Choices(
        default=next(iter(indexes("index-url")), None),
        extras=indexes("extra-index-url"),
        links=indexes("find-links"),
        insecure_hosts=settings.get("trusted-host", "").split(),
        no_index=_switch(settings, "no-index"),
        require_hashes=_switch(settings, "require-hashes"),
        cutoff=settings.get("uploaded-prior-to") or None,
        only_binary=_pip_packages(settings.get("only-binary")),
        no_binary=_pip_packages(settings.get("no-binary")),
    )
    _read_constraints(choices, settings, origin, source)
    return choices


def _read_constraints(choices: Choices, settings: Mapping[str, Any], origin: str, source: SettingsSource) -> None:
    for path in " ".join(strings(settings.get("constraint"))).split():
        text = f"-c {path}" if "://" in path else source.read(path)
        if text is None:
            message = f"The constraints file {path}, which {origin} names, cannot be read."
            choices.problem = source.error(message, "Give its full path, or remove the setting.")
        else:
            choices.constraints.append(text)


def _as_text(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def _switch(settings: Mapping[str, Any], key: str) -> bool | None:
    return is_true(settings[key]) if key in settings else None


def _uv_packages(settings: Mapping[str, Any], for_all: str, lists: Sequence[str]) -> list[str] | None:
    if not settings.keys() & {for_all, *lists}:
        return None
    if is_true(settings.get(for_all)):
        return [ALL]
    names = [name for key in lists if isinstance(settings.get(key), list) for name in strings(settings[key])]
    return _pip_packages(",".join(names)) or []


def _pip_packages(listed: str | None) -> list[str] | None:
    if not listed:
        return None
    return listed.rpartition(":none:")[2].replace(",", " ").split()


def _cutoffs(choices: Choices) -> list[str]:
    return [] if choices.cutoff in (None, "false") else [str(choices.cutoff)]


def _set_local_indexes_apart(settings: PythonSettings, sources: SettingsSources) -> None:
    """The host's disk is not in the sandbox, and an installer skips an index that is missing.

    That is harmless only for the host's own supplements, which have never kept a name from the public index.
    """
    for index in settings.indexes:
        if index.is_remote:
            continue
        is_a_supplement = index in settings.links or (index.is_pips and index in settings.extras)
        if is_a_supplement and index.source is not sources.server:
            settings.links = [each for each in settings.links if each != index]
            settings.extras = [each for each in settings.extras if each != index]
            note = f"Packages on the host's disk, which {index.origin} names, are not used"
            settings.notes += [] if note in settings.notes else [note]
            continue
        hint = "Serve it over HTTP, as `python3 -m http.server --bind 127.0.0.1` does, and name that address."
        if index.source is sources.host:
            hint += " An index under [install] env in boxd.toml replaces the host's."
        message = (
            f"The index that {index.origin} names is not an http(s) address, so the installer's sandbox cannot reach "
            "it. No other index is tried in its place."
        )
        settings.problems.append(index.source.error(message, hint))


def _add_logins(settings: PythonSettings, sources: SettingsSources) -> None:
    """The host's logins go only to the indexes that it names itself, or a spec could pick any of them to steal."""
    own = [index for index in settings.indexes if index.source is sources.server]
    usual = [index for index in settings.indexes if index.source is not sources.server]
    usual_hosts = {_host_of(index.url) for index in usual}
    renamed = [index.name for index in own if index.name and _host_of(index.url) not in usual_hosts]
    withheld = tuple(map(login_prefix, renamed))
    for name, value in {**sources.host.env, **sources.operator.env}.items():
        if _UV_PASSED.fullmatch(name) and not name.startswith(withheld):
            settings.variables[name] = value
    settings.variables |= {name: value for name, value in sources.server.env.items() if _UV_PASSED.fullmatch(name)}

    hosts_file = sources.operator.env.get("NETRC") or sources.host.env.get("NETRC") or sources.home / ".netrc"
    hosts_logins = _netrc_logins(sources.host.read(hosts_file))
    servers_logins = _netrc_logins(sources.server.read(sources.server.env.get("NETRC")))
    for host in dict.fromkeys(_host_of(index.url) for index in settings.indexes):
        entry = servers_logins.get(host) or (hosts_logins.get(host) if host in usual_hosts else None)
        if entry:
            login, _, password = entry
            settings.netrc += f"machine {host} login {login} password {password}\n"
            settings.secrets.add(password or "")
        elif host in hosts_logins:
            settings.notes.append(
                "The host's .netrc is not used for an index that only the server's env names. "
                "Put the login in the index's address, as ${secret:NAME}"
            )


def login_prefix(index_name: str) -> str:
    """How the names of the variables that hold this index's login start."""
    return f"UV_INDEX_{re.sub(r'[^A-Z0-9]', '_', index_name.upper())}_"


def _host_of(url: str) -> str:
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""


def _netrc_logins(text: str | None) -> Mapping[str, tuple[str, str | None, str | None]]:
    if not text:
        return {}
    # The standard parser reads only files. This one is in memory, so that no password reaches a disk.
    with open(os.memfd_create("netrc"), "w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        try:
            return netrc.netrc(f"/proc/self/fd/{file.fileno()}").hosts
        except netrc.NetrcParseError:
            return {}
