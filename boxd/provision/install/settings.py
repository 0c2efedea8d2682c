"""What each installer is given: certificates and proxies, and the indexes and logins of its own ecosystem alone.

The rest of the user's configuration, such as a token for publishing, stays on the host.
"""

import base64
import hashlib
import re
import ssl
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from urllib.parse import unquote

from boxd.commandline.command import Ecosystem
from boxd.errors import InvalidConfigError
from boxd.model.config import InstallConfig
from boxd.model.keys import HIDDEN, shown_url
from boxd.policy.plan import InstallerEnv
from boxd.provision.install.context import SCRATCH, Access
from boxd.provision.install.cutoffs import as_date, earliest
from boxd.provision.install.npm_settings import NpmSettings, npm_settings
from boxd.provision.install.project_indexes import place_of
from boxd.provision.install.python_settings import ALL, PythonSettings, hosts_pip_config, python_settings
from boxd.provision.install.sources import SettingsSource, SettingsSources, read_text

_PROXIES = ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY")
_CA_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "NODE_EXTRA_CA_CERTS", "GIT_SSL_CAINFO")
_SYSTEM_BUNDLES = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt")
_SECRET_NAME = re.compile(r"(?i)token|password|secret|auth|key")
_SHAREABLE = (*_CA_VARIABLES, "PIP_CERT", "npm_config_cafile", *_PROXIES, *map(str.lower, _PROXIES))
_FOR_A_PROXY = re.compile(r"(?i)(npm_config_|pip_)?(https?|all|no)?[_-]?proxy")
_NAMES_A_PYTHON_TOOL = re.compile(r"(?i)(^|_)(uv|pip|pypi|poetry|pdm|twine)_")
_NAMES_A_NODE_TOOL = re.compile(r"(?i)(^|_)(npm|node|yarn)_")
# An address up to its path, after any name that uv's variables give it.
_ORIGIN = re.compile(r"(?:[\w.-]+=)?\w+://[\w.-]+(?::\d+)?(?:/|$)")
# These reach an installer in the form that python_settings or npm_settings gives them, and not as they were written.
_INTERPRETED = re.compile(
    r"NETRC|(UV|PIP)_(DEFAULT_INDEX|INDEX\w*|EXTRA_INDEX_URL|FIND_LINKS|CONFIG_FILE|CONSTRAINT|REQUIRE_HASHES)"
    r"|(UV|PIP)_(EXCLUDE_NEWER|UPLOADED_PRIOR_TO|NO_BUILD(_PACKAGE)?|NO_BINARY(_PACKAGE)?|ONLY_BINARY)"
    r"|(?i:npm_config_(registry|userconfig|globalconfig|_auth\w*|_password|before|min_release_age))"
    r"|(?i:npm_config_(allow_(git|remote|file|directory|scripts)|strict_allow_scripts))"
)
_QUIET = {
    "NO_COLOR": "1",
    "GIT_TERMINAL_PROMPT": "0",
    "UV_NO_PROGRESS": "1",
    "UV_PYTHON_DOWNLOADS": "never",
    "UV_LINK_MODE": "copy",
    "PIP_NO_INPUT": "1",
    "PIP_NO_CACHE_DIR": "1",
    "PIP_PROGRESS_BAR": "off",
    "PIP_DISABLE_PIP_VERSION_CHECK": "1",
    "npm_config_audit": "false",
    "npm_config_fund": "false",
    "npm_config_update_notifier": "false",
    # The registry's address, which may hold a password, would otherwise be written into node_modules.
    "npm_config_omit_lockfile_registry_resolved": "true",
}


@dataclass
class Settings:
    """All settings of one install."""

    python: PythonSettings
    npm: NpmSettings
    # Variables. Each goes to the installer that its name belongs to, or else to both.
    env: dict[str, str] = field(default_factory=lambda: dict(_QUIET), repr=False)
    # Files for the HOME of either installer.
    files: dict[str, str] = field(default_factory=dict)
    # To be masked in the installer's output.
    secrets: set[str] = field(default_factory=set, repr=False)

    def for_python(self) -> Access:
        """A build may run npm, which must not then ask a public registry for a private package."""
        env = self._npm_without_logins()
        env |= {name: value for name, value in self.env.items() if not self._is_for_npm(name)}
        env |= self.python.variables | self.python.variables_beside_the_files()
        scopes = "".join(f"{key}={_without_login(url)}\n" for key, url in self.npm.registries.items())
        return Access(env, self.files | self.python.files() | {".npmrc": scopes})

    def for_npm(self, *, with_logins: bool) -> Access:
        """Likewise, an install script may run pip."""
        withheld = set() if with_logins else self._npm_login_variables()
        env = self._python_without_logins()
        env |= {name: value for name, value in self.env.items() if not (self._is_for_python(name) or name in withheld)}
        if "registry" in self.npm.servers_own:  # As a variable, it wins over the project's .npmrc.
            env["npm_config_registry"] = self.npm.registries["registry"]
        return Access(env, self.files | {".npmrc": self.npm.npmrc(with_logins=with_logins)})

    @property
    def has_npm_login(self) -> bool:
        return bool(self.npm.logins or self._npm_login_variables())

    def users_indexes(self, ecosystems: Collection[Ecosystem]) -> set[str]:
        """A digest of each index in use that the user or the operator names. An address may hold a token."""
        places = []
        if "python" in ecosystems:
            places += [place_of(index.url) for index in self.python.indexes if not index.source.is_a_servers]
        if "node" in ecosystems:
            places += [f"{key}={url}" for key, url in self.npm.registries.items() if key not in self.npm.servers_own]
        return {hashlib.sha256(_without_login(place).encode(errors="replace")).hexdigest()[:32] for place in places}

    def without_logins(self) -> dict[str, str]:
        """The variables for code that gets no credential. A private index stays, so that no public one is asked."""
        env = {name: _without_login(value) for name, value in self.env.items() if name in _SHAREABLE}
        return env | self._python_without_logins() | self._npm_without_logins()

    def proxies(self, *, for_npm: bool) -> dict[str, str]:
        """The variables that a gate should follow."""
        npm = self.npm.proxies if for_npm else {}
        from_npm = {
            "HTTP_PROXY": npm.get("proxy", ""),
            "HTTPS_PROXY": npm.get("https-proxy") or npm.get("proxy", ""),
            "NO_PROXY": npm.get("noproxy", ""),
        }
        return from_npm | {name: value for name, value in self.env.items() if _FOR_A_PROXY.fullmatch(name)}

    def drop_proxies(self) -> None:
        """Behind a gate, it is the gate that goes through the proxy."""
        self.npm.proxies = {}
        self.env = {name: value for name, value in self.env.items() if not _FOR_A_PROXY.fullmatch(name)}

    def _is_for_python(self, name: str) -> bool:
        return bool(_NAMES_A_PYTHON_TOOL.search(name)) and name not in _SHAREABLE

    def _is_for_npm(self, name: str) -> bool:
        return (bool(_NAMES_A_NODE_TOOL.search(name)) and name not in _SHAREABLE) or name in self._npm_login_variables()

    def _npm_login_variables(self) -> set[str]:
        """The operator's variables that an .npmrc, the host's or a project's, may take a login from."""
        named_as_one = {name for name in self.env if _NAMES_A_NODE_TOOL.search(name) and _SECRET_NAME.search(name)}
        referred_to = {name for name in self.env if name in self.npm.referred_to and name not in _SHAREABLE}
        return named_as_one | referred_to

    def _npm_without_logins(self) -> dict[str, str]:
        """The registry, and the restrictions that a variable can express."""
        env = {f"npm_config_{key.replace('-', '_')}": value for key, value in self.npm.restrictions.items()}
        if "registry" in self.npm.registries:
            env["npm_config_registry"] = _without_login(self.npm.registries["registry"])
        cutoff = earliest(self.npm.cutoffs)
        if cutoff:
            env["npm_config_before"] = as_date(cutoff)
        return env

    def _python_without_logins(self) -> dict[str, str]:
        """The indexes, and the restrictions that a variable can express."""
        env = {name: _without_login(value) for name, value in self.python.index_variables().items()}
        cutoff = earliest(self.python.cutoffs)
        if cutoff:
            env["UV_EXCLUDE_NEWER"] = cutoff
            env["PIP_UPLOADED_PRIOR_TO"] = as_date(cutoff)
        if self.python.only_binary:
            env["PIP_ONLY_BINARY"] = ",".join(self.python.only_binary)
        if ALL in self.python.only_binary:
            env["UV_NO_BUILD"] = "1"
        return env


def _without_login(addresses: str) -> str:
    bare = re.sub(r"(^|://)[^/\s]+@", r"\1", addresses)
    return " ".join(map(_without_token, bare.split(" ")))


def _without_token(address: str) -> str:
    """Some indexes take their token in the path. Without it they refuse, which is better than asking a public one."""
    origin = _ORIGIN.match(address)
    path_at = origin.end() if origin else 0
    return address[:path_at] + shown_url(address[path_at:]).replace(HIDDEN, "withheld")


def index_settings(
    config: InstallConfig, host_env: Mapping[str, str], servers: Mapping[Ecosystem, InstallerEnv]
) -> Settings:
    """The quick part of `install_settings`, without the proxies, the certificates and the operator's variables."""
    python = python_settings(_sources(config, host_env, servers.get("python")))
    npm = npm_settings(_sources(config, host_env, servers.get("node")))
    return Settings(python, npm)


def install_settings(
    config: InstallConfig, host_env: Mapping[str, str], servers: Mapping[Ecosystem, InstallerEnv] | None = None
) -> Settings:
    """`servers` is what a server's `env` says to each installer. This reads the file system."""
    settings = index_settings(config, host_env, servers or {})
    sources = _sources(config, host_env, None)
    host = sources.host
    pip = hosts_pip_config(sources)
    for source in ({"HTTP_PROXY": pip.get("proxy"), "HTTPS_PROXY": pip.get("proxy")}, host.env, config.env):
        for name in _PROXIES:
            if value := source.get(name) or source.get(name.lower()):
                settings.env |= {name: value, name.lower(): value}
    named = [host.env.get(name) for name in _CA_VARIABLES]
    _certificates(settings, config.ca_file, [*named, pip.get("cert"), settings.npm.cafile])
    for name, value in config.env.items():
        if not _INTERPRETED.fullmatch(name) and (name not in settings.env or name in _QUIET):
            settings.env[name] = value
    _note_secrets(settings)
    return settings


def _sources(config: InstallConfig, host_env: Mapping[str, str], servers: InstallerEnv | None) -> SettingsSources:
    # An empty variable must not cancel a private index in a file, which would send its packages' names to a public one.
    host = SettingsSource({name: value for name, value in host_env.items() if value})
    operator = SettingsSource({name: value for name, value in config.env.items() if value})
    server = SettingsSource(servers.variables, servers.files) if servers else SettingsSource({}, {})
    return SettingsSources(host, operator, server)


def _note_secrets(settings: Settings) -> None:
    settings.secrets |= settings.python.secrets | settings.npm.secrets
    variables = settings.env | settings.python.variables
    settings.secrets |= {value for name, value in variables.items() if _SECRET_NAME.search(name)}
    addresses = [*variables.values(), *settings.npm.proxies.values(), *(each.url for each in settings.python.indexes)]
    for login in re.findall(r"://([^/\s]+)@", " ".join(addresses)):
        password = login.rpartition(":")[2] or login.rstrip(":")
        settings.secrets |= {password, unquote(password), base64.b64encode(unquote(login).encode()).decode()}


def _certificates(settings: Settings, ca_file: str | None, named: list[str | None]) -> None:
    if ca_file and "CERTIFICATE" not in (read_text(ca_file) or ""):
        raise InvalidConfigError(
            f"install.ca_file: {ca_file} is not a readable PEM file.", "Correct it in boxd.toml.", phase="install"
        )
    paths = filter(None, (ca_file, *named, ssl.get_default_verify_paths().openssl_cafile, *_SYSTEM_BUNDLES))
    # Certificates only: a file may also hold a private key.
    pattern = re.compile(r"-----BEGIN CERTIFICATE-----.*?-----END CERTIFICATE-----", re.DOTALL)
    found = dict.fromkeys(pem for path in dict.fromkeys(paths) for pem in pattern.findall(read_text(path) or ""))
    if found:
        settings.files["ca.pem"] = "\n".join(found) + "\n"
        settings.env |= dict.fromkeys((*_CA_VARIABLES, "PIP_CERT", "npm_config_cafile"), f"{SCRATCH}/ca.pem")
