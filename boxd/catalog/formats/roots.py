"""Gives a schema the root that providers ask for: an object with `properties`, and no combinator or $ref."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from boxd.catalog.formats.drafts import COMBINATORS, DEFINITIONS
from boxd.catalog.formats.references import Document, Place
from boxd.protocol.messages import Message, get_object

_REFUSED_AT_THE_ROOT = (*COMBINATORS, "$ref", "not", "enum", "const")
_CONDITIONAL = ("if", "then", "else")
_ANNOTATIONS = ("title", "description", "$comment", *DEFINITIONS)
# References that lead on and on, or that multiply, are written out only this far.
_MAX_DEPTH = 16
_MAX_GROWTH = 4


def flattened(document: Document) -> Message:
    """The arguments of all branches become the root's own. What else the branches demand goes under `then`."""
    root = document.root
    if not root.keys().isdisjoint((*_REFUSED_AT_THE_ROOT, *_CONDITIONAL, "dependentSchemas")):
        root = _Inliner(document).inlined(root, 0, ((),))
    if root.keys().isdisjoint(_REFUSED_AT_THE_ROOT):
        return root | {"type": "object", "properties": get_object(root, "properties")}
    arguments = _arguments_of(root)
    flat = {key: value for key, value in root.items() if key not in _REFUSED_AT_THE_ROOT}
    flat |= {"type": "object", "properties": arguments.properties()}
    if arguments.required:
        flat["required"] = list(arguments.required)
    rest = _beyond(arguments, {key: root[key] for key in _REFUSED_AT_THE_ROOT if key in root})
    if _demands_nothing(rest):
        return flat
    rest |= {key: flat.pop(key) for key in _CONDITIONAL if key in flat}
    # The condition always holds. It only moves the rest to where a provider takes it.
    return flat | {"if": {"type": "object"}, "then": rest}


def with_branches(node: Message, change: Callable[[Message], Message]) -> Message:
    """A copy, with `change` made to each schema in it that describes the same value as `node` does."""
    out = dict(node)
    for key, value in node.items():
        if key in COMBINATORS:
            out[key] = [change(branch) for branch in value]
        elif key in ("not", *_CONDITIONAL):
            out[key] = change(value)
        elif key == "dependentSchemas":
            out[key] = {name: change(branch) for name, branch in value.items()}
    return out


class _Inliner:
    """Writes out the references that describe the arguments as a whole."""

    def __init__(self, document: Document) -> None:
        self._document = document
        self._room = _MAX_GROWTH * len(repr(document.root))

    def inlined(self, node: Message, depth: int, within: tuple[Place, ...]) -> Message:
        out = with_branches(node, lambda branch: self.inlined(branch, depth + 1, within))
        if "$ref" not in out or depth > _MAX_DEPTH or self._room < 0:
            return out
        place = self._document.place_of(out.pop("$ref"))
        if place is None or place in within:
            return out
        target = self._document.schema_at(place)
        self._room -= len(repr(target))
        target = self.inlined(target, depth + 1, (*within, place))
        if all(key in _ANNOTATIONS or value == target.get(key) for key, value in out.items()):
            return target | out
        return out | {"allOf": [*out.get("allOf", ()), target]}


@dataclass
class _Arguments:
    """What holds for the arguments whichever branch a call takes."""

    # For each name, the schemas that its value must all match, by their text.
    schemas: dict[str, dict[str, Message]]
    # The keys are an ordered set.
    required: dict[str, None]

    def add(self, properties: Message) -> None:
        for name, schema in properties.items():
            self.schemas.setdefault(name, {})[repr(schema)] = schema

    def properties(self) -> Message:
        return {name: _combined("allOf", schemas.values()) for name, schemas in self.schemas.items()}


def _arguments_of(node: Message) -> _Arguments:
    found = _Arguments({}, dict.fromkeys(node.get("required", ())))
    found.add(get_object(node, "properties"))
    for branch in map(_arguments_of, node.get("allOf", ())):
        found.required |= branch.required
        for name, schemas in branch.schemas.items():
            found.schemas.setdefault(name, {}).update(schemas)
    for key in ("anyOf", "oneOf"):
        branches = [_arguments_of(branch) for branch in node.get(key, ())]
        choices = _Arguments({}, {})
        for branch in branches:
            choices.add(branch.properties())
        for name, schemas in choices.schemas.items():
            if name not in found.schemas:
                found.add({name: _combined("anyOf", schemas.values())})
        for name in branches[0].required if branches else ():
            if all(name in branch.required for branch in branches):
                found.required[name] = None
    return found


def _combined(combinator: str, schemas: Iterable[Message]) -> Message:
    first, *others = schemas
    return {combinator: [first, *others]} if others else first


def _beyond(arguments: _Arguments, node: Message) -> Message:
    """The schema without what the root says already. The names of its arguments stay, to show which go together."""
    out = with_branches(node, lambda branch: _beyond(arguments, branch))
    if out.get("type") == "object":
        del out["type"]
    if "properties" in out:
        out["properties"] = {
            name: {} if repr(schema) in arguments.schemas.get(name, ()) else schema
            for name, schema in out["properties"].items()
        }
    required = [name for name in out.pop("required", ()) if name not in arguments.required]
    return (out | {"required": required}) if required else out


def _demands_nothing(node: Message) -> bool:
    return (
        node.keys() <= {"properties", "allOf", "anyOf", *_ANNOTATIONS}
        and not any(get_object(node, "properties").values())
        and all(map(_demands_nothing, node.get("allOf", ())))
        and ("anyOf" not in node or any(map(_demands_nothing, node["anyOf"])))
    )
