import os
from dataclasses import replace

import pytest

from boxd.backends.docker import DockerBackend
from boxd.policy.worktrees import missing_git_directory
from tests.support.git import git, repository
from tests.support.harness import write


@pytest.fixture
def main(tmp_path):
    main = repository(tmp_path / "main")
    git(main, "worktree", "add", tmp_path / "linked")
    return main


@pytest.fixture
def mounts(plan, tmp_path):
    def make(*written, **options):
        made = plan(mounts=[f"{tmp_path}/{each}" for each in written], **options).session.mounts
        return {mount.target.removeprefix(f"{tmp_path}/"): mount.writable for mount in made}

    return make


def test_a_worktree_brings_its_git_directory_in_its_own_mode(main, mounts):
    assert mounts("linked") == {"linked": False, "main/.git": False}
    assert mounts("linked:rw") == {"linked": True, "main/.git": True}
    assert mounts("linked:rw", "main") == {"linked": True, "main": False}


def test_a_submodule_brings_only_its_own_git_directory(main, mounts, tmp_path):
    git(main, "submodule", "add", repository(tmp_path / "library"), "vendor/library")
    assert list(mounts("main/vendor/library")) == ["main/vendor/library", "main/.git/modules/vendor/library"]


def test_a_git_file_that_names_another_repository_brings_nothing(main, mounts, tmp_path):
    git(main, "submodule", "add", repository(tmp_path / "library"), "library")
    (tmp_path / "own").mkdir()
    for named in ("main/.git", "main/.git/worktrees/linked", "main/.git/modules/library"):
        write(tmp_path, {"own/.git": f"gitdir: {tmp_path}/{named}\n"})
        assert mounts("own:rw") == {"own": True}
        assert missing_git_directory(f"{tmp_path}/own", []) is None

    (tmp_path / "own/.git").unlink()
    (tmp_path / "own/.git").symlink_to(tmp_path / "linked/.git")
    assert mounts("own:rw") == {"own": True}


def test_long_runs_of_spaces_do_not_stall_the_daemon(mounts, tmp_path):
    """A pattern that backtracks would need minutes for each of these."""
    spaces = " " * 250_000
    write(
        tmp_path,
        {"own/.git": f"gitdir: {spaces}\nx", "other/.git": "gitdir: ../dir", "dir/config": f"worktree={spaces}"},
    )
    assert mounts("own:rw", "other") == {"own": True, "other": False}


def test_a_back_link_that_the_server_can_write_proves_nothing(main, mounts, tmp_path):
    forged = "main/.git/worktrees/linked"
    write(tmp_path, {"own/.git": f"gitdir: {tmp_path}/{forged}\n", f"{forged}/gitdir": f"{tmp_path}/own/.git\n"})
    assert mounts("own:rw", f"{forged}:rw") == {"own": True, forged: True}


def test_a_git_directory_outside_the_roots_is_only_named(mounts, tmp_path, tmp_path_factory):
    main = repository(tmp_path_factory.mktemp("outside") / "main")
    git(main, "worktree", "add", tmp_path / "linked")
    assert mounts("linked:rw") == {"linked": True}
    assert missing_git_directory(f"{tmp_path}/linked", []) == f"{main}/.git"


def test_a_git_directory_that_the_servers_user_may_not_use_is_left_out(main, mounts, monkeypatch):
    as_the_daemon = replace(DockerBackend.capabilities, any_user=False)
    assert mounts("linked:rw", capabilities=as_the_daemon) == {"linked": True, "main/.git": True}
    monkeypatch.setattr(os, "access", lambda path, mode: path != f"{main}/.git")
    assert mounts("linked:rw", capabilities=as_the_daemon) == {"linked": True}


def test_a_profile_that_locks_the_mounts_gets_no_more(main, mounts, tmp_path):
    profile = {"locked": ["mounts"], "defaults": {"mounts": [f"{tmp_path}/linked"]}}
    assert mounts("linked", profile="fixed", config={"profiles": {"fixed": profile}}) == {"linked": False}
