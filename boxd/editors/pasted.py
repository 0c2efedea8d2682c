"""Reads a config that was sent to the daemon. Unlike `boxd import`, it takes nothing of this machine's user."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from boxd.commandline.docker_run import is_docker, read_docker_run
from boxd.diagnostics import Fix, NameClient, NameWorkspace
from boxd.editors.anchoring import spec_with_absolute_paths
from boxd.editors.document import ConfigEntry, Editor, parse_document
from boxd.editors.entry import read_any_entry, server_names
from boxd.editors.sandbox_rules import SandboxRules
from boxd.editors.variables import UnresolvedError, Variables
from boxd.errors import BoxdError, InvalidConfigError, InvalidSpecError

# These fixes name an option of `boxd import`, and whoever pastes a config has a form instead.
_ADVICE_FOR_A_FORM: dict[type[Fix], str] = {
    NameClient: "Choose the client that it is from.",
    NameWorkspace: "Give the folder that the client has open, or write the whole path.",
}


@dataclass
class PastedEntry:
    """One entry of a pasted config, as a spec or as an error."""

    name: str
    spec: dict[str, Any] | None = None
    error: BoxdError | None = None
    # The variables and inputs that it names.
    variables: list[str] = field(default_factory=list)
    # What it would be given, or would send, that its reader should agree to first.
    asks: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    rules: SandboxRules = field(default_factory=SandboxRules)
    has_box: bool = False


class _WithoutFiles(Variables):
    def describe_taken(self) -> str:
        """Their values came with the text, and not from anyone's environment."""
        return ", ".join(self.taken)

    def read_file(self, written: str, *, for_the_installer: bool = False) -> str:
        raise InvalidSpecError(
            f"It asks for what is in {written}, and a pasted config reads no file.",
            "Write the values in its place, or use `boxd import`.",
        )


def read_pasted(
    text: str, client: Editor | None, workspace: str | None, values: Mapping[str, str]
) -> Iterator[PastedEntry]:
    document = parse_document(text, None, client, workspace)
    if not document.entries:
        raise InvalidConfigError(
            "The text has no servers.", "They stand under mcpServers, servers, context_servers or mcp_servers."
        )
    for entry, name in zip(document.entries, server_names(document.entries), strict=True):
        yield _read(entry, name, values, document.input_defaults)


def _read(entry: ConfigEntry, name: str, values: Mapping[str, str], defaults: Mapping[str, str]) -> PastedEntry:
    pasted, unset = PastedEntry(name), list[UnresolvedError]()

    def ask(name: str) -> str | None:
        pasted.variables.append(name)
        return values.get(name, defaults.get(name))

    def confirm(what: str) -> bool:
        pasted.asks.append(f"It would {what}.")
        return True

    variables = _WithoutFiles(entry, ask, confirm, unset.append, environment=values)
    try:
        reading = read_any_entry(variables)
        if unset:
            raise unset[0]
        pasted.spec = spec_with_absolute_paths(reading)
        pasted.rules = reading.rules
        pasted.has_box = reading.has_box
        pasted.variables += _passed_to_docker(pasted.spec)
        pasted.notes = reading.notes + [f"Left out: {', '.join(reading.left_out)}"] * bool(reading.left_out)
    except BoxdError as error:
        pasted.error = error
        for fix in error.fixes:
            if type(fix) in _ADVICE_FOR_A_FORM:
                error.advice = _ADVICE_FOR_A_FORM[type(fix)]
                error.fixes = ()
        if isinstance(error, UnresolvedError) and error.name:
            error.advice = "Give its value, or write ${secret:NAME} in its place."
            unset.append(error)
    pasted.variables = list(dict.fromkeys([*pasted.variables, *variables.taken, *(e.name for e in unset if e.name)]))
    return pasted


def _passed_to_docker(spec: dict[str, Any]) -> list[str]:
    """The variables that `docker run -e NAME` would take from its user."""
    words = [spec.get("command") or "", *spec.get("args", ())]
    return [name for name in read_docker_run(words).passed if name not in spec["env"]] if is_docker(words) else []
