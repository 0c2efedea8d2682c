"""Turns a portable JSON Schema into the part of OpenAPI that Gemini's `parameters` takes."""

import json
import math

from boxd.catalog.formats.references import target
from boxd.protocol.messages import Message, get_object

# A $ref is written out in place, so one that leads back to itself, or many that multiply, must end somewhere.
_MAX_DEPTH, _MAX_GROWTH, _NODE_CHARS = 16, 16, 20
_KEPT = {
    "string": ("minLength", "maxLength", "pattern"),
    "number": ("minimum", "maximum"),
    "integer": ("minimum", "maximum"),
    "array": ("minItems", "maxItems"),
    "object": ("minProperties", "maxProperties"),
}
# Gemini refuses any other `format`.
_FORMATS = {"string": ("date-time",), "number": ("float", "double"), "integer": ("int32", "int64")}
# These keywords have no place in its schema, and go into the description.
_SAID = (
    *("exclusiveMinimum", "exclusiveMaximum", "multipleOf", "format", "default", "contentEncoding", "contentMediaType"),
    *("uniqueItems", "prefixItems", "contains", "minContains", "maxContains"),
    *("propertyNames", "patternProperties", "dependentRequired", "dependentSchemas", "not", "if", "then", "else"),
)
_LOWER_BOUNDS = ("minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties")
_UPPER_BOUNDS = ("maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties")
_NOTHING: Message = {"not": {}}
_ANYTHING = ("string", "number", "boolean", "object")
_TYPE_OF = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null", list: "array"}


def as_openapi(schema: Message) -> Message:
    """What it cannot express is said in the description."""
    return _Writer(schema).convert(schema, 0, ("#",))


class _Writer:
    def __init__(self, root: Message) -> None:
        self._root = root
        self._room = _MAX_GROWTH * len(json.dumps(root))

    def convert(self, node: Message, depth: int, within: tuple[str, ...]) -> Message:
        self._room -= _NODE_CHARS
        if depth > _MAX_DEPTH or self._room < 0:
            return {"type": "OBJECT"}
        node, within = self._flat(node, within)
        combinator = "anyOf" if "anyOf" in node else "oneOf"
        branches = [branch for branch in node.get(combinator, ()) if branch != _NOTHING]
        if not branches:
            kinds = _types(node)
            if len(kinds) == 1 and kinds != ["null"]:
                return self._typed(node, kinds[0], depth, within)
            branches = [{"type": kind} for kind in kinds]
        common = {key: value for key, value in node.items() if key != combinator}
        is_nullable = any(branch.get("type") == "null" for branch in branches)
        real = [branch for branch in branches if branch.get("type") != "null"] or [{"type": "string"}]
        # Beside anyOf there may be nothing else, so each branch gets what they have in common.
        made = [self.convert(self._join(common, branch), depth + 1, within) for branch in real]
        made = [each | {"nullable": True} if is_nullable else each for one in made for each in one.get("anyOf", [one])]
        return made[0] if len(made) == 1 else {"anyOf": made}

    def _flat(self, node: Message, within: tuple[str, ...]) -> tuple[Message, tuple[str, ...]]:
        """With its $ref and its allOf taken in."""
        while "$ref" in node or "allOf" in node:
            self._room -= _NODE_CHARS
            parts, reference = list(node.get("allOf", ())), node.get("$ref")
            node = {key: value for key, value in node.items() if key not in ("$ref", "allOf")}
            if self._room < 0 or reference in within:
                return {"type": "object"} | node, within
            if reference:
                parts.append(target(self._root, reference))
                within = (*within, reference)
            for part in parts:
                node = self._join(part, node)
        return node, within

    def _join(self, under: Message, over: Message) -> Message:
        """Joining copies both, so it uses up room too. Otherwise thousands of parts would take quadratic time."""
        if self._room < 0:
            return over
        for node in (under, over):
            self._room -= len(node) + sum(len(value) for value in node.values() if isinstance(value, dict | list))
        return _joined(under, over)

    def _typed(self, node: Message, kind: str, depth: int, within: tuple[str, ...]) -> Message:
        node = _with_inclusive_bounds(node, kind)
        out: Message = {"type": kind.upper()} | {key: node[key] for key in _KEPT.get(kind, ()) if key in node}
        said = {key: node[key] for key in _SAID if node.get(key) is not None}
        if said.get("format") in _FORMATS.get(kind, ()):
            out["format"] = said.pop("format")
        values = [value for value in _values(node) if value is not None]
        if values and kind == "string" and all(isinstance(value, str) and value for value in values):
            out["enum"] = values
        elif values:
            said["enum"] = values
        if kind == "array":
            out["items"] = self.convert(_any_item(node), depth + 1, within)
        if kind == "object":
            out |= self._properties(node, depth, within)
            if get_object(node, "additionalProperties"):
                said["additionalProperties"] = self.convert(node["additionalProperties"], depth + 1, within)
            unlisted = [name for name in node.get("required", ()) if name not in get_object(out, "properties")]
            if unlisted:
                said["required"] = unlisted
        notes = ", ".join(f"{key}: {json.dumps(value, ensure_ascii=False)}" for key, value in said.items())
        description = " ".join(filter(None, (node.get("description"), notes and f"({notes})")))
        self._room -= len(description) + len(
            json.dumps([out.get("enum"), out.get("pattern"), list(get_object(node, "properties"))])
        )
        return out | ({"description": description} if description else {})

    def _properties(self, node: Message, depth: int, within: tuple[str, ...]) -> Message:
        properties = {name: self.convert(inner, depth + 1, within) for name, inner in allowed_properties(node).items()}
        required = [name for name in node.get("required", ()) if name in properties]
        return {key: value for key, value in {"properties": properties, "required": required}.items() if value}


def allowed_properties(node: Message) -> Message:
    """Without those that the schema names only to forbid them."""
    return {name: inner for name, inner in get_object(node, "properties").items() if inner.get("not") != {}}


def _any_item(node: Message) -> Message:
    """One schema that fits every item of an array, whatever its position."""
    prefix = node.get("prefixItems", [])
    others = get_object(node, "items")
    if not prefix:
        return others
    has_others = bool(others) and node.get("maxItems", math.inf) > len(prefix)
    return {"anyOf": [*prefix, others] if has_others else prefix}


def _with_inclusive_bounds(node: Message, kind: str) -> Message:
    """For an integer they say the same. A number keeps its exclusive bounds too, for the description."""
    out = dict(node)
    bounds = {}
    if "exclusiveMinimum" in out:
        bounds["minimum"] = (
            math.floor(out.pop("exclusiveMinimum")) + 1 if kind == "integer" else out["exclusiveMinimum"]
        )
    if "exclusiveMaximum" in out:
        bounds["maximum"] = math.ceil(out.pop("exclusiveMaximum")) - 1 if kind == "integer" else out["exclusiveMaximum"]
    return _joined(bounds, out)


def _values(node: Message) -> list[object]:
    return [node["const"]] if "const" in node else list(node.get("enum", ()))


def _types(node: Message) -> list[str]:
    if given := node.get("type"):
        return list(dict.fromkeys(given)) if isinstance(given, list) else [given]
    if values := _values(node):
        return list(dict.fromkeys(_TYPE_OF.get(type(value), "object") for value in values))
    return ["object"] if "properties" in node else ["array"] if "items" in node else list(_ANYTHING)


def _joined(under: Message, over: Message) -> Message:
    """One schema that demands what both do. Where it cannot, as with two patterns, it follows `over`."""
    both = under | over
    for key in under.keys() & over.keys():
        first = under[key]
        second = over[key]
        if key in _LOWER_BOUNDS:
            both[key] = max(first, second)
        elif key in _UPPER_BOUNDS:
            both[key] = min(first, second)
        elif key == "enum":
            allowed = set(map(repr, first))
            both[key] = [value for value in second if repr(value) in allowed] or second
        elif key == "type":
            both[key] = _common_types(_types(under), _types(over)) or second
        elif key == "required":
            both[key] = list(dict.fromkeys(first + second))
        elif key == "allOf":
            both[key] = first + second
        elif key == "items":
            both[key] = _all_of(first, second)
        elif key == "properties":
            both[key] = first | {name: _all_of(first.get(name, {}), inner) for name, inner in second.items()}
    if "$ref" in under and "$ref" in over:
        both["allOf"] = [*both.get("allOf", ()), {"$ref": under["$ref"]}]
    return both


def _all_of(first: Message, second: Message) -> Message:
    return {"allOf": [second, first]} if first and second else first or second


def _common_types(first: list[str], second: list[str]) -> list[str]:
    common = [kind for kind in second if kind in first]
    if ("integer" in first and "number" in second) or ("number" in first and "integer" in second):
        common.append("integer")
    return common
