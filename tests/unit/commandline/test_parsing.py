"""Taking a command line apart into what to install and what to run."""

import shlex

import pytest

from boxd.commandline.parsing import parse_command
from boxd.errors import InvalidSpecError


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("python -u -X dev s.py -m", {"argv": ("python3", "-u", "-X", "dev", "s.py", "-m"), "script": "s.py"}),
        ("python -m pkg data.py", {"script": None, "ecosystem": "python"}),
        ("python3.12 s.py", {"python": "3.12"}),
        ("/p/.venv/bin/python3.12 -m x", {"argv": ("python3", "-m", "x"), "project": "/p", "python": None}),
        ("uvx tool@1.2 -q", {"argv": ("tool", "-q"), "tool": "tool==1.2", "guessed": True}),
        ("/home/me/.local/bin/uvx -q tool[a]@latest", {"argv": ("tool",), "tool": "tool[a]"}),
        ("uvx --from=git+https://h/r@v1 run", {"argv": ("run",), "tool": "git+https://h/r@v1", "guessed": False}),
        (
            "uvx --with mcp<2 -w a[x,y]>=1,<2,b --python=3.10 t",
            {"packages": ("mcp<2", "a[x,y]>=1,<2", "b"), "python": "3.10"},
        ),
        ("uv tool run -i https://h/simple t", {"tool": "t", "installer_options": ("--index-url=https://h/simple",)}),
        ("uv --directory /p run --frozen srv", {"argv": ("srv",), "directory": "/p", "uv_run": ("--frozen",)}),
        ("uv run /p/main.py", {"argv": ("python3", "/p/main.py"), "script": "/p/main.py"}),
        ("uv run -m pkg", {"argv": ("python3", "-m", "pkg")}),
        ("uv run --with mcp[cli] mcp run /p/s.py", {"argv": ("mcp", "run", "/p/s.py"), "script": "/p/s.py"}),
        ("npx -y @s/p@latest /data -y", {"argv": ("p", "/data", "-y"), "tool": "@s/p@latest", "script": None}),
        ("npx -p a -p b run", {"argv": ("run",), "tool": "a", "packages": ("b",), "guessed": False}),
        ("npx srv --config /c/conf.js", {"script": None}),
        ("npm exec -y pkg -- --flag", {"argv": ("pkg", "--flag"), "tool": "pkg"}),
        ("npm --prefix /p start", {"argv": ("npm", "start"), "directory": "/p"}),
        ("node -r dotenv/config /p/dist/i.js", {"script": "/p/dist/i.js", "ecosystem": "node"}),
        ("bash -c run.sh", {"script": None}),
        ("/p/run.sh", {"script": "/p/run.sh", "ecosystem": None}),
    ],
)
def test_commands_are_taken_apart(line, expected):
    command = parse_command(line.split())
    assert {key: getattr(command, key) for key in expected} == expected


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("uvx --no-such t", "--no-such"),
        ("npx -y", "nothing to run"),
        ("uv pip list", "uv pip"),
        ("uvx --from", "--from"),
    ],
)
def test_a_launcher_option_that_cannot_be_applied_is_refused(line, said):
    with pytest.raises(InvalidSpecError, match=said):
        parse_command(line.split())


@pytest.mark.parametrize(
    ("line", "ecosystem", "tool"),
    [
        ("npx @scope/p@latest a", "node", "@scope/p@latest"),
        ("/home/ada/.nvm/versions/node/v20.1.0/bin/npx -y github:owner/repo", "node", "github:owner/repo"),
        ("npx --registry https://example.test -p pkg bin", "node", "pkg"),
        ("/home/ada/.local/bin/uvx --quiet --python=3.10 --with 'mcp<2' pkg", "python", "pkg"),
        ("uvx --from=git+https://example.test/r@v1 bin", "python", "git+https://example.test/r@v1"),
        ("uvx --from pkg==1.2 bin", "python", "pkg==1.2"),
        ("/srv/app/.venv/bin/python -m app", "python", None),
        ("deno run main.ts", None, None),
    ],
)
def test_a_launcher_goes_by_its_base_name_and_its_options_end_at_the_package(line, ecosystem, tool):
    command = parse_command(shlex.split(line))
    assert (command.ecosystem, command.tool) == (ecosystem, tool)
