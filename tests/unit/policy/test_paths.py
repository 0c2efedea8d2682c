import os
import socket
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from boxd.errors import InvalidSpecError, MountNotAllowedError
from boxd.policy.paths import PathPolicy, check_target, resolve

FOLDERS = ["root", "root/a", "root/a/b", "root/検索 x", "root2", "root2/a", "out", "out/a"]
NAMES = ["root", "root2", "out", "a", "b", "検索 x", "..", ".", "", "link0", "link1", "link2"]
links = st.lists(st.tuples(st.sampled_from(FOLDERS), st.sampled_from(FOLDERS), st.booleans()), max_size=3)


def is_really_inside(path, root):
    """Climbs with the kernel's own `..`, and so shares no reasoning with the policy."""
    while not os.path.samefile(path, root):
        if os.path.samefile(path, "/"):
            return False
        path += "/.."
    return True


@settings(max_examples=300)
@given(links, st.data())
def test_a_directory_is_admitted_exactly_if_it_really_is_under_a_root(links, data):
    with tempfile.TemporaryDirectory() as top:
        for folder in FOLDERS:
            Path(top, folder).mkdir()
        for number, (place, target, relative) in enumerate(links):
            leads_to = os.path.relpath(target, place) if relative else f"{top}/{target}"
            Path(top, place, f"link{number}").symlink_to(leads_to)
        path = f"{top}/root"
        for _ in range(data.draw(st.integers(0, 6))):
            path += "/" + data.draw(st.sampled_from([name for name in NAMES if os.path.isdir(f"{path}/{name}")]))
        policy = PathPolicy([f"{top}/root"], [])
        if is_really_inside(path, f"{top}/root"):
            admitted, found = policy.check(path, "field"), os.stat(path)
            assert (admitted.device, admitted.inode) == (found.st_dev, found.st_ino)
        else:
            with pytest.raises(MountNotAllowedError):
                policy.check(path, "field")


@pytest.mark.parametrize(
    "path",
    ["/", "/proc/self", "/sys", "/dev/shm", "/run", "/var/run", "/etc", "/etc/ssl", "/tmp", "/var", "~", "~/.ssh"],
)
def test_some_paths_are_refused_under_any_root(path):
    with pytest.raises(MountNotAllowedError, match="never given"):
        PathPolicy(["/"], []).check(os.path.expanduser(path), "field")


def test_boxds_own_files_and_what_contains_them_are_refused(tmp_path):
    for folder in ("a/state/inner", "a/other", "b/.aws/inner"):
        (tmp_path / folder).mkdir(parents=True)
    policy = PathPolicy([str(tmp_path)], [tmp_path / "a/state"])
    assert policy.check(f"{tmp_path}/a/other", "field").is_directory
    for path in ("a", "a/state", "a/state/inner", "b/.aws/inner"):
        with pytest.raises(MountNotAllowedError, match="never given"):
            policy.check(f"{tmp_path}/{path}", "field")


def test_the_place_that_a_linked_ssh_directory_leads_to_is_refused(tmp_path, monkeypatch):
    (tmp_path / "dotfiles/ssh").mkdir(parents=True)
    (tmp_path / "home").mkdir()
    (tmp_path / "home/.ssh").symlink_to(tmp_path / "dotfiles/ssh")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    with pytest.raises(MountNotAllowedError, match="protected"):
        PathPolicy([str(tmp_path)], []).check(f"{tmp_path}/dotfiles", "field")


def test_boxds_own_code_can_be_read_and_not_written():
    policy = PathPolicy(["/"], [])
    assert policy.check(f"{sys.prefix}/bin", "field").is_directory
    with pytest.raises(MountNotAllowedError, match="to write"):
        policy.check(f"{sys.prefix}/bin", "field", writable=True)


def test_a_link_inside_one_root_cannot_move_another(tmp_path):
    for folder in ("root", "outside"):
        (tmp_path / folder).mkdir()
    (tmp_path / "root/data").symlink_to("../outside")
    (tmp_path / "alias").symlink_to("root/data")
    for moved in ("root/data", "alias"):
        assert PathPolicy([f"{tmp_path}/{moved}"], []).check(f"{tmp_path}/outside", "field").is_directory
        with pytest.raises(MountNotAllowedError):
            PathPolicy([f"{tmp_path}/{moved}", f"{tmp_path}/root"], []).check(f"{tmp_path}/outside", "field")


def test_a_socket_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind("s")
    with pytest.raises(MountNotAllowedError, match="socket"):
        PathPolicy([str(tmp_path)], []).check(f"{tmp_path}/s", "field")


def test_only_a_path_under_a_root_is_said_to_be_missing(tmp_path):
    with pytest.raises(InvalidSpecError, match="No such file"):
        PathPolicy([str(tmp_path)], []).check(f"{tmp_path}/missing", "field")
    with pytest.raises(MountNotAllowedError, match="none are set"):
        PathPolicy([], []).check(f"{tmp_path}/missing", "field")


def test_a_directory_that_was_replaced_after_its_check_is_not_opened(tmp_path):
    (tmp_path / "a").mkdir()
    checked = PathPolicy([str(tmp_path)], []).check(f"{tmp_path}/a", "field")
    (tmp_path / "a").rename(tmp_path / "b")
    (tmp_path / "a").mkdir()
    with pytest.raises(MountNotAllowedError, match="replaced"), checked.open_directory():
        pass


@pytest.mark.parametrize("target", ["/", "/tmp", "/usr", "/usr/bin/stat", "/data/../boxd/x", "//proc", "/etc"])
def test_a_target_cannot_hide_the_sandboxs_own_system(target):
    with pytest.raises(MountNotAllowedError):
        check_target(target, "field")


@pytest.mark.skipif(sys.version_info >= (3, 13), reason="a newer realpath takes the path as it now is")
def test_a_link_that_is_replaced_while_it_is_read_is_a_refusal(tmp_path, monkeypatch):
    link, readlink = tmp_path / "link", os.readlink
    link.symlink_to(tmp_path)
    assert resolve(link) == str(tmp_path)

    def replaced_first(path):
        link.unlink()
        link.mkdir()
        return readlink(path)

    monkeypatch.setattr(os, "readlink", replaced_first)
    with pytest.raises(MountNotAllowedError, match="changed while"):
        resolve(link)
