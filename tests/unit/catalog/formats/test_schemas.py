"""Whatever schema a server gives, each provider gets one that it accepts and that means the same."""

import itertools
import json

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from boxd.catalog.formats import FORMATS
from boxd.catalog.formats.base import ToolCall
from tests.support.formats import NAME, NUMBER, TEXT, entry, listed, schema_for
from tests.support.providers import PROVIDERS, check_tools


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
    assert validator.is_valid(good)
    assert not validator.is_valid(bad)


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
    assert len(json.dumps(FORMATS["openai"].tool_definition(entry(schema)))) < 10 * len(json.dumps(schema))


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
    flattened = jsonschema.Draft202012Validator(FORMATS["anthropic"].tool_definition(entry(schema))["input_schema"])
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
    "default",
    "uniqueItems",
    "multipleOf",
    "properties",
    "anyOf",
    "deprecated",
    "$comment",
    "pattern",
]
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

    as_an_argument = entry({"properties": {"a": schema}})
    as_the_root = entry(schema, "b")
    for provider in PROVIDERS:
        assert check_tools(provider, listed(provider, as_an_argument, as_the_root)["tools"])


@given(st.lists(KEYS, unique=True, min_size=1), st.sampled_from(["anthropic", "gemini-parameters"]))
def test_an_argument_that_was_renamed_reaches_the_server_under_its_own_name(keys, provider):
    schema = {"properties": dict.fromkeys(keys, NUMBER), "required": keys}
    shown = schema_for(provider, schema)["required"]
    call = ToolCall(NAME, {name: at for at, name in enumerate(shown)})
    assert FORMATS[provider].arguments(call, entry(schema)) == {key: at for at, key in enumerate(keys)}


def test_more_tools_than_a_provider_takes_are_all_listed_with_a_warning():
    entries = [entry({}, f"t{number}") for number in range(129)]
    assert listed("openai", *entries[:128])["warnings"] == []

    catalog = listed("openai", *entries)
    assert "takes 128" in catalog["warnings"][0]
    assert len(catalog["tools"]) == 129


def test_an_empty_catalog_has_no_declarations_for_gemini():
    assert listed("gemini")["tools"] == []
