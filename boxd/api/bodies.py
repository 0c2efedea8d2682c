"""Reads the bodies of requests.

FastAPI is not left to do this. It would read a body of any size, and its errors would quote the values, which may be
secrets.
"""

import asyncio
from collections.abc import AsyncIterator
from typing import Annotated, Literal, TypeVar

from fastapi import Depends, Request
from pydantic import ValidationError
from starlette.requests import ClientDisconnect

from boxd.api.buffered_http import request_holding
from boxd.api.services import services_of
from boxd.api.trace_headers import context_of_call, with_header_context
from boxd.errors import InvalidRequestError, MessageTooLargeError
from boxd.model.base import Model, describe
from boxd.model.config import MEGABYTE
from boxd.model.raw import read_json
from boxd.protocol.envelopes import call_builder, whole_builder
from boxd.protocol.long_text import MAX_SHORT_BYTES, VALUE_BYTES, Bulk, LongText, is_an_object
from boxd.protocol.messages import Message, get_object, is_request, pieces_of, set_trace_context, weight_of, write
from boxd.protocol.pieces import PIECE_BYTES
from boxd.protocol.text_reader import MAX_WHOLE_VALUES, LongReader, excess_error, too_many_values, without_bulk
from boxd.protocol.trace_context import TRACE_KEYS

ModelT = TypeVar("ModelT", bound=Model)
# The body of a request for MCP. A long one has been read as it arrived.
McpBody = bytes | LongText
_SizeSetting = Literal["max_body_mb", "max_message_mb"]


async def read_message_body(request: Request) -> bytes:
    """Read a body that may be as large as an MCP message."""
    return await _read_within_limit(request, "max_message_mb")


async def read_mcp_body(request: Request, *, is_parsed_whole: bool = False) -> McpBody:
    """Read a posted MCP message, and add the trace context of its headers.

    If it `is_parsed_whole`, it has no `Bulk`, and one with very many values is refused. The arguments of a long call
    are then in `request.state.long_arguments`, and not in the message.
    """
    body = await _read_message(request, LongReader(for_a_client=False))
    if isinstance(body, bytes):
        return with_header_context(request.headers, body)

    text = body.finish()
    if text.excess:
        raise excess_error(text, "client")
    if body.has_bad_utf8:
        text.messages = None
    if not text.messages or text.is_batch:
        return text

    message = text.messages[0]
    if is_request(message) and not TRACE_KEYS.isdisjoint(request.headers):
        set_trace_context(message, context_of_call(request.headers, message.get("params")))
        text.pieces = pieces_of(write(message))
    if is_parsed_whole:
        if text.had_odd_numbers:
            raise InvalidRequestError("JSON has no NaN and no Infinity.", "Correct it and send it again.")
        whole = await _prepare_for_the_sdk(request, message)
        text.messages = [whole]
        text.pieces = pieces_of(write(whole))
    return text


async def _prepare_for_the_sdk(request: Request, message: Message) -> Message:
    """Return a message that has no `Bulk`. A call's large arguments are left in the request's state instead."""
    params = get_object(message, "params")
    arguments = params.get("arguments")
    if message.get("method") == "tools/call" and is_an_object(arguments):
        request.state.long_arguments = arguments
        params["arguments"] = {}
    return await without_bulk(message)


async def read_call_body(request: Request, *, keeps_bulk: bool = False) -> object:
    """Read and parse the JSON of a tool's call, which may be much larger than any other.

    With `keeps_bulk`, its large arguments are not parsed. Without, a body that has very many values is refused.
    """
    builder_for = call_builder if keeps_bulk else whole_builder
    reader = LongReader(for_a_client=False, builder_for=builder_for, finds_repeated_keys=True)
    body = await _read_message(request, reader, None if keeps_bulk else MAX_WHOLE_VALUES)
    if isinstance(body, bytes):
        return read_json(body, InvalidRequestError)

    if not keeps_bulk:
        request_holding().add(body.size + VALUE_BYTES * body.values)
    value = body.finish_value()
    if value is None or body.has_bad_utf8 or body.had_odd_numbers or body.tally.excess:
        raise InvalidRequestError("That is not valid JSON.", "Correct it and send it again.")
    if body.tally.has_repeated_keys:
        raise InvalidRequestError("A key appears twice in one object.", "Correct it and send it again.")
    if isinstance(value, dict) and isinstance(value.get("arguments"), Bulk):
        # They have too many keys to be told apart, and the catalog goes through those.
        return await without_bulk(value)
    return value


async def _read_message(request: Request, long_reader: LongReader, max_values: int | None = None) -> bytes | LongReader:
    """Return a short body, or else the reader once it has been fed all of a long one."""
    holding = request_holding()
    start = b""
    async for chunk in _stream_within_limit(request, "max_message_mb"):
        if not long_reader.size and len(start) + len(chunk) <= MAX_SHORT_BYTES:
            start += chunk
            continue
        unread = start + chunk
        start = b""
        for position in range(0, len(unread), PIECE_BYTES):
            long_reader.feed(unread[position : position + PIECE_BYTES])
            if max_values and long_reader.values > max_values:
                raise too_many_values(max_values)
            holding.set(long_reader.held_bytes)
            await asyncio.sleep(0)

    if long_reader.size:
        return long_reader
    holding.set(weight_of(start.decode("latin-1")))
    return start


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


async def _read_within_limit(request: Request, setting: _SizeSetting) -> bytes:
    body = bytearray()
    async for chunk in _stream_within_limit(request, setting):
        body += chunk
        request_holding().set(len(body))
    return bytes(body)


async def _stream_within_limit(request: Request, setting: _SizeSetting) -> AsyncIterator[bytes]:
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
    size = 0
    try:
        async for chunk in request.stream():
            size += len(chunk)
            check_size(size)
            yield chunk
    except ClientDisconnect:
        raise InvalidRequestError("The client hung up before the end of its request.", "Send it again.") from None
