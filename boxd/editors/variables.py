"""Fills in an entry's variables, as its client would."""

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
_PLAIN = re.compile(r"(?P<name>[A-Za-z_]\w*)(?::-(?P<fallback>.*))?", re.ASCII | re.DOTALL)


class UnresolvedError(InvalidSpecError):
    """Only the client could tell this variable's value."""

    def __init__(self, message: str, advice: str = "", name: str | None = None, *, fixes: Iterable[Fix] = ()) -> None:
        super().__init__(message, advice, fixes=fixes)
        # Set if a value for this name is all that is missing.
        self.name = name


@dataclass
class Variables:
    entry: ConfigEntry
    # The value of ${input:ID}, or None.
    ask: Callable[[str], str | None]
    # Whether the file may do what the sentence says.
    confirm: Callable[[str], bool]
    # Given each variable that has no value and is no part of a path, which then counts as empty. By default that is
    # an error too.
    on_unresolved: Callable[[UnresolvedError], None] | None = None
    # The names of the user's own variables that were read.
    taken: list[str] = field(default_factory=list)
    environment: Mapping[str, str] = field(default_factory=lambda: os.environ)
    _confirmed: set[str] = field(default_factory=set, init=False)

    def fill(self, text: str) -> str:
        """A path or a command, with its variables filled in."""
        return "".join(piece for piece, _ in self._pieces(text, (), is_path=True))

    def for_spec(self, text: str, *, for_server: Collection[str] = ()) -> str:
        """The text as a value of `args` or `env`, where only a confirmed ${secret:NAME} stays a reference.

        `for_server` are variables that the server itself fills in.
        """
        if self.entry.is_spec and "$${" in text:  # A spec has its literal ${ escaped already.
            return "$${".join(self.for_spec(part, for_server=for_server) for part in text.split("$${"))
        done, literal = "", ""
        is_path = "${workspace" in text or ("/" in text and "://" not in text)
        for piece, is_secret in self._pieces(text, for_server, is_path=is_path):
            if is_secret:
                self.confirm_secret(piece)
            done, literal = (done + escape(literal) + piece, "") if is_secret else (done, literal + piece)
        return done + escape(literal)

    def describe_taken(self) -> str:
        """The variables whose values it has used, in words for the user who is asked to agree."""
        return f"{', '.join(self.taken)} of your environment"

    def confirm_secret(self, reference: str) -> None:
        if reference not in self._confirmed and not self.confirm(f"be given the stored secret {reference}"):
            raise InvalidSpecError(f"It names the stored secret {reference}.", "If it may have that, pass --yes.")
        self._confirmed.add(reference)

    def read_file(self, written: str, *, for_the_installer: bool = False) -> str:
        """A pasted config must not be able to fetch the user's keys unnoticed."""
        workspace = self.entry.workspace
        path = os.path.realpath(os.path.join(workspace or "", os.path.expanduser(written)))
        is_in_the_workspace = workspace and Path(path).parent == Path(workspace).resolve()
        is_expected = is_in_the_workspace and (for_the_installer or ".env" in os.path.basename(path))
        if not is_expected and not self.confirm(f"be given what is in {path}"):
            raise InvalidSpecError(f"It asks for what is in {path}.", "If it may have that, pass --yes.")
        return read_text(Path(path)).removeprefix("\ufeff")

    def _pieces(self, text: str, for_server: Collection[str], *, is_path: bool) -> list[tuple[str, bool]]:
        pieces, at = [], 0
        for found in _VARIABLE.finditer(text):
            try:
                value = self._value(found, for_server)
            except UnresolvedError as error:
                if is_path or not self.on_unresolved:
                    raise
                self.on_unresolved(error)
                value = ""
            is_secret = found[0].startswith("${secret:")
            pieces += [(text[at : found.start()], False), (found[0] if value is None else value, is_secret)]
            at = found.end()
        return [*pieces, (text[at:], False)]

    def _value(self, found: re.Match[str], for_server: Collection[str]) -> str | None:
        """None leaves it as it is."""
        client, workspace = self.entry.client, self.entry.workspace
        if name := found["bare"]:
            if client is None and found[0] == found.string and name.isupper():
                raise UnresolvedError(
                    f"{found[0]} is a variable to Gemini CLI, and plain text to other clients.", fixes=[NameClient()]
                )
            return self._from_environment(name) if client == Editor.GEMINI and name not in for_server else None
        match found["braced"].split(":", 1):
            case ["userHome"]:
                return os.path.expanduser("~")
            case ["/" | "pathSeparator"]:
                return "/"
            case ["workspaceFolder" | "workspaceRoot" | "workspaceFolderBasename" as which]:
                if workspace is None:
                    raise UnresolvedError(f"{found[0]} depends on the folder that is open.", fixes=[NameWorkspace()])
                return os.path.basename(workspace) if which.endswith("name") else workspace
            case ["env", name]:
                return self._from_environment(name)
            case ["file", path]:
                return self.read_file(path).strip()
            case ["input", name]:
                if (value := self.ask(name)) is None:
                    raise UnresolvedError(f"The editor asks for {found[0]}.", f"Pass --input {name}=VALUE.", name)
                return value
            case ["config" | "command" | "workspaceFolder", _]:
                raise UnresolvedError(f"Only the editor knows {found[0]}.", "Write the value in its place.")
        plain = _PLAIN.fullmatch(found["braced"])
        if not plain or plain["name"] in for_server or client not in (None, Editor.CLAUDE_CODE, Editor.GEMINI):
            return None
        if plain["fallback"] is not None and not self.environment.get(plain["name"]):
            return plain["fallback"]
        return self._from_environment(plain["name"])

    def _from_environment(self, name: str) -> str:
        if name not in self.environment:
            raise UnresolvedError(f"It needs the variable {name}, which is not set.", "Set it in this shell.", name)
        if name not in self.taken:
            self.taken.append(name)
        return self.environment[name]


def parse_env_file(text: str) -> Mapping[str, str]:
    values = dotenv_values(stream=io.StringIO(text), interpolate=False)
    return {name: value for name, value in values.items() if value is not None}
