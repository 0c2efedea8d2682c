"""`boxd wrap` and `boxd unwrap`."""

import difflib
import os
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option

from boxd.cli import entries, output
from boxd.cli.commands import tools
from boxd.cli.commands.daemon import add_root
from boxd.cli.commands.exporting import run_words
from boxd.cli.files import replace_text
from boxd.cli.grants import Grants, find_grants
from boxd.cli.labels import Labels
from boxd.cli.rewrapping import mend
from boxd.client import BoxError
from boxd.editors.anchoring import spec_with_absolute_paths
from boxd.editors.document import ConfigEntry, Document, parse_document
from boxd.editors.entry import AlreadyWrappedError, SkippedError, flat_fields, read_entry
from boxd.editors.masking import masked_text
from boxd.editors.rewrite import Edit, apply_edits, unwrap_entry, wrap_entry, wrapper_words
from boxd.editors.sandbox_rules import is_sandbox_on
from boxd.editors.variables import UnresolvedError, Variables
from boxd.errors import BoxdError, InvalidConfigError, InvalidRequestError, InvalidSpecError
from boxd.model.raw import unescape
from boxd.policy.paths import resolve, within
from boxd.registry.proposals import Proposal

DryRun = Annotated[bool, Option("--dry-run", help="Show the diff, and change nothing.")]

# An entry's `env` is that of `boxd run` too, outside the sandbox, where these would load code or pick another daemon.
_STEERING = ("LD_", "BOXD_", "XDG_CONFIG_HOME", "XDG_STATE_HOME", "GCONV_PATH", "OPENSSL_")


@dataclass
class _Wrapping:
    entry: ConfigEntry
    name: str
    grants: Grants
    notes: list[str]
    edits: list[Edit]
    # How the client will start it.
    argv: list[str]
    env: dict[str, str]
    directory: str | None
    why_untested: str | None


def wrap(
    file: entries.File,
    only: entries.Only = None,
    client: entries.WhichClient = None,
    workspace: entries.Workspace = None,
    inputs: entries.Inputs = None,
    yes: Annotated[bool, Option("--yes", "-y", help="Grant what is proposed without asking.")] = False,
    dry_run: DryRun = False,
) -> None:
    """Make a client's own config file start its servers through boxd. Exits with 1 if any is left out or fails."""
    _check_is_a_file(file)
    document, chosen = entries.load(file, only, client, workspace)
    if not chosen:
        raise InvalidConfigError(
            f"{file} has no servers that boxd recognises, so nothing was sandboxed.", entries.WHERE_SERVERS_STAND
        )
    answers = entries.answers(document, inputs)
    labels = Labels(file)
    wrapped: list[_Wrapping] = []
    mends: list[Edit] = []
    already_wrapped = 0
    left_out = 0 if only else entries.report_unrecognised(document, "it still runs unsandboxed")
    for entry, name in entries.named(document, chosen):
        try:
            try:
                wrapping = _plan(document, entry, name, labels, answers)
            except AlreadyWrappedError as wrapper:
                mends += _mend(document, entry, wrapper.fields, answers)
                already_wrapped += 1
                continue
        except SkippedError as error:
            entries.report(entry, f"skipped. {error.message}")
            continue
        except BoxdError as error:
            entries.report(entry, f"refused, so {_what_remains(entry)}. {error.message}", error.hint)
            left_out += 1
            continue
        if _is_granted(wrapping, file, unasked=yes or dry_run):
            wrapped.append(wrapping)
        else:
            left_out += 1
    if not dry_run:
        _grant([each.grants.proposal for each in wrapped])
        labels.claim([each.name for each in wrapped])
    _rewrite(file, document, mends + [edit for each in wrapped for edit in each.edits], dry_run=dry_run)
    broken = 0
    if wrapped and not dry_run:
        broken = sum(not _works(each, file) for each in wrapped)
        output.note(f"Wrapped: {len(wrapped)}. Restart the client. `boxd unwrap {shlex.quote(str(file))}` undoes it.")
    if not wrapped and not already_wrapped:
        output.failure(f"In {file}, nothing was sandboxed.", "Each entry's line says why.", "")
        raise Exit(1)
    if left_out:
        output.failure(f"Entries that are not sandboxed by boxd: {left_out}.", "Each one's line says why.", "")
    if left_out or broken:
        raise Exit(1)


def _what_remains(entry: ConfigEntry) -> str:
    return "it stays as it was" if is_sandbox_on(entry) or wrapper_words(entry) else "it still runs unsandboxed"


def _is_granted(wrapping: _Wrapping, file: Path, *, unasked: bool) -> bool:
    """Shows what the entry needs, and asks whether it may have that."""
    proposal = wrapping.grants.proposal
    needs = [f"It needs to {line}" for line in wrapping.grants.describe_needed()]
    needs += [f"That adds the mount root {root}" for root in proposal.roots]
    notes = list(wrapping.notes)
    if proposal.is_offline:
        logs = f"boxd logs {shlex.quote(wrapping.name)}"
        notes.insert(0, f"It reaches no host. `{logs}` will name those that it asks for.")
    if any(within(resolve(file), path) for path in wrapping.grants.writable_paths()):
        notes.append("That lets it write this file, and so take itself out of the sandbox.")
    outcome = "to be wrapped" if wrapping.name == wrapping.entry.name else f"to be wrapped as {wrapping.name}"
    entries.report(wrapping.entry, outcome, *needs, *notes)
    if unasked or not needs or entries.agrees("Grant that?"):
        return True
    output.result(f"  Not granted, so {_what_remains(wrapping.entry)}. --yes grants all that is proposed.")
    return False


def _mend(document: Document, entry: ConfigEntry, fields: dict[str, Any], answers: dict[str, str]) -> list[Edit]:
    mending = mend(document.text, _variables(entry, answers, []), fields)
    if mending.edits:
        entries.report(entry, "to be mended. Restart the client afterwards.", *mending.notes)
    else:
        entries.report(entry, "skipped. It already runs through boxd.")
    return mending.edits


def _variables(entry: ConfigEntry, answers: dict[str, str], unresolved: list[UnresolvedError]) -> Variables:
    # The client already gives the server all that the entry names, so reading it here takes no confirmation.
    return Variables(entry, answers.get, lambda what: True, unresolved.append)


def unwrap(file: entries.File, only: entries.Only = None, dry_run: DryRun = False) -> None:
    """Undo `boxd wrap`. The mount roots and the data directories stay."""
    _check_is_a_file(file)
    document, chosen = entries.load(file, only)
    found = [edits for entry in chosen if (edits := unwrap_entry(document.text, entry))]
    if not dry_run:
        labels = Labels(file)
        for entry in chosen:
            labels.take_along(entry)
    _rewrite(file, document, [edit for edits in found for edit in edits], dry_run=dry_run)
    output.note(f"{'To be unwrapped' if dry_run else 'Unwrapped'}: {len(found)}.")


def _check_is_a_file(file: Path) -> None:
    if str(file) == "-" or (file.exists() and not file.is_file()):
        raise InvalidRequestError(f"{file} is not a file that can be rewritten.", "Name the client's config file.")


def _plan(document: Document, entry: ConfigEntry, name: str, labels: Labels, answers: dict[str, str]) -> _Wrapping:
    unresolved: list[UnresolvedError] = []
    reading = read_entry(_variables(entry, answers, unresolved))
    if reading.switches.is_denied_by_command:
        raise SkippedError("deniedMcpServers names its command, so a new command would switch it on.", "")
    command = [reading.spec.get("command", ""), *map(unescape, reading.spec["args"])]
    env = {key: unescape(value) for key, value in reading.spec["env"].items()}
    if steering := [key for key in env if key.startswith(_STEERING)]:
        raise InvalidSpecError(
            f"env.{steering[0]} would also act on boxd itself, outside the sandbox.",
            "Take it out, wrap the entry, and add it to the new arguments as --env NAME=VALUE.",
        )
    if "HOME" in (flat_fields(entry).get("env") or ()) and "--home" not in run_words():
        reading.notes.append(
            "Its HOME also decides which daemon it uses. Remove HOME from its `env` unless it is yours."
        )
    spec = spec_with_absolute_paths(reading)
    label = labels.choose(name, entry)
    grants = find_grants(label, spec, reading.rules)
    spec, proposal = grants.spec, grants.proposal
    if proposal.obstacle:
        raise InvalidSpecError(proposal.obstacle, "Name a directory of its own, and wrap it again.")
    options = [word for key in env for word in ("--env", key)]
    options += ["--cwd", spec["cwd"]] if reading.has_cwd and "cwd" in spec else []
    for mount in spec["box"].get("mounts", ()):
        options += ["--mount", str(mount)]
    if proposal.is_offline and (proposal.should_deny_network or spec["box"].get("network") == "deny"):
        options += ["--network", "deny"]
    words = [*run_words(env), "--name", label, *options, *grants.options(), "--"]
    why_untested = None if spec.get("enabled", True) else "It is disabled."
    if unresolved and not why_untested:
        why_untested = f"{unresolved[0].message} If that is a path, it has no mount yet. {unresolved[0].hint}"
    edits = wrap_entry(document.text, entry, words)
    notes = proposal.notes + reading.notes
    if is_sandbox_on(entry):
        notes.append("boxd's sandbox takes the place of VS Code's, so VS Code will ask before it runs a tool.")
    return _Wrapping(entry, label, grants, notes, edits, words + command, env, reading.directory, why_untested)


def _grant(proposals: list[Proposal]) -> None:
    for directory in (path for proposal in proposals for path in proposal.directories):
        try:
            os.makedirs(directory, 0o700, exist_ok=True)
        except OSError as error:
            raise InvalidRequestError(
                f"Cannot create {directory}: {error.strerror}.", "Create it, and run this again."
            ) from None
    for root in dict.fromkeys(root for proposal in proposals for root in proposal.roots):
        add_root(root)


def _rewrite(file: Path, document: Document, edits: list[Edit], *, dry_run: bool) -> None:
    changed = apply_edits(document.text, edits)
    if dry_run:
        before = masked_text(document).splitlines()
        after = masked_text(parse_document(changed, file)).splitlines()
        # Lines of context could show a key that stands in a comment.
        for line in difflib.unified_diff(before, after, str(file), str(file), n=0, lineterm=""):
            output.result(line)
    elif edits:
        replace_text(file, changed, was=document.text)


def _works(wrapping: _Wrapping, file: Path) -> bool:
    """Start the entry as its client will. This also installs it, so that the client need not wait for that."""
    from mcp import StdioServerParameters, stdio_client

    if wrapping.why_untested:
        entries.report(wrapping.entry, f"wrapped, and not tested. {wrapping.why_untested}")
        return True
    ours = {key: value for key, value in os.environ.items() if key in ("BOXD_URL", "BOXD_TOKEN")}
    command, *args = wrapping.argv
    directory = wrapping.directory if wrapping.directory and os.path.isdir(wrapping.directory) else "/"
    server = StdioServerParameters(command=command, args=args, env=ours | wrapping.env, cwd=directory)
    try:
        found = tools.with_client(
            wrapping.name, lambda: stdio_client(server), lambda client: tools.list_all(client, "tools")
        )
    except BoxError as error:
        undo = shlex.join(["boxd", "unwrap", str(file), "--only", wrapping.entry.name])
        mend = f"Its options stand before `--` in the file. `{undo}` takes it out of the sandbox again."
        entries.report(wrapping.entry, f"wrapped, but it does not work. {error.message}", error.hint, mend)
        return False
    entries.report(wrapping.entry, f"works. Tools: {len(found)}")
    return True
