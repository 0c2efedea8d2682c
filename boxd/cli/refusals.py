"""Words the daemon's refusal of a spec in terms of the command line that the spec was made from."""

import contextlib
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from boxd.cli import fixes
from boxd.cli.options import OptionField, ServerOptions, flags
from boxd.client import BoxError
from boxd.diagnostics import AddMount, BoxKey, CorrectFields, Fix, LowerLimit, SetOption, UnsetOption, with_fixes
from boxd.model.keys import keys_in

# The fields of ServerOptions that have another name than their key in a spec.
_RENAMED = {
    "constraint": "constraints",
    "package": "packages",
    "port": "ports",
    "disable_tool": "disabled_tools",
    "enable": "enabled",
    "header": "headers",
    "idle_timeout": "idle_timeout_sec",
    "mount": "mounts",
    "rw": "host_path_mode",
    "startup_timeout": "startup_timeout_sec",
    "tool_timeout": "tool_timeout_sec",
}


@dataclass(frozen=True)
class TypedOption:
    """An option that the user gave."""

    name: str
    # Its words on the command line, with each of its values.
    words: list[str]


@dataclass(frozen=True)
class SaveCommand:
    """A `boxd add` or a `boxd edit`, as the user typed it.

    A refused command has changed nothing. The command that a fix gives therefore repeats the other options.
    """

    verb: Literal["add", "edit"]
    server: str
    options: ServerOptions
    command: Sequence[str] = ()
    unset: Sequence[str] = ()

    @contextlib.contextmanager
    def wording_refusals(self) -> Iterator[None]:
        """Reword a BoxError that the block raises, so that its fixes are this command with a change."""
        try:
            yield
        except BoxError as error:
            named = with_option_names(error, self.options)
            proposed = fixes.fixes_of_exception(named)
            hint = with_fixes(named.advice, proposed, self._sentence) if proposed else named.hint
            raise BoxError(named.code, named.phase, named.message, hint, named.log) from None

    def _sentence(self, fix: Fix) -> str:
        match fix:
            case LowerLimit():
                return fix.sentence(f"{self._again(fixes.option_for(fix), without=fix.key)}, or {fix.alternative()}")
            case SetOption():
                return fix.sentence(self._again(fixes.option_for(fix), without=fix.key))
            case UnsetOption():
                removal = f"--unset {fix.key}" if self.verb == "edit" else ""
                return fix.sentence(self._again(removal, without=fix.key))
            case AddMount() if not fix.preparations():
                return fix.sentence(self._again(fix.options()))
            case _:
                return fixes.sentence(fix)

    def _again(self, added: str, *, without: BoxKey | None = None) -> str:
        """Say to run this command again, with the options `added` and without the option for a key."""
        typed = _typed_options(self.options)
        dropped = typed.pop(without, None) if without else None
        if self._may_hold_a_key():
            return self._describe_change(added, dropped)

        words = ["boxd", self.verb, self.server]
        for option in typed.values():
            words += option.words
        for key in self.unset:
            words += ["--unset", key]
        command = shlex.join(["--", *self.command]) if self.command else ""
        line = " ".join(part for part in (shlex.join(words), added, command) if part)
        return f"run `{line}`"

    def _may_hold_a_key(self) -> bool:
        """Whether the command line has something that must not be printed, or a file that is not known here."""
        options = self.options
        if options.oauth_client_secret or options.oauth_private_key:
            return True
        return bool(options.env or options.header or options.url or options.spec or keys_in(list(self.command)))

    def _describe_change(self, added: str, dropped: TypedOption | None) -> str:
        again = f"repeat this `boxd {self.verb}`"
        if added and dropped:
            return f"{again} with `{added}` in the place of its `{dropped.name}`"
        if dropped:
            return f"{again} without `{dropped.name}`"
        if added:
            return f"{again} with `{added}` after the server's name"
        return f"take that key out of the spec's file, and {again}"


def with_option_names(error: BoxError, options: ServerOptions) -> BoxError:
    """Return the error with the option that the user typed in the place of each field that its fixes are about."""
    typed = _typed_options(options)
    message = error.message
    fields: list[str] = []
    are_values_wrong = False
    for fix in fixes.fixes_of_exception(error):
        if isinstance(fix, CorrectFields):
            fields += fix.fields
            are_values_wrong = True
        elif isinstance(fix, LowerLimit | UnsetOption):
            fields.append(f"box.{fix.key}")

    names = []
    for field in fields:
        key = field.removeprefix("box.").partition(".")[0]
        if key in typed:
            message = message.replace(f"{field}:", f"{typed[key].name}:", 1)
            names.append(f"`{typed[key].name}`")

    if are_values_wrong and names:
        hint = f"{error.advice} Correct {' and '.join(dict.fromkeys(names))}, and run the command again."
        return BoxError(error.code, error.phase, message, hint, error.log)

    named = BoxError(error.code, error.phase, message, error.hint, error.log)
    named.advice = error.advice
    named.fixes = error.fixes
    return named


def _typed_options(options: ServerOptions) -> dict[str, TypedOption]:
    """Return the options that were given, by their key in the spec or in its `box`."""
    typed = {}
    for field in flags():
        value = getattr(options, field.name)
        if value is not None and value != []:
            typed[_RENAMED.get(field.name, field.name)] = _typed_option(field, value)
    return typed


def _typed_option(field: OptionField, value: object) -> TypedOption:
    if isinstance(value, bool):
        on, off = field.flag.usage.split("/")
        name = on if value else off
        return TypedOption(name, [name])

    name = field.flag.names[0]
    values = value if isinstance(value, list) else [value]
    words = []
    for each in values:
        words += [name, str(each)]
    return TypedOption(name, words)
