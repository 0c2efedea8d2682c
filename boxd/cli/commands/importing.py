"""`boxd import`. It only saves specs, which the daemon checks like any other, so a file cannot widen the policy."""

import getpass
import json
import shlex
import sys
from typing import Annotated, Any

from typer import Exit, Option

from boxd.cli import entries, output
from boxd.cli.commands.exporting import outline_of
from boxd.cli.connection import ask
from boxd.cli.grants import Grants, find_grants
from boxd.client import BoxError
from boxd.client._address import route
from boxd.diagnostics import AllowRoot, fixes_from_json
from boxd.editors.anchoring import spec_with_absolute_paths
from boxd.editors.document import ConfigEntry
from boxd.editors.entry import Reading, SkippedError, read_any_entry
from boxd.editors.exported import Saved
from boxd.editors.variables import Variables
from boxd.errors import BoxdError, InvalidConfigError
from boxd.model.server import parse_spec


def import_(
    file: entries.File,
    only: entries.Only = None,
    client: entries.WhichClient = None,
    workspace: entries.Workspace = None,
    inputs: entries.Inputs = None,
    replace: Annotated[bool, Option("--replace", help="Replace saved servers of the same names.")] = False,
    yes: Annotated[bool, Option("--yes", "-y", help="Let entries have the files and secrets they name.")] = False,
) -> None:
    """Save the servers of another client's config file; - is stdin. Exits with 1 if any is refused."""
    document, chosen = entries.load(file, only, client, workspace)
    if not chosen:
        raise InvalidConfigError(
            f"{file} has no servers that boxd recognises, so nothing was imported.", entries.WHERE_SERVERS_STAND
        )
    answers = entries.answers(document, inputs)

    def ask_for(name: str) -> str | None:
        if name not in answers and sys.stdin.isatty():
            answers[name] = getpass.getpass(output.plain(f"Value of ${{input:{name}}}: "))
        return answers.get(name)

    refused = 0 if only else entries.report_unrecognised(document, "it is not imported")
    for entry, name in entries.named(document, chosen):

        def confirm(what: str, entry: ConfigEntry = entry) -> bool:
            return yes or (str(file) != "-" and entries.agrees(f"May {entry.name} {what}?"))

        try:
            reading = read_any_entry(Variables(entry, ask_for, confirm), _saved(name) if replace else None)
            grants = _propose(name, spec_with_absolute_paths(reading), reading)
            spec, proposal = grants.spec, grants.proposal
            proposal.should_deny_network &= not reading.has_box
            saved = spec | {"box": spec["box"] | {"network": "deny"}} if proposal.should_deny_network else spec
            ask("PUT", route("servers", name), saved, {} if replace else {"If-None-Match": "*"})
        except SkippedError as error:
            entries.report(entry, f"skipped. {error.message} {error.hint}".strip())
        except (BoxdError, BoxError) as error:
            if error.code in ("daemon_unavailable", "forbidden", "unauthorized"):
                raise
            refused += 1
            hint = "Pass --replace to replace it." if error.code == "conflict" else error.hint
            again = " Then import it again." if _needs_a_root(error) else ""
            entries.report(entry, f"refused. {error.message}", hint + again)
        else:
            state = ("" if name == entry.name else f" as {name}") + ("" if spec.get("enabled", True) else ", disabled")
            facts = ("From your environment it got", reading.variables.taken), ("Left out", reading.left_out)
            notes = [*reading.notes, *(f"{what}: {', '.join(names)}" for what, names in facts if names)]
            if reading.keeps_stored_keys:
                notes.append("It keeps its stored keys.")
            entries.report(entry, f"imported{state}", *_access(name, spec, grants), *notes)
    if refused:
        raise Exit(1)


def _needs_a_root(error: BoxdError | BoxError) -> bool:
    fixes = error.fixes if isinstance(error, BoxdError) else fixes_from_json(error.fixes)
    return any(isinstance(fix, AllowRoot) for fix in fixes or ())


def _saved(name: str) -> Saved | None:
    try:
        return Saved(outline_of(name), ask("GET", route("servers", name)))
    except BoxError as error:
        if error.code != "not_found":
            raise
        return None


def _propose(name: str, spec: dict[str, Any], reading: Reading) -> Grants:
    if reading.keeps_stored_keys and not reading.rules.denies_anything:
        return Grants(spec)  # Only the daemon has the values that it would take to plan it.
    if "url" in spec:
        parse_spec(spec)  # This refuses a hidden value, which would send the replaced server's key to this address.
        return Grants(spec)
    return find_grants(name, spec, reading.rules)


def _access(name: str, spec: dict[str, Any], grants: Grants) -> list[str]:
    proposal = grants.proposal
    box = spec["box"]
    widening = ("profile", "network", "host_path", "host_path_mode", "mounts", "read_only_rootfs")
    asked = {key: box[key] for key in widening if key in box}
    asked |= {"trusted": True} if spec.get("trusted") else {}
    lines = [f"The file gives it: {json.dumps(asked, ensure_ascii=False)}"] if asked else []
    lines += [f"It can {line}" for line in grants.describe_given()]
    lines += [f"Denied: {line}" for line in grants.describe_needed()]
    lines += [f"To grant: {grants.shell_command(name)}"] if grants.options() else []
    if "url" in spec:
        lines.append("It is a remote server, which no sandbox holds.")
    elif proposal.is_offline:
        how = f"`boxd logs {shlex.quote(name)}` will name those that it asks for."
        lines.append(f"It reaches no host. {how * proposal.should_deny_network}".strip())
    return lines + proposal.notes
