"""What the gate tells of a connection that it did not make."""

import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass

MAX_REFUSALS = 100


@dataclass(frozen=True)
class Refusal:
    message: str
    # The entry of a host list that would allow it. None where the list is not what stands in the way.
    entry: str | None = None

    @property
    def code(self) -> str:
        return "host_refused" if self.entry else "gate_error"

    def explained(self, option: str, server: str | None, beside: Sequence[str] = ()) -> str:
        """With the command that would allow it. `server` is None for one that is not saved."""
        if self.entry is None:
            return self.message
        quoted = (f'"{entry}"' if entry.startswith("$") else shlex.quote(entry) for entry in (*beside, self.entry))
        words = " ".join(f"{option} {entry}" for entry in quoted)
        if server is None:
            return f"{self.message} To allow it, add `{words}` before the `--` of its `boxd run`."
        return f"{self.message} To allow it, run `boxd edit {shlex.quote(server)} {words}`."


def first_of_each(report: Callable[[Refusal], None]) -> Callable[[Refusal], None]:
    """Passes on each refusal once, and only so many, since a server can make up names without end."""
    seen: set[Refusal] = set()

    def hear(refusal: Refusal) -> None:
        if refusal not in seen and len(seen) <= MAX_REFUSALS:
            seen.add(refusal)
            too_many = Refusal(f"More than {MAX_REFUSALS} hosts were refused. The others are not listed.")
            report(refusal if len(seen) <= MAX_REFUSALS else too_many)

    return hear


class RefusedError(Exception):
    def __init__(self, message: str, entry: str | None = None) -> None:
        super().__init__(message)
        self.refusal = Refusal(message, entry)
