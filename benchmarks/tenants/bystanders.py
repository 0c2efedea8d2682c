"""The admin and the console, who are at work while a tenant misbehaves."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable

from tests.support.tenants.clients import HttpClient, Login

_EDIT_PAUSE_SEC = 0.5
_POLL_PAUSE_SEC = 2
# What the console's pages poll, and what Prometheus does.
_POLLED = ("/v1/servers?details=true", "/v1/agents", "/v1/sessions", "/v1/calls?tail=200", "/metrics", "/readyz")


class Operators:
    """An admin who keeps editing, and a console that keeps polling. They come over TCP, and note their errors."""

    def __init__(self, admin: Login) -> None:
        self.errors: list[str] = []
        self._admin = admin
        self._numbers = itertools.count(1)

    async def run(self) -> None:
        """Go on until cancelled."""
        await asyncio.gather(self._repeat(self._edit, _EDIT_PAUSE_SEC), self._repeat(self._poll, _POLL_PAUSE_SEC))

    async def _repeat(self, step: Callable[[HttpClient], Awaitable[None]], pause_sec: float) -> None:
        while True:
            try:
                # A new connection each time shows that an admin can always get in.
                async with self._admin.http() as http:
                    await step(http)
            except Exception as error:
                self.errors.append(f"{step.__name__}: {error!r}")
            await asyncio.sleep(pause_sec)

    async def _edit(self, http: HttpClient) -> None:
        number = next(self._numbers)
        # The quiet tenant is using this server, and must not notice.
        switches = {"tool_timeout_sec": 100 + number % 100, "disabled_tools": [f"tool_{number % 19}"]}
        await http.ask("PATCH", "/v1/servers/server0", switches)
        await http.ask("PATCH", "/v1/agents/agent3", {"servers": {"server9": {"env": {"API_KEY": f"key-{number}"}}}})

    async def _poll(self, http: HttpClient) -> None:
        for path in _POLLED:
            await http.ask("GET", path)
