"""Reads npm's settings: registries, logins and restrictions."""

import base64
import os
import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote

from boxd.backends.bubblewrap.host import nvm_default
from boxd.provision.install.sources import SettingsSource, SettingsSources, is_true

_LINE = re.compile(r"^[ \t]*([^#;=\s]+)[ \t]*(?:=[ \t]*(.*?))?[ \t\r]*$", re.MULTILINE)
_REFERENCE = re.compile(r"\$\{(\w+)(\?)?\}")
_ADDRESS = re.compile(r"(?P<scheme>\w+:)//(?:(?P<login>[^/]*)@)?(?P<host>[^/]*)(?P<path>.*)")
_LOGIN_KEYS = ("_authToken", "_auth", "_password", "username")
PROXY_KEYS = ("proxy", "https-proxy", "noproxy")
_SWITCHES = ("ignore-scripts", "engine-strict", "strict-allow-scripts")
# Each takes one of _LEVELS, of which the first is the strictest.
_SOURCE_LIMITS = ("allow-git", "allow-remote", "allow-file", "allow-directory")
_LEVELS = ("none", "root", "all")
# The exceptions to a restriction, each a list of packages.
_EXCEPTIONS = ("min-release-age-exclude", "allow-scripts")

Config = dict[str, str]


@dataclass(frozen=True)
class Unset:
    """A variable that a registry's address or login refers to, and that has no value."""

    variable: str
    # Like @acme. None for the default registry.
    scope: str | None
    is_the_servers: bool

    @property
    def message(self) -> str:
        registry = f"the registry of {self.scope}" if self.scope else "the npm registry"
        lacking = "the server's env" if self.is_the_servers else "the daemon's environment"
        return f"An .npmrc needs ${{{self.variable}}} for {registry}, and {lacking} has no {self.variable}."

    @property
    def hint(self) -> str:
        if self.is_the_servers:
            return f"Add {self.variable} to the server's env."
        return (
            f"Set {self.variable} in `env` under [install] in boxd.toml. "
            "Or run `boxd shutdown`, and start boxd from a shell that has it."
        )


@dataclass
class NpmSettings:
    """The settings of one npm install, from all sources."""

    # By `registry` or `@scope:registry`. No address holds a login.
    registries: Config = field(default_factory=dict)
    # The keys of those that the server's env names.
    servers_own: set[str] = field(default_factory=set)
    logins: Config = field(default_factory=dict, repr=False)
    proxies: Config = field(default_factory=dict, repr=False)
    # Given as options, since a project's .npmrc would win over a file of boxd's.
    restrictions: Config = field(default_factory=dict)
    exceptions: Config = field(default_factory=dict)
    cutoffs: list[str] = field(default_factory=list)
    unset: list[Unset] = field(default_factory=list)
    # The variables that the host's files refer to.
    referred_to: set[str] = field(default_factory=set)
    cafile: str | None = None
    secrets: set[str] = field(default_factory=set, repr=False)
    notes: list[str] = field(default_factory=list)

    def npmrc(self, *, with_logins: bool) -> str:
        settings = self.registries | self.proxies | (self.logins if with_logins else {})
        lines = [f"{key}={value}" for key, value in settings.items()]
        for key, packages in self.exceptions.items():
            lines += [f"{key}[]={package}" for package in packages.replace(",", " ").split()]
        return "".join(f"{line}\n" for line in lines)


def npm_settings(sources: SettingsSources) -> NpmSettings:
    # The operator's variables can stand in for those that a daemon lacks.
    variables = {**sources.host.env, **sources.operator.env}
    written = _hosts_config(sources, variables) | _named_config(sources.operator)
    usual = _filled(written, variables)
    own = _filled(_named_config(sources.server), sources.server.env)

    settings = NpmSettings(cafile=usual.get("cafile"))
    settings.referred_to = {name for text in written.values() for name, _ in _REFERENCE.findall(text)}
    settings.proxies = {key: usual[key] for key in PROXY_KEYS if usual.get(key) not in (None, "", "null", "false")}
    _add_registries(settings, usual, own)
    _add_restrictions(settings, usual, own)
    return settings


def _hosts_config(sources: SettingsSources, variables: Mapping[str, str]) -> Config:
    source = sources.host
    from_variables = _variables(source.env)
    users = _parsed(source.read(from_variables.get("userconfig") or sources.home / ".npmrc")) | from_variables
    places = _filled(users, variables)
    prefix = places.get("prefix") or source.env.get("PREFIX")
    if places.get("globalconfig"):
        paths = [places["globalconfig"]]
    else:
        paths = [f"{directory}/etc/npmrc" for directory in ([prefix] if prefix else _node_prefixes(source))]
    config: Config = {}
    for path in ("/etc/npmrc", *paths):  # The first is where distributions put it.
        config = _over(config, _parsed(source.read(path)))
    return _over(config, users)


def _node_prefixes(source: SettingsSource) -> list[Path]:
    """The one that wins comes last. An editor's PATH lacks the Node that nvm gives a shell, so that one counts too."""
    programs = (nvm_default(), shutil.which("node", path=source.env.get("PATH")))
    return [Path(os.path.realpath(program)).parent.parent for program in programs if program]


def _named_config(source: SettingsSource) -> Config:
    """A source's variables, over the files that they name."""
    from_variables = _variables(source.env)
    config: Config = {}
    for key in ("globalconfig", "userconfig"):
        config = _over(config, _parsed(source.read(from_variables.get(key))))
    return _over(config, from_variables)


def _over(lower: Config, higher: Config) -> Config:
    """A higher `min-release-age` replaces a lower `before`, as it does in npm."""
    replaced = {"before"} if "min-release-age" in higher else set()
    return {key: value for key, value in lower.items() if key not in replaced} | higher


def _parsed(text: str | None) -> Config:
    config: Config = {}
    for line in _LINE.finditer(text or ""):
        key = line[1]
        value = "true" if line[2] is None else line[2]
        quoted = re.match(r"""(["'])(.*)\1""", value)
        value = quoted[2] if quoted else re.split(r"\s[;#]", value)[0].strip()
        if key.endswith("[]"):
            key = key.removesuffix("[]")
            value = f"{config.get(key, '')} {value}"
        config[key] = value
    return config


def _variables(env: Mapping[str, str]) -> Config:
    config = {}
    for name, value in env.items():
        if name.lower().startswith("npm_config_"):
            key = name[len("npm_config_") :]
            if key.lower() in ("_auth", "_authtoken"):
                key = "_auth" if key.lower() == "_auth" else "_authToken"
            elif not key.startswith("//"):
                key = key.lower().replace("_", "-")
            config[key] = value
    return config


def _filled(config: Config, env: Mapping[str, str]) -> Config:
    """A reference to a variable that is not set stays as it is, unless it is written ${NAME?}."""

    def value_of(reference: re.Match[str]) -> str:
        return env.get(reference[1]) or ("" if reference[2] else reference[0])

    # A token that was read from a file often ends in a line break, which would start another setting.
    def fill(text: str) -> str:
        return "".join(_REFERENCE.sub(value_of, text).splitlines())

    return {fill(key): fill(value) for key, value in config.items()}


def _registries(config: Config) -> Config:
    return {key: url for key, url in config.items() if url and key.rpartition(":")[2] == "registry"}


def _host_of(url: str) -> str:
    address = _ADDRESS.fullmatch(url)
    return address["host"] if address else url


def _add_registries(settings: NpmSettings, usual: Config, own: Config) -> None:
    """The host's logins go only to the registries that it names itself, or a spec could pick any of them to steal."""
    usual_hosts = set(map(_host_of, _registries(usual).values()))
    settings.servers_own = set(_registries(own))
    for key, url in (_registries(usual) | _registries(own)).items():
        is_own = key in settings.servers_own
        logins = _logins_for(url, usual, is_default=key == "registry" and not is_own)
        if logins and _host_of(url) not in usual_hosts:
            logins = {}
            settings.notes.append(
                "The host's npm login is not used for a registry that only the server's env names. "
                "Set npm_config__authToken there, as ${secret:NAME}"
            )
        own_logins = _logins_for(url, own, is_default=key == "registry")
        logins = own_logins or _login_in(url) or logins
        scope = None if key == "registry" else key.partition(":")[0]
        for name, _ in _REFERENCE.findall(url):
            settings.unset.append(Unset(name, scope, is_own))
        for login_key, value in logins.items():
            missing = [Unset(name, scope, bool(own_logins)) for name, _ in _REFERENCE.findall(value)]
            settings.unset += missing
            if value and not missing:
                settings.logins[login_key] = value
                settings.secrets |= set() if login_key.endswith("username") else {value}
        # npm would write a login that stands in the address into its cache and its logs.
        settings.registries[key] = re.sub(r"//[^/]*@", "//", url, count=1)
        for password in re.findall(r"//[^/]*?([^/:]+)@", url):
            settings.secrets |= {password, unquote(password)}


def _login_key(url: str, name: str) -> str:
    """How an .npmrc names a registry's login."""
    address = _ADDRESS.fullmatch(url)
    place = f"{address['host']}{address['path']}" if address else url
    return f"//{place.rstrip('/')}/:{name}"


def _logins_for(url: str, config: Config, *, is_default: bool) -> Config:
    host = _host_of(url)
    # A login that names no registry is the default one's.
    logins = {_login_key(url, name): config[name] for name in _LOGIN_KEYS if is_default and name in config}
    for key, value in config.items():
        place, _, name = key.rpartition(":")
        if place.startswith("//") and place[2:].split("/")[0] == host and name in _LOGIN_KEYS:
            logins[key] = value
    return logins


def _login_in(url: str) -> Config:
    address = _ADDRESS.fullmatch(url)
    if not address or not address["login"]:
        return {}
    return {_login_key(url, "_auth"): base64.b64encode(unquote(address["login"]).encode()).decode()}


def _add_restrictions(settings: NpmSettings, usual: Config, own: Config) -> None:
    """A server can add a restriction, and lifts none."""
    for key in _SWITCHES:
        if is_true(usual.get(key)) or is_true(own.get(key)):
            settings.restrictions[key] = "true"
    for key in _SOURCE_LIMITS:
        level = next((level for level in _LEVELS if level in (usual.get(key), own.get(key))), "all")
        if level != "all":
            settings.restrictions[key] = level
    settings.exceptions = {key: usual[key] for key in _EXCEPTIONS if usual.get(key)}
    for config in (usual, own):
        # An older npm knows no min-release-age, so an age becomes a date when the install starts.
        if config.get("before") not in (None, "", "null"):
            settings.cutoffs.append(config["before"])
        elif config.get("min-release-age") not in (None, "", "null", "0"):
            settings.cutoffs.append(f"{config['min-release-age']} days")
