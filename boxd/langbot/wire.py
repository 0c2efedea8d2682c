"""The models of what LangBot sends, and the ids and formats on which both sides must agree."""

import hashlib
import re
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, ValidationError, model_validator

from boxd.errors import InvalidRequestError, UnauthorizedError
from boxd.model.base import AbsolutePath, Model, Text, describe
from boxd.model.server import scalar_as_text
from boxd.policy.paths import is_within, normalize

ModelT = TypeVar("ModelT", bound=BaseModel)

# The `data` of a request or of a reply.
Payload = dict[str, Any]

# LangBot asks for this image when its operator has named none.
LANGBOT_DEFAULT_IMAGE = "rockchin/langbot-sandbox:latest"
# Where a sandbox sees the agent's skills. A skill is a directory of instructions and scripts.
SKILLS_DIRECTORY = "/opt/langbot-artifacts"
DEFAULT_PROCESS_ID = "default"

_MAX_TIMEOUT_SEC = 3600
# A UUID just fits.
_MAX_ID_CHARS_IN_LABEL = 36
_NAMESPACE_DIGITS = 24
_UNSAFE_IN_A_NAME = re.compile(r"[^A-Za-z0-9_.-]+")

# The keys of a session that cannot change for as long as it lives.
_FIXED_KEYS = (
    "network",
    "image",
    "host_path",
    "host_path_mode",
    "mount_path",
    "persistent",
    "cpus",
    "memory_mb",
    "pids_limit",
    "read_only_rootfs",
    "workspace_quota_mb",
)
# For these keys of a session, an empty string means that the key is not set.
_KEYS_THAT_MAY_BE_BLANK = ("workdir", "image", "host_path")
_HEADERS_BY_FIELD = {
    "instance_uuid": "X-LangBot-Instance-Id",
    "workspace_uuid": "X-LangBot-Workspace-Id",
    "placement_generation": "X-LangBot-Placement-Generation",
}


def _normalize_session_id(session_id: str) -> str:
    normalized = _UNSAFE_IN_A_NAME.sub("-", session_id.strip()).strip("-")
    if not normalized:
        raise ValueError("must have a letter or a digit")
    return normalized


def _check_script(script: str) -> str:
    if b"\0" in script.encode():
        raise ValueError("must not contain a NUL character")
    return script.strip()


InstanceId = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._:-]{0,127}$")]
Id = Annotated[Text, Field(min_length=1, max_length=256)]
SessionId = Annotated[Id, AfterValidator(_normalize_session_id)]
NormalPath = Annotated[AbsolutePath, AfterValidator(normalize)]
ScalarText = Annotated[Text, BeforeValidator(scalar_as_text)]
MountMode = Literal["rw", "ro", "none"]


class LangBotInstance(BaseModel):
    """One installation of LangBot, as the headers of its control socket name it."""

    instance_uuid: InstanceId


class WorkspaceContext(LangBotInstance):
    """The workspace that a request is for. LangBot keeps the bots of each of its tenants in a workspace."""

    workspace_uuid: Id
    # LangBot counts this up each time that it moves the workspace.
    placement_generation: Annotated[int, Field(ge=1, lt=2**63)]

    @property
    def namespace(self) -> str:
        """The id of the workspace, which is the same in every generation. LangBot computes it in the same way."""
        identity = f"{self.instance_uuid}\0{self.workspace_uuid}"
        digest = hashlib.sha256(identity.encode()).hexdigest()
        return f"ws-{digest[:_NAMESPACE_DIGITS]}"

    @property
    def session_prefix(self) -> str:
        """The start of the full id of each session in this generation of the workspace."""
        return f"{self.namespace}-g{self.placement_generation}-"

    def full_session_id(self, session_id: str) -> str:
        """Return the id that is unique among all workspaces. The path of a relay socket names a session by it."""
        return self.session_prefix + session_id


class ExtraMount(Model):
    """A host directory that a session sees beside its workspace. It is either a skill or an ordinary mount."""

    host_path: NormalPath
    mount_path: NormalPath
    mode: MountMode = "rw"
    content_digest: Annotated[str, Field(pattern=r"^sha256:[0-9a-f]{64}$")] | None = None
    manifest_path: Text | None = None

    @property
    def skill_name(self) -> str | None:
        """The name of its directory in `SKILLS_DIRECTORY`, or None if it is not a skill."""
        if self.content_digest and is_within(self.mount_path, SKILLS_DIRECTORY):
            return self.content_digest.removeprefix("sha256:")
        return None

    @model_validator(mode="after")
    def _check_skill(self) -> Self:
        if not is_within(self.mount_path, SKILLS_DIRECTORY):
            return self
        if self.mode != "ro" or self.mount_path != f"{SKILLS_DIRECTORY}/{self.skill_name}":
            raise ValueError(f"a mount in {SKILLS_DIRECTORY} must be ro, and be named by its content_digest")
        return self


class SessionSpec(Model):
    """A request to create a session, or to run a command in one. Each command repeats all of its session's settings."""

    session_id: SessionId
    cmd: Annotated[str, AfterValidator(_check_script)] = ""
    workdir: NormalPath | None = None
    timeout_sec: Annotated[float, Field(gt=0, le=_MAX_TIMEOUT_SEC)] = 30
    env: dict[str, ScalarText] = {}
    network: Literal["on", "off"] = "off"
    image: Text = LANGBOT_DEFAULT_IMAGE
    host_path: NormalPath | None = None
    host_path_mode: MountMode = "rw"
    mount_path: NormalPath = "/workspace"
    extra_mounts: Annotated[list[ExtraMount], Field(max_length=256)] = []
    persistent: bool = False
    cpus: Annotated[float, Field(gt=0)] = 1.0
    memory_mb: Annotated[int, Field(ge=32)] = 512
    pids_limit: Annotated[int, Field(ge=1)] = 128
    read_only_rootfs: bool = True
    workspace_quota_mb: Annotated[int, Field(ge=0)] = 0

    @model_validator(mode="before")
    @classmethod
    def _drop_blank_keys(cls, data: Any) -> Any:
        blank_keys = [key for key in _KEYS_THAT_MAY_BE_BLANK if data.get(key) == ""]
        return {key: value for key, value in data.items() if key not in blank_keys}

    @model_validator(mode="after")
    def _check_workdir(self) -> Self:
        if self.workspace and self.workdir and not is_within(self.workdir, self.mount_path):
            raise ValueError(f"workdir: must be in {self.mount_path}")
        return self

    @property
    def workspace(self) -> str | None:
        """The host directory that is mounted at `mount_path`, if any is."""
        return None if self.host_path_mode == "none" else self.host_path

    @property
    def ordinary_mounts(self) -> list[ExtraMount]:
        """The extra mounts that are not skills, in an order that does not depend on the request's."""
        mounts = [mount for mount in self.extra_mounts if not mount.skill_name]
        return sorted(mounts, key=lambda mount: (mount.host_path, mount.mount_path, mount.mode))

    @property
    def fixed_settings(self) -> Payload:
        """The settings that cannot change for as long as the session lives, apart from `ordinary_mounts`."""
        return {key: getattr(self, key) for key in _FIXED_KEYS}


class ProcessSpec(Model):
    """An MCP server that LangBot wants to run as a managed process."""

    process_id: Id = DEFAULT_PROCESS_ID
    command: Annotated[Text, Field(min_length=1)]
    args: list[ScalarText] = []
    env: dict[str, ScalarText] = {}
    cwd: NormalPath = "/workspace"
    # Zero asks for the session's limit.
    memory_mb: Annotated[int, Field(ge=0)] = 0


class ActionTarget(BaseModel):
    """The session that an action is about, and for some actions one of its managed processes."""

    session_id: SessionId
    process_id: Id = DEFAULT_PROCESS_ID


class StartProcessAction(ActionTarget):
    """A request to start a managed process in a session."""

    spec: ProcessSpec


def parse_payload(model: type[ModelT], data: object) -> ModelT:
    """Read a part of a request into a model, or raise `InvalidRequestError`."""
    try:
        return model.model_validate(data)
    except ValidationError as error:
        raise InvalidRequestError(
            describe(error), "Correct that setting in LangBot, whose version 4.11 boxd serves."
        ) from None


def parse_headers(model: type[ModelT], headers: Mapping[str, str]) -> ModelT:
    """Read a `LangBotInstance` or a `WorkspaceContext` from a socket's headers, or raise `UnauthorizedError`."""
    header_names = {field: _HEADERS_BY_FIELD[field] for field in model.model_fields}
    values = {field: headers.get(name) for field, name in header_names.items()}
    try:
        return model.model_validate(values)
    except ValidationError:
        listed = ", ".join(header_names.values())
        raise UnauthorizedError(
            f"One of these headers is missing or not valid: {listed}.", "Send LangBot's own."
        ) from None


def format_time(timestamp: float) -> str:
    """Format seconds since the epoch as LangBot expects a time in a reply."""
    return datetime.fromtimestamp(timestamp, UTC).isoformat()


def label_for(langbot_id: str) -> str:
    """Return the name under which `boxd ps` and `boxd logs` show one of LangBot's sessions or processes."""
    safe_id = _UNSAFE_IN_A_NAME.sub("-", langbot_id)
    return f"langbot-{safe_id[:_MAX_ID_CHARS_IN_LABEL]}"
