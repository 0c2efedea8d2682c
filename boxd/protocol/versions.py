"""What differs between the versions of MCP, and how a message is translated from one to another.

Throughout boxd, "modern" means MCP 2026-07-28. There each request stands alone, and carries an envelope in its `_meta`
that gives the client's version, capabilities and name. "Legacy" means any earlier version, in which a client gives
those once, in `initialize`.
"""

from dataclasses import dataclass
from typing import Self

from boxd import __version__
from boxd.protocol.long_text import is_an_object
from boxd.protocol.messages import Message, get_object, without_keys

MODERN = "2026-07-28"
# Oldest first.
LEGACY = ("2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25")

# The error code and the method that only the modern version has.
UNSUPPORTED_VERSION = -32022
LISTEN = "subscriptions/listen"

# The keys that the modern version puts in `_meta`.
VERSION_KEY = "io.modelcontextprotocol/protocolVersion"
CAPABILITIES_KEY = "io.modelcontextprotocol/clientCapabilities"
CLIENT_KEY = "io.modelcontextprotocol/clientInfo"
LOG_LEVEL_KEY = "io.modelcontextprotocol/logLevel"
SERVER_KEY = "io.modelcontextprotocol/serverInfo"
SUBSCRIPTION_KEY = "io.modelcontextprotocol/subscriptionId"

# How boxd presents itself as a client: its envelope, and the params of its `initialize`.
_BOXD = {"name": "boxd", "version": __version__}
ENVELOPE: Message = {VERSION_KEY: MODERN, CAPABILITIES_KEY: {}, CLIENT_KEY: _BOXD}
INITIALIZE_PARAMS: Message = {"protocolVersion": LEGACY[-1], "capabilities": {}, "clientInfo": _BOXD}
# The same for a server that may ask the user questions, which `relay.questions` routes. They are forms, which is what
# an empty object means. Some servers refuse the handshake if that is spelt out.
INITIALIZE_PARAMS_WITH_QUESTIONS: Message = INITIALIZE_PARAMS | {"capabilities": {"elicitation": {}}}

# The lists whose changes a server can announce.
LISTS = ("tools", "prompts", "resources")

# In the modern version, the result of each of these says how it may be cached.
_CACHEABLE_METHODS = (
    "server/discover",
    "tools/list",
    "prompts/list",
    "resources/list",
    "resources/templates/list",
    "resources/read",
)
# These need a process that can tell its clients apart.
_UNSHAREABLE_CAPABILITIES = ("logging", "tasks", "extensions", "experimental")


@dataclass(frozen=True)
class Greeting:
    """What a process said of itself, in its answer to `initialize` or to `server/discover`."""

    version: str
    result: Message

    @classmethod
    def from_discovery(cls, reply: Message) -> Self | None:
        """Read a reply to `server/discover`. Return None unless the server speaks the modern version."""
        result = get_object(reply, "result")
        supported = result.get("supportedVersions")
        if isinstance(supported, list) and MODERN in supported:
            return cls(MODERN, result)
        return None

    @classmethod
    def from_handshake(cls, reply: Message) -> Self | None:
        """Read a reply to `initialize`. Return None if it is an error."""
        if "result" not in reply:
            return None
        result = get_object(reply, "result")
        version = result.get("protocolVersion")
        return cls(version if version in LEGACY else LEGACY[-1], result)

    @property
    def is_modern(self) -> bool:
        return self.version == MODERN

    def has(self, kind: str, feature: str | None = None) -> bool:
        """Tell whether the server has a capability, such as "resources", or a feature of it, such as "subscribe"."""
        capabilities = get_object(self.result, "capabilities")
        if feature:
            return bool(get_object(capabilities, kind).get(feature))
        return capabilities.get(kind) is not None

    def as_handshake(self, asked_version: object) -> Message:
        """Return the result of `initialize` for a legacy client that shares the process."""
        version = LEGACY[-1] if self.is_modern else self.version
        if asked_version in LEGACY:
            # A client leaves if it is offered a newer version than it knows. Versions are dates, so they sort as text.
            version = min(str(asked_version), version)
        return self._shared_offer() | {"protocolVersion": version, "serverInfo": self._server_info()}

    def as_discovery(self) -> Message:
        """Return the result of `server/discover` for a modern client that shares the process."""
        return self.for_modern("server/discover", self._shared_offer() | {"supportedVersions": [MODERN]})

    def for_modern(self, method: str, result: Message) -> Message:
        """Translate a legacy server's result for a modern client."""
        cache_hints = {"ttlMs": 0, "cacheScope": "private"} if method in _CACHEABLE_METHODS else {}
        meta = {SERVER_KEY: self._server_info()} | get_object(result, "_meta")
        return {"resultType": "complete", **cache_hints, **result, "_meta": meta}

    def _shared_offer(self) -> Message:
        """Return the server's instructions, and those of its capabilities that clients can share."""
        capabilities = get_object(self.result, "capabilities")
        offer: Message = {"capabilities": without_keys(capabilities, *_UNSHAREABLE_CAPABILITIES)}
        if self.result.get("instructions"):
            offer["instructions"] = self.result["instructions"]
        return offer

    def _server_info(self) -> Message:
        legacy_info = get_object(self.result, "serverInfo")
        modern_info = get_object(get_object(self.result, "_meta"), SERVER_KEY)
        return legacy_info or modern_info or _BOXD


def has_envelope(params: Message) -> bool:
    """Tell whether a request's params are a modern client's."""
    return VERSION_KEY in get_object(params, "_meta")


def without_envelope(meta: Message) -> Message:
    return without_keys(meta, VERSION_KEY, CAPABILITIES_KEY, CLIENT_KEY, LOG_LEVEL_KEY)


def for_legacy(result: Message) -> Message:
    """Translate a modern server's result for a legacy client."""
    plain = without_keys(result, "resultType", "ttlMs", "cacheScope")

    # In the legacy versions, structured content and its schema can only be objects.
    if not is_an_object(plain.get("structuredContent", {})):
        plain["structuredContent"] = {"result": plain["structuredContent"]}
    if isinstance(plain.get("tools"), list):
        plain["tools"] = [_tool_for_legacy(tool) for tool in plain["tools"]]
    return plain


def _tool_for_legacy(tool: object) -> object:
    if isinstance(tool, dict) and get_object(tool, "outputSchema").get("type") != "object":
        return without_keys(tool, "outputSchema")
    return tool
