"""What differs between MCP's eras, and how a message of one is put into the other. Free of I/O.

Modern is 2026-07-28, where each request carries an envelope in its `_meta`. Legacy is all before, with a handshake.
"""

from dataclasses import dataclass
from typing import Self

from boxd import __version__
from boxd.protocol.messages import Message, get_object

MODERN = "2026-07-28"
LEGACY = ("2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25")
UNSUPPORTED_VERSION = -32022
LISTEN = "subscriptions/listen"

_PREFIX = "io.modelcontextprotocol/"
VERSION, CAPABILITIES, CLIENT = f"{_PREFIX}protocolVersion", f"{_PREFIX}clientCapabilities", f"{_PREFIX}clientInfo"
LOG_LEVEL, SERVER, SUBSCRIPTION = f"{_PREFIX}logLevel", f"{_PREFIX}serverInfo", f"{_PREFIX}subscriptionId"

# With no capabilities: a request for sampling, roots or elicitation would not say which client's call it is for.
_BOXD = {"name": "boxd", "version": __version__}
ENVELOPE: Message = {VERSION: MODERN, CAPABILITIES: {}, CLIENT: _BOXD}
HELLO: Message = {"protocolVersion": LEGACY[-1], "capabilities": {}, "clientInfo": _BOXD}

LISTS = ("tools", "prompts", "resources")
_CACHEABLE = ("server/discover", "resources/read", "resources/templates/list", *(f"{kind}/list" for kind in LISTS))


@dataclass(frozen=True)
class Greeting:
    """What a process said of itself, in its answer to `initialize` or to `server/discover`."""

    version: str
    result: Message

    @classmethod
    def from_discovery(cls, reply: Message) -> Self | None:
        versions = (result := get_object(reply, "result")).get("supportedVersions")
        return cls(MODERN, result) if isinstance(versions, list) and MODERN in versions else None

    @classmethod
    def from_handshake(cls, reply: Message) -> Self | None:
        if "result" not in reply:
            return None
        version = (result := get_object(reply, "result")).get("protocolVersion")
        return cls(version if version in LEGACY else LEGACY[-1], result)

    @property
    def is_modern(self) -> bool:
        return self.version == MODERN

    def has(self, kind: str, feature: str | None = None) -> bool:
        capabilities = get_object(self.result, "capabilities")
        return bool(get_object(capabilities, kind).get(feature)) if feature else capabilities.get(kind) is not None

    def as_handshake(self, asked: object) -> Message:
        """A client leaves if it is offered a newer version than it knows."""
        newest = LEGACY[-1] if self.is_modern else self.version
        version = min(str(asked), newest) if asked in LEGACY else newest
        return self._about() | {"protocolVersion": version, "serverInfo": self._server()}

    def as_discovery(self) -> Message:
        return self.for_modern("server/discover", self._about() | {"supportedVersions": [MODERN]})

    def for_modern(self, method: str, result: Message) -> Message:
        hints = {"ttlMs": 0, "cacheScope": "private"} if method in _CACHEABLE else {}
        meta = {SERVER: self._server()} | get_object(result, "_meta")
        return {"resultType": "complete", **hints, **result, "_meta": meta}

    def _about(self) -> Message:
        # These need a process that knows its clients apart.
        left_out = ("logging", "tasks", "extensions", "experimental")
        capabilities = {
            key: value for key, value in get_object(self.result, "capabilities").items() if key not in left_out
        }
        instructions = self.result.get("instructions")
        return {"capabilities": capabilities} | ({"instructions": instructions} if instructions else {})

    def _server(self) -> Message:
        return get_object(self.result, "serverInfo") or get_object(get_object(self.result, "_meta"), SERVER) or _BOXD


def without_envelope(meta: Message) -> Message:
    return {key: value for key, value in meta.items() if key not in (VERSION, CAPABILITIES, CLIENT, LOG_LEVEL)}


def for_legacy(result: Message) -> Message:
    """Before 2026-07-28, structured content and its schema could only be objects."""
    plain = {key: value for key, value in result.items() if key not in ("resultType", "ttlMs", "cacheScope")}
    if not isinstance(plain.get("structuredContent", {}), dict):
        plain["structuredContent"] = {"result": plain["structuredContent"]}
    if isinstance(plain.get("tools"), list):
        plain["tools"] = [_with_an_object_as_output(tool) for tool in plain["tools"]]
    return plain


def _with_an_object_as_output(tool: object) -> object:
    if isinstance(tool, dict) and get_object(tool, "outputSchema").get("type") != "object":
        return {key: value for key, value in tool.items() if key != "outputSchema"}
    return tool
