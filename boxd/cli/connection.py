"""Calls the routes that only the command line uses, and for which `Box` therefore has no method."""

import asyncio
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from boxd.client import Address, BoxError, follow, request, route
from boxd.model.home import Home


def find_daemon() -> Address:
    """Return the address of the daemon that this process's variables choose."""
    return Address.find(None, None)


def is_system_service() -> bool:
    """Return whether that daemon is the system's service, rather than a user's own or another machine's."""
    return find_daemon().socket == Home.system().socket


def ask(method: str, path: str, body: object = None, headers: Mapping[str, str] | None = None) -> Any:
    """Make a request, and return the reply's JSON. This starts a personal daemon if none runs."""
    return asyncio.run(request(find_daemon(), method, path, body, headers))


def ask_if_running(method: str, path: str) -> Any:
    """Like `ask`, but return None rather than start a personal daemon. An empty reply gives an empty dict."""
    address = find_daemon()
    try:
        reply = asyncio.run(request(replace(address, on_demand=False), method, path))
    except BoxError as error:
        if error.code == "daemon_unavailable" and address.on_demand:
            return None
        raise
    return reply or {}


def save_server(name: str, spec: Mapping[str, Any], *, only_new: bool) -> Any:
    """Save a spec, and return the server. With `only_new`, a name that is taken is a conflict."""
    headers = {"If-None-Match": "*"} if only_new else {}
    return ask("PUT", route("servers", name), spec, headers)


def try_spec(spec: Mapping[str, Any]) -> None:
    """Start a spec without saving it or pinning its tools. Raises BoxError if it does not work."""
    asyncio.run(follow(find_daemon(), "/v1/drafts/test", None, dict(spec)))


def fetch_outline(name: str) -> Any:
    """Return a saved server's spec with its keys hidden and its references to secrets shown."""
    return ask("GET", route("drafts/from", name))
