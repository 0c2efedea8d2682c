import pytest

from boxd.commandline.command import parse_command
from boxd.errors import InvalidSpecError
from boxd.model.raw import check_name, read_json
from boxd.model.server import parse_spec


@pytest.mark.parametrize(
    ("spec", "said"),
    [
        ({}, "command: required"),
        ({"command": "x", "box": {"netwrok": "off"}}, "box: unknown key 'netwrok'; did you mean 'network'?"),
        ({"command": "x", "network": "on"}, "belongs inside 'box'"),
        ({"command": "x", "box": {"network": "yes"}}, "box.network: must be 'on', 'off', 'deny' or a list of hosts"),
        ({"command": "x", "box": {"network": ["https://example.com"]}}, "box.network: give a host alone"),
        ({"command": "x", "disabled_tool": ["rm"]}, "unknown key 'disabled_tool'"),
        ({"command": "x", "box": {"host_path": "~/x"}}, "box.host_path: '~/x' must be an absolute path"),
        ({"command": "x", "box": {"mounts": [{"source": "/a", "mode": "w"}]}}, "box.mounts.0.mode"),
        ({"command": "x", "box": {"memory_mb": 0}}, "box.memory_mb"),
        ({"command": "x", "box": {"cpus": float("nan")}}, "box.cpus"),
        ({"command": "x", "box": {"startup_timeout_sec": -1}}, "box.startup_timeout_sec"),
        ({"command": "x", "box": {"image": "../../containers/x"}}, "box.image"),
        ({"command": "x", "box": {"constraints": ["--index-url x"]}}, "box.constraints.0"),
        ({"command": "x", "box": {"exclude_newer": "01/07/2026"}}, "box.exclude_newer"),
        ({"command": "x", "box": "ro"}, "box: must be an object"),
        ({"command": "x", "args": "a b"}, "args: Input should be a valid list"),
        ({"command": "x", "args": ["a\0"]}, "args.0: must not contain a NUL"),
        ({"command": "x", "args": ["\ud800"]}, "args.0"),
        ({"command": "x", "env": {"A=B": "c"}}, "env.A=B: a variable's name"),
        ({"command": "x", "env": {"A": "${secret:a b}"}}, "env.A: write a secret as"),
        ({"command": "x", "env": {"A": "<hidden>"}}, "env.A: '<hidden>' keeps a stored value"),
        ({"url": "example.com/mcp"}, "url: must be an address"),
        ({"mode": "sse", "extra_args": {}}, "mode: must be 'stdio' beside a command"),
        ([], "A spec is a JSON object"),
    ],
)
def test_a_bad_spec_is_refused_by_field(spec, said):
    with pytest.raises(InvalidSpecError) as error:
        parse_spec(spec)
    assert said in error.value.message
    assert error.value.hint


@pytest.mark.parametrize("value", [["hunter2"], "hunter2\0", "hunter2" * 20_000, "hunter2\ud800"])
def test_a_refusal_never_quotes_an_env_value(value):
    with pytest.raises(InvalidSpecError) as error:
        parse_spec({"command": "x", "env": {"KEY": value}})
    assert "env.KEY" in error.value.message
    assert "hunter2" not in error.value.message


def test_langbots_wrapping_and_untidy_values_mean_the_same_as_the_clean_spec():
    clean = {"command": "x", "args": ["80"], "env": {"A": "true"}, "enabled": False, "box": {"network": "on"}}
    inner = {"command": "x", "args": [80], "cwd": None, "box": {"network": True, "image": "", "env": {"A": True}}}
    assert parse_spec({"name": "n", "enable": False, "mode": "stdio", "extra_args": inner}) == parse_spec(clean)


def test_a_mount_is_written_in_three_ways():
    mounts = parse_spec(
        {"command": "x", "box": {"mounts": ["/a:b", "/c:rw", {"source": "/d", "target": "/e"}]}}
    ).box.mounts
    assert [tuple(dict(mount).values()) for mount in mounts] == [
        ("/a:b", None, "ro"),
        ("/c", None, "rw"),
        ("/d", "/e", "ro"),
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_is_read_in_any_encoding_that_editors_save(encoding):
    assert read_json('{"a": "検索"}\r\n'.encode(encoding)) == {"a": "検索"}


def test_a_key_given_twice_is_refused():
    with pytest.raises(InvalidSpecError, match="'network' appears twice"):
        read_json(b'{"box": {"network": "off", "network": "on"}}')


def test_names():
    assert [check_name(name) for name in ("a-b_c.1", "検索", "हिन्दी", "e\u0301")] == ["a-b_c.1", "検索", "हिन्दी", "é"]
    for name in ("", ".hidden", "a b", "a/b", "x" * 65, "a\n", "a\x1b"):
        with pytest.raises(InvalidSpecError):
            check_name(name)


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
        ("uvx --no-build t", "--no-build"),
        ("npx -y", "nothing to run"),
        ("uv pip list", "uv pip"),
        ("uvx --from", "--from"),
    ],
)
def test_a_launcher_option_that_cannot_be_applied_is_refused(line, said):
    with pytest.raises(InvalidSpecError, match=said):
        parse_command(line.split())


@pytest.mark.parametrize(
    ("written", "left_on"),
    [
        ("mcp__files__delete_all", ["read", "undelete-all"]),
        ("mcp__files__delete_al_0123abcd", ["read", "undelete-all"]),
        ("mcp__files__other", ["read", "delete-all", "undelete-all"]),
    ],
)
def test_a_tool_is_disabled_by_its_name_in_the_catalog_too(written, left_on):
    allows = parse_spec({"command": "files", "disabled_tools": [written]}).tool_filter()
    assert list(filter(allows, ["read", "delete-all", "undelete-all"])) == left_on
