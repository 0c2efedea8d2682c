import base64
import itertools
import json

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from boxd.catalog.calling import as_tool_result
from boxd.catalog.catalog import CatalogEntry, Offer
from boxd.catalog.formats import FORMATS
from boxd.catalog.formats.base import ToolCall
from boxd.catalog.rendering import render
from tests.support.media import block, image, sound
from tests.support.providers import PROVIDERS, check_result, check_tools

NAME = "mcp__a__b"
TEXT, NUMBER = {"type": "string"}, {"type": "integer"}
IMAGE = block(image("PNG"), "image/png")
AUDIO = block(sound(), "audio/wav")


def entry(schema, name=NAME):
    return CatalogEntry(name, "a", False, {"name": "b", "inputSchema": schema})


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


EITHER = [{"required": ["a"]}, {"required": ["b"]}]
CLOSED = {"properties": {"a": TEXT}, "additionalProperties": False}
PAIR = {"type": "array", "items": [TEXT, NUMBER]}


@pytest.mark.parametrize("provider", ["openai", "anthropic", "gemini"])
@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"properties": {"a": TEXT, "b": TEXT}, "anyOf": EITHER}, {"b": ""}, {}),
        ({"properties": {"a": TEXT, "b": TEXT}, "oneOf": EITHER}, {"b": ""}, {"a": "", "b": ""}),
        ({"anyOf": EITHER, "if": {"required": ["a"]}, "then": {"required": ["c"]}}, {"b": 1}, {"a": 1}),
        ({"not": {"required": ["a", "b"]}}, {"a": 1}, {"a": 1, "b": 1}),
        ({"enum": [{"a": 1}]}, {"a": 1}, {"a": 2}),
        ({"properties": {"a": NUMBER}, "allOf": [{"properties": {"a": {"minimum": 5}}}]}, {"a": 5}, {"a": 4}),
        ({"$ref": "#/definitions/a", "definitions": {"a": CLOSED}}, {"a": ""}, {"b": ""}),
        ({"allOf": [CLOSED]}, {"a": ""}, {"b": ""}),
        ({"properties": {"a": False}}, {}, {"a": 1}),
        ({"properties": {"a": {"anyOf": [False, TEXT]}}}, {"a": ""}, {"a": 1}),
        ({"properties": {"a": {"$ref": "#/$defs/no"}}, "$defs": {"no": False}}, {}, {"a": 1}),
        ({"properties": {"a": {"prefixItems": [TEXT], "items": False}}}, {"a": [""]}, {"a": ["", ""]}),
        ({"properties": {"a": PAIR | {"additionalItems": False}}}, {"a": ["", 1]}, {"a": ["", 1, 2]}),
        ({"properties": {"a": {"$ref": "#it"}}, "$defs": {"b": TEXT | {"$anchor": "it"}}}, {"a": ""}, {"a": 1}),
        ({"properties": {"a": {"$ref": "#it"}, "b": TEXT | {"$id": "#it"}}}, {"a": ""}, {"a": 1}),
        ({"properties": {"a": {"$ref": "Word"}}, "$defs": {"b": TEXT | {"$id": "Word"}}}, {"a": ""}, {"a": 1}),
        ({"$id": "urn:x", "properties": {"a": {"$ref": "urn:x#/properties/b"}, "b": TEXT}}, {"a": ""}, {"a": 1}),
        (
            {"properties": {"a": {"$id": "a.json", "$ref": "#/$defs/b", "$defs": {"b": TEXT}}}, "$defs": {"b": NUMBER}},
            {"a": ""},
            {"a": 1},
        ),
        ({"properties": {"a": {"$ref": "#/properties/b/items/0"}, "b": PAIR}}, {"a": ""}, {"a": 1}),
        ({"properties": {"a": {"$ref": "#/properties/b%20c"}, "b c": TEXT}}, {"a": ""}, {"a": 1}),
        ({"properties": {"a": {"$ref": "#"}, "b c": TEXT}}, {"a": {"b c": ""}}, {"a": {"b c": 1}}),
        ({"anyOf": [CLOSED, {"properties": {"b": {"$ref": "#/anyOf/0/properties/a"}}}]}, {"b": ""}, {"b": 1}),
        ({"properties": {"a": {"$ref": "#/components/a"}}, "components": {"a": PAIR}}, {"a": ["", 1]}, {"a": [1]}),
        ({"dependencies": {"a": ["b"]}}, {"a": 1, "b": 1}, {"a": 1}),
        ({"dependencies": {"a": {"required": ["b"]}}}, {"a": 1, "b": 1}, {"a": 1}),
        ({"properties": {"a": TEXT | {"required": True}}}, {"a": ""}, {}),
        ({"properties": {"a": {"type": "STRING"}}}, {"a": ""}, {"a": 1}),
        ({"properties": {"a": {"maxLength": 1.0}}}, {"a": "x"}, {"a": "xx"}),
    ],
)
def test_a_schema_is_not_widened(provider, schema, good, bad):
    validator = jsonschema.Draft202012Validator(schema_for(provider, schema))
    assert validator.is_valid(good)
    assert not validator.is_valid(bad)


def test_a_condition_on_a_renamed_argument_uses_its_new_name():
    schema = {"properties": {"a b": TEXT, "c": TEXT}, "anyOf": [{"required": ["a b"]}, {"required": ["c"]}]}
    validator = jsonschema.Draft202012Validator(schema_for("anthropic", schema))
    assert validator.is_valid({"a_b": ""})
    assert not validator.is_valid({})


def test_branches_that_only_add_arguments_leave_a_plain_root():
    schema = {"allOf": [{"type": "object", "properties": {"a": TEXT}, "required": ["a"]}, {"properties": {"b": TEXT}}]}
    assert schema_for("openai", schema) == {"type": "object", "properties": {"a": TEXT, "b": TEXT}, "required": ["a"]}


def test_references_whose_targets_stay_are_left_as_they_are():
    properties = {"a": {"$ref": "#/$defs/a"}, "b": {"$ref": "#/properties/c"}, "c": TEXT, "d": {"$ref": "#"}}
    schema = {"type": "object", "properties": properties, "$defs": {"a": {"items": {"$ref": "#/$defs/a"}}}}
    assert schema_for("anthropic", schema) == schema


def test_references_that_multiply_at_the_root_give_a_schema_of_bounded_size():
    levels = {str(at): {"anyOf": [{"$ref": f"#/$defs/{at + 1}"}] * 6, "minProperties": at} for at in range(40)}
    schema = {"$ref": "#/$defs/0", "$defs": levels}
    assert len(json.dumps(FORMATS["openai"].tool(entry(schema)))) < 10 * len(json.dumps(schema))


NAMES = st.sampled_from("ab")
VALUE_SCHEMAS = st.sampled_from([True, False, TEXT, NUMBER, {"minimum": 1}, {"const": 0}])
BRANCHES = st.recursive(
    st.fixed_dictionaries(
        {},
        optional={
            "properties": st.dictionaries(NAMES, VALUE_SCHEMAS),
            "required": st.lists(NAMES, unique=True),
            "additionalProperties": VALUE_SCHEMAS,
        },
    ),
    lambda inner: st.fixed_dictionaries(
        {},
        optional={
            **dict.fromkeys(("anyOf", "oneOf", "allOf"), st.lists(inner, min_size=1, max_size=2)),
            **dict.fromkeys(("not", "if", "then"), inner),
            "properties": st.dictionaries(NAMES, VALUE_SCHEMAS),
        },
    ),
    max_leaves=5,
)


@given(BRANCHES)
def test_a_flattened_root_takes_no_arguments_that_the_servers_own_schema_refuses(schema):
    own = jsonschema.Draft202012Validator(schema)
    flattened = jsonschema.Draft202012Validator(FORMATS["anthropic"].tool(entry(schema))["input_schema"])
    for values in itertools.product((None, "", 0, 1), repeat=3):
        arguments = {name: value for name, value in zip("abc", values, strict=True) if value is not None}
        assert own.is_valid(arguments) or not flattened.is_valid(arguments)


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
        (
            {"type": "number", "exclusiveMinimum": 0},
            {"type": "NUMBER", "minimum": 0, "description": "(exclusiveMinimum: 0)"},
        ),
        (NUMBER | {"exclusiveMinimum": 0, "exclusiveMaximum": 9.5}, {"type": "INTEGER", "minimum": 1, "maximum": 9}),
        (TEXT | {"format": "date-time"}, {"type": "STRING", "format": "date-time"}),
        (TEXT | {"format": "uri"}, {"type": "STRING", "description": '(format: "uri")'}),
        ({"type": "object", "minProperties": 1}, {"type": "OBJECT", "minProperties": 1}),
        ({"type": "object", "properties": {"never": False}}, {"type": "OBJECT"}),
        (
            {"type": "object", "additionalProperties": NUMBER},
            {"type": "OBJECT", "description": '(additionalProperties: {"type": "INTEGER"})'},
        ),
        (
            {"items": TEXT, "uniqueItems": True},
            {"type": "ARRAY", "items": {"type": "STRING"}, "description": "(uniqueItems: true)"},
        ),
        ({"allOf": [NUMBER | {"minimum": 1}, {"type": "number", "minimum": 5}]}, {"type": "INTEGER", "minimum": 5}),
        ({"allOf": [{"enum": ["a", "b"]}, {"enum": ["b", "c"]}]}, {"type": "STRING", "enum": ["b"]}),
        (
            {"allOf": [{"properties": {"b": TEXT}}, {"properties": {"b": {"maxLength": 3}}}]},
            {"type": "OBJECT", "properties": {"b": {"type": "STRING", "maxLength": 3}}},
        ),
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
    picture = IMAGE["data"]

    def note(given):
        size = len(base64.b64decode(given["data"]))
        reason = "its content is not of a type that the model takes from a tool"
        return f"[The tool gave {size} bytes of {given['mimeType']}, which cannot be shown here: {reason}.]"

    assert result_for("openai", content=content)["content"] == f"Look.\n{note(IMAGE)}\n{note(AUDIO)}"
    assert result_for("openai-responses", content=content)["output"] == [
        {"type": "input_text", "text": "Look."},
        {"type": "input_image", "image_url": f"data:image/png;base64,{picture}"},
        {"type": "input_audio", "audio_url": f"data:audio/wav;base64,{AUDIO['data']}"},
    ]
    assert result_for("anthropic", content=content)["content"] == [
        {"type": "text", "text": "Look."},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": picture}},
        {"type": "text", "text": note(AUDIO)},
    ]
    assert result_for("gemini", content=content)["functionResponse"] == {
        "id": "id",
        "name": NAME,
        "response": {"output": f"Look.\n{note(AUDIO)}"},
        "parts": [{"inlineData": {"mimeType": "image/png", "data": picture}}],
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
    ("part", "said"),
    [
        ({"type": "text", "text": " "}, "no output"),
        ({"type": "text", "text": "half \ud800"}, "half ?"),
        ({"type": "resource", "resource": {"uri": "x://a", "text": "inside"}}, "x://a:\\ninside"),
        ({"type": "resource_link", "uri": "x://a", "name": "a"}, "x://a"),
        (block(b"<svg/>", "image/svg+xml"), "image/svg+xml, which cannot be shown"),
        (IMAGE | {"data": "not base64!"}, "image/png, which cannot be shown"),
        (7, "no output"),
    ],
)
def test_any_content_gives_a_result_that_the_provider_takes(provider, part, said):
    assert said in json.dumps(result_for(provider, content=[part]))
