"""boxd's errors under the names by which LangBot tells its own apart."""

from typing import ClassVar

from boxd.errors import BoxdError, InvalidRequestError

_NAMES = {
    "capacity": "BoxCapacityExceededError",
    "backend_unavailable": "BoxBackendUnavailableError",
    **dict.fromkeys(
        ("invalid_request", "invalid_spec", "mount_not_allowed", "profile_violation"), "BoxValidationError"
    ),
}
_LOG_CHARS = 500


class _NamedError(InvalidRequestError):
    name: ClassVar[str]


class NoSessionError(_NamedError):
    name = "BoxSessionNotFoundError"


class SessionConflictError(_NamedError):
    name = "BoxSessionConflictError"


class NoProcessError(_NamedError):
    name = "BoxManagedProcessNotFoundError"


class ProcessGoneError(_NamedError):
    name = "BoxManagedProcessConflictError"


class CloudOnlyError(_NamedError):
    name = "BoxAdmissionError"

    def __init__(self, what: str) -> None:
        super().__init__(
            f"{what} is for LangBot Cloud, and boxd serves self-hosted LangBot only.",
            "Set box.admission.required to false in LangBot.",
        )


def name_of(error: BoxdError) -> str:
    return error.name if isinstance(error, _NamedError) else _NAMES.get(error.code, "BoxError")


def worded(error: BoxdError) -> str:
    """One line for LangBot's log. It says who speaks, since LangBot has settings of the same names."""
    printed = " ".join(error.log.split())[-_LOG_CHARS:]
    return f"boxd says: {error.message} {error.hint}" + f" Its log ends: {printed}" * bool(printed)
