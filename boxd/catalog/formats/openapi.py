"""Turns a portable JSON Schema into the part of OpenAPI that Gemini's `parameters` takes."""

import json

from boxd.catalog.formats.schemas import sound, target
from boxd.relay.messages import Message, table

# A $ref is written out in place, so one that leads back to itself, or many that multiply, must end somewhere.
_MAX_DEPTH, _MAX_GROWTH, _NODE_CHARS = 16, 16, 20
_KEPT = {
    "string": ("minLength", "maxLength", "pattern"),
    "number": ("minimum", "maximum"),
    "integer": ("minimum", "maximum"),
    "array": ("minItems", "maxItems"),
}
_SAID = ("exclusiveMinimum", "exclusiveMaximum", "multipleOf", "format", "default")
_ANYTHING = ("string", "number", "boolean", "object")
_TYPE_OF = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null", list: "array"}


def as_openapi(schema: Message) -> Message:
    """What it cannot express is said in the description."""
    return _Writer(schema).convert(schema, 0, ("#",))


class _Writer:
    def __init__(self, root: Message) -> None:
        self._root = root
        self._room = _MAX_GROWTH * len(json.dumps(root))
        self._targets: dict[str, Message] = {}

    def convert(self, node: Message, depth: int, within: tuple[str, ...]) -> Message:
        self._room -= _NODE_CHARS
        if depth > _MAX_DEPTH or self._room < 0:
            return {"type": "OBJECT"}
        node, within = self._flat(node, within)
        branches = node.get("anyOf") or node.get("oneOf")
        if not branches:
            kinds = _types(node)
            if len(kinds) == 1 and kinds != ["null"]:
                return self._typed(node, kinds[0], depth, within)
            branches = [{"type": kind} for kind in kinds]
        common = {key: value for key, value in node.items() if key not in ("anyOf", "oneOf")}
        is_nullable = any(branch.get("type") == "null" for branch in branches)
        real = [branch for branch in branches if branch.get("type") != "null"] or [{"type": "string"}]
        # Beside anyOf there may be nothing else, so each branch gets what they have in common.
        made = [self.convert(_joined(common, branch), depth + 1, within) for branch in real]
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
                if reference not in self._targets:  # It may lie where no schema is expected.
                    self._targets[reference] = sound(target(self._root, reference), self._root)
                parts, within = [*parts, self._targets[reference]], (*within, reference)
            for part in parts:
                node = _joined(part, node)
        return node, within

    def _typed(self, node: Message, kind: str, depth: int, within: tuple[str, ...]) -> Message:
        out: Message = {"type": kind.upper()} | {key: node[key] for key in _KEPT.get(kind, ()) if key in node}
        said = {key: node[key] for key in _SAID if node.get(key) is not None}
        if values := [value for value in _values(node) if value is not None]:
            is_plain = kind == "string" and all(isinstance(value, str) and value for value in values)
            (out if is_plain else said)["enum"] = values
        if kind == "array":
            tuple_items = {"anyOf": node["prefixItems"]} if "prefixItems" in node else {}
            out["items"] = self.convert(table(node, "items") or tuple_items, depth + 1, within)
        if kind == "object" and (properties := table(node, "properties")):
            out["properties"] = {name: self.convert(inner, depth + 1, within) for name, inner in properties.items()}
            if required := [name for name in node.get("required", ()) if name in properties]:
                out["required"] = required
        notes = ", ".join(f"{key}: {json.dumps(value, ensure_ascii=False)}" for key, value in said.items())
        description = " ".join(filter(None, (node.get("description"), notes and f"({notes})")))
        self._room -= len(description) + len(
            json.dumps([out.get("enum"), out.get("pattern"), list(table(node, "properties"))])
        )
        return out | ({"description": description} if description else {})


def _values(node: Message) -> list[object]:
    return [node["const"]] if "const" in node else list(node.get("enum", ()))


def _types(node: Message) -> list[str]:
    if given := node.get("type"):
        return list(dict.fromkeys(given)) if isinstance(given, list) else [given]
    if values := _values(node):
        return list(dict.fromkeys(_TYPE_OF.get(type(value), "object") for value in values))
    return ["object"] if "properties" in node else ["array"] if "items" in node else list(_ANYTHING)


def _joined(under: Message, over: Message) -> Message:
    both = under | over
    if "properties" in under and "properties" in over:
        both["properties"] = under["properties"] | over["properties"]
    if "required" in under and "required" in over:
        both["required"] = list(dict.fromkeys(under["required"] + over["required"]))
    if "$ref" in under and "$ref" in over:
        both["allOf"] = [*both.get("allOf", ()), {"$ref": under["$ref"]}]
    return both
