"""Fills in the variables of a client's entry, such as ${env:NAME} and ${workspaceFolder}, as the client would."""

import io
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from dotenv import dotenv_values

from boxd.diagnostics import Fix, NameClient, NameWorkspace
from boxd.editors.document import ConfigEntry, Editor, read_text
from boxd.errors import InvalidSpecError
from boxd.model.raw import escape

_VARIABLE = re.compile(r"\$\{(?P<braced>[^{}]*)\}|\$(?P<bare>[A-Za-z_]\w*)", re.ASCII)
# opencode writes {env:NAME} and {file:PATH}. LibreChat has {{NAME}} for what it knows of each of its users.
_VARIABLE_OF_CLIENT: dict[Editor | None, re.Pattern[str]] = {
    Editor.OPENCODE: re.compile(r"\$?\{(?P<braced>(?:env|file):[^{}]*)\}"),
    Editor.LIBRECHAT: re.compile(r"\$\{(?P<braced>[^{}]*)\}|\{\{(?P<per_user>\w+)\}\}", re.ASCII),
}
# What stands between the braces of ${NAME} or ${NAME:-fallback}.
_SHELL_STYLE = re.compile(r"(?P<name>[A-Za-z_]\w*)(?::-(?P<fallback>.*))?", re.ASCII | re.DOTALL)
# The clients that fill those in. None is an unknown client, which may be one of them.
_CLIENTS_WITH_SHELL_STYLE = (None, Editor.CLAUDE_CODE, Editor.GEMINI, Editor.LIBRECHAT)


class UnresolvedError(InvalidSpecError):
    """An entry has a variable whose value boxd cannot find."""

    def __init__(self, message: str, advice: str = "", name: str | None = None, *, fixes: Iterable[Fix] = ()) -> None:
        super().__init__(message, advice, fixes=fixes)
        # The name of the variable or the input, if giving it a value is all that is needed.
        self.name = name


@dataclass(frozen=True)
class _Piece:
    """A part of a text whose variables have been filled in. It is either literal text or one ${secret:NAME}."""

    text: str
    is_secret: bool = False


@dataclass
class Variables:
    """Fills in the variables of one entry, and asks the user before the entry gets a secret or a file's content."""

    entry: ConfigEntry
    # Returns the value for the ID of ${input:ID}, or None if there is none.
    ask: Callable[[str], str | None]
    # Returns whether the entry may do something, which is worded to follow "It would".
    confirm: Callable[[str], bool]
    # If this is set, a variable with no value is reported to it and counts as empty, unless it is part of a path.
    # Otherwise such a variable raises UnresolvedError.
    on_unresolved: Callable[[UnresolvedError], None] | None = None
    # The names of the user's own variables that were read.
    taken: list[str] = field(default_factory=list)
    environment: Mapping[str, str] = field(default_factory=lambda: os.environ)
    _confirmed: set[str] = field(default_factory=set, init=False)
    _texts_from_files: list[str] = field(default_factory=list, init=False)

    def fill(self, text: str) -> str:
        """Return a path or a command with its variables filled in. Every variable must have a value."""
        return "".join(piece.text for piece in self._fill_pieces(text, (), is_path=True))

    def for_spec(self, text: str, *, for_server: Collection[str] = ()) -> str:
        """Return the text as a value of `args` or `env`, with its variables filled in.

        The result is escaped, so that only a ${secret:NAME} that the user has confirmed stays a reference. The
        variables in `for_server` are left for the server itself to fill in.
        """
        if self.entry.is_spec and "$${" in text:  # A spec has its literal ${ escaped already.
            parts = [self.for_spec(part, for_server=for_server) for part in text.split("$${")]
            return "$${".join(parts)

        is_path = "${workspace" in text or ("/" in text and "://" not in text)
        result = ""
        # Literal pieces are joined before they are escaped, since a `$` and a `{` may come from two of them.
        literal = ""
        for piece in self._fill_pieces(text, for_server, is_path=is_path):
            if piece.is_secret:
                self.confirm_secret(piece.text)
                result += escape(literal) + piece.text
                literal = ""
            else:
                literal += piece.text
        return result + escape(literal)

    def private_values(self) -> list[str]:
        """Return the values of the user's variables and files that have been filled in so far."""
        values = [self.environment.get(name, "") for name in self.taken] + self._texts_from_files
        return [value for value in values if value]

    def describe_taken(self) -> str:
        """Name the variables whose values were used, in words for the user who is asked to agree."""
        return f"{', '.join(self.taken)} of your environment"

    def confirm_secret(self, reference: str) -> None:
        """Ask once whether the entry may have this ${secret:NAME}. Raises InvalidSpecError if it may not."""
        if reference not in self._confirmed and not self.confirm(f"be given the stored secret {reference}"):
            raise InvalidSpecError(f"It names the stored secret {reference}.", "If it may have that, pass --yes.")
        self._confirmed.add(reference)

    def read_file(self, written: str, *, for_the_installer: bool = False) -> str:
        """Return the text of a file that the entry names.

        A config that was copied from a stranger must not be able to fetch the user's keys unnoticed. So the user is
        asked first, unless it is a `.env` file or an installer's settings, directly in the workspace.
        """
        workspace = self.entry.workspace
        path = os.path.realpath(os.path.join(workspace or "", os.path.expanduser(written)))
        is_in_the_workspace = workspace and Path(path).parent == Path(workspace).resolve()
        is_expected = is_in_the_workspace and (for_the_installer or ".env" in os.path.basename(path))
        if not is_expected and not self.confirm(f"be given what is in {path}"):
            raise InvalidSpecError(f"It asks for what is in {path}.", "If it may have that, pass --yes.")
        return read_text(Path(path)).removeprefix("\ufeff")

    def _fill_pieces(self, text: str, for_server: Collection[str], *, is_path: bool) -> list[_Piece]:
        pieces = []
        position = 0
        for found in _VARIABLE_OF_CLIENT.get(self.entry.client, _VARIABLE).finditer(text):
            try:
                value = self._resolve(found, for_server)
            except UnresolvedError as error:
                # A path with a part missing would name some other place.
                if is_path or not self.on_unresolved:
                    raise
                self.on_unresolved(error)
                value = ""

            pieces.append(_Piece(text[position : found.start()]))
            pieces.append(_Piece(value, is_secret=found[0].startswith("${secret:")))
            position = found.end()
        pieces.append(_Piece(text[position:]))
        return pieces

    def _resolve(self, found: re.Match[str], for_server: Collection[str]) -> str:
        """Return the value of one variable, or the variable as it is written if the client would leave it alone."""
        written = found[0]
        if found.lastgroup == "per_user":
            return self._from_input(found["per_user"], written)
        if found.lastgroup == "bare":
            return self._resolve_bare(found, for_server)

        match found["braced"].split(":", 1):
            case ["userHome"]:
                return os.path.expanduser("~")
            case ["/" | "pathSeparator"]:
                return "/"
            case ["workspaceFolder" | "workspaceRoot"]:
                return self._require_workspace(written)
            case ["workspaceFolderBasename"]:
                return os.path.basename(self._require_workspace(written))
            case ["env", name]:
                return self._from_environment(name)
            case ["file", path]:
                text = self.read_file(self._from_its_config(path)).strip()
                self._texts_from_files.append(text)
                return text
            case ["input", name]:
                return self._from_input(name, written)
            case ["config" | "command" | "workspaceFolder", _]:
                raise UnresolvedError(f"Only the editor knows {written}.", "Write the value in its place.")
        return self._resolve_shell_style(found, for_server)

    def _resolve_bare(self, found: re.Match[str], for_server: Collection[str]) -> str:
        """Resolve $NAME, which only Gemini CLI fills in."""
        written = found[0]
        name = found["bare"]
        is_the_whole_text = written == found.string
        if self.entry.client is None and is_the_whole_text and name.isupper():
            raise UnresolvedError(
                f"{written} is a variable to Gemini CLI, and plain text to other clients.", fixes=[NameClient()]
            )

        if self.entry.client == Editor.GEMINI and name not in for_server:
            return self._from_environment(name)
        return written

    def _resolve_shell_style(self, found: re.Match[str], for_server: Collection[str]) -> str:
        """Resolve ${NAME} or ${NAME:-fallback}."""
        variable = _SHELL_STYLE.fullmatch(found["braced"])
        if not variable or variable["name"] in for_server or self.entry.client not in _CLIENTS_WITH_SHELL_STYLE:
            return found[0]
        if variable["fallback"] is not None and not self.environment.get(variable["name"]):
            return variable["fallback"]
        return self._from_environment(variable["name"])

    def _from_its_config(self, path: str) -> str:
        """To opencode, a relative path starts beside its config file."""
        config = self.entry.source.path
        if self.entry.client != Editor.OPENCODE or config is None:
            return path
        return os.path.join(config.absolute().parent, os.path.expanduser(path))

    def _require_workspace(self, written: str) -> str:
        if self.entry.workspace is None:
            raise UnresolvedError(f"{written} depends on the folder that is open.", fixes=[NameWorkspace()])
        return self.entry.workspace

    def _from_input(self, name: str, written: str) -> str:
        value = self.ask(name)
        if value is None:
            raise UnresolvedError(f"The editor asks for {written}.", f"Pass --input {name}=VALUE.", name)
        return value

    def _from_environment(self, name: str) -> str:
        if name not in self.environment:
            raise UnresolvedError(f"It needs the variable {name}, which is not set.", "Set it in this shell.", name)
        if name not in self.taken:
            self.taken.append(name)
        return self.environment[name]


def parse_env_file(text: str) -> Mapping[str, str]:
    """Return the variables that a `.env` file sets. Nothing in their values is filled in."""
    values = dotenv_values(stream=io.StringIO(text), interpolate=False)
    return {name: value for name, value in values.items() if value is not None}
