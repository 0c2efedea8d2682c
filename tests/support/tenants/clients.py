"""Asynchronous clients of one tenant, over TCP, on each of the routes that a platform uses."""

import itertools
import json
from dataclasses import dataclass

import httpx2
from websockets.asyncio.client import connect

from tests.support.harness import PATIENCE_SEC, RefusedError

PROTOCOL_VERSION = "2025-11-25"
INITIALIZE = {"protocolVersion": PROTOCOL_VERSION, "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}


def text_of(result):
    """The text of a tool's result. A result that says that the tool failed raises."""
    text = "".join(part["text"] for part in result["content"])
    if result.get("isError"):
        raise RefusedError({"code": "tool_failed", "message": text})
    return text


def _result_of(reply):
    if "error" in reply:
        raise RefusedError(reply["error"].get("data") or reply["error"])
    return reply["result"]


def _checked(reply):
    if reply.is_error:
        error = reply.json()["error"]
        raise RefusedError(error.get("data") or error)
    return reply


@dataclass(frozen=True)
class Login:
    """A daemon's TCP address, and a token for it. It can be handed to another process."""

    address: str
    token: str

    def http(self):
        return HttpClient(self)

    async def open_socket(self, server, **options):
        """A WebSocket to a server, on which nothing has been sent."""
        options = {"max_size": None, "ping_interval": None, "open_timeout": PATIENCE_SEC, "close_timeout": 1, **options}
        address = f"ws://{self.address}/v1/servers/{server}/ws?token={self.token}"
        return RelayClient(await connect(address, proxy=None, compression=None, **options))

    async def connect(self, server, **options):
        """A WebSocket to a server, after MCP's handshake."""
        client = await self.open_socket(server, **options)
        try:
            await client.request("initialize", INITIALIZE)
            await client.socket.send(json.dumps({"jsonrpc": "2.0", "method": "notifications/initialized"}))
        except BaseException:
            client.abort()
            raise
        return client


class RelayClient:
    """A client on the relay, which has one request open at a time."""

    def __init__(self, socket):
        self.socket = socket
        self._ids = itertools.count(1)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.abort()

    async def send(self, method, params):
        number = next(self._ids)
        await self.socket.send(json.dumps({"jsonrpc": "2.0", "id": number, "method": method, "params": params}))
        return number

    async def request(self, method, params):
        number = await self.send(method, params)
        while True:
            message = json.loads(await self.socket.recv())
            if message.get("id") == number and "method" not in message:
                return _result_of(message)

    async def call(self, tool, **arguments):
        return text_of(await self.request("tools/call", {"name": tool, "arguments": arguments}))

    def abort(self):
        self.socket.transport.abort()


class HttpClient(httpx2.AsyncClient):
    """A client of the HTTP routes. A reply with an error's status raises."""

    def __init__(self, login):
        super().__init__(
            base_url=f"http://{login.address}",
            headers={"Authorization": f"Bearer {login.token}", "Accept": "application/json, text/event-stream"},
            timeout=900,
            limits=httpx2.Limits(max_connections=None),
            trust_env=False,
        )

    async def ask(self, method, path, body=None, headers=None):
        return _checked(await self.request(method, path, json=body, headers=headers))

    async def call(self, server, tool, **arguments):
        """Call a tool through the catalog, and give its result."""
        reply = await self.ask("POST", "/v1/tools/call", {"name": f"mcp__{server}__{tool}", "arguments": arguments})
        return reply.json()

    async def open_session(self, path):
        """Open an MCP session over Streamable HTTP."""
        message = {"jsonrpc": "2.0", "id": 0, "method": "initialize", "params": INITIALIZE}
        reply = await self.ask("POST", path, message)
        headers = {"Mcp-Session-Id": reply.headers["Mcp-Session-Id"], "MCP-Protocol-Version": PROTOCOL_VERSION}
        await self.ask("POST", path, {"jsonrpc": "2.0", "method": "notifications/initialized"}, headers)
        return McpSession(self, path, headers)


@dataclass(frozen=True)
class McpSession:
    """An MCP session over Streamable HTTP."""

    http: HttpClient
    path: str
    headers: dict

    async def request_raw(self, method, params):
        message = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        reply = await self.http.ask("POST", self.path, message, self.headers)
        # The body is either the reply itself, or a stream of events whose last one is the reply.
        return reply.content.rpartition(b"\ndata: ")[2].removeprefix(b"data: ")

    async def request(self, method, params):
        return _result_of(json.loads(await self.request_raw(method, params)))

    async def listen(self):
        """Hold the session's stream of notifications open, as most clients do. It returns if the daemon ends it."""
        async with self.http.stream("GET", self.path, headers=self.headers, timeout=None) as stream:
            stream.raise_for_status()
            async for _ in stream.aiter_raw():
                pass
