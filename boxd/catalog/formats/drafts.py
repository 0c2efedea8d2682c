"""Rewrites the keywords of a schema from any draft of JSON Schema to draft 2020-12."""

from boxd.protocol.messages import Message, get_object

COMBINATORS = ("allOf", "anyOf", "oneOf")
DEFINITIONS = ("$defs", "definitions")

# The value of these keywords is a schema.
SCHEMA_KEYWORDS = (
    "items",
    "contains",
    "unevaluatedItems",
    "additionalProperties",
    "unevaluatedProperties",
    "propertyNames",
    "not",
    "if",
    "then",
    "else",
    "contentSchema",
)
# The value of these is a list of schemas.
SCHEMA_LIST_KEYWORDS = (*COMBINATORS, "prefixItems")
# The value of these is an object that maps names to schemas.
SCHEMA_MAP_KEYWORDS = ("properties", "patternProperties", "dependentSchemas", *DEFINITIONS)

_TYPES = ("string", "number", "integer", "boolean", "array", "object", "null")
_BOUND_KEYWORDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_COUNT_KEYWORDS = (
    "minLength",
    "maxLength",
    "minItems",
    "maxItems",
    "minProperties",
    "maxProperties",
    "minContains",
    "maxContains",
)
_TEXT_KEYWORDS = ("title", "description", "pattern", "format", "$comment", "contentEncoding", "contentMediaType")
_BOOLEAN_KEYWORDS = ("deprecated", "readOnly", "writeOnly", "uniqueItems")
_LIST_KEYWORDS = (*SCHEMA_LIST_KEYWORDS, "enum", "examples", "required")


def upgrade_keywords(schema: Message) -> Message:
    """Return a copy of a schema in draft 2020-12, without the keywords whose values are invalid.

    The schemas inside it are left as they are.
    """
    upgraded = dict(schema)
    _upgrade_type(upgraded)
    _upgrade_items(upgraded)
    _upgrade_required(upgraded)
    _upgrade_dependencies(upgraded)
    _upgrade_exclusive_bounds(upgraded)
    return {keyword: value for keyword, value in upgraded.items() if _is_valid(keyword, value)}


def _upgrade_type(schema: Message) -> None:
    """Write `type` in lower case and without repeats, or remove it if it names an unknown type."""
    declared = schema.get("type")
    names = declared if isinstance(declared, list) else [declared]
    types = [str(name).lower() for name in names]
    if not types or not all(name in _TYPES for name in types):
        schema.pop("type", None)
        return

    schema["type"] = list(dict.fromkeys(types)) if isinstance(declared, list) else types[0]
    # OpenAI refuses an array without `items`.
    if "array" in types:
        schema.setdefault("items", {})


def _upgrade_items(schema: Message) -> None:
    """Rewrite a list in `items` as `prefixItems`, and `items: false` as `maxItems`."""
    if isinstance(schema.get("items"), list):
        schema["prefixItems"] = schema["items"]
        schema["items"] = schema.pop("additionalItems", {})

    if schema.get("items") is False:
        prefix = schema.get("prefixItems")
        max_items = len(prefix) if isinstance(prefix, list) else 0
        if _is_valid("maxItems", schema.get("maxItems")):
            max_items = min(schema["maxItems"], max_items)
        schema["maxItems"] = max_items
        schema["items"] = {}


def _upgrade_required(schema: Message) -> None:
    """Add to `required` each property that has `required: true`, which is how draft 3 marks it."""
    names = _unique_names(schema.get("required"))
    for name, subschema in get_object(schema, "properties").items():
        if isinstance(subschema, dict) and subschema.get("required") is True:
            names.append(name)
    schema["required"] = _unique_names(names)


def _upgrade_dependencies(schema: Message) -> None:
    """Split `dependencies` into `dependentRequired`, for lists of names, and `dependentSchemas`."""
    dependencies = get_object(schema, "dependencies")
    candidates = dependencies | get_object(schema, "dependentRequired")
    required = {name: _unique_names(value) for name, value in candidates.items() if isinstance(value, list)}
    subschemas = {name: value for name, value in dependencies.items() if isinstance(value, dict | bool)}

    schema.pop("dependencies", None)
    schema.pop("dependentRequired", None)
    if required:
        schema["dependentRequired"] = required
    if subschemas:
        schema["dependentSchemas"] = subschemas | get_object(schema, "dependentSchemas")


def _upgrade_exclusive_bounds(schema: Message) -> None:
    """Rewrite draft 4's `minimum: 1, exclusiveMinimum: true` as `exclusiveMinimum: 1`, and likewise a maximum."""
    if schema.get("exclusiveMinimum") is True and "minimum" in schema:
        schema["exclusiveMinimum"] = schema.pop("minimum")
    if schema.get("exclusiveMaximum") is True and "maximum" in schema:
        schema["exclusiveMaximum"] = schema.pop("maximum")


def _unique_names(value: object) -> list[str]:
    """Return the strings of a list, in order and without repeats. Any other value has none."""
    if not isinstance(value, list):
        return []
    return list(dict.fromkeys(name for name in value if isinstance(name, str)))


def _is_valid(keyword: str, value: object) -> bool:
    """Return whether a value is one that the keyword can have. An unknown keyword can have any."""
    if keyword in _BOUND_KEYWORDS or keyword in _COUNT_KEYWORDS or keyword == "multipleOf":
        return _is_valid_number(keyword, value)
    if keyword in _BOOLEAN_KEYWORDS:
        return isinstance(value, bool)
    if keyword in _TEXT_KEYWORDS:
        return isinstance(value, str)
    if keyword in SCHEMA_MAP_KEYWORDS:
        return isinstance(value, dict)
    if keyword in _LIST_KEYWORDS:
        return isinstance(value, list) and len(value) > 0
    return True


def _is_valid_number(keyword: str, value: object) -> bool:
    if isinstance(value, bool) or not isinstance(value, int | float):
        return False
    if keyword in _COUNT_KEYWORDS:
        return value >= 0 and value == int(value)
    if keyword == "multipleOf":
        return value > 0
    return True
