"""Every error that boxd reports. Each has a code, a phase and a next step."""

import errno
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Self, get_args

from boxd.diagnostics import AllowRoot, Fix, fixes_from_json, with_fixes
from boxd.diagnostics import Phase as Phase

# The JSON-RPC code of them all. It is outside the range that JSON-RPC and MCP reserve.
BOXD_ERROR = -31000
# The key in a list's `_meta` under which a client is told which tools are held back.
HELD_TOOLS = "boxd/held"


class BoxdError(Exception):
    """A failure to tell a user about: `message` gives the cause, and `hint` what to do.

    The hint is `advice`, which is free text, and then a sentence for each of the typed `fixes`.
    """

    code: ClassVar[str]
    status: ClassVar[int] = 502
    phase: Phase = "policy"

    def __init__(
        self, message: str, advice: str = "", *, fixes: Iterable[Fix] = (), phase: Phase | None = None, log: str = ""
    ) -> None:
        super().__init__(message)
        self.message = message
        self.advice = advice
        self.fixes = tuple(fixes)
        self.log = log
        # Stands in for the hint before a caller who may not read logs.
        self.public_hint: str | None = None
        if phase:
            self.phase = phase

    @property
    def hint(self) -> str:
        return with_fixes(self.advice, self.fixes)

    @property
    def is_refusal(self) -> bool:
        """Whether policy, rights or a limit stood in the way, rather than a mistake or a fault."""
        return self.status in (401, 403, 413) or isinstance(self, CapacityError | DisabledError)

    @classmethod
    def worded(cls, message: str, advice: str, *, fixes: Iterable[Fix] = (), phase: Phase, log: str = "") -> Self:
        """An error of this kind in these words, whatever the kind's own constructor takes."""
        error = cls.__new__(cls)
        BoxdError.__init__(error, message, advice, fixes=fixes, phase=phase, log=log)
        return error

    def shown(self, *, with_log: bool) -> Self:
        """The error for a caller who may read logs, or for one who may not.

        A fix holds more of the spec and the profile than its sentence does, so the latter gets only the sentence.
        """
        return self if with_log else self.worded(self.message, self.public_hint or self.hint, phase=self.phase)

    def as_json(self) -> dict[str, Any]:
        data: dict[str, Any] = {
            "code": self.code,
            "phase": self.phase,
            "message": self.message,
            "hint": self.hint,
            "log": self.log,
        }
        if self.fixes:
            data["advice"] = self.advice
            data["fixes"] = [fix.as_json() for fix in self.fixes]
        return data


class InvalidRequestError(BoxdError):
    code, status = "invalid_request", 400


class InvalidArgumentsError(BoxdError):
    code, status = "invalid_arguments", 400

    def __init__(self, message: str) -> None:
        super().__init__(message, 'Give them as an object, like {"name": "value"}.')


class InvalidSpecError(BoxdError):
    code, status = "invalid_spec", 400


class InvalidConfigError(BoxdError):
    code, status = "invalid_config", 400


class UnauthorizedError(BoxdError):
    code, status = "unauthorized", 401


class ForbiddenError(BoxdError):
    code, status = "forbidden", 403


class NotFoundError(BoxdError):
    code, status = "not_found", 404


class ConflictError(BoxdError):
    code, status = "conflict", 409


class DisabledError(BoxdError):
    code, status = "disabled", 409


class MountNotAllowedError(BoxdError):
    code, status = "mount_not_allowed", 403


class OutsideRootsError(MountNotAllowedError):
    def __init__(self, message: str, directory: str) -> None:
        super().__init__(message, fixes=[AllowRoot(directory, purpose="If servers may be given it")])
        self.directory = directory


class ProfileViolationError(BoxdError):
    code, status = "profile_violation", 403


class SecretUnavailableError(BoxdError):
    code, status = "secret_unavailable", 409


class MessageTooLargeError(BoxdError):
    code, status, phase = "message_too_large", 413, "run"


class CapacityError(BoxdError):
    code, status, phase = "capacity", 503, "session"


class BackendUnavailableError(BoxdError):
    code, status, phase = "backend_unavailable", 503, "session"


class ImageUnavailableError(BoxdError):
    code, phase = "image_unavailable", "image"


class SessionFailedError(BoxdError):
    code, phase = "session_failed", "session"


class StageFailedError(BoxdError):
    code, phase = "stage_failed", "stage"


class InstallFailedError(BoxdError):
    code, phase = "install_failed", "install"


class StartupTimeoutError(BoxdError):
    code, status, phase = "startup_timeout", 504, "start"


class ProcessExitedError(BoxdError):
    code, phase = "process_exited", "run"


class OutOfMemoryError(ProcessExitedError):
    code = "out_of_memory"


class RemoteFailedError(BoxdError):
    code, phase = "remote_failed", "run"


class ProtocolError(BoxdError):
    """The server said what MCP does not allow, or answered a request of boxd's own with an error."""

    code, phase = "mcp_error", "run"


class ToolTimeoutError(BoxdError):
    code, status, phase = "tool_timeout", 504, "run"


class StillListingError(BoxdError):
    code, status, phase = "starting", 503, "start"

    def __init__(self) -> None:
        super().__init__("It has not listed what it has yet.", "It goes on starting, so ask again in a moment.")


class ToolHeldError(BoxdError):
    code, status = "tool_held", 403


class StoppedError(BoxdError):
    """boxd ended the process on purpose."""

    code, status, phase = "stopped", 503, "run"


class ShuttingDownError(StoppedError):
    def __init__(self) -> None:
        super().__init__("The daemon is shutting down.", "Connect again once it is back.")


class InputEndedError(StoppedError):
    def __init__(self) -> None:
        super().__init__("The client's input has ended.", "Connect again for a new process.")


class DiskFullError(BoxdError):
    code, status = "disk_full", 507

    def __init__(self, phase: Phase | None = None) -> None:
        super().__init__(
            "The disk that holds boxd's state is full.",
            "Free some space, as `boxd gc` does, and try again. Nothing that was saved is damaged.",
            phase=phase,
        )


class InternalError(BoxdError):
    code, status, phase = "internal", 500, "run"

    def __init__(self, cause: BaseException, phase: Phase | None = None) -> None:
        # Only the operating system's own wording is quoted: other exceptions may hold a server's `env`.
        detail = f": {cause.strerror}" if isinstance(cause, OSError) and cause.strerror else ""
        super().__init__(
            f"boxd failed unexpectedly ({type(cause).__name__}{detail}).",
            "The daemon's output has the details.",
            phase=phase,
        )


def from_json(data: Mapping[str, Any]) -> BoxdError | None:
    """The error that `as_json` wrote. None if that is not what it is."""
    kinds, texts = BoxdError.__subclasses__(), [data.get(key) for key in ("message", "hint", "log")]
    kinds += [inner for kind in kinds for inner in kind.__subclasses__()]
    kind = next((kind for kind in kinds if kind.code == data.get("code")), None)
    if kind is None or data.get("phase") not in get_args(Phase) or not all(isinstance(text, str) for text in texts):
        return None
    fixes = fixes_from_json(data.get("fixes"))
    if fixes and isinstance(data.get("advice"), str):
        return kind.worded(data["message"], data["advice"], fixes=fixes, phase=data["phase"], log=data["log"])
    return kind.worded(data["message"], data["hint"], phase=data["phase"], log=data["log"])


def is_disk_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def explained(error: BaseException, phase: Phase | None = None) -> BoxdError:
    """Any exception, as one to show."""
    if isinstance(error, BoxdError):
        return error
    return DiskFullError(phase) if is_disk_full(error) else InternalError(error, phase)
