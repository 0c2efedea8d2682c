"""Records what an entry gave a spec, so that an upgrade can tell the user's answers and edits from that. No I/O.

An answer may be a key even if the entry does not call it secret. So `origin` holds no answer, but only a *layout*: each
value as the entry made it, with `${input:KEY}` where an answer went. The answers are read back from the spec itself.
"""

import hashlib
import itertools
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from boxd.errors import InvalidSpecError
from boxd.marketplace.entries.records import Answers, EntryInput, InstallOption, StoredSecretAnswer
from boxd.marketplace.entries.specs import fill_templates
from boxd.model.keys import keys_in

# A spec's values by their places, such as `command`, `args`, `env.API_KEY` and `box.image`.
Places = dict[str, Any]

TABLES = ("env", "headers", "box")
# Text of the entry's own has `$${`, so it is never taken for one of these.
_STAND_IN = re.compile(r"(?<!\$)\$\{secret:(?P<number>\d+)\}")
_SLOT = re.compile(r"(?<!\$)\$\{input:([^{}]+)\}")
_SECRET_REFERENCE = re.compile(r"(?<!\$)\$\{secret:[^{}]*\}")


class AnswerSlot(NamedTuple):
    """The place of one answer in a layout. Only the values of a repeated input have a number above 1."""

    key: str
    number: int


def places_of(spec: Mapping[str, Any]) -> Places:
    """Return those values of a spec that an entry can give."""
    places = {key: spec[key] for key in ("command", "args", "url") if spec.get(key)}
    for table in TABLES:
        places |= {f"{table}.{name}": value for name, value in spec.get(table, {}).items()}
    return places


def switches_in(option: InstallOption, answers: Answers) -> dict[str, str]:
    """Return the answers that a spec may not show: those that are empty, or are "true" or "false"."""
    switches = {}
    for wanted in option.inputs:
        answer = answers.get(wanted.key)
        if answer is None or isinstance(answer, StoredSecretAnswer):
            continue
        values = [answer] if isinstance(answer, str) else list(answer)
        if not any(values):
            switches[wanted.key] = ""
        elif not wanted.is_secret and values in (["true"], ["false"]):
            switches[wanted.key] = values[0]
    return switches


def make_layout(option: InstallOption, answers: Answers) -> Places:
    """Return the layout of the spec that these answers give. It is empty if none can be written."""
    # The spec is made once more, with a secret for each answer whose value is the name of its slot.
    switches = switches_in(option, answers)
    slots = {key: _slot_names(key, answer) for key, answer in answers.items() if key not in switches}
    inputs = tuple(_as_any_secret(wanted) if wanted.key in slots else wanted for wanted in option.inputs)
    numbers = itertools.count()
    try:
        made = fill_templates(replace(option, inputs=inputs), {**slots, **switches}, lambda key: str(next(numbers)))
    except InvalidSpecError:
        return {}

    def written(text: str, context: list[str]) -> str:
        # Somebody's own server.json may have a key in its text.
        if keys_in(context):
            return _fingerprint(text)
        return _STAND_IN.sub(lambda found: f"${{input:{made.secrets[found['number']]}}}", text)

    layout: Places = {}
    for place, value in places_of(made.spec).items():
        if place == "args":
            layout[place] = [written(word, _with_its_option(value, index)) for index, word in enumerate(value)]
        else:
            layout[place] = written(value, [f"{place}={value}"])
    return layout


def read_slots(layout: str, value: str) -> dict[AnswerSlot, str | None] | None:
    """Return what stands in each slot of a value, or None if the value no longer has that layout.

    A slot has None if the value can be split in several ways, as `a:b:c` can for two slots with a colon between them.
    """
    if layout == _fingerprint(value):
        return {}
    first, *rest = _SLOT.split(layout)
    if not rest:
        return {} if value == layout else None
    if not value.startswith(first) or not value.endswith(rest[-1]):
        return None

    # What separates two slots must not be found within a secret's name.
    searched = _SECRET_REFERENCE.sub(lambda found: "\0" * len(found[0]), value)
    inner = searched[len(first) : len(value) - len(rest[-1])]
    separators = rest[1:-1:2]
    # Every way to split the value lies between the split at the first separators and that at the last ones.
    earliest = _lengths_of_slots(inner, separators)
    latest = _lengths_of_slots(inner[::-1], [separator[::-1] for separator in reversed(separators)])
    if earliest is None or latest is None:
        return None

    slots: dict[AnswerSlot, str | None] = {}
    start = len(first)
    latest_start = start
    for name, separator, length, latest_length in zip(rest[::2], rest[1::2], earliest, reversed(latest), strict=True):
        is_clear = (start, length) == (latest_start, latest_length)
        text = value[start : start + length] if is_clear else None
        slot = _parse_slot(name)
        if len({text, slots.get(slot)} - {None}) > 1:
            return None
        slots[slot] = text
        start += length + len(separator)
        latest_start += latest_length + len(separator)
    return slots


def _lengths_of_slots(text: str, separators: list[str]) -> list[int] | None:
    """Split a text at the first of each separator that leaves no slot empty. Return None if that cannot be done."""
    lengths = []
    start = 0
    for separator in separators:
        end = text.find(separator, start + 1)
        if end < 0:
            return None
        lengths.append(end - start)
        start = end + len(separator)
    return [*lengths, len(text) - start] if start < len(text) else None


def leading_slot(layout: str) -> AnswerSlot | None:
    """Return the slot with which a value begins, if it begins with one."""
    found = _SLOT.match(layout)
    return _parse_slot(found[1]) if found else None


def _slot_names(key: str, answer: object) -> list[str]:
    name = quote(key, safe="")
    count = len(answer) if isinstance(answer, list | tuple) else 1
    return [name, *(f"{name}#{number}" for number in range(2, count + 1))]


def _parse_slot(name: str) -> AnswerSlot:
    key, _, number = name.partition("#")
    return AnswerSlot(unquote(key), int(number) if re.fullmatch("[0-9]{1,3}", number) else 1)


def _as_any_secret(wanted: EntryInput) -> EntryInput:
    return replace(wanted, is_secret=True, choices=(), format="string", auth_scheme="")


def _with_its_option(words: list[str], index: int) -> list[str]:
    """Return a word with the option before it, which may show that the word is a key."""
    previous = words[index - 1] if index else ""
    return [words[index]] if keys_in([previous]) else [previous, words[index]]


def _fingerprint(text: str) -> str:
    """Return what stands for a text that must not be shown. It only tells whether that text is still there."""
    return f"${{sha256:{hashlib.sha256(text.encode(errors='replace')).hexdigest()[:8]}}}"
