"""The forms in which `boxd export` writes a saved server without its keys, and how `boxd import` finds them again.

The daemon gives an outline, which has HIDDEN in the place of each key. An export has a variable there, whose name no
other key of any server has. LangBot has no variables, so its record has nothing there.
"""

import hashlib
import itertools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from boxd.model.keys import HIDDEN, shown_args, shown_url
from boxd.model.raw import SECRET_NAME, secret_references, unescape
from boxd.model.server import ServerSpec

# Such a variable can say which package is installed, or what else is loaded with it.
_CHOOSES_CODE = re.compile(r"(?i)(uv|pip|p?npm|yarn|bun|node|ld)_|python|path$")
_TABLES = ("env", "headers")
_SECRET = re.compile(rf"((?<!\$)\$\{{secret:{SECRET_NAME}\}})")
# Text that stands beside a reference and is surely no key.
_HARMLESS = re.compile(r"(?i)(?:bearer|basic|token) |\W{0,3}")
# Names of these forms can be told apart once they are in capitals, with `_` for `-`.
_PLAIN_SERVER = re.compile(r"[a-z][a-z0-9]*(-[a-z0-9]+)*")
_PLAIN_KEY = {"env": re.compile(r"[A-Z0-9]+(_[A-Z0-9]+)*"), "headers": re.compile(r"[A-Za-z0-9]+(-[A-Za-z0-9]+)*")}


@dataclass(frozen=True)
class Saved:
    """A saved server, as the daemon tells of it."""

    outline: dict[str, Any]
    # Its values in this form keep the stored ones when they are written back.
    shown: dict[str, Any]


def outline(name: str, spec: ServerSpec) -> dict[str, Any]:
    """The spec with no key in it. Unlike `spec.shown()`, it has every ${secret:NAME}."""
    found = spec.stored()
    for table in _TABLES:
        if table in found:
            found[table] = {key: _only_references(value) for key, value in found[table].items()}
    found["args"] = list(map(_with_its_references, spec.args, shown_args(spec.args)))
    if spec.command:
        (found["command"],) = shown_args([spec.command])
    if spec.url:
        found["url"] = _with_its_references(spec.url, shown_url(spec.url))
    return {"name": name, **found}


def _only_references(value: str) -> str:
    if not secret_references(value):
        return HIDDEN
    pieces = _SECRET.split(value)
    return "".join(piece if _SECRET.fullmatch(piece) or _HARMLESS.fullmatch(piece) else HIDDEN for piece in pieces)


def _with_its_references(word: str, shown: str) -> str:
    """A reference is hidden along with a key that it is joined to."""
    return shown if secret_references(shown) == secret_references(word) else _only_references(word)


def as_spec(server: dict[str, Any]) -> dict[str, Any]:
    """What `export --specs` writes for an outline."""

    def with_variables(text: str, field: str, key: str) -> str:
        numbers = itertools.count(1)
        return re.sub(HIDDEN, lambda _: f"${{env:{_variable(server['name'], field, key, next(numbers))}}}", text)

    usual = (("name", server["name"]), ("sharing", "per_client"), ("trusted", False), ("warm", 0))
    return {key: value for key, value in _map_texts(server, with_variables).items() if (key, value) not in usual}


def as_langbot_fields(server: dict[str, Any]) -> dict[str, Any]:
    """The `extra_args` of LangBot's record for an outline. LangBot cannot fill in a stored secret."""

    def blanked(text: str, field: str, key: str) -> str:
        return "" if field in _TABLES else unescape(text).replace(HIDDEN, "")

    spec = _map_texts(server, blanked)
    keys = ("url", "headers") if "url" in spec else ("command", "args", "box", "env")
    return {key: spec[key] for key in keys if key in spec}


def _map_texts(server: dict[str, Any], change: Callable[[str, str, str], str]) -> dict[str, Any]:
    """`change` is given each text that may have had a key, with its field and its place in that."""
    spec = dict(server)
    for field in ("command", "url"):
        if field in spec:
            spec[field] = change(spec[field], field, "")
    spec["args"] = [change(word, "args", str(number)) for number, word in enumerate(spec.get("args", ()), 1)]
    for field in _TABLES:
        if field in spec:
            spec[field] = {key: change(value, field, key) for key, value in spec[field].items()}
    return spec


def _variable(server: str, field: str, key: str, number: int) -> str:
    """Like NOTES__API_KEY, NOTES__HEADERS__AUTHORIZATION or NOTES__ARGS__3. `number` counts the keys in one text."""
    parts = [server, key] if field == "env" else [server, field, key or "KEY"]
    name = "__".join(re.sub("[^A-Z0-9]", "_", part.upper()) for part in parts)
    is_plain = _PLAIN_SERVER.fullmatch(server) and (field not in _TABLES or _PLAIN_KEY[field].fullmatch(key))
    if is_plain and number == 1:
        return name
    digest = hashlib.sha256(repr((server, field, key, number)).encode()).hexdigest()[:8].upper()
    return f"_{name}__{digest}"  # No plain name starts with `_`, and a variable's may not start with a digit.


def with_stored_keys(
    fields: dict[str, Any], saved: Saved, environment: Mapping[str, str], *, is_spec: bool
) -> dict[str, Any] | None:
    """An exported entry's fields, changed so that saving them keeps the keys that the export left out.

    A variable that is set gives a new key instead. This gives None unless the entry is an export of the saved server:
    another program or address must not inherit its keys by taking its name.
    """
    exported = as_spec(saved.outline) if is_spec else as_langbot_fields(saved.outline)
    if _what_it_runs(exported) != _what_it_runs(fields):
        return None

    def kept(written: Any, in_export: Any, in_outline: Any, shown: Any) -> Any:
        is_unchanged = isinstance(written, str) and written == in_export and written != in_outline
        if not is_unchanged or any(name in environment for name in re.findall(r"\$\{env:(\w+)\}", written)):
            return written
        return shown if HIDDEN in in_outline or not written else written

    forms = (fields, exported, saved.outline, saved.shown)
    changed = dict(fields)
    for field in fields.keys() & {"command", "url"}:
        changed[field] = kept(*(form.get(field) for form in forms))
    if fields.get("args"):
        changed["args"] = list(map(kept, *(form["args"] for form in forms)))
    for field in _TABLES:
        if isinstance(fields.get(field), dict):
            changed[field] = {key: kept(*(form.get(field, {}).get(key) for form in forms)) for key in fields[field]}
    return changed


def _what_it_runs(fields: dict[str, Any]) -> dict[str, Any]:
    box = fields["box"] if isinstance(fields.get("box"), dict) else {}
    found = {key: fields.get(key) or None for key in ("command", "args", "url", "cwd")}
    env = fields["env"] if isinstance(fields.get("env"), dict) else {}
    found["env"] = {name: value for name, value in env.items() if _CHOOSES_CODE.match(name)}
    return found | {key: box.get(key) for key in ("image", "host_path")}
