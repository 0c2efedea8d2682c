"""Each provider's rules for tools and results: those that its SDK checks, and those that only its API does."""

import json
import re

import anthropic.types
import jsonschema
import openai.types.chat
import openai.types.responses
from google.genai import types as gemini
from pydantic import TypeAdapter

PROVIDERS = ["openai", "openai-responses", "anthropic", "gemini", "gemini-parameters"]
_OPENAPI_KEYS = {"type", "description", "nullable", "enum", "items", "properties", "required", "anyOf", "pattern"}
_OPENAPI_KEYS |= {"minimum", "maximum", "minItems", "maxItems", "minLength", "maxLength"}
_TOOLS = {
    "openai": TypeAdapter(openai.types.chat.ChatCompletionFunctionToolParam),
    "openai-responses": TypeAdapter(openai.types.responses.FunctionToolParam),
    "anthropic": TypeAdapter(anthropic.types.ToolParam),
}
_RESULTS = {
    "openai": TypeAdapter(openai.types.chat.ChatCompletionToolMessageParam),
    "openai-responses": TypeAdapter(openai.types.responses.response_input_param.FunctionCallOutput),
    "anthropic": TypeAdapter(anthropic.types.ToolResultBlockParam),
}


def _as_validated(adapter, value):
    """Without the keys that the type lacks. An Iterable in it is checked only as it is read."""

    def read(node):
        if isinstance(node, dict):
            return {key: read(each) for key, each in node.items()}
        return node if isinstance(node, str | int | float | None) else list(map(read, node))

    return read(adapter.validate_python(value))


def check_tools(provider, tools):
    """Gives each tool's schema by its name."""
    if provider.startswith("gemini"):
        tools = [each for tool in tools for each in gemini.Tool.model_validate(tool) and tool["functionDeclarations"]]
    else:
        assert [_as_validated(_TOOLS[provider], tool) for tool in tools] == tools
    schemas = {}
    for tool in (each.get("function", each) for each in tools):
        assert re.fullmatch("[A-Za-z_][A-Za-z0-9_]{0,63}", tool["name"])
        assert tool["name"] not in schemas
        assert tool["description"].strip()
        (key,) = tool.keys() & {"parameters", "input_schema", "parametersJsonSchema"} or [None]
        schema = schemas[tool["name"]] = tool.get(key)
        if provider == "gemini-parameters":
            if schema:
                assert schema["type"] == "OBJECT"
                assert all(re.fullmatch("[A-Za-z_][A-Za-z0-9_]{0,63}", name) for name in schema["properties"])
                _check_openapi(schema)
            continue
        jsonschema.Draft202012Validator.check_schema(schema)
        assert (schema["type"], type(schema["properties"])) == ("object", dict)
        assert not schema.keys() & {"anyOf", "oneOf", "allOf", "not", "enum", "$ref", "$schema"}
        assert provider != "anthropic" or all(re.fullmatch("[A-Za-z0-9_.-]{1,64}", key) for key in schema["properties"])
        _check_json_schema(schema)
    return schemas


def _check_json_schema(node):
    if isinstance(node, dict):
        assert "array" not in node.get("type", "") or isinstance(node["items"], dict)
        assert node.get("$ref", "#").startswith("#")
        by_name = (each for key in ("properties", "$defs") for each in node.get(key, {}).values())
        for inner in (node.get("items"), *by_name, *node.get("anyOf", ()), *node.get("oneOf", ())):
            _check_json_schema(inner)


def _check_openapi(node):
    assert node.keys() <= _OPENAPI_KEYS
    assert node.keys() == {"anyOf"} or node["type"] in ("STRING", "NUMBER", "INTEGER", "BOOLEAN", "ARRAY", "OBJECT")
    assert ("items" in node) == (node.get("type") == "ARRAY")
    assert "enum" not in node or (node["type"] == "STRING" and all(node["enum"]))
    assert set(node.get("required", ())) <= node.get("properties", {}).keys()
    assert node.get("properties") != {}
    for inner in filter(None, (node.get("items"), *node.get("properties", {}).values(), *node.get("anyOf", ()))):
        _check_openapi(inner)


def check_result(provider, result):
    json.dumps(result, ensure_ascii=False).encode()
    if provider.startswith("gemini"):
        assert gemini.Part.model_validate_json(json.dumps(result)).function_response.response
    else:
        assert _as_validated(_RESULTS[provider], result) == result
