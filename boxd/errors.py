"""Every error that boxd reports. Each has a code, a phase and a next step."""

import errno
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, ClassVar, Self, get_args

from boxd.diagnostics import AllowRoot, Fix, LogIn, fixes_from_json, with_fixes
from boxd.diagnostics import Phase as Phase

# The JSON-RPC error code of every error below. It is outside the range that JSON-RPC and MCP reserve.
BOXD_ERROR = -31000
# The key in a list's `_meta` under which a client is told which tools are held back.
HELD_TOOLS = "boxd/held"
# The `data` of the JSON-RPC error for a call of a disabled tool, whose code a server may use too.
TOOL_DISABLED = "boxd/tool_disabled"


class BoxdError(Exception):
    """A failure to tell a user about: `message` gives the cause, and `hint` what to do.

    The hint is `advice`, which is free text, and then a sentence for each of the typed `fixes`.
    """

    # The stable name by which programs and the docs know this kind of error.
    code: ClassVar[str]
    # The HTTP status of a reply that carries it.
    status: ClassVar[int] = 502
    # The step of a server's life at which it happened. An instance may override its class's.
    phase: Phase = "policy"

    def __init__(
        self, message: str, advice: str = "", *, fixes: Iterable[Fix] = (), phase: Phase | None = None, log: str = ""
    ) -> None:
        super().__init__(message)
        self.message = message
        self.advice = advice
        self.fixes = tuple(fixes)
        self.log = log
        # If this is set, a caller who may not read logs gets it instead of the hint.
        self.public_hint: str | None = None
        if phase:
            self.phase = phase

    @property
    def hint(self) -> str:
        """What to do about the error, as text."""
        return with_fixes(self.advice, self.fixes)

    @property
    def text_for_clients(self) -> str:
        """What an editor or a model is told. They show one text, and no other field of the error."""
        return self.message

    @property
    def is_refusal(self) -> bool:
        """Whether policy, rights or a limit stood in the way, rather than a mistake or a fault."""
        return self.status in (401, 403, 413, 429) or isinstance(self, CapacityError | DisabledError)

    @classmethod
    def worded(cls, message: str, advice: str, *, fixes: Iterable[Fix] = (), phase: Phase, log: str = "") -> Self:
        """Make an error of this class with the given wording, bypassing the subclass's own constructor."""
        error = cls.__new__(cls)
        BoxdError.__init__(error, message, advice, fixes=fixes, phase=phase, log=log)
        return error

    def shown(self, *, with_log: bool) -> Self:
        """Return the error as a caller may see it. `with_log` says whether that caller may read logs.

        A typed fix holds more of the spec and the profile than its sentence does, so a caller who may not read logs
        gets only the sentence.
        """
        if with_log:
            return self
        return self.worded(self.message, self.public_hint or self.hint, phase=self.phase)

    def as_json(self) -> dict[str, Any]:
        """Return the error as the API sends it. `from_json` reads it back."""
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
    """A request is malformed."""

    code = "invalid_request"
    status = 400


class InvalidArgumentsError(BoxdError):
    """The arguments of a tool call are not a JSON object."""

    code = "invalid_arguments"
    status = 400

    def __init__(self, message: str) -> None:
        super().__init__(message, 'Give them as an object, like {"name": "value"}.')


class InvalidSpecError(BoxdError):
    """The spec of a server or an agent has a mistake."""

    code = "invalid_spec"
    status = 400


class InvalidConfigError(BoxdError):
    """A config file, of boxd or of an MCP client, cannot be read or has a mistake."""

    code = "invalid_config"
    status = 400


class UnauthorizedError(BoxdError):
    """The caller did not prove who it is."""

    code = "unauthorized"
    status = 401


class ForbiddenError(BoxdError):
    """The caller may not do what it asked for."""

    code = "forbidden"
    status = 403


class NotFoundError(BoxdError):
    """Something that the request names does not exist."""

    code = "not_found"
    status = 404


def no_such_agent(name: str) -> NotFoundError:
    """Return the error for a request that names an agent that is not saved."""
    return NotFoundError(
        f"There is no agent named {name!r}.", "`boxd agent ls` lists them, and `boxd agent set` saves one."
    )


class ConflictError(BoxdError):
    """The request does not fit the present state, as when a name is taken."""

    code = "conflict"
    status = 409


class DisabledError(BoxdError):
    """What the request names is switched off."""

    code = "disabled"
    status = 409


class MountNotAllowedError(BoxdError):
    """A spec asks for a host path that a server may not be given."""

    code = "mount_not_allowed"
    status = 403


class OutsideRootsError(MountNotAllowedError):
    """A spec asks for a host path outside the allowed mount roots. Allowing `directory` would fix it."""

    def __init__(self, message: str, directory: str) -> None:
        super().__init__(message, fixes=[AllowRoot(directory, purpose="If servers may be given it")])
        self.directory = directory


class ProfileViolationError(BoxdError):
    """A spec asks for more than its profile allows."""

    code = "profile_violation"
    status = 403


class SecretUnavailableError(BoxdError):
    """A spec refers to a secret that it cannot be given."""

    code = "secret_unavailable"
    status = 409


class MessageTooLargeError(BoxdError):
    """A message or a request body is over its size limit."""

    code = "message_too_large"
    status = 413
    phase = "run"


class CapacityError(BoxdError):
    """The daemon has reached one of its limits, such as the number of sessions."""

    code = "capacity"
    status = 503
    phase = "session"


class RateLimitedError(BoxdError):
    """An agent has made more calls than its `calls_per_minute` allows, or has started too many logins."""

    code = "rate_limited"
    status = 429
    phase = "run"
    # The seconds until the agent may call again.
    retry_after_sec = 1

    def as_json(self) -> dict[str, Any]:
        return super().as_json() | {"retry_after_sec": self.retry_after_sec}


class BackendUnavailableError(BoxdError):
    """The backend that makes sandboxes is missing or does not answer."""

    code = "backend_unavailable"
    status = 503
    phase = "session"


class ImageUnavailableError(BoxdError):
    """An image could not be found, pulled or built."""

    code = "image_unavailable"
    phase = "image"


class SessionFailedError(BoxdError):
    """The backend could not make a sandbox or keep it running."""

    code = "session_failed"
    phase = "session"


class StageFailedError(BoxdError):
    """The server's project could not be copied for the sandbox."""

    code = "stage_failed"
    phase = "stage"


class InstallFailedError(BoxdError):
    """The server's packages could not be installed."""

    code = "install_failed"
    phase = "install"
    # The range of versions that the installer said a package needs, under the keys "python" and "node".
    unmet_runtimes: Mapping[str, str] = {}


class StartupTimeoutError(BoxdError):
    """The server did not become ready in time."""

    code = "startup_timeout"
    status = 504
    phase = "start"


class ProcessExitedError(BoxdError):
    """The server's process ended by itself."""

    code = "process_exited"
    phase = "run"


class OutOfMemoryError(ProcessExitedError):
    """The server's process was killed for using more memory than it may."""

    code = "out_of_memory"


class RemoteFailedError(BoxdError):
    """A remote server could not be reached, or its connection failed."""

    code = "remote_failed"
    phase = "run"


class RegistryUnavailableError(BoxdError):
    """The MCP registry could not be reached, refused boxd, or did not answer like a registry."""

    code = "registry_unavailable"


class LoginRequiredError(BoxdError):
    """A server wants a login, which only a person can give.

    Its status is not 401, which would say that the caller's token for boxd is wrong.
    """

    code = "login_required"
    status = 409
    phase = "run"

    @property
    def text_for_clients(self) -> str:
        """It has the hint, since their user is the one who must log in."""
        return f"{self.message} {self.hint}"

    def for_agent(self, agent: str | None) -> Self:
        """Return the error with the fix that logs this agent in."""
        fixes = [replace(fix, agent=agent) if isinstance(fix, LogIn) else fix for fix in self.fixes]
        return self.worded(self.message, self.advice, fixes=fixes, phase=self.phase, log=self.log)


class LoginFailedError(BoxdError):
    """A login that was started has been denied, has expired, or has brought no tokens."""

    code = "login_failed"
    status = 400


class ProtocolError(BoxdError):
    """The server said what MCP does not allow, or answered a request of boxd's own with an error."""

    code = "mcp_error"
    phase = "run"


class ServerFrozenError(BoxdError):
    """A shared process answered nothing any more, and was killed."""

    code = "server_frozen"
    status = 504
    phase = "run"


class ToolTimeoutError(BoxdError):
    """A tool call was not answered in time."""

    code = "tool_timeout"
    status = 504
    phase = "run"


class StillListingError(BoxdError):
    """The server is still starting, and has not yet said what it offers."""

    code = "starting"
    status = 503
    phase = "start"

    def __init__(self) -> None:
        super().__init__("It has not listed what it has yet.", "It goes on starting, so ask again in a moment.")


class ToolHeldError(BoxdError):
    """A tool is held back until someone approves it."""

    code = "tool_held"
    status = 403


class StoppedError(BoxdError):
    """boxd ended the process on purpose."""

    code = "stopped"
    status = 503
    phase = "run"


class ShuttingDownError(StoppedError):
    """The daemon is stopping, and its processes stop with it."""

    def __init__(self) -> None:
        super().__init__("The daemon is shutting down.", "Connect again once it is back.")


class InputEndedError(StoppedError):
    """The client closed its input, so its process was stopped."""

    def __init__(self) -> None:
        super().__init__("The client's input has ended.", "Connect again for a new process.")


class DiskFullError(BoxdError):
    """The disk that holds the daemon's state has no space left."""

    code = "disk_full"
    status = 507

    def __init__(self, phase: Phase | None = None) -> None:
        super().__init__(
            "The disk that holds boxd's state is full.",
            "Free some space, as `boxd gc` does, and try again. Nothing that was saved is damaged.",
            phase=phase,
        )


class DamagedError(BoxdError):
    """The database, one of its records or a backup is not as boxd wrote it."""

    code = "damaged"
    status = 409


class DiskLimitError(BoxdError):
    """A server's files take more of the disk than its `disk_mb` allows."""

    code = "disk_limit"
    status = 507
    phase = "run"


class NotReadyError(BoxdError):
    """The daemon could not save an edit or start a server now, because of its state or its disk."""

    code = "not_ready"
    status = 503


class InternalError(BoxdError):
    """An exception that boxd did not expect."""

    code = "internal"
    status = 500
    phase = "run"

    def __init__(self, cause: BaseException, phase: Phase | None = None) -> None:
        # Only the operating system's own wording is quoted: other exceptions may hold a server's `env`.
        detail = f": {cause.strerror}" if isinstance(cause, OSError) and cause.strerror else ""
        super().__init__(
            f"boxd failed unexpectedly ({type(cause).__name__}{detail}).",
            "The daemon's output has the details.",
            phase=phase,
        )


def from_json(data: Mapping[str, Any]) -> BoxdError | None:
    """Read an error that `BoxdError.as_json` wrote. Return None if `data` is anything else."""
    error_class = _class_with_code(data.get("code"))
    has_phase = data.get("phase") in get_args(Phase)
    has_texts = all(isinstance(data.get(key), str) for key in ("message", "hint", "log"))
    if error_class is None or not has_phase or not has_texts:
        return None

    fixes = fixes_from_json(data.get("fixes"))
    if fixes and isinstance(data.get("advice"), str):
        return error_class.worded(data["message"], data["advice"], fixes=fixes, phase=data["phase"], log=data["log"])
    error = error_class.worded(data["message"], data["hint"], phase=data["phase"], log=data["log"])
    if isinstance(error, RateLimitedError) and isinstance(data.get("retry_after_sec"), int):
        error.retry_after_sec = data["retry_after_sec"]
    return error


def _class_with_code(code: object) -> type[BoxdError] | None:
    """Find the most general class with this code. A subclass often inherits its parent's code."""
    children = BoxdError.__subclasses__()
    grandchildren = [grandchild for child in children for grandchild in child.__subclasses__()]
    for error_class in children + grandchildren:
        if error_class.code == code:
            return error_class
    return None


def is_disk_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def as_boxd_error(error: BaseException, phase: Phase | None = None) -> BoxdError:
    """Turn any exception into an error that can be shown to a user."""
    if isinstance(error, BoxdError):
        return error
    if is_disk_full(error):
        return DiskFullError(phase)
    return InternalError(error, phase)
