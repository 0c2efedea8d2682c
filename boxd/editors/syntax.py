"""Parses JSON as people write it, and TOML, into trees that know where each value stands in the text.

Libraries give either the values or a tree to print again. Restoring a file byte for byte needs the positions.
"""

import json
import re
import tomllib
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

# One token: space or a comment (the group `skip`), a punctuation mark, a string in any kind of quotes, or a bare word.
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
# A whole value that is not a string, such as a number or a date.
_TOML_SCALAR = re.compile(r"[^,\]}#\r\n]*[^,\]}#\s]")
# The quotes other than `"` that can open a string in JSON that people write or copy from a web page.
_OTHER_QUOTES = "'\u201c\u201d"
# The token at the end of the text.
_END = ""


class UnreadableError(ValueError):
    """A mistake in the syntax. The message says where it is, and never quotes the text, which may be a secret."""

    def __init__(self, text: str, position: int, problem: str) -> None:
        line = text.count("\n", 0, position) + 1
        column = position - text.rfind("\n", 0, position)
        super().__init__(f"line {line}, column {column}: {problem}")


@dataclass
class Member:
    """One key of an object, and its value."""

    key: str
    # The position at which the key starts in the text.
    start: int
    node: "Node"
    # Whether a comma separates it from the next member. In a TOML table, the end of the line does.
    is_comma_separated: bool = True


@dataclass
class Node:
    """One value, which stands in the text from `start` up to `end`."""

    kind: Literal["object", "array", "scalar"]
    start: int = 0
    end: int = 0
    # The value of a scalar. One that cannot be read has an UnreadableError here, so that it spoils only its own entry.
    scalar: object = None
    # The members of an object in the order of the text, with any that repeat a key.
    members: list[Member] = field(default_factory=list)
    # The items of an array.
    items: list["Node"] = field(default_factory=list)
    # Whether a YAML alias makes the same text stand for another value too.
    is_shared: bool = False

    def member(self, key: str) -> Member | None:
        """Return the member with this key. If there are several, the last one wins, as it does in the clients."""
        return next((member for member in reversed(self.members) if member.key == key), None)

    def get(self, key: str) -> "Node | None":
        """Return the value of this key, or None if there is none."""
        member = self.member(key)
        return member.node if member else None

    def members_of(self, key: str) -> list[Member]:
        """Return the members of the object under this key. There are none if it is missing or is not an object."""
        child = self.get(key)
        return child.members if child else []

    def value(self) -> Any:
        """Return the node as plain Python data. Raises ValueError for an unreadable value or a repeated key."""
        if self.kind == "array":
            return [item.value() for item in self.items]
        if self.kind == "scalar":
            if isinstance(self.scalar, UnreadableError):
                raise self.scalar
            return self.scalar

        found: dict[str, Any] = {}
        for member in self.members:
            if member.key in found:
                raise ValueError(f"the key {member.key!r} appears twice")
            found[member.key] = member.node.value()
        return found


class _Tokens:
    """A cursor over the tokens of a text, which skips space and comments."""

    def __init__(self, text: str, pattern: re.Pattern[str]) -> None:
        self.text = text
        self._pattern = pattern
        # The current token, and where it stands.
        self.token = _END
        self.start = 0
        self.end = 0
        # Where the token before the current one ended.
        self.previous_end = 0
        self.advance()

    def advance(self) -> str:
        """Move to the next token, and return the one that was current."""
        previous = self.token
        self.previous_end = self.end
        self.start = self.end

        found = self._pattern.match(self.text, self.start)
        while found and found["skip"]:
            self.start = found.end()
            found = self._pattern.match(self.text, self.start)
        if not found and self.start < len(self.text):
            character = unicodedata.name(self.text[self.start], "control character").lower()
            raise self.error(f"a quote or a comment is not closed, or this {character} does not belong here")

        self.token = found[0] if found else _END
        self.end = self.start + len(self.token)
        return previous

    def accept(self, token: str) -> bool:
        """Move past the current token if it is this one, and return whether it was."""
        if self.token != token:
            return False
        self.advance()
        return True

    def elements_until(self, closer: str) -> Iterator[None]:
        """Yield at the start of each element of a list, for the caller to read it. A trailing comma is allowed."""
        while self.token != closer:
            yield
            if not self.accept(",") and self.token != closer:
                expected = "the end" if closer == _END else repr(closer)
                raise self.error(f"a comma or {expected} should come here")
        self.advance()

    def error(self, problem: str) -> UnreadableError:
        """Make an error that points at the current token."""
        if self.start >= len(self.text):
            problem = "the text ends too early"
        return UnreadableError(self.text, self.start, problem)


def comments(text: str, *, is_toml: bool) -> Iterator[range]:
    """Yield the positions of each comment in a text that is known to parse."""
    pattern = _TOML_TOKEN if is_toml else _JSON_TOKEN
    for token in pattern.finditer(text):
        if token["skip"] and token[0].startswith(("/", "#")):
            yield range(token.start(), token.end())


def parse_json(text: str) -> Node:
    """Parse JSON. Raises ValueError.

    It may have comments, trailing commas and other kinds of quotes, and the outermost object may lack its braces.
    """
    tokens = _Tokens(text, _JSON_TOKEN)
    if tokens.token not in ("{", "["):
        members = [_read_json_member(tokens) for _ in tokens.elements_until(_END)]
        return Node("object", 0, len(text), members=members)

    root = _read_json_value(tokens)
    tokens.accept(",")
    if tokens.token != _END:
        raise tokens.error("the text should end here")
    return root


def _read_json_member(tokens: _Tokens) -> Member:
    start = tokens.start
    written = tokens.token
    if written in (_END, "{", "}", "[", "]", ":", ","):
        raise tokens.error("a key should come here")

    is_bare_word = written[0].isalpha()
    key = written if is_bare_word else _decode_json_scalar(tokens.text, start, written)
    if isinstance(key, UnreadableError):
        raise key

    tokens.advance()
    if not tokens.accept(":"):
        raise tokens.error("a colon should come here")
    return Member(str(key), start, _read_json_value(tokens))


def _read_json_value(tokens: _Tokens) -> Node:
    start = tokens.start
    if tokens.accept("{"):
        members = [_read_json_member(tokens) for _ in tokens.elements_until("}")]
        return Node("object", start, tokens.previous_end, members=members)
    if tokens.accept("["):
        items = [_read_json_value(tokens) for _ in tokens.elements_until("]")]
        return Node("array", start, tokens.previous_end, items=items)
    if tokens.token in (_END, "}", "]", ":", ","):
        raise tokens.error("a value should come here")

    written = tokens.advance()
    return Node("scalar", start, tokens.previous_end, scalar=_decode_json_scalar(tokens.text, start, written))


def _decode_json_scalar(text: str, position: int, written: str) -> object:
    """Return the value of one token. If it has none, an UnreadableError is returned rather than raised."""
    if written[0] in _OTHER_QUOTES:
        written = _with_double_quotes(written)
    try:
        # A number that is not whole stays as it is written, because the version 3.10 is not the version 3.1.
        return json.loads(written, strict=False, parse_float=str, parse_constant=str)
    except ValueError:
        problem = "a backslash must be doubled" if written.startswith('"') else "text needs quotes"
        return UnreadableError(text, position, problem)


def _with_double_quotes(written: str) -> str:
    """Rewrite a string that is in other quotes as a standard JSON string."""
    replacements = {'"': '\\"', "\\'": "'"}
    content = re.sub(r'\\.|"', lambda found: replacements.get(found[0], found[0]), written[1:-1])
    return f'"{content}"'


def parse_toml(text: str) -> Node:
    """Parse TOML. Raises ValueError."""
    # tomllib finds every mistake, so the code below can take the text to be valid.
    tomllib.loads(text.removeprefix("\ufeff"))

    tokens = _Tokens(text, _TOML_TOKEN)
    root = Node("object", 0, len(text))
    table = root
    while tokens.token != _END:
        if tokens.accept("["):
            table = _read_toml_header(tokens, root)
        else:
            _read_toml_pair(tokens, table, is_comma_separated=False)
    return root


def _read_toml_header(tokens: _Tokens, root: Node) -> Node:
    """Read a table's header after its first bracket, and return the table that the next lines belong to."""
    is_array_of_tables = tokens.accept("[")
    path = _read_toml_key(tokens)
    tokens.accept("]")
    if is_array_of_tables:
        tokens.accept("]")
        return _append_table(_ensure_table(root, path[:-1]), path[-1])
    return _ensure_table(root, path)


def _read_toml_key(tokens: _Tokens) -> list[str]:
    """Read a key, which may be dotted, and return its parts without their quotes."""
    parts = [tokens.advance()]
    while tokens.accept("."):
        parts.append(tokens.advance())
    return [_decode_toml_key(part) for part in parts]


def _decode_toml_key(written: str) -> str:
    (key,) = tomllib.loads(f"{written} = 0")
    return key


def _ensure_table(table: Node, path: list[str]) -> Node:
    """Return the table at this path of keys, and create the tables on the way that do not exist yet."""
    for key in path:
        child = table.get(key)
        if child is None:
            child = Node("object")
            table.members.append(Member(key, 0, child))
        # A key after the name of an array of tables belongs to the last of them.
        table = child.items[-1] if child.items else child
    return table


def _append_table(parent: Node, key: str) -> Node:
    """Add a table to an array of tables, and return it."""
    array = parent.get(key)
    if array is None:
        array = Node("array")
        parent.members.append(Member(key, 0, array))
    array.items.append(Node("object"))
    return array.items[-1]


def _read_toml_pair(tokens: _Tokens, table: Node, *, is_comma_separated: bool) -> None:
    """Read `KEY = VALUE`, and add it to the table."""
    start = tokens.start
    *path, key = _read_toml_key(tokens)
    tokens.accept("=")
    member = Member(key, start, _read_toml_value(tokens), is_comma_separated)
    _ensure_table(table, path).members.append(member)


def _read_toml_value(tokens: _Tokens) -> Node:
    node = Node("scalar", tokens.start)
    if tokens.accept("{"):
        node.kind = "object"
        for _ in tokens.elements_until("}"):
            _read_toml_pair(tokens, node, is_comma_separated=True)
    elif tokens.accept("["):
        node.kind = "array"
        node.items = [_read_toml_value(tokens) for _ in tokens.elements_until("]")]
    else:
        node.scalar = _read_toml_scalar(tokens)
    node.end = tokens.previous_end
    return node


def _read_toml_scalar(tokens: _Tokens) -> object:
    if not tokens.token.startswith(("'", '"')):
        # A number or a date may hold dots and a space, so it can be longer than one token.
        whole = _TOML_SCALAR.match(tokens.text, tokens.start)
        if whole:
            tokens.end = whole.end()

    written = tokens.text[tokens.start : tokens.end]
    value = tomllib.loads(f"value = {written}", parse_float=str)["value"]
    tokens.advance()
    return value
