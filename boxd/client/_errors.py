"""The client's one exception, and the functions that make it from what the daemon sends."""

import json
from collections.abc import Mapping
from typing import Any

from websockets.frames import Close, CloseCode


class BoxError(Exception):
    """The daemon refused a request, failed to carry it out, or could not be reached.

    Attributes:
        code: The kind of error, such as `invalid_spec`.
        phase: The step of starting a server in which it happened, such as `install`.
        message: The cause, in words.
        hint: How to fix it, in words.
        log: The end of what the failing program printed.
        fixes: The changes that the hint proposes, as data. Each has a `kind`.
        advice: The part of the hint that `fixes` does not cover.
        retry_after_sec: With the code `rate_limited`, the seconds until the next call is let in. Otherwise None.
    """

    def __init__(self, code: str, phase: str, message: str, hint: str = "", log: str = "") -> None:
        super().__init__(code, phase, message, hint, log)
        self.code = code
        self.phase = phase
        self.message = message
        self.hint = hint
        self.log = log
        self.advice = hint
        self.fixes: list[dict[str, Any]] = []
        self.retry_after_sec: int | None = None

    def __str__(self) -> str:
        summary = f"{self.message} {self.hint}".strip()
        return "\n".join(part for part in (summary, self.log) if part)


def error_from_json(error: Mapping[str, Any]) -> BoxError:
    """Make an exception from the `error` object of a reply or an event."""
    exception = BoxError(
        code=str(error.get("code", "")),
        phase=str(error.get("phase", "")),
        message=str(error.get("message", "")),
        hint=str(error.get("hint", "")),
        log=str(error.get("log", "")),
    )

    fixes = error.get("fixes")
    if fixes and isinstance(fixes, list) and all(isinstance(fix, dict) for fix in fixes):
        exception.advice = str(error.get("advice", ""))
        exception.fixes = fixes
    if isinstance(error.get("retry_after_sec"), int):
        exception.retry_after_sec = error["retry_after_sec"]
    return exception


def from_reply(status: int, body: bytes) -> BoxError:
    """Make an exception from an HTTP reply that reports a failure."""
    try:
        return error_from_json(json.loads(body)["error"])
    except (ValueError, LookupError, TypeError, AttributeError):
        return not_from_boxd(status)


def error_from_close(frame: Close | None, otherwise: str) -> BoxError:
    """Make an exception for a closed WebSocket. `otherwise` is its message, unless the token or a limit closed it."""
    reason = frame.reason.partition(": ")[2] if frame else ""
    if frame and frame.code == CloseCode.POLICY_VIOLATION:
        message = reason or "The token was revoked."
        return BoxError("unauthorized", "policy", message, "Ask the daemon's operator for another.")
    if frame and frame.code == CloseCode.TRY_AGAIN_LATER and reason:
        return BoxError("capacity", "run", reason, "Connect again.")
    return unavailable(otherwise)


def not_from_boxd(status: int) -> BoxError:
    """Make the exception for a reply whose body no boxd daemon would send."""
    return unavailable(f"The reply (HTTP {status}) is not from boxd.", "Check BOXD_URL, and any proxy on the way.")


def unavailable(message: str, hint: str = "Check that the daemon is running, then try again.") -> BoxError:
    """Make the exception for a daemon that cannot be reached."""
    return BoxError("daemon_unavailable", "policy", message, hint)
