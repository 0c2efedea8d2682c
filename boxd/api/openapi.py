"""Describes the bodies of requests in the OpenAPI document."""

from boxd.model.base import Model

# Every model that a route takes.
BODIES: dict[str, type[Model]] = {}


def describe_body(model: type[Model]) -> dict[str, object]:
    """Return the `openapi_extra` of a route whose `JsonBody` is this model."""
    BODIES[model.__name__] = model
    schema = {"$ref": f"#/components/schemas/{model.__name__}"}
    return {"requestBody": {"content": {"application/json": {"schema": schema}}}}
