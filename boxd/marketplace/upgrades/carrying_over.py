"""Carries a user's answers and edits over from an installed server to its next version. No I/O.

A value of the spec that still has its layout is the entry's, and the next version replaces it. Any other is the user's.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any
from urllib.parse import unquote

from boxd.errors import ConflictError
from boxd.marketplace.entries.records import (
    ArgumentTemplate,
    EntryInput,
    InstallOption,
    NamedTemplate,
    keys_in_template,
)
from boxd.marketplace.installs.choosing import web_origin
from boxd.marketplace.installs.layouts import TABLES, AnswerSlot, Places, leading_slot, places_of, read_slots
from boxd.model.raw import secret_references, without
from boxd.model.server import ServerSpec

_COMMAND_LINE = {"command", "args"}


class InstalledSpec:
    """The spec of an installed server, told apart into the entry's values, the user's answers and the user's edits."""

    def __init__(self, spec: ServerSpec) -> None:
        assert spec.origin
        self._spec = spec
        self._origin = spec.origin
        self._places = places_of(spec.stored())
        self._slots: dict[AnswerSlot, str | None] = {}
        # The arguments that the user has put after the entry's.
        self._added_args: list[str] = []

        layout = spec.origin.layout
        self._unedited = {place for place in layout.keys() - _COMMAND_LINE if self._read_value(place)}
        if self._read_command_line():
            self._unedited |= _COMMAND_LINE
        # These are the places that the user has set, changed or removed.
        self._edited = (self._places.keys() | layout.keys()) - self._unedited
        # The answers to these cannot be told from those beside them.
        self._unclear_keys = {slot.key for slot, value in self._slots.items() if value is None}

    @property
    def has_own_command_line(self) -> bool:
        """Whether the user has changed the command line, other than by answers or by adding to its end."""
        return not self._edited.isdisjoint(_COMMAND_LINE)

    def answers_for(self, option: InstallOption) -> dict[str, str | list[str]]:
        """Return the earlier answers to those inputs that an option has, written as in a request."""
        answers: dict[str, list[str]] = {key: [value] for key, value in self._origin.switches.items()}
        for slot, value in sorted(self._slots.items()):
            if value is not None and slot.key not in self._unclear_keys:
                answers.setdefault(slot.key, []).append(value)
        return {wanted.key: answers[wanted.key] for wanted in option.inputs if wanted.key in answers}

    def answers_left_out_of(self, option: InstallOption) -> list[str]:
        """Return the keys of the earlier answers for which an option has no input."""
        answered = {slot.key for slot in self._slots} | {key for key, value in self._origin.switches.items() if value}
        return sorted(answered - {wanted.key for wanted in option.inputs})

    def without_edited(self, option: InstallOption, answered_anew: Collection[str]) -> InstallOption:
        """Return an option without the parts that the user's edits stand for, so that those ask for nothing.

        An input whose earlier answer is unclear is required in it, so that the user is asked.
        """

        def unedited(table: str, templates: Sequence[NamedTemplate]) -> tuple[NamedTemplate, ...]:
            return tuple(
                named
                for named in templates
                if f"{table}.{named.name}" not in self._edited
                or any(key in answered_anew for key in keys_in_template(named.value))
            )

        env = unedited("env", option.env)
        headers = unedited("headers", option.headers)
        # What stands in for the user's command line or address must be valid, though it is not used.
        args = tuple(each for each in option.args if _is_fixed(each) or not self.has_own_command_line)
        url = (web_origin(self._spec.url),) if self._spec.url and "url" in self._edited else option.url

        templates = [url, *(named.value for named in env + headers), *(word for each in args for word in each.words)]
        used = {key for template in templates for key in keys_in_template(template)} | {each.only_if for each in args}
        inputs = tuple(
            _asked_again(wanted) if wanted.key in self._unclear_keys else wanted
            for wanted in option.inputs
            if wanted.key in used
        )
        return replace(option, inputs=inputs, args=args, env=env, url=url, headers=headers)

    def merged_with(self, made: Mapping[str, Any], origin: dict[str, Any], whole: InstallOption) -> dict[str, Any]:
        """Return the spec with the next version's values. `made` and `origin` are from `without_edited(whole)`."""
        if not self._edited.isdisjoint(self._origin.layout.keys() & {"box.image", "box.bundle"}):
            raise _runs_something_else_error()

        stand_ins = self._edited & {"url"}
        if self.has_own_command_line:
            stand_ins |= _COMMAND_LINE
        new = without(places_of(made), *stand_ins)
        layout = without(origin["layout"], *stand_ins)
        if self.has_own_command_line:
            new["args"] = self._args_with_the_package_of(whole)
        else:
            new["args"] = [*new.get("args", ()), *self._added_args]
        kept = {place: value for place, value in self._places.items() if place in self._edited}
        # An edit stays one by differing from its old layout, even an edit that took a value away.
        old_layout = {place: value for place, value in self._origin.layout.items() if place in self._edited}
        return self._spec_with(kept | new) | {"origin": origin | {"layout": old_layout | layout}}

    def _read_value(self, place: str) -> bool:
        layout = self._origin.layout[place]
        value = self._places.get(place)
        slots = read_slots(layout, value) if isinstance(layout, str) and isinstance(value, str) else None
        if slots and place == "url":
            first = leading_slot(str(layout))
            slots = {slot: text if slot == first or text is None else unquote(text) for slot, text in slots.items()}
        return slots is not None and self._take_in(slots)

    def _read_command_line(self) -> bool:
        layout = self._origin.layout
        words = [str(layout.get("command", "")), *layout.get("args", ())]
        actual = [self._spec.command or "", *self._spec.args]
        if len(actual) < len(words):
            return False

        slots: dict[AnswerSlot, str | None] = {}
        for word, value in zip(words, actual, strict=False):
            found = read_slots(word, value)
            if found is None or _contradicts(found, slots):
                return False
            slots |= found
        self._added_args = actual[len(words) :]
        return self._take_in(slots)

    def _take_in(self, slots: Mapping[AnswerSlot, str | None]) -> bool:
        """Keep what stands in some slots as answers, and tell whether all of it could have been answered so."""
        repeated_keys = {slot.key for slot in slots if slot.number > 1}
        for slot, text in slots.items():
            names = secret_references(text or "")
            if names and (text != f"${{secret:{names[0]}}}" or slot.key in repeated_keys):
                return False
        if _contradicts(slots, self._slots):
            return False
        self._slots |= slots
        return True

    def _args_with_the_package_of(self, option: InstallOption) -> list[str]:
        """Return the user's own arguments, with the next version in the word that names the package."""
        origin = self._origin
        args = list(self._spec.args)
        if origin.kind not in ("npm", "pypi") and option.kind not in ("npm", "pypi"):
            return args

        fixed_words = ["".join(map(str, word)) for each in filter(_is_fixed, option.args) for word in each.words]
        old = _package_word(args, origin.identifier, origin.package_version)
        new = _package_word(fixed_words, option.identifier, option.version)
        if old is None or new is None or option.kind != origin.kind:
            raise _runs_something_else_error()
        args[args.index(old)] = new
        return args

    def _spec_with(self, places: Places) -> dict[str, Any]:
        """Return the spec's other keys, together with these values."""
        spec = {key: value for key, value in self._spec.stored().items() if key not in (*TABLES, "url", *_COMMAND_LINE)}
        for place, value in places.items():
            table, _, name = place.partition(".")
            if name:
                spec.setdefault(table, {})[name] = value
            else:
                spec[place] = value
        return spec


def _asked_again(wanted: EntryInput) -> EntryInput:
    why = "boxd cannot tell where your earlier answer begins and ends."
    return replace(wanted, is_required=True, default=None, description=f"{why} {wanted.description}".strip())


def _is_fixed(argument: ArgumentTemplate) -> bool:
    return not argument.only_if and not any(map(keys_in_template, argument.words))


def _contradicts(slots: Mapping[AnswerSlot, str | None], known: Mapping[AnswerSlot, str | None]) -> bool:
    """An answer may stand in two places, of which the user has changed only one."""
    return any(len({text, known.get(slot)} - {None}) > 1 for slot, text in slots.items())


def _package_word(words: Sequence[str], name: str, version: str | None) -> str | None:
    endings = (f"@{version}", f"=={version}")
    return next((word for word in words if name.lower() in word.lower() and word.endswith(endings)), None)


def _runs_something_else_error() -> ConflictError:
    return ConflictError(
        "The server was edited to run something other than what was installed, so boxd cannot tell how to upgrade it.",
        "Change its version yourself, with `boxd edit`. With `--unset origin`, it becomes a server like any other.",
    )
