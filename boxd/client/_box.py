import logging
from collections.abc import AsyncGenerator, Iterable, Mapping
from typing import Any, Self

from . import _http
from ._address import Address, query, route
from ._errors import BoxError

Json = dict[str, Any]

logger = logging.getLogger("boxd.client")


class Box:
    """Manages a daemon's servers and agents, and lists and calls their tools. Every method raises BoxError.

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
        return await self._ask("GET", route("servers", name))

    async def put(self, name: str, spec: Mapping[str, Any]) -> Json:
        """Save a server, or replace it."""
        return await self._ask("PUT", route("servers", name), dict(spec))

    async def patch(self, name: str, changes: Mapping[str, Any]) -> Json:
        """Change part of a spec. Objects merge, None removes a key, and anything else replaces."""
        return await self._ask("PATCH", route("servers", name), dict(changes))

    async def remove(self, name: str) -> None:
        await _http.request(self._address, "DELETE", route("servers", name))

    async def prepare(self, name: str, *, on_progress: _http.Progress | None = None) -> None:
        """Get the image and install the dependencies now, so that the first client need not wait."""
        await _http.follow(self._address, f"{route('servers', name)}/prepare", on_progress)

    async def update(self, name: str, *, on_progress: _http.Progress | None = None) -> None:
        """Resolve the dependencies afresh. If the server does not start on them, it keeps the old ones."""
        await _http.follow(self._address, f"{route('servers', name)}/update", on_progress)

    async def restart(self, name: str) -> int:
        """Stop the server's processes, and tell how many. The next use starts a new one."""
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

    async def tools(
        self,
        *,
        format: str = "mcp",
        agent: str | None = None,
        servers: Iterable[str] | None = None,
        wait: float | None = None,
    ) -> list[Json]:
        """The catalog's tools, ready to pass to that provider. A server that is left out is logged as a warning."""
        found = await self.catalog(format=format, agent=agent, servers=servers, wait=wait)
        for warning in found["warnings"]:
            logger.warning("%s", ascii(warning)[1:-1] if not warning.isprintable() else warning)
        return list(found["tools"])

    async def catalog(
        self,
        *,
        format: str = "mcp",
        agent: str | None = None,
        servers: Iterable[str] | None = None,
        wait: float | None = None,
    ) -> Json:
        """The `tools`, each one's server and trust in `origins`, the state of the `servers`, and `warnings`."""
        options = query(format=format, agent=agent, servers=_joined(servers), wait=wait)
        return await self._ask("GET", f"/v1/tools{options}")

    async def call(
        self,
        tool: Any,
        arguments: Mapping[str, Any] | None = None,
        *,
        format: str = "mcp",
        agent: str | None = None,
        servers: Iterable[str] | None = None,
    ) -> Json:
        """Run a tool of the catalog's, by its name and arguments, and give MCP's result.

        With a provider's `format`, `tool` is the call as its model made it, as a dict or its SDK's object. The result
        is then in that provider's shape, and so is a failure of the call.
        """
        if isinstance(tool, str) != (format == "mcp") or (arguments is not None and format != "mcp"):
            hint = "Give a name and arguments, or a provider's call alone with its format."
            raise BoxError("invalid_request", "policy", f"That is not a call in the format {format!r}.", hint)
        if isinstance(tool, str):
            tool = {"name": tool, "arguments": dict(arguments or {})}
        body = (
            dict(tool) if isinstance(tool, Mapping) else tool.model_dump(mode="json", by_alias=True, exclude_none=True)
        )
        return await self._ask(
            "POST", f"/v1/tools/call{query(format=format, agent=agent, servers=_joined(servers))}", body
        )

    async def discover(self, name: str, *, agent: str | None = None) -> Json:
        """Drop the server's cached lists, and give its `tools`, `resources`, `resourceTemplates` and `prompts`."""
        return await self._ask("POST", f"{route('servers', name)}/discover{query(agent=agent)}")

    async def changes(self, name: str) -> Json:
        """The `changes` to the server's tools that are held back, and their `digest`."""
        return await self._ask("GET", f"{route('servers', name)}/trust")

    async def trust(self, name: str, *, digest: str | None = None) -> Json:
        """Accept those changes. With their `digest`, it fails if there have been more since."""
        return await self._ask("POST", f"{route('servers', name)}/trust", {"digest": digest})

    async def calls(self, *, server: str | None = None, agent: str | None = None, tail: int = 200) -> list[Json]:
        """The last calls of tools."""
        return await self._list(f"/v1/calls{query(server=server, agent=agent, tail=tail)}", "calls")

    async def agents(self) -> list[Json]:
        return await self._list("/v1/agents", "agents")

    async def get_agent(self, name: str) -> Json:
        """Its keys are hidden, and `put_agent` keeps the hidden ones."""
        return await self._ask("GET", route("agents", name))

    async def put_agent(self, name: str, spec: Mapping[str, Any]) -> Json:
        return await self._ask("PUT", route("agents", name), dict(spec))

    async def patch_agent(self, name: str, changes: Mapping[str, Any]) -> Json:
        """It merges as `patch` does."""
        return await self._ask("PATCH", route("agents", name), dict(changes))

    async def remove_agent(self, name: str) -> None:
        """Its tokens are revoked too."""
        await _http.request(self._address, "DELETE", route("agents", name))

    async def create_token(self, name: str, *, agent: str | None = None) -> str:
        """A token that can use the saved servers, or with `agent` only that agent's."""
        return str((await self._ask("POST", "/v1/tokens", {"name": name, "agent": agent}))["token"])

    async def remove_token(self, name: str) -> None:
        await _http.request(self._address, "DELETE", route("tokens", name))

    async def _ask(self, method: str, path: str, body: object = None) -> Json:
        return dict(await _http.request(self._address, method, path, body))

    async def _list(self, path: str, key: str) -> list[Json]:
        return list((await _http.request(self._address, "GET", path))[key])


def _joined(servers: Iterable[str] | None) -> str | None:
    return servers if servers is None or isinstance(servers, str) else ",".join(servers)
