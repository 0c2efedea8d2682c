"""git inside a sandbox that has a linked worktree mounted."""

import pytest

from tests.support.git import git, repository

pytestmark = pytest.mark.slow_on_docker

COMMIT = "git -c user.name=a -c user.email=a@example.test commit --allow-empty -m Second"


def test_git_works_in_a_mounted_worktree_and_commits_only_if_that_is_writable(daemon):
    main = repository(daemon.root / "main", {"unshared.txt": ""})
    linked = daemon.root / "linked"
    git(main, "worktree", "add", linked)
    commit_and_log = f"cd {linked}; {COMMIT} >/dev/null; git log --format=%s"

    reader = daemon.probe(mounts=[str(linked)])
    assert reader.value("sh(line)", line=commit_and_log) == "First\n"
    assert reader.attempt("open(path, 'a')", path=f"{main}/.git/config") == "EROFS"

    writer = daemon.probe(mounts=[f"{linked}:rw"])
    assert writer.value("sh(line)", line=commit_and_log) == "Second\nFirst\n"
    assert writer.attempt("open(path)", path=f"{main}/unshared.txt") == "ENOENT"
