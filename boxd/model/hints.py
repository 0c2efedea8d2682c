"""What is known of well-known servers, from hints.toml."""

import functools
import re
import tomllib
from collections.abc import Iterable
from pathlib import Path

from boxd.model.base import Model


class DataFile(Model):
    variable: str
    file: str


class Hint(Model):
    names: list[str] = []
    writes: bool = False
    hosts: list[str] = []
    git_identity: bool = False
    data: DataFile | None = None
    note: str | None = None


def hint_for(spellings: Iterable[str]) -> Hint:
    """An empty hint if none of these is the name of a well-known server."""
    names = (re.sub(r"(?<=.)[@\[<>=~!:].*", "", spelling) for spelling in spellings)
    return next(filter(None, map(_hints().get, names)), Hint())


@functools.cache
def _hints() -> dict[str, Hint]:
    listed = tomllib.loads(Path(__file__).with_suffix(".toml").read_text("utf-8"))["servers"]
    return {name: hint for hint in map(Hint.model_validate, listed) for name in hint.names}
