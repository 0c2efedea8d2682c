import json

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from boxd.catalog.calling import as_tool_result
from boxd.catalog.catalog import Entry, Offer
from boxd.catalog.formats import FORMATS
from boxd.catalog.formats.base import ToolCall
from boxd.catalog.rendering import render
from tests.support.providers import PROVIDERS, check_result, check_tools

NAME = "mcp__a__b"
TEXT, NUMBER = {"type": "string"}, {"type": "integer"}
IMAGE = {"type": "image", "mimeType": "image/png", "data": "aW1hZ2U="}
AUDIO = {"type": "audio", "mimeType": "audio/wav", "data": "c291bmQ="}


def entry(schema, name=NAME):
    return Entry(name, "a", False, {"name": "b", "inputSchema": schema})


def listed(provider, *entries):
    return json.loads(render({"a": Offer({each.name: each for each in entries})}, {"a": False}, (), provider))


def schema_for(provider, schema):
    return check_tools(provider, listed(provider, entry(schema))["tools"])[NAME]


def result_for(provider, **result):
    made = FORMATS[provider].result(ToolCall(NAME, {}, "id"), as_tool_result({"result": result}))
    check_result(provider, made)
    return made


@pytest.mark.parametrize("provider", ["openai", "anthropic", "gemini"])
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"oneOf": [{"properties": {"a": TEXT}, "required": ["a"]}, {"properties": {"b": TEXT}}]}, {"b": ""}, {"a": 1}),
        ({"allOf": [{"properties": {"a": TEXT}, "required": ["a"]}, {"properties": {"b": TEXT}}]}, {"a": ""}, {}),
        ({"$ref": "#/$defs/a", "$defs": {"a": {"properties": {"a": NUMBER}}}}, {"a": 1}, {"a": ""}),
        ({"properties": {"a": {"type": "array"}}}, {"a": [1, ""]}, {"a": 1}),
        ({"properties": {"a": {"type": "array", "items": [TEXT, NUMBER]}}}, {"a": ["", 1]}, {"a": [1]}),
        ({"properties": {"a": {"minimum": 1, "exclusiveMinimum": True, "required": True}}}, {"a": 2}, {"a": 1}),
        ({"properties": {"a": {"$ref": "https://example.test/a"}, "b": TEXT}}, {"a": 1}, {"b": 1}),
        ({"properties": {"next": {"$ref": "#"}, "a": TEXT}}, {"next": {"a": ""}}, {"next": {"a": 1}}),
    ],
)
def test_a_schema_that_a_provider_would_refuse_keeps_its_meaning_in_one_that_it_takes(provider, schema, good, bad):
    validator = jsonschema.Draft202012Validator(schema_for(provider, schema))
    assert (validator.is_valid(good), validator.is_valid(bad)) == (True, False)


def test_a_schema_that_is_fine_is_left_as_it_is():
    properties = {
        "required": TEXT,
        "id": {"type": ["string", "null"], "default": None},
        "$schema": {"const": {"id": 1}},
    }
    schema = {"type": "object", "properties": properties, "required": ["id"], "additionalProperties": False}
    assert schema_for("openai", schema) == schema_for("gemini", schema) == schema


@pytest.mark.parametrize(
    ("given_schema", "made"),
    [
        ({"type": ["string", "null"]}, {"type": "STRING", "nullable": True}),
        (
            {"anyOf": [NUMBER, {"type": "null"}], "description": "N."},
            {"type": "INTEGER", "nullable": True, "description": "N."},
        ),
        ({"const": "a"}, {"type": "STRING", "enum": ["a"]}),
        ({"enum": [1, 2], "description": "N."}, {"type": "INTEGER", "description": "N. (enum: [1, 2])"}),
        ({"oneOf": [TEXT, NUMBER]}, {"anyOf": [{"type": "STRING"}, {"type": "INTEGER"}]}),
        ({"type": "number", "exclusiveMinimum": 0}, {"type": "NUMBER", "description": "(exclusiveMinimum: 0)"}),
        ({"$ref": "#/$defs/tree"}, {"type": "OBJECT", "properties": {"twig": {"type": "OBJECT"}}}),
    ],
)
def test_geminis_older_form_says_in_words_what_it_cannot_express(given_schema, made):
    tree = {"type": "object", "properties": {"twig": {"$ref": "#/$defs/tree"}}, "additionalProperties": False}
    schema = {"properties": {"a": given_schema}, "$defs": {"tree": tree}}
    assert schema_for("gemini-parameters", schema) == {"type": "OBJECT", "properties": {"a": made}}


def test_references_that_multiply_give_a_schema_of_bounded_size():
    levels = {str(at): {"properties": {key: {"$ref": f"#/$defs/{at + 1}"} for key in "abcdef"}} for at in range(40)}
    assert len(json.dumps(schema_for("gemini-parameters", {"$ref": "#/$defs/0", "$defs": levels}))) < 200_000
    wide = {
        "properties": {f"a{at}": {"$ref": "#/$defs/a"} for at in range(900)},
        "$defs": {"a": TEXT | {"description": "x" * 50_000}},
    }
    assert len(json.dumps(schema_for("gemini-parameters", wide))) < 20 * len(json.dumps(wide))


KEYS = st.sampled_from(["a", "a b", "a_b", "a-b", "検索", "天気", "", "1", "x" * 70, "$ref", "type"])
SCALARS = st.sampled_from([None, True, -1, 1.5, "", "a", "string", "array", "object", "null", "#", "#/$defs/a", [], {}])
SCALAR_KEYWORDS = [
    "type",
    "$ref",
    "const",
    "enum",
    "required",
    "minimum",
    "exclusiveMinimum",
    "maxLength",
    "description",
]
SCALAR_KEYWORDS += ["default", "uniqueItems", "multipleOf", "properties", "anyOf", "deprecated", "$comment", "pattern"]
SCHEMAS = st.recursive(
    SCALARS | st.dictionaries(st.sampled_from(SCALAR_KEYWORDS), SCALARS | st.lists(SCALARS, max_size=3), max_size=4),
    lambda inner: st.fixed_dictionaries(
        {},
        optional=dict.fromkeys(("properties", "$defs"), st.dictionaries(KEYS, inner, max_size=3))
        | dict.fromkeys(("anyOf", "oneOf", "allOf"), st.lists(inner, max_size=2))
        | {"items": inner | st.lists(inner, max_size=2), "required": st.lists(KEYS, max_size=2), "type": SCALARS},
    ),
    max_leaves=8,
)


@given(SCHEMAS)
def test_whatever_a_server_gives_as_a_schema_every_provider_takes_the_list(schema):
    elsewhere = entry({"properties": {"a": {"$ref": "#/components/a"}}, "components": {"a": schema}})
    assert check_tools("gemini-parameters", listed("gemini-parameters", elsewhere)["tools"])
    for provider in PROVIDERS:
        assert check_tools(
            provider, listed(provider, entry({"properties": {"a": schema}}), entry(schema, "b"))["tools"]
        )


@given(st.lists(KEYS, unique=True, min_size=1), st.sampled_from(["anthropic", "gemini-parameters"]))
def test_an_argument_that_was_renamed_reaches_the_server_under_its_own_name(keys, provider):
    schema = {"properties": dict.fromkeys(keys, NUMBER), "required": keys}
    shown = schema_for(provider, schema)["required"]
    call = ToolCall(NAME, {name: at for at, name in enumerate(shown)})
    assert FORMATS[provider].arguments(call, entry(schema)) == {key: at for at, key in enumerate(keys)}


def test_more_tools_than_a_provider_takes_are_all_listed_with_a_warning():
    entries = [entry({}, f"t{number}") for number in range(129)]
    assert (listed("openai", *entries[:128])["warnings"], listed("gemini")["tools"]) == ([], [])
    assert ("takes 128" in listed("openai", *entries)["warnings"][0], len(listed("openai", *entries)["tools"])) == (
        True,
        129,
    )


def test_each_provider_gets_the_media_that_it_takes_and_a_note_for_the_rest():
    content = [{"type": "text", "text": "Look."}, IMAGE, AUDIO]
    note = "[The tool gave 5 bytes of {}, which cannot be shown here.]".format
    assert result_for("openai", content=content)["content"] == f"Look.\n{note('image/png')}\n{note('audio/wav')}"
    assert result_for("openai-responses", content=content)["output"] == [
        {"type": "input_text", "text": "Look."},
        {"type": "input_image", "image_url": "data:image/png;base64,aW1hZ2U="},
        {"type": "input_audio", "audio_url": "data:audio/wav;base64,c291bmQ="},
    ]
    assert result_for("anthropic", content=content)["content"] == [
        {"type": "text", "text": "Look."},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "aW1hZ2U="}},
        {"type": "text", "text": note("audio/wav")},
    ]
    assert result_for("gemini", content=content)["functionResponse"] == {
        "id": "id",
        "name": NAME,
        "response": {"output": "Look."},
        "parts": [{"inlineData": {"mimeType": each["mimeType"], "data": each["data"]}} for each in (IMAGE, AUDIO)],
    }


def test_an_error_is_marked_in_each_providers_own_way():
    failed = {"content": [{"type": "text", "text": "No."}], "isError": True}
    assert (
        result_for("openai", **failed)["content"] == result_for("openai-responses", **failed)["output"] == "Error: No."
    )
    assert result_for("anthropic", **failed)["is_error"] is True
    assert result_for("gemini", **failed)["functionResponse"]["response"] == {"error": "No."}
    assert as_tool_result({"error": {"code": -32602, "message": "No."}}) == failed


@pytest.mark.parametrize(
    ("texts", "structured", "said"),
    [
        ([], {"a": 1}, '{"a": 1}'),
        (['{\n  "a": 1\n}'], {"a": 1}, '{\n  "a": 1\n}'),
        (["x", "y"], {"result": ["x", "y"]}, "x\ny"),
        (["Found 1."], {"a": 1}, 'Found 1.\n{"a": 1}'),
        (["2 rows in 135 ms"], {"result": [13, 5]}, '2 rows in 135 ms\n{"result": [13, 5]}'),
    ],
)
def test_structured_content_is_given_once(texts, structured, said):
    result = {"content": [{"type": "text", "text": text} for text in texts], "structuredContent": structured}
    assert result_for("openai", **result)["content"] == said
    output = result_for("gemini", **result)["functionResponse"]["response"]["output"]
    assert output == (structured if said.startswith("{") else said)


@pytest.mark.parametrize("provider", PROVIDERS)
@pytest.mark.parametrize(
    ("block", "said"),
    [
        ({"type": "text", "text": " "}, "no output"),
        ({"type": "text", "text": "half \ud800"}, "half ?"),
        ({"type": "resource", "resource": {"uri": "x://a", "text": "inside"}}, "x://a:\\ninside"),
        ({"type": "resource_link", "uri": "x://a", "name": "a"}, "x://a"),
        (IMAGE | {"mimeType": "image/svg+xml"}, "image/svg+xml, which cannot be shown"),
        (IMAGE | {"data": "not base64!"}, "image/png, which cannot be shown"),
        (7, "no output"),
    ],
)
def test_any_content_gives_a_result_that_the_provider_takes(provider, block, said):
    assert said in json.dumps(result_for(provider, content=[block]))
