from dataclasses import replace

import pytest

from boxd.diagnostics import AddArguments
from boxd.telemetry.symptoms import diagnose_exit, diagnose_silence, in_the_place_of_http


@pytest.mark.parametrize(
    ("output", "names"),
    [
        ("Error: BRAVE_API_KEY environment variable is required", ["BRAVE_API_KEY"]),
        ("Please set SLACK_BOT_TOKEN and SLACK_TEAM_ID environment variables", ["SLACK_BOT_TOKEN", "SLACK_TEAM_ID"]),
        ("KeyError: 'TOKEN'", ["TOKEN"]),
        ("ERROR: GIVEN_KEY and OTHER_KEY must be set", ["OTHER_KEY"]),
        ("An API key is required.", ["NAME"]),
    ],
)
def test_a_missing_variable_is_named(output, names):
    assert [fix.name for fix in diagnose_exit(output, {"GIVEN_KEY"}).fixes] == names


@pytest.mark.parametrize(
    ("output", "arguments"),
    [
        ("usage: x\nx: error: the following arguments are required: --db, -u/--user", "--db VALUE --user VALUE"),
        ("Error: Missing option '--repository' / '-r'.", "--repository VALUE"),
        ("error: missing required argument 'directory'", "ARGUMENT"),
        ("Please provide a database URL as a command-line argument", "ARGUMENT"),
        ("Usage: server <allowed-directory>", "ARGUMENT"),
    ],
)
def test_a_missing_argument_is_named(output, arguments):
    (fix,) = diagnose_exit(output, ()).fixes
    assert (type(fix), " ".join(fix.arguments)) == (AddArguments, arguments)


@pytest.mark.parametrize(
    "output",
    [
        "Error [ERR_MODULE_NOT_FOUND]: package not found",
        "Warning: LOG_LEVEL is not set\nZeroDivisionError",
        "GIVEN_KEY is missing a prefix for this token",
        "File /app/MY_NOTES.md not found",
    ],
)
def test_other_failures_are_not_taken_for_a_missing_key(output):
    assert diagnose_exit(output, {"GIVEN_KEY"}) is None


@pytest.mark.parametrize(
    ("output", "cause"),
    [
        ("INFO:     Uvicorn running on http://127.0.0.1:8000", "HTTP"),
        ("MCP server listening on port 3001", "HTTP"),
        ("Serving HTTP on 0.0.0.0 port 8000", "HTTP"),
        ('Loading...{"result":{},"jsonrpc":"2.0","id":0}', "one line"),
        ('{\n  "jsonrpc": "2.0",', "one line"),
        ("Content-Length: 52", "one line"),
    ],
)
def test_a_silence_is_explained(output, cause):
    assert cause in diagnose_silence(output).cause


@pytest.mark.parametrize("output", ["", "Loading", "Dashboard running at http://localhost:80\nServer running on stdio"])
def test_no_cause_is_made_up_for_a_silence(output):
    assert diagnose_silence(output) is None


@pytest.mark.parametrize(
    ("command", "mended"),
    [
        ("uvx notes", "uvx notes --transport stdio"),
        ("npx notes streamableHttp", "npx notes stdio"),
        ("uvx notes --mode=sse -v", "uvx notes --mode=stdio -v"),
    ],
)
def test_a_server_of_http_is_asked_for_stdio_in_its_own_words(command, mended):
    (fix,) = diagnose_silence("Listening on port 80").fixes
    completed = in_the_place_of_http(replace(fix, server="a", command=tuple(command.split())))
    assert completed.action() == f"run `boxd edit a -- {mended}`"
