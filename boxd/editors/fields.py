"""Checks the type of a value in a client's file. No error quotes the value, which may be a key."""

import json
import os
import re
from typing import Any

from boxd.errors import InvalidSpecError


def unquoted(value: str) -> str:
    """Quotes around a path are a shell habit. No shell takes them off here."""
    return value[1:-1] if re.fullmatch(r"""(["'])[/~][^"']*\1""", value) else value


def as_path(value: str) -> str:
    return os.path.expanduser(unquoted(value))


def as_text(value: object, key: str) -> str:
    if not isinstance(value, str | int):
        raise InvalidSpecError(f"{key}: must be text.", "Correct it.")
    return value if isinstance(value, str) else json.dumps(value)


def as_number(value: object, key: str) -> float:
    if not re.fullmatch(r"\d{1,12}(\.\d*)?([eE]\+?\d)?", str(value)):
        raise InvalidSpecError(f"{key}: must be a number.", "Correct it.")
    return float(str(value))


def as_list(value: object, key: str) -> list[Any]:
    if not isinstance(value, list):
        raise InvalidSpecError(f"{key}: must be a list.", "Put its values in [ ], each in quotes of its own.")
    return value


def as_table(value: object, key: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InvalidSpecError(f"{key}: must be an object.", "Correct it.")
    return value
