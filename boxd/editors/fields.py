"""Checks and converts single values of a client's file.

Each `key` is the name that an error gives for the value. No error quotes the value itself, which may be a secret.
"""

import json
import os
import re
from typing import Any

from boxd.errors import InvalidSpecError


def unquoted(value: str) -> str:
    """Remove the quotes around a path. People add them from habit, and no shell is here to remove them."""
    return value[1:-1] if re.fullmatch(r"""(["'])[/~][^"']*\1""", value) else value


def as_path(value: str) -> str:
    """Return a path without its quotes, and with a leading `~` expanded."""
    return os.path.expanduser(unquoted(value))


def as_text(value: object, key: str) -> str:
    """Return text as it is, and an integer or a boolean as JSON writes it."""
    if not isinstance(value, str | int):
        raise InvalidSpecError(f"{key}: must be text.", "Correct it.")
    return value if isinstance(value, str) else json.dumps(value)


def as_number(value: object, key: str) -> float:
    """Return a number that is not negative, whether it is written as a number or as text."""
    if not re.fullmatch(r"\d{1,12}(\.\d*)?([eE]\+?\d)?", str(value)):
        raise InvalidSpecError(f"{key}: must be a number.", "Correct it.")
    return float(str(value))


def as_list(value: object, key: str) -> list[Any]:
    """Return the value, which must be a list."""
    if not isinstance(value, list):
        raise InvalidSpecError(f"{key}: must be a list.", "Put its values in [ ], each in quotes of its own.")
    return value


def as_table(value: object, key: str) -> dict[str, Any]:
    """Return the value, which must be an object."""
    if not isinstance(value, dict):
        raise InvalidSpecError(f"{key}: must be an object.", "Correct it.")
    return value
