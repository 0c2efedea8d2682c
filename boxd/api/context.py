"""What the routes are given: the daemon's parts, the caller's rights, and the request's values."""

import unicodedata
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, TypeVar

from fastapi import Depends, Request
from pydantic import ValidationError
from starlette.requests import HTTPConnection

from boxd.api.callers import Callers
from boxd.errors import ForbiddenError, InvalidRequestError, MessageTooLargeError
from boxd.runtime.runtime import Runtime
from boxd.spec.config import MEGABYTE
from boxd.spec.model import Model, describe
from boxd.spec.raw import read_json
from boxd.store import Store

M = TypeVar("M", bound=Model)


@dataclass(frozen=True)
class Services:
    runtime: Runtime
    store: Store
    config_file: Path
    reload: Callable[[], Awaitable[list[str]]]
    shut_down: Callable[[], None]
    callers: Callers = field(default_factory=Callers)


# These are coroutines because FastAPI would run plain functions in a thread.
async def _services(connection: HTTPConnection) -> Services:
    services: Services = connection.app.state.services
    return services


async def _runtime(connection: HTTPConnection) -> Runtime:
    return (await _services(connection)).runtime


async def _is_admin(connection: HTTPConnection) -> bool:
    return bool(connection.scope["state"].get("scope") == "admin")


async def _admins_only(connection: HTTPConnection) -> None:
    if not await _is_admin(connection):
        raise ForbiddenError(
            "This token can only list and use saved servers.", "Use one made with `boxd token create NAME --admin`."
        )


async def _reads_metrics(connection: HTTPConnection) -> None:
    if connection.scope["state"].get("scope") not in ("admin", "metrics"):
        raise ForbiddenError("This token cannot read metrics.", "Use one made with `boxd token create NAME --metrics`.")


async def _name(name: str) -> str:
    return unicodedata.normalize("NFC", name)


async def _usable_name(connection: HTTPConnection, name: Annotated[str, Depends(_name)]) -> str:
    if not (await _runtime(connection)).servers.is_saved(name):
        await _admins_only(connection)
    return name


async def _json_body(request: Request) -> object:
    limit, body = (await _runtime(request)).config().limits.max_body_mb, bytearray()

    def check(size: int) -> None:
        if size > limit * MEGABYTE:
            raise MessageTooLargeError(
                f"The request's body is larger than limits.max_body_mb ({limit} MB).",
                "Put large data in a file, or raise that limit in boxd.toml.",
                phase="policy",
            )

    check(int(request.headers.get("content-length", 0)))
    async for chunk in request.stream():
        body += chunk
        check(len(body))
    return read_json(bytes(body) or b"{}")


def parse_body(model: type[M], body: object) -> M:
    try:
        return model.model_validate(body)
    except ValidationError as error:
        raise InvalidRequestError(describe(error), "Correct that field and send it again.") from None


Daemon = Annotated[Services, Depends(_services)]
TheRuntime = Annotated[Runtime, Depends(_runtime)]
IsAdmin = Annotated[bool, Depends(_is_admin)]
Name = Annotated[str, Depends(_name)]
UsableName = Annotated[str, Depends(_usable_name)]
Body = Annotated[object, Depends(_json_body)]
ADMINS_ONLY = [Depends(_admins_only)]
READS_METRICS = [Depends(_reads_metrics)]


def takes(model: str) -> dict[str, object]:
    """Describes a `Body` in OpenAPI. Bodies are read by hand so that they are bounded and never echoed in errors."""
    return {"requestBody": {"content": {"application/json": {"schema": {"$ref": f"#/components/schemas/{model}"}}}}}
