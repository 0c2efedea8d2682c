"""Makes the spec of an install from the user's answers, with its `origin` and a free name for each of its secrets."""

import difflib
import itertools
import re
from collections.abc import Mapping, Sequence
from typing import Any

from boxd.editors.entry import server_name
from boxd.errors import InvalidRequestError
from boxd.marketplace.entries.answers import checked_values
from boxd.marketplace.entries.records import Answers, InstallOption, StoredSecretAnswer
from boxd.marketplace.entries.specs import SpecWithSecrets, fill_templates, make_spec
from boxd.marketplace.installs.choosing import shown_identifier
from boxd.marketplace.installs.layouts import make_layout, switches_in
from boxd.marketplace.installs.sources import FoundEntry
from boxd.model.raw import SECRET_NAME, secret_references, unescape
from boxd.registry.secrets import Secrets

_ONE_REFERENCE = re.compile(rf"\$\{{secret:(?P<name>{SECRET_NAME})\}}")
# Many entries are named just this, after their publisher.
_GENERIC_NAME = re.compile(r"(?i)(mcp|server|remote|[-_.])*")
# With a dot between them and a number after them, these fit into a secret's name.
_SERVER_CHARS = 24
_KEY_CHARS = 34


def suggest_name(entry_name: str) -> str:
    """Return a server's name for an entry's: `weather` for com.example/weather, and `example` for com.example/mcp."""
    publisher, _, own = entry_name.rpartition("/")
    if publisher and _GENERIC_NAME.fullmatch(own):
        own = publisher.rpartition(".")[2]
    return server_name(own, ())


def read_answers(option: InstallOption, written: Mapping[str, str | list[str]]) -> Answers:
    """Check the answers that there are so far. Each is written as a value of a spec is."""
    inputs = {wanted.key: wanted for wanted in option.inputs}
    answers: dict[str, Sequence[str] | StoredSecretAnswer] = {}
    for key, answer in written.items():
        if key not in inputs:
            raise _unknown_key_error(key, list(inputs))
        values = [answer] if isinstance(answer, str) else answer
        reference = _ONE_REFERENCE.fullmatch(values[0]) if len(values) == 1 else None
        if reference:
            answers[key] = StoredSecretAnswer(reference["name"])
        elif any(map(secret_references, values)):
            raise InvalidRequestError(
                f"{key}: a stored secret can only be the whole answer.",
                "Write just ${secret:NAME}, or $${ for a literal ${.",
            )
        else:
            answers[key] = checked_values(inputs[key], [unescape(value) for value in values])
    return answers


def draft_spec(server: str, option: InstallOption, answers: Answers, secrets: Secrets) -> SpecWithSecrets:
    """Return the spec, and those of its secrets that are not stored yet. Raises if it names one that is missing."""
    for answer in answers.values():
        if isinstance(answer, StoredSecretAnswer):
            secrets.value_of(answer.name)

    # A secret's name depends on its value, so a first spec is made only to learn the values.
    keys: list[str] = []

    def number_for(key: str) -> str:
        keys.append(key)
        return str(len(keys) - 1)

    values = fill_templates(option, answers, number_for).secrets
    names: list[str] = []
    for number, key in enumerate(keys):
        names.append(_free_name(server, key, values.get(str(number), ""), secrets, names))

    in_the_same_order = iter(names)
    made = make_spec(option, answers, lambda key: next(in_the_same_order))
    return SpecWithSecrets(made.spec, {name: value for name, value in made.secrets.items() if not secrets.exists(name)})


def kept_secrets(server: str, option: InstallOption, secrets: Secrets) -> dict[str, str]:
    """Return the secrets that an earlier server of this name may have left, by the keys of their inputs."""
    names = {wanted.key: _usual_name(server, wanted.key) for wanted in option.inputs if wanted.is_secret}
    return {key: name for key, name in names.items() if secrets.is_unused(name)}


def make_origin(found: FoundEntry, listed: InstallOption, option: InstallOption, answers: Answers) -> dict[str, Any]:
    """Return a spec's `origin`. `listed` is the option as the entry has it, and `option` the same once fetched."""
    return {
        "source": found.source,
        "name": found.entry.name,
        "version": found.entry.version,
        "kind": listed.kind,
        "identifier": shown_identifier(listed),
        "package_version": listed.version,
        "switches": switches_in(option, answers),
        "layout": make_layout(option, answers),
    }


def _usual_name(server: str, key: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.-]", "_", f"{server[:_SERVER_CHARS]}.{key[:_KEY_CHARS]}").lstrip("-.")


def _free_name(server: str, key: str, value: str, secrets: Secrets, taken: Sequence[str]) -> str:
    """Return a name like `weather.API_KEY`, with a number after it if that name is another secret's."""
    stem = _usual_name(server, key)
    names = itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))
    return next(name for name in names if name not in taken and secrets.is_free_for(server, name, value))


def _unknown_key_error(key: str, keys: list[str]) -> InvalidRequestError:
    by_capitals = {each.upper(): each for each in keys}
    close = difflib.get_close_matches(key[:80].upper(), by_capitals, n=1)
    guess = f"Did you mean {by_capitals[close[0]]}? " if close else ""
    asked = ", ".join(keys) or "nothing"
    return InvalidRequestError(
        f"The server has no input named {key[:80]!r}.",
        f"{guess}It asks for {asked}. `boxd edit` can give it other variables once it is installed.",
    )
