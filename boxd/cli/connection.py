"""The calls that only the command line makes, and that `Box` therefore does not promise."""

import asyncio
from collections.abc import Mapping
from typing import Any

from boxd.client._address import Address
from boxd.client._http import request


def ask(method: str, path: str, body: object = None, headers: Mapping[str, str] | None = None) -> Any:
    return asyncio.run(request(Address.find(None, None), method, path, body, headers))
