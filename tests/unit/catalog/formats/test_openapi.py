"""Gemini's older format gets as much of a schema as its subset of OpenAPI can express."""

import json

import pytest

from tests.support.formats import NUMBER, TEXT, schema_for


@pytest.mark.parametrize(
    ("given_schema", "expected"),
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
def test_geminis_older_form_says_in_words_what_it_cannot_express(given_schema, expected):
    tree = {"type": "object", "properties": {"twig": {"$ref": "#/$defs/tree"}}, "additionalProperties": False}
    schema = {"properties": {"a": given_schema}, "$defs": {"tree": tree}}
    assert schema_for("gemini-parameters", schema) == {"type": "OBJECT", "properties": {"a": expected}}


def test_references_that_multiply_give_a_schema_of_bounded_size():
    levels = {str(at): {"properties": {key: {"$ref": f"#/$defs/{at + 1}"} for key in "abcdef"}} for at in range(40)}
    assert len(json.dumps(schema_for("gemini-parameters", {"$ref": "#/$defs/0", "$defs": levels}))) < 200_000
    wide = {
        "properties": {f"a{at}": {"$ref": "#/$defs/a"} for at in range(900)},
        "$defs": {"a": TEXT | {"description": "x" * 50_000}},
    }
    assert len(json.dumps(schema_for("gemini-parameters", wide))) < 20 * len(json.dumps(wide))
