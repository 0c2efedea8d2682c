"""Hides the keys of a client's file in what `boxd wrap` and `boxd import` print."""

import json
from collections.abc import Iterator

from boxd.editors.document import ConfigEntry, Document
from boxd.editors.rewrite import Edit, apply_edits
from boxd.editors.syntax import Node, comments
from boxd.model.keys import HIDDEN, keys_in, shown_args

# The keys of an entry that say what it runs. `path` is in Zed's older form.
_WORDS = ("command", "path", "args", "cwd", "type", "url", "serverUrl", "httpUrl")
# A shorter text would be found inside ordinary words.
_LEAST_KEY_CHARS = 4


def without_keys(message: str, entry: ConfigEntry) -> str:
    keys = [key for nodes in _word_lists(entry.node) for key in keys_in([str(node.scalar) for node in nodes])]
    for key in sorted(keys, key=len, reverse=True):
        if len(key) >= _LEAST_KEY_CHARS:
            message = message.replace(key, HIDDEN)
    return message


def masked_text(document: Document) -> str:
    """The file with no comments, and no text but what its entries run. A file of one line shows whole in a diff."""
    shown: dict[int, str] = {}
    for entry in document.entries:
        for nodes in _word_lists(entry.node):
            words = shown_args([str(node.scalar) for node in nodes])
            shown |= {node.start: word for node, word in zip(nodes, words, strict=True)}
    edits: list[Edit] = [(span.start, span.stop, "") for span in comments(document.text, is_toml=document.is_toml)]
    for node in _scalars(document.root):
        if node.start in shown:
            if shown[node.start] != str(node.scalar):
                edits.append((node.start, node.end, json.dumps(shown[node.start], ensure_ascii=False)))
        elif not isinstance(node.scalar, bool | None):
            edits.append((node.start, node.end, f'"{HIDDEN}"'))
    return apply_edits(document.text, edits)


def _word_lists(entry: Node) -> Iterator[list[Node]]:
    for holder in filter(None, (entry, entry.get("command"), entry.get("extra_args"))):
        for member in holder.members:
            if member.key in _WORDS:
                yield [node for node in member.node.items or [member.node] if node.kind == "scalar"]


def _scalars(root: Node) -> Iterator[Node]:
    waiting = [root]
    while waiting:
        node = waiting.pop()
        if node.kind == "scalar":
            yield node
        waiting += node.items
        waiting += [member.node for member in node.members]
