"""Keeps each $ref of a schema pointing at what it meant, while the schema around it is rewritten."""

from dataclasses import dataclass
from typing import Any
from urllib.parse import quote, unquote, urljoin

from boxd.catalog.formats.drafts import DEFINITIONS, ONE_SCHEMA, SCHEMA_LISTS, SCHEMAS_BY_NAME, modernised
from boxd.protocol.messages import Message, get_object

# The keys that lead from the root of a schema to a part of it.
Place = tuple[str, ...]

# Every reference becomes a JSON pointer, which makes these needless.
_IDENTIFIERS = ("$schema", "$vocabulary", "$id", "id", "$anchor", "$dynamicAnchor", "$recursiveAnchor")
_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
# Every provider takes `true` and `false` as the value of these. Elsewhere some want an object.
_TAKES_BOOLEANS = ("additionalProperties", "unevaluatedProperties", "unevaluatedItems")
_MAX_URI_CHARS = 2000


@dataclass(frozen=True)
class Reference:
    """The value of a $ref until its document is written: its text, and the URI that the text is relative to."""

    base: str
    text: str


class Document:
    """A tool's schema, read as draft 2020-12. In `root` and its parts, the value of each $ref is a `Reference`."""

    def __init__(self, given: Message) -> None:
        self._given = given
        self._schemas: dict[Place, Message] = {}
        self._named: dict[str, Place] = {"#": ()}
        self._has_references = False
        self.root = self._read(given, (), "")

    def place_of(self, reference: Reference) -> Place | None:
        """None if it points outside the document, or at nothing."""
        address, _, fragment = reference.text.partition("#")
        uri = _absolute(reference.base, address)
        if fragment and not fragment.startswith("/"):
            return self._named.get(f"{uri}#{fragment}")
        starts = [self._named.get(f"{uri}#")]
        if not address:  # Some generators give a part an $id, and still point from the root inside it.
            starts.append(())
        places = (start + _steps(fragment) for start in starts if start is not None)
        return next((place for place in places if isinstance(_at(self._given, place), dict | bool)), None)

    def schema_at(self, place: Place) -> Message:
        """Without its definitions, which references reach by themselves."""
        if place not in self._schemas:  # It lies where no schema is expected, such as under `components`.
            self._read(_at(self._given, place), place, "")
        return _without_definitions(self._schemas[place])

    def written(self, root: Message) -> Message:
        """`root`, which was made from this document's, as plain JSON."""
        return _Writer(self, root).written() if self._has_references else root

    def _read(self, node: object, place: Place, base: str) -> Message:
        if not isinstance(node, dict):
            self._schemas[place] = {"not": {}} if node is False else {}
            return self._schemas[place]
        base = self._learn_names(node, place, base)
        out = {key: value for key, value in modernised(node).items() if key not in (*_IDENTIFIERS, *_REFERENCES)}
        for key, value in out.items():
            if key in ONE_SCHEMA and not (key in _TAKES_BOOLEANS and isinstance(value, bool)):
                out[key] = self._read(value, (*place, _key_as_given(node, key)), base)
            elif key in SCHEMAS_BY_NAME:
                inside = (*place, _key_as_given(node, key))
                out[key] = {name: self._read(inner, (*inside, name), base) for name, inner in value.items()}
            elif key in SCHEMA_LISTS:
                inside = (*place, _key_as_given(node, key))
                out[key] = [self._read(inner, (*inside, str(index)), base) for index, inner in enumerate(value)]
        for key in _REFERENCES:
            if isinstance(node.get(key), str):
                out.setdefault("$ref", Reference(base, node[key]))
                self._has_references = True
        self._schemas[place] = out
        return out

    def _learn_names(self, node: Message, place: Place, base: str) -> str:
        """Note the names that references may use for it. Gives the base URI of what is inside it."""
        anchors = [node.get("$anchor"), node.get("$dynamicAnchor")]
        identifier = node.get("$id", node.get("id"))
        if isinstance(identifier, str):
            address, _, fragment = identifier.partition("#")
            anchors.append(fragment)
            base = _absolute(base, address)
            self._named.setdefault(f"{base}#", place)
        for anchor in anchors:
            if isinstance(anchor, str):
                self._named.setdefault(f"{base}#{anchor}", place)
        return base


class _Writer:
    """Turns each `Reference` into a JSON pointer. What has moved or changed is copied into `$defs` as it was."""

    def __init__(self, document: Document, root: Message) -> None:
        self._document = document
        self._root = root
        self._pointers: dict[Place, str] = {}
        self._to_copy: list[tuple[str, Place]] = []

    def written(self) -> Message:
        out: Message = self._write(self._root)
        while self._to_copy:
            name, place = self._to_copy.pop()
            out.setdefault("$defs", {})[name] = self._write(self._document.schema_at(place))
        return out

    def _write(self, value: object) -> Any:
        if isinstance(value, list):
            return [self._write(each) for each in value]
        if not isinstance(value, dict):
            return value
        out = {key: self._write(each) for key, each in value.items()}
        if isinstance(out.get("$ref"), Reference):
            place = self._document.place_of(out.pop("$ref"))
            if place is not None:
                out["$ref"] = self._pointer_to(place)
        return out

    def _pointer_to(self, place: Place) -> str:
        if place not in self._pointers:
            self._pointers[place] = _pointer(place if self._is_unchanged(place) else self._copy(place))
        return self._pointers[place]

    def _is_unchanged(self, place: Place) -> bool:
        meant = self._document.schema_at(place)
        if not place:  # Every root gets these two.
            meant = {"properties": {}} | meant | {"type": "object"}
        found = _at(self._root, place)
        return isinstance(found, dict) and _without_definitions(found) == meant

    def _copy(self, place: Place) -> Place:
        name = f"part{len(self._pointers) + 1}"
        while name in get_object(self._root, "$defs"):
            name += "_"
        self._to_copy.append((name, place))
        return ("$defs", name)


def target(root: Message, pointer: str) -> Message:
    """What a $ref of a written schema points at."""
    found: Message = _at(root, _steps(pointer))
    return found


def _key_as_given(node: Message, key: str) -> str:
    """A pointer uses the name that a keyword had in the server's own draft."""
    if isinstance(node.get("items"), list):
        return {"prefixItems": "items", "items": "additionalItems"}.get(key, key)
    return "dependencies" if key == "dependentSchemas" and key not in node else key


def _without_definitions(node: Message) -> Message:
    return {key: value for key, value in node.items() if key not in DEFINITIONS}


def _absolute(base: str, address: str) -> str:
    try:
        return urljoin(base, address)[:_MAX_URI_CHARS]
    except ValueError:
        return address[:_MAX_URI_CHARS]


def _steps(pointer: str) -> Place:
    return tuple(unquote(step).replace("~1", "/").replace("~0", "~") for step in pointer.split("/")[1:])


def _pointer(place: Place) -> str:
    steps = (quote(step.replace("~", "~0").replace("/", "~1"), safe="$") for step in place)
    return "/".join(("#", *steps))


def _at(node: Any, place: Place) -> Any:
    for step in place:
        if isinstance(node, list) and step.isdecimal() and len(step) < 10 and int(step) < len(node):
            node = node[int(step)]
        elif isinstance(node, dict):
            node = node.get(step)
        else:
            return None
    return node
