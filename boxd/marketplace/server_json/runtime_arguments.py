"""Reads a package's `runtimeArguments`, which an entry means for npx, uvx or `docker run`."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator

from boxd.marketplace.entries.checks import quoted, refusal
from boxd.marketplace.server_json.fields import SettingFields

MAX_RUNTIME_ARGUMENTS = 200


class RuntimeArguments:
    """The arguments that are still to be read.

    Entries write an option and its value as one named argument, as two arguments, or as one text. Here all look alike.
    """

    def __init__(self, settings: Iterable[SettingFields]) -> None:
        parts = (part for setting in settings for part in _taken_apart(setting))
        self._rest = deque(itertools.islice(parts, MAX_RUNTIME_ARGUMENTS + 1))
        if len(self._rest) > MAX_RUNTIME_ARGUMENTS:
            raise refusal(f"It gives its launcher more than {MAX_RUNTIME_ARGUMENTS} arguments.")

    def __bool__(self) -> bool:
        return bool(self._rest)

    @property
    def next_word(self) -> str:
        """The name of the next option, or the text of the next other argument. It is empty for an input."""
        return fixed_word(self._rest[0])

    def take(self) -> SettingFields:
        """Remove the next argument, and return it."""
        return self._rest.popleft()

    def take_all(self) -> list[SettingFields]:
        """Remove the remaining arguments, and return them."""
        return [self.take() for _ in range(len(self._rest))]

    def take_value(self) -> SettingFields:
        """Remove the next option, and return the argument that has its value."""
        option = self.take()
        has_own_value = option.value or option.default
        if not has_own_value and self._rest and not self._rest[0].is_named:
            return self.take()
        return option

    def take_fixed_value(self) -> str:
        """Remove the next option, and return its value, which the entry itself must give."""
        name = self.next_word
        setting = self.take_value()
        text = setting.value or setting.default
        if not text:
            raise refusal(f"It gives its launcher the option {quoted(name)} without a value.")
        return text


def fixed_word(setting: SettingFields) -> str:
    """Return the first word that an argument is written as, or an empty text if that is the user's to give."""
    return setting.name if setting.is_named else setting.value or ""


def _taken_apart(setting: SettingFields) -> Iterator[SettingFields]:
    text = fixed_word(setting)
    words = text.split()
    is_one_option = setting.is_named and len(words) == 1 and "=" not in text
    if is_one_option or not text.startswith("-"):
        yield setting
        return

    for word in words:
        name, _, value = word.partition("=")
        is_option = word.startswith("-")
        update = {"type": "named", "name": name, "value": value} if is_option else {"type": "positional", "value": word}
        yield setting.model_copy(update=update | {"default": None})
    # As in the name `--from=` with a value of its own.
    if setting.is_named and setting.value:
        yield setting.model_copy(update={"type": "positional"})
