"""The daemon's config file, boxd.toml, in which the operator sets policy and limits."""

import re
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, PositiveInt, ValidationError, field_validator, model_validator

from boxd.errors import InvalidConfigError
from boxd.model.base import AbsolutePath, Model, Text, describe
from boxd.model.profile import Profile, complete_profiles
from boxd.model.raw import SECRET_NAME
from boxd.model.server import Cpus, Image, Megabytes, Pids, Seconds, VariableName

MEGABYTE = 1024 * 1024
_OFFICIAL_REGISTRY = "https://registry.modelcontextprotocol.io"


def split_address(address: str) -> tuple[str, int]:
    """Split HOST:PORT into the host and the port. Raises ValueError for anything else."""
    parts = urlsplit(f"//{address}")
    if not parts.hostname or parts.port is None or parts.netloc != address:
        raise ValueError(f"{address!r} must be HOST:PORT, like '127.0.0.1:5410'")
    return parts.hostname, parts.port


def _check_address(address: str) -> str:
    split_address(address)
    return address


def _is_web_address(url: str) -> bool:
    try:
        parts = urlsplit(url)
        has_host = bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
    return has_host and parts.scheme in ("http", "https") and bool(re.fullmatch(r"[!-~]+", url))


class DaemonLimits(Model):
    """The `[limits]` table, with the sizes, counts and timeouts that hold for the whole daemon."""

    max_sessions: PositiveInt = 64
    max_processes: PositiveInt = 256
    max_connections: PositiveInt = 1024
    max_http_sessions: PositiveInt = 1024
    max_message_mb: PositiveInt = 64
    max_body_mb: PositiveInt = 1
    max_buffer_mb: PositiveInt = 384
    max_project_mb: PositiveInt = 512
    max_cache_mb: PositiveInt = 10240
    min_free_mb: PositiveInt = 1024
    max_logs_mb: PositiveInt = 256
    max_audit_mb: PositiveInt = 30
    session_idle_sec: Seconds = 300
    daemon_idle_sec: Seconds = 600
    client_timeout_sec: Seconds = 60
    image_timeout_sec: Seconds = 1800
    shutdown_timeout_sec: Seconds = 30
    healthy_after_sec: Seconds = 60
    list_cache_sec: Seconds = 300
    list_wait_sec: Seconds = 10
    http_session_idle_sec: Seconds = 1800


class InstallConfig(Model):
    """The `[install]` table, with the settings and resources of the sandboxes that install packages."""

    ca_file: AbsolutePath | None = None
    env: dict[VariableName, Text] = {}
    # Where other versions of Python and Node come from, and a list of Python's builds to use instead of uv's own.
    python_mirror: Text | None = None
    python_downloads: Text | None = None
    node_mirror: Text | None = None
    cpus: Cpus = 4
    memory_mb: Megabytes = 2048
    pids_limit: Pids = 1024
    disk_mb: Megabytes = 16384


class GateConfig(Model):
    """The `[gate]` table. A gate carries a session's connections to the hosts that it may reach."""

    max_connections: PositiveInt = 256
    proxy_resolves: bool = False


class HistoryConfig(Model):
    """The `[history]` table, which says how much is recorded about tool calls."""

    max_mb: PositiveInt = 10
    contents: bool = False


class LangBotConfig(Model):
    """The `[langbot]` table, which switches on the routes that LangBot uses."""

    enabled: bool = False
    profile: str = "langbot"


class RegistryConfig(Model):
    """The `[registry]` table, which names the MCP registry in which servers are found."""

    enabled: bool = True
    url: str = _OFFICIAL_REGISTRY
    # The name of the stored secret that has the token of a company's registry.
    token_secret: str | None = None

    @field_validator("url")
    @classmethod
    def _without_the_api_path(cls, url: str) -> str:
        """Companies publish their registry's address with and without the path of its API."""
        if not _is_web_address(url):
            raise ValueError("must be an address like 'https://registry.example.com'")
        parts = urlsplit(url)
        if "@" in parts.netloc or "?" in url or "#" in url:
            raise ValueError("must have no login, '?' or '#'; for a token, use token_secret")
        path = re.sub(r"/v0(\.1)?(/servers)?$", "", parts.path.rstrip("/"))
        return f"{parts.scheme}://{parts.netloc.lower()}{path}"

    @model_validator(mode="after")
    def _check_token(self) -> "RegistryConfig":
        if self.token_secret is None:
            return self
        if not re.fullmatch(SECRET_NAME, self.token_secret):
            raise ValueError("token_secret must be the name of a secret that `boxd secret set NAME` has stored")
        if "url" not in self.model_fields_set:
            raise ValueError("token_secret is for a registry of your own, so set url too")
        parts = urlsplit(self.url)
        if parts.scheme == "http" and parts.hostname not in ("localhost", "127.0.0.1"):
            raise ValueError("a token is not sent without TLS, so url must start with https://")
        return self

    @property
    def api_url(self) -> str:
        """Where the routes of the registry's API begin."""
        return f"{self.url}/v0.1"


class TlsConfig(Model):
    """The `[tls]` table, with the certificate for the TCP address."""

    cert_file: AbsolutePath
    key_file: AbsolutePath


class Config(Model):
    """The whole of boxd.toml. Every key has a default, so an empty file is valid."""

    backend: Literal["auto", "docker", "bubblewrap"] = "auto"
    docker_stdio: Literal["fifo", "exec"] = "fifo"
    listen: Annotated[str, AfterValidator(_check_address)] | None = None
    tls: TlsConfig | None = None
    log_format: Literal["text", "json"] = "text"
    allowed_hosts: list[Text] = []
    socket_group: Text | None = None
    allowed_mount_roots: list[AbsolutePath] = []
    default_profile: str = "default"
    allowed_profiles: list[str] | None = None
    image: Image | None = None
    base_image: Image | None = None
    limits: DaemonLimits = DaemonLimits()
    install: InstallConfig = InstallConfig()
    gate: GateConfig = GateConfig()
    history: HistoryConfig = HistoryConfig()
    langbot: LangBotConfig = LangBotConfig()
    registry: RegistryConfig = RegistryConfig()
    profiles: dict[str, Profile] = Field(default={}, validate_default=True)

    @field_validator("profiles", mode="before")
    @classmethod
    def _with_shipped_profiles(cls, own: Any) -> Any:
        return complete_profiles(own) if isinstance(own, dict) else own

    @model_validator(mode="after")
    def _check_profile_names(self) -> "Config":
        named = {
            "default_profile": [self.default_profile],
            "allowed_profiles": self.allowed_profiles,
            "langbot.profile": [self.langbot.profile],
        }
        for key, names in named.items():
            for name in names or ():
                if name not in self.profiles:
                    raise ValueError(f"{key}: there is no profile {name!r}; choose from {', '.join(self.profiles)}")
        return self

    @model_validator(mode="after")
    def _check_tls(self) -> "Config":
        if self.tls and not self.listen:
            raise ValueError("tls: it is for the TCP address, so set listen too")
        return self

    @model_validator(mode="after")
    def _check_langbot(self) -> "Config":
        if self.langbot.enabled and not self.listen:
            raise ValueError("langbot.enabled: LangBot connects over TCP, so set listen too, like '127.0.0.1:5410'")
        if self.langbot.enabled and self.langbot.profile not in self.offered_profiles:
            raise ValueError(f"allowed_profiles: it must have {self.langbot.profile!r}, which LangBot's requests get")
        return self

    @property
    def offered_profiles(self) -> set[str]:
        """The names of the profiles that a spec may choose."""
        if self.allowed_profiles is None:
            return set(self.profiles)
        return {*self.allowed_profiles, self.default_profile}


def read_config(path: Path, *, required: bool) -> Config:
    """Read and validate a config file. Raises InvalidConfigError."""
    return parse_config(read_config_text(path, required=required), path)


def read_config_text(path: Path, *, required: bool) -> str:
    """Return the text of a config file. A missing file counts as empty unless it is `required`."""
    try:
        return path.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InvalidConfigError(f"{path} is not UTF-8 text.", "Save it as UTF-8.") from None
    except OSError as error:
        # A broken link shows that a file was meant to be there, so it does not count as missing.
        is_missing = isinstance(error, FileNotFoundError) and not path.is_symlink()
        if is_missing and not required:
            return ""
        raise InvalidConfigError(
            f"Cannot read {path}: {error.strerror}.", "Check the path and its permissions."
        ) from None


def parse_config(text: str, path: Path) -> Config:
    """Validate the text of a config file. `path` is used only to name the file in errors."""
    try:
        return Config.model_validate(tomllib.loads(text))
    except tomllib.TOMLDecodeError as error:
        raise InvalidConfigError(f"{path} is not valid TOML: {error}.", "Correct that line.") from None
    except ValidationError as error:
        raise InvalidConfigError(f"{path}: {describe(error)}", "Correct that key in the file.") from None
