"""boxd's requests and the stand-in's replies are as the MCP Registry's own OpenAPI document says."""

import json
import os
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlsplit

import jsonschema
import pytest
import yaml
from starlette.routing import compile_path

from boxd.errors import NotFoundError
from boxd.marketplace.mcp_registry.client import RegistryClient
from boxd.model.config import Config
from tests.support.mcp_registry import OFFICIAL, Exchange, Reply, mcp_registry, server_json

DOCUMENT = os.environ.get("TEST_REGISTRY_OPENAPI")
TIME = "com.example/time"

pytestmark = pytest.mark.skipif(not DOCUMENT, reason="TEST_REGISTRY_OPENAPI names no copy of the registry's document")


class NotAsDescribedError(Exception):
    pass


@pytest.fixture(scope="module")
def document():
    return yaml.safe_load(Path(DOCUMENT).read_text())


def described(table, key):
    if key not in table:
        raise NotAsDescribedError(key)
    return table[key]


def check(document, exchange):
    """Raise unless the document describes both the request and the reply. Return the route and the status."""

    def validate(value, schema):
        whole = schema | {"components": document["components"]}
        jsonschema.Draft202012Validator(whole, format_checker=jsonschema.FormatChecker()).validate(value)

    address = urlsplit(exchange.target)
    matches = {route: compile_path(route)[0].match(address.path) for route in document["paths"]}
    route = next((route for route, match in matches.items() if match), address.path)
    operation = described(described(document["paths"], route), "get")

    parameters = {(each["in"], each["name"]): each["schema"] for each in operation["parameters"]}
    given = {("query", name): text for name, text in parse_qsl(address.query)}
    given |= {("path", name): unquote(text) for name, text in matches[route].groupdict().items()}
    for key, text in given.items():
        schema = described(parameters, key)
        validate(text if schema["type"] == "string" else json.loads(text), schema)

    response = described(operation["responses"], str(exchange.reply.status))
    validate(exchange.reply.body, response["content"]["application/json"]["schema"])
    return route, exchange.reply.status


@pytest.mark.anyio
async def test_every_kind_of_request_and_reply_is_as_described(document):
    documents = [server_json(TIME, version) for version in ("1.0.0", "1.1.0+build.5", "2.0.0")]
    with mcp_registry(*documents, server_json("com.example/uptime")) as registry:
        registry.max_page_size = 1
        registry.deprecate(TIME, "1.0.0", "Use a later one.")
        registry.delete(TIME, "2.0.0", "It was broken.")
        client = RegistryClient(lambda: Config(**registry.config), None)

        for text in ("time", TIME, "nothing"):
            await client.search(text)
        await client.versions(TIME)
        for version in (None, "1.0.0", "1.1.0+build.5", "2.0.0"):
            await client.get(TIME, version)
        for ask in (client.get, client.versions):
            with pytest.raises(NotFoundError):
                await ask("com.example/missing")

    reading_routes = {route: methods["get"] for route, methods in document["paths"].items() if "get" in methods}
    everything = {(route, int(status)) for route, get in reading_routes.items() for status in get["responses"]}
    assert {check(document, exchange) for exchange in registry.exchanges} == everything
    assert any("cursor=" in exchange.target for exchange in registry.exchanges)


def listing(server=None, **standing):
    return Reply({"servers": [{"server": server or server_json(TIME), "_meta": {OFFICIAL: standing}}]})


@pytest.mark.parametrize(
    ("target", "reply"),
    [
        ("/v0.1/servers", Reply({"servers": [server_json(TIME)]})),
        ("/v0.1/servers", Reply({"servers": [], "metadata": {"nextCursor": 2}})),
        ("/v0.1/servers", Reply({"error": "No"}, 404)),
        ("/v0.1/servers", listing(server_json("no-publisher"))),
        ("/v0.1/servers", listing(status="retired")),
        ("/v0.1/servers", listing(is_latest=True)),
        ("/v0.1/servers?q=time", listing()),
        ("/v0.1/servers?limit=true", listing()),
        (f"/v0.1/servers/{TIME}/versions", listing()),
    ],
)
def test_a_wrong_request_or_reply_is_noticed(document, target, reply):
    check(document, Exchange("/v0.1/servers?limit=1", {}, listing(status="active")))
    with pytest.raises((NotAsDescribedError, jsonschema.ValidationError)):
        check(document, Exchange(target, {}, reply))
