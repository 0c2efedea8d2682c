"""A spec as plain JSON, before it is checked. `boxd run` uses this, so it must not import pydantic."""

import json
import re
import unicodedata
from collections.abc import Mapping
from typing import Any

from boxd.errors import BoxdError, InvalidRequestError, InvalidSpecError

SECRET_NAME = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,63}"
_REMOTE_MODES = ("remote", "http", "sse", "streamable-http", "streamable_http", "streamableHttp")
# An escape, or the start of a reference, with its name if it is well formed.
_REFERENCE = re.compile(rf"(?P<escape>\$\$\{{)|\$\{{secret:(?:(?P<name>{SECRET_NAME})\}})?")


def read_json(content: bytes, kind: type[BoxdError] = InvalidSpecError) -> object:
    """A key that appears twice is refused: which of the two was meant may decide what a server can reach."""

    def without_duplicates(pairs: list[tuple[str, object]]) -> dict[str, object]:
        found: dict[str, object] = {}
        for key, value in pairs:
            if key in found:
                raise ValueError(f"the key {key!r} appears twice in one object")
            found[key] = value
        return found

    try:
        return json.loads(content, object_pairs_hook=without_duplicates)
    except (ValueError, RecursionError) as error:
        raise kind(f"That is not valid JSON: {error}.", "Correct it and send it again.") from None


def unwrap(data: object) -> dict[str, Any]:
    """Take off LangBot's wrapping, and the keys that boxd's own replies add."""
    if not isinstance(data, dict):
        raise InvalidSpecError("A spec is a JSON object.", 'Send one like {"command": "uvx", "args": ["my-server"]}.')
    fields = {key: value for key, value in data.items() if key not in ("name", "status")}
    inner = fields.get("extra_args")
    has_url = bool(fields.get("url") or (isinstance(inner, dict) and inner.get("url")))
    for key in sorted(fields.keys() & {"mode", "type"}):
        if fields.pop(key) not in (_REMOTE_MODES if has_url else ("stdio",)):
            raise InvalidSpecError(
                f"{key}: must be 'stdio' beside a command, or 'remote', 'http' or 'sse' beside a url.",
                f"Correct it, or leave {key} out.",
            )
    if not isinstance(inner, dict):
        return fields
    del fields["extra_args"]
    # LangBot's record of a remote server has the timeouts of its own HTTP client.
    inner = {key: value for key, value in inner.items() if not (has_url and key in ("timeout", "ssereadtimeout"))}
    if "enable" in fields:
        fields["enabled"] = fields.pop("enable")
    if twice := fields.keys() & inner.keys():
        raise InvalidSpecError(f"{min(twice)}: given both inside and outside extra_args.", "Keep one of the two.")
    fields |= inner
    box, env = fields.get("box"), fields.get("env") or {}
    if isinstance(box, dict) and isinstance(box.get("env"), dict) and isinstance(env, dict):
        fields |= {"env": box["env"] | env, "box": {key: value for key, value in box.items() if key != "env"}}
    return fields


def escape(value: str) -> str:
    """How `args` or `env` must hold a value for the server to get exactly that."""
    return value.replace("${", "$${")


def unescape(value: str, secrets: Mapping[str, str] | None = None) -> str:
    """What the server gets for a value of `args` or `env`. Without `secrets`, references stay as they are written."""
    return _REFERENCE.sub(
        lambda found: "${" if found["escape"] else (secrets or {}).get(found["name"], found[0]), value
    )


def secret_references(value: str) -> list[str | None]:
    """The name in each ${secret:NAME}, or None for one that is not well formed."""
    return [found["name"] for found in _REFERENCE.finditer(value) if not found["escape"]]


def secret_from_file(content: bytes, max_bytes: int) -> str:
    """An editor or `echo` adds a last line break, which is no part of the secret."""
    try:
        value = re.sub(r"\r?\n\Z", "", content.decode("utf-8-sig"))
    except UnicodeDecodeError:
        value = "\0"
    if len(content) > max_bytes + 5:
        raise InvalidRequestError(f"The secret is longer than {max_bytes} bytes.", "Give the server a file instead.")
    if "\0" in value:
        raise InvalidRequestError("The secret is not UTF-8 text.", "Save it as UTF-8, or encode it, as with base64.")
    if not value:
        raise InvalidRequestError("The secret is empty.", "Give its value.")
    return value


def split_mount(text: str) -> tuple[str, str]:
    """The path and the mode of "PATH:ro" or "PATH:rw". The mode of a bare path is empty."""
    return (text[:-3], text[-2:]) if text.endswith((":ro", ":rw")) else (text, "")


def merge_patch(target: object, patch: object) -> object:
    """Apply a JSON merge patch (RFC 7386): objects merge, null removes, anything else replaces."""
    if not isinstance(patch, dict):
        return patch
    base = target if isinstance(target, dict) else {}
    merged = base | {key: merge_patch(base.get(key), value) for key, value in patch.items()}
    return {key: value for key, value in merged.items() if value is not None}


def check_name(name: str) -> str:
    """The name in composed form, so that two spellings of one letter name one server."""
    name = unicodedata.normalize("NFC", name)
    allowed = all(char in "._-" or unicodedata.category(char)[0] in "LMN" for char in name)
    if not (allowed and 1 <= len(name) <= 64) or name.startswith("."):
        raise InvalidSpecError(
            f"name: {name[:80]!r} is not a valid name.",
            "Use 1 to 64 letters, digits, '.', '_' or '-', and do not start with a dot.",
        )
    return name
