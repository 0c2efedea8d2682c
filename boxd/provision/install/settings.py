"""Collects the settings of an install, and decides which of them each installer is given.

An installer gets the certificates and the proxies, and the indexes and logins of its own ecosystem alone. The rest of
the user's configuration, such as a token for publishing, stays on the host.
"""

import hashlib
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from boxd.commandline.command import Ecosystem
from boxd.model.config import InstallConfig
from boxd.policy.plan import InstallerEnv
from boxd.provision.install.addresses import secrets_in, without_credentials
from boxd.provision.install.certificates import certificate_bundle
from boxd.provision.install.context import SCRATCH, Access
from boxd.provision.install.cutoffs import as_date, earliest
from boxd.provision.install.node_managers import PackageManager
from boxd.provision.install.npm_settings import DEFAULT_REGISTRY, NpmSettings, read_npm_settings
from boxd.provision.install.project_indexes import comparable_url
from boxd.provision.install.python_config import read_host_pip_options
from boxd.provision.install.python_merge import read_python_settings
from boxd.provision.install.python_settings import ALL_PACKAGES, PythonSettings
from boxd.provision.install.sources import SettingsSource, SettingsSources

# The name of the file of certificates in the installer's HOME.
CA_FILE = "ca.pem"

_PROXY_VARIABLES = ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY")
# The variables with which the host may name a file of certificates, and those that point an installer at boxd's file.
_HOST_CA_VARIABLES = (
    "SSL_CERT_FILE",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "NODE_EXTRA_CA_CERTS",
    "GIT_SSL_CAINFO",
)
_INSTALLER_CA_VARIABLES = (*_HOST_CA_VARIABLES, "PIP_CERT", "npm_config_cafile")
# Every installer gets these, even where the name is that of the other ecosystem's tool.
_SHARED_VARIABLES = (*_INSTALLER_CA_VARIABLES, *_PROXY_VARIABLES, *(name.lower() for name in _PROXY_VARIABLES))

# What the name of a variable says about it.
_SECRET_NAME = re.compile(r"(?i)token|password|secret|auth|key")
_PROXY_NAME = re.compile(r"(?i)(npm_config_|pip_)?(https?|all|no)?[_-]?proxy")
_PYTHON_TOOL_NAME = re.compile(r"(?i)(^|_)(uv|pip|pypi|poetry|pdm|twine)_")
_NODE_TOOL_NAME = re.compile(r"(?i)(^|_)(p?npm|node|yarn)_")
# These reach an installer in the form that PythonSettings or NpmSettings gives them, and not as they were written.
_INTERPRETED_NAME = re.compile(
    r"NETRC|(UV|PIP)_(DEFAULT_INDEX|INDEX\w*|EXTRA_INDEX_URL|FIND_LINKS|CONFIG_FILE|CONSTRAINT|REQUIRE_HASHES)"
    r"|(UV|PIP)_(EXCLUDE_NEWER|UPLOADED_PRIOR_TO|NO_BUILD(_PACKAGE)?|NO_BINARY(_PACKAGE)?|ONLY_BINARY)"
    r"|(?i:npm_config_(registry|userconfig|globalconfig|_auth\w*|_password|before|min_release_age))"
    r"|(?i:npm_config_(allow_(git|remote|file|directory|scripts)|strict_allow_scripts))"
)

# These suit an installer that runs unattended in a throwaway sandbox. The operator can replace them.
_DEFAULT_VARIABLES = {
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
_INDEX_DIGEST_CHARS = 32


@dataclass
class InstallSettings:
    """All settings of one install, for both ecosystems."""

    python: PythonSettings
    npm: NpmSettings
    # The other variables. Each goes to the installer that its name belongs to, or else to both.
    env: dict[str, str] = field(default_factory=_DEFAULT_VARIABLES.copy, repr=False)
    # The files for the HOME of either installer, by their paths in it.
    files: dict[str, str] = field(default_factory=dict)
    # The passwords and tokens, which are masked in the installer's output.
    secrets: set[str] = field(default_factory=set, repr=False)

    def for_python(self) -> Access:
        """Return the variables and the files for the sandbox of uv or pip.

        A build may run npm, which must not then ask a public registry for a private package. So the sandbox is also
        told npm's registries, without their logins.
        """
        env = self._npm_variables_without_logins()
        env |= {name: value for name, value in self.env.items() if not self._is_only_for_npm(name)}
        env |= self.python.variables
        env |= self.python.variables_with_files()

        npmrc = "".join(f"{key}={without_credentials(url)}\n" for key, url in self.npm.registries.items())
        return Access(env, self.files | self.python.files() | {".npmrc": npmrc})

    def for_npm(self, *, with_logins: bool) -> Access:
        """Return the variables and the files for the sandbox of npm.

        An install script may run pip, so the sandbox is also told the Python indexes, without their logins.
        """
        withheld = {name for name in self.env if self._is_only_for_python(name)}
        if not with_logins:
            withheld |= self._npm_login_variables()

        env = self._python_variables_without_logins()
        env |= {name: value for name, value in self.env.items() if name not in withheld}
        # The server's registry must win over the project's .npmrc, which it does only as a variable.
        if DEFAULT_REGISTRY in self.npm.server_registry_keys:
            env["npm_config_registry"] = self.npm.registries[DEFAULT_REGISTRY]

        return Access(env, self.files | {".npmrc": self.npm.npmrc(with_logins=with_logins)})

    def without_logins(self) -> dict[str, str]:
        """Return the variables for code that must get no credential.

        They still name a private index, so that no public one is asked in its place.
        """
        env = {name: without_credentials(value) for name, value in self.env.items() if name in _SHARED_VARIABLES}
        return env | self._python_variables_without_logins() | self._npm_variables_without_logins()

    @property
    def has_npm_login(self) -> bool:
        """Whether `for_npm` has any login to give."""
        return bool(self.npm.logins or self._npm_login_variables())

    def users_indexes(self, ecosystems: Collection[Ecosystem]) -> set[str]:
        """Return a digest of each index of these ecosystems that the host or the operator names.

        The result is stored with the environment. It has digests because an address may hold a token.
        """
        addresses = []
        if "python" in ecosystems:
            for index in self.python.indexes:
                if not index.source.is_from_spec:
                    addresses.append(comparable_url(index.url))
        if "node" in ecosystems:
            for key, url in self.npm.registries.items():
                if key not in self.npm.server_registry_keys:
                    addresses.append(f"{key}={url}")
        return {_index_digest(address) for address in addresses}

    def proxies(self, *, for_npm: bool) -> dict[str, str]:
        """Return the proxy variables that a gate should follow. With `for_npm`, npm's own settings fill the gaps."""
        npm_proxies = self.npm.proxies if for_npm else {}
        from_npm = {
            "HTTP_PROXY": npm_proxies.get("proxy", ""),
            "HTTPS_PROXY": npm_proxies.get("https-proxy") or npm_proxies.get("proxy", ""),
            "NO_PROXY": npm_proxies.get("noproxy", ""),
        }
        from_variables = {name: value for name, value in self.env.items() if _PROXY_NAME.fullmatch(name)}
        return from_npm | from_variables

    def drop_proxies(self) -> None:
        """Remove the proxy settings. An installer behind a gate needs none, since the gate goes through the proxy."""
        self.npm.proxies = {}
        self.env = {name: value for name, value in self.env.items() if not _PROXY_NAME.fullmatch(name)}

    def _is_only_for_python(self, name: str) -> bool:
        return bool(_PYTHON_TOOL_NAME.search(name)) and name not in _SHARED_VARIABLES

    def _is_only_for_npm(self, name: str) -> bool:
        if name in self._npm_login_variables():
            return True
        return bool(_NODE_TOOL_NAME.search(name)) and name not in _SHARED_VARIABLES

    def _npm_login_variables(self) -> set[str]:
        """Return the names of the operator's variables that the host's or a project's .npmrc may take a login from."""
        names = set()
        for name in self.env:
            is_named_like_a_login = _NODE_TOOL_NAME.search(name) and _SECRET_NAME.search(name)
            is_used_by_npmrc = name in self.npm.referenced_variables and name not in _SHARED_VARIABLES
            if is_named_like_a_login or is_used_by_npmrc:
                names.add(name)
        return names

    def _npm_variables_without_logins(self) -> dict[str, str]:
        """Return npm's default registry, and those of its restrictions that a variable can express."""
        env = {}
        for key, value in self.npm.restrictions.items():
            env["npm_config_" + key.replace("-", "_")] = value

        if DEFAULT_REGISTRY in self.npm.registries:
            env["npm_config_registry"] = without_credentials(self.npm.registries[DEFAULT_REGISTRY])

        cutoff = earliest(self.npm.cutoffs)
        if cutoff:
            env["npm_config_before"] = as_date(cutoff)
        return env

    def _python_variables_without_logins(self) -> dict[str, str]:
        """Return the Python indexes, and those of the restrictions that a variable can express."""
        env = {name: without_credentials(value) for name, value in self.python.variables_without_files().items()}

        cutoff = earliest(self.python.cutoffs)
        if cutoff:
            env["UV_EXCLUDE_NEWER"] = cutoff
            env["PIP_UPLOADED_PRIOR_TO"] = as_date(cutoff)

        if self.python.only_binary:
            env["PIP_ONLY_BINARY"] = ",".join(self.python.only_binary)
        if ALL_PACKAGES in self.python.only_binary:
            env["UV_NO_BUILD"] = "1"
        return env


def install_settings(
    config: InstallConfig,
    host_env: Mapping[str, str],
    servers: Mapping[Ecosystem, InstallerEnv] | None = None,
    manager: PackageManager | None = None,
) -> InstallSettings:
    """Read all settings of an install. This reads files, so call it in a thread.

    `host_env` has the variables of the daemon's user. `servers` is what the server's `env` says to each installer.
    If a `manager` installs the project, the user's settings of that one count too.
    """
    settings = index_settings(config, host_env, servers or {}, manager)
    sources = _make_sources(config, host_env, server_env=None)
    pip_options = read_host_pip_options(sources)

    _add_proxies(settings, sources, pip_proxy=pip_options.get("proxy"))
    _add_certificates(settings, sources, ca_file=config.ca_file, pip_cert=pip_options.get("cert"))
    _add_operator_variables(settings, config.env)
    _collect_secrets(settings)
    return settings


def index_settings(
    config: InstallConfig,
    host_env: Mapping[str, str],
    servers: Mapping[Ecosystem, InstallerEnv],
    manager: PackageManager | None = None,
) -> InstallSettings:
    """Read only the indexes, logins and restrictions, for a caller that installs nothing.

    This is the quick part of `install_settings`, without the proxies, the certificates and the operator's variables.
    """
    python = read_python_settings(_make_sources(config, host_env, servers.get("python")))
    npm = read_npm_settings(_make_sources(config, host_env, servers.get("node")), manager)
    return InstallSettings(python, npm)


def _make_sources(
    config: InstallConfig, host_env: Mapping[str, str], server_env: InstallerEnv | None
) -> SettingsSources:
    # An empty variable must not cancel a private index in a file, which would send its packages' names to a public one.
    host = SettingsSource({name: value for name, value in host_env.items() if value})
    operator = SettingsSource({name: value for name, value in config.env.items() if value})

    server_env = server_env or InstallerEnv(variables={}, files={})
    server = SettingsSource(server_env.variables, server_env.files)
    return SettingsSources(host, operator, server)


def _add_proxies(settings: InstallSettings, sources: SettingsSources, pip_proxy: str | None) -> None:
    """Set the proxy variables. The operator's win over the host's, and those over pip's own setting."""
    from_pip = {"HTTP_PROXY": pip_proxy, "HTTPS_PROXY": pip_proxy}
    for variables in (from_pip, sources.host.env, sources.operator.env):
        for name in _PROXY_VARIABLES:
            value = variables.get(name) or variables.get(name.lower())
            # Some programs read only the name in upper case, and others only the one in lower case.
            if value:
                settings.env[name] = value
                settings.env[name.lower()] = value


def _add_certificates(
    settings: InstallSettings, sources: SettingsSources, ca_file: str | None, pip_cert: str | None
) -> None:
    """Put all certificates that the host trusts into one file, and point every tool at it."""
    named_by_variables = [sources.host.env.get(name) for name in _HOST_CA_VARIABLES]
    bundle = certificate_bundle(ca_file, [*named_by_variables, pip_cert, settings.npm.cafile])
    if not bundle:
        return

    settings.files[CA_FILE] = bundle
    for name in _INSTALLER_CA_VARIABLES:
        settings.env[name] = f"{SCRATCH}/{CA_FILE}"


def _add_operator_variables(settings: InstallSettings, operator_env: Mapping[str, str]) -> None:
    """Pass on those of the operator's variables that have not been taken into account yet."""
    for name, value in operator_env.items():
        is_proxy_or_certificate = name in settings.env and name not in _DEFAULT_VARIABLES
        if not is_proxy_or_certificate and not _INTERPRETED_NAME.fullmatch(name):
            settings.env[name] = value


def _collect_secrets(settings: InstallSettings) -> None:
    settings.secrets |= settings.python.secrets | settings.npm.secrets

    variables = settings.env | settings.python.variables
    settings.secrets |= {value for name, value in variables.items() if _SECRET_NAME.search(name)}

    index_urls = [index.url for index in settings.python.indexes]
    for text in (*variables.values(), *settings.npm.proxies.values(), *index_urls):
        settings.secrets |= secrets_in(text)


def _index_digest(address: str) -> str:
    encoded = without_credentials(address).encode(errors="replace")
    return hashlib.sha256(encoded).hexdigest()[:_INDEX_DIGEST_CHARS]
