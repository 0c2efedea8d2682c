"""Reads the arguments, variables and headers of a `server.json` as templates, and collects the inputs in them."""

import re
from dataclasses import replace

from boxd.marketplace.entries.answers import is_true
from boxd.marketplace.entries.checks import refusal, shown_text
from boxd.marketplace.entries.records import (
    ArgumentTemplate,
    EntryInput,
    InputFormat,
    InputReference,
    Template,
    literal_argument,
)
from boxd.marketplace.server_json.fields import MAX_INPUTS, InputFields, SettingFields
from boxd.model.keys import is_key_name

# The format has `{name}`. People also write `${name}`, and `${input:name}` as an editor has it.
_PLACEHOLDER = re.compile(r"(?:\$\{(?:input:|env:)?|\{)(?P<name>[A-Za-z_][\w.-]{0,63})\}", re.ASCII)
# A value like `<your key>` shows what to write.
_EXAMPLE = re.compile(r"<[\w -]+>")
# Such an address usually has a password in it.
_DATABASE_ADDRESS = re.compile(r"(?i)(?:connection[-_]?string|dsn|(?:database|db)[-_]?ur[il])$")
# What the description of an Authorization header says if the key does not go behind "Bearer".
_NO_BEARER = re.compile(r"(?i)\b(?:basic|raw|(?:no|not|without)(?: the| an?)? \W?bearer)\b")
# What the description of a boolean option says if the option needs the word "true" or "false" after it.
_TAKES_A_BOOLEAN = re.compile(r"(?i)\bset (?:it |this )?to \W?(?:true|false)\b")
_FORMATS: dict[str, InputFormat] = {"number": "number", "boolean": "boolean", "filepath": "filepath"}
_MAX_KEY_CHARS = 64


class InputCollector:
    """Makes the templates of one install option, and gives each of their inputs a key of its own."""

    def __init__(self) -> None:
        self.inputs: dict[str, EntryInput] = {}

    def variable(self, setting: SettingFields) -> Template:
        """Return the value of a variable. If that is all one input, the input's key is the variable's name."""
        return self._value(setting, setting.name, own_key=setting.name)

    def header(self, setting: SettingFields) -> Template:
        """Return the value of a header."""
        is_authorization = setting.name.lower() == "authorization"
        if is_authorization and "oauth" in setting.description.lower():
            # A login fills this header in, and a key is only the other way.
            optional = {"is_required": False}
            variables = {name: fields.model_copy(update=optional) for name, fields in setting.variables.items()}
            setting = setting.model_copy(update=optional | {"variables": variables})

        if is_authorization and setting.value:
            # As in "Bearer <token>".
            setting = setting.model_copy(update={"value": _EXAMPLE.sub("{Authorization}", setting.value)})
        template = self._value(setting, setting.name, asks_for_undeclared=True)
        return self._with_auth_scheme(template, setting) if is_authorization else template

    def url(self, url: str, variables: dict[str, InputFields]) -> Template:
        """Return the address of a remote server."""
        template = self._split(url, SettingFields(variables=variables), asks_for_undeclared=True)
        # Only a value in the query can be empty, and leave the same address.
        for piece in template:
            if isinstance(piece, InputReference):
                self.inputs[piece.key] = replace(self.inputs[piece.key], is_required=True)
            elif "?" in piece:
                break
        return template

    def argument(self, setting: SettingFields, position: int) -> ArgumentTemplate:
        """Return one of the server's arguments. `position` names an input that has no other name."""
        if not setting.is_named:
            return ArgumentTemplate((self._value(setting, setting.value_hint or setting.name or f"arg{position}"),))

        name = setting.name
        is_bare = setting.model_fields_set <= {"type", "name"} and not is_key_name(name)
        if setting.value == "" or (is_bare and not name.endswith("=")):
            return literal_argument(name)

        option = name if name.startswith("-") else f"--{name}"
        value = self._value(setting, name.strip("-="))
        if name.endswith("="):
            return ArgumentTemplate(((option, *value),))
        if setting.format == "boolean" and _TAKES_A_BOOLEAN.search(setting.description):
            return ArgumentTemplate(((option,), value))

        only_input = self._only_input(value)
        if only_input and only_input.format == "boolean":
            return ArgumentTemplate(((option,),), only_if=only_input.key)
        if setting.format == "boolean" and setting.value in ("true", "false"):
            return literal_argument(option) if is_true(setting.value) else literal_argument()
        # The format cannot say that an option takes no value, so people describe a flag just like any other option.
        may_be_flag = bool(only_input) and not (setting.format or setting.choices or setting.value or setting.default)
        return ArgumentTemplate(((option,), value), may_be_flag=may_be_flag)

    def _only_input(self, template: Template) -> EntryInput | None:
        match template:
            case (InputReference(key),):
                return self.inputs[key]
        return None

    def _with_auth_scheme(self, template: Template, setting: SettingFields) -> Template:
        """Make a bearer token work whether or not the user writes "Bearer" in front of it."""
        match template:
            case (InputReference(key),) if not _NO_BEARER.search(f"{setting.description} {setting.placeholder}"):
                self.inputs[key] = replace(self.inputs[key], auth_scheme="Bearer", adds_auth_scheme=True)
            case (str(scheme), InputReference(key)) if re.fullmatch(r"\w+ ", scheme):
                self.inputs[key] = replace(self.inputs[key], auth_scheme=scheme.strip())
        return template

    def _value(
        self, setting: SettingFields, key: str, *, own_key: str | None = None, asks_for_undeclared: bool = False
    ) -> Template:
        # An empty value is a blank for the user to fill in.
        if not setting.value or _EXAMPLE.fullmatch(setting.value):
            return (self._add(_make_input(key, setting, setting)),)

        is_one_placeholder = bool(_PLACEHOLDER.fullmatch(setting.value))
        return self._split(
            setting.value,
            setting,
            own_key=own_key if is_one_placeholder else None,
            asks_for_undeclared=asks_for_undeclared or is_one_placeholder or setting.is_secret,
        )

    def _split(
        self, text: str, setting: SettingFields, *, own_key: str | None = None, asks_for_undeclared: bool
    ) -> Template:
        """Cut a text at its placeholders. What goes in their places is never searched for more."""
        pieces: list[str | InputReference] = []
        filled: dict[str, str | InputReference] = {}
        position = 0
        for found in _PLACEHOLDER.finditer(text):
            name = found["name"]
            if name not in setting.variables and not asks_for_undeclared:
                continue
            if name not in filled:
                filled[name] = self._placeholder(name, own_key or name, setting)
            pieces += [text[position : found.start()], filled[name]]
            position = found.end()
        pieces.append(text[position:])
        return tuple(piece for piece in pieces if piece)

    def _placeholder(self, name: str, key: str, setting: SettingFields) -> str | InputReference:
        declared = setting.variables.get(name)
        if declared and declared.value:
            return declared.value
        if not declared and name in self.inputs:
            return InputReference(name)

        wanted = _make_input(key, declared or setting, setting, placeholder_name=name)
        return self._add(wanted)

    def _add(self, wanted: EntryInput) -> InputReference:
        # One input may be declared again in each place where it is used.
        if wanted.description and self.inputs.get(wanted.key) == wanted:
            return InputReference(wanted.key)
        if len(self.inputs) >= MAX_INPUTS:
            raise refusal(f"It has more than {MAX_INPUTS} inputs.")

        key = wanted.key
        number = 1
        while key in self.inputs:
            number += 1
            key = f"{wanted.key}-{number}"
        self.inputs[key] = replace(wanted, key=key)
        return InputReference(key)


def _make_input(key: str, fields: InputFields, setting: SettingFields, placeholder_name: str = "") -> EntryInput:
    """Describe an input, which is the setting itself or one of its variables."""
    input_format = _FORMATS.get(fields.format, "string")
    may_be_a_key = input_format == "string" and not fields.choices
    has_key_name = any(names_a_key(name) for name in (key, setting.name, placeholder_name))
    is_secret = fields.is_secret or setting.is_secret or (may_be_a_key and has_key_name)
    is_required = fields.is_required or setting.is_required

    default = fields.default or None
    placeholder = fields.placeholder
    # Nobody publishes a key that works, so the default of a required one is an example too.
    if default and ((is_secret and is_required) or _EXAMPLE.fullmatch(default) or _PLACEHOLDER.fullmatch(default)):
        placeholder = placeholder or default
        default = None

    return EntryInput(
        key=re.sub(r"[^A-Za-z0-9_.-]+", "_", key[:_MAX_KEY_CHARS]).lstrip("-.") or "value",
        description=shown_text(fields.description or setting.description),
        is_required=is_required,
        is_secret=is_secret and input_format != "boolean",
        default=default,
        choices=tuple(choice for choice in fields.choices if choice and choice.isprintable()),
        format=input_format,
        is_repeated=setting.is_repeated,
        placeholder=shown_text(placeholder),
    )


def names_a_key(name: str) -> bool:
    """Tell whether an input of this name is a secret, even if its entry does not say so."""
    return is_key_name(name) or bool(_DATABASE_ADDRESS.search(name))
