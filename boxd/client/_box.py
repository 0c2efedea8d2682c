from collections.abc import AsyncGenerator, Mapping
from typing import Any, Self

from . import _http
from ._address import Address, route

Json = dict[str, Any]


class Box:
    """Manages a daemon's servers. Every method raises BoxError.

    Without `url` the daemon is the one at BOXD_URL, else that of BOXD_HOME, else the system's service if the user
    may open its socket, else the user's own. That of a home, or the user's own, is started if it is not running.
    """

    def __init__(self, url: str | None = None, token: str | None = None) -> None:
        self._address = Address.find(url, token)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        return None

    async def servers(self) -> list[Json]:
        """Every saved server, each as `get` gives it."""
        return await self._list("/v1/servers", "servers")

    async def get(self, name: str) -> Json:
        """The spec, with its `name` and `status`. `env` values are hidden, and `put` keeps the hidden ones."""
        return dict(await _http.request(self._address, "GET", route("servers", name)))

    async def put(self, name: str, spec: Mapping[str, Any]) -> Json:
        """Save a server, or replace it."""
        return dict(await _http.request(self._address, "PUT", route("servers", name), dict(spec)))

    async def patch(self, name: str, changes: Mapping[str, Any]) -> Json:
        """Change part of a spec. Objects merge, None removes a key, and anything else replaces."""
        return dict(await _http.request(self._address, "PATCH", route("servers", name), dict(changes)))

    async def remove(self, name: str) -> None:
        await _http.request(self._address, "DELETE", route("servers", name))

    async def prepare(self, name: str, *, on_progress: _http.Progress | None = None) -> None:
        """Get the image and install the dependencies now, so that the first client need not wait."""
        await _http.follow(self._address, f"{route('servers', name)}/prepare", on_progress)

    async def update(self, name: str, *, on_progress: _http.Progress | None = None) -> None:
        """Resolve the dependencies afresh. If the server does not start on them, it keeps the old ones."""
        await _http.follow(self._address, f"{route('servers', name)}/update", on_progress)

    async def restart(self, name: str) -> int:
        """Stop the server's processes, and tell how many. A client gets a new one by connecting again."""
        return int((await _http.request(self._address, "POST", f"{route('servers', name)}/restart"))["stopped"])

    async def logs(self, name: str, *, tail: int = 200) -> list[Json]:
        """The last lines of the server's log, each with its `time`, `source` and `text`."""
        return await self._list(f"{route('servers', name)}/logs?tail={tail:d}", "logs")

    def follow_logs(self, name: str, *, tail: int = 200) -> AsyncGenerator[Json]:
        """Like `logs`, and then each new line."""
        return _http.json_lines(self._address, "GET", f"{route('servers', name)}/logs?tail={tail:d}&follow=true")

    async def sessions(self) -> list[Json]:
        """The sessions, each with its `processes`, and the CPU and memory of both."""
        return await self._list("/v1/sessions", "sessions")

    async def _list(self, path: str, key: str) -> list[Json]:
        return list((await _http.request(self._address, "GET", path))[key])
