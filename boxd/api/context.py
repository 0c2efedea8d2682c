"""What the routes are given: the daemon's parts, the caller's rights, and the request's values."""

import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from fastapi import Depends, Request
from starlette.requests import HTTPConnection

from boxd.errors import ForbiddenError, MessageTooLargeError
from boxd.runtime.runtime import Runtime
from boxd.spec.config import MEGABYTE
from boxd.spec.raw import read_json
from boxd.store import Store

MAX_BODY_MB = 1


@dataclass(frozen=True)
class Services:
    runtime: Runtime
    store: Store
    config_file: Path
    reload: Callable[[], None]
    shut_down: Callable[[], None]


# These are coroutines because FastAPI would run plain functions in a thread.
async def _services(connection: HTTPConnection) -> Services:
    services: Services = connection.app.state.services
    return services


async def _runtime(connection: HTTPConnection) -> Runtime:
    return (await _services(connection)).runtime


async def _is_admin(connection: HTTPConnection) -> bool:
    return connection.scope["state"].get("admin") is True


async def _admins_only(connection: HTTPConnection) -> None:
    if not await _is_admin(connection):
        raise ForbiddenError(
            "This token can only list and use saved servers.", "Use one made with `boxd token create NAME --admin`."
        )


async def _name(name: str) -> str:
    return unicodedata.normalize("NFC", name)


async def _usable_name(connection: HTTPConnection, name: Annotated[str, Depends(_name)]) -> str:
    if not (await _runtime(connection)).servers.is_saved(name):
        await _admins_only(connection)
    return name


async def _json_body(request: Request) -> object:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_MB * MEGABYTE:
            raise MessageTooLargeError(
                f"The request's body is larger than {MAX_BODY_MB} MB.", "Put large data in a file.", phase="policy"
            )
    return read_json(bytes(body) or b"{}")


Daemon = Annotated[Services, Depends(_services)]
TheRuntime = Annotated[Runtime, Depends(_runtime)]
IsAdmin = Annotated[bool, Depends(_is_admin)]
Name = Annotated[str, Depends(_name)]
UsableName = Annotated[str, Depends(_usable_name)]
Body = Annotated[object, Depends(_json_body)]
ADMINS_ONLY = [Depends(_admins_only)]


def takes(model: str) -> dict[str, object]:
    """Describes a `Body` in OpenAPI. Bodies are read by hand so that they are bounded and never echoed in errors."""
    return {"requestBody": {"content": {"application/json": {"schema": {"$ref": f"#/components/schemas/{model}"}}}}}
