"""Offers to save an entry that runs mcp-remote as a remote server, for `import` and `wrap`."""

import asyncio
import shlex
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from boxd.cli import fixes, output
from boxd.cli.connection import ask
from boxd.cli.editor_files.entries import EditorFile, affects_every_entry, report
from boxd.cli.editor_files.labels import Labels
from boxd.cli.editor_files.run_command import run_words
from boxd.cli.editor_files.wrapper import check_env, make_variables
from boxd.cli.logins.flow import log_in, report_tools
from boxd.cli.run_words import IN_PLACE_OF
from boxd.client import Box, BoxError
from boxd.editors.document import ConfigEntry
from boxd.editors.entry import Reading, read_entry
from boxd.editors.remote_offer import RemoteOffer, find_remote_offer
from boxd.editors.rewrite import Edit, wrap_entry
from boxd.editors.variables import UnresolvedError
from boxd.errors import BoxdError, LoginRequiredError
from boxd.model.server import parse_spec

# Asks the user a question, and tells whether the answer is yes.
Confirm = Callable[[str], bool]


@dataclass(frozen=True)
class Replacement:
    """How `wrap` has one entry run a saved remote server instead of mcp-remote."""

    entry: ConfigEntry
    name: str
    spec: dict[str, Any]
    # Whether exactly this server is saved already, as it is after an `unwrap`.
    is_saved: bool
    # Whether the client has the entry switched on.
    is_enabled: bool
    edits: list[Edit]


def accepted_spec(name: str, reading: Reading, offer: RemoteOffer, confirm: Confirm) -> dict[str, Any] | None:
    """Show an offer, and return the spec to save if the user takes it. Otherwise say why the entry stays as it is."""
    entry = reading.variables.entry
    obstacle = offer.obstacle or _why_refused(name, offer)
    if obstacle:
        report(entry, f"keeps mcp-remote, and cannot be a remote server. {obstacle}")
        return None

    details = [
        f"boxd then connects to {offer.host} itself, and keeps the login.",
        "Like any saved server, it can be used through the catalog too.",
        *offer.notes,
    ]
    if reading.variables.taken:
        details.append(f"It is saved with the present value of {', '.join(reading.variables.taken)}, and sends that.")
    report(entry, f"runs mcp-remote, and can be the remote server {name} instead", *details)
    if confirm("Save it as a remote server?"):
        return offer.spec
    output.result("  It keeps mcp-remote. --yes takes this offer, and --keep-mcp-remote leaves it out.")
    return None


def login_advice(name: str, spec: dict[str, Any]) -> list[str]:
    """Return the line that says how to log in to a remote server, unless it has credentials of its own."""
    has_a_key = "authorization" in map(str.lower, spec.get("headers") or ())
    if has_a_key or (spec.get("oauth") or {}).get("grant") == "client_credentials":
        return []
    return [f"If it needs a login, run `boxd login {shlex.quote(name)}`."]


def find_replacement(
    file: EditorFile, entry: ConfigEntry, name: str, labels: Labels, confirm: Confirm
) -> Replacement | None:
    """Offer a remote server for an entry that runs mcp-remote, and change nothing. None leaves it to be wrapped."""
    unresolved: list[UnresolvedError] = []
    reading = read_entry(make_variables(file, entry, unresolved))
    # The client goes on applying its own switches, and they may change.
    offer = find_remote_offer(reading, with_client_options=False)
    if offer is None or reading.switches.is_denied_by_command:
        return None
    check_env(reading.spec["env"])
    if unresolved:
        offer = RemoteOffer(obstacle=f"{unresolved[0].message} {unresolved[0].hint}")
    elif offer.spec and parse_spec(offer.spec).secret_names():
        # No client fills in such a reference, so `wrap` has asked nobody whether the entry may have the secret.
        offer = RemoteOffer(obstacle="It names a stored secret, which `wrap` gives to no entry. Use `boxd import`.")

    if offer.spec and not _why_refused(name, offer):
        name = labels.choose(name, entry, is_free=lambda label: _change_by_saving(label, offer) != "change")
    words = [*run_words(reading.spec["env"]), name, IN_PLACE_OF, "--"]
    edits = wrap_entry(file.document.text, entry, words)
    spec = accepted_spec(name, reading, offer, confirm)
    if spec is None:
        labels.release(entry)
        return None
    is_saved = _change_by_saving(name, offer) is None
    return Replacement(entry, name, spec, is_saved, reading.spec.get("enabled", True), edits)


def try_replacement(replacement: Replacement, file: Path, *, offers_a_login: bool) -> bool:
    """Ask the saved server for its tools, and report on it. Return False if it, or a login to it, failed."""
    entry = replacement.entry
    name = replacement.name
    if not replacement.is_enabled:
        advice = login_advice(name, replacement.spec)
        report(entry, "saved as a remote server, and not tested. It is disabled.", *advice)
        return True
    try:
        tools = asyncio.run(Box().discover(name))["tools"]
    except BoxError as error:
        hint = fixes.hint_for_exception(error)
        if error.code == LoginRequiredError.code:
            report(entry, f"saved as a remote server, which needs a login. {hint}")
            if offers_a_login and output.confirm("Log in now?"):
                return _try_to_log_in(entry, name)
            return True
        undo = shlex.join(["boxd", "unwrap", str(file), "--only", entry.name])
        what_next = f"`{undo}` brings mcp-remote back."
        report(entry, f"saved as a remote server, but it does not work. {error.message}", hint, what_next)
        return False
    report(entry, f"works. Tools: {len(tools)}")
    return True


def _try_to_log_in(entry: ConfigEntry, name: str) -> bool:
    """A login that fails is only reported, since other entries are still to be tested."""
    try:
        log_in(name)
    except (BoxdError, BoxError) as error:
        report(entry, f"is not logged in. {error.message}", fixes.hint_for_exception(error))
        return False
    report_tools(name, None)
    return True


def _why_refused(name: str, offer: RemoteOffer) -> str | None:
    """Return why the daemon would not save the server, as when its profile allows no such host."""
    try:
        _change_by_saving(name, offer)
    except BoxError as error:
        if affects_every_entry(error):
            raise
        return error.message
    return None


def _change_by_saving(name: str, offer: RemoteOffer) -> str | None:
    """Return "add" or "change", or None if that very server is saved. Only the daemon can compare the keys."""
    changes = ask("POST", "/v1/apply?dry_run=true", {"servers": {name: offer.spec}})["changes"]
    return str(changes[0]["action"]) if changes else None
