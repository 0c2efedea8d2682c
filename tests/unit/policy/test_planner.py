import pytest

from boxd.errors import InvalidSpecError, MountNotAllowedError, ProfileViolationError
from boxd.model.config import Config
from boxd.model.server import parse_spec
from boxd.policy.plan import Limits
from boxd.policy.planner import make_plan
from tests.support.harness import write
from tests.unit.conftest import DOCKER


def test_the_defaults_are_closed(plan):
    session = plan().session
    assert (session.network, session.read_only_root, session.mounts, session.private) == (False, True, (), False)


def test_the_shipped_profiles(plan):
    assert plan(profile="network").session.network
    assert not plan(profile="network", network="off").session.network
    assert plan(profile="strict").session.private
    assert plan(profile="strict").session.limits == Limits(1, 512, 128)
    assert plan(profile="offline", network="off").install_indexes


@pytest.mark.parametrize(
    ("box", "said"),
    [
        ({"profile": "offline", "network": "on"}, "box.network: the profile 'offline' locks it to \"off\""),
        ({"profile": "strict", "mounts": ["/x"]}, "box.mounts: the profile 'strict' locks it to []"),
        ({"profile": "strict", "session": "shared"}, "box.session"),
        ({"profile": "strict", "memory_mb": 513}, "box.memory_mb: 513 is above the ceiling of 512"),
        ({"cpus": 8.5}, "box.cpus"),
        ({"pids_limit": 4097}, "box.pids_limit"),
        ({"startup_timeout_sec": 3601}, "box.startup_timeout_sec"),
    ],
)
def test_a_request_past_the_profile_is_refused_and_never_trimmed(plan, box, said):
    with pytest.raises(ProfileViolationError) as error:
        plan(**box)
    assert said in error.value.message


def test_what_the_operator_sets_in_the_default_profile_binds_the_others(plan):
    config = {"profiles": {"default": {"locked": ["image"], "ceilings": {"memory_mb": 2048}}, "own": {}}}
    for profile in ("default", "network", "offline", "strict", "own"):
        for box in ({"image": "x"}, {"memory_mb": 2049}):
            with pytest.raises(ProfileViolationError):
                plan(config=config, profile=profile, **box)


def test_a_field_that_the_operator_locks_in_the_default_profile_keeps_its_value_in_the_shipped_ones(plan):
    config = {"profiles": {"default": {"locked": ["network"]}}}
    assert not plan(config=config, profile="network").session.network


def test_a_spec_can_choose_only_among_the_allowed_profiles(plan):
    config = {"default_profile": "strict", "allowed_profiles": ["offline"]}
    assert plan(config=config).session.private
    assert not plan(config=config, profile="offline").session.private
    with pytest.raises(ProfileViolationError, match="no profile 'network'"):
        plan(config=config, profile="network")
    with pytest.raises(InvalidSpecError, match="no profile 'stirct'"):
        plan(profile="stirct")


@pytest.mark.parametrize(
    ("line", "project"),
    [
        ("python {}/py/src/server.py", "py"),
        ("python {}/bare/server.py", "bare"),
        ("node {}/js/build/index.js", "js"),
        ("npx tsx {}/js/src/index.ts", "js"),
        ("uv --directory {}/py run server", "py"),
        ("uv run --project {}/py server", "py"),
        ("{}/py/.venv/bin/python -m server", "py"),
        ("uvx --from {}/py server", "py"),
        ("bash {}/py/src/run.sh", "py"),
        ("npx -y filesystem-server {}/py", None),
        ("uvx mcp-server-git --repository {}/py", None),
        ("/usr/local/bin/server", None),
    ],
)
def test_the_project_is_inferred_from_what_runs_and_not_from_data(plan, tmp_path, line, project):
    files = ["py/requirements.txt", "py/src/server.py", "bare/server.py", "js/package.json", "js/build/package.json"]
    write(tmp_path, dict.fromkeys([*files, "js/build/index.js", "js/src/index.ts", "py/src/run.sh"], ""))
    found = plan(line).project
    assert (found and found.source.written) == (project and str(tmp_path / project))


@pytest.mark.parametrize(
    ("line", "manifest", "workspace"),
    [
        ("uv --directory {}/all/{member} run a", "pyproject.toml", '[tool.uv.workspace]\nmembers = ["packages/*"]'),
        ("node {}/all/{member}/index.js", "package.json", '{"workspaces": ["./packages/*"]}'),
    ],
)
def test_the_project_of_a_workspaces_member_is_the_workspace(plan, tmp_path, line, manifest, workspace):
    write(tmp_path / "all", {manifest: workspace, f"packages/a/{manifest}": "", f"apart/{manifest}": ""})
    assert plan(line.replace("{member}", "packages/a")).project.source.written == f"{tmp_path}/all"
    assert plan(line.replace("{member}", "apart")).project.source.written == f"{tmp_path}/all/apart"


def test_a_path_that_only_the_named_image_has_is_no_project(plan):
    assert plan("python /app/server.py", image="mine", cwd="/app").project is None


@pytest.mark.parametrize(
    ("line", "options", "said"),
    [
        ("python server.py", {}, "nothing says where it starts"),
        ("python server.py", {"cwd": "sub"}, "nothing says where it starts"),
        ("python {}/b/server.py", {"host_path": "{}/a"}, "outside the project"),
        ("python ../b/server.py", {"host_path": "{}/a"}, "outside the project"),
        ("server", {"host_path": "{}/a/server.py"}, "is a file"),
        ("uvx server", {"host_path_mode": "rw"}, "no project to make writable"),
    ],
)
def test_a_command_that_could_not_find_its_files_is_refused_when_saved(plan, tmp_path, line, options, said):
    write(tmp_path, {"a/server.py": "", "b/server.py": ""})
    with pytest.raises(InvalidSpecError, match=said):
        plan(line, **{key: value.format(tmp_path) for key, value in options.items()})


def test_two_mounts_cannot_share_a_target(plan, tmp_path):
    with pytest.raises(InvalidSpecError, match="two mounts"):
        plan(mounts=[str(tmp_path), f"{tmp_path}/:rw"])


def test_a_mount_may_lie_only_inside_a_read_only_one_and_behind_no_link(plan, tmp_path):
    write(tmp_path, {"docs/out/x": "", "other/x": ""})
    (tmp_path / "docs/link").symlink_to("/usr/local/sbin")
    assert len(plan(mounts=[f"{tmp_path}/docs", f"{tmp_path}/docs/out:rw"]).session.mounts) == 2
    with pytest.raises(MountNotAllowedError, match="could put a link"):
        plan(host_path=f"{tmp_path}/docs", host_path_mode="rw", mounts=[f"{tmp_path}/docs/out"])
    with pytest.raises(MountNotAllowedError, match="behind a link"):
        plan(mounts=[f"{tmp_path}/docs", {"source": f"{tmp_path}/other", "target": f"{tmp_path}/docs/link"}])


@pytest.mark.parametrize("how", ["rw", "mount"])
def test_a_server_cannot_widen_its_project_by_deleting_its_manifest(plan, tmp_path, how):
    write(tmp_path, {"requirements.txt": "", "app/requirements.txt": "", "app/server.py": ""})
    box = {"host_path_mode": "rw"} if how == "rw" else {"mounts": [f"{tmp_path}/app:rw"]}
    assert plan("python {}/app/server.py", **box).project.source.written == f"{tmp_path}/app"
    (tmp_path / "app/requirements.txt").unlink()
    with pytest.raises(InvalidSpecError, match="does not look for it above"):
        plan("python {}/app/server.py", **box)


def with_secret(command, *args):
    spec = parse_spec({"command": command, "args": args})
    return make_plan("name", spec, Config(), [], DOCKER, {"k": "it's $$ two"})


def test_a_secret_stays_one_word_where_a_line_is_split():
    made = with_secret("cmd", "/c", "env A=${secret:k} server --key ${secret:k}")
    assert (list(made.command.argv), made.env) == (["server", "--key", "it's $$ two"], {"A": "it's $$ two"})


@pytest.mark.parametrize("line", [["sh", "-c"], ["/bin/bash", "-lc"], ["docker", "run", "-i", "image", "sh", "-c"]])
def test_a_secret_is_never_given_to_a_shell_as_code(line):
    with pytest.raises(InvalidSpecError, match="as code"):
        with_secret(*line, "server ${secret:k}")
    made = with_secret(*line, 'server "$0"', "${secret:k}")
    assert (made.command.argv if made.command else made.args)[-1] == "it's $$ two"
