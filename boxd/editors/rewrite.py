"""Puts `boxd run` in front of an entry's command, and takes it away again, changing no other byte.

The wrapped entry itself holds all that is needed to restore it, so that unwrapping works on any copy of the file.
"""

import json
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from boxd.editors.document import ConfigEntry, Editor, nested_transport
from boxd.editors.entry import is_boxd_run
from boxd.editors.sandbox_rules import PARKED, SWITCH, is_sandbox_on
from boxd.editors.syntax import Member, Node
from boxd.errors import InvalidSpecError

# How far before a value the start of its line is looked for.
_MAX_INDENT_CHARS = 200
# What is removed after the last item of a list: a trailing comma, or the one space that `wrap_entry` may add.
_AFTER_LAST_ITEM = re.compile(r"\s*,| ?")
# The line break, the indent and the dash before an item of a YAML list that has one item to a line.
_BEFORE_A_BLOCK_ITEM = re.compile(r"(?:\r\n|\n|\r) *- +\Z")
# A YAML value that means the same as an item of any list: it is on one line, and has no anchor, tag or bare comma.
_MOVABLE_YAML_VALUE = re.compile(r"""["'].*|[^&*!|>\s][^,\[\]{}?\r\n]*""")


class Edit(NamedTuple):
    """A change to a file, which replaces the text from `start` up to `end`. Equal positions make it an insertion."""

    start: int
    end: int
    replacement: str


def apply_edits(text: str, edits: Iterable[Edit]) -> str:
    """Return the text with the edits made. Their positions are those of the original text, and must not overlap."""
    pieces = []
    position = 0
    for start, end, replacement in sorted(edits):
        pieces += [text[position:start], replacement]
        position = end
    return "".join(pieces) + text[position:]


def wrap_entry(text: str, entry: ConfigEntry, words: Sequence[str]) -> list[Edit]:
    """Return the edits that put `words` in front of the entry's command.

    `words` are the new command and its arguments, up to and including `--`.
    """
    command = _command_member(entry)
    args = _command_parent(entry).get("args")
    if command is None or entry.node.get("extra_args") or entry.node.get("box"):
        raise InvalidSpecError("It is a spec of boxd's or LangBot's, not an editor's entry.", "Use `boxd import`.")
    if command.node.items:
        # opencode has the whole command in one list.
        return [_prepend_args(text, command.node, [json.dumps(word, ensure_ascii=False) for word in words])]
    if args and args.kind != "array":
        raise InvalidSpecError("args: must be a list.", "Write [] or remove it.")
    _check_yaml_is_editable(text, entry, command, args)

    program, *options = (json.dumps(word, ensure_ascii=False) for word in words)
    # The old command moves into the arguments exactly as it is spelt, with its quotes and escapes.
    old_command = text[command.node.start : command.node.end]
    new_items = [*options, old_command]
    return [
        Edit(command.node.start, command.node.end, program),
        *park_sandbox_switch(text, entry),
        _prepend_args(text, args, new_items) if args else _add_args(text, command, new_items),
    ]


def _check_yaml_is_editable(text: str, entry: ConfigEntry, command: Member, args: Node | None) -> None:
    """Raise if the edits would change another value too, or could not be undone."""
    if entry.source.language != "YAML":
        return
    nodes = [command.node, args, *args.items[:1]] if args else [command.node]
    if any(node.is_shared for node in nodes):
        raise InvalidSpecError(
            "A YAML alias shares its command or its arguments with another entry.", "Write them out in each entry."
        )

    is_movable = _MOVABLE_YAML_VALUE.fullmatch(text, command.node.start, command.node.end)
    if args is None:
        has_a_place = command.is_comma_separated or bool(_line_break_before(text, command.start))
    else:
        has_a_place = text[args.start] == "[" or bool(_before_block_item(text, args))
    if not (is_movable and has_a_place):
        raise InvalidSpecError(
            "Its YAML has a form that boxd cannot edit safely.",
            "Write its command in quotes on one line, and its `args` as a plain list.",
        )


def _before_block_item(text: str, array: Node) -> str:
    """Return what starts each item of a YAML list with one item to a line. It is empty for any other list."""
    if not array.items or text[array.start] != "-":
        return ""
    position = array.items[0].start
    found = _BEFORE_A_BLOCK_ITEM.search(text, max(position - _MAX_INDENT_CHARS, 0), position)
    return found[0] if found else ""


def _prepend_args(text: str, args: Node, items: list[str]) -> Edit:
    new_items = ", ".join(items)
    if args.items:
        position = args.items[0].start
        dash = _before_block_item(text, args)
        if dash:
            return Edit(position, position, "".join(item + dash for item in items))
        gap = _line_break_before(text, position) or " "
        return Edit(position, position, f"{new_items},{gap}")

    # The space at the end lets `unwrap_entry` tell a list that was empty from one that was added.
    position = args.start + 1
    return Edit(position, position, f"{new_items} ")


def _add_args(text: str, command: Member, items: list[str]) -> Edit:
    """Add an `args` member after the command, with the same quotes, spacing and indent as the command has."""
    # The last match is the one to replace, since a dotted key in TOML has the server's name before it.
    around_name = text[command.start : command.node.start].rsplit(command.key, 1)
    key = "args".join(around_name)

    line_break = _line_break_before(text, command.start)
    separator = line_break or _newline(text)
    if command.is_comma_separated:
        separator = "," + (line_break or " ")
    return Edit(command.node.end, command.node.end, f"{separator}{key}[{', '.join(items)}]")


def park_sandbox_switch(text: str, entry: ConfigEntry) -> list[Edit]:
    """Return the edits that turn off VS Code's own sandbox, from inside which `boxd run` cannot reach the daemon.

    The switch is renamed, so that unwrapping can restore it. A comment could not record it, because VS Code drops
    comments when it edits the file.
    """
    switch = entry.node.member(SWITCH)
    if switch is None or not is_sandbox_on(entry) or entry.client == Editor.CODEX:
        return []
    if entry.node.get(PARKED + SWITCH):
        raise InvalidSpecError(f"It has both {SWITCH} and {PARKED}{SWITCH}.", f"Remove {SWITCH}.")

    is_quoted = not text[switch.start].isalpha()
    name_start = switch.start + 1 if is_quoted else switch.start
    return [Edit(name_start, name_start, PARKED)]


def _restore_sandbox_switch(text: str, entry: ConfigEntry) -> list[Edit]:
    parked = entry.node.member(PARKED + SWITCH)
    if parked is None or entry.node.get(SWITCH):
        return []
    name = text[parked.start : parked.node.start]
    return [Edit(parked.start, parked.node.start, name.replace(PARKED, "", 1))]


def wrapper_words(entry: ConfigEntry) -> list[Node]:
    """Return the arguments of `boxd run ... -- COMMAND` up to and including `--`. Any other entry has none."""
    command = _command_member(entry)
    args = _command_parent(entry).get("args")
    if command is None:
        return []

    program, *arguments = command.node.items or [command.node, *(args.items if args else ())]
    words = [item.scalar for item in arguments]
    if not is_boxd_run([program.scalar, *words]) or "--" not in words[:-1]:
        return []
    return arguments[: words.index("--") + 1]


def unwrap_entry(text: str, entry: ConfigEntry) -> list[Edit]:
    """Return the edits that undo `wrap_entry`. There are none unless the entry is `boxd run ... -- COMMAND`."""
    command = _command_member(entry)
    args = _command_parent(entry).member("args")
    wrapper = wrapper_words(entry)
    if command and command.node.items and wrapper:
        return [Edit(command.node.items[0].start, command.node.items[len(wrapper) + 1].start, "")]
    if command is None or args is None or not wrapper:
        return []
    _check_yaml_is_editable(text, entry, command, args.node)

    old_command = args.node.items[len(wrapper)]
    return [
        Edit(command.node.start, command.node.end, text[old_command.start : old_command.end]),
        *_restore_sandbox_switch(text, entry),
        _remove_args(text, command, args, count=len(wrapper) + 1),
    ]


def _remove_args(text: str, command: Member, args: Member, *, count: int) -> Edit:
    """Remove the first `count` arguments, or the whole `args` member if `wrap_entry` added it."""
    items = args.node.items
    if len(items) > count:
        return Edit(items[0].start, items[count].start, "")

    end = items[-1].end
    if _before_block_item(text, args.node):
        return Edit(args.start, end, "args: []")
    follows_command = command.start < args.start and re.fullmatch(r",?\s*", text[command.node.end : args.start])
    if follows_command and text[end] == "]":
        return Edit(command.node.end, args.node.end, "")

    trailing = _AFTER_LAST_ITEM.match(text, end)
    return Edit(items[0].start, trailing.end() if trailing else end, "")


def _command_parent(entry: ConfigEntry) -> Node:
    """Return the object that has the command and its `args`. Cline and Zed's older form nest them."""
    nested = entry.node.get("command")
    if nested and nested.kind == "object":
        return nested
    return nested_transport(entry.node) or entry.node


def _command_member(entry: ConfigEntry) -> Member | None:
    """Return the member that names the program. Zed's older form calls it `path`."""
    parent = _command_parent(entry)
    return parent.member("path" if parent is entry.node.get("command") else "command")


def _line_break_before(text: str, position: int) -> str:
    """Return the line break and the indent before a position. They are empty unless it is the first on its line."""
    before = text[max(position - _MAX_INDENT_CHARS, 0) : position]
    found = re.search(r"(?:\r\n|\n|\r)[ \t]*\Z", before)
    return found[0] if found else ""


def _newline(text: str) -> str:
    return "\r\n" if "\r\n" in text else "\n"
