"""The `Box` class, which has a method for each route that manages the daemon."""

import logging
import os
from collections.abc import AsyncGenerator, Iterable, Mapping
from typing import Any, Self

from . import _http
from ._address import Address, query, route
from ._errors import BoxError

Json = dict[str, Any]

# Proxies often end a request that has had no reply for 30 seconds.
_LOGIN_POLL_SEC = 25

logger = logging.getLogger("boxd.client")


class Box:
    """Manages a daemon's servers and agents, and lists and calls their tools. Every method raises BoxError.

    Without `url`, it uses the first of these daemons that applies:

    1. The one at BOXD_URL.
    2. The one whose home is BOXD_HOME. It is started if it is not running.
    3. The system's service, if the user may open its socket.
    4. The user's personal daemon. It is started if it is not running.

    Each request has a connection of its own, so there is nothing to close, and `async with` is optional.
    """

    def __init__(self, url: str | None = None, token: str | None = None) -> None:
        self._address = Address.find(url, token)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        return None

    async def servers(self) -> list[Json]:
        """Return every saved server, each in the form that `get` returns."""
        return await self._get_list("/v1/servers", "servers")

    async def get(self, name: str) -> Json:
        """Return a server's spec, with its `name` and `status`.

        The values in `env` are hidden. If they are passed back to `put` like that, it keeps the stored ones.
        """
        return await self._request_object("GET", route("servers", name))

    async def put(self, name: str, spec: Mapping[str, Any]) -> Json:
        """Save a server, or replace it."""
        return await self._request_object("PUT", route("servers", name), dict(spec))

    async def patch(self, name: str, changes: Mapping[str, Any]) -> Json:
        """Change part of a spec. Objects merge, None removes a key, and anything else replaces."""
        return await self._request_object("PATCH", route("servers", name), dict(changes))

    async def add_bundle(self, file: str | os.PathLike[str]) -> str:
        """Give the daemon an .mcpb file to store, and return the digest by which `box.bundle` names it."""
        try:
            with open(file, "rb") as content:
                reply = await self._request_object("POST", "/v1/bundles", content)
        except OSError as error:
            message = f"Cannot read {os.fspath(file)!r}: {error.strerror}."
            raise BoxError("invalid_request", "policy", message, "Check the path and its permissions.") from None
        return str(reply["digest"])

    async def remove(self, name: str) -> None:
        """Stop a server's processes and delete the server."""
        await _http.request(self._address, "DELETE", route("servers", name))

    async def prepare(self, name: str, *, on_progress: _http.ProgressCallback | None = None) -> None:
        """Get the image and install the dependencies now, so that the first client need not wait."""
        await _http.follow(self._address, f"{route('servers', name)}/prepare", on_progress)

    async def update(self, name: str, *, on_progress: _http.ProgressCallback | None = None) -> None:
        """Resolve the dependencies afresh. If the server does not start on them, it keeps the old ones."""
        await _http.follow(self._address, f"{route('servers', name)}/update", on_progress)

    async def preview_install(self, source: str | Mapping[str, str], **choices: Any) -> Json:
        """Return what a published server asks for, and once that is answered, its `spec` and the proposed `grants`.

        `source` is a name in the registry, as NAME[@VERSION], or `{"server_json": TEXT}` or `{"bundle": DIGEST}`.
        The `choices` are the route's other keys, such as `name`, `version`, `use`, `answers` and `options`.
        """
        return await self._request_object("POST", "/v1/installs/preview", _install_body(source, choices))

    async def install(self, source: str | Mapping[str, str], **choices: Any) -> Json:
        """Save a published server with its secrets, and return it. It also takes a preview's `digest` and `grants`."""
        return await self._request_object("POST", "/v1/installs", _install_body(source, choices))

    async def check_versions(self) -> list[Json]:
        """Ask the registry for the `latest` version of each server that was installed from it."""
        return await self._get_list("/v1/installs/versions", "servers")

    async def preview_upgrade(self, name: str, **choices: Any) -> Json:
        """Return the version that an installed server would get, and what that newly asks for."""
        return await self._request_object("POST", f"{route('servers', name)}/upgrade/preview", choices)

    async def upgrade(self, name: str, *, on_progress: _http.ProgressCallback | None = None, **choices: Any) -> Json:
        """Try the newer version of an installed server, and return whether it `is_switched`, and its tools' `changes`.

        If there are changes, it switches only with their `tools_digest` as `accept_tools`, or with "any".
        """
        return await _http.follow(self._address, f"{route('servers', name)}/upgrade", on_progress, choices)

    async def restart(self, name: str) -> int:
        """Stop the server's processes, and return how many there were. The next use starts a new one."""
        reply = await self._request_object("POST", f"{route('servers', name)}/restart")
        return int(reply["stopped"])

    async def logs(self, name: str, *, tail: int = 200) -> list[Json]:
        """Return the last lines of the server's log, each with its `time`, `source` and `text`."""
        return await self._get_list(f"{route('servers', name)}/logs?tail={tail:d}", "logs")

    def follow_logs(self, name: str, *, tail: int = 200) -> AsyncGenerator[Json]:
        """Yield the lines that `logs` returns, and then each new line as it is written."""
        return _http.json_lines(self._address, "GET", f"{route('servers', name)}/logs?tail={tail:d}&follow=true")

    async def search(self, words: str, *, limit: int = 20, offset: int = 0, refresh: bool = False) -> Json:
        """Find servers in the MCP registry. Return a page of `entries`, with their `total` and the `next_offset`.

        Here and in `versions` and `entry`, `stale` is set if the registry has failed and the answer is an earlier one.
        """
        options = query(words=words, limit=limit, offset=offset, refresh=refresh)
        return await self._request_object("GET", f"/v1/registry/search{options}")

    async def versions(self, name: str, *, limit: int = 20, offset: int = 0, refresh: bool = False) -> Json:
        """Return the versions of a server in the MCP registry, newest first, in the form that `search` returns."""
        options = query(name=name, limit=limit, offset=offset, refresh=refresh)
        return await self._request_object("GET", f"/v1/registry/versions{options}")

    async def entry(self, name: str, version: str | None = None, *, refresh: bool = False) -> Json:
        """Return a server in the MCP registry, with its `status` and the `options` for installing it."""
        options = query(name=name, version=version, refresh=refresh)
        return await self._request_object("GET", f"/v1/registry/entry{options}")

    async def sessions(self) -> list[Json]:
        """Return the open sessions with their `processes`, and the CPU and memory that each of them uses."""
        return await self._get_list("/v1/sessions", "sessions")

    async def tools(
        self,
        *,
        format: str = "mcp",
        agent: str | None = None,
        servers: Iterable[str] | None = None,
        wait: float | None = None,
    ) -> list[Json]:
        """Return the catalog's tools, ready to pass to the provider that `format` names.

        If a server is left out, a warning is logged.
        """
        catalog = await self.catalog(format=format, agent=agent, servers=servers, wait=wait)
        for warning in catalog["warnings"]:
            logger.warning("%s", _escape_unprintable(warning))
        return list(catalog["tools"])

    async def catalog(
        self,
        *,
        format: str = "mcp",
        agent: str | None = None,
        servers: Iterable[str] | None = None,
        wait: float | None = None,
    ) -> Json:
        """Return the catalog's `tools`, with the state of its `servers` and any `warnings`.

        `origins` gives the server of each tool, and whether that server is trusted.
        """
        options = query(format=format, agent=agent, servers=_join_names(servers), wait=wait)
        return await self._request_object("GET", f"/v1/tools{options}")

    async def call(
        self,
        tool: Any,
        arguments: Mapping[str, Any] | None = None,
        *,
        format: str = "mcp",
        agent: str | None = None,
        servers: Iterable[str] | None = None,
    ) -> Json:
        """Call a tool of the catalog by its name and arguments, and return the MCP result.

        With a provider's `format`, `tool` is the call as its model made it, as a dict or its SDK's object. The result
        is then in that provider's shape, and so is a failure of the call.
        """
        body = _call_body(tool, arguments, format)
        options = query(format=format, agent=agent, servers=_join_names(servers))
        return await self._request_object("POST", f"/v1/tools/call{options}", body)

    async def discover(self, name: str, *, agent: str | None = None) -> Json:
        """Drop the server's cached lists, and return its `tools`, `resources`, `resourceTemplates` and `prompts`."""
        return await self._request_object("POST", f"{route('servers', name)}/discover{query(agent=agent)}")

    async def changes(self, name: str) -> Json:
        """Return the `changes` to the server's tools that are held back, and their `digest`."""
        return await self._request_object("GET", f"{route('servers', name)}/trust")

    async def trust(self, name: str, *, digest: str | None = None) -> Json:
        """Accept the changes that `changes` returns. Given their `digest`, this fails if there have been more since."""
        return await self._request_object("POST", f"{route('servers', name)}/trust", {"digest": digest})

    async def calls(self, *, server: str | None = None, agent: str | None = None, tail: int = 200) -> list[Json]:
        """Return the most recent calls of tools."""
        return await self._get_list(f"/v1/calls{query(server=server, agent=agent, tail=tail)}", "calls")

    async def agents(self) -> list[Json]:
        """Return every agent, each in the form that `get_agent` returns."""
        return await self._get_list("/v1/agents", "agents")

    async def get_agent(self, name: str) -> Json:
        """Return an agent's spec.

        Its keys are hidden. If they are passed back to `put_agent` like that, it keeps the stored ones.
        """
        return await self._request_object("GET", route("agents", name))

    async def put_agent(self, name: str, spec: Mapping[str, Any]) -> Json:
        """Save an agent, or replace it."""
        return await self._request_object("PUT", route("agents", name), dict(spec))

    async def patch_agent(self, name: str, changes: Mapping[str, Any]) -> Json:
        """Change part of an agent's spec. The changes are merged as in `patch`."""
        return await self._request_object("PATCH", route("agents", name), dict(changes))

    async def remove_agent(self, name: str) -> None:
        """Delete an agent, and revoke its tokens."""
        await _http.request(self._address, "DELETE", route("agents", name))

    async def logins(self) -> list[Json]:
        """Return every login to a saved server, each in the form that `login_status` returns."""
        return await self._get_list("/v1/logins", "logins")

    async def login_status(self, name: str, *, agent: str | None = None) -> Json:
        """Return the `state` of the login to a remote server, and its `scopes`."""
        return await self._request_object("GET", f"{route('servers', name)}/login{query(agent=agent)}")

    async def start_login(
        self, name: str, *, agent: str | None = None, redirect_uri: str | None = None, scopes: Iterable[str] = ()
    ) -> Json:
        """Start a login, and return its `id` and the `url` to send the person to.

        If they come back to a `redirect_uri` of yours, call `finish_login`. Without one, the daemon's own page does.
        """
        body = {"redirect_uri": redirect_uri, "scopes": scopes.split() if isinstance(scopes, str) else list(scopes)}
        return await self._request_object("POST", f"{route('servers', name)}/login{query(agent=agent)}", body)

    async def finish_login(self, login_id: str, callback_url: str) -> Json:
        """Finish a login with the whole address that the browser came back to. The result is `login_status`'s."""
        return await self._request_object("POST", f"{route('logins', login_id)}/finish", {"callback_url": callback_url})

    async def wait_for_login(self, login_id: str) -> None:
        """Return once a login that was started has succeeded. It raises if the login fails or expires."""
        while True:
            login = await self._request_object("GET", f"{route('logins', login_id)}?wait={_LOGIN_POLL_SEC}")
            if login["done"]:
                return

    async def cancel_login(self, login_id: str) -> None:
        """Give up a login that was started, so that its address no longer works."""
        await _http.request(self._address, "DELETE", route("logins", login_id))

    async def logout(self, name: str, *, agent: str | None = None) -> Json:
        """Delete the login to a remote server, and return whether it `was_signed_in` and `was_revoked`."""
        return await self._request_object("DELETE", f"{route('servers', name)}/login{query(agent=agent)}")

    async def create_token(self, name: str, *, agent: str | None = None, expires_in_sec: float | None = None) -> str:
        """Create a token that can use the saved servers, and return it. With `agent`, it can use only that agent's.

        After `expires_in_sec` it is refused, and its connections are closed.
        """
        body = {"name": name, "agent": agent, "expires_in_sec": expires_in_sec}
        reply = await self._request_object("POST", "/v1/tokens", body)
        return str(reply["token"])

    async def remove_token(self, name: str) -> None:
        """Revoke a token."""
        await _http.request(self._address, "DELETE", route("tokens", name))

    async def _request_object(self, method: str, path: str, body: object = None) -> Json:
        return dict(await _http.request(self._address, method, path, body))

    async def _get_list(self, path: str, key: str) -> list[Json]:
        reply = await self._request_object("GET", path)
        return list(reply[key])


def _call_body(tool: Any, arguments: Mapping[str, Any] | None, format: str) -> Json:
    """Build the body of a tool call from the parameters of `Box.call`."""
    if format == "mcp" and isinstance(tool, str):
        return {"name": tool, "arguments": dict(arguments or {})}

    is_provider_call = format != "mcp" and not isinstance(tool, str) and arguments is None
    if not is_provider_call:
        hint = "Give a name and arguments, or a provider's call alone with its format."
        raise BoxError("invalid_request", "policy", f"That is not a call in the format {format!r}.", hint)

    if isinstance(tool, Mapping):
        return dict(tool)
    # The providers' SDKs give a call as a pydantic model.
    return dict(tool.model_dump(mode="json", by_alias=True, exclude_none=True))


def _escape_unprintable(text: str) -> str:
    """Escape a text that has control characters. A warning can quote a server, which must not control a terminal."""
    if text.isprintable():
        return text
    quoted = ascii(text)
    return quoted[1:-1]


def _join_names(servers: Iterable[str] | None) -> str | None:
    """Return the value of the `servers` parameter, which is names separated by commas."""
    if servers is None or isinstance(servers, str):
        return servers
    return ",".join(servers)


def _install_body(source: object, choices: Json) -> Json:
    if isinstance(source, Mapping):
        return {"source": dict(source), **choices}
    if not isinstance(source, str):
        hint = 'Give a name in the registry, {"server_json": TEXT} or {"bundle": DIGEST}.'
        raise BoxError("invalid_request", "policy", f"source: it cannot be a {type(source).__name__}.", hint)

    name, _, version = source.partition("@")
    if version and choices.get("version") not in (None, version):
        raise BoxError("invalid_request", "policy", "There are two versions.", "Give NAME@VERSION or `version`.")
    return {"source": {"registry": name}, **choices, "version": version or choices.get("version")}
