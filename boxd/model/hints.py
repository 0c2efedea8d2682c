"""Looks up what well-known servers need, as listed in hints.toml."""

import functools
import re
import tomllib
from collections.abc import Iterable
from pathlib import Path

from boxd.model.base import Model

# The version, the extras or the tag that follows a name. The `@` at the start of an npm scope is not one.
_AFTER_THE_NAME = re.compile(r"(?<=.)[@\[<>=~!:].*")


class DataFile(Model):
    """A file in which a server keeps data, and the environment variable that tells it where the file is."""

    variable: str
    file: str


class Hint(Model):
    """What one well-known server needs. The top of hints.toml explains each field."""

    names: list[str] = []
    writes: bool = False
    hosts: list[str] = []
    git_identity: bool = False
    data: DataFile | None = None
    note: str | None = None


def hint_for(spellings: Iterable[str]) -> Hint:
    """Return the hint for the first of these names that is a well-known server, or an empty hint if none is."""
    for spelling in spellings:
        name = _AFTER_THE_NAME.sub("", spelling)
        hint = _hints_by_name().get(name)
        if hint:
            return hint
    return Hint()


@functools.cache
def _hints_by_name() -> dict[str, Hint]:
    text = Path(__file__).with_suffix(".toml").read_text("utf-8")
    hints = [Hint.model_validate(table) for table in tomllib.loads(text)["servers"]]
    return {name: hint for hint in hints for name in hint.names}
