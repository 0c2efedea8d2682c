"""Turns an install option and the user's answers into a spec, and the secrets that the spec refers to. No I/O."""

import itertools
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from urllib.parse import quote

from boxd.errors import InvalidRequestError, InvalidSpecError
from boxd.marketplace.entries.answers import check_keys, checked_values, default_values, is_true
from boxd.marketplace.entries.checks import check_spec, refusal
from boxd.marketplace.entries.records import (
    Answers,
    ArgumentTemplate,
    EntryInput,
    InstallOption,
    NamedTemplate,
    StoredSecretAnswer,
    Template,
    keys_in_template,
)
from boxd.model.keys import HIDDEN
from boxd.model.raw import escape

# A short template can repeat a long value many times, so the text is counted as it is made.
MAX_SPEC_CHARS = 500_000
_MAX_HOST_CHARS = 300
_PAST_HOST = re.compile(r"[^/]*+//[^/?#]++[/?#]")
_PART_OF_HOST = re.compile(r"[A-Za-z0-9._:-]{0,255}")


class SpecWithSecrets(NamedTuple):
    """A spec as JSON, and the secrets to store for it, by their names."""

    spec: dict[str, Any]
    secrets: dict[str, str]


@dataclass(frozen=True)
class _SecretValue:
    """A value that the spec refers to, and does not hold."""

    name: str
    # None if it is stored already.
    text: str | None = field(repr=False)


_InputValue = str | _SecretValue


def make_spec(option: InstallOption, answers: Answers, secret_name_for: Callable[[str], str]) -> SpecWithSecrets:
    """Fill in an option's templates. `secret_name_for` gives the name to store a secret under, for an input's key.

    The spec has a `box` only to name an image or a bundle. Raises InvalidRequestError for a wrong or missing answer,
    and InvalidSpecError if the entry asks for what it may not have.
    """
    made = fill_templates(option, answers, secret_name_for)
    # The policy has rules of its own for a bundle, whose command names the bundle's files.
    if option.kind != "bundle":
        check_spec(made.spec, made.secrets)
    return made


def fill_templates(option: InstallOption, answers: Answers, secret_name_for: Callable[[str], str]) -> SpecWithSecrets:
    """Do what `make_spec` does, but do not check the result. That is only for comparing, and never for saving."""
    if option.kind == "mcpb":
        raise ValueError("A bundle has to be fetched and read before it can become a spec.")
    check_keys(option, answers)
    values = {wanted.key: _values_of(wanted, answers, secret_name_for) for wanted in option.inputs}
    path_keys = {wanted.key for wanted in option.inputs if any("/" in value for value in default_values(wanted))}
    filler = _TemplateFiller(values, path_keys)

    spec: dict[str, Any]
    if option.kind == "remote":
        spec = {"url": filler.url(option.url), "headers": filler.table(option.headers)}
    else:
        args = [word for argument in option.args for word in filler.words(argument)]
        spec = {"command": option.command, "args": args, "env": filler.table(option.env), "box": _box_of(option)}
    spec = {key: value for key, value in spec.items() if value}
    return SpecWithSecrets(spec, filler.secrets)


def _box_of(option: InstallOption) -> dict[str, str | None]:
    if option.kind == "oci":
        return {"image": option.identifier}
    if option.kind == "bundle":
        return {"bundle": option.sha256}
    return {}


def _values_of(wanted: EntryInput, answers: Answers, secret_name_for: Callable[[str], str]) -> list[_InputValue]:
    if wanted.key not in answers:
        # A default is published, so it is no secret.
        return list(default_values(wanted))

    answer = answers[wanted.key]
    if isinstance(answer, StoredSecretAnswer):
        return [_SecretValue(answer.name, None)]
    texts = checked_values(wanted, answer)
    if not wanted.is_secret:
        return list(texts)

    values: list[_InputValue] = []
    for number, text in enumerate(texts, 1):
        key = wanted.key if number == 1 else f"{wanted.key}_{number}"
        values.append(_SecretValue(secret_name_for(key), text))
    return values


class _TemplateFiller:
    """Writes templates as the values of one spec, and collects the secrets that those refer to."""

    def __init__(self, values: dict[str, list[_InputValue]], path_keys: set[str]) -> None:
        self._values = values
        # The inputs whose default has a slash. In an address, they stand for a path and not for one part of it.
        self._path_keys = path_keys
        self._chars = 0
        self.secrets: dict[str, str] = {}

    def words(self, argument: ArgumentTemplate) -> list[str]:
        if argument.only_if and not self._is_on(argument.only_if):
            return []
        keys = [key for word in argument.words for key in keys_in_template(word)]
        words = []
        for row in self._rows(keys):
            written = argument.words
            if argument.may_be_flag and row[keys[0]] in ("true", "false"):
                written = argument.words[:1] if row[keys[0]] == "true" else ()
            words += [self._write(_pieces(word, row)) for word in written]
        return words

    def table(self, templates: tuple[NamedTemplate, ...]) -> dict[str, str]:
        table = {}
        for named in templates:
            texts = [self._write(_pieces(named.value, row)) for row in self._rows(keys_in_template(named.value))]
            if texts:
                table[named.name] = ",".join(texts)
        return table

    def url(self, template: Template) -> str:
        pieces: list[_InputValue] = []
        # The address up to here, until its host has ended.
        start = ""
        for piece in template:
            is_past_host = bool(_PAST_HOST.match(start))
            value = piece if isinstance(piece, str) else self._url_value(piece.key, start, is_past_host=is_past_host)
            pieces.append(value)
            if not is_past_host:
                start += value if isinstance(value, str) else "secret"
                if len(start) > _MAX_HOST_CHARS and not _PAST_HOST.match(start):
                    raise refusal("Its address has no host of a usual length.")
        return self._write(pieces)

    def _url_value(self, key: str, start: str, *, is_past_host: bool) -> _InputValue:
        """Return an input's value in a form that cannot change the parts of the address around it."""
        value = self._values[key][0] if self._values[key] else ""
        if not isinstance(value, str):
            return value
        is_a_path = key in self._path_keys
        ends_the_host = is_a_path and value.startswith("/") and _PAST_HOST.match(f"{start}/")
        if is_past_host or ends_the_host:
            return quote(value, safe=":,/" if is_a_path else ":,")
        if not start:
            # It is the address itself, and a path may follow.
            return value.rstrip("/")
        if not _PART_OF_HOST.fullmatch(value):
            raise InvalidRequestError(
                f"{key}: it is part of a host's name, so it has only ASCII letters, digits and '.-_:'.",
                "Give it without 'https://' and without a path.",
            )
        return value

    def _is_on(self, key: str) -> bool:
        return any(isinstance(value, str) and is_true(value) for value in self._values[key])

    def _rows(self, keys: list[str]) -> list[dict[str, _InputValue]]:
        """Return a value of each input, once for each time that a template with these inputs is written."""
        keys = list(dict.fromkeys(keys))
        repeated = [key for key in keys if len(self._values[key]) > 1]
        if len(repeated) > 1:
            raise InvalidRequestError(
                f"{repeated[0]} and {repeated[1]} are written together, so only one can have several values.",
                "Give one value for the other.",
            )
        return [dict(zip(keys, row, strict=True)) for row in itertools.product(*(self._values[key] for key in keys))]

    def _write(self, pieces: list[_InputValue]) -> str:
        """Join pieces into a value of a spec, in which nothing but the given secrets is filled in."""
        self._count(pieces)
        written = ""
        # Neighbouring texts are escaped as one, since "$" and "{secret:NAME}" are each harmless alone.
        text = ""
        for piece in pieces:
            if isinstance(piece, str):
                text += piece
                continue
            if text.endswith("$"):
                raise InvalidSpecError(
                    "The entry puts a '$' right before a secret, and a spec cannot say that.",
                    "Add the server by hand, with the '$' as part of the secret.",
                )
            written += _literal(text) + self._reference_to(piece)
            text = ""
        return written + _literal(text)

    def _count(self, pieces: list[_InputValue]) -> None:
        for piece in pieces:
            text = piece if isinstance(piece, str) else piece.text or piece.name
            self._chars += len(text) + 1
        if self._chars > MAX_SPEC_CHARS:
            raise InvalidSpecError(
                f"With its values filled in, the entry is longer than {MAX_SPEC_CHARS} characters.",
                "Give shorter values, or tell its publisher.",
            )

    def _reference_to(self, secret: _SecretValue) -> str:
        if secret.text is not None and self.secrets.setdefault(secret.name, secret.text) != secret.text:
            raise InvalidSpecError(
                f"Two of the entry's inputs would both be stored as the secret {secret.name}.",
                "Add the server by hand, or tell its publisher.",
            )
        return f"${{secret:{secret.name}}}"


def _pieces(template: Template, row: dict[str, _InputValue]) -> list[_InputValue]:
    return [piece if isinstance(piece, str) else row[piece.key] for piece in template]


def _literal(text: str) -> str:
    if HIDDEN in text:
        raise InvalidSpecError(
            f"A value has the text {HIDDEN!r}, which in a spec stands for a stored key.", "Give the real value."
        )
    return escape(text)
