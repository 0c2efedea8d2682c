"""Reads the bodies of requests.

FastAPI is not left to do this. It would read a body of any size, and its errors would quote the values, which may be
secrets.
"""

from typing import Annotated, Literal, TypeVar

from fastapi import Depends, Request
from pydantic import ValidationError

from boxd.api.services import services_of
from boxd.errors import InvalidRequestError, MessageTooLargeError
from boxd.model.base import Model, describe
from boxd.model.config import MEGABYTE
from boxd.model.raw import read_json

ModelT = TypeVar("ModelT", bound=Model)


async def read_message_body(request: Request) -> bytes:
    """Read a body that holds an MCP message or a tool call, which may be much larger than any other."""
    return await _read_within_limit(request, "max_message_mb")


async def _read_json_body(request: Request) -> object:
    body = await _read_within_limit(request, "max_body_mb")
    return read_json(body or b"{}")


# The body as parsed JSON. An empty body counts as an empty object.
JsonBody = Annotated[object, Depends(_read_json_body)]
MessageBody = Annotated[bytes, Depends(read_message_body)]


def parse_body(model: type[ModelT], body: object) -> ModelT:
    """Validate a JSON body. The error names each wrong field, and quotes no value."""
    try:
        return model.model_validate(body)
    except ValidationError as error:
        raise InvalidRequestError(describe(error), "Correct that field and send it again.") from None


async def _read_within_limit(request: Request, setting: Literal["max_body_mb", "max_message_mb"]) -> bytes:
    limit_mb = getattr(services_of(request).config().limits, setting)

    def check_size(size: int) -> None:
        if size > limit_mb * MEGABYTE:
            raise MessageTooLargeError(
                f"The request's body is larger than limits.{setting} ({limit_mb} MB).",
                "Put large data in a file, or raise that limit in boxd.toml.",
                phase="policy",
            )

    check_size(int(request.headers.get("content-length", 0)))
    # A chunked body does not announce its length, so the size is checked as it arrives too.
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        check_size(len(body))
    return bytes(body)
