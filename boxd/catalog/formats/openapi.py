"""Converts a portable JSON Schema into the subset of OpenAPI that Gemini accepts in `parameters`."""

import json
import math

from boxd.catalog.formats.merging import allowed_types, allowed_values, merge_schemas
from boxd.catalog.formats.references import follow_pointer
from boxd.protocol.messages import Message, get_object

# Each `$ref` is replaced by a copy of its target, and references can form chains or multiply at each level. So the
# conversion stops at this depth, or once its output is this many times as large as its input.
_MAX_DEPTH = 16
_MAX_GROWTH = 16
# This is about how many characters a schema with no constraints adds to the output.
_CHARS_PER_SCHEMA = 20

_SUPPORTED_KEYWORDS = {
    "string": ("minLength", "maxLength", "pattern"),
    "number": ("minimum", "maximum"),
    "integer": ("minimum", "maximum"),
    "array": ("minItems", "maxItems"),
    "object": ("minProperties", "maxProperties"),
}
# Gemini refuses any other `format`.
_SUPPORTED_FORMATS = {"string": ("date-time",), "number": ("float", "double"), "integer": ("int32", "int64")}
# Gemini's schemas cannot have these keywords, so they are written into the description.
_DESCRIBED_KEYWORDS = (
    "exclusiveMinimum",
    "exclusiveMaximum",
    "multipleOf",
    "format",
    "default",
    "contentEncoding",
    "contentMediaType",
    "uniqueItems",
    "prefixItems",
    "contains",
    "minContains",
    "maxContains",
    "propertyNames",
    "patternProperties",
    "dependentRequired",
    "dependentSchemas",
    "not",
    "if",
    "then",
    "else",
)
_MATCHES_NOTHING: Message = {"not": {}}

# The pointers of the references that were followed on the way to a schema. Meeting one of them again is a cycle.
_Ancestors = tuple[str, ...]


def to_openapi(schema: Message) -> Message:
    """Convert the result of `portable_schema`. A constraint that Gemini cannot express goes into a description."""
    return _OpenApiConverter(schema).convert(schema, depth=0, ancestors=("#",))


def allowed_properties(schema: Message) -> Message:
    """Return a schema's `properties`, without those that it names only to forbid them."""
    properties = get_object(schema, "properties")
    return {name: subschema for name, subschema in properties.items() if subschema.get("not") != {}}


class _OpenApiConverter:
    """Converts the parts of one schema, and keeps count of the output so that its size stays bounded."""

    def __init__(self, root: Message) -> None:
        self._root = root
        self._chars_left = _MAX_GROWTH * len(json.dumps(root))

    def convert(self, schema: Message, depth: int, ancestors: _Ancestors) -> Message:
        """Convert a part of the root schema. Past the limits on depth and size, it becomes an unconstrained object."""
        self._chars_left -= _CHARS_PER_SCHEMA
        if depth > _MAX_DEPTH or self._chars_left < 0:
            return {"type": "OBJECT"}

        schema, ancestors = self._merge_references_and_all_of(schema, ancestors)
        combinator = "anyOf" if "anyOf" in schema else "oneOf"
        branches = [branch for branch in schema.get(combinator, ()) if branch != _MATCHES_NOTHING]

        if not branches:
            types = allowed_types(schema)
            if len(types) == 1 and types != ["null"]:
                return self._convert_single_type(schema, types[0], depth, ancestors)
            branches = [{"type": type_name} for type_name in types]

        common = {keyword: value for keyword, value in schema.items() if keyword != combinator}
        return self._convert_alternatives(common, branches, depth, ancestors)

    def _merge_references_and_all_of(self, schema: Message, ancestors: _Ancestors) -> tuple[Message, _Ancestors]:
        """Merge a schema with its `$ref` and `allOf`. Return it, and `ancestors` with the references that it had."""
        while "$ref" in schema or "allOf" in schema:
            self._chars_left -= _CHARS_PER_SCHEMA
            schema = dict(schema)
            parts = list(schema.pop("allOf", ()))
            pointer = schema.pop("$ref", None)
            if self._chars_left < 0 or pointer in ancestors:
                return {"type": "object"} | schema, ancestors

            if pointer:
                parts.append(follow_pointer(self._root, pointer))
                ancestors = (*ancestors, pointer)
            for part in parts:
                schema = self._merge(part, schema)
        return schema, ancestors

    def _merge(self, base: Message, override: Message) -> Message:
        if self._chars_left < 0:
            return override
        # Merging copies both schemas, so it counts as output. Otherwise thousands of parts would take quadratic time.
        self._chars_left -= _shallow_size(base) + _shallow_size(override)
        return merge_schemas(base, override)

    def _convert_alternatives(
        self, common: Message, branches: list[Message], depth: int, ancestors: _Ancestors
    ) -> Message:
        """Convert a schema that a value matches if it matches `common` and any of the branches."""
        # OpenAPI has no type for null. It marks the other types as `nullable`.
        non_null = [branch for branch in branches if branch.get("type") != "null"]
        is_nullable = len(non_null) < len(branches)
        if not non_null:
            non_null = [{"type": "string"}]

        alternatives = []
        for branch in non_null:
            # Gemini allows no keyword beside `anyOf`, so each branch gets the common ones.
            converted = self.convert(self._merge(common, branch), depth + 1, ancestors)
            alternatives += converted.get("anyOf", [converted])

        if is_nullable:
            alternatives = [alternative | {"nullable": True} for alternative in alternatives]
        return alternatives[0] if len(alternatives) == 1 else {"anyOf": alternatives}

    def _convert_single_type(self, schema: Message, type_name: str, depth: int, ancestors: _Ancestors) -> Message:
        schema = _with_inclusive_bounds(schema, type_name)

        converted: Message = {"type": type_name.upper()}
        for keyword in _SUPPORTED_KEYWORDS.get(type_name, ()):
            if keyword in schema:
                converted[keyword] = schema[keyword]

        unsupported = {keyword: schema[keyword] for keyword in _DESCRIBED_KEYWORDS if schema.get(keyword) is not None}
        if unsupported.get("format") in _SUPPORTED_FORMATS.get(type_name, ()):
            converted["format"] = unsupported.pop("format")

        values = [value for value in allowed_values(schema) if value is not None]
        if values and _is_supported_enum(type_name, values):
            converted["enum"] = values
        elif values:
            unsupported["enum"] = values

        if type_name == "array":
            converted["items"] = self.convert(_schema_for_any_item(schema), depth + 1, ancestors)
        elif type_name == "object":
            converted |= self._convert_properties(schema, depth, ancestors)
            unsupported |= self._unsupported_object_keywords(schema, depth, ancestors)

        description = _describe(schema.get("description"), unsupported)
        if description:
            converted["description"] = description

        other_long_values = [converted.get("enum"), converted.get("pattern"), list(get_object(schema, "properties"))]
        self._chars_left -= len(description) + len(json.dumps(other_long_values))
        return converted

    def _convert_properties(self, schema: Message, depth: int, ancestors: _Ancestors) -> Message:
        """Return the keywords `properties` and `required` for an object, each only if it is not empty."""
        properties = {}
        for name, subschema in allowed_properties(schema).items():
            properties[name] = self.convert(subschema, depth + 1, ancestors)
        required = [name for name in schema.get("required", ()) if name in properties]

        keywords: Message = {}
        if properties:
            keywords["properties"] = properties
        if required:
            keywords["required"] = required
        return keywords

    def _unsupported_object_keywords(self, schema: Message, depth: int, ancestors: _Ancestors) -> Message:
        """Return what a schema says about properties that it does not list, which Gemini cannot express."""
        keywords: Message = {}
        if get_object(schema, "additionalProperties"):
            keywords["additionalProperties"] = self.convert(schema["additionalProperties"], depth + 1, ancestors)

        listed = allowed_properties(schema)
        unlisted = [name for name in schema.get("required", ()) if name not in listed]
        if unlisted:
            keywords["required"] = unlisted
        return keywords


def _shallow_size(schema: Message) -> int:
    """Count a schema's keywords, and the items of their values."""
    return len(schema) + sum(len(value) for value in schema.values() if isinstance(value, dict | list))


def _is_supported_enum(type_name: str, values: list[object]) -> bool:
    """Return whether Gemini accepts these values as an `enum`, which can hold only strings that are not empty."""
    return type_name == "string" and all(isinstance(value, str) and value for value in values)


def _describe(description: str | None, unsupported: Message) -> str:
    """Append the unsupported keywords to a description, as in `The page. (multipleOf: 2)`."""
    if not unsupported:
        return description or ""

    notes = ", ".join(f"{keyword}: {json.dumps(value, ensure_ascii=False)}" for keyword, value in unsupported.items())
    return f"{description} ({notes})" if description else f"({notes})"


def _schema_for_any_item(schema: Message) -> Message:
    """Return one schema that every item of an array matches, whatever its position."""
    prefix_items = schema.get("prefixItems", [])
    other_items = get_object(schema, "items")
    if not prefix_items:
        return other_items
    if other_items and schema.get("maxItems", math.inf) > len(prefix_items):
        return {"anyOf": [*prefix_items, other_items]}
    return {"anyOf": prefix_items}


def _with_inclusive_bounds(schema: Message, type_name: str) -> Message:
    """Turn exclusive bounds into inclusive ones, which are all that Gemini has.

    For an integer the new bounds are exact. Any other type also keeps its exclusive bounds, for the description.
    """
    schema = dict(schema)
    bounds = {}
    if type_name == "integer":
        if "exclusiveMinimum" in schema:
            bounds["minimum"] = math.floor(schema.pop("exclusiveMinimum")) + 1
        if "exclusiveMaximum" in schema:
            bounds["maximum"] = math.ceil(schema.pop("exclusiveMaximum")) - 1
    else:
        if "exclusiveMinimum" in schema:
            bounds["minimum"] = schema["exclusiveMinimum"]
        if "exclusiveMaximum" in schema:
            bounds["maximum"] = schema["exclusiveMaximum"]
    return merge_schemas(bounds, schema)
