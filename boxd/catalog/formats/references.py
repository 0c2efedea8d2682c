"""Keeps each `$ref` of a schema pointing at what it meant, while the schema around it is rewritten."""

from dataclasses import dataclass
from typing import Any
from urllib.parse import quote, unquote, urljoin

from boxd.catalog.formats.drafts import (
    DEFINITIONS,
    SCHEMA_KEYWORDS,
    SCHEMA_LIST_KEYWORDS,
    SCHEMA_MAP_KEYWORDS,
    upgrade_keywords,
)
from boxd.protocol.messages import Message, get_object

# A location is the sequence of keys that leads from the root of a schema to a part of it.
Location = tuple[str, ...]
ROOT: Location = ()

# Every reference becomes a JSON pointer, so these keywords are no longer needed.
_IDENTIFIER_KEYWORDS = ("$schema", "$vocabulary", "$id", "id", "$anchor", "$dynamicAnchor", "$recursiveAnchor")
_REFERENCE_KEYWORDS = ("$ref", "$dynamicRef", "$recursiveRef")
_REMOVED_KEYWORDS = (*_IDENTIFIER_KEYWORDS, *_REFERENCE_KEYWORDS)
# Every provider accepts `true` and `false` as the value of these keywords. Elsewhere, some demand an object.
_KEYWORDS_ACCEPTING_BOOLEANS = ("additionalProperties", "unevaluatedProperties", "unevaluatedItems")
_MAX_URI_CHARS = 2000
# No list is long enough to need more, and `int` raises an error for a very long number.
_MAX_INDEX_DIGITS = 9
# The bounds on the copies of targets, in characters of JSON. A value that is no string counts as `_VALUE_SIZE`.
_MAX_GROWTH = 4
_ALWAYS_ALLOWED_SIZE = 100_000
_VALUE_SIZE = 8


@dataclass(frozen=True)
class SchemaReference:
    """The value of a `$ref` while its schema is being rewritten."""

    # The URI that `text` is relative to.
    base_uri: str
    text: str


class SchemaDocument:
    """A tool's schema, read as draft 2020-12, with an index of the parts that references can point at.

    In `root` and its subschemas, the value of each `$ref` is a `SchemaReference`. Once a new root has been made from
    them, `resolve_references` turns it back into plain JSON.
    """

    def __init__(self, original: Message) -> None:
        self._original = original
        # The upgraded subschemas, by their location in the original.
        self._schemas: dict[Location, Message] = {}
        # The parts that have an `$id` or an anchor. A key is "URI#" or "URI#anchor".
        self._locations_by_uri: dict[str, Location] = {"#": ROOT}
        self._has_references = False
        self.root = self._read(original, ROOT, base_uri="")

    def locate(self, reference: SchemaReference) -> Location | None:
        """Return where a reference points, or None if that is outside the document or does not exist."""
        address, _, fragment = reference.text.partition("#")
        uri = _absolute_uri(reference.base_uri, address)

        is_anchor = fragment != "" and not fragment.startswith("/")
        if is_anchor:
            return self._locations_by_uri.get(f"{uri}#{fragment}")

        starts = [self._locations_by_uri.get(f"{uri}#")]
        # Some generators give a part an `$id`, and still write the pointers inside it from the document's root.
        if not address:
            starts.append(ROOT)

        for start in starts:
            if start is None:
                continue
            location = start + _parse_pointer(fragment)
            if isinstance(_value_at(self._original, location), dict | bool):
                return location
        return None

    def schema_at(self, location: Location) -> Message:
        """Return the upgraded schema at a location. Its definitions are left out, as references reach them directly."""
        # A part has not been read yet if it lies where no schema is expected, such as under `components`.
        if location not in self._schemas:
            self._read(_value_at(self._original, location), location, base_uri="")
        return _without_definitions(self._schemas[location])

    def resolve_references(self, new_root: Message) -> Message:
        """Return a root that was made from this document's as plain JSON, with a pointer in each `$ref`."""
        if not self._has_references:
            return new_root
        return _PointerWriter(self, new_root).write()

    def _read(self, original: object, location: Location, base_uri: str) -> Message:
        """Upgrade a part of the original and everything inside it, and add them to the index."""
        if not isinstance(original, dict):
            # The schema `false` matches nothing. `true` matches everything, and so does a value that is no schema.
            self._schemas[location] = {"not": {}} if original is False else {}
            return self._schemas[location]

        base_uri = self._index_identifiers(original, location, base_uri)
        upgraded = upgrade_keywords(original)
        schema = {keyword: value for keyword, value in upgraded.items() if keyword not in _REMOVED_KEYWORDS}

        for keyword, value in schema.items():
            if keyword in _KEYWORDS_ACCEPTING_BOOLEANS and isinstance(value, bool):
                continue
            if keyword in SCHEMA_KEYWORDS:
                schema[keyword] = self._read(value, _keyword_location(original, location, keyword), base_uri)
            elif keyword in SCHEMA_MAP_KEYWORDS:
                schema[keyword] = self._read_map(value, _keyword_location(original, location, keyword), base_uri)
            elif keyword in SCHEMA_LIST_KEYWORDS:
                schema[keyword] = self._read_list(value, _keyword_location(original, location, keyword), base_uri)

        for keyword in _REFERENCE_KEYWORDS:
            if isinstance(original.get(keyword), str):
                schema.setdefault("$ref", SchemaReference(base_uri, original[keyword]))
                self._has_references = True

        self._schemas[location] = schema
        return schema

    def _read_map(self, originals: Message, location: Location, base_uri: str) -> Message:
        schemas = {}
        for name, original in originals.items():
            schemas[name] = self._read(original, (*location, name), base_uri)
        return schemas

    def _read_list(self, originals: list[object], location: Location, base_uri: str) -> list[Message]:
        schemas = []
        for index, original in enumerate(originals):
            schemas.append(self._read(original, (*location, str(index)), base_uri))
        return schemas

    def _index_identifiers(self, original: Message, location: Location, base_uri: str) -> str:
        """Record the URIs by which references can name a schema, and return the base URI for what is inside it."""
        anchors = [original.get("$anchor"), original.get("$dynamicAnchor")]

        identifier = original.get("$id", original.get("id"))
        if isinstance(identifier, str):
            address, _, fragment = identifier.partition("#")
            anchors.append(fragment)
            base_uri = _absolute_uri(base_uri, address)
            self._locations_by_uri.setdefault(f"{base_uri}#", location)

        for anchor in anchors:
            if isinstance(anchor, str):
                self._locations_by_uri.setdefault(f"{base_uri}#{anchor}", location)
        return base_uri


class _PointerWriter:
    """Turns each `SchemaReference` of a rewritten schema into a JSON pointer.

    If the rewriting has moved or changed a target, the pointer leads to a copy in `$defs` of the target as it was.
    """

    def __init__(self, document: SchemaDocument, new_root: Message) -> None:
        self._document = document
        self._new_root = new_root
        self._pointers: dict[Location, str] = {}
        # The targets that are still to be copied, by the name that each gets in `$defs`.
        self._pending_copies: dict[str, Location] = {}
        # Roughly how many characters of JSON have been written.
        self._size = 0

    def write(self) -> Message:
        written: Message = self._write_value(self._new_root)
        max_size = _MAX_GROWTH * self._size + _ALWAYS_ALLOWED_SIZE

        # A copy can have references of its own, which can call for more copies.
        while self._pending_copies:
            name, location = self._pending_copies.popitem()
            # Targets that lie inside each other are copied once for each, so past a bound a copy allows anything.
            copy = self._write_value(self._document.schema_at(location)) if self._size <= max_size else {}
            written.setdefault("$defs", {})[name] = copy
        return written

    def _write_value(self, value: object) -> Any:
        self._size += len(value) if isinstance(value, str) else _VALUE_SIZE
        if isinstance(value, list):
            return [self._write_value(item) for item in value]
        if not isinstance(value, dict):
            return value

        self._size += sum(map(len, value))
        written = {key: self._write_value(item) for key, item in value.items()}
        if isinstance(written.get("$ref"), SchemaReference):
            location = self._document.locate(written.pop("$ref"))
            if location is not None:
                written["$ref"] = self._pointer_to(location)
        return written

    def _pointer_to(self, location: Location) -> str:
        if location not in self._pointers:
            new_location = location if self._is_unchanged(location) else self._schedule_copy(location)
            self._pointers[location] = _format_pointer(new_location)
        return self._pointers[location]

    def _is_unchanged(self, location: Location) -> bool:
        """Return whether the new root has the same schema at a location as the document has."""
        expected = self._document.schema_at(location)
        # Every root is given these two keywords, so they do not count as a change.
        if location == ROOT:
            expected = {"properties": {}} | expected | {"type": "object"}

        actual = _value_at(self._new_root, location)
        return isinstance(actual, dict) and _without_definitions(actual) == expected

    def _schedule_copy(self, location: Location) -> Location:
        """Choose an unused name in `$defs` for the copy of a target, and return the copy's location."""
        name = f"part{len(self._pointers) + 1}"
        while name in get_object(self._new_root, "$defs"):
            name += "_"
        self._pending_copies[name] = location
        return ("$defs", name)


def follow_pointer(root: Message, pointer: str) -> Message:
    """Return the target of a `$ref`, in a schema whose references have been resolved."""
    target: Message = _value_at(root, _parse_pointer(pointer))
    return target


def _keyword_location(original: Message, location: Location, keyword: str) -> Location:
    """Return where the value of an upgraded keyword was in the original, since pointers use the keyword's old name."""
    if isinstance(original.get("items"), list):
        old_names = {"prefixItems": "items", "items": "additionalItems"}
        return (*location, old_names.get(keyword, keyword))
    if keyword == "dependentSchemas" and keyword not in original:
        return (*location, "dependencies")
    return (*location, keyword)


def _without_definitions(schema: Message) -> Message:
    return {keyword: value for keyword, value in schema.items() if keyword not in DEFINITIONS}


def _absolute_uri(base_uri: str, address: str) -> str:
    try:
        return urljoin(base_uri, address)[:_MAX_URI_CHARS]
    except ValueError:
        return address[:_MAX_URI_CHARS]


def _parse_pointer(pointer: str) -> Location:
    """Split a JSON pointer into its keys, and undo the escapes of both URIs and JSON pointers."""
    escaped_keys = pointer.split("/")[1:]
    return tuple(unquote(key).replace("~1", "/").replace("~0", "~") for key in escaped_keys)


def _format_pointer(location: Location) -> str:
    pointer = "#"
    for key in location:
        escaped = key.replace("~", "~0").replace("/", "~1")
        pointer += "/" + quote(escaped, safe="$")
    return pointer


def _value_at(value: Any, location: Location) -> Any:
    """Return the part of a JSON value at a location, or None if there is none."""
    for key in location:
        if isinstance(value, dict):
            value = value.get(key)
        elif isinstance(value, list) and _is_index(key, len(value)):
            value = value[int(key)]
        else:
            return None
    return value


def _is_index(key: str, length: int) -> bool:
    return key.isdecimal() and len(key) <= _MAX_INDEX_DIGITS and int(key) < length
