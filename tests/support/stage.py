"""Sets up the server in servers/stage.py, and speaks to it over the relay or through the catalog."""

import contextlib
import json
import socket
import subprocess
import sys
from urllib.parse import urlencode

import httpx2

from boxd.protocol.versions import ENVELOPE
from tests.support.harness import PATIENCE_SEC, PROBE, RefusedError, eventually
from tests.support.ports import free_port

STAGE = PROBE.with_name("stage.py")
HELLO = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}


def tool(name, **more):
    return {"name": name, "inputSchema": {"type": "object"}, **more}


def add_stage(daemon, mode="legacy", name=None, *, project=None, box=None, **spec):
    project = project or daemon.project()
    (project / "stage.py").write_bytes(STAGE.read_bytes())
    box = {"host_path": str(project), **(box or {})}
    return daemon.add({"command": "python3", "args": ["stage.py", mode], "box": box, **spec}, name)


def add_changing(daemon, *tools, mode="legacy", box=None, **spec):
    """A server whose tools can change with no edit of its spec or source. Gives its name, and what changes them."""
    folder = daemon.project()

    def offer(*tools, **more):
        (folder / "next").write_text(json.dumps({"tools": tools, **more}))
        (folder / "next").replace(folder / "lists")

    offer(*tools)
    box = {"mounts": [str(folder)], **(box or {})}
    return add_stage(daemon, mode, env={"LISTS_FILE": str(folder / "lists")}, box=box, **spec), offer


def said(result):
    return json.loads(result["content"][0]["text"])


class Talker:
    """A client of one era, which keeps the notifications that come between its replies."""

    def __init__(self, peer, era="legacy", capabilities=None):
        self.peer, self.era, self.events = peer, era, []
        if era == "legacy":
            self.greeting = peer.request("initialize", HELLO | {"capabilities": capabilities or {}})
            self.tell("notifications/initialized", {})

    def send(self, number, method, params, **meta):
        meta |= ENVELOPE if self.era == "modern" else {}
        message = {"jsonrpc": "2.0", "id": number, "method": method, "params": params | {"_meta": meta}}
        self.peer.socket.send(json.dumps(message))

    def tell(self, method, params):
        self.peer.socket.send(json.dumps({"jsonrpc": "2.0", "method": method, "params": params}))

    def ask(self, method, params):
        self.send("ask", method, params)
        while (message := self.peer.receive()).get("id") != "ask":
            self.events.append(message)
        if "error" in message:
            raise RefusedError(message["error"].get("data") if message["error"]["code"] == -31000 else message["error"])
        return message["result"]

    def call(self, name, **arguments):
        return said(self.ask("tools/call", {"name": name, "arguments": arguments}))

    def heard(self):
        """All that has come since the last time. The server answers in order, so nothing is still on its way."""
        self.call("who")
        events, self.events = self.events, []
        return events


def catalog(daemon, **query):
    return daemon.request("GET", f"/v1/tools?{urlencode({'wait': PATIENCE_SEC} | query)}")


def names(daemon, **query):
    return [each["name"] for each in catalog(daemon, **query)["tools"]]


def run(daemon, name, arguments=None, **query):
    return daemon.request("POST", f"/v1/tools/call?{urlencode(query)}", {"name": name, "arguments": arguments or {}})


def starts(daemon):
    return sum(value for key, value in daemon.metrics().items() if key.startswith("boxd_process_starts_total"))


def over_tcp(daemon, token, kind=httpx2.Client):
    headers = {"Authorization": f"Bearer {token}"}
    return kind(base_url=f"http://{daemon.tcp}", headers=headers, trust_env=False, timeout=PATIENCE_SEC)


@contextlib.contextmanager
def serving(script, *args, port=None):
    """Runs a remote server, whose last argument is its port, and gives its URL."""
    port = port or free_port()

    def answers():
        with socket.socket() as link:
            return link.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen([sys.executable, script, *args, str(port)], stdout=subprocess.DEVNULL) as process:
        try:
            eventually(answers, PATIENCE_SEC)
            yield f"http://127.0.0.1:{port}/mcp"
        finally:
            process.kill()
