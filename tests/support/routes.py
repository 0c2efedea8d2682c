"""A plain client for each route that speaks MCP. Each reads replies as a strict parser does."""

import contextlib
import itertools
import json
import select
import subprocess
import tempfile

from pydantic_core import from_json

from boxd.protocol.versions import ENVELOPE, MODERN
from tests.support.harness import PATIENCE_SEC
from tests.support.stage import HELLO


def strictly(text):
    return from_json(text, allow_inf_nan=False)


class Route:
    """`prefix` is what the route puts before a tool's own name."""

    prefix = ""

    def __init__(self, era, capabilities):
        self.era = era
        self.events = []
        self._capabilities = capabilities or {}
        self._ids = itertools.count(1)

    def greet(self):
        if self.era == "legacy":
            self.ask("initialize", HELLO | {"capabilities": self._capabilities})
            self.exchange({"jsonrpc": "2.0", "method": "notifications/initialized"})
        return self

    def request(self, method, params):
        if self.era == "modern":
            params = params | {"_meta": ENVELOPE | {"io.modelcontextprotocol/clientCapabilities": self._capabilities}}
        return {"jsonrpc": "2.0", "id": next(self._ids), "method": method, "params": params}

    def ask(self, method, params):
        """The whole reply."""
        return self.exchange(self.request(method, params))

    def call(self, name, **arguments):
        return self.ask("tools/call", {"name": self.prefix + name, "arguments": arguments})

    def tools(self):
        """By their own names."""
        found = {}
        params = {}
        while True:
            page = self.ask("tools/list", params)["result"]
            found |= {each["name"].removeprefix(self.prefix): each for each in page["tools"]}
            if "nextCursor" not in page:
                return found
            params = {"cursor": page["nextCursor"]}


class Stream(Route):
    """A route on which messages come one after another."""

    def exchange(self, message):
        self.send(message)
        while "id" in message:
            received = strictly(self.receive())
            if received.get("id") == message["id"]:
                return received
            self.events.append(received)
        return None

    def wait_for(self, method):
        while not any(each.get("method") == method for each in self.events):
            self.events.append(strictly(self.receive()))
        return next(each for each in self.events if each.get("method") == method)


class Socket(Stream):
    def __init__(self, daemon, name, era="legacy", capabilities=None, token=None):
        super().__init__(era, capabilities)
        self._socket = daemon.connect(name, token).socket

    def send(self, message):
        self._socket.send(json.dumps(message))

    def receive(self):
        return self._socket.recv(PATIENCE_SEC)

    def close(self):
        self._socket.close()


class Run(Stream):
    """`boxd run NAME`."""

    def __init__(self, daemon, name, era="legacy", capabilities=None):
        super().__init__(era, capabilities)
        self._stack = contextlib.ExitStack()
        self._stderr = self._stack.enter_context(tempfile.NamedTemporaryFile())  # noqa: SIM115
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._stderr, "bufsize": 0}
        self._process = subprocess.Popen([*daemon.program, "run", name], env=daemon.env, **pipes)
        self._stack.enter_context(self._process)
        self._stack.callback(self._process.kill)

    def send(self, message):
        self._process.stdin.write(json.dumps(message).encode() + b"\n")

    def receive(self):
        assert select.select([self._process.stdout], [], [], PATIENCE_SEC)[0]
        return self._process.stdout.readline()

    def stderr(self):
        with open(self._stderr.name) as written:
            return written.read()

    def close(self):
        self._stack.close()


class Http(Route):
    def __init__(self, daemon, path, era="legacy", capabilities=None, prefix=""):
        super().__init__(era, capabilities)
        self.prefix = prefix
        self.path = path
        self._http = daemon.http
        self._session = {}

    def headers(self, message):
        headers = {"Accept": "application/json, text/event-stream", "Content-Type": "application/json"}
        if self.era == "legacy":
            return headers | self._session
        headers |= {"MCP-Protocol-Version": MODERN, "Mcp-Method": message["method"]}
        name = message["params"].get("name") or message["params"].get("uri")
        return headers | ({"Mcp-Name": name} if name else {})

    def exchange(self, message):
        reply = self._http.post(self.path, json=message, headers=self.headers(message), timeout=PATIENCE_SEC)
        if "mcp-session-id" in reply.headers:
            self._session = {"Mcp-Session-Id": reply.headers["mcp-session-id"]}
        if "id" not in message:
            return None
        if reply.headers["content-type"].startswith("application/json"):
            return strictly(reply.content)
        return strictly([line for line in reply.content.splitlines() if line.startswith(b"data:")][-1][len("data:") :])

    def close(self):
        if self._session:
            self._http.delete(self.path, headers=self._session)


def merged(daemon, name, era="legacy", capabilities=None):
    return Http(daemon, f"/v1/mcp?servers={name}", era, capabilities, f"mcp__{name}__")


def every_route(daemon, name):
    """Each route in turn, greeted, by a name for messages."""
    openers = {
        "relay": lambda: Socket(daemon, name),
        "modern relay": lambda: Socket(daemon, name, "modern"),
        "boxd run": lambda: Run(daemon, name),
        "own /mcp": lambda: Http(daemon, f"/v1/servers/{name}/mcp"),
        "own modern /mcp": lambda: Http(daemon, f"/v1/servers/{name}/mcp", "modern"),
        "/v1/mcp": lambda: merged(daemon, name),
        "modern /v1/mcp": lambda: merged(daemon, name, "modern"),
    }
    for label, opener in openers.items():
        with contextlib.closing(opener()) as route:
            yield label, route.greet()
