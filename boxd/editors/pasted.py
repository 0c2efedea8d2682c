"""Reads the text of an editor's config that was sent to the daemon.

Unlike `boxd import`, this reads none of this machine's files and variables. All values come with the text.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from boxd.commandline.docker_run import is_docker, read_docker_run
from boxd.diagnostics import Fix, NameClient, NameWorkspace
from boxd.editors.anchoring import spec_with_absolute_paths
from boxd.editors.document import WHERE_SERVERS_STAND, ConfigEntry, Editor, parse_document
from boxd.editors.entry import read_any_entry, server_names
from boxd.editors.remote_offer import RemoteOffer, find_remote_offer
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
    """One entry of a pasted config. It has either a `spec` or an `error`."""

    name: str
    spec: dict[str, Any] | None = None
    error: BoxdError | None = None
    # The variables and inputs that it names.
    variables: list[str] = field(default_factory=list)
    # What it would be given, or would send, that a person should agree to first.
    asks: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    rules: SandboxRules = field(default_factory=SandboxRules)
    # Whether the entry is a spec already, and so describes its own sandbox.
    has_box: bool = False
    # What could take its place, if it runs mcp-remote.
    remote_offer: RemoteOffer | None = None


class _PastedVariables(Variables):
    """Fills in an entry's variables from the values that came with the text, and refuses to read a file."""

    def describe_taken(self) -> str:
        """Name the variables that were used, without saying that they came from anyone's environment."""
        return ", ".join(self.taken)

    def read_file(self, written: str, *, for_the_installer: bool = False) -> str:
        raise InvalidSpecError(
            f"It asks for what is in {written}, and a pasted config reads no file.",
            "Write the values in its place, or use `boxd import`.",
        )


def read_pasted(
    text: str, client: Editor | None, workspace: str | None, values: Mapping[str, str]
) -> Iterator[PastedEntry]:
    """Yield each entry of the text. Raises if the text as a whole cannot be read, or has no servers."""
    document = parse_document(text, None, client, workspace)
    if not document.entries:
        raise InvalidConfigError("The text has no servers.", WHERE_SERVERS_STAND)
    for entry, name in zip(document.entries, server_names(document.entries), strict=True):
        yield _read_entry(entry, name, values, document.input_defaults)


def _read_entry(
    entry: ConfigEntry, name: str, values: Mapping[str, str], input_defaults: Mapping[str, str]
) -> PastedEntry:
    pasted = PastedEntry(name)
    unresolved: list[UnresolvedError] = []

    def look_up_input(input_name: str) -> str | None:
        pasted.variables.append(input_name)
        return values.get(input_name, input_defaults.get(input_name))

    def confirm(action: str) -> bool:
        # Nobody can be asked now, so the question goes into the result.
        pasted.asks.append(f"It would {action}.")
        return True

    # Reading goes on past a variable that has no value, so that the form can ask for all of them at once.
    variables = _PastedVariables(entry, look_up_input, confirm, unresolved.append, environment=values)
    try:
        reading = read_any_entry(variables)
        if unresolved:
            raise unresolved[0]
        pasted.spec = spec_with_absolute_paths(reading)
        pasted.rules = reading.rules
        pasted.has_box = reading.has_box
        pasted.remote_offer = find_remote_offer(reading)
        pasted.variables += _passed_to_docker(pasted.spec)
        pasted.notes = list(reading.notes)
        if reading.left_out:
            pasted.notes.append(f"Left out: {', '.join(reading.left_out)}")
    except BoxdError as error:
        _reword_for_a_form(error)
        pasted.error = error
        if isinstance(error, UnresolvedError):
            unresolved.append(error)

    missing = [error.name for error in unresolved if error.name]
    pasted.variables = list(dict.fromkeys([*pasted.variables, *variables.taken, *missing]))
    return pasted


def _reword_for_a_form(error: BoxdError) -> None:
    for fix in error.fixes:
        if type(fix) in _ADVICE_FOR_A_FORM:
            error.advice = _ADVICE_FOR_A_FORM[type(fix)]
            error.fixes = ()
    if isinstance(error, UnresolvedError) and error.name:
        error.advice = "Give its value, or write ${secret:NAME} in its place."


def _passed_to_docker(spec: dict[str, Any]) -> list[str]:
    """Return the variables that `docker run -e NAME` would take from its user, and that have no value yet."""
    words = [spec.get("command") or "", *spec.get("args", ())]
    if not is_docker(words):
        return []
    return [name for name in read_docker_run(words).passed if name not in spec["env"]]
