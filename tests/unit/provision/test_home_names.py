import pytest

from boxd.model.config import Config
from boxd.model.server import parse_spec
from boxd.policy.plan import Capabilities
from boxd.policy.planner import make_plan
from boxd.provision.home_names import Origin, for_unsaved


def home_id(line):
    command, *args = line.split()
    spec = parse_spec({"command": command, "args": args})
    plan = make_plan("name", spec, Config(), [], Capabilities(True, True, True))
    return for_unsaved(None, spec, plan, Origin("uid 1000", "/work")).id


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("uvx notes --db a", "uvx notes@1.2 --db a"),
        ("uvx notes==1.2", "uvx --with mcp<2 notes@latest"),
        ("npx -y @acme/notes@1", "npx @acme/notes@latest"),
        ("docker run -i example.com:5000/notes:1", "docker run -i --rm -e KEY=new example.com:5000/notes:2"),
    ],
)
def test_another_version_of_a_server_has_the_same_home(one, other):
    assert home_id(one) == home_id(other)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("uvx notes --db a", "uvx notes --db b"),
        ("uvx notes", "npx notes"),
        ("npx @acme/notes", "npx @other/notes"),
        ("uvx --from notes serve", "uvx --from other serve"),
        ("uvx --from git+https://a.example/notes notes", "uvx --from git+https://b.example/notes notes"),
        ("docker run -i example.com:5000/notes", "docker run -i example.com:5000/other"),
    ],
)
def test_another_server_has_another_home(one, other):
    assert home_id(one) != home_id(other)


def claim(*argv):
    spec = parse_spec({"command": argv[0], "args": list(argv[1:])})
    plan = make_plan("db", spec, Config(), [], Capabilities(True, True, True))
    return for_unsaved("db", spec, plan, Origin("uid 1000", "/work")).claim


@pytest.mark.parametrize(
    "start", ["python3 -m", "python3 -u -X utf8 -m", "bash -lc", "/bin/zsh -l -c", "node --no-warnings -e", "npm run"]
)
def test_a_name_is_claimed_by_the_code_that_an_interpreter_is_given(start):
    assert claim(*start.split(), "notes") != claim(*start.split(), "other")
    assert claim(*start.split(), "notes") == claim(*start.split(), "notes", "-c", "settings")


@pytest.mark.parametrize(
    ("profiles", "kept"),
    [
        ({}, True),
        ({"default": {"locked": ["persist"]}}, False),
        ({"default": {"locked": ["persist"], "defaults": {"persist": True}}}, True),
    ],
)
def test_a_lock_with_no_value_forbids_a_kept_home(profiles, kept):
    assert Config.model_validate({"profiles": profiles}).profiles["network"].defaults.persist is kept
