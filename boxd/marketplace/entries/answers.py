"""Checks a user's answers against the inputs of an install option."""

import re
from collections.abc import Sequence

from boxd.errors import InvalidRequestError
from boxd.marketplace.entries.records import Answers, EntryInput, InstallOption, StoredSecretAnswer

MAX_REPEATS = 100
_NUMBER = re.compile(r"[+-]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][+-]?\d+)?", re.ASCII)
_TRUE = ("true", "yes", "y", "on", "1")
_FALSE = ("false", "no", "n", "off", "0")


def missing_inputs(option: InstallOption, answers: Answers) -> list[EntryInput]:
    """Return the required inputs that have neither an answer nor a default."""
    missing = []
    for wanted in option.inputs:
        answer = answers.get(wanted.key, wanted.default or "")
        has_value = isinstance(answer, StoredSecretAnswer) or _as_list(answer)
        if wanted.is_required and not has_value:
            missing.append(wanted)
    return missing


def check_keys(option: InstallOption, answers: Answers) -> None:
    """Raise InvalidRequestError if there is an answer to no input, or if a required input has none."""
    keys = [wanted.key for wanted in option.inputs]
    for key in answers:
        if key not in keys:
            advice = f"It asks for {', '.join(keys)}." if keys else "It asks for nothing."
            raise InvalidRequestError(f"The server has no input named {key[:80]!r}.", advice)

    missing = [wanted.key for wanted in missing_inputs(option, answers)]
    if missing:
        raise InvalidRequestError(f"The server needs a value for {', '.join(missing)}.", "Give one for each.")


def checked_values(wanted: EntryInput, answer: str | Sequence[str]) -> list[str]:
    """Return the values in an answer. No error quotes one, since it may be a secret."""
    values = _as_list(answer)
    if len(values) > 1 and not wanted.is_repeated:
        raise InvalidRequestError(f"{wanted.key}: it takes one value, and has {len(values)}.", "Give just one.")
    if len(values) > MAX_REPEATS:
        raise InvalidRequestError(f"{wanted.key}: it takes up to {MAX_REPEATS} values.", "Give fewer.")
    return [_checked_value(wanted, value) for value in values]


def default_values(wanted: EntryInput) -> list[str]:
    """Return the values that an input has without an answer."""
    return _as_list(wanted.default or ())


def is_true(value: str) -> bool:
    """Tell whether the value of a boolean input means yes."""
    return value.lower() in _TRUE


def _as_list(answer: str | Sequence[str]) -> list[str]:
    values = [answer] if isinstance(answer, str) else answer
    return [value for value in values if value]


def _with_one_scheme(wanted: EntryInput, value: str) -> str:
    """Return an answer with which the Authorization header names its scheme exactly once."""
    if not wanted.adds_auth_scheme:
        return re.sub(rf"(?i)^\s*{re.escape(wanted.auth_scheme)}\s+(?=\S)", "", value)
    is_bare_token = len(value.split()) == 1
    return f"{wanted.auth_scheme} {value.strip()}" if is_bare_token else value


def _checked_value(wanted: EntryInput, value: str) -> str:
    if "\0" in value or re.search("[\ud800-\udfff]", value):
        raise InvalidRequestError(f"{wanted.key}: it has a NUL character, or is not UTF-8 text.", "Give it as text.")
    if wanted.auth_scheme and not wanted.choices:
        value = _with_one_scheme(wanted, value)

    if wanted.choices:
        if value not in wanted.choices:
            raise InvalidRequestError(
                f"{wanted.key}: that is not one of its choices.", f"Give one of {', '.join(map(repr, wanted.choices))}."
            )
    elif wanted.format == "number":
        _check_number(wanted, value)
    elif wanted.format == "boolean":
        if value.lower() not in _TRUE + _FALSE:
            raise InvalidRequestError(f"{wanted.key}: that is neither true nor false.", "Give one of the two.")
        return "true" if is_true(value) else "false"
    return value


def _check_number(wanted: EntryInput, value: str) -> None:
    if not _NUMBER.fullmatch(value):
        raise InvalidRequestError(f"{wanted.key}: that is not a number.", "Give one like 30.")
    if wanted.minimum is not None and float(value) < wanted.minimum:
        raise InvalidRequestError(f"{wanted.key}: that is too small.", f"Give at least {wanted.minimum:.15g}.")
    if wanted.maximum is not None and float(value) > wanted.maximum:
        raise InvalidRequestError(f"{wanted.key}: that is too large.", f"Give at most {wanted.maximum:.15g}.")
