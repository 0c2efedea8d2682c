"""Errors as LangBot expects them. It tells one kind from another by the name of an exception class of its own."""

from typing import ClassVar

from boxd.errors import BoxdError, InvalidRequestError

_LANGBOT_NAMES_BY_CODE = {
    "capacity": "BoxCapacityExceededError",
    "backend_unavailable": "BoxBackendUnavailableError",
    "invalid_request": "BoxValidationError",
    "invalid_spec": "BoxValidationError",
    "mount_not_allowed": "BoxValidationError",
    "profile_violation": "BoxValidationError",
}
_GENERAL_LANGBOT_NAME = "BoxError"
_MAX_LOG_CHARS = 500


class _LangBotRequestError(InvalidRequestError):
    """An invalid request for which LangBot has a more exact name than boxd has a code."""

    langbot_name: ClassVar[str]


class NoSessionError(_LangBotRequestError):
    """The request names a session that does not exist."""

    langbot_name = "BoxSessionNotFoundError"


class SessionConflictError(_LangBotRequestError):
    """The request names a session that was created with other settings."""

    langbot_name = "BoxSessionConflictError"


class NoProcessError(_LangBotRequestError):
    """The request names a managed process that its session does not have."""

    langbot_name = "BoxManagedProcessNotFoundError"


class ProcessGoneError(_LangBotRequestError):
    """LangBot has tried to attach to a managed process that has exited."""

    langbot_name = "BoxManagedProcessConflictError"


class CloudOnlyError(_LangBotRequestError):
    """The request is for a feature that only LangBot Cloud uses."""

    langbot_name = "BoxAdmissionError"

    def __init__(self, feature: str) -> None:
        super().__init__(
            f"{feature} is for LangBot Cloud, and boxd serves self-hosted LangBot only.",
            "Set box.admission.required to false in LangBot.",
        )


def langbot_error_name(error: BoxdError) -> str:
    """Return the name of LangBot's exception class for this kind of error."""
    if isinstance(error, _LangBotRequestError):
        return error.langbot_name
    return _LANGBOT_NAMES_BY_CODE.get(error.code, _GENERAL_LANGBOT_NAME)


def langbot_error_message(error: BoxdError) -> str:
    """Word an error as one line for LangBot's log.

    LangBot has settings with the same names as boxd's, so the line says that it comes from boxd.
    """
    message = f"boxd says: {error.message} {error.hint}"
    log_on_one_line = " ".join(error.log.split())
    if log_on_one_line:
        message += f" Its log ends: {log_on_one_line[-_MAX_LOG_CHARS:]}"
    return message
