"""A tenant who does nothing wrong, and so must never get an error."""

import asyncio
import contextlib
import itertools
import time

from tests.support.harness import PATIENCE_SEC
from tests.support.tenants.clients import text_of

_CALL_PAUSE_SEC = 0.05
_START_PAUSE_SEC = 2


class Stopwatch:
    """Notes the longest of many waits. One that is cut short counts too, and one that hangs is an error."""

    def __init__(self):
        self.longest_sec = 0

    @contextlib.asynccontextmanager
    async def timing(self):
        began = time.monotonic()
        try:
            async with asyncio.timeout(PATIENCE_SEC):
                yield
        finally:
            self.longest_sec = max(self.longest_sec, time.monotonic() - began)


class QuietTenant:
    """Keeps using a server that has an `echo` tool, on every route, and notes its errors and its slowest call."""

    def __init__(self, login, agent, server):
        self.errors = []
        self.call_count = 0
        self.calls = Stopwatch()
        self.starts = Stopwatch()
        self._login = login
        self._agent = agent
        self._server = server
        self._texts = map(str, itertools.count())

    async def run(self):
        """Go on until cancelled."""
        ways = (self._call_on_one_websocket, self._call_over_http, self._start_processes)
        await asyncio.gather(*(self._keep_trying(way) for way in ways))

    async def _keep_trying(self, way):
        while True:
            try:
                await way()
            except Exception as error:
                self.errors.append(f"{way.__name__}: {error!r}")
                await asyncio.sleep(1)

    async def _echo(self, call):
        text = next(self._texts)
        async with self.calls.timing():
            assert await call(text) == text
        self.call_count += 1
        await asyncio.sleep(_CALL_PAUSE_SEC)

    async def _call_on_one_websocket(self):
        with await self._login.connect(self._server) as client:
            while True:
                await self._echo(lambda text: client.call("echo", text=text))

    async def _call_over_http(self):
        async with self._login.http() as http:
            session = await http.open_session(f"/v1/agents/{self._agent}/mcp")
            tool = f"mcp__{self._server}__echo"

            async def through_the_catalog(text):
                assert tool in (await http.ask("GET", "/v1/tools?format=openai&wait=60")).json()["origins"]
                return text_of(await http.call(self._server, "echo", text=text))

            async def through_the_session(text):
                return text_of(await session.request("tools/call", {"name": tool, "arguments": {"text": text}}))

            # The first call may have to start a process.
            async with self.starts.timing():
                await through_the_catalog("first")
            while True:
                await self._echo(through_the_catalog)
                await self._echo(through_the_session)

    async def _start_processes(self):
        while True:
            async with self.starts.timing():
                client = await self._login.connect(self._server)
            client.abort()
            await asyncio.sleep(_START_PAUSE_SEC)
