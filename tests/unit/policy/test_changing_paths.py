"""A server can change the paths that it may write while boxd looks at them. Each moment for that is tried in turn."""

import contextlib
import itertools
import os
from dataclasses import replace

import pytest

from boxd.backends import Image
from boxd.backends.docker import DockerBackend
from boxd.errors import BoxdError, InvalidSpecError
from boxd.policy.paths import PathPolicy
from boxd.provision.environments import Environment
from boxd.provision.install.context import Layout
from boxd.provision.install.recipe import make_recipe
from boxd.provision.launch import make_launch
from boxd.supervisor.advice import explain_refused_write
from tests.support.harness import write

LOOKS_AT_A_PATH = ("lstat", "stat", "statvfs", "open", "readlink")
# Where servers run as the daemon's user, a plan also looks at what that user may do.
ONE_USER = replace(DockerBackend.capabilities, any_user=False)


@pytest.fixture
def project(tmp_path):
    write(tmp_path, {"project/server.py": "", "project/bin/python": "", "project/data/notes": ""})
    return tmp_path / "project"


@contextlib.contextmanager
def missing(directory):
    aside = directory.with_name("aside")
    directory.rename(aside)
    try:
        yield
    finally:
        aside.rename(directory)


@contextlib.contextmanager
def replaced_by_a_link(directory):
    with missing(directory):
        directory.symlink_to("/etc")
        try:
            yield
        finally:
            directory.unlink()


def outcomes_at_each_moment(action, change, directory):
    """Runs `action` once for each look that it takes at the directory, which is changed for that look alone."""
    for moment in itertools.count():
        looks = itertools.count()

        def disturbed(function, moment=moment, looks=looks):
            def look(path, *args, **kwargs):
                is_the_moment = str(path).startswith(str(directory)) and next(looks) == moment
                with change(directory) if is_the_moment else contextlib.nullcontext():
                    return function(path, *args, **kwargs)

            return look

        with pytest.MonkeyPatch.context() as patch:
            for name in LOOKS_AT_A_PATH:
                patch.setattr(os, name, disturbed(getattr(os, name)))
            try:
                outcome = action()
            except BoxdError as error:
                outcome = error
        if next(looks) <= moment:
            return
        yield outcome


@pytest.mark.parametrize("change", [missing, replaced_by_a_link])
@pytest.mark.parametrize("line", ["python {}/project/server.py", "{}/project/bin/python {}/project/server.py"])
def test_a_plan_mounts_the_directory_that_was_named_or_is_refused_with_a_reason(plan, project, line, change):
    def make_plan():
        return plan(line, capabilities=ONE_USER, host_path=str(project), host_path_mode="rw")

    outcomes = list(outcomes_at_each_moment(make_plan, change, project))

    refusals = [each for each in outcomes if isinstance(each, BoxdError)]
    plans = [each for each in outcomes if not isinstance(each, BoxdError)]
    assert refusals
    assert all(str(project) in refusal.message for refusal in refusals)
    assert {mount.source.resolved for each in plans for mount in each.session.mounts} == {str(project)}


def test_a_refused_write_is_explained_whatever_becomes_of_the_directory(plan, project):
    made = plan("python {}/project/server.py")

    def explain():
        return explain_refused_write("Read-only file system: 'data/notes'", made)

    outcomes = list(outcomes_at_each_moment(explain, replaced_by_a_link, project))

    assert {notice.code for notice in outcomes} == {"write_refused"}
    # Only a directory that was seen to be the project's own is proposed as a mount.
    assert {notice.fixes == explain().fixes for notice in outcomes} == {True, False}


def test_a_root_that_changes_inside_another_is_no_reason_to_refuse_other_servers(project, tmp_path):
    def find_roots():
        return PathPolicy([str(tmp_path), str(project)], []).roots

    outcomes = list(outcomes_at_each_moment(find_roots, replaced_by_a_link, project))

    assert [each for each in outcomes if isinstance(each, BoxdError)] == []
    assert {tuple(roots) for roots in outcomes} == {(str(tmp_path),), (str(tmp_path), str(project))}


def test_an_archive_that_goes_away_while_a_recipe_is_made_counts_as_missing(plan, project):
    write(project, {"requirements.txt": "./data/kit-1.0.tar.gz", "data/kit-1.0.tar.gz": ""})
    made = plan("python {}/project/server.py")

    def digest():
        return make_recipe(made).digest

    with missing(project / "data"):
        without_the_archive = digest()
    outcomes = set(outcomes_at_each_moment(digest, missing, project / "data"))

    assert without_the_archive != digest()
    assert outcomes - {digest()} == {without_the_archive}


def test_a_live_project_whose_node_modules_cannot_be_looked_at_is_refused_with_a_reason(plan, project):
    made = plan("node {}/project/index.js", host_path=str(project), host_path_mode="rw")
    image = Image(id="image", name="image", path="/bin", remedies=())
    environment = Environment("id", Layout(node_modules=["node_modules", "member/node_modules"]))
    (project / "node_modules").symlink_to("too-long" * 100)

    with pytest.raises(InvalidSpecError, match="needs its own node_modules"):
        make_launch(made, image, environment, staged=())
