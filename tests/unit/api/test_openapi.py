"""The OpenAPI document describes every route and every reply."""

from dataclasses import fields

import pytest
from fastapi import FastAPI

from boxd.api.app import ROUTERS
from boxd.api.openapi import build_document
from boxd.api.schemas.diagnostics import FixJson
from boxd.api.schemas.servers import BoxJson, MountSpecJson, SpecJson
from boxd.console import console_routes
from boxd.diagnostics import FIX_CLASSES
from boxd.model.server import BoxOptions, MountSpec, ServerSpec
from tests.support.openapi import operations


@pytest.fixture(scope="module")
def document():
    app = FastAPI(responses={"default": {"description": "An error."}})
    for router in (*ROUTERS, *console_routes(lambda: "")):
        app.include_router(router)
    return build_document(app.routes)


def successes(document):
    """The responses below 300 of each operation. A WebSocket's is 101."""
    return {
        key: {int(status): reply for status, reply in operation["responses"].items() if status[0] in "12"}
        for key, operation in operations(document).items()
    }


def references_in(value):
    if isinstance(value, list):
        return {name for item in value for name in references_in(item)}
    if not isinstance(value, dict):
        return set()
    own = {value["$ref"].rpartition("/")[2]} if "$ref" in value else set()
    return own | references_in(list(value.values()))


def test_every_operation_says_what_it_does(document):
    assert [key for key, operation in operations(document).items() if not operation.get("description")] == []


def test_every_operation_has_a_described_reply_that_is_no_bare_object(document):
    schemas = document["components"]["schemas"]
    for key, replies in successes(document).items():
        assert replies, key
        for status, reply in replies.items():
            assert reply["description"] not in ("", "Successful Response"), key
            assert ("content" in reply) == (status in (200, 201)), key
            for media_type, content in reply.get("content", {}).items():
                if "json" in media_type:
                    for choice in content["schema"].get("anyOf", [content["schema"]]):
                        assert schemas[choice["$ref"].rpartition("/")[2]]["properties"], key


def test_every_object_in_a_reply_and_each_of_its_keys_is_described(document):
    schemas = document["components"]["schemas"]
    names = references_in(list(successes(document).values()))
    while further := references_in([schemas[name] for name in names]) - names:
        names |= further

    assert {"ServerJson", "ErrorJson", "FixJson"} <= names
    for name in names:
        assert schemas[name]["description"], name
        properties = schemas[name].get("properties", {})
        assert [key for key, schema in properties.items() if not schema.get("description")] == [], name


@pytest.mark.parametrize(
    ("shape", "model"), [(SpecJson, ServerSpec), (BoxJson, BoxOptions), (MountSpecJson, MountSpec)]
)
def test_a_spec_in_a_reply_has_the_keys_of_its_model(shape, model):
    assert list(shape.__annotations__) == list(model.model_fields)


def test_a_fix_in_a_reply_has_the_keys_of_every_kind():
    keys = {field.name for fix_class in FIX_CLASSES.values() for field in fields(fix_class)}
    assert set(FixJson.__annotations__) == keys | {"kind", "text"}
