"""The records that are not as boxd wrote them, and what an operator can do about each."""

import shlex
from dataclasses import dataclass
from typing import Literal

from boxd.errors import DamagedError

# The kinds of record that an operator saves and removes by name.
RecordKind = Literal["server", "agent", "secret", "token"]

_RESTORE = "Or go back to a backup with `boxd restore FILE`."
_ADVICE = {
    "server": "Save it again with `boxd add {name}` or `boxd apply`, or remove it with `boxd rm {name}`.",
    "agent": "Save it again with `boxd agent set {name}` or `boxd apply`, or remove it with `boxd agent rm {name}`.",
    "secret": "Set it again with `boxd secret set {name}`, or remove it with `boxd secret rm {name}`.",
    "token": "It opens nothing. Remove it with `boxd token rm {name}`, and make another.",
    "pins": "All its tools are held back. Look at them and accept them with `boxd trust {name}`.",
}


@dataclass(frozen=True, order=True)
class DamagedRecord:
    """A record that cannot be trusted. It is never used, and stays in the database until it is replaced or removed."""

    kind: RecordKind | Literal["pins"]
    name: str

    def error(self) -> DamagedError:
        what = "the pinned tools of the server" if self.kind == "pins" else f"the {self.kind}"
        advice = _ADVICE[self.kind].format(name=shlex.quote(self.name))
        return DamagedError(
            f"The record of {what} {self.name!r} is damaged in boxd's database.", f"{advice} {_RESTORE}"
        )
