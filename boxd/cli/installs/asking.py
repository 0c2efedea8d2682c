"""Collects the answers to an entry's inputs, from --env and from the terminal."""

import getpass
import os
import re
import shlex
import sys
from collections.abc import Callable, Sequence
from typing import Any

from typer import Abort

from boxd.cli import output
from boxd.cli.options import parse_variables
from boxd.client import BoxError
from boxd.errors import InvalidRequestError
from boxd.model.raw import SECRET_NAME, escape

Json = dict[str, Any]

_MAX_DESCRIPTION_CHARS = 200
_PATH_FORMATS = ("filepath", "directory")


def answers_in(variables: Sequence[str]) -> dict[str, list[str]]:
    """Return the answers that --env gives. A key that is given again adds a value."""
    answers: dict[str, list[str]] = {}
    for key, value in parse_variables(variables):
        answers.setdefault(key, []).append(value)
    return answers


def can_ask() -> bool:
    return bool(sys.stdin and sys.stdin.isatty())


def settle_on(request: Json, preview: Json, ask_daemon: Callable[[Json], Json]) -> Json:
    """Tie a request to the entry that was previewed, make its paths absolute, and return its preview."""
    request["digest"] = preview["digest"]
    answers = request["answers"]
    anchored = {
        wanted["key"]: [_anchored(wanted, value) for value in answers[wanted["key"]]]
        for wanted in preview["inputs"]
        if wanted["key"] in answers
    }
    if anchored.items() <= answers.items():
        return preview
    answers |= anchored
    return ask_daemon(request)


def ask_for_the_missing(request: Json, preview: Json, ask_daemon: Callable[[Json], Json]) -> Json:
    """Add an answer to the request for each input that needs one, and return the preview that has them all."""
    if preview["missing"] and not can_ask():
        raise _missing_error(preview)

    while preview["missing"]:
        wanted = missing_inputs(preview)[0]
        request["answers"][wanted["key"]] = _ask_for(wanted)
        try:
            preview = ask_daemon(request)
        except BoxError as error:
            # A slip must not cost the answers that were typed before it. Only the last can fail for another's fault.
            is_about_this_answer = error.code in ("invalid_request", "secret_unavailable")
            if not is_about_this_answer:
                raise
            output.failure(error.message, error.hint)
    return preview


def missing_inputs(preview: Json) -> list[Json]:
    return [wanted for wanted in preview["inputs"] if wanted["key"] in preview["missing"]]


def describe_input(wanted: Json) -> str:
    """Return one line with an input's key, its kind and its entry's words for it."""
    remarks = ["secret"] if wanted["is_secret"] else []
    if wanted["choices"]:
        remarks.append(f"one of {' | '.join(wanted['choices'])}")
    elif wanted["format"] != "string":
        remarks.append(wanted["format"])
    for bound, words in (("minimum", "at least"), ("maximum", "at most")):
        if wanted[bound] is not None:
            remarks.append(f"{words} {wanted[bound]:.15g}")
    if wanted["is_repeated"]:
        remarks.append("one or more")
    default = wanted["default"]
    if default:
        remarks.append(f"default {default if isinstance(default, str) else ' '.join(default)}")

    heading = f"{wanted['key']} ({', '.join(remarks)})" if remarks else wanted["key"]
    description = wanted["description"][:_MAX_DESCRIPTION_CHARS]
    return output.visible_line(f"{heading}: {description}" if description else heading)


def _ask_for(wanted: Json) -> list[str]:
    output.note(f"It asks for {describe_input(wanted)}")
    values: list[str] = []
    while not values or wanted["is_repeated"]:
        label = "Another, or nothing to go on" if values else output.visible_line(wanted["key"])
        typed = _read_line(f"  {label}: ", is_secret=wanted["is_secret"]).strip()
        if not typed:
            break
        is_a_reference = re.fullmatch(rf"\$\{{secret:{SECRET_NAME}\}}", typed)
        values.append(typed if is_a_reference else _anchored(wanted, escape(typed)))
    return values


def _read_line(prompt: str, *, is_secret: bool) -> str:
    try:
        if is_secret:
            return getpass.getpass(prompt)
        print(prompt, end="", file=sys.stderr, flush=True)
        return input()
    except EOFError:
        raise Abort from None


def _anchored(wanted: Json, value: str) -> str:
    """Make a path absolute, since the server does not start in this directory."""
    if wanted["format"] not in _PATH_FORMATS or not value or "${" in value or "://" in value:
        return value
    return os.path.abspath(os.path.expanduser(value))


def _missing_error(preview: Json) -> InvalidRequestError:
    missing = missing_inputs(preview)
    lines = "".join(f"\n  {describe_input(wanted)}" for wanted in missing)
    options = shlex.join(word for wanted in missing for word in ("--env", f"{wanted['key']}=VALUE"))
    return InvalidRequestError(
        f"There is no terminal to ask on, and it needs these:{lines}",
        f"Add {output.visible_line(options)}. `--env KEY` alone takes the value from your environment, "
        "and a VALUE may be '${secret:NAME}'. Nothing was changed.",
    )
