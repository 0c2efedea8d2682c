"""Whatever content a tool gives, each provider gets a result that it accepts."""

import base64
import json
import math

import pytest

from boxd.catalog.calling import as_tool_result
from tests.support.formats import NAME, result_for, text
from tests.support.media import block, image, sound
from tests.support.providers import PROVIDERS

IMAGE = block(image("PNG"), "image/png")
AUDIO = block(sound(), "audio/wav")


def nested(depth):
    value = "core"
    for _ in range(depth):
        value = {"a": value}
    return value


def test_each_provider_gets_the_media_that_it_takes_and_a_note_for_the_rest():
    content = [{"type": "text", "text": "Look."}, IMAGE, AUDIO]
    picture = IMAGE["data"]

    def note(given):
        size = len(base64.b64decode(given["data"]))
        reason = "its content is not of a type that the model takes from a tool"
        return f"[The tool gave {size} bytes of {given['mimeType']}, which cannot be shown here: {reason}.]"

    assert result_for("openai", *content)["content"] == f"Look.\n{note(IMAGE)}\n{note(AUDIO)}"
    assert result_for("openai-responses", *content)["output"] == [
        {"type": "input_text", "text": "Look."},
        {"type": "input_image", "image_url": f"data:image/png;base64,{picture}"},
        {"type": "input_audio", "audio_url": f"data:audio/wav;base64,{AUDIO['data']}"},
    ]
    assert result_for("anthropic", *content)["content"] == [
        {"type": "text", "text": "Look."},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": picture}},
        {"type": "text", "text": note(AUDIO)},
    ]
    assert result_for("gemini", *content)["functionResponse"] == {
        "id": "id",
        "name": NAME,
        "response": {"output": f"Look.\n{note(AUDIO)}"},
        "parts": [{"inlineData": {"mimeType": "image/png", "data": picture}}],
    }


def test_an_error_is_marked_in_each_providers_own_way():
    failed = {"content": [{"type": "text", "text": "No."}], "isError": True}
    assert result_for("openai", **failed)["content"] == "Error: No."
    assert result_for("openai-responses", **failed)["output"] == "Error: No."
    assert result_for("anthropic", **failed)["is_error"] is True
    assert result_for("gemini", **failed)["functionResponse"]["response"] == {"error": "No."}
    assert as_tool_result({"error": {"code": -32602, "message": "No."}}) == failed


@pytest.mark.parametrize(
    ("texts", "structured", "expected"),
    [
        ([], {"a": 1}, '{"a": 1}'),
        (['{\n  "a": 1\n}'], {"a": 1}, '{\n  "a": 1\n}'),
        (["x", "y"], {"result": ["x", "y"]}, "x\ny"),
        (["Found 1."], {"a": 1}, 'Found 1.\n{"a": 1}'),
        (["2 rows in 135 ms"], {"result": [13, 5]}, '2 rows in 135 ms\n{"result": [13, 5]}'),
    ],
)
def test_structured_content_is_given_once(texts, structured, expected):
    result = {"content": [text(words) for words in texts], "structuredContent": structured}
    assert result_for("openai", **result)["content"] == expected
    output = result_for("gemini", **result)["functionResponse"]["response"]["output"]
    assert output == (structured if expected.startswith("{") else expected)


@pytest.mark.parametrize("provider", PROVIDERS)
@pytest.mark.parametrize(
    ("part", "expected"),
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
def test_any_content_gives_a_result_that_the_provider_takes(provider, part, expected):
    assert expected in json.dumps(result_for(provider, part))


@pytest.mark.parametrize("provider", ["openai", "openai-responses", "anthropic", "gemini"])
@pytest.mark.parametrize("texts", [["#" * 21_000_000], ["😀" * 100_000] * 40], ids=["one", "many"])
def test_too_long_a_text_is_cut_and_a_note_counts_the_rest(provider, texts):
    serialized = json.dumps(result_for(provider, *map(text, texts), isError=True), ensure_ascii=False)
    shown, _, note = serialized.partition("[The tool gave ")
    kept = shown.count(texts[0][0])
    assert kept > 1_000_000
    assert kept + int(note.split()[0]) == sum(map(len, texts))


@pytest.mark.parametrize(
    "structured",
    [{"schema": [{"$ref": "#/$defs/a"}]}, {"a": math.nan}, {"a": -math.inf}, {"id": 2**53 + 1}, nested(40)],
    ids=["$ref", "NaN", "infinity", "large integer", "deep"],
)
def test_structured_content_that_gemini_would_refuse_or_change_is_given_as_text(structured):
    response = result_for("gemini", structuredContent=structured)["functionResponse"]["response"]
    assert response == {"output": json.dumps(structured)}


@pytest.mark.parametrize("provider", ["mcp", *PROVIDERS])
@pytest.mark.parametrize(
    ("structured", "expected"),
    [
        ({"a": math.nan, "b": "kept"}, "kept"),
        ({"\ud83d": "kept \ud83d"}, "kept"),
        (nested(500), "core"),
        (nested(100_000), "nested too deeply"),
    ],
    ids=["NaN", "surrogate", "deep", "deeper than Python goes"],
)
def test_any_structured_content_gives_valid_json(provider, structured, expected):
    assert expected in json.dumps(result_for(provider, structuredContent=structured), allow_nan=False)


def test_half_an_emoji_that_the_text_escapes_does_not_reach_gemini_bare():
    structured = {"a": "\ud83d"}
    result = result_for("gemini", text(json.dumps(structured)), structuredContent=structured)
    assert result["functionResponse"]["response"] == {"output": json.dumps(structured)}
