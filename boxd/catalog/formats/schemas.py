"""Rewrites the JSON Schema of a tool's arguments into one that the providers accept.

A provider refuses a whole request if one of its tools has a schema that it does not like, so every schema goes through
these steps:

1. `references.py` reads it, while `drafts.py` upgrades each part to draft 2020-12.
2. `roots.py` makes its root a plain object.
3. This module renames the arguments whose names the provider does not allow.
4. `references.py` points each `$ref` at what it meant before.
"""

import hashlib
import re
from collections.abc import Iterable
from dataclasses import dataclass

from boxd.catalog.formats.references import SchemaDocument
from boxd.catalog.formats.roots import flatten_root, map_branches
from boxd.protocol.messages import Message

_MAX_NAME_CHARS = 64
_DIGEST_CHARS = 8


@dataclass(frozen=True)
class ArgumentNameRule:
    """The characters that a provider allows in an argument's name. Each field is the inside of a regex's `[...]`."""

    first_char: str
    other_chars: str

    def allows(self, name: str) -> bool:
        pattern = f"[{self.first_char}][{self.other_chars}]*"
        return len(name) <= _MAX_NAME_CHARS and re.fullmatch(pattern, name) is not None

    def replace_forbidden_chars(self, name: str) -> str:
        """Put underscores in the place of forbidden characters, and before a character that cannot come first."""
        replaced = re.sub(f"[^{self.other_chars}]", "_", name)
        if re.match(f"[{self.first_char}]", replaced):
            return replaced
        return f"_{replaced}"


def portable_schema(schema: object, name_rule: ArgumentNameRule | None = None) -> Message:
    """Return a schema in draft 2020-12 that has no remote `$ref`.

    Its root is an object with `properties`, and has no combinator such as `anyOf`.
    """
    document = SchemaDocument(schema if isinstance(schema, dict) else {})
    root = flatten_root(document)

    substitutes = substitute_names(root, name_rule) if name_rule else {}
    if substitutes:
        root = _mention_original_names(root, substitutes)
        root = _rename_arguments(root, substitutes)

    return document.resolve_references(root)


def substitute_names(schema: Message, rule: ArgumentNameRule) -> dict[str, str]:
    """Map the name of each argument that breaks the rule to a unique name that follows it."""
    taken = set(schema["properties"])
    substitutes = {}
    for name in schema["properties"]:
        if rule.allows(name):
            continue

        substitute = rule.replace_forbidden_chars(name)
        while substitute in taken or len(substitute) > _MAX_NAME_CHARS or not substitute.strip("_"):
            digest = hashlib.sha256(f"{name}/{substitute}".encode()).hexdigest()
            suffix = f"_{digest[:_DIGEST_CHARS]}"
            substitute = substitute[: _MAX_NAME_CHARS - len(suffix)] + suffix

        taken.add(substitute)
        substitutes[name] = substitute
    return substitutes


def _mention_original_names(root: Message, names: Iterable[str]) -> Message:
    """Start the description of each of these arguments with its name, which the tool's own description may use."""
    properties = dict(root["properties"])
    for name in names:
        description = properties[name].get("description")
        description = f"{name}: {description}" if description else name
        properties[name] = properties[name] | {"description": description}
    return root | {"properties": properties}


def _rename_arguments(schema: Message, substitutes: dict[str, str]) -> Message:
    """Return a copy of a schema in which every keyword that names an argument uses its substitute."""

    def rename(name: str) -> str:
        return substitutes.get(name, name)

    def rename_all(names: list[str]) -> list[str]:
        return list(dict.fromkeys(rename(name) for name in names))

    renamed = map_branches(schema, lambda branch: _rename_arguments(branch, substitutes))
    for keyword in ("properties", "dependentSchemas"):
        if keyword in renamed:
            renamed[keyword] = {rename(name): subschema for name, subschema in renamed[keyword].items()}
    if "required" in renamed:
        renamed["required"] = rename_all(renamed["required"])
    if "dependentRequired" in renamed:
        dependencies = renamed["dependentRequired"]
        renamed["dependentRequired"] = {rename(name): rename_all(others) for name, others in dependencies.items()}
    return renamed
