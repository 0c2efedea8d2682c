"""The calls that only the command line makes, and that `Box` therefore does not promise."""

import asyncio
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from boxd.client import BoxError
from boxd.client._address import Address
from boxd.client._http import request
from boxd.model.home import Home


def is_system_service() -> bool:
    return Address.find(None, None).socket == Home.system().socket


def ask(method: str, path: str, body: object = None, headers: Mapping[str, str] | None = None) -> Any:
    return asyncio.run(request(Address.find(None, None), method, path, body, headers))


def ask_if_running(method: str, path: str) -> Any:
    """Like `ask`, but it starts no daemon: where a home has none, it gives None. An empty reply is an empty object."""
    address = Address.find(None, None)
    try:
        return asyncio.run(request(replace(address, on_demand=False), method, path)) or {}
    except BoxError as error:
        if error.code != "daemon_unavailable" or not address.on_demand:
            raise
        return None
