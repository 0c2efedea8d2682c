from boxd.diagnostics import AddMount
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
