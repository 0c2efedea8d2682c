"""Rewrites an editor's file so that its entries start through `boxd run`, and undoes that."""

import difflib
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from boxd.cli import output
from boxd.cli.connection import save_server
from boxd.cli.editor_files.entries import EditorFile, affects_every_entry, hint_for_refusal, report
from boxd.cli.editor_files.grants import prepare_for
from boxd.cli.editor_files.labels import Labels, replacing_server
from boxd.cli.editor_files.remote_offers import Replacement, find_replacement, try_replacement
from boxd.cli.editor_files.rewrapping import mend
from boxd.cli.editor_files.wrapper import Wrapper, make_variables, make_wrapper, try_wrapper
from boxd.cli.files import replace_text
from boxd.cli.installs.asking import can_ask
from boxd.client import BoxError
from boxd.editors.document import ConfigEntry, parse_document
from boxd.editors.entry import AlreadyWrappedError, SkippedError
from boxd.editors.masking import masked_text
from boxd.editors.rewrite import Edit, apply_edits, unwrap_entry, wrapper_words
from boxd.editors.sandbox_rules import is_sandbox_on
from boxd.errors import BoxdError
from boxd.policy.paths import is_within, resolve


@dataclass
class _Review:
    """What is to become of a file's entries, once each has been shown to the user."""

    wrappers: list[Wrapper] = field(default_factory=list)
    replacements: list[Replacement] = field(default_factory=list)
    # The changes to the text, both for those and for the entries that are wrapped already.
    edits: list[Edit] = field(default_factory=list)
    already_wrapped: int = 0
    # How many entries will not run in boxd's sandbox.
    left_out: int = 0


def wrap_file(file: EditorFile, *, yes: bool, dry_run: bool, keep_mcp_remote: bool) -> bool:
    """Wrap each chosen entry, and report on it. Return whether all of them now run through boxd, and work."""
    file.require_entries("nothing was sandboxed")
    labels = Labels(file.path)
    review = _review_entries(file, labels, ask=not (yes or dry_run), offers_remotes=not keep_mcp_remote)

    all_work = True
    if dry_run:
        _print_diff(file, review.edits)
    else:
        prepare_for(*(wrapper.grants.proposal for wrapper in review.wrappers))
        labels.claim(wrapper.label for wrapper in review.wrappers)
        _save_remote_servers(review.replacements, labels)
        _write(file, review.edits)
        all_work = _try_all(review, file.path, offers_logins=can_ask() and not yes)

    if not (review.wrappers or review.replacements or review.already_wrapped):
        output.failure(f"In {file.path}, nothing was sandboxed.", "Each entry's line says why.")
        return False
    if review.left_out:
        output.failure(f"Entries that are not sandboxed by boxd: {review.left_out}.", "Each one's line says why.")
        return False
    return all_work


def unwrap_file(file: EditorFile, *, dry_run: bool) -> None:
    """Give each chosen entry its own command back."""
    edits: list[Edit] = []
    count = 0
    for entry in file.entries:
        entry_edits = unwrap_entry(file.document.text, entry)
        if entry_edits:
            edits += entry_edits
            count += 1

    if dry_run:
        _print_diff(file, edits)
        output.note(f"To be unwrapped: {count}.")
        return

    labels = Labels(file.path)
    for entry in file.entries:
        labels.reclaim_if_moved(entry)
    _write(file, edits)
    output.note(f"Unwrapped: {count}.")
    for name in filter(None, map(replacing_server, file.entries)):
        output.note(f"The remote server {name} stays saved. `boxd rm {shlex.quote(name)}` removes it, with its login.")


def _review_entries(file: EditorFile, labels: Labels, *, ask: bool, offers_remotes: bool) -> _Review:
    review = _Review(left_out=file.report_unrecognised("it still runs unsandboxed"))
    for entry, name in file.named_entries():
        try:
            _review_entry(file, entry, name, labels, review, ask=ask, offers_remotes=offers_remotes)
        except SkippedError as error:
            report(entry, f"skipped. {error.message}")
        except (BoxdError, BoxError) as error:
            if affects_every_entry(error):
                raise
            hint = hint_for_refusal(error, "To choose its options, put `boxd run` before its command yourself.")
            report(entry, f"refused, so {_what_remains(entry)}. {error.message}", hint)
            review.left_out += 1
    return review


def _review_entry(
    file: EditorFile, entry: ConfigEntry, name: str, labels: Labels, review: _Review, *, ask: bool, offers_remotes: bool
) -> None:
    def confirm(question: str) -> bool:
        return not ask or output.confirm(question)

    try:
        replacement = find_replacement(file, entry, name, labels, confirm) if offers_remotes else None
        if replacement:
            review.replacements.append(replacement)
            review.edits += replacement.edits
            return
        wrapper = make_wrapper(file, entry, name, labels)
    except AlreadyWrappedError as wrapped:
        review.edits += _mend_wrapped_entry(file, entry, wrapped.fields)
        review.already_wrapped += 1
        return

    outcome = "to be wrapped" if wrapper.label == entry.name else f"to be wrapped as {wrapper.label}"
    is_granted = _offer(wrapper, outcome, file.path, ask=ask)
    proposal = wrapper.grants.proposal
    if not is_granted and (proposal.cwd or proposal.software):
        # To decline a guess must not leave the server outside the sandbox.
        wrapper = make_wrapper(file, entry, name, labels, with_extras=False)
        extras = [proposal.cwd] if proposal.cwd else []
        extras += [needed.describe() for needed in proposal.software]
        is_granted = _offer(wrapper, f"{outcome}, without {' or '.join(extras)}", file.path, ask=ask)

    if not is_granted:
        output.result(f"  Not granted, so {_what_remains(entry)}. --yes grants all that is proposed.")
        review.left_out += 1
        return
    review.wrappers.append(wrapper)
    review.edits += wrapper.edits


def _offer(wrapper: Wrapper, outcome: str, file: Path, *, ask: bool) -> bool:
    """Show what an entry needs, and return whether it is to have that."""
    needs = [f"It needs to {phrase}" for phrase in wrapper.grants.describe_needed()]
    needs += [f"That adds the mount root {root}" for root in wrapper.grants.proposal.roots]
    report(wrapper.entry, outcome, *needs, *_notes(wrapper, file))
    return not (ask and needs) or output.confirm("Grant that?")


def _mend_wrapped_entry(file: EditorFile, entry: ConfigEntry, fields: dict[str, Any]) -> list[Edit]:
    mending = mend(file.document.text, make_variables(file, entry, []), fields)
    if mending.edits:
        report(entry, "to be mended. Restart the client afterwards.", *mending.notes)
    else:
        report(entry, "skipped. It already runs through boxd.")
    return mending.edits


def _notes(wrapper: Wrapper, file: Path) -> list[str]:
    notes = []
    if wrapper.grants.proposal.is_offline:
        notes.append(f"It reaches no host. `boxd logs {shlex.quote(wrapper.label)}` will name those that it asks for.")
    notes += wrapper.notes
    if any(is_within(resolve(file), path) for path in wrapper.grants.writable_paths()):
        notes.append("That lets it write this file, and so take itself out of the sandbox.")
    return notes


def _what_remains(entry: ConfigEntry) -> str:
    """Say how an entry that is left alone will run."""
    if is_sandbox_on(entry) or wrapper_words(entry):
        return "it stays as it was"
    return "it still runs unsandboxed"


def _save_remote_servers(replacements: Sequence[Replacement], labels: Labels) -> None:
    labels.claim(replacement.name for replacement in replacements)
    for replacement in replacements:
        if not replacement.is_saved:
            save_server(replacement.name, replacement.spec, only_new=True)


def _try_all(review: _Review, file: Path, *, offers_logins: bool) -> bool:
    results = [try_replacement(each, file, offers_a_login=offers_logins) for each in review.replacements]
    results += [try_wrapper(wrapper, file) for wrapper in review.wrappers]
    if results:
        output.note(f"Wrapped: {len(results)}. Restart the client. `boxd unwrap {shlex.quote(str(file))}` undoes it.")
    return all(results)


def _write(file: EditorFile, edits: list[Edit]) -> None:
    if edits:
        text = apply_edits(file.document.text, edits)
        parse_document(text, file.path)  # A file that its client could not read must never be written.
        replace_text(file.path, text, was=file.document.text, encoding=file.encoding)


def _print_diff(file: EditorFile, edits: list[Edit]) -> None:
    changed = parse_document(apply_edits(file.document.text, edits), file.path)
    before = masked_text(file.document).splitlines()
    after = masked_text(changed).splitlines()
    # No lines of context are shown, since one could have a key in a comment.
    for line in difflib.unified_diff(before, after, str(file.path), str(file.path), n=0, lineterm=""):
        output.result(line)
