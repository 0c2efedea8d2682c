"""Parses YAML into the same tree as JSON and TOML, in which each value knows where it stands in the text.

Import this module only for a YAML file, since PyYAML is slow to load.
"""

import re
from collections.abc import Iterator

import yaml

from boxd.editors.syntax import Member, Node, UnreadableError

# PyYAML reads about a megabyte in ten seconds.
_MAX_CHARS = 500_000
# Aliases of aliases can make a short text stand for billions of values.
_MAX_VALUES = 200_000
_MERGE_KEY = "tag:yaml.org,2002:merge"
# The clients read YAML 1.2, in which `no` and `on` are text. A number like 3.10 or 0755 stays as it is written.
_CONSTANTS = {"true": True, "false": False, "null": None, "~": None, "": None}
_INTEGER = re.compile("0|-?[1-9][0-9]{0,17}")


def parse_yaml(text: str) -> Node:
    """Parse YAML. Raises ValueError."""
    if len(text) > _MAX_CHARS:
        raise ValueError(f"it has more than {_MAX_CHARS} characters")
    try:
        document = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        # PyYAML's own message quotes the line, which may hold a key.
        position = error.problem_mark.index if error.problem_mark else 0
        raise UnreadableError(text, position, "the indent, a quote or a mark is wrong here") from None
    except yaml.YAMLError:
        raise ValueError("it has a control character") from None
    return _TreeBuilder(text).build(document) if document else Node("object")


def yaml_comments(text: str) -> Iterator[range]:
    """Yield the positions of each comment in a text that is known to parse."""
    position = 0
    for token in yaml.scan(text, yaml.SafeLoader):
        for comment in re.compile(r"#[^\r\n]*").finditer(text, position, token.start_mark.index):
            yield range(comment.start(), comment.end())
        position = max(position, token.end_mark.index)


class _TreeBuilder:
    """Converts PyYAML's nodes. An alias gets a copy of what it stands for, and both are marked as shared."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._first_copies: dict[int, Node] = {}
        self._count = 0

    def build(self, source: yaml.Node) -> Node:
        self._count += 1
        if self._count > _MAX_VALUES:
            raise ValueError(f"with its aliases it has more than {_MAX_VALUES} values")

        node = Node("scalar", source.start_mark.index, source.end_mark.index)
        first_copy = self._first_copies.setdefault(id(source), node)
        if first_copy is not node:
            first_copy.is_shared = True
            node.is_shared = True

        if isinstance(source, yaml.MappingNode):
            node.kind = "object"
            node.members = self._members(source)
        elif isinstance(source, yaml.SequenceNode):
            node.kind = "array"
            node.items = [self.build(item) for item in source.value]
        elif isinstance(source, yaml.ScalarNode):
            node.scalar = self._scalar(source)
        return node

    def _members(self, mapping: yaml.MappingNode) -> list[Member]:
        """Return the mapping's own members, and those that `<<` adds for the keys that it lacks."""
        members = []
        merged = []
        for key, value in mapping.value:
            if not isinstance(key, yaml.ScalarNode):
                raise UnreadableError(self._text, key.start_mark.index, "a value that starts with { needs quotes")
            node = self.build(value)
            if key.tag == _MERGE_KEY:
                merged += [member for each in node.items or [node] for member in each.members]
            else:
                members.append(Member(key.value, key.start_mark.index, node, bool(mapping.flow_style)))

        keys = {member.key for member in members}
        for member in merged:
            if member.key not in keys:
                keys.add(member.key)
                members.append(member)
        return members

    def _scalar(self, scalar: yaml.ScalarNode) -> object:
        if not scalar.tag.startswith("tag:yaml.org,"):
            return UnreadableError(self._text, scalar.start_mark.index, "only its client knows this tag")
        if scalar.style:
            return scalar.value
        if _INTEGER.fullmatch(scalar.value):
            return int(scalar.value)
        return _CONSTANTS.get(scalar.value.lower(), scalar.value)
