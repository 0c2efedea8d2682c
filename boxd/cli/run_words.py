"""Tells boxd's options from the command in the words after `boxd run`.

A `--` should stand between them, but some clients drop it, as the MCP Inspector does.
"""

import os
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from boxd.errors import InvalidRequestError

# What follows this in `boxd run NAME --in-place-of -- COMMAND` is not run. It is there for `boxd unwrap`.
IN_PLACE_OF = "--in-place-of"
# Servers are saved under names like `time` and `git`, so a program in one of these is no sign of a command.
_SYSTEM_DIRECTORIES = ("/bin", "/sbin", "/usr/bin", "/usr/sbin")


@dataclass(frozen=True)
class RunWords:
    """What the words after `boxd run` ask for."""

    options: list[str]
    command: list[str]
    # The name of the saved server to run, if there is no command.
    saved: str | None = None


@dataclass(frozen=True)
class RunGrammar:
    """The options of `boxd run`."""

    # Whether each option takes a value.
    takes_value: Mapping[str, bool]
    # Those that may go with a saved server's name.
    daemon_options: frozenset[str]

    def leading_options(self, words: list[str]) -> list[str]:
        """Return the words up to `--`, or up to the first that is neither an option nor an option's value."""
        count = 0
        while count < len(words) and words[count].startswith("-") and words[count] != "--":
            count += 2 if self.takes_value.get(words[count]) else 1
        return words[:count]

    def options_among(self, words: list[str]) -> list[str]:
        """Return the names of boxd's options that are among these words."""
        names = [word.partition("=")[0] for word in words]
        return [name for name in names if name in self.takes_value]

    def split(self, words: list[str], is_saved: Callable[[str], bool]) -> RunWords:
        """Split the words. `is_saved` is asked only where they could mean either a saved server or a command."""
        before = self.leading_options(words)
        rest = words[len(before) :]
        if not rest or rest[0] == "--":
            return RunWords(before, rest[1:])

        first, *after = rest
        if after[:1] == [IN_PLACE_OF]:
            if self._describes_a_server(before):
                raise _saved_with_options_error(first)
            return RunWords(before, [], saved=first)

        as_a_command = RunWords(before, rest)
        if "/" in first:
            return as_a_command

        options_after = self.leading_options(after)
        left_over = after[len(options_after) :]
        are_boxds = all(word.partition("=")[0] in self.takes_value for word in options_after if word.startswith("-"))
        has_arguments = not are_boxds or (bool(left_over) and left_over[0] != "--")
        if has_arguments:
            if not shutil.which(first) and is_saved(first):
                raise _saved_with_options_error(first)
            return as_a_command

        names_a_daemon = not self.daemon_options.isdisjoint(self.options_among(options_after))
        could_be_a_program = self._describes_a_server(before) or (_is_users_program(first) and not names_a_daemon)
        if could_be_a_program and not is_saved(first):
            return as_a_command
        if left_over or self._describes_a_server(before + options_after):
            raise _saved_with_options_error(first)
        return RunWords(before + options_after, [], saved=first)

    def _describes_a_server(self, options: list[str]) -> bool:
        return not self.daemon_options.issuperset(self.options_among(options))


def _is_users_program(word: str) -> bool:
    found = shutil.which(word)
    return found is not None and ("mcp" in word or os.path.dirname(found) not in _SYSTEM_DIRECTORIES)


def _saved_with_options_error(name: str) -> InvalidRequestError:
    return InvalidRequestError(
        f"{name!r} is taken for a saved server's name, and a saved server runs with its own options and arguments.",
        "Change them with `boxd edit`. If it is a command, put `--` before it, and boxd's options before that.",
    )
