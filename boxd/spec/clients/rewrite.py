"""Puts `boxd run` in front of an entry's command, and takes it away again, changing no other byte.

The wrapped entry itself holds all that is needed to restore it, so that unwrapping works on any copy of the file.
"""

import json
import re
from collections.abc import Iterable, Sequence

from boxd.errors import InvalidSpecError
from boxd.spec.clients.document import Entry
from boxd.spec.clients.entry import boxd_words
from boxd.spec.clients.syntax import Member, Node

# Replaces the text from one position to another.
Edit = tuple[int, int, str]


def apply_edits(text: str, edits: Iterable[Edit]) -> str:
    for start, end, new in sorted(edits, reverse=True):
        text = text[:start] + new + text[end:]
    return text


def wrap_entry(text: str, entry: Entry, words: Sequence[str]) -> list[Edit]:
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
    edits = [(command.node.start, command.node.end, program)]
    if args is None:
        key = "args".join(text[command.start : command.node.start].rsplit(command.key, 1))
        gap = f",{_gap(text, command.start, ' ')}" if command.listed else _gap(text, command.start, _newline(text))
        return [*edits, (command.node.end, command.node.end, f"{gap}{key}[{added}]")]
    if args.items:
        first = args.items[0].start
        return [*edits, (first, first, f"{added},{_gap(text, first, ' ')}")]
    # The space tells a list that was empty from one that was added.
    return [*edits, (args.start + 1, args.start + 1, f"{added} ")]


def unwrap_entry(text: str, entry: Entry) -> list[Edit]:
    """Nothing for an entry that is not `boxd run ... -- COMMAND`."""
    holder, command = _command(entry)
    args = holder.member("args")
    if command is None or args is None:
        return []
    items = args.node.items
    words = [item.scalar for item in items]
    if not boxd_words([command.node.scalar, *words]) or "--" not in words[:-1]:
        return []
    old, *rest = items[words.index("--") + 1 :]
    edits = [(command.node.start, command.node.end, text[old.start : old.end])]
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


def _command(entry: Entry) -> tuple[Node, Member | None]:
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
