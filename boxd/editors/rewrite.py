"""Puts `boxd run` in front of an entry's command, and takes it away again, changing no other byte.

The wrapped entry itself holds all that is needed to restore it, so that unwrapping works on any copy of the file.
"""

import json
import re
from collections.abc import Iterable, Sequence

from boxd.editors.document import ConfigEntry, Editor
from boxd.editors.entry import boxd_words
from boxd.editors.sandbox_rules import PARKED, SWITCH, is_sandbox_on
from boxd.editors.syntax import Member, Node
from boxd.errors import InvalidSpecError

# Replaces the text from one position to another.
Edit = tuple[int, int, str]


def apply_edits(text: str, edits: Iterable[Edit]) -> str:
    pieces = []
    position = 0
    for start, end, new in sorted(edits):
        pieces += [text[position:start], new]
        position = end
    return "".join(pieces) + text[position:]


def wrap_entry(text: str, entry: ConfigEntry, words: Sequence[str]) -> list[Edit]:
    """`words` are the new command, and its arguments up to `--`."""
    holder, command = _command(entry)
    args = holder.get("args")
    if command is None or entry.node.get("extra_args") or entry.node.get("box"):
        raise InvalidSpecError("It is a spec of boxd's or LangBot's, not an editor's entry.", "Use `boxd import`.")
    if args and args.kind != "array":
        raise InvalidSpecError("args: must be a list.", "Write [] or remove it.")
    program, *options = (json.dumps(word, ensure_ascii=False) for word in words)
    # The old command moves as it is spelt, escapes and all.
    added = ", ".join([*options, text[command.node.start : command.node.end]])
    edits = [(command.node.start, command.node.end, program), *park_sandbox_switch(text, entry)]
    if args is None:
        key = "args".join(text[command.start : command.node.start].rsplit(command.key, 1))
        gap = f",{_gap(text, command.start, ' ')}" if command.listed else _gap(text, command.start, _newline(text))
        return [*edits, (command.node.end, command.node.end, f"{gap}{key}[{added}]")]
    if args.items:
        first = args.items[0].start
        return [*edits, (first, first, f"{added},{_gap(text, first, ' ')}")]
    # The space tells a list that was empty from one that was added.
    return [*edits, (args.start + 1, args.start + 1, f"{added} ")]


def park_sandbox_switch(text: str, entry: ConfigEntry) -> list[Edit]:
    """Turns VS Code's own sandbox off, since `boxd run` could not reach the daemon's socket from inside it.

    The switch is renamed. A comment would not do to remember it by, because VS Code drops those when it edits the file.
    """
    switch = entry.node.member(SWITCH)
    if switch is None or not is_sandbox_on(entry) or entry.client == Editor.CODEX:
        return []
    if entry.node.get(PARKED + SWITCH):
        raise InvalidSpecError(f"It has both {SWITCH} and {PARKED}{SWITCH}.", f"Remove {SWITCH}.")
    name_start = switch.start if text[switch.start].isalpha() else switch.start + 1
    return [(name_start, name_start, PARKED)]


def _restore_sandbox_switch(text: str, entry: ConfigEntry) -> list[Edit]:
    parked = entry.node.member(PARKED + SWITCH)
    if parked is None or entry.node.get(SWITCH):
        return []
    name = text[parked.start : parked.node.start]
    return [(parked.start, parked.node.start, name.replace(PARKED, "", 1))]


def wrapper_words(entry: ConfigEntry) -> list[Node]:
    """The arguments of `boxd run ... -- COMMAND` up to and with `--`. Any other entry has none."""
    holder, command = _command(entry)
    args = holder.get("args")
    if command is None or args is None:
        return []
    words = [item.scalar for item in args.items]
    if not boxd_words([command.node.scalar, *words]) or "--" not in words[:-1]:
        return []
    return args.items[: words.index("--") + 1]


def unwrap_entry(text: str, entry: ConfigEntry) -> list[Edit]:
    """Nothing for an entry that is not `boxd run ... -- COMMAND`."""
    holder, command = _command(entry)
    args = holder.member("args")
    added = wrapper_words(entry)
    if command is None or args is None or not added:
        return []
    items = args.node.items
    old, *rest = items[len(added) :]
    edits = [(command.node.start, command.node.end, text[old.start : old.end]), *_restore_sandbox_switch(text, entry)]
    if rest:
        return [*edits, (items[0].start, rest[0].start, "")]
    if (
        text[old.end] == "]"
        and re.fullmatch(r",?\s*", text[command.node.end : args.start])
        and command.start < args.start
    ):
        return [*edits, (command.node.end, args.node.end, "")]
    after = re.compile(r"\s*,| ?").match(text, old.end)
    return [*edits, (items[0].start, after.end() if after else old.end, "")]


def _command(entry: ConfigEntry) -> tuple[Node, Member | None]:
    """The object that has the command and its `args`, and the command. Zed's older form nests them."""
    nested = entry.node.get("command")
    if nested and nested.kind == "object":
        return nested, nested.member("path")
    return entry.node, entry.node.member("command")


def _gap(text: str, at: int, otherwise: str) -> str:
    """The line break and the indent before `at`, if it is first on its line."""
    found = re.search(r"(?:\r\n|\n|\r)[ \t]*\Z", text[max(at - 200, 0) : at])
    return found[0] if found else otherwise


def _newline(text: str) -> str:
    return "\r\n" if "\r\n" in text else "\n"
