"""Deciding works from facts that it is given, and advising changes nothing but the warnings."""

from dataclasses import replace

import pytest

from boxd.diagnostics import NoticeCode
from boxd.errors import MountNotAllowedError, ProfileViolationError
from boxd.model.config import Config
from boxd.model.server import parse_spec
from boxd.policy.deciding import HostFacts, decide_plan, read_request
from boxd.policy.paths import HostPath
from boxd.policy.plan import Mount, Project, User
from boxd.policy.planner import make_plan
from tests.unit.conftest import DOCKER

# No such directory exists, so any look at the disk would refuse it.
NOWHERE = HostPath("/nowhere", "/nowhere", device=1, inode=2, uid=7, gid=8, is_directory=True)


def decide(spec, facts, **config):
    return decide_plan("name", read_request(parse_spec(spec), Config(**config), DOCKER), facts)


def test_mounts_make_a_session_private_and_give_it_their_user():
    spec = {"command": "server", "box": {"mounts": ["/nowhere"]}}
    session = decide(spec, HostFacts(mounts=(Mount(NOWHERE, "/nowhere", False),), user=User(7, 8))).session
    assert (session.private, session.max_processes, session.user) == (True, 1, User(7, 8))
    assert not decide({"command": "server"}, HostFacts()).session.private


def test_an_inferred_project_is_held_to_the_profiles_lock():
    facts = HostFacts(project=Project(NOWHERE, live=False, manifest_directory=".", script="server.py"))
    spec = {"command": "python", "args": ["/nowhere/server.py"]}
    assert decide(spec, facts).project == facts.project
    with pytest.raises(ProfileViolationError, match="the command needs /nowhere"):
        decide(spec, facts, profiles={"default": {"locked": ["host_path"]}})


def test_a_docker_line_that_names_a_user_does_not_run_as_root():
    spec = {"command": "docker", "args": ["run", "-i", "--user", "1000", "image"]}
    with pytest.raises(MountNotAllowedError, match="that is root"):
        decide(spec, HostFacts(user=User(0, 0)))


@pytest.mark.parametrize("persist", [True, False])
def test_a_plan_without_advice_lacks_only_its_warnings(tmp_path, persist):
    spec = parse_spec({"command": "mcp-server-memory", "args": [str(tmp_path)], "box": {"persist": persist}})
    advised = make_plan("name", spec, Config(), [], DOCKER)
    unadvised = make_plan("name", spec, Config(), [], DOCKER, advise=False)

    codes = [notice.code for notice in advised.warnings]
    assert NoticeCode.PATH_NOT_MOUNTED in codes
    assert (NoticeCode.DATA_BESIDE_CODE in codes) == (not persist)
    assert (unadvised.data_in_home is not None) == persist
    assert unadvised == replace(advised, warnings=())
