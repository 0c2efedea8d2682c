"""What a registry says of its servers, and the reading of its replies."""

import json
import re
from dataclasses import dataclass
from typing import Any, Literal

EntryStatus = Literal["active", "deprecated", "deleted"]

# The official registry's names are PUBLISHER/SERVER, and some companies' have no publisher. Neither kind can pass for
# another name with letters that look alike, or for an option in a command.
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]*(/[A-Za-z0-9._-]+)?")
_MAX_NAME_CHARS = 200
_MAX_VERSION_CHARS = 255
# Longer text is cut. The official registry allows half of this in a status message, and less elsewhere.
_MAX_TEXT_CHARS = 1000
# A list of versions may come as one page. Items past this many count as malformed.
_MAX_ITEMS = 10_000
_MAX_DEPTH = 64
_MAX_DIGITS = 100
_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\]++|\\.)*+"?|[][{}]')
_REGISTRY_FIELDS = "io.modelcontextprotocol.registry/official"


@dataclass(frozen=True, kw_only=True)
class RegistryRecord:
    """One version of a server in a registry: its server.json, and its standing there."""

    name: str
    version: str
    title: str
    description: str
    status: EntryStatus
    # Why it is deprecated or deleted, if the registry says.
    status_message: str
    # As the registry wrote it, or empty.
    published_at: str
    # None if the registry does not say.
    is_latest: bool | None
    # Text takes far less of the cache than parsed JSON does, and no caller can change it.
    server_json: str

    @property
    def document(self) -> dict[str, Any]:
        """Its server.json, parsed. Nothing but its name and its version has been checked."""
        document: dict[str, Any] = json.loads(self.server_json)
        return document


@dataclass(frozen=True, kw_only=True)
class StaleAnswer:
    """Says that an answer is an earlier one, because the registry has failed now."""

    age_sec: int
    # The message of that failure.
    reason: str


@dataclass(frozen=True, kw_only=True)
class RegistryAnswer:
    """The records that a registry gave for one question."""

    records: tuple[RegistryRecord, ...]
    # False if the registry has more than boxd reads for one question.
    is_complete: bool = True
    # How many were left out because they are malformed.
    unreadable: int = 0
    stale: StaleAnswer | None = None


@dataclass(frozen=True, kw_only=True)
class RegistryPage:
    """One reply to a request for a list."""

    records: tuple[RegistryRecord, ...]
    unreadable: int
    # Empty on the last page.
    next_cursor: str


def is_entry_name(name: object) -> bool:
    return isinstance(name, str) and len(name) <= _MAX_NAME_CHARS and bool(_NAME.fullmatch(name))


def is_entry_version(version: object) -> bool:
    if not isinstance(version, str) or len(version) > _MAX_VERSION_CHARS:
        return False
    # In an address, a version of dots alone would be a step to another path.
    return version.isprintable() and bool(version.strip(". "))


def read_page(body: bytes) -> RegistryPage | None:
    """Read a page of a list. Return None if the body is none."""
    reply = _parse_object(body)
    if "servers" not in reply:
        return None
    # A registry that is written in Go may give null for an empty list.
    items = reply["servers"] or []
    if not isinstance(items, list):
        return None

    records = tuple(record for record in map(_read_item, items[:_MAX_ITEMS]) if record)
    cursor = _object(reply.get("metadata")).get("nextCursor")
    return RegistryPage(
        records=records, unreadable=len(items) - len(records), next_cursor=cursor if isinstance(cursor, str) else ""
    )


def read_record(body: bytes) -> RegistryRecord | None:
    """Read the reply that has one version of a server. Return None if the body is none."""
    return _read_item(_parse_object(body))


def _read_item(item: object) -> RegistryRecord | None:
    server = _object(_object(item).get("server"))
    if not is_entry_name(server.get("name")) or not is_entry_version(server.get("version")):
        return None

    # The `_meta` beside the server is the registry's own. The one inside it is the publisher's, who has no say here.
    standing = _object(_object(_object(item).get("_meta")).get(_REGISTRY_FIELDS))
    status = _read_status(standing.get("status"))
    if status is None:
        return None

    is_latest = standing.get("isLatest")
    return RegistryRecord(
        name=server["name"],
        version=server["version"],
        title=_text(server.get("title")),
        description=_text(server.get("description")),
        status=status,
        status_message=_text(standing.get("statusMessage")),
        published_at=_text(standing.get("publishedAt")),
        is_latest=is_latest if isinstance(is_latest, bool) else None,
        server_json=json.dumps(server, separators=(",", ":")),
    )


def _read_status(status: object) -> EntryStatus | None:
    """A status that boxd does not know may mean that the server is blocked, so it never counts as active."""
    match status:
        case None | "active":
            return "active"
        case "deprecated":
            return "deprecated"
        case "deleted":
            return "deleted"
    return None


def _parse_object(body: bytes) -> dict[str, Any]:
    try:
        text = _without_deep_values(body.decode("utf-8-sig", errors="replace"))
        return _object(json.loads(text, parse_int=_read_integer))
    except ValueError:
        return {}


def _without_deep_values(text: str) -> str:
    """Put null for what is nested too deeply. Otherwise one publisher could make a whole page impossible to parse."""
    pieces = []
    kept_from = 0
    depth = 0
    for token in _STRING_OR_BRACKET.finditer(text):
        if token[0] in "[{":
            depth += 1
            if depth == _MAX_DEPTH:
                pieces.append(text[kept_from : token.start()] + "null")
        elif token[0] in "]}":
            if depth == _MAX_DEPTH:
                kept_from = token.end()
            depth -= 1
    if depth:
        raise ValueError("The brackets do not match.")
    return "".join(pieces) + text[kept_from:]


def _read_integer(digits: str) -> int | None:
    """Python refuses a very long integer, and with it the whole page."""
    return int(digits) if len(digits) <= _MAX_DIGITS else None


def _object(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _text(value: object) -> str:
    if not isinstance(value, str):
        return ""
    # Half of a surrogate pair would make a strict client refuse the whole page.
    return value[:_MAX_TEXT_CHARS].encode(errors="replace").decode()
