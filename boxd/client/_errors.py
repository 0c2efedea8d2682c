import json
from collections.abc import Mapping
from typing import Any

from websockets.frames import Close


class BoxError(Exception):
    """A refusal or a failure. `message` gives the cause, `hint` the fix, and `log` the end of what was printed.

    `fixes` has what the hint proposes as data, each with its `kind`. `advice` is the rest of the hint.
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

    def __str__(self) -> str:
        return "\n".join(filter(None, (f"{self.message} {self.hint}".strip(), self.log)))


def from_json(error: Mapping[str, Any]) -> BoxError:
    made = BoxError(*(str(error.get(key, "")) for key in ("code", "phase", "message", "hint", "log")))
    fixes = error.get("fixes")
    if fixes and isinstance(fixes, list) and all(isinstance(fix, dict) for fix in fixes):
        made.advice = str(error.get("advice", ""))
        made.fixes = fixes
    return made


def from_reply(status: int, body: bytes) -> BoxError:
    try:
        return from_json(json.loads(body)["error"])
    except (ValueError, LookupError, TypeError, AttributeError):
        return unavailable(f"The reply (HTTP {status}) is not from boxd.", "Check BOXD_URL, and any proxy on the way.")


def from_close(frame: Close | None, otherwise: str) -> BoxError:
    if frame and frame.code == 1008:
        return BoxError("unauthorized", "policy", "The token was revoked.", "Ask the daemon's operator for another.")
    return unavailable(otherwise)


def unavailable(message: str, hint: str = "Check that the daemon is running, then try again.") -> BoxError:
    return BoxError("daemon_unavailable", "policy", message, hint)
