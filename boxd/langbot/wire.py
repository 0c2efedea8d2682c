"""What LangBot sends, and the ids that both sides compute."""

import hashlib
import re
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, ValidationError, model_validator

from boxd.errors import InvalidRequestError
from boxd.model.base import AbsolutePath, Model, Text, describe
from boxd.model.server import scalar_as_text
from boxd.policy.paths import normal, within

M = TypeVar("M", bound=BaseModel)

# What LangBot sends when its operator has named no image.
USUAL_IMAGE = "rockchin/langbot-sandbox:latest"
SKILLS = "/opt/langbot-artifacts"
MAX_TIMEOUT_SEC = 3600
# A session's id stands for these for as long as it lives.
_SETTINGS = (
    *("network", "image", "host_path", "host_path_mode", "mount_path", "persistent"),
    *("cpus", "memory_mb", "pids_limit", "read_only_rootfs", "workspace_quota_mb"),
)


def _safe(name: str) -> str:
    if not (safe := re.sub(r"[^A-Za-z0-9_.-]+", "-", name.strip()).strip("-")):
        raise ValueError("must have a letter or a digit")
    return safe


def _script(text: str) -> str:
    if b"\0" in text.encode():
        raise ValueError("must not contain a NUL character")
    return text.strip()


def label_for(name: str) -> str:
    """What boxd's logs and `boxd ps` call a process or a session of LangBot's. A UUID just fits."""
    return "langbot-" + re.sub(r"[^A-Za-z0-9_.-]+", "-", name)[:36]


InstanceId = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._:-]{0,127}$")]
Id = Annotated[Text, Field(min_length=1, max_length=256)]
SessionId = Annotated[Id, AfterValidator(_safe)]
Path = Annotated[AbsolutePath, AfterValidator(normal)]
Value = Annotated[Text, BeforeValidator(scalar_as_text)]
Mode = Literal["rw", "ro", "none"]


class Instance(BaseModel):
    instance_uuid: InstanceId


class Context(Instance):
    workspace_uuid: Id
    placement_generation: Annotated[int, Field(ge=1, lt=2**63)]

    @property
    def namespace(self) -> str:
        return "ws-" + hashlib.sha256(f"{self.instance_uuid}\0{self.workspace_uuid}".encode()).hexdigest()[:24]

    @property
    def prefix(self) -> str:
        """With a session's id after it, this is the id in the relay's path."""
        return f"{self.namespace}-g{self.placement_generation}-"


class ExtraMount(Model):
    host_path: Path
    mount_path: Path
    mode: Mode = "rw"
    content_digest: Annotated[str, Field(pattern=r"^sha256:[0-9a-f]{64}$")] | None = None
    manifest_path: Text | None = None

    @property
    def skill(self) -> str | None:
        """Its name under SKILLS."""
        return self.content_digest[7:] if self.content_digest and within(self.mount_path, SKILLS) else None

    @model_validator(mode="after")
    def _skills_are_as_named(self) -> "ExtraMount":
        if within(self.mount_path, SKILLS) and (self.mount_path, self.mode) != (f"{SKILLS}/{self.skill}", "ro"):
            raise ValueError(f"a mount in {SKILLS} must be ro, and be named by its content_digest")
        return self


class SessionSpec(Model):
    session_id: SessionId
    cmd: Annotated[str, AfterValidator(_script)] = ""
    workdir: Path | None = None
    timeout_sec: Annotated[float, Field(gt=0, le=MAX_TIMEOUT_SEC)] = 30
    env: dict[str, Value] = {}
    network: Literal["on", "off"] = "off"
    image: Text = USUAL_IMAGE
    host_path: Path | None = None
    host_path_mode: Mode = "rw"
    mount_path: Path = "/workspace"
    extra_mounts: Annotated[list[ExtraMount], Field(max_length=256)] = []
    persistent: bool = False
    cpus: Annotated[float, Field(gt=0)] = 1.0
    memory_mb: Annotated[int, Field(ge=32)] = 512
    pids_limit: Annotated[int, Field(ge=1)] = 128
    read_only_rootfs: bool = True
    workspace_quota_mb: Annotated[int, Field(ge=0)] = 0

    @model_validator(mode="before")
    @classmethod
    def _blank_is_unset(cls, data: Any) -> Any:
        optional = ("workdir", "image", "host_path")
        return {key: value for key, value in data.items() if value != "" or key not in optional}

    @model_validator(mode="after")
    def _works_in_the_workspace(self) -> "SessionSpec":
        if self.workspace and self.workdir and not within(self.workdir, self.mount_path):
            raise ValueError(f"workdir: must be in {self.mount_path}")
        return self

    @property
    def workspace(self) -> str | None:
        """The host directory that is mounted."""
        return None if self.host_path_mode == "none" else self.host_path

    @property
    def other_mounts(self) -> list[tuple[str, str, Mode]]:
        """Those beside the workspace and the skills."""
        return sorted((each.host_path, each.mount_path, each.mode) for each in self.extra_mounts if not each.skill)

    @property
    def settings(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in _SETTINGS}


class ProcessSpec(Model):
    process_id: Id = "default"
    command: Annotated[Text, Field(min_length=1)]
    args: list[Value] = []
    env: dict[str, Value] = {}
    cwd: Path = "/workspace"
    memory_mb: Annotated[int, Field(ge=0)] = 0


class Naming(BaseModel):
    session_id: SessionId
    process_id: Id = "default"


class Start(Naming):
    spec: ProcessSpec


def read(model: type[M], data: object) -> M:
    try:
        return model.model_validate(data)
    except ValidationError as error:
        raise InvalidRequestError(
            describe(error), "Correct that setting in LangBot, whose version 4.11 boxd serves."
        ) from None
