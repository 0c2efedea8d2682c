"""The host's CA bundle, index and proxy settings, put in the forms that uv, pip and npm each read.

Only these are taken. The rest of the user's configuration, such as a token for publishing, stays on the host.
"""

import base64
import configparser
import contextlib
import netrc
import os
import re
import ssl
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote, urlsplit

from boxd.errors import InvalidConfigError
from boxd.install.workshop import SCRATCH
from boxd.spec.config import InstallConfig

_PROXIES = ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY")
_CA_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "NODE_EXTRA_CA_CERTS", "GIT_SSL_CAINFO")
_SYSTEM_BUNDLES = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt")
_UV_PASSED = re.compile(r"UV_(INDEX_[A-Z0-9_]+_(USERNAME|PASSWORD)|INDEX_STRATEGY|HTTP_TIMEOUT)")
_SECRET_NAME = re.compile(r"(?i)token|password|secret|auth|key")
_SHAREABLE = (
    *(*_CA_VARIABLES, "PIP_CERT", "npm_config_cafile", *_PROXIES, *map(str.lower, _PROXIES)),
    *("UV_DEFAULT_INDEX", "UV_INDEX", "UV_INSECURE_HOST", "PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL", "PIP_TRUSTED_HOST"),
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
    env: dict[str, str] = field(default_factory=lambda: dict(_QUIET))
    # Files for the installer's HOME.
    files: dict[str, str] = field(default_factory=dict)
    # To be masked in the installer's output.
    secrets: set[str] = field(default_factory=set)

    def without_logins(self) -> dict[str, str]:
        """The variables for code that gets no credential. A private index stays, so that no public one is asked."""
        env = {name: value for name, value in self.env.items() if name in _SHAREABLE}
        if registry := re.search(r"^registry=(.+)", self.files[".npmrc"], re.MULTILINE):
            env["npm_config_registry"] = registry[1]
        return {name: re.sub(r"(^|://)[^/\s]+@", r"\1", value) for name, value in env.items()}

    def take_proxies(self) -> dict[str, str]:
        """Behind a gate, it is the gate that goes through the proxy. Gives the variables that it should follow."""
        is_for_a_proxy = re.compile(r"(?i)(npm_config_|pip_)?(https?|all|no)?[_-]?proxy").fullmatch
        lines = self.files[".npmrc"].splitlines(keepends=True)
        self.files[".npmrc"] = "".join(line for line in lines if not is_for_a_proxy(line.partition("=")[0]))
        npm = {key: value for key, _, value in (line.strip().partition("=") for line in lines)}
        from_npm = {
            "HTTP_PROXY": npm.get("proxy", ""),
            "HTTPS_PROXY": npm.get("https-proxy") or npm.get("proxy", ""),
            "NO_PROXY": npm.get("noproxy", ""),
        }
        return from_npm | {name: self.env.pop(name) for name in list(self.env) if is_for_a_proxy(name)}


def install_settings(config: InstallConfig, host_env: Mapping[str, str]) -> Settings:
    # An empty variable must not cancel a private index in a file, which would send its packages' names to a public one.
    host_env = {name: value for name, value in host_env.items() if value}
    home = Path(host_env.get("HOME") or Path.home())
    config_home = Path(host_env.get("XDG_CONFIG_HOME") or home / ".config")
    pip_files = [
        Path("/etc/xdg/pip/pip.conf"),
        Path("/etc/pip.conf"),
        home / ".pip/pip.conf",
        config_home / "pip/pip.conf",
    ]
    pip = _pip_config([*pip_files, host_env.get("PIP_CONFIG_FILE", "")], host_env)
    npm = _npm_config(["/etc/npmrc", host_env.get("NPM_CONFIG_USERCONFIG") or home / ".npmrc"], host_env)
    settings = Settings()

    for source in ({"HTTP_PROXY": pip.get("proxy"), "HTTPS_PROXY": pip.get("proxy")}, host_env, config.env):
        for name in _PROXIES:
            if value := source.get(name) or source.get(name.lower()):
                settings.env |= {name: value, name.lower(): value}
    named = [host_env.get(name) for name in _CA_VARIABLES]
    _certificates(settings, config.ca_file, [*named, pip.get("cert"), npm.get("cafile")])
    indexes = _python_indexes(settings, config.env, host_env, pip, ["/etc/uv/uv.toml", config_home / "uv/uv.toml"])
    _logins(settings, Path(host_env.get("NETRC") or home / ".netrc"), indexes)
    _npm_registries(settings, npm | _npm_config([], config.env))
    settings.env |= {name: value for name, value in config.env.items() if name not in settings.env or name in _QUIET}

    for name, value in settings.env.items():
        if _SECRET_NAME.search(name):
            settings.secrets.add(value)
        for login in re.findall(r"://([^/\s@]+)@", value):
            password = login.rpartition(":")[2]
            settings.secrets |= {password, unquote(password), base64.b64encode(unquote(login).encode()).decode()}
    return settings


def _text(path: str | Path) -> str:
    try:
        return Path(path).read_text("utf-8-sig", "replace")
    except OSError:
        return ""


def _unreadable(path: object, error: Exception) -> InvalidConfigError:
    # The parser's message would quote the line, which may hold a password.
    return InvalidConfigError(
        f"{path} cannot be parsed ({type(error).__name__}), so the index to use is unknown.",
        "Correct that file.",
        phase="install",
    )


def _pip_config(paths: Sequence[str | Path], env: Mapping[str, str]) -> dict[str, str]:
    found: dict[str, str] = {}
    for path in paths:
        parser = configparser.RawConfigParser(strict=False)
        try:
            parser.read_string(_text(path))
        except configparser.Error as error:
            raise _unreadable(path, error) from None
        for section in filter(parser.has_section, ("global", "install")):
            found |= {key.replace("_", "-"): value for key, value in parser.items(section)}
    return found | {name[4:].lower().replace("_", "-"): value for name, value in env.items() if name.startswith("PIP_")}


def _npm_config(paths: Sequence[str | Path], env: Mapping[str, str]) -> dict[str, str]:
    found = {}
    for path in paths:
        for key, value in re.findall(r"^[ \t]*([^#;=\s]+)[ \t]*=[ \t]*(.*?)\s*$", _text(path), re.MULTILINE):
            found[key] = re.sub(r"\$\{(\w+)\}", lambda name: env.get(name[1], ""), value.strip("'\""))
    for name, value in env.items():
        if name.lower().startswith("npm_config_"):
            key = name[len("npm_config_") :]
            found[key if key.startswith(("//", "_")) else key.lower().replace("_", "-")] = value
    return found


def _certificates(settings: Settings, ca_file: str | None, named: list[str | None]) -> None:
    if ca_file and "CERTIFICATE" not in _text(ca_file):
        raise InvalidConfigError(
            f"install.ca_file: {ca_file} is not a readable PEM file.", "Correct it in boxd.toml.", phase="install"
        )
    paths = filter(None, (ca_file, *named, ssl.get_default_verify_paths().openssl_cafile, *_SYSTEM_BUNDLES))
    # Certificates only: a file may also hold a private key.
    pattern = re.compile(r"-----BEGIN CERTIFICATE-----.*?-----END CERTIFICATE-----", re.DOTALL)
    found = dict.fromkeys(pem for path in dict.fromkeys(paths) for pem in pattern.findall(_text(path)))
    if found:
        settings.files["ca.pem"] = "\n".join(found) + "\n"
        settings.env |= dict.fromkeys((*_CA_VARIABLES, "PIP_CERT", "npm_config_cafile"), f"{SCRATCH}/ca.pem")


def _python_indexes(
    settings: Settings, own: Mapping[str, str], host: Mapping[str, str], pip: dict[str, str], uv_files: list[str | Path]
) -> list[str]:
    """An index that is set for either installer is given to both. Gives all the addresses."""
    uv: dict[str, str] = {}
    for path in uv_files:
        try:
            table = tomllib.loads(_text(path))
        except tomllib.TOMLDecodeError as error:
            raise _unreadable(path, error) from None
        uv |= {"UV_INDEX_URL": table["index-url"]} if "index-url" in table else {}
        uv |= {"UV_INDEX": " ".join(table["extra-index-url"])} if "extra-index-url" in table else {}
        for index in table.get("index", ()):
            entry = f"{index['name']}={index['url']}" if "name" in index else index["url"]
            if index.get("default"):
                uv["UV_DEFAULT_INDEX"] = entry
            elif not index.get("explicit"):
                uv["UV_INDEX"] = f"{uv.get('UV_INDEX', '')} {entry}"
    from_pip = {f"PIP_{key.upper().replace('-', '_')}": value for key, value in pip.items()}

    def first(*names: str) -> list[str]:
        return next(
            (found.split() for env in (own, host, uv, from_pip) for name in names if (found := env.get(name))), []
        )

    addresses = []
    for for_uv, for_pip, *others in (
        ("UV_DEFAULT_INDEX", "PIP_INDEX_URL", "UV_INDEX_URL"),
        ("UV_INDEX", "PIP_EXTRA_INDEX_URL", "UV_EXTRA_INDEX_URL"),
    ):
        # An index on the host's disk does not exist in a sandbox.
        if remote := [entry for entry in first(for_uv, *others, for_pip) if re.match(r"([\w-]+=)?https?://", entry)]:
            urls = [re.sub(r"^[\w-]+=", "", entry) for entry in remote]
            settings.env |= {for_uv: " ".join(remote), for_pip: " ".join(urls)}
            addresses += urls
    if hosts := first("UV_INSECURE_HOST", "PIP_TRUSTED_HOST"):
        settings.env |= dict.fromkeys(("UV_INSECURE_HOST", "PIP_TRUSTED_HOST"), " ".join(hosts))
    settings.env |= {name: value for name, value in {**host, **own}.items() if _UV_PASSED.fullmatch(name)}
    return addresses


def _logins(settings: Settings, path: Path, indexes: list[str]) -> None:
    with contextlib.suppress(OSError, netrc.NetrcParseError):
        known = netrc.netrc(os.fspath(path)).hosts
        for host in {urlsplit(index).hostname or "" for index in indexes} & known.keys():
            login, _, password = known[host]
            entry = f"machine {host} login {login} password {password}\n"
            settings.files[".netrc"] = settings.files.get(".netrc", "") + entry
            settings.secrets.add(password or "")


def _npm_registries(settings: Settings, npm: dict[str, str]) -> None:
    registries = {key: url for key, url in npm.items() if key.rpartition(":")[2] == "registry"}
    kept = registries | {key: npm[key] for key in ("proxy", "https-proxy", "noproxy") if key in npm}
    hosts = {urlsplit(url).netloc.rpartition("@")[2] for url in registries.values()}
    for key, value in npm.items():
        if key.startswith("//") and key[2:].split("/")[0] in hosts:
            kept[key] = value
            if _SECRET_NAME.search(key.rpartition(":")[2]):
                settings.secrets.add(value)
    settings.secrets.update(re.findall(r"://[^/\s@]*?([^/\s@:]+)@", " ".join(kept.values())))
    settings.files[".npmrc"] = "".join(f"{key}={value}\n" for key, value in kept.items())
