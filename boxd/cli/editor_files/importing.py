"""Saves the entries of an editor's file as servers.

It only saves specs, which the daemon checks like any other. So a file cannot widen the policy.
"""

import getpass
import json
import shlex
import sys
from functools import partial
from typing import Any

from boxd.cli import fixes, output
from boxd.cli.connection import ask, fetch_outline, save_server
from boxd.cli.editor_files.entries import EditorFile, affects_every_entry, hint_for_refusal, report
from boxd.cli.editor_files.grants import Grants, find_grants_for_entry
from boxd.cli.editor_files.lookup import Lookups
from boxd.cli.editor_files.remote_offers import Confirm, accepted_spec, login_advice
from boxd.client import BoxError, route
from boxd.diagnostics import AllowRoot
from boxd.editors.anchoring import spec_with_absolute_paths
from boxd.editors.document import ConfigEntry
from boxd.editors.entry import Reading, SkippedError, read_any_entry
from boxd.editors.exported import Saved
from boxd.editors.remote_offer import find_remote_offer
from boxd.editors.variables import Variables
from boxd.errors import BoxdError
from boxd.model.server import parse_spec
from boxd.registry.previews import with_network

# The options of `box` with which a file can give its own server more, and which the report therefore shows.
_WIDENING_KEYS = (
    *("profile", "network", "ports", "host_path", "host_path_mode", "mounts", "read_only_rootfs"),
    *("packages", "browser", "build", "setup"),
)


def import_file(file: EditorFile, *, replace: bool, yes: bool, keep_mcp_remote: bool) -> bool:
    """Import each chosen entry, and report on it. Return whether none was refused."""
    file.require_entries("nothing was imported")
    refused = file.report_unrecognised("it is not imported")

    confirm = partial(_confirm, file, yes=yes)
    for entry, name in file.named_entries():
        try:
            reading = read_any_entry(_make_variables(file, entry, confirm), _fetch_saved(name) if replace else None)
            if keep_mcp_remote or not _import_as_remote(reading, name, confirm, replace=replace):
                _import_entry(reading, name, file.lookups, replace=replace)
        except SkippedError as error:
            report(entry, f"skipped. {error.message} {error.hint}".strip())
        except (BoxdError, BoxError) as error:
            if affects_every_entry(error):
                raise
            refused += 1
            report(entry, f"refused. {error.message}", _import_hint(error))
    return refused == 0


def _confirm(file: EditorFile, question: str, *, yes: bool) -> bool:
    if yes:
        return True
    # If the file came on stdin, no answer can.
    return str(file.path) != "-" and output.confirm(question)


def _make_variables(file: EditorFile, entry: ConfigEntry, confirm: Confirm) -> Variables:
    """Return what fills in an entry's variables. It asks the user for missing inputs, and before it takes a key."""

    def look_up_input(input_id: str) -> str | None:
        if input_id not in file.inputs and sys.stdin.isatty():
            file.inputs[input_id] = getpass.getpass(output.plain(f"Value of ${{input:{input_id}}}: "))
        return file.inputs.get(input_id)

    return Variables(entry, look_up_input, lambda action: confirm(f"May {entry.name} {action}?"))


def _import_as_remote(reading: Reading, name: str, confirm: Confirm, *, replace: bool) -> bool:
    """Offer to save an entry that runs mcp-remote as a remote server, and return whether that was done."""
    offer = find_remote_offer(reading)
    spec = accepted_spec(name, reading, offer, confirm) if offer else None
    if spec is None:
        return False
    save_server(name, spec, only_new=not replace)
    outcome = f"imported as the remote server {name}"
    if not spec.get("enabled", True):
        outcome += ", disabled"
    report(reading.variables.entry, outcome, *login_advice(name, spec), *_reading_notes(reading))
    return True


def _import_entry(reading: Reading, name: str, lookups: Lookups | None, *, replace: bool) -> None:
    entry = reading.variables.entry
    grants = _find_grants_if_possible(name, spec_with_absolute_paths(reading), reading, lookups)

    # An entry with a `box` has described its own sandbox, and is saved as it is.
    logs_hosts = grants.proposal.should_deny_network and not reading.has_box
    spec = with_network(grants.spec, "deny") if logs_hosts else grants.spec
    save_server(name, spec, only_new=not replace)

    outcome = "imported"
    if name != entry.name:
        outcome += f" as {name}"
    if not spec.get("enabled", True):
        outcome += ", disabled"
    report(entry, outcome, *_describe_access(name, grants, logs_hosts=logs_hosts), *_reading_notes(reading))


def _fetch_saved(name: str) -> Saved | None:
    try:
        return Saved(fetch_outline(name), ask("GET", route("servers", name)))
    except BoxError as error:
        if error.code != "not_found":
            raise
        return None


def _find_grants_if_possible(name: str, spec: dict[str, Any], reading: Reading, lookups: Lookups | None) -> Grants:
    if reading.keeps_stored_keys and not reading.rules.denies_anything:
        return Grants(spec)  # It has hidden values in the place of its keys, and cannot be planned without them.
    if "url" in spec:
        parse_spec(spec)  # This refuses a hidden value, which would send the replaced server's key to this address.
        return Grants(spec)
    return find_grants_for_entry(name, spec, reading, lookups)


def _describe_access(name: str, grants: Grants, *, logs_hosts: bool) -> list[str]:
    lines = []
    asked = _widening_options(grants.spec)
    if asked:
        lines.append(f"The file gives it: {json.dumps(asked, ensure_ascii=False)}")
    lines += [f"It can {phrase}" for phrase in grants.describe_given()]
    lines += [f"Denied: {phrase}" for phrase in grants.describe_needed()]
    if grants.options():
        lines.append(f"To grant: {grants.shell_command(name)}")

    if "url" in grants.spec:
        lines.append("It is a remote server, which no sandbox holds.")
        lines += login_advice(name, grants.spec)
    elif grants.proposal.is_offline and logs_hosts:
        lines.append(f"It reaches no host. `boxd logs {shlex.quote(name)}` will name those that it asks for.")
    elif grants.proposal.is_offline:
        lines.append("It reaches no host.")
    return lines + grants.proposal.notes


def _widening_options(spec: dict[str, Any]) -> dict[str, Any]:
    options = {key: spec["box"][key] for key in _WIDENING_KEYS if key in spec["box"]}
    if spec.get("trusted"):
        options["trusted"] = True
    return options


def _reading_notes(reading: Reading) -> list[str]:
    notes = list(reading.notes)
    if reading.variables.taken:
        notes.append(f"From your environment it got: {', '.join(reading.variables.taken)}")
    if reading.left_out:
        notes.append(f"Left out: {', '.join(reading.left_out)}")
    if reading.keeps_stored_keys:
        notes.append("It keeps its stored keys.")
    return notes


def _import_hint(error: BoxdError | BoxError) -> str:
    if error.code == "conflict":
        return "Pass --replace to replace it."
    hint = hint_for_refusal(error, "To choose its options, save it with `boxd add` instead.")
    if any(isinstance(fix, AllowRoot) for fix in fixes.fixes_of_exception(error)):
        hint += " Then import it again."
    return hint
