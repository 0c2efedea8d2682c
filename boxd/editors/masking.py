"""Hides the keys of a client's file in what `boxd wrap` and `boxd import` print."""

import json
import re
from collections.abc import Iterator

from boxd.editors.document import ConfigEntry, Document, nested_transport
from boxd.editors.rewrite import Edit, apply_edits
from boxd.editors.syntax import Node, comments
from boxd.model.keys import HIDDEN, keys_in, shown_args

# The fields of an entry that say what it runs. `path` is in Zed's older form.
_COMMAND_FIELDS = ("command", "path", "args", "cwd", "type", "url", "serverUrl", "httpUrl")
# A shorter key is not hidden in a message, since it would also match inside ordinary words.
_MIN_KEY_CHARS = 4
_HEADER_VALUE_WITH_NO_KEY = re.compile(rf"\s*(?:(?i:bearer|basic|token) )?(?:\$\{{[\w:.-]+\}}|{HIDDEN})")


def without_keys(message: str, entry: ConfigEntry) -> str:
    """Return a message about an entry, with HIDDEN in the place of each key that its command or its URL holds."""
    keys = []
    for nodes in _word_lists(entry.node):
        keys += keys_in(_texts(nodes))

    # The longest goes first, since a short key may be part of a longer one.
    for key in sorted(keys, key=len, reverse=True):
        if len(key) >= _MIN_KEY_CHARS:
            message = message.replace(key, HIDDEN)
    return message


def masked_text(document: Document) -> str:
    """Return the file's text without its comments, and with every value hidden but those that say what an entry runs.

    The whole file is masked, because a diff shows all of a file that is written on one line.
    """
    shown_by_position = _shown_words(document)
    edits = [Edit(span.start, span.stop, "") for span in _comments(document)]
    for node in _scalars(document.root):
        shown = shown_by_position.get(node.start)
        if shown is None and not isinstance(node.scalar, bool | None):
            edits.append(Edit(node.start, node.end, f'"{HIDDEN}"'))
        elif shown is not None and shown != str(node.scalar):
            edits.append(Edit(node.start, node.end, json.dumps(shown, ensure_ascii=False)))
    # With YAML's aliases, several values may stand in one place.
    return apply_edits(document.text, set(edits))


def _comments(document: Document) -> Iterator[range]:
    if document.language == "YAML":
        from boxd.editors.yaml_syntax import yaml_comments

        return yaml_comments(document.text)
    return comments(document.text, is_toml=document.language == "TOML")


def _shown_words(document: Document) -> dict[int, str]:
    """Return each word of each entry's command with its keys hidden, by the word's position in the text."""
    shown = {}
    for entry in document.entries:
        for nodes in _word_lists(entry.node):
            previous = ""
            for node, word in zip(nodes, shown_args(_texts(nodes)), strict=True):
                shown[node.start] = _without_header_value(word) if previous == "--header" else word
                previous = word
    return shown


def _without_header_value(header: str) -> str:
    """Any header may hold a key, whatever its name. One that has only a variable is shown as it is."""
    name, colon, value = header.partition(":")
    return header if not colon or _HEADER_VALUE_WITH_NO_KEY.fullmatch(value) else f"{name}:{HIDDEN}"


def _word_lists(entry: Node) -> Iterator[list[Node]]:
    """Yield the values of each field that says what the entry runs. Some clients nest those fields."""
    for parent in (entry, entry.get("command"), entry.get("extra_args"), nested_transport(entry)):
        if parent is None:
            continue
        for member in parent.members:
            if member.key in _COMMAND_FIELDS:
                values = member.node.items or [member.node]
                yield [node for node in values if node.kind == "scalar"]


def _texts(nodes: list[Node]) -> list[str]:
    return [str(node.scalar) for node in nodes]


def _scalars(root: Node) -> Iterator[Node]:
    unvisited = [root]
    while unvisited:
        node = unvisited.pop()
        if node.kind == "scalar":
            yield node
        unvisited += node.items
        unvisited += [member.node for member in node.members]
