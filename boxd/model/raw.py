"""Works on a spec as plain JSON, before it is validated, and on the secret references in its values.

`boxd run` uses this module, so it must not import pydantic.
"""

import json
import re
import unicodedata
from collections.abc import Mapping
from typing import Any

from boxd.errors import BoxdError, InvalidRequestError, InvalidSpecError

SECRET_NAME = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,63}"
MAX_NAME_CHARS = 64
# LangBot's record of a remote server has these timeouts, which are for LangBot's own HTTP client.
LANGBOT_HTTP_TIMEOUTS = ("timeout", "ssereadtimeout")
# A secret's file may have a BOM of three bytes and a final line break of two, which are not part of the secret.
_SECRET_FILE_EXTRA_BYTES = 5
_MAX_PATCH_DEPTH = 32
_REMOTE_MODES = ("remote", "http", "sse", "streamable-http", "streamable_http", "streamableHttp")
# An escape, or the start of a reference, with its name if it is well formed.
_REFERENCE = re.compile(rf"(?P<escape>\$\$\{{)|\$\{{secret:(?:(?P<name>{SECRET_NAME})\}})?")


def read_json(content: bytes, kind: type[BoxdError] = InvalidSpecError, *, file: object = None) -> object:
    """Parse JSON, and raise an error of the class `kind` if it is not valid. That names the `file`, if there is one.

    A key that appears twice is refused, since which of the two was meant may decide what a server can reach.
    """
    try:
        return json.loads(content, object_pairs_hook=_refuse_duplicate_keys)
    except (ValueError, RecursionError) as error:
        if file:
            raise kind(f"{file} is not valid JSON: {error}.", "Correct the file.") from None
        raise kind(f"That is not valid JSON: {error}.", "Correct it and send it again.") from None


def _refuse_duplicate_keys(pairs: list[tuple[str, object]]) -> dict[str, object]:
    found: dict[str, object] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {key!r} appears twice in one object")
        found[key] = value
    return found


def without(table: Mapping[str, Any], *keys: str) -> dict[str, Any]:
    """Return a copy of the table that lacks these keys."""
    return {key: value for key, value in table.items() if key not in keys}


def flatten_spec(data: object) -> dict[str, Any]:
    """Return the fields of a spec, without LangBot's nesting and without the keys that boxd's own replies add."""
    if not isinstance(data, dict):
        raise InvalidSpecError("A spec is a JSON object.", 'Send one like {"command": "uvx", "args": ["my-server"]}.')

    extra_args = data.get("extra_args")
    has_url = bool(data.get("url") or (isinstance(extra_args, dict) and extra_args.get("url")))
    _check_transport(data, has_url=has_url)

    fields = without(data, "name", "status", "mode", "type")
    if isinstance(extra_args, dict):
        return _flatten_langbot_record(fields, has_url=has_url)
    return fields


def _check_transport(fields: dict[str, Any], *, has_url: bool) -> None:
    """Check that `mode` and `type`, in which other programs name the transport, agree with the rest of the spec."""
    allowed = _REMOTE_MODES if has_url else ("stdio",)
    for key in ("mode", "type"):
        if key in fields and fields[key] not in allowed:
            raise InvalidSpecError(
                f"{key}: must be 'stdio' beside a command, or 'remote', 'http' or 'sse' beside a url.",
                f"Correct it, or leave {key} out.",
            )


def _flatten_langbot_record(record: dict[str, Any], *, has_url: bool) -> dict[str, Any]:
    """Move the fields in `extra_args`, and the variables in `box.env`, to where a spec has them."""
    fields = without(record, "extra_args")
    if "enable" in fields:
        fields["enabled"] = fields.pop("enable")

    extra_args = record["extra_args"]
    if has_url:
        extra_args = without(extra_args, *LANGBOT_HTTP_TIMEOUTS)
    given_twice = fields.keys() & extra_args.keys()
    if given_twice:
        raise InvalidSpecError(f"{min(given_twice)}: given both inside and outside extra_args.", "Keep one of the two.")
    fields |= extra_args

    box = fields.get("box")
    env = fields.get("env") or {}
    if isinstance(box, dict) and isinstance(box.get("env"), dict) and isinstance(env, dict):
        fields["env"] = box["env"] | env
        fields["box"] = without(box, "env")
    return fields


def escape(value: str) -> str:
    """Escape a value for `args` or `env`, so that the server gets exactly that text and no secret is filled in."""
    return value.replace("${", "$${")


def unescape(value: str, secrets: Mapping[str, str] | None = None) -> str:
    """Return what the server gets for a value of `args` or `env`.

    A reference to a secret that is not in `secrets` stays as it is written.
    """
    known_secrets = secrets or {}

    def replacement(found: re.Match[str]) -> str:
        if found["escape"]:
            return "${"
        return known_secrets.get(found["name"], found[0])

    return _REFERENCE.sub(replacement, value)


def secret_references(value: str) -> list[str | None]:
    """The name in each ${secret:NAME}, or None for one that is not well formed."""
    return [found["name"] for found in _REFERENCE.finditer(value) if not found["escape"]]


def check_secret_references(text: str) -> str:
    """Return the text. Raises ValueError if a reference in it is not well formed."""
    if None in secret_references(text):
        raise ValueError(
            "write a secret as ${secret:NAME}, with ASCII letters, digits and '._-' in NAME; or $${ for a literal ${"
        )
    return text


def secret_from_file(content: bytes, max_bytes: int) -> str:
    """Return the secret in a file's content, without the last line break that an editor or `echo` adds."""
    if len(content) > max_bytes + _SECRET_FILE_EXTRA_BYTES:
        raise InvalidRequestError(f"The secret is longer than {max_bytes} bytes.", "Give the server a file instead.")

    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError:
        text = None
    if text is None or "\0" in text:
        raise InvalidRequestError("The secret is not UTF-8 text.", "Save it as UTF-8, or encode it, as with base64.")

    secret = re.sub(r"\r?\n\Z", "", text)
    if not secret:
        raise InvalidRequestError("The secret is empty.", "Give its value.")
    return secret


def split_mount(text: str) -> tuple[str, str]:
    """Split "PATH:ro" or "PATH:rw" into the path and the mode. The mode of a bare path is empty."""
    path, colon, mode = text.rpartition(":")
    if colon and mode in ("ro", "rw"):
        return path, mode
    return text, ""


def merge_patch(target: object, patch: object) -> object:
    """Apply a JSON merge patch (RFC 7386): objects merge, null removes, anything else replaces."""
    return _merge(target, patch, depth=1)


def _merge(target: object, patch: object, depth: int) -> object:
    if not isinstance(patch, dict):
        return patch
    if depth > _MAX_PATCH_DEPTH:
        raise InvalidSpecError(
            f"The objects in it are nested more than {_MAX_PATCH_DEPTH} deep, and no key takes that.",
            "Correct it and send it again. Nothing was changed.",
        )
    base = target if isinstance(target, dict) else {}
    merged = base | {key: _merge(base.get(key), value, depth + 1) for key, value in patch.items()}
    return {key: value for key, value in merged.items() if value is not None}


def is_name_character(char: str) -> bool:
    """Tell whether a name may have this character: a letter, a mark or a digit of any script, or one of `._-`."""
    return char in "._-" or unicodedata.category(char).startswith(("L", "M", "N"))


def check_name(name: str) -> str:
    """Validate the name of a server or an agent.

    The name is returned in Unicode's composed form, so that two spellings of one letter name the same server.
    """
    name = unicodedata.normalize("NFC", name)
    has_valid_characters = all(is_name_character(char) for char in name)
    if not has_valid_characters or not 1 <= len(name) <= MAX_NAME_CHARS or name.startswith("."):
        raise InvalidSpecError(
            f"name: {name[:80]!r} is not a valid name.",
            f"Use 1 to {MAX_NAME_CHARS} letters, digits, '.', '_' or '-', and do not start with a dot.",
        )
    return name
