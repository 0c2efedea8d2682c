"""What `boxd run` makes of its words, with and without a `--`."""

import pytest

from boxd.cli.run_words import RunGrammar, RunWords
from boxd.errors import InvalidRequestError

GRAMMAR = RunGrammar({"--home": True, "--network": True, "--rw": False}, frozenset({"--home"}))


@pytest.fixture
def split(tmp_path, monkeypatch):
    for program in ("mcp-tool", "both"):
        (tmp_path / program).touch(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:/usr/bin:/bin")
    return lambda line: GRAMMAR.split(line.split(), {"notes", "both"}.__contains__)


@pytest.mark.parametrize(
    ("line", "options", "command"),
    [
        ("--rw -- notes --rw", "--rw", "notes --rw"),
        ("npx -y pkg", "", "npx -y pkg"),
        ("--network off --rw uvx pkg --network test", "--network off --rw", "uvx pkg --network test"),
        ("--network=off npm run mcp -- -v", "--network=off", "npm run mcp -- -v"),
        ("./server", "", "./server"),
        ("mcp-tool", "", "mcp-tool"),
        ("--rw in-the-image", "--rw", "in-the-image"),
        ("both run image", "", "both run image"),
    ],
)
def test_a_command_is_found(split, line, options, command):
    assert split(line) == RunWords(options.split(), command.split())


@pytest.mark.parametrize("name", ["notes", "both", "ntoes", "cat"])
def test_one_word_is_a_saved_servers_name_even_if_it_is_mistyped(split, name):
    assert split(name) == RunWords([], [], name)
    assert split(f"{name} --home /h") == split(f"--home /h {name}") == RunWords(["--home", "/h"], [], name)


@pytest.mark.parametrize("line", ["notes --rw", "--rw notes", "notes extra", "notes -- cat", "ntoes --network off"])
def test_a_saved_server_takes_no_options_and_no_arguments(split, line):
    with pytest.raises(InvalidRequestError, match="saved server"):
        split(line)
