"""Parses JSON as people write it, and TOML, into trees that know where each value stands in the text.

Libraries give the values or a tree to print again. Restoring a file byte for byte takes the positions.
"""

import json
import re
import tomllib
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

_JSON_TOKEN = re.compile(
    r"""(?P<skip>[\s\ufeff\u200b]+|//[^\r\n]*|/\*.*?\*/)|[{}\[\]:,]"""
    r"""|"(?:[^"\\\n]|\\.)*+"|'(?:[^'\\\n]|\\.)*+'|[\u201c\u201d][^\u201c\u201d"\n]*+[\u201c\u201d"]|[\w.+$-]+""",
    re.DOTALL,
)
_TOML_TOKEN = re.compile(
    r"""(?P<skip>[\s\ufeff]+|#[^\n]*)|[{}\[\]=,.]|\"\"\"(?:[^\\]|\\.)*?"{3,5}|\'\'\'.*?'{3,5}"""
    r"""|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*'|[\w+:-]+""",
    re.DOTALL,
)
_TOML_SCALAR = re.compile(r"[^,\]}#\r\n]*[^,\]}#\s]")


class UnreadableError(ValueError):
    """The message says where, and never quotes the text, which may be a secret."""

    def __init__(self, text: str, at: int, problem: str) -> None:
        line, column = text.count("\n", 0, at) + 1, at - text.rfind("\n", 0, at)
        super().__init__(f"line {line}, column {column}: {problem}")


@dataclass
class Member:
    key: str
    start: int
    node: "Node"
    # Whether a comma parts it from the next, rather than a line's end.
    listed: bool = True


@dataclass
class Node:
    kind: Literal["object", "array", "scalar"]
    start: int = 0
    end: int = 0
    # An UnreadableError, for a value that spoils only the entry which holds it.
    scalar: object = None
    members: list[Member] = field(default_factory=list)
    items: list["Node"] = field(default_factory=list)

    def member(self, key: str) -> Member | None:
        return next((member for member in reversed(self.members) if member.key == key), None)

    def get(self, key: str) -> "Node | None":
        return member.node if (member := self.member(key)) else None

    def value(self) -> Any:
        """Raises ValueError."""
        if self.kind == "array":
            return [item.value() for item in self.items]
        if isinstance(self.scalar, UnreadableError):
            raise self.scalar
        if self.kind == "scalar":
            return self.scalar
        found: dict[str, Any] = {}
        for member in self.members:
            if member.key in found:
                raise ValueError(f"the key {member.key!r} appears twice")
            found[member.key] = member.node.value()
        return found


class _Tokens:
    def __init__(self, text: str, pattern: re.Pattern[str]) -> None:
        self.text = text
        self._pattern = pattern
        self.token, self.start, self.end, self.last_end = "", 0, 0, 0
        self.advance()

    def advance(self) -> str:
        """Gives the token that was current. At the end of the text that is the empty one."""
        passed, self.last_end, self.start = self.token, self.end, self.end
        while (found := self._pattern.match(self.text, self.start)) and found["skip"]:
            self.start = found.end()
        if not found and self.start < len(self.text):
            character = unicodedata.name(self.text[self.start], "control character").lower()
            raise self.error(f"a quote or a comment is not closed, or this {character} does not belong here")
        self.token = found[0] if found else ""
        self.end = self.start + len(self.token)
        return passed

    def take(self, token: str) -> bool:
        return self.token == token and bool(self.advance())

    def until(self, closer: str) -> Iterator[None]:
        """Yields at each element of a list, which may end with a comma."""
        while self.token != closer:
            yield
            if not self.take(",") and self.token != closer:
                raise self.error(f"a comma or {repr(closer) if closer else 'the end'} should come here")
        self.advance()

    def error(self, problem: str) -> UnreadableError:
        return UnreadableError(self.text, self.start, problem if self.text[self.start :] else "the text ends too early")


def comments(text: str, *, is_toml: bool) -> Iterator[range]:
    """Where each comment stands in a text that has been parsed."""
    for token in (_TOML_TOKEN if is_toml else _JSON_TOKEN).finditer(text):
        if token["skip"] and token[0].startswith(("/", "#")):
            yield range(*token.span())


def parse_json(text: str) -> Node:
    """Takes comments, trailing commas, other quotes, and the members of an object without its braces."""
    tokens = _Tokens(text, _JSON_TOKEN)
    if tokens.token not in ("{", "["):
        return Node("object", 0, len(text), members=[_json_member(tokens) for _ in tokens.until("")])
    root = _json_value(tokens)
    tokens.take(",")
    if tokens.token:
        raise tokens.error("the text should end here")
    return root


def _json_member(tokens: _Tokens) -> Member:
    start, written = tokens.start, tokens.token
    if written in "{}[]:,":
        raise tokens.error("a key should come here")
    key = written if written[0].isalpha() else _json_scalar(tokens.text, start, written)
    if isinstance(key, UnreadableError):
        raise key
    tokens.advance()
    if not tokens.take(":"):
        raise tokens.error("a colon should come here")
    return Member(str(key), start, _json_value(tokens))


def _json_value(tokens: _Tokens) -> Node:
    node = Node("scalar", tokens.start)
    if tokens.take("{"):
        node.kind, node.members = "object", [_json_member(tokens) for _ in tokens.until("}")]
    elif tokens.take("["):
        node.kind, node.items = "array", [_json_value(tokens) for _ in tokens.until("]")]
    elif tokens.token in "}]:,":
        raise tokens.error("a value should come here")
    else:
        node.scalar = _json_scalar(tokens.text, node.start, tokens.advance())
    node.end = tokens.last_end
    return node


def _json_scalar(text: str, at: int, written: str) -> object:
    if written[0] in "'\u201c\u201d":
        written = (
            '"' + re.sub(r'\\.|"', lambda found: {'"': '\\"', "\\'": "'"}.get(found[0], found[0]), written[1:-1]) + '"'
        )
    try:
        # A number that is not whole stays as it is written: as a version, 3.10 is not 3.1.
        return json.loads(written, strict=False, parse_float=str, parse_constant=str)
    except ValueError:
        return UnreadableError(text, at, "a backslash must be doubled" if written[0] == '"' else "text needs quotes")


def parse_toml(text: str) -> Node:
    tomllib.loads(text.removeprefix("\ufeff"))  # It finds the mistakes, so the rest can take the text as valid.
    tokens, root = _Tokens(text, _TOML_TOKEN), Node("object", 0, len(text))
    table = root
    while tokens.token:
        if tokens.take("["):
            is_repeated = tokens.take("[")  # No client keeps its servers in such a table.
            table = _descend(Node("object") if is_repeated else root, _toml_key(tokens))
            while tokens.take("]"):
                pass
        else:
            _toml_pair(tokens, table, listed=False)
    return root


def _toml_key(tokens: _Tokens) -> list[str]:
    parts = [tokens.advance()]
    while tokens.take("."):
        parts.append(tokens.advance())
    return [next(iter(tomllib.loads(f"{part} = 0"))) for part in parts]


def _descend(table: Node, path: list[str]) -> Node:
    for key in path:
        if not table.member(key):
            table.members.append(Member(key, 0, Node("object")))
        table = table.get(key) or table
    return table


def _toml_pair(tokens: _Tokens, table: Node, *, listed: bool) -> None:
    start, (*path, key) = tokens.start, _toml_key(tokens)
    tokens.take("=")
    _descend(table, path).members.append(Member(key, start, _toml_value(tokens), listed))


def _toml_value(tokens: _Tokens) -> Node:
    node = Node("scalar", tokens.start)
    if tokens.take("{"):
        node.kind = "object"
        for _ in tokens.until("}"):
            _toml_pair(tokens, node, listed=True)
    elif tokens.take("["):
        node.kind, node.items = "array", [_toml_value(tokens) for _ in tokens.until("]")]
    else:
        if tokens.token[0] not in "'\"" and (whole := _TOML_SCALAR.match(tokens.text, node.start)):
            tokens.end = whole.end()  # A number or a date may hold dots and a space.
        node.scalar = tomllib.loads(f"v = {tokens.text[node.start : tokens.end]}", parse_float=str)["v"]
        tokens.advance()
    node.end = tokens.last_end
    return node
