import shlex

import pytest

from boxd.commandline.forms import plain_line
from boxd.commandline.parsing import parse_command
from boxd.errors import InvalidSpecError


def parse(line):
    return parse_command(plain_line(shlex.split(line)).argv)


@pytest.mark.parametrize(
    "line",
    [
        "npx --yes=true --loglevel error --no-update-notifier pkg@1 --port 1",
        "npx --allow-scripts=a,b --ignore-scripts=false -- pkg@1 --port 1",
        "npm --silent exec --yes pkg@1 -- --port 1",
        "pnpm --silent dlx --allow-build esbuild pkg@1 --port 1",
        "yarn dlx -q pkg@1 --port 1",
        "bunx --bun pkg@1 --port 1",
    ],
)
def test_options_that_change_nothing_in_a_sandbox_give_the_plain_command(line):
    assert parse(line) == parse("npx pkg@1 --port 1")


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("npx --legacy-peer-deps --omit dev p", {"installer_options": ("--legacy-peer-deps", "--omit=dev")}),
        ("npx --@a:registry https://r @a/p", {"installer_options": ("--@a:registry=https://r",), "tool": "@a/p"}),
        ("npx -p p -c 'run it'", {"argv": ("sh", "-c", "run it"), "tool": "p", "guessed": False}),
        ("pnpm --package=p dlx run", {"argv": ("run",), "tool": "p"}),
        ("npx --prefix /p tsx --tsconfig a.json src/a.ts", {"project": "/p", "script": "src/a.ts"}),
        ("node --disable-warning X --env-file-if-exists .env a.js", {"script": "a.js"}),
        ("node --run start", {"script": None}),
        ("npm run mcp --prefix=/p -- --prefix a", {"argv": ("npm", "run", "mcp", "--", "--prefix", "a")}),
        ("pnpm -C /p -s run mcp --dir a", {"argv": ("pnpm", "-s", "run", "mcp", "--dir", "a"), "directory": "/p"}),
        ("/opt/bin/yarn --cwd=/p start", {"argv": ("yarn", "start"), "directory": "/p", "ecosystem": "node"}),
        ("pnpm exec tsx src/a.ts", {"script": "src/a.ts", "tool": None}),
        ("pnpm --filter server exec tsx src/a.ts", {"script": None}),
    ],
)
def test_an_option_is_applied(line, expected):
    command = parse(line)
    assert {name: getattr(command, name) for name in expected} == expected


@pytest.mark.parametrize("option", ["--node-options=--no-warnings", "--node-options --no-warnings"])
def test_the_node_options_of_npx_become_a_variable(option):
    line = plain_line(f"npx -y {option} pkg --node-options=own".split())
    assert line.argv == ["npx", "-y", "pkg", "--node-options=own"]
    assert line.env == {"NODE_OPTIONS": "--no-warnings"}


def test_an_option_that_would_read_a_file_of_the_hosts_is_refused():
    with pytest.raises(InvalidSpecError, match="--userconfig"):
        parse("npx --userconfig /etc/npmrc pkg")
