"""Finding, hiding and restoring the keys in arguments and URLs."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from boxd.model.keys import HIDDEN, keys_in, may_hold_a_key, restored_args, shown_args, shown_url

RANDOM = "q7Lw2Zp9Xv4Kc8Rt1Nb6"


@pytest.mark.parametrize(
    ("args", "key"),
    [
        (["--api-key", "hunter"], "hunter"),
        (["--figma-api-key=a b&c"], "a b&c"),
        (["--accessToken", "-hunter"], "-hunter"),
        (["--db-pass", "/hunter"], "/hunter"),
        (["-e", "API_TOKEN=hunter"], "hunter"),
        (["--header", "Authorization: Bearer hunter"], "hunter"),
        (["--header=X-Api-Key:hunter"], "hunter"),
        (["--headers", "Authorization", "Bearer hunter"], "hunter"),
        (["-H", "X-API-Key", "hunter"], "hunter"),
        (["--config", '{"region": "eu", "apiKey": "a hunter"}'], "a hunter"),
        (["--config", r'"{\"apiKey\":\"hunter\"}"'], "hunter"),
        (["-c", "serve --token hunter --port 80"], "hunter"),
        (["postgres://me:hunter@db:5432/app"], "hunter"),
        (["-c", f"./fetch.sh {RANDOM}"], RANDOM),
        ([f"/opt/bin/fetch '{RANDOM}' --quiet"], RANDOM),
        (["-lc", "API_KEY=hunter exec serve"], "hunter"),
        (["-c", "serve --token \\\n  hunter"], "hunter"),
        (["-c", "npm config set //example.com/:_authToken hunter"], "hunter"),
        (["curl --user me:hunter https://example.com"], "hunter"),
        (["--url=redis://:hu/nt@er@db"], "hu/nt@er"),
        (["me:hunter@tcp(db:3306)/app"], "hunter"),
        (["Server=db;Password=hunter;Encrypt=true"], "hunter"),
        (["https://mcp.example.com/mcp?region=eu&exaApiKey=hunter&v=2"], "hunter"),
        ([f"https://mcp.example.com/s/{RANDOM}/mcp"], RANDOM),
        (["git+https://hunterhunterhunter@git.example.com/a.git"], "hunterhunterhunter"),
        (["--headers", "Api-Key", "hunter"], "hunter"),
        (["--headers", "PRIVATE-TOKEN", "hunter"], "hunter"),
        (["--password", "$ECRET99"], "$ECRET99"),
        (["--api-keys", "hunter,other"], "hunter,other"),
        (["--dbpass", "hunter"], "hunter"),
        (["--user", "me:hunter"], "hunter"),
        (["--user=me:hunter"], "hunter"),
        (["--dsn", "me:hunter@db:3306/app"], "hunter"),
        (["Server=db;Password=hun ter;Encrypt=true"], "hun ter"),
        (["0123456789abcdef" * 2], "0123456789abcdef" * 2),
        (["-k", RANDOM], RANDOM),
        (["sk-proj-Hunterhunterhunter"], "sk-proj-Hunterhunterhunter"),
        (["0f8fad5b-d9cb-469f-a165-70867728950e"], "0f8fad5b-d9cb-469f-a165-70867728950e"),
        (["postgres://me:hunter@db/${secret:name}"], "hunter"),
    ],
)
def test_a_key_is_hidden_and_nothing_else_is(args, key):
    assert keys_in(args) == [key]
    assert shown_args(args) == [word.replace(key, HIDDEN) for word in args]
    assert may_hold_a_key(args)
    assert restored_args(shown_args(args), args) == args


@pytest.mark.parametrize(
    "args",
    [
        ["-y", "@modelcontextprotocol/server-sequential-thinking@2025.7.1"],
        ["awslabs.aws-documentation-mcp-server@latest", "--db-path", "notes.db"],
        ["--max-tokens", "4000", "--no-auth", "stdio", "--auth", "--port", "80"],
        ["--proxy-bypass", "a.test", "--user", "me", "--user", "1000:1000", "-u", "https://example.com"],
        ["--overpass", "https://example.com", "--max-api-tokens", "4000", "-u", "server:app"],
        ["--user", "node:node", "--user=1000:users"],
        ["mcp-auth", "stdio", "npm:server@1.20", "example:1.0@sha256:12345a"],
        ["run", "-e", "API_KEY", "example/server", "-H", "X-Region", "eu"],
        ["--credentials", "/srv/keys/account.json", "--token-file", "token"],
        ["--from", "git+https://git.example.com/a/b@8d3f9a1c2b4e5f60718293a4b5c6d7e8f9012345"],
        ["git+ssh://git@git.example.com/a/b.git", "https://example.com:8080/pkg@1.0"],
        ["example/server@sha256:8d3f9a1c2b4e5f60718293a4b5c6d7e8f90123458d3f9a1c2b4e5f60718293a4"],
        [f"/srv/{RANDOM}/server.py", "--tools", "getUserById,listOpenPullRequests"],
    ],
)
def test_ordinary_arguments_are_left_alone(args):
    assert shown_args(args) == args
    assert not may_hold_a_key(args)


@pytest.mark.parametrize(
    "args",
    [
        ["--api-key", "${secret:k}"],
        ["--header", "Authorization: Bearer ${secret:my_token}"],
        ["postgres://me:${secret:password}@db/app"],
        ["-c", 'serve --token "$TOKEN"'],
    ],
)
def test_a_reference_is_shown_though_it_stands_for_a_key(args):
    assert shown_args(args) == args
    assert may_hold_a_key(args)


def test_a_url_keeps_all_but_its_key():
    assert shown_url("https://example.com/mcp?token=abc&mode=ro") == f"https://example.com/mcp?token={HIDDEN}&mode=ro"


def test_keys_follow_their_options_when_arguments_are_moved_or_added():
    stored = ["--key", "first", "--secret", "second"]
    given = ["-v", "--secret", HIDDEN, "--key", HIDDEN]
    assert restored_args(given, stored) == ["-v", "--secret", "second", "--key", "first"]


@pytest.mark.parametrize(
    ("given", "stored"),
    [
        (["--key", HIDDEN], []),
        (["--key", f"{HIDDEN}new"], ["--key", "old"]),
        ([f"postgres://me:{HIDDEN}@elsewhere/app"], ["postgres://me:old@db/app"]),
        (["--key", HIDDEN], ["--key", "first", "--key", "second"]),
    ],
)
def test_a_hidden_key_that_cannot_be_placed_is_refused(given, stored):
    with pytest.raises(ValueError, match="as it was shown"):
        restored_args(given, stored)


PIECES = ["--key", "token", "=", ":", "://", "@", " ", '"', "&", "a", "${secret:k}", RANDOM, HIDDEN]


@given(st.lists(st.lists(st.sampled_from(PIECES), max_size=6).map("".join), max_size=5))
def test_writing_back_what_was_shown_changes_nothing(args):
    assert restored_args(shown_args(args), args) == args
