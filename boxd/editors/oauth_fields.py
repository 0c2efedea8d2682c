"""Translates the OAuth settings of a remote entry, which each client spells its own way, into a spec's `oauth`."""

import re
from typing import Any

from boxd.editors.document import Editor
from boxd.editors.fields import as_list, as_table, as_text
from boxd.editors.variables import Variables
from boxd.errors import InvalidSpecError
from boxd.model.oauth import OAUTH_KEY_FIELDS, OAuthOptions

# Cursor has them under `auth`, and the other clients under `oauth`.
_TABLES = ("auth", "oauth")
# The clients spell a spec's keys like `clientId` or `CLIENT_ID`, so they are compared in lower case with no underscore.
_SPEC_KEYS = {key.replace("_", ""): key for key in OAuthOptions.model_fields}
_SPEC_KEYS |= {"scope": "scopes", "callbackurl": "redirect_uri"}
_ON_THE_LOOPBACK = re.compile(r"http://(?:localhost|127\.0\.0\.1|\[::1\]):\d+(?:/.*)?")
_LIBRECHATS_CALLBACK = re.compile(r".*/api/mcp/[^/]+/oauth/callback")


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
            if value is None or key == "enabled":
                continue
            setting = _read_setting(f"{table}.{key}", value, variables)
            # A whole address wins over a port, in whichever order they stand.
            oauth = setting | oauth if _is_callback_port(key) else oauth | setting
            if not setting:
                fields[f"{table}.{key}"] = value
    return {key: value for key, value in oauth.items() if value}


def _read_setting(name: str, value: object, variables: Variables) -> dict[str, Any]:
    """Return what a setting like `oauth.clientId` adds to a spec's `oauth`. That may be nothing."""
    key = name.partition(".")[2]
    if _is_callback_port(key):
        # The application is registered with the address that its client makes of the port.
        port = as_text(value, name)
        if variables.entry.client == Editor.OPENCODE:
            return {"redirect_uri": f"http://127.0.0.1:{port}/mcp/oauth/callback"}
        return {"redirect_uri": f"http://localhost:{port}/callback"}

    spec_key = _SPEC_KEYS.get(_comparable(key))
    if spec_key is None:
        return {}
    if spec_key == "scopes":
        return {spec_key: read_scopes(value, name)}

    text = variables.for_spec(as_text(value, name))
    if spec_key not in OAUTH_KEY_FIELDS and "${" in text:
        raise InvalidSpecError(f"{name}: it has a variable that nothing fills in.", "Write the value in its place.")
    if spec_key == "redirect_uri" and not variables.entry.is_spec and _leads_to_the_client(text):
        return {}
    return {spec_key: text}


def _comparable(key: str) -> str:
    return key.lower().replace("_", "")


def _is_callback_port(key: str) -> bool:
    return _comparable(key) == "callbackport"


def _leads_to_the_client(redirect_uri: str) -> bool:
    """Tell whether an address is a page of a web application's own, at which boxd cannot wait for a callback."""
    return not _ON_THE_LOOPBACK.fullmatch(redirect_uri) or bool(_LIBRECHATS_CALLBACK.fullmatch(redirect_uri))


def read_scopes(written: object, key: str) -> list[str]:
    """Return scopes that are written as a list, or as one text with spaces between them."""
    texts = [written] if isinstance(written, str) else as_list(written, key)
    return [scope for text in texts for scope in as_text(text, key).split()]
