"""Gives a schema the root that providers demand: an object with `properties`, and no combinator or `$ref`.

A branch of a schema is a subschema that describes the same value as the schema itself, such as an item of its `anyOf`.
The branches of the root therefore describe a tool's arguments as a whole.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from boxd.catalog.formats.drafts import COMBINATORS, DEFINITIONS
from boxd.catalog.formats.references import ROOT, Location, SchemaDocument
from boxd.protocol.messages import Message, get_object

_FORBIDDEN_AT_ROOT = (*COMBINATORS, "$ref", "not", "enum", "const")
_CONDITIONALS = ("if", "then", "else")
_MAY_LEAD_TO_REFERENCES = (*_FORBIDDEN_AT_ROOT, *_CONDITIONALS, "dependentSchemas")
_ANNOTATIONS = ("title", "description", "$comment", *DEFINITIONS)
# References can form long chains, or multiply at each level. So they are inlined only to this depth,
# and only until the copies are this many times as large as the schema.
_MAX_DEPTH = 16
_MAX_GROWTH = 4


def flatten_root(document: SchemaDocument) -> Message:
    """Return the document's root, with the arguments of all its branches in its own `properties`.

    Whatever else the branches demand moves under `then`, where providers accept it.
    """
    root = document.root
    if not root.keys().isdisjoint(_MAY_LEAD_TO_REFERENCES):
        root = _ReferenceInliner(document).inline(root, depth=0, ancestors=(ROOT,))
    if root.keys().isdisjoint(_FORBIDDEN_AT_ROOT):
        return root | {"type": "object", "properties": get_object(root, "properties")}

    arguments = _collect_arguments(root)
    flat = {keyword: value for keyword, value in root.items() if keyword not in _FORBIDDEN_AT_ROOT}
    flat["type"] = "object"
    flat["properties"] = arguments.properties()
    if arguments.required:
        flat["required"] = list(arguments.required)

    forbidden = {keyword: root[keyword] for keyword in _FORBIDDEN_AT_ROOT if keyword in root}
    remainder = _without_common_constraints(forbidden, arguments)
    if _demands_nothing(remainder):
        return flat

    # The root can have only one condition, so any that it has already moves along with the remainder.
    for keyword in _CONDITIONALS:
        if keyword in flat:
            remainder[keyword] = flat.pop(keyword)
    # Arguments are always an object, so this condition always holds.
    return flat | {"if": {"type": "object"}, "then": remainder}


def map_branches(schema: Message, transform: Callable[[Message], Message]) -> Message:
    """Return a copy of a schema in which `transform` has been applied to each branch."""
    copy = dict(schema)
    for keyword, value in schema.items():
        if keyword in COMBINATORS:
            copy[keyword] = [transform(branch) for branch in value]
        elif keyword == "not" or keyword in _CONDITIONALS:
            copy[keyword] = transform(value)
        elif keyword == "dependentSchemas":
            copy[keyword] = {name: transform(branch) for name, branch in value.items()}
    return copy


class _ReferenceInliner:
    """Replaces the `$ref` of a schema, and those of its branches, with copies of their targets."""

    def __init__(self, document: SchemaDocument) -> None:
        self._document = document
        self._chars_left = _MAX_GROWTH * len(repr(document.root))

    def inline(self, schema: Message, depth: int, ancestors: tuple[Location, ...]) -> Message:
        """Return an inlined copy. `ancestors` are the targets that it lies in, so a reference to one is a cycle."""
        inlined = map_branches(schema, lambda branch: self.inline(branch, depth + 1, ancestors))
        if "$ref" not in inlined or depth > _MAX_DEPTH or self._chars_left < 0:
            return inlined

        location = self._document.locate(inlined.pop("$ref"))
        if location is None or location in ancestors:
            return inlined

        target = self._document.schema_at(location)
        self._chars_left -= len(repr(target))
        target = self.inline(target, depth + 1, (*ancestors, location))

        adds_nothing = all(
            keyword in _ANNOTATIONS or value == target.get(keyword) for keyword, value in inlined.items()
        )
        if adds_nothing:
            return target | inlined
        return inlined | {"allOf": [*inlined.get("allOf", ()), target]}


@dataclass
class _CommonConstraints:
    """What a schema demands of the arguments whichever of its branches a call matches."""

    # For each argument, the schemas that its value must all match. They are keyed by their repr, to drop repeats.
    schemas: dict[str, dict[str, Message]] = field(default_factory=dict)
    # The names of the required arguments. The dict serves as an ordered set.
    required: dict[str, None] = field(default_factory=dict)

    def add_properties(self, properties: Message) -> None:
        for name, schema in properties.items():
            self.schemas.setdefault(name, {})[repr(schema)] = schema

    def add_all_of(self, branches: list["_CommonConstraints"]) -> None:
        """Add the constraints of branches that a call must all match."""
        for branch in branches:
            self.required |= branch.required
            for name, schemas in branch.schemas.items():
                self.schemas.setdefault(name, {}).update(schemas)

    def add_any_of(self, branches: list["_CommonConstraints"]) -> None:
        """Add the constraints of branches of which a call must match one."""
        if not branches:
            return

        alternatives = _CommonConstraints()
        for branch in branches:
            alternatives.add_properties(branch.properties())
        for name, schemas in alternatives.schemas.items():
            if name not in self.schemas:
                self.add_properties({name: _combine("anyOf", schemas.values())})

        for name in branches[0].required:
            if all(name in branch.required for branch in branches):
                self.required[name] = None

    def properties(self) -> Message:
        """Return one schema for each argument."""
        return {name: _combine("allOf", schemas.values()) for name, schemas in self.schemas.items()}


def _collect_arguments(schema: Message) -> _CommonConstraints:
    common = _CommonConstraints(required=dict.fromkeys(schema.get("required", ())))
    common.add_properties(get_object(schema, "properties"))
    common.add_all_of([_collect_arguments(branch) for branch in schema.get("allOf", ())])
    common.add_any_of([_collect_arguments(branch) for branch in schema.get("anyOf", ())])
    common.add_any_of([_collect_arguments(branch) for branch in schema.get("oneOf", ())])
    return common


def _combine(combinator: str, schemas: Iterable[Message]) -> Message:
    """Put several schemas under a combinator. A single schema needs none."""
    listed = list(schemas)
    if len(listed) == 1:
        return listed[0]
    return {combinator: listed}


def _without_common_constraints(schema: Message, common: _CommonConstraints) -> Message:
    """Return a copy of a schema without what the new root already demands.

    The names of its arguments stay, to show a model which of them go together.
    """
    remainder = map_branches(schema, lambda branch: _without_common_constraints(branch, common))
    if remainder.get("type") == "object":
        del remainder["type"]

    if "properties" in remainder:
        properties = {}
        for name, subschema in remainder["properties"].items():
            is_common = repr(subschema) in common.schemas.get(name, ())
            properties[name] = {} if is_common else subschema
        remainder["properties"] = properties

    required = [name for name in remainder.pop("required", ()) if name not in common.required]
    if required:
        remainder["required"] = required
    return remainder


def _demands_nothing(schema: Message) -> bool:
    """Return whether it is certain that every object matches a schema."""
    if not schema.keys() <= {"properties", "allOf", "anyOf", *_ANNOTATIONS}:
        return False
    if any(get_object(schema, "properties").values()):
        return False
    if not all(map(_demands_nothing, schema.get("allOf", ()))):
        return False
    return "anyOf" not in schema or any(map(_demands_nothing, schema["anyOf"]))
