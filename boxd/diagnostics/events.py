"""What a client is told while a server starts and runs: its progress, warnings and output."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Literal

from boxd.diagnostics.notices import Notice

Phase = Literal["policy", "image", "session", "stage", "install", "start", "run"]


class Step(StrEnum):
    """What a progress event tells of."""

    IMAGE_READY = "image_ready"
    STAGING = "staging"
    INSTALLING = "installing"
    # A line from a pull, a build or an install.
    LOG_LINE = "log_line"
    DEPENDENCIES_READY = "dependencies_ready"
    SESSION_READY = "session_ready"
    STARTING = "starting"
    CONNECTING = "connecting"
    WAS_WARM = "was_warm"
    ANSWERED = "answered"


@dataclass(frozen=True)
class ProgressEvent:
    """A start has come to a step."""

    phase: Phase
    step: Step
    message: str

    def as_json(self) -> dict[str, Any]:
        return {"event": "progress", "phase": self.phase, "step": self.step, "message": self.message}


@dataclass(frozen=True)
class WarningEvent:
    """A warning about a server that is starting or running."""

    phase: Phase
    notice: Notice

    def as_json(self) -> dict[str, Any]:
        return {"event": "warning", "phase": self.phase, **self.notice.as_json()}


@dataclass(frozen=True)
class OutputEvent:
    """Lines that a server wrote to its stderr."""

    lines: tuple[str, ...]

    def as_json(self) -> dict[str, Any]:
        return {"event": "output", "lines": list(self.lines)}


Event = ProgressEvent | WarningEvent | OutputEvent
