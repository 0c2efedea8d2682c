"""The HTTP requests to one remote server: its headers and token, the redirects to follow, and bounds on replies."""

import asyncio
import contextlib
import ssl
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from http import HTTPStatus

import httpx2
from mcp.types import JSONRPCMessage

from boxd.diagnostics import GiveKey
from boxd.errors import BoxdError, RemoteFailedError
from boxd.logins import RequestTokens
from boxd.logins.sdk.network import PublicOnlyTransport
from boxd.policy.plan import RemotePlan
from boxd.protocol.long_text import in_writes
from boxd.protocol.messages import Text, pieces_of
from boxd.protocol.pieces import PIECE_BYTES
from boxd.protocol.text_reader import TextReader
from boxd.supervisor.buffers import Holding
from boxd.supervisor.remote.events import EventReader, StreamEvent
from boxd.supervisor.remote.stdio import as_json

CONNECT_TIMEOUT_SEC = 15
CHECK_THE_SERVER = "Check its url, and that it is up. Then try again."
EVENT_STREAM = "text/event-stream"
JSON = "application/json"

_MAX_REDIRECTS = 20
_TOO_LARGE = "a reply was far larger than limits.max_message_mb"


class MessageFailedError(Exception):
    """One HTTP request has failed. Others may still work, so the connection stays.

    What ends the whole connection is raised as RemoteFailedError instead.
    """

    def __init__(self, error: BoxdError) -> None:
        super().__init__(error.message)
        self.error = error


class BrokenConnectionError(MessageFailedError):
    """An HTTP request has failed because of the network, so another try may work."""


class RemoteHttp:
    """An HTTP client for one remote server. Its errors name only the host, since the URL may hold a key."""

    def __init__(
        self,
        plan: RemotePlan,
        tls: ssl.SSLContext,
        max_reply_bytes: int,
        holding: Holding,
        tokens: RequestTokens | None,
    ) -> None:
        self.url = plan.url
        self.host = plan.host
        self._header_names = list(plan.headers)
        self._max_reply_bytes = max_reply_bytes
        self._holding = holding
        self._tokens = tokens
        limits = httpx2.Limits(max_connections=None, max_keepalive_connections=20)
        public_only = PublicOnlyTransport(tls, limits, proxy_resolves=plan.proxy_resolves)
        self._client = httpx2.AsyncClient(
            transport=public_only if plan.is_public_only else None,
            # A compressed body could grow past any bound.
            headers={**plan.headers, "Accept-Encoding": "identity"},
            verify=tls,
            timeout=httpx2.Timeout(CONNECT_TIMEOUT_SEC, read=None),
            limits=limits,
            # These two are reached without the daemon's proxy.
            mounts={"all://localhost": None, "all://127.0.0.1": None},
        )

    async def aclose(self) -> None:
        await self._client.aclose()

    @contextlib.asynccontextmanager
    async def request(
        self, method: str, url: str, headers: Mapping[str, str], message: JSONRPCMessage | None = None
    ) -> AsyncIterator[httpx2.Response]:
        """Send a request, and give the response with its body unread.

        A failure of the network, here or while the block reads the body, is raised as BrokenConnectionError.
        A login that is missing fails only this request, so that a client can stay connected while a person logs in.
        """
        pieces = [] if message is None else pieces_of(as_json(message))
        size = sum(map(len, pieces))
        if pieces:
            headers = {**headers, "Content-Type": JSON, "Content-Length": str(size)}
        target = httpx2.URL(url)
        self._holding.add(size)
        try:
            token = await self._current_token()
            has_replaced_the_token = False
            for _ in range(_MAX_REDIRECTS):
                sent = {**headers, "Authorization": f"Bearer {token}"} if token else headers
                async with self._client.stream(method, target, headers=sent, content=_content(pieces)) as response:
                    replacement = await self._token_to_repeat_with(response, token, is_last_try=has_replaced_the_token)
                    if replacement:
                        token = replacement
                        has_replaced_the_token = True
                        continue
                    if response.headers.get("content-encoding", "identity") != "identity":
                        raise self.failure("compressed its reply, though it was asked not to")
                    if not response.has_redirect_location:
                        yield response
                        return
                    target = self._redirect_target(response)
        except httpx2.RequestError as error:
            raise BrokenConnectionError(connection_failure(self.host, error)) from None
        finally:
            self._holding.add(-size)
        raise self.failure("redirects in a loop")

    async def read_text(self, response: httpx2.Response) -> Text:
        """The whole body."""
        reader = TextReader(for_a_client=True)
        counted_bytes = 0
        try:
            async for piece in _in_pieces(response):
                reader.feed(piece)
                counted_bytes = self._count_instead(reader.size, counted_bytes)
            return reader.finish("replace")
        finally:
            self._holding.add(-counted_bytes)

    async def events(self, response: httpx2.Response) -> AsyncGenerator[StreamEvent]:
        """The events of a response that is an event stream."""
        if media_type(response) != EVENT_STREAM:
            raise MessageFailedError(self.failure("answered with something other than an event stream"))
        reader = EventReader()
        counted_bytes = 0
        try:
            async for piece in _in_pieces(response):
                events = deque(reader.feed(piece))
                size = max([reader.data_bytes, *(len(event.data) for event in events)])
                counted_bytes = self._count_instead(size, counted_bytes)
                while events:
                    yield events.popleft()
                counted_bytes = self._count_instead(reader.data_bytes, counted_bytes)
        finally:
            self._holding.add(-counted_bytes)

    def check_credentials(self, response: httpx2.Response, *, is_handshake: bool) -> None:
        """Raise if the server will take no request with these headers. After the handshake, 403 refuses just one."""
        status = response.status_code
        if status == HTTPStatus.UNAUTHORIZED or (status == HTTPStatus.FORBIDDEN and is_handshake):
            message = f"{self.host} refused the credentials (HTTP {status})."
            if self._tokens and "authorization" in response.request.headers:
                raise RemoteFailedError(message, "Check that the account which is logged in may use it.")
            if self._header_names:
                advice = f"It was sent {', '.join(self._header_names)}. Check that `headers` has a key that is valid"
                raise RemoteFailedError(message, f"{advice}, in the form that the server wants, such as `Bearer KEY`.")
            raise RemoteFailedError(message, fixes=[GiveKey()])

    def failure(self, what_it_did: str, hint: str = CHECK_THE_SERVER) -> RemoteFailedError:
        """An error whose message is a sentence about the server."""
        return RemoteFailedError(f"{self.host} {what_it_did}.", hint)

    async def _current_token(self) -> str | None:
        try:
            return await self._tokens.current() if self._tokens else None
        except BoxdError as error:
            raise MessageFailedError(error) from None

    async def _token_to_repeat_with(
        self, response: httpx2.Response, sent: str | None, *, is_last_try: bool
    ) -> str | None:
        """None unless the server has refused the request for its token, and there is another."""
        is_refused = response.status_code in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
        # The end of a session is not worth a refresh, for which a stop would have to wait.
        if not self._tokens or not is_refused or response.request.method == "DELETE":
            return None
        try:
            return await self._tokens.after_refusal(response, sent, is_last_try=is_last_try)
        except BoxdError as error:
            raise MessageFailedError(error) from None

    def _count_instead(self, size: int, counted_bytes: int) -> int:
        """Count the size that an unfinished reply has reached, and return it. Raises if that is too large."""
        if size > self._max_reply_bytes:
            raise MessageFailedError(connection_failure(self.host, _TOO_LARGE))
        self._holding.add(size - counted_bytes)
        return size

    def _redirect_target(self, response: httpx2.Response) -> httpx2.URL:
        """Raises unless the same request, headers and all, may be sent there."""
        source = response.request.url
        target = source.join(response.headers["location"])
        is_repeatable = response.request.method == "GET" or response.status_code in (
            HTTPStatus.TEMPORARY_REDIRECT,
            HTTPStatus.PERMANENT_REDIRECT,
        )
        if is_repeatable and (is_same_origin(source, target) or _is_upgrade_to_https(source, target)):
            return target
        raise self.failure(
            f"redirects to an address at {target.scheme}://{target.netloc.decode()}",
            "Headers follow no such redirect. Correct the url's scheme, host or last slash, if you trust that.",
        )


def _content(pieces: list[bytes]) -> bytes | AsyncIterator[bytes] | None:
    """Return a request's body as httpx takes it."""

    async def writes() -> AsyncIterator[bytes]:
        for write in in_writes(pieces):
            yield write.data
            await asyncio.sleep(0)

    return writes() if len(pieces) > 1 else next(iter(pieces), None)


async def _in_pieces(response: httpx2.Response) -> AsyncIterator[bytes]:
    """Give a response's body, and let the daemon's other work go on if it comes quickly."""
    async for chunk in response.aiter_bytes():
        for start in range(0, len(chunk), PIECE_BYTES):
            if start:
                await asyncio.sleep(0)
            yield chunk[start : start + PIECE_BYTES]


def connection_failure(host: str, cause: object) -> RemoteFailedError:
    """The error for a failure of the network, or another that boxd has no words of its own for."""
    reason = str(cause).removesuffix(".") or type(cause).__name__
    return RemoteFailedError(f"The connection to {host} failed: {reason}.", CHECK_THE_SERVER)


def media_type(response: httpx2.Response) -> str:
    content_type: str = response.headers.get("content-type", "")
    return content_type.partition(";")[0].strip().lower()


def is_same_origin(source: httpx2.URL, target: httpx2.URL) -> bool:
    """A login in the target counts as another origin, since it would replace the Authorization header."""
    return target.scheme == source.scheme and target.netloc == source.netloc and not target.userinfo


def _is_upgrade_to_https(source: httpx2.URL, target: httpx2.URL) -> bool:
    return source.port is None and is_same_origin(source.copy_with(scheme="https"), target)
