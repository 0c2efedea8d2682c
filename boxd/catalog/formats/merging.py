"""Merges two JSON Schemas into one, for a provider that has no `allOf`."""

from boxd.protocol.messages import Message

_LOWER_BOUNDS = ("minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties")
_UPPER_BOUNDS = ("maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties")
_TYPES_OF_AN_UNTYPED_SCHEMA = ("string", "number", "boolean", "object")
_JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null", list: "array"}


def merge_schemas(base: Message, override: Message) -> Message:
    """Return one schema that demands what both do. Where that is impossible, as with two patterns, `override` wins.

    Only the top level is merged. Subschemas that both have are put under `allOf`, for the caller to merge later.
    """
    merged = base | override
    for keyword in base.keys() & override.keys():
        merged[keyword] = _merge_keyword(keyword, base, override)

    if "$ref" in base and "$ref" in override:
        merged["allOf"] = [*merged.get("allOf", ()), {"$ref": base["$ref"]}]
    return merged


def allowed_values(schema: Message) -> list[object]:
    """Return the values that a schema lists in `const` or `enum`."""
    if "const" in schema:
        return [schema["const"]]
    return list(schema.get("enum", ()))


def allowed_types(schema: Message) -> list[str]:
    """Return the types that a schema declares, or else those that its other keywords suggest."""
    declared = schema.get("type")
    if declared:
        return list(dict.fromkeys(declared)) if isinstance(declared, list) else [declared]

    values = allowed_values(schema)
    if values:
        return list(dict.fromkeys(_JSON_TYPES.get(type(value), "object") for value in values))
    if "properties" in schema:
        return ["object"]
    if "items" in schema:
        return ["array"]
    return list(_TYPES_OF_AN_UNTYPED_SCHEMA)


def _merge_keyword(keyword: str, base: Message, override: Message) -> object:
    """Return the merged value of a keyword that both schemas have."""
    first = base[keyword]
    second = override[keyword]

    if keyword in _LOWER_BOUNDS:
        return max(first, second)
    if keyword in _UPPER_BOUNDS:
        return min(first, second)
    if keyword == "enum":
        return _common_values(first, second) or second
    if keyword == "type":
        return _common_types(allowed_types(base), allowed_types(override)) or second
    if keyword == "required":
        return list(dict.fromkeys(first + second))
    if keyword == "allOf":
        return first + second
    if keyword == "items":
        return _all_of(first, second)
    if keyword == "properties":
        return first | {name: _all_of(first.get(name, {}), subschema) for name, subschema in second.items()}
    return second


def _all_of(first: Message, second: Message) -> Message:
    if first and second:
        return {"allOf": [second, first]}
    return first or second


def _common_values(first: list[object], second: list[object]) -> list[object]:
    # The values can be lists or objects, which a set cannot hold, so they are compared by their repr.
    in_first = {repr(value) for value in first}
    return [value for value in second if repr(value) in in_first]


def _common_types(first: list[str], second: list[str]) -> list[str]:
    common = [name for name in second if name in first]
    # Every integer is also a number.
    if ("integer" in first and "number" in second) or ("number" in first and "integer" in second):
        common.append("integer")
    return common
