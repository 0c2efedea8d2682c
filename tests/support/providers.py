"""Each provider's rules for tools and results: those that its SDK checks, and those that only its API does."""

import base64
import functools
import io
import json
import re
import wave
from unittest import mock

import jsonschema
from google.genai import types as gemini
from PIL import Image, ImageFile
from pydantic import TypeAdapter
from pypdf import PdfReader
from referencing import Registry
from referencing.jsonschema import DRAFT202012

PROVIDERS = ["openai", "openai-responses", "anthropic", "gemini", "gemini-parameters"]
_OPENAPI_KEYS = {"type", "description", "nullable", "enum", "items", "properties", "required", "anyOf", "pattern"}
_OPENAPI_KEYS |= {"minimum", "maximum", "minItems", "maxItems", "minLength", "maxLength"}
_OPENAPI_KEYS |= {"minProperties", "maxProperties", "format"}
_OPENAPI_FORMATS = {"STRING": ["date-time"], "NUMBER": ["float", "double"], "INTEGER": ["int32", "int64"]}


# The SDKs take seconds to import, so only a worker that runs one of their checks imports them.
@functools.cache
def _tool_types():
    import anthropic.types
    import openai.types.chat
    import openai.types.responses

    return {
        "openai": TypeAdapter(openai.types.chat.ChatCompletionFunctionToolParam),
        "openai-responses": TypeAdapter(openai.types.responses.FunctionToolParam),
        "anthropic": TypeAdapter(anthropic.types.ToolParam),
    }


@functools.cache
def _result_types():
    import anthropic.types
    import openai.types.chat
    import openai.types.responses

    return {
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
        assert [_as_validated(_tool_types()[provider], tool) for tool in tools] == tools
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
        _check_json_schema(schema, schema)
    return schemas


def _check_json_schema(node, root):
    assert "array" not in node.get("type", "") or isinstance(node["items"], dict)
    if "$ref" in node:
        assert re.match("#(/|$)", node["$ref"])
        resolver = Registry().resolver_with_root(DRAFT202012.create_resource(root))
        assert isinstance(resolver.lookup(node["$ref"]).contents, dict)
    inside = [node[key] for key in ("items", "then") if key in node]
    inside += [each for key in ("properties", "$defs") for each in node.get(key, {}).values()]
    inside += [each for key in ("anyOf", "oneOf", "allOf") for each in node.get(key, ())]
    for inner in inside:
        _check_json_schema(inner, root)


def _check_openapi(node):
    assert node.keys() <= _OPENAPI_KEYS
    assert node.keys() == {"anyOf"} or node["type"] in ("STRING", "NUMBER", "INTEGER", "BOOLEAN", "ARRAY", "OBJECT")
    assert ("items" in node) == (node.get("type") == "ARRAY")
    assert "enum" not in node or (node["type"] == "STRING" and all(node["enum"]))
    assert set(node.get("required", ())) <= node.get("properties", {}).keys()
    assert node.get("properties") != {}
    assert "format" not in node or node["format"] in _OPENAPI_FORMATS[node["type"]]
    for inner in filter(None, (node.get("items"), *node.get("properties", {}).values(), *node.get("anyOf", ()))):
        _check_openapi(inner)


def check_result(provider, result):
    json.dumps(result, ensure_ascii=False, allow_nan=False).encode()
    if provider.startswith("gemini"):
        assert gemini.Part.model_validate_json(json.dumps(result)).function_response.response
        _check_gemini_result(result["functionResponse"])
        return
    assert _as_validated(_result_types()[provider], result) == result
    if provider == "anthropic":
        _check_anthropic_result(result)
    elif provider == "openai":
        assert len(result["content"]) <= 1_048_576
    else:
        _check_responses_output(result["output"])


def _image(mime_type, data):
    """Fails unless all of it can be decoded as that type."""
    # PNG lets a decoder ignore a wrong checksum on metadata, and the image of MCP's reference server has one.
    with mock.patch.object(ImageFile, "LOAD_TRUNCATED_IMAGES", True):
        image = Image.open(io.BytesIO(base64.b64decode(data)))
    image.load()
    assert image.get_format_mimetype() == mime_type
    return image


def _pages(data):
    reader = PdfReader(io.BytesIO(base64.b64decode(data)))
    assert not reader.is_encrypted
    return len(reader.pages)


def _check_anthropic_result(result):
    assert len(json.dumps(result)) < 20_000_000
    assert all(block["text"].strip() for block in result["content"] if block["type"] == "text")
    sources = [block["source"] for block in result["content"] if block["type"] != "text"]
    assert len(sources) <= (0 if result["is_error"] else 100)
    assert sum(_pages(each["data"]) for each in sources if each["media_type"] == "application/pdf") <= 100
    for source in sources:
        if source["media_type"] != "application/pdf":
            assert len(source["data"]) <= 5 * 1024 * 1024
            assert max(_image(source["media_type"], source["data"]).size) <= (8000 if len(sources) <= 20 else 2000)


def _check_responses_output(output):
    assert len(json.dumps(output)) < 50_000_000
    for item in [{"type": "input_text", "text": output}] if isinstance(output, str) else output:
        if item["type"] == "input_text":
            assert len(item["text"]) <= 10_485_760
            continue
        url = item.get("image_url") or item.get("audio_url") or item["file_data"]
        mime_type, data = url.removeprefix("data:").split(";base64,")
        if item["type"] == "input_image":
            assert len(url) <= 20_971_520
            image = _image(mime_type, data)
            assert image.format in ("PNG", "JPEG", "WEBP") or (image.format == "GIF" and not image.is_animated)
        elif item["type"] == "input_file":
            assert _pages(data) <= 100
        elif mime_type == "audio/wav":
            with wave.open(io.BytesIO(base64.b64decode(data))) as audio:
                assert audio.getnframes() / audio.getframerate() <= 20 * 60
        else:
            assert mime_type in ("audio/mpeg", "audio/mp4", "audio/webm", "audio/ogg")


def _check_gemini_result(response):
    def without_references(pairs):
        assert "$ref" not in dict(pairs)

    assert len(json.dumps(response)) < 20_000_000
    json.loads(json.dumps(response["response"]), object_pairs_hook=without_references)
    for blob in (part["inlineData"] for part in response.get("parts", ())):
        if blob["mimeType"] == "application/pdf":
            assert _pages(blob["data"]) <= 1000
        else:
            assert _image(blob["mimeType"], blob["data"]).format in ("PNG", "JPEG", "WEBP")
