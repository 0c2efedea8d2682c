"""Remembers what a client has set up with its process, and what it has been shown. It does no I/O."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from boxd.protocol import versions
from boxd.protocol.messages import Frame, Message, RequestId, get_object, has_id, notification, write
from boxd.protocol.subscriptions import SUBSCRIBE, UNSUBSCRIBE
from boxd.protocol.tool_filters import has_a_name, is_a_listing

INITIALIZED = "notifications/initialized"

# How much is remembered of what a client has set up, and again of the names of its tools.
_MAX_KEPT_CHARS = 512 * 1024
# What remembering one item is reckoned to cost, beside its text.
_ITEM_OVERHEAD_CHARS = 64


@dataclass(frozen=True)
class ClientSetup:
    """What a client had set up with its process at one moment. The fields are those of a `Conversation`."""

    opening: str | None = None
    version: object = None
    settings: tuple[str, ...] = ()
    listens: Mapping[RequestId, str] = field(default_factory=dict)
    listed: frozenset[str] = frozenset()
    is_complete: bool = True


class Conversation:
    """What boxd needs to tell a client of an edit, and to set a new process up as the client has set up the old one.

    Messages are kept as text, which takes far less memory than they do parsed.
    """

    def __init__(self) -> None:
        # A legacy client's `initialize`, and the protocol version that the server has answered it with.
        self.opening: str | None = None
        self.version: object = None
        # What a legacy client has sent since then that lasts, by its method and its resource.
        self.settings: dict[tuple[str, str], str] = {}
        # A modern client's open subscriptions, by their ids.
        self.listens: dict[RequestId, str] = {}
        # False once the client has set up more than is remembered.
        self.is_complete = True
        # The lists that the client has asked for, such as "tools".
        self.listed: set[str] = set()

        self._is_modern = False
        self._lists_by_listen: dict[RequestId, list[str]] = {}
        self._kept_chars = 0
        self._tool_names: set[str] | None = None
        self._tool_name_chars = 0

    @property
    def tool_names(self) -> set[str] | None:
        """All the names that the process has listed, enabled or not. None if those are not known."""
        return self._tool_names if self._tool_name_chars <= _MAX_KEPT_CHARS else None

    def setup(self) -> ClientSetup:
        settings = tuple(self.settings.values())
        listed = frozenset(self.listed)
        return ClientSetup(self.opening, self.version, settings, dict(self.listens), listed, self.is_complete)

    def note_from_client(self, message: Message) -> None:
        """Take note of a message on its way to the server."""
        method = message.get("method")
        if not isinstance(method, str):
            return
        params = get_object(message, "params")
        if versions.has_envelope(params):
            self._is_modern = True

        if method == "initialize":
            self._is_modern = False
            self.opening = self._keep(message, self.opening)
        elif method in (INITIALIZED, "logging/setLevel", SUBSCRIBE):
            key = (method, str(params.get("uri")))
            text = self._keep(message, self.settings.pop(key, None))
            if text:
                self.settings[key] = text
        elif method == UNSUBSCRIBE:
            self._forget(self.settings.pop((SUBSCRIBE, str(params.get("uri"))), None))
        elif method == versions.LISTEN and has_id(message):
            self._note_listen(message, get_object(params, "notifications"))
        elif method.removesuffix("/list") in versions.LISTS:
            self.listed.add(method.removesuffix("/list"))

    def note_reply(self, method: object, reply: Message) -> None:
        """Take note of the server's reply to a request with that method."""
        self.end_request(reply["id"])
        if method == "tools/list" and is_a_listing(reply.get("result")):
            self._note_tools(reply["result"])
        elif method == "initialize" and "result" in reply:
            self.version = get_object(reply, "result").get("protocolVersion")
        elif method == "initialize" and self.version is None:
            self._forget(self.opening)
            self.opening = None

    def end_request(self, request_id: RequestId) -> None:
        """Forget a request that has been answered or cancelled."""
        self._lists_by_listen.pop(request_id, None)
        self._forget(self.listens.pop(request_id, None))

    def announcements(self, kind: str, *, even_unasked: bool = False) -> list[Frame]:
        """Return the notifications that tell the client that one of its lists has changed.

        A modern client is told once for each of its subscriptions. If it has none, it is told only with `even_unasked`.
        """
        method = f"notifications/{kind}/list_changed"
        stamped = [
            Frame.from_message(notification(method, {"_meta": {versions.SUBSCRIPTION_KEY: listen_id}}))
            for listen_id, lists in self._lists_by_listen.items()
            if kind in lists
        ]
        if stamped:
            return stamped
        has_begun = self.version is not None or kind in self.listed
        if even_unasked or (has_begun and not self._is_modern):
            return [Frame.from_message(notification(method))]
        return []

    def _note_tools(self, page: Message) -> None:
        if self._tool_names is None:
            self._tool_names = set()
        for tool in filter(has_a_name, page["tools"]):
            if self._tool_name_chars > _MAX_KEPT_CHARS:
                return
            if tool["name"] not in self._tool_names:
                self._tool_names.add(tool["name"])
                self._tool_name_chars += len(tool["name"]) + _ITEM_OVERHEAD_CHARS

    def _note_listen(self, listen: Message, wanted: Message) -> None:
        self._lists_by_listen[listen["id"]] = [kind for kind in versions.LISTS if wanted.get(f"{kind}ListChanged")]
        text = self._keep(listen, self.listens.pop(listen["id"], None))
        if text:
            self.listens[listen["id"]] = text

    def _keep(self, message: Message, replaced: str | None) -> str | None:
        """Return a message's text, or None if there is no room for it."""
        self._forget(replaced)
        text = write(message)
        if not isinstance(text, str) or self._kept_chars + len(text) > _MAX_KEPT_CHARS:
            self.is_complete = False
            return None
        self._kept_chars += len(text) + _ITEM_OVERHEAD_CHARS
        return text

    def _forget(self, text: str | None) -> None:
        if text:
            self._kept_chars -= len(text) + _ITEM_OVERHEAD_CHARS
