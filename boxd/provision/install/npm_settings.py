"""Combines what the host, the operator and the server say to npm into the settings of one install.

Here `trusted` is the config of the host with the operator's over it, and `server` is the server's.
"""

import re
from dataclasses import dataclass, field
from urllib.parse import unquote

from boxd.provision.install.addresses import basic_auth
from boxd.provision.install.node_managers import PackageManager
from boxd.provision.install.npm_config import NpmConfig, expand_variables, read_config, read_host_config, variables_in
from boxd.provision.install.npm_manager_config import read_manager_config
from boxd.provision.install.sources import SettingsSources, is_true

# The key of the default registry. That of a scope's registry is like `@acme:registry`.
DEFAULT_REGISTRY = "registry"

_ADDRESS = re.compile(r"\w+://(?:(?P<login>[^/]*)@)?(?P<host>[^/]*)(?P<path>.*)")
_LOGIN_IN_ADDRESS = re.compile(r"//[^/]*@")
_PASSWORD_IN_ADDRESS = re.compile(r"//[^/]*?([^/:]+)@")

_LOGIN_FIELDS = ("_authToken", "_auth", "_password", "username")
_PROXY_KEYS = ("proxy", "https-proxy", "noproxy")
# The restrictions that are either on or off.
_SWITCH_KEYS = ("ignore-scripts", "engine-strict", "strict-allow-scripts")
# The restrictions on where a package may come from. Each is "none", "root" or "all".
_SOURCE_LIMIT_KEYS = ("allow-git", "allow-remote", "allow-file", "allow-directory")
# The exceptions to a restriction. Each is a list of packages.
_EXCEPTION_KEYS = ("min-release-age-exclude", "allow-scripts")
# The values with which a setting counts as absent.
_NO_VALUE = (None, "", "null")


@dataclass(frozen=True)
class UnsetVariable:
    """A variable that a registry's address or login refers to, and that has no value."""

    variable: str
    # The scope that the registry serves, like @acme. None for the default registry.
    scope: str | None
    # Whether it is a setting of the server's that refers to the variable.
    is_from_spec: bool

    @property
    def message(self) -> str:
        """A sentence that says what is missing."""
        registry = f"the registry of {self.scope}" if self.scope else "the npm registry"
        environment = "the server's env" if self.is_from_spec else "the daemon's environment"
        return f"An .npmrc needs ${{{self.variable}}} for {registry}, and {environment} has no {self.variable}."

    @property
    def hint(self) -> str:
        """Advice on where to set the variable."""
        if self.is_from_spec:
            return f"Add {self.variable} to the server's env."
        return (
            f"Set {self.variable} in `env` under [install] in boxd.toml. "
            "Or run `boxd shutdown`, and start boxd from a shell that has it."
        )


@dataclass
class NpmSettings:
    """The settings of one npm install, from all sources."""

    # The address of each registry, by `registry` or `@scope:registry`. No address holds a login.
    registries: NpmConfig = field(default_factory=dict)
    # The keys of the registries that the server's env names.
    server_registry_keys: set[str] = field(default_factory=set)
    # The logins for those registries, by keys like `//example.com/:_authToken`.
    logins: NpmConfig = field(default_factory=dict, repr=False)
    proxies: NpmConfig = field(default_factory=dict, repr=False)
    # npm gets these as options, since a project's .npmrc would win over a file of boxd's.
    restrictions: NpmConfig = field(default_factory=dict)
    # The packages that a restriction does not apply to.
    exceptions: NpmConfig = field(default_factory=dict)
    # The cutoff of each source that has one. The earliest applies.
    cutoffs: list[str] = field(default_factory=list)
    unset: list[UnsetVariable] = field(default_factory=list)
    # The names of the variables that the host's and the operator's settings refer to.
    referenced_variables: set[str] = field(default_factory=set)
    # A file of certificates on the host.
    cafile: str | None = None
    # The passwords and tokens, which are masked in the installer's output.
    secrets: set[str] = field(default_factory=set, repr=False)
    # Lines for the install's log.
    notes: list[str] = field(default_factory=list)

    @property
    def has_script_policy(self) -> bool:
        """Whether the settings say whose install scripts may run."""
        return "allow-scripts" in self.exceptions or "strict-allow-scripts" in self.restrictions

    def npmrc(self, *, with_logins: bool) -> str:
        """Return the text of the .npmrc for the installer's HOME."""
        config = self.registries | self.proxies
        if with_logins:
            config |= self.logins

        lines = [f"{key}={value}\n" for key, value in config.items()]
        for key, packages in self.exceptions.items():
            for package in packages.replace(",", " ").split():
                lines.append(f"{key}[]={package}\n")
        return "".join(lines)


def read_npm_settings(sources: SettingsSources, manager: PackageManager | None) -> NpmSettings:
    """Read all three sources and combine them. This reads files, so call it in a thread."""
    managers_own = read_manager_config(sources, manager)
    trusted_as_written = read_host_config(sources, managers_own) | read_config(sources.operator)
    # The host's files may use the operator's variables too, which can stand in for those that a daemon lacks.
    trusted = expand_variables(trusted_as_written, sources.trusted_env)
    server = expand_variables(read_config(sources.server), sources.server.env)

    settings = NpmSettings(cafile=trusted.get("cafile"))
    settings.referenced_variables.update(managers_own.login_variables)
    for value in trusted_as_written.values():
        settings.referenced_variables.update(variables_in(value))
    for key in _PROXY_KEYS:
        if trusted.get(key) not in (*_NO_VALUE, "false"):
            settings.proxies[key] = trusted[key]

    _add_registries(settings, trusted, server)
    _add_restrictions(settings, trusted, server)
    _add_cutoff(settings, trusted)
    _add_cutoff(settings, server)
    return settings


def _add_registries(settings: NpmSettings, trusted: NpmConfig, server: NpmConfig) -> None:
    """Add the registries and their logins. The server's registry for a scope replaces the user's."""
    server_registries = registries_in(server)
    settings.server_registry_keys = set(server_registries)

    for key, url in (registries_in(trusted) | server_registries).items():
        for variable in variables_in(url):
            settings.unset.append(UnsetVariable(variable, _scope(key), is_from_spec=key in server_registries))

        # npm would write a login that stands in the address into its cache and its logs.
        settings.registries[key] = _LOGIN_IN_ADDRESS.sub("//", url, count=1)
        for password in _PASSWORD_IN_ADDRESS.findall(url):
            settings.secrets |= {password, unquote(password)}

        _add_login(settings, key, url, trusted, server)


def _add_login(settings: NpmSettings, registry_key: str, url: str, trusted: NpmConfig, server: NpmConfig) -> None:
    """Add the login for one registry: the server's, or else the one in its address, or else the user's."""
    is_default = registry_key == DEFAULT_REGISTRY
    is_from_spec = registry_key in settings.server_registry_keys
    server_login = _find_login(server, url, is_default=is_default)
    trusted_login = _find_login(trusted, url, is_default=is_default and not is_from_spec)

    # The user's logins go only to the registries that the user names, or a spec could pick any of them to steal.
    trusted_hosts = {_host(trusted_url) for trusted_url in registries_in(trusted).values()}
    if trusted_login and _host(url) not in trusted_hosts:
        trusted_login = {}
        settings.notes.append(
            "The host's npm login is not used for a registry that only the server's env names. "
            "Set npm_config__authToken there, as ${secret:NAME}"
        )

    login = server_login or _login_in_address(url) or trusted_login
    for key, value in login.items():
        missing = variables_in(value)
        for variable in missing:
            settings.unset.append(UnsetVariable(variable, _scope(registry_key), is_from_spec=bool(server_login)))
        if missing or not value:
            continue

        settings.logins[key] = value
        if not key.endswith("username"):
            settings.secrets.add(value)


def registries_in(config: NpmConfig) -> NpmConfig:
    """Return the settings that name a registry, whether the default one or a scope's."""
    return {key: url for key, url in config.items() if url and key.rpartition(":")[2] == "registry"}


def _scope(registry_key: str) -> str | None:
    if registry_key == DEFAULT_REGISTRY:
        return None
    return registry_key.partition(":")[0]


def _host(url: str) -> str:
    """Return the host of an address with its port, as the key of a login has it."""
    address = _ADDRESS.fullmatch(url)
    return address["host"] if address else url


def _login_key(url: str, login_field: str) -> str:
    """Return the key that an .npmrc has for one field of a registry's login, like `//example.com/:_authToken`."""
    address = _ADDRESS.fullmatch(url)
    location = address["host"] + address["path"] if address else url
    return f"//{location.rstrip('/')}/:{login_field}"


def _find_login(config: NpmConfig, url: str, *, is_default: bool) -> NpmConfig:
    """Return the settings in a config that hold a login for this registry's host."""
    login = {}
    # A login that names no registry belongs to the default one.
    if is_default:
        for login_field in _LOGIN_FIELDS:
            if login_field in config:
                login[_login_key(url, login_field)] = config[login_field]

    host = _host(url)
    for key, value in config.items():
        location, _, login_field = key.rpartition(":")
        if not location.startswith("//") or login_field not in _LOGIN_FIELDS:
            continue
        key_host = location.removeprefix("//").partition("/")[0]
        if key_host == host:
            login[key] = value
    return login


def _login_in_address(url: str) -> NpmConfig:
    """Return the "user:password@" of an address as a setting, or nothing if the address has none."""
    address = _ADDRESS.fullmatch(url)
    if not address or not address["login"]:
        return {}
    return {_login_key(url, "_auth"): basic_auth(address["login"])}


def _add_restrictions(settings: NpmSettings, trusted: NpmConfig, server: NpmConfig) -> None:
    """Take the stricter value of each restriction, so that a server can add one but lift none."""
    for key in _SWITCH_KEYS:
        if is_true(trusted.get(key)) or is_true(server.get(key)):
            settings.restrictions[key] = "true"

    for key in _SOURCE_LIMIT_KEYS:
        levels = (trusted.get(key), server.get(key))
        if "none" in levels:
            settings.restrictions[key] = "none"
        elif "root" in levels:
            settings.restrictions[key] = "root"

    # An exception lifts a restriction, so the server's are ignored.
    settings.exceptions = {key: trusted[key] for key in _EXCEPTION_KEYS if trusted.get(key)}


def _add_cutoff(settings: NpmSettings, config: NpmConfig) -> None:
    if config.get("before") not in _NO_VALUE:
        settings.cutoffs.append(config["before"])
    elif config.get("min-release-age") not in (*_NO_VALUE, "0"):
        # An older npm knows no min-release-age, so the age is kept as a cutoff, and becomes a date at the install.
        settings.cutoffs.append(f"{config['min-release-age']} days")
