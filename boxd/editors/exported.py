"""Writes a saved server without its keys for `boxd export`, and lets `boxd import` keep those keys.

The daemon gives out an outline, which is the spec with HIDDEN in the place of each key. An exported spec has a variable
in each such place, with a name that no other key of any server gets. LangBot has no variables, so a record that is
exported for LangBot has empty text there.
"""

import hashlib
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from boxd.model.keys import HIDDEN, shown_args, shown_url
from boxd.model.oauth import OAUTH_KEY_FIELDS
from boxd.model.raw import SECRET_NAME, secret_references, unescape
from boxd.model.server import ServerSpec

# Such a variable can say which package is installed, or what else is loaded with it.
_CHOOSES_CODE = re.compile(r"(?i)(uv|pip|p?npm|yarn|bun|node|ld)_|python|path$")
# The fields of a spec that map names to values, any of which may be a key.
_TABLE_FIELDS = ("env", "headers")
_SECRET_REFERENCE = re.compile(rf"((?<!\$)\$\{{secret:{SECRET_NAME}\}})")
# Text that stands beside a reference and is surely no key.
_HARMLESS = re.compile(r"(?i)(?:bearer|basic|token) |\W{0,3}")
# An exported spec leaves out a field that has its default value.
_DEFAULTS = {"sharing": "per_client", "trusted": False, "warm": 0}
# Names of these forms can still be told apart once they are in capitals, with `_` for `-`.
_PLAIN_SERVER = re.compile(r"[a-z][a-z0-9]*(-[a-z0-9]+)*")
_PLAIN_KEY = {"env": re.compile(r"[A-Z0-9]+(_[A-Z0-9]+)*"), "headers": re.compile(r"[A-Za-z0-9]+(-[A-Za-z0-9]+)*")}


@dataclass(frozen=True)
class Saved:
    """A saved server, in the two forms in which the daemon gives it out."""

    # The result of `outline()`.
    outline: dict[str, Any]
    # The result of `ServerSpec.shown()`. A value in this form keeps the stored one when it is written back.
    shown: dict[str, Any]


def outline(name: str, spec: ServerSpec) -> dict[str, Any]:
    """Return the spec with HIDDEN in the place of each key. Unlike `spec.shown()`, it keeps every ${secret:NAME}."""
    fields = spec.stored()
    for field in _TABLE_FIELDS:
        if field in fields:
            fields[field] = {key: _hide_all_but_references(value) for key, value in fields[field].items()}

    for field, value in spec.oauth_keys().items():
        fields["oauth"][field] = _hide_all_but_references(value)

    words = zip(spec.args, shown_args(spec.args), strict=True)
    fields["args"] = [_keep_references(word, shown) for word, shown in words]
    fields["box"] |= spec.box.shown_commands()
    if spec.command:
        fields["command"] = shown_args([spec.command])[0]
    if spec.url:
        fields["url"] = _keep_references(spec.url, shown_url(spec.url))
    return {"name": name, **fields}


def _hide_all_but_references(value: str) -> str:
    if not secret_references(value):
        return HIDDEN

    pieces = []
    for piece in _SECRET_REFERENCE.split(value):
        is_public = _SECRET_REFERENCE.fullmatch(piece) or _HARMLESS.fullmatch(piece)
        pieces.append(piece if is_public else HIDDEN)
    return "".join(pieces)


def _keep_references(word: str, shown: str) -> str:
    """Return the shown form of a word, unless that has hidden a reference along with a key that is joined to it."""
    if secret_references(shown) == secret_references(word):
        return shown
    return _hide_all_but_references(word)


def as_spec(server: dict[str, Any]) -> dict[str, Any]:
    """Turn an outline into what `boxd export --specs` writes, with a variable in the place of each key."""

    def with_variables(text: str, field: str, key: str) -> str:
        result, *pieces_after_keys = text.split(HIDDEN)
        for number, piece in enumerate(pieces_after_keys, 1):
            variable = _variable_name(server["name"], field, key, number)
            result += f"${{env:{variable}}}{piece}"
        return result

    spec = _map_texts(server, with_variables)
    del spec["name"]
    for field, default in _DEFAULTS.items():
        if spec.get(field) == default:
            del spec[field]
    return spec


def as_langbot_fields(server: dict[str, Any]) -> dict[str, Any]:
    """Turn an outline into the `extra_args` of a LangBot record.

    Every variable and header is left empty, even one that is a reference, since LangBot cannot fill in a stored secret.
    """

    def without_keys(text: str, field: str, key: str) -> str:
        if field in _TABLE_FIELDS:
            return ""
        return unescape(text).replace(HIDDEN, "")

    spec = _map_texts(server, without_keys)
    fields = ("url", "headers") if "url" in spec else ("command", "args", "box", "env")
    return {field: spec[field] for field in fields if field in spec}


def _map_texts(server: dict[str, Any], change: Callable[[str, str, str], str]) -> dict[str, Any]:
    """Return a copy of an outline, with `change(text, field, key)` applied to each text that may have had a key.

    `key` is the name of a variable or a header, the number of an argument, or empty for the command and the URL.
    """
    spec = dict(server)
    for field in ("command", "url"):
        if field in spec:
            spec[field] = change(spec[field], field, "")
    spec["args"] = [change(word, "args", str(number)) for number, word in enumerate(spec.get("args", ()), 1)]
    for field in _TABLE_FIELDS:
        if field in spec:
            spec[field] = {key: change(value, field, key) for key, value in spec[field].items()}
    if "oauth" in spec:
        keys = {key: change(value, "oauth", key) for key, value in spec["oauth"].items() if key in OAUTH_KEY_FIELDS}
        spec["oauth"] = spec["oauth"] | keys
    return spec


def _variable_name(server: str, field: str, key: str, number: int) -> str:
    """Name the variable for one key, like NOTES__API_KEY, NOTES__HEADERS__AUTHORIZATION or NOTES__ARGS__3.

    `number` counts the keys within one text. Where two keys could get the same name, a hash is added.
    """
    parts = [server, key] if field == "env" else [server, field, key or "KEY"]
    name = "__".join(re.sub("[^A-Z0-9]", "_", part.upper()) for part in parts)

    has_plain_key = field not in _TABLE_FIELDS or _PLAIN_KEY[field].fullmatch(key)
    if _PLAIN_SERVER.fullmatch(server) and has_plain_key and number == 1:
        return name

    identity = repr((server, field, key, number))
    digest = hashlib.sha256(identity.encode()).hexdigest()[:8].upper()
    # The leading `_` sets this apart from every plain name, and keeps it from starting with a digit.
    return f"_{name}__{digest}"


def with_stored_keys(
    fields: dict[str, Any], saved: Saved, environment: Mapping[str, str], *, is_spec: bool
) -> dict[str, Any] | None:
    """Return an exported entry's fields, changed so that saving them keeps the keys that the export left out.

    A variable that is set in `environment` gives a new key instead. The result is None unless the entry is an export of
    the saved server, because another program or address must not inherit the keys by taking the server's name.
    """
    exported = as_spec(saved.outline) if is_spec else as_langbot_fields(saved.outline)
    if _what_it_runs(exported) != _what_it_runs(fields):
        return None

    def value_to_save(field: str, key: str | int | None = None) -> Any:
        written = _value_at(fields, field, key)
        outlined = _value_at(saved.outline, field, key)
        is_as_exported = isinstance(written, str) and written == _value_at(exported, field, key)
        if not is_as_exported or written == outlined or _uses_a_set_variable(written, environment):
            return written
        if HIDDEN in outlined or not written:
            return _value_at(saved.shown, field, key)
        return written

    changed = dict(fields)
    for field in ("command", "url"):
        if field in fields:
            changed[field] = value_to_save(field)
    if fields.get("args"):
        changed["args"] = [value_to_save("args", index) for index in range(len(fields["args"]))]
    for field in _TABLE_FIELDS:
        if isinstance(fields.get(field), dict):
            changed[field] = {key: value_to_save(field, key) for key in fields[field]}
    if isinstance(fields.get("oauth"), dict):
        keys = {key: value_to_save("oauth", key) for key in fields["oauth"] if key in OAUTH_KEY_FIELDS}
        changed["oauth"] = fields["oauth"] | keys
    return changed


def _value_at(spec: dict[str, Any], field: str, key: str | int | None) -> Any:
    """Return a whole field, or one argument by its index, or one value of a table by its name."""
    if key is None:
        return spec.get(field)
    if isinstance(key, int):
        return spec[field][key]
    return spec.get(field, {}).get(key)


def _uses_a_set_variable(text: str, environment: Mapping[str, str]) -> bool:
    return any(name in environment for name in re.findall(r"\$\{env:(\w+)\}", text))


def _what_it_runs(fields: dict[str, Any]) -> dict[str, Any]:
    """Return the parts of an entry that decide which code, or which remote server, gets its keys."""
    box = fields["box"] if isinstance(fields.get("box"), dict) else {}
    env = fields["env"] if isinstance(fields.get("env"), dict) else {}

    parts = {key: fields.get(key) or None for key in ("command", "args", "url", "cwd")}
    parts["env"] = {name: value for name, value in env.items() if _CHOOSES_CODE.match(name)}
    parts["issuer"] = fields["oauth"].get("issuer") if isinstance(fields.get("oauth"), dict) else None
    parts["image"] = box.get("image")
    parts["host_path"] = box.get("host_path")
    return parts
