"""Rewrites the keywords of one schema from any draft of JSON Schema to 2020-12, and drops those that are not valid."""

from boxd.protocol.messages import Message, get_object

TYPES = ("string", "number", "integer", "boolean", "array", "object", "null")
COMBINATORS = ("allOf", "anyOf", "oneOf")
DEFINITIONS = ("$defs", "definitions")

# The keywords that hold other schemas.
ONE_SCHEMA = (
    *("items", "contains", "unevaluatedItems", "additionalProperties", "unevaluatedProperties", "propertyNames"),
    *("not", "if", "then", "else", "contentSchema"),
)
SCHEMA_LISTS = (*COMBINATORS, "prefixItems")
SCHEMAS_BY_NAME = ("properties", "patternProperties", "dependentSchemas", *DEFINITIONS)

_NUMBERS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_COUNTS = (
    *("minLength", "maxLength", "minItems", "maxItems"),
    *("minProperties", "maxProperties", "minContains", "maxContains"),
)
_TEXTS = ("title", "description", "pattern", "format", "$comment", "contentEncoding", "contentMediaType")
_FLAGS = ("deprecated", "readOnly", "writeOnly", "uniqueItems")


def modernised(node: Message) -> Message:
    """The schemas inside it are left as they are."""
    out = dict(node)
    _modernise_type(out)
    _modernise_items(out)
    _modernise_required(out)
    _modernise_dependencies(out)
    for bound in ("minimum", "maximum"):
        exclusive = f"exclusive{bound.title()}"
        if out.get(exclusive) is True and bound in out:
            out[exclusive] = out.pop(bound)
    return {key: value for key, value in out.items() if _is_valid(key, value)}


def _modernise_type(node: Message) -> None:
    given = node.get("type")
    kinds = [str(kind).lower() for kind in (given if isinstance(given, list) else [given])]
    if not kinds or not all(kind in TYPES for kind in kinds):
        node.pop("type", None)
        return
    node["type"] = list(dict.fromkeys(kinds)) if isinstance(given, list) else kinds[0]
    if "array" in kinds:  # OpenAI refuses an array without `items`.
        node.setdefault("items", {})


def _modernise_items(node: Message) -> None:
    if isinstance(node.get("items"), list):
        node["prefixItems"] = node["items"]
        node["items"] = node.pop("additionalItems", {})
    if node.get("items") is False:
        prefix = node.get("prefixItems")
        length = len(prefix) if isinstance(prefix, list) else 0
        most = node["maxItems"] if _is_valid("maxItems", node.get("maxItems")) else length
        node["maxItems"] = min(most, length)
        node["items"] = {}


def _modernise_required(node: Message) -> None:
    names = _names(node.get("required"))
    for name, inner in get_object(node, "properties").items():
        if isinstance(inner, dict) and inner.get("required") is True:  # This is how draft 3 says it.
            names.append(name)
    node["required"] = _names(names)


def _modernise_dependencies(node: Message) -> None:
    old = get_object(node, "dependencies")
    required = old | get_object(node, "dependentRequired")
    required = {name: _names(needs) for name, needs in required.items() if isinstance(needs, list)}
    schemas = {name: needs for name, needs in old.items() if isinstance(needs, dict | bool)}
    node.pop("dependencies", None)
    node.pop("dependentRequired", None)
    if required:
        node["dependentRequired"] = required
    if schemas:
        node["dependentSchemas"] = schemas | get_object(node, "dependentSchemas")


def _names(given: object) -> list[str]:
    if not isinstance(given, list):
        return []
    return list(dict.fromkeys(name for name in given if isinstance(name, str)))


def _is_valid(key: str, value: object) -> bool:
    if key in _NUMBERS or key in _COUNTS:
        if isinstance(value, bool) or not isinstance(value, int | float):
            return False
        if key in _COUNTS:
            return value >= 0 and value == int(value)
        return key != "multipleOf" or value > 0
    if key in _FLAGS:
        return isinstance(value, bool)
    if key in _TEXTS:
        return isinstance(value, str)
    if key in SCHEMAS_BY_NAME:
        return isinstance(value, dict)
    if key in (*SCHEMA_LISTS, "enum", "examples", "required"):
        return isinstance(value, list) and bool(value)
    return True
