"""Turns the `${...}` of a bundle's manifest into templates, and its `user_config` into inputs. No I/O."""

import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from boxd.marketplace.entries.checks import quoted, shown_text
from boxd.marketplace.entries.records import EntryInput, InputFormat, InputReference, Template, keys_in_template
from boxd.marketplace.server_json.fields import PublishedFields
from boxd.marketplace.server_json.inputs import names_a_key
from boxd.model.base import Text
from boxd.model.bundle import BUNDLE_PATH, HOME_PATH
from boxd.model.server import scalar_as_text
from boxd.policy.bundle_archive import unusable_bundle_error

_VARIABLE = re.compile(r"\$\{([^${}]{1,200})\}")
_USER_CONFIG = "user_config."
# The server's HOME is its own, so that a manifest cannot point it at the user's.
_FIXED = {"__dirname": BUNDLE_PATH, "HOME": HOME_PATH, "pathSeparator": "/", "/": "/"}
# Only the user can say where these are, and so give them.
_USERS_FOLDERS = {"DESKTOP": "~/Desktop", "DOCUMENTS": "~/Documents", "DOWNLOADS": "~/Downloads"}
_FORMATS: dict[str, InputFormat] = {
    "string": "string",
    "number": "number",
    "boolean": "boolean",
    "file": "filepath",
    "directory": "directory",
}
# A default that names the user's files. One in a hidden folder of HOME is for the server's own data instead.
_HOST_PATH = re.compile(r"/|~|\$\{HOME\}(?!(/|\$\{(/|pathSeparator)\})\.\w)|\$\{(DESKTOP|DOCUMENTS|DOWNLOADS)\}")
_KEY = re.compile(r"[\w.-]{1,100}")
_OPTION = re.compile(r"--?[A-Za-z][\w-]*")


def _as_text(value: object) -> object:
    # To JSON, 10.0 is the number 10. A server that expects a whole number would refuse the text "10.0".
    is_whole = isinstance(value, float) and value.is_integer()
    return f"{value:.0f}" if is_whole else scalar_as_text(value)


_Default = Annotated[Text, BeforeValidator(_as_text)]


class UserSetting(PublishedFields):
    """One key of a manifest's `user_config`."""

    type: Literal["string", "number", "boolean", "directory", "file"] = "string"
    title: Text = ""
    description: Text = ""
    required: bool = False
    default: _Default | Annotated[list[_Default], Field(max_length=100)] | None = None
    multiple: bool = False
    sensitive: bool = False
    min: float | None = None
    max: float | None = None


class BundleVariables:
    """Fills in the variables of one manifest, and collects the inputs that its texts refer to."""

    def __init__(self, settings: Mapping[str, UserSetting]) -> None:
        self._settings = settings
        self._inputs: dict[str, EntryInput] = {}

    def inputs(self) -> tuple[EntryInput, ...]:
        """Return the inputs of the templates that were made, in the order of the manifest."""
        keys = dict.fromkeys([*self._settings, *_USERS_FOLDERS])
        return tuple(self._inputs[key] for key in keys if key in self._inputs)

    def fixed_text(self, text: str) -> str:
        """Fill in a text in which no input may stand, such as the command."""
        template = self.template(text)
        if keys_in_template(template):
            raise unusable_bundle_error("its command is a setting, so the program to run is not known")
        return "".join(piece for piece in template if isinstance(piece, str))

    def template(self, text: str) -> Template:
        """Return the template of an argument or of a variable's value. An unknown `${...}` stays as text."""
        # A manifest that was written on Windows may join a path with backslashes.
        if text.startswith("${__dirname}"):
            text = text.replace("\\", "/")

        pieces: list[str | InputReference] = []
        for position, part in enumerate(_VARIABLE.split(text)):
            is_variable = position % 2 == 1
            pieces.append(self._piece_for(part) if is_variable else part)
        return tuple(piece for piece in pieces if piece) or ("",)

    def arguments(self, words: Sequence[str]) -> list[tuple[Template, ...]]:
        """Return the arguments in groups, so that an option is left out along with a value that is not given."""
        groups: list[tuple[Template, ...]] = []
        previous = ""
        for word in words:
            template = self.template(word)
            wanted = [self._inputs[key] for key in keys_in_template(template)]
            # Several values follow their option as a list, and do not repeat it.
            if _OPTION.fullmatch(previous) and wanted and not any(each.is_repeated for each in wanted):
                groups[-1] += (template,)
            else:
                groups.append((template,))
            previous = word
        return groups

    def _piece_for(self, name: str) -> str | InputReference:
        if name in _FIXED:
            return _FIXED[name]
        if name in _USERS_FOLDERS:
            description = f"The folder that it gets as your {name.lower()}."
            folder = EntryInput(name, description, True, format="directory", placeholder=_USERS_FOLDERS[name])
            self._inputs.setdefault(name, folder)
            return InputReference(name)
        if not name.startswith(_USER_CONFIG):
            return f"${{{name}}}"

        key = name.removeprefix(_USER_CONFIG)
        if key not in self._settings or not _KEY.fullmatch(key):
            raise unusable_bundle_error(f"it uses the setting {quoted(key)}, and does not declare it well")
        if key not in self._inputs:
            self._inputs[key] = _input_for(key, self._settings[key])
        return InputReference(key)


def _input_for(key: str, setting: UserSetting) -> EntryInput:
    written = setting.default if isinstance(setting.default, list) else [setting.default]
    defaults = [text for text in written if text]

    # A manifest never chooses a path of the host. Such a default is only a suggestion, and the user must answer.
    placeholder = ""
    if setting.type in ("file", "directory") and any(_HOST_PATH.match(text) for text in defaults):
        placeholder = _fill_in(defaults[0], _FIXED | _USERS_FOLDERS | {"HOME": "~"})
        defaults = []

    in_home = {name: HOME_PATH + path.removeprefix("~") for name, path in _USERS_FOLDERS.items()}
    values = tuple(_fill_in(text, _FIXED | in_home) for text in defaults)
    default = values if setting.multiple else ",".join(values)
    return EntryInput(
        key=key,
        description=shown_text(setting.description or setting.title),
        is_required=setting.required or bool(placeholder),
        is_secret=setting.sensitive or (setting.type == "string" and names_a_key(key)),
        default=default or None,
        format=_FORMATS[setting.type],
        is_repeated=setting.multiple,
        minimum=setting.min,
        maximum=setting.max,
        placeholder=shown_text(placeholder),
    )


def _fill_in(text: str, values: Mapping[str, str]) -> str:
    return _VARIABLE.sub(lambda found: values.get(found[1], found[0]), text)
