"""Makes a tool's JSON Schema one that the providers take. One bad schema would fail a request with every tool in it."""

import hashlib
import re
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

from boxd.relay.messages import Message, table

TYPES = ("string", "number", "integer", "boolean", "array", "object", "null")
COMBINATORS = ("allOf", "anyOf", "oneOf")
_ONE_SCHEMA = ("items", "additionalProperties", "not", "if", "then", "else", "contains", "propertyNames")
_SCHEMAS_BY_NAME = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")
_NUMBERS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_TEXTS = ("title", "description", "pattern", "format", "$comment", "$anchor", "contentEncoding", "contentMediaType")
_FLAGS = ("deprecated", "readOnly", "writeOnly", "uniqueItems")
_MAX_MERGED = 100
_MAX_KEY_CHARS = 64


@dataclass(frozen=True)
class Keys:
    """A rule for the names of a tool's arguments, as classes of characters."""

    first: str
    others: str


def portable(schema: object) -> Message:
    """Draft 2020-12, with an object that has `properties` at its root, no combinator there, and no remote $ref."""
    root = schema if isinstance(schema, dict) else {}
    merged = _merged(root, root, [_MAX_MERGED])
    flat = {key: value for key, value in merged.items() if key not in ("enum", "const", "not")}
    flat |= {"type": "object", "properties": table(merged, "properties")}
    return sound(flat, flat)


def target(root: Message, reference: object) -> Message | None:
    """What a $ref within the schema points at."""
    if not isinstance(reference, str) or not re.match("#(/|$)", reference):
        return None
    node: Any = root
    for step in (unquote(step).replace("~1", "/").replace("~0", "~") for step in reference.split("/")[1:]):
        steps = {str(at): each for at, each in enumerate(node)} if isinstance(node, list) else node
        node = steps.get(step) if isinstance(steps, dict) else None
    return node if isinstance(node, dict) else None


def substitutes(schema: Message, keys: Keys) -> dict[str, str]:
    """A name for each argument whose own breaks the rule."""
    taken, found = set(schema["properties"]), {}
    for name in schema["properties"]:
        if not re.fullmatch(f"[{keys.first}][{keys.others}]{{0,{_MAX_KEY_CHARS - 1}}}", name):
            new = re.sub(f"[^{keys.others}]", "_", name)
            new = new if re.match(f"[{keys.first}]", new) else f"_{new}"
            while new in taken or len(new) > _MAX_KEY_CHARS or not new.strip("_"):
                new = f"{new[: _MAX_KEY_CHARS - 9]}_{hashlib.sha256(f'{name}/{new}'.encode()).hexdigest()[:8]}"
            taken.add(new)
            found[name] = new
    return found


def renamed(schema: Message, keys: Keys) -> Message:
    if not (names := substitutes(schema, keys)):
        return schema
    properties = {}
    for name, inner in schema["properties"].items():
        known_as = {"description": f"{name}: {inner.get('description', '')}".removesuffix(": ")}
        properties[names.get(name, name)] = inner | known_as if name in names else inner
    required = {"required": [names.get(name, name) for name in schema["required"]]} if "required" in schema else {}
    flat = schema | {"properties": properties} | required
    return sound(flat, flat)


def _merged(node: Message, root: Message, budget: list[int]) -> Message:
    """The schema, with the properties of its combinators and its $ref as its own. The server still checks the rest."""
    flat = {key: value for key, value in node.items() if key not in (*COMBINATORS, "$ref")}
    properties, required = dict(table(node, "properties")), _required(node)
    for key in ("$ref", *COMBINATORS):
        given = [target(root, node.get(key))] if key == "$ref" else node.get(key)
        branches = []
        for branch in given if isinstance(given, list) else ():
            if isinstance(branch, dict) and budget[0] > 0:
                budget[0] -= 1
                branches.append(_merged(branch, root, budget))
        for name in dict.fromkeys(name for branch in branches for name in table(branch, "properties")):
            forms = [branch["properties"][name] for branch in branches if name in table(branch, "properties")]
            forms = [form for at, form in enumerate(forms) if form not in forms[:at]]
            properties.setdefault(
                name, forms[0] if len(forms) == 1 else {"allOf" if key == "allOf" else "anyOf": forms}
            )
        needs = [_required(branch) for branch in branches]
        everywhere = key in ("$ref", "allOf")
        required += [name for need in needs for name in need if everywhere or all(name in other for other in needs)]
    return flat | {"properties": properties} | ({"required": required} if required else {})


def _required(node: Message) -> list[str]:
    names = node.get("required")
    return [name for name in names if isinstance(name, str)] if isinstance(names, list) else []


def sound(node: object, root: Message) -> Message:
    """Older drafts' forms become this one's, and what is not valid in any is left out."""
    if not isinstance(node, dict):
        return {}
    out = {key: value for key, value in node.items() if key not in ("$schema", "$id", "id", "required")}
    if isinstance(out.get("items"), list):
        out |= {"prefixItems": out["items"], "items": out.pop("additionalItems", {})}
    for bound in ("minimum", "maximum"):
        if out.get(exclusive := f"exclusive{bound.title()}") is True and bound in out:
            out[exclusive] = out.pop(bound)
    if "type" in out:
        given = out["type"] if isinstance(out["type"], list) else [out["type"]]
        if not given or not all(kind in TYPES for kind in given):
            del out["type"]
        else:
            out["type"] = list(dict.fromkeys(given)) if len(given) > 1 else out["type"]
            out |= {"items": {}} if "array" in given and "items" not in out else {}
    out = {key: value for key, value in out.items() if _is_valid(key, value, root)}
    for key, value in out.items():
        if key in _ONE_SCHEMA and not (isinstance(value, bool) and key != "items"):
            out[key] = sound(value, root)
        elif key in _SCHEMAS_BY_NAME:
            out[key] = {name: sound(inner, root) for name, inner in value.items()}
        elif key in (*COMBINATORS, "prefixItems"):
            out[key] = [sound(inner, root) for inner in value]
    return out | ({"required": list(dict.fromkeys(_required(node)))} if _required(node) else {})


def _is_valid(key: str, value: object, root: Message) -> bool:
    if key in _NUMBERS:
        return isinstance(value, int | float) and not isinstance(value, bool) and (key != "multipleOf" or value > 0)
    if key in _FLAGS:
        return isinstance(value, bool)
    if key in _COUNTS:
        return type(value) is int and value >= 0
    if key in (*COMBINATORS, "prefixItems", "enum", "examples"):
        return isinstance(value, list) and bool(value)
    if key == "$ref":
        return target(root, value) is not None
    return isinstance(value, dict if key in _SCHEMAS_BY_NAME else str if key in _TEXTS else object)
