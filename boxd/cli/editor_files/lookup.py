"""Has the daemon look up what a published server depends on, within the time that a command may spend on that."""

import time
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from boxd.cli.connection import ask
from boxd.client import BoxError
from boxd.model.installer_variables import npm_installer_variables, python_installer_variables
from boxd.model.raw import escape

# A command that starts nothing waits this long for one package, and this long for all of them.
_SECONDS_FOR_ONE = 20
_SECONDS_FOR_ALL = 60


@dataclass
class Lookups:
    """The lookups of one command."""

    # Whether the command will start its servers anyway, so that a lookup may take as long as a start.
    is_patient: bool = False
    _seconds_spent: float = 0.0

    def dependencies(self, spec: dict[str, Any], private_values: Collection[str] = ()) -> list[str]:
        """Return the names of the packages that an install of the spec would bring, or none if that is not known."""
        seconds = min(_SECONDS_FOR_ONE, _SECONDS_FOR_ALL - self._seconds_spent)
        # A command that starts nothing must not send a value of the user's to an index of the file's choice.
        if not self.is_patient and (seconds < 1 or _gives_the_installer(spec, private_values)):
            return []

        body = {"spec": spec, "timeout_sec": None if self.is_patient else seconds}
        started_at = time.monotonic()
        try:
            return list(ask("POST", "/v1/drafts/dependencies", body)["dependencies"])
        except BoxError:
            return []
        finally:
            self._seconds_spent += time.monotonic() - started_at


def _gives_the_installer(spec: dict[str, Any], values: Collection[str]) -> bool:
    """Tell whether one of these values stands in the spec's command or in its settings for an installer."""
    env = spec.get("env", {})
    settings = python_installer_variables(env) | npm_installer_variables(env)
    texts = [spec.get("command", ""), *spec.get("args", ()), *settings.values()]
    return any(escape(value) in text for value in values for text in texts)
