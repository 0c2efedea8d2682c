import pytest

from boxd.errors import InvalidRequestError, InvalidSpecError
from boxd.marketplace.entries.answers import missing_inputs
from boxd.marketplace.entries.records import StoredSecretAnswer
from boxd.marketplace.entries.specs import make_spec
from tests.unit.marketplace.server_jsons import made, named, option_of, package, remote

SERVER = package(
    packageArguments=[
        named("--team", isRequired=True),
        named("--limit", format="number", default=10),
        named("--mode", choices=["fast", "safe"]),
        named("--verbose", format="boolean"),
        named("--cache", format="boolean", description="Set to false to do without it"),
        named("--quiet", description="Says nothing of its format"),
        named("--root", format="filepath", isRepeated=True),
        named("--range", "{low}-{high} {other}", variables={"low": {"default": "0"}, "high": {}}),
        named("--token"),
    ]
)


@pytest.mark.parametrize(
    ("answers", "args"),
    [
        ({"limit": ""}, []),
        ({}, ["--limit", "10"]),
        ({"limit": "2.5", "mode": "safe"}, ["--limit", "2.5", "--mode", "safe"]),
        ({"limit": "", "verbose": "Yes", "quiet": "true"}, ["--verbose", "--quiet"]),
        ({"limit": "", "verbose": "false", "quiet": "false"}, []),
        ({"limit": "", "cache": "no"}, ["--cache", "false"]),
        ({"limit": "", "quiet": "very much"}, ["--quiet", "very much"]),
        ({"limit": "", "root": ["/a", "/b"]}, ["--root", "/a", "--root", "/b"]),
        ({"limit": "", "high": "{low}"}, ["--range", "0-{low} {other}"]),
        ({"limit": "", "high": "${secret:other}"}, ["--range", "0-$${secret:other} {other}"]),
        ({"limit": "", "token": "hunter2"}, ["--token", "${secret:notes.token}"]),
        ({"limit": "", "token": StoredSecretAnswer("mine")}, ["--token", "${secret:mine}"]),
    ],
)
def test_answers_become_arguments(answers, args):
    assert made(SERVER, {"team": "a"} | answers).spec["args"][2:] == ["--team", "a", *args]


@pytest.mark.parametrize(
    ("answers", "said"),
    [
        ({"team": ""}, "needs a value for team"),
        ({"team": [""]}, "needs a value for team"),
        ({"tema": "a"}, "no input named 'tema'"),
        ({"team": ["a", "b"]}, "takes one value"),
        ({"root": ["/a"] * 101}, "up to 100"),
        ({"limit": "ten"}, "not a number"),
        ({"mode": "slow"}, "choices"),
        ({"verbose": "maybe"}, "neither true nor false"),
        ({"token": "a\0"}, "NUL"),
    ],
)
def test_a_wrong_answer_is_refused(answers, said):
    with pytest.raises(InvalidRequestError, match=said):
        made(SERVER, {"team": "a"} | answers)


def test_only_a_required_input_without_a_default_is_missing():
    option = option_of(SERVER)
    assert [wanted.key for wanted in missing_inputs(option, {})] == ["team"]


@pytest.mark.parametrize(
    ("header", "answer", "sent"),
    [
        ({}, "abc", "Bearer abc"),
        ({}, "Bearer abc", "Bearer abc"),
        ({}, "Token abc", "Token abc"),
        ({"description": "The key, without 'Bearer'"}, "abc", "abc"),
        ({"value": "Bearer {key}"}, "abc", "Bearer abc"),
        ({"value": "Bearer {key}"}, "bearer abc", "Bearer abc"),
        ({"value": "Bearer <your key>"}, "abc", "Bearer abc"),
        ({"value": "Token token=${KEY}"}, "abc", "Token token=abc"),
    ],
)
def test_an_authorization_header_has_its_scheme_once(header, answer, sent):
    way = remote(headers=[{"name": "Authorization"} | header])
    (wanted,) = option_of(way).inputs
    spec, secrets = made(way, {wanted.key: answer})
    ((name, secret),) = secrets.items()
    assert "abc" not in str(spec)
    assert spec["headers"]["Authorization"].replace(f"${{secret:{name}}}", secret) == sent


def test_an_answer_stays_in_its_part_of_an_address():
    way = remote("https://{tenant}.example.com/{team}/mcp?key={key}&tools={tools}")
    answers = {"tenant": "acme", "team": "a/b?c", "key": "hunter2"}
    assert made(way, answers).spec == {"url": "https://acme.example.com/a%2Fb%3Fc/mcp?key=${secret:notes.key}&tools="}
    with pytest.raises(InvalidRequestError, match="part of a host's name"):
        made(way, answers | {"tenant": "other.example.org/"})
    with pytest.raises(InvalidSpecError, match="into the host"):
        made(way, answers | {"tenant": StoredSecretAnswer("mine")})
    assert made(remote("{base}/mcp"), {"base": "https://example.com/v1/"}).spec["url"] == "https://example.com/v1/mcp"


def test_pieces_cannot_add_up_to_a_secret_or_a_script():
    def argument(value, **variables):
        return package(packageArguments=[{"type": "positional", "value": value, "variables": variables}])

    pieces = argument("{a}{b}", a={"default": "$"}, b={"value": "{secret:other}"})
    assert made(pieces).spec["args"][2:] == ["$${secret:other}"]
    with pytest.raises(InvalidSpecError, match="right before a secret"):
        made(argument("{a}{token}", a={"default": "$"}, token={}), {"token": "hunter2"})
    with pytest.raises(InvalidSpecError, match="names a script") as error:
        made(argument("/srv/{token}", token={}), {"token": "hunter2.js"})
    assert "hunter2" not in error.value.message


def test_a_short_template_cannot_make_a_huge_spec():
    way = package(environmentVariables=[{"name": "A", "value": "{a}" * 5000, "variables": {"a": {}}}])
    with pytest.raises(InvalidSpecError, match="longer than"):
        made(way, {"a": "x" * 20_000})


def test_two_secrets_are_never_stored_under_one_name():
    option = option_of(package(environmentVariables=[{"name": "A_KEY"}, {"name": "B_KEY"}]))
    with pytest.raises(InvalidSpecError, match="both be stored"):
        make_spec(option, {"A_KEY": "a", "B_KEY": "b"}, lambda key: "same")


@pytest.mark.parametrize(
    ("url", "default", "answers", "path"),
    [
        ("https://example.com/{path}", "v1/mcp", {}, "/v1/mcp"),
        ("https://example.com/{path}", "v1/mcp", {"path": "v2/a?b"}, "/v2/a%3Fb"),
        ("https://example.com{path}", "/v1/mcp", {}, "/v1/mcp"),
        ("https://example.com/{path}", "mcp", {"path": "a/b"}, "/a%2Fb"),
    ],
)
def test_a_variable_whose_default_is_a_path_keeps_its_slashes(url, default, answers, path):
    way = remote(url, variables={"path": {"default": default}})
    assert made(way, answers).spec == {"url": f"https://example.com{path}"}
