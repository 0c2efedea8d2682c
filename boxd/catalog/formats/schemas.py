"""Makes a tool's JSON Schema one that the providers take. One bad schema would fail a request with every tool in it."""

import hashlib
import re
from dataclasses import dataclass

from boxd.catalog.formats.references import Document
from boxd.catalog.formats.roots import flattened, with_branches
from boxd.protocol.messages import Message

_MAX_KEY_CHARS = 64


@dataclass(frozen=True)
class Keys:
    """A rule for the names of a tool's arguments, as classes of characters."""

    first: str
    others: str


def portable(schema: object, keys: Keys | None = None) -> Message:
    """Draft 2020-12, with an object that has `properties` at its root, no combinator there, and no remote $ref."""
    document = Document(schema if isinstance(schema, dict) else {})
    root = flattened(document)
    names = substitutes(root, keys) if keys else {}
    if names:
        root = _renamed(_with_own_names(root, names), names)
    return document.written(root)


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


def _with_own_names(root: Message, names: dict[str, str]) -> Message:
    """A tool's description may speak of an argument by its own name, so the argument's description starts with it."""
    properties = dict(root["properties"])
    for name in names:
        description = properties[name].get("description")
        properties[name] = properties[name] | {"description": f"{name}: {description}" if description else name}
    return root | {"properties": properties}


def _renamed(node: Message, names: dict[str, str]) -> Message:
    def new(name: str) -> str:
        return names.get(name, name)

    out = with_branches(node, lambda branch: _renamed(branch, names))
    for key in ("properties", "dependentSchemas"):
        if key in out:
            out[key] = {new(name): inner for name, inner in out[key].items()}
    if "required" in out:
        out["required"] = list(dict.fromkeys(map(new, out["required"])))
    if "dependentRequired" in out:
        out["dependentRequired"] = {
            new(name): list(dict.fromkeys(map(new, needs))) for name, needs in out["dependentRequired"].items()
        }
    return out
