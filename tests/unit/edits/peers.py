"""A server for the fake backend, and a client that keeps all that it is sent.

The server's arguments say how it behaves:

--modern      it speaks MCP 2026-07-28
--old         it speaks MCP 2024-11-05
--one-thread  it reads nothing while it runs a call
--fragile     it dies of any method but those of the handshake and of tools
--lock        it exits at its start if another process runs

Its tool `work` takes `seconds`, reports progress `every` so many seconds, and with `ask` first asks the client. After
`freeze` it reads and answers nothing. Its method `slow` takes five seconds.
"""

import asyncio
import itertools
import json

from boxd.errors import BoxdError
from boxd.protocol import versions
from boxd.registry.agents import Caller
from boxd.relay.connection import Client

TOOLS_CHANGED = "notifications/tools/list_changed"
_SAFE_METHODS = ("initialize", "notifications/initialized", "tools/list", "tools/call")


class ScriptedServer:
    def __init__(self, process, backend):
        self._process = process
        self._is_locked_out = "--lock" in process.argv and bool(backend.running)
        self._answers = {}
        process.tools = [{"name": name, "inputSchema": {"type": "object"}} for name in ("work", "other", "freeze")]

    async def serve(self):
        if self._is_locked_out:
            return 1
        tasks = []
        try:
            while line := await self._process.read_line():
                message = json.loads(line)
                self._process.received.append(message)
                if "method" not in message:
                    self._answers.pop(message["id"]).set_result(message["result"])
                elif "--fragile" in self._process.argv and message["method"] not in _SAFE_METHODS:
                    return 1
                elif "--one-thread" in self._process.argv or (message.get("params") or {}).get("name") == "freeze":
                    await self._answer(message)
                else:
                    tasks.append(asyncio.create_task(self._answer(message)))
            return 0
        finally:
            for task in tasks:
                task.cancel()

    def _write(self, **message):
        self._process.write_line(json.dumps({"jsonrpc": "2.0", **message}))

    async def _answer(self, request):
        if "id" not in request:
            return
        argv = self._process.argv
        capabilities = {"tools": {"listChanged": True}, "resources": {"subscribe": True}}
        result = {}
        match request["method"]:
            case "server/discover" if "--modern" in argv:
                result = {"supportedVersions": [versions.MODERN], "capabilities": capabilities}
            case "server/discover":
                self._write(id=request["id"], error={"code": -32601, "message": "Method not found"})
                return
            case "initialize":
                version = "2024-11-05" if "--old" in argv else "2025-11-25"
                result = {"protocolVersion": version, "capabilities": capabilities}
            case versions.LISTEN:
                stamp = {"_meta": {versions.SUBSCRIPTION_KEY: request["id"]}}
                self._write(method="notifications/subscriptions/acknowledged", params=stamp)
                return
            case "tools/list":
                result = {"tools": self._process.tools}
            case "slow":
                await asyncio.sleep(5)
            case "resources/list":
                result = {"resources": []}
            case "resources/templates/list":
                result = {"resourceTemplates": []}
            case "tools/call":
                result = await self._call(request["params"])
        self._write(id=request["id"], result=result)

    async def _call(self, params):
        if params["name"] == "freeze":
            await asyncio.Event().wait()
        arguments = params.get("arguments", {})
        result = {"content": [], "process": self._process.number}
        if arguments.get("ask") and "--one-thread" in self._process.argv:
            self._write(id=0, method="elicitation/create", params={})
            while "method" in json.loads(await self._process.read_line()):
                pass
        elif arguments.get("ask"):
            self._answers[0] = asyncio.get_running_loop().create_future()
            self._write(id=0, method="elicitation/create", params={"from": self._process.number})
            result["answer"] = await self._answers[0]

        seconds = arguments.get("seconds", 0)
        every = arguments.get("every")
        while every and seconds > every:
            await asyncio.sleep(every)
            seconds -= every
            self._write(method="notifications/progress", params={"progressToken": 0, "progress": 1})
        await asyncio.sleep(seconds)
        return result


class RecordingClient(Client):
    """A client of the relay. Each request gives a future of its whole reply."""

    def __init__(self, rig, name, agent, *, is_modern):
        # All that it was sent but the replies that it waited for.
        self.unasked = []
        self._is_modern = is_modern
        self._outbox = asyncio.Queue()
        self._replies = {}
        self._ids = itertools.count(1)
        # It gives the error with which the daemon ended the connection.
        self.relaying = asyncio.create_task(self._relay(rig, name, Caller(agent=agent)))

    @property
    def changes(self):
        return [message for message in self.unasked if message.get("method") == TOOLS_CHANGED]

    async def receive(self):
        return await self._outbox.get()

    async def send(self, frame):
        for message in frame.messages:
            if "method" not in message and message["id"] in self._replies:
                self._replies.pop(message["id"]).set_result(message)
            else:
                self.unasked.append(message)

    def write(self, **message):
        self._outbox.put_nowait(json.dumps({"jsonrpc": "2.0", **message}))

    def request(self, method, **params):
        self.last_id = next(self._ids)
        self._replies[self.last_id] = asyncio.get_running_loop().create_future()
        if self._is_modern:
            params["_meta"] = versions.ENVELOPE
        self.write(id=self.last_id, method=method, params=params)
        return self._replies[self.last_id]

    def call(self, tool="work", **arguments):
        return self.request("tools/call", name=tool, arguments=arguments)

    async def process(self):
        """The number of the process that takes a call now."""
        return (await self.call())["result"]["process"]

    async def tools(self):
        return [tool["name"] for tool in (await self.request("tools/list"))["result"]["tools"]]

    async def leave(self):
        self._outbox.put_nowait(None)
        await self.relaying

    async def _relay(self, rig, name, caller):
        try:
            async with rig.services.connector.connect(name, caller) as connection:
                self.connection = connection
                return await connection.run(self)
        except BoxdError as error:
            return error


def error_of(reply):
    return reply["error"]["data"]
