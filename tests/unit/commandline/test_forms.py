"""Reducing the ways in which people write a command to one plain line."""

import shlex

import pytest

from boxd.commandline.forms import plain_line
from boxd.errors import InvalidSpecError


@pytest.mark.parametrize(
    ("words", "plain"),
    [
        (["cmd", "/c", "npx", "-y", "pkg"], "npx -y pkg"),
        ([r"C:\Windows\System32\cmd.exe", "/d", "/s", "/C", "npx.cmd -y pkg"], "npx -y pkg"),
        ([r"C:\Program Files\nodejs\node.exe", r"C:\Program Files\nodejs\npx-cli.js", "-y", "pkg"], "npx -y pkg"),
        ([r"C:\Users\ada\.local\bin\uvx.exe", "pkg"], "uvx pkg"),
        (["wsl", "-e", "uvx", "pkg"], "uvx pkg"),
        (["npx -y pkg", "more"], "npx -y pkg more"),
        (["uvx --with 'mcp<2' pkg"], "uvx --with 'mcp<2' pkg"),
        (["/home/ada/.local/bin/uvx pkg"], "/home/ada/.local/bin/uvx pkg"),
        (["/opt/My Server/run", "a b"], "'/opt/My Server/run' 'a b'"),
        (['"/opt/My Server/run"'], "'/opt/My Server/run'"),
        (["/usr/bin/env", "-S", "npx -y pkg"], "npx -y pkg"),
        (["pnpm", "dlx", "pkg"], "npx pkg"),
        (["bunx", "pkg"], "npx pkg"),
        (["pipx", "run", "pkg"], "uvx pkg"),
        ([r".venv\Scripts\python.exe", "server.py"], ".venv/bin/python server.py"),
        (["java", "-jar", "/srv/a.jar"], "java -jar /srv/a.jar"),
        (["npx", "mcp-remote", "https://example.test/mcp"], "npx mcp-remote https://example.test/mcp"),
    ],
    ids=lambda value: "" if isinstance(value, str) else " ".join(value),
)
def test_what_stands_around_a_command_is_taken_off(words, plain):
    assert plain_line(words).argv == shlex.split(plain)


def test_variables_before_a_command_become_its_env():
    line = plain_line(["env", "A=1", "B=x=y", "node", "C=3"])
    assert (line.argv, line.env) == (["node", "C=3"], {"A": "1", "B": "x=y"})


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["node", r"C:\servers\index.js"], "is a Windows path"),
        (["uv", "--directory=D:/code", "run", "x"], "is a Windows path"),
        (["cd /srv && npm start"], "it is a shell line"),
        (["npx 'pkg"], "no closing quotation"),
        (["env", "-C", "/srv", "node"], "cannot apply `env -C`"),
        (["cmd", "/c"], "names no program"),
        ([" "], "names no program"),
        (["env"] * 50, "wrapped too many times"),
    ],
)
def test_a_command_that_cannot_be_run_is_refused_with_the_reason(words, said):
    with pytest.raises(InvalidSpecError) as error:
        plain_line(words)
    assert said in error.value.message
    assert error.value.hint
