import pytest

from boxd.backends import TREES
from boxd.diagnostics import AddMount, SetOption
from boxd.model.config import Config
from boxd.model.server import parse_spec
from boxd.policy.needs import find_needs
from boxd.policy.plan import Capabilities
from boxd.policy.planner import make_plan, path_policy
from boxd.supervisor.advice import explain_refused_write


def test_the_mount_that_is_named_is_the_files_own_directory_and_not_the_first_that_could_not_be_made():
    spec = parse_spec({"command": "uvx", "args": ["notes", "--db-path", "/srv/me/work/notes.db"]})
    plan = make_plan("notes", spec, Config(), [], Capabilities(True, True, True))
    notice = explain_refused_write("Read-only file system: '/srv/me'", plan)
    assert notice.fixes == (AddMount("/srv/me/work", writable=True),)


def test_no_mount_and_no_host_is_urged_for_what_only_the_installer_uses(plan, tmp_path):
    (tmp_path / "uv.toml").touch()
    values = [f"{tmp_path}/uv.toml", "https://packages.example.com/simple"]

    def needs(*names):
        planned = plan("uvx tool", env=dict(zip(names, values, strict=True)))
        found = find_needs(planned, path_policy(Config(), []))
        return len(found.paths), len(found.hosts)

    assert needs("SETTINGS", "API_URL") == (1, 1)
    assert needs("UV_CONFIG_FILE", "UV_INDEX") == (0, 0)


def first_fix_for_a_write(path, project):
    (project / "data").mkdir()
    (project / "link").symlink_to("/usr")
    (project / "server.py").touch()
    spec = parse_spec({"command": "python3", "args": ["server.py"], "box": {"host_path": str(project)}})
    config = Config(allowed_mount_roots=[str(project)])
    plan = make_plan("notes", spec, config, [], Capabilities(True, True, True))
    return explain_refused_write(f"Read-only file system: '{path}'", plan).fixes[0]


@pytest.mark.parametrize("path", ["data/x", "./data/x.db", f"{TREES}/project-1/data/x"])
def test_a_write_in_a_directory_of_the_project_is_first_offered_that_directory(path, tmp_path):
    fix = first_fix_for_a_write(path, tmp_path)
    assert (fix.source, fix.writable) == (f"{tmp_path}/data", True)


@pytest.mark.parametrize("path", ["x.db", "missing/x", "../x.db", "link/x", "link/lib/x"])
def test_no_directory_is_offered_that_is_not_the_projects_own(path, tmp_path):
    assert isinstance(first_fix_for_a_write(path, tmp_path), SetOption)
