"""Has the daemon look up what a published server depends on, within the time that a command may spend on that."""

import time
from dataclasses import dataclass
from typing import Any

from boxd.cli.connection import ask
from boxd.client import BoxError

# A command that starts nothing waits this long for one package, and this long for all of them.
_SECONDS_FOR_ONE = 20
_SECONDS_FOR_ALL = 60


@dataclass
class Lookups:
    """The lookups of one command."""

    # Whether the command will start its servers anyway, so that a lookup may take as long as a start.
    is_patient: bool = False
    _seconds_spent: float = 0.0

    def dependencies(self, spec: dict[str, Any]) -> list[str]:
        """Return the names of the packages that an install of the spec would bring, or none if that is not known."""
        seconds = min(_SECONDS_FOR_ONE, _SECONDS_FOR_ALL - self._seconds_spent)
        if seconds < 1 and not self.is_patient:
            return []

        body = {"spec": spec, "timeout_sec": None if self.is_patient else seconds}
        started_at = time.monotonic()
        try:
            return list(ask("POST", "/v1/drafts/dependencies", body)["dependencies"])
        except BoxError:
            return []
        finally:
            self._seconds_spent += time.monotonic() - started_at
