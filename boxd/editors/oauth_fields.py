"""Translates the OAuth settings of a remote entry, which each client spells its own way, into a spec's `oauth`."""

from typing import Any

from boxd.editors.fields import as_list, as_table, as_text
from boxd.editors.variables import Variables

# Cursor has them under `auth`, and the other clients under `oauth`.
_TABLES = ("auth", "oauth")
# A spec's key for each of the clients', in lower case and without underscores.
_SPEC_KEYS = {"clientid": "client_id", "clientsecret": "client_secret", "scopes": "scopes", "scope": "scopes"}


def take_oauth(fields: dict[str, Any], variables: Variables) -> dict[str, Any]:
    """Remove the OAuth settings from an entry's `fields`, and return them as a spec's `oauth`.

    A setting that has no counterpart is put back under a key like `oauth.tokenUrl`, so that it is reported.
    """
    oauth: dict[str, Any] = {}
    # Codex has its scopes beside the address.
    if "scopes" in fields:
        oauth["scopes"] = read_scopes(fields.pop("scopes"), "scopes")

    for table in _TABLES:
        # Some clients have a switch or a word here. boxd logs in only when it is told to, and needs neither.
        if isinstance(fields.get(table), bool | str | None):
            continue
        for key, value in as_table(fields.pop(table), table).items():
            spec_key = _SPEC_KEYS.get(str(key).lower().replace("_", ""))
            if value is None or key == "enabled":
                continue
            if spec_key == "scopes":
                oauth[spec_key] = read_scopes(value, f"{table}.{key}")
            elif spec_key:
                oauth[spec_key] = variables.for_spec(as_text(value, f"{table}.{key}"))
            else:
                fields[f"{table}.{key}"] = value
    return {key: value for key, value in oauth.items() if value}


def read_scopes(written: object, key: str) -> list[str]:
    """Return scopes that are written as a list, or as one text with spaces between them."""
    texts = [written] if isinstance(written, str) else as_list(written, key)
    return [scope for text in texts for scope in as_text(text, key).split()]
