"""Reads the options that stand between a launcher, such as uvx or npx, and what it is to run."""

from collections.abc import Sequence
from typing import NamedTuple

from boxd.errors import InvalidSpecError


class LauncherOption(NamedTuple):
    """One option of a launcher, under its long name. A flag has no value."""

    name: str
    value: str | None = None

    def __str__(self) -> str:
        return self.name if self.value is None else f"{self.name}={self.value}"


class LauncherOptions(NamedTuple):
    """The options that a launcher such as uvx is given, and the words that follow them."""

    given: list[LauncherOption]
    rest: list[str]

    def has(self, *names: str) -> bool:
        return any(option.name in names for option in self.given)

    def values(self, name: str) -> tuple[str, ...]:
        return tuple(option.value or "" for option in self.given if option.name == name)

    def last_value(self, name: str) -> str | None:
        values = self.values(name)
        return values[-1] if values else None

    def words(self, names: set[str]) -> tuple[str, ...]:
        """Return the options with these names, each as one word of a command line."""
        return tuple(str(option) for option in self.given if option.name in names)


def read_options(
    launcher: str, args: Sequence[str], *, valued: set[str], flags: set[str], aliases: dict[str, str]
) -> LauncherOptions:
    """Read a launcher's options, up to its first other word. An unknown option is refused rather than dropped.

    A `valued` option takes a value, and a flag takes none.
    """
    given = []
    rest = list(args)
    while rest and rest[0].startswith("-"):
        word = rest.pop(0)
        if word == "--":
            break

        written_name, equals, value = word.partition("=")
        name = aliases.get(written_name, written_name)
        if name in flags:
            given.append(LauncherOption(name))
        elif name in valued and equals:
            given.append(LauncherOption(name, value))
        elif name in valued and rest:
            given.append(LauncherOption(name, rest.pop(0)))
        else:
            raise InvalidSpecError(
                f"args: boxd installs for `{launcher}` itself, and cannot apply the option {name}.",
                f"Remove it. The options that take a value are {', '.join(sorted(valued))}.",
            )

    if not rest:
        raise InvalidSpecError(f"args: `{launcher}` is given nothing to run.", "Add the package or the program.")
    return LauncherOptions(given, rest)
