"""Describes the routes' bodies and replies in the OpenAPI document.

FastAPI can do this from a route's `response_model`. But it would then build a validator for each route when the daemon
starts, and run each reply through it. So here a route only refers to its types by name, and their schemas are made
when the document is first asked for.
"""

import inspect
from collections.abc import Callable, Sequence
from http import HTTPStatus
from types import UnionType
from typing import Any, Union, get_args, get_origin

from fastapi import APIRouter, Response
from fastapi.openapi.utils import get_openapi
from pydantic import TypeAdapter
from starlette.routing import BaseRoute

from boxd import __version__
from boxd.api.replies import JsonLines
from boxd.api.schemas.diagnostics import ErrorReply
from boxd.model.base import Model

_REFERENCE = "#/components/schemas/{model}"
_NO_BODY = "It is done, and the reply has no body."
_STREAM = "A stream with one JSON object a line. The schema is that of one line."

# Every class that `schema_of` has referred to, by its name.
_referenced_types: dict[str, type] = {}


class Router(APIRouter):
    """A router that describes each route's reply from its return annotation, such as `JsonReply[TokensReply]`.

    A route's `responses` can reword the description, and can add other statuses that have the same reply.
    """

    def add_api_route(self, path: str, endpoint: Callable[..., Any], **options: Any) -> None:
        reply = _describe_reply(inspect.signature(endpoint).return_annotation)
        status = options.get("status_code") or HTTPStatus.OK.value
        stated: dict[int, dict[str, Any]] = {status: {}} | (options.get("responses") or {})
        described = {code: reply | description for code, description in stated.items()}
        options["responses"] = {"default": describe_json(ErrorReply), **described}

        # With these two, FastAPI adds no description of its own.
        options["response_model"] = None
        options["response_class"] = Response
        super().add_api_route(path, endpoint, **options)


def describe_body(model: type[Model]) -> dict[str, object]:
    """Return the `openapi_extra` of a route whose `JsonBody` is this model."""
    return {"requestBody": {"content": {"application/json": {"schema": schema_of(model)}}}}


def describe_json(shape: type) -> dict[str, Any]:
    """Return OpenAPI's description of a response whose JSON has this shape."""
    return {"description": inspect.getdoc(shape), "content": {"application/json": {"schema": schema_of(shape)}}}


def schema_of(shape: Any) -> dict[str, Any]:
    """Return a schema that refers to a TypedDict or a model, or to any of a union of them."""
    if _is_union(shape):
        return {"anyOf": [schema_of(member) for member in get_args(shape)]}
    _referenced_types[shape.__name__] = shape
    return {"$ref": _REFERENCE.format(model=shape.__name__)}


def build_document(routes: Sequence[BaseRoute]) -> dict[str, Any]:
    """Return the OpenAPI document for these routes."""
    adapters = [(name, TypeAdapter[Any](shape)) for name, shape in _referenced_types.items()]
    _, definitions = TypeAdapter.json_schemas(
        [(name, "validation", adapter) for name, adapter in adapters], ref_template=_REFERENCE
    )

    document = get_openapi(title="boxd", version=__version__, routes=routes)
    document["components"] = {
        "schemas": definitions["$defs"],
        "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
    }
    document["security"] = [{"token": []}]
    return document


def _describe_reply(annotation: Any) -> dict[str, Any]:
    """Return OpenAPI's description of what a route with this return annotation sends when it succeeds."""
    if annotation is None:
        return {"description": _NO_BODY}

    reply_types = get_args(annotation) if _is_union(annotation) else (annotation,)
    descriptions = []
    content = {}
    for reply_type in reply_types:
        reply_class = get_origin(reply_type)
        if reply_class is None:  # It is a plain response, which the route describes itself in its `responses`.
            return {}
        (shape,) = get_args(reply_type)
        content[reply_class.media_type] = {"schema": schema_of(shape)}
        if reply_class is JsonLines:
            descriptions.append(_STREAM)
        elif not _is_union(shape):
            descriptions.append(inspect.cleandoc(shape.__doc__))
    return {"description": "\n\nOr: ".join(descriptions), "content": content}


def _is_union(annotation: object) -> bool:
    return get_origin(annotation) in (Union, UnionType)
